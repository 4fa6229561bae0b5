//! As much of a subnet manager as the tests need: SMPs from node 0 to any LID.

use vhca_abi::{
    ids::{Lid, QpNumber},
    qp::{Path, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::{SendOpcode, Sge},
};
use vhca_sim::{Settings, Sim};

use crate::pair::*;

pub const PORT_INFO: u8 = 0x15;
pub const PKEY_TABLE: u8 = 0x16;
pub const LANE_MAP: u8 = 0x17;
pub const ARBITRATION: u8 = 0x18;
pub const MULTICAST_TABLE: u8 = 0x1b;
const RECEIVES: usize = 8;
/// A receive has room for a GRH and a MAD.
const SLOT: usize = 40 + 256;

pub type Data = [u8; 64];

pub struct Manager {
    end: End,
    traps: Vec<Data>,
}

impl Manager {
    pub fn new(sim: &mut Sim) -> Self {
        let mut end = End::of(Transport::UD, sim, 0);
        end.context.privileged = true;
        sim.choose_next_qp(0, QpNumber(0));
        let capacity = vhca_abi::queue::QpCapacity { inline: 0, ..CAPACITY };
        end.qp =
            sim.create_qp_of(Transport::UD, &end.context, &mut end.cq, capacity, None).unwrap();
        let Settings(usual) = Settings::default();
        sim.bring_up(
            &end.qp,
            vhca_abi::qp::QpAttributes { qkey: Default::default(), ..usual },
            QpState::RTS,
        )
        .unwrap();
        for slot in 1..=RECEIVES {
            sim.post_recv(&mut end.qp, slot as u64, &[end.mr.sge(slot * SLOT, SLOT)]).unwrap();
        }
        Self { end, traps: Vec::new() }
    }

    /// Returns the responses that have come, and keeps the traps.
    fn receive(&mut self, sim: &mut Sim) -> Vec<Vec<u8>> {
        sim.settle();
        let mut responses = Vec::new();
        for (slot, _) in self.end.outcomes().into_iter().filter(|outcome| outcome.0 > 0) {
            let mad = self.end.mr.memory.read(slot as usize * SLOT + 40, 256);
            sim.post_recv(&mut self.end.qp, slot, &[self.end.mr.sge(slot as usize * SLOT, SLOT)])
                .unwrap();
            if mad[3] == 5 {
                self.traps.push(mad[64..128].try_into().unwrap())
            } else {
                responses.push(mad)
            }
        }
        responses
    }

    /// Gets an attribute, or sets it to `data`. Returns the status and the data.
    pub fn ask(
        &mut self,
        sim: &mut Sim,
        lid: u16,
        attribute: u8,
        modifier: u32,
        data: Option<&[u8]>,
    ) -> (u8, Data) {
        let memory = &self.end.mr.memory;
        memory.write(0, &[0; 256]);
        memory.write(0, &[1, 1, 1, 1 + u8::from(data.is_some())]);
        memory.write(17, &[attribute]);
        memory.write(20, &modifier.to_be_bytes());
        memory.write(64, data.unwrap_or(&[]));
        let segment = Segment::Datagram(Path { lid: Lid(lid), ..Path::default() });
        let list = [self.end.mr.sge(0, 256)];
        self.end.post(
            sim,
            SendRequest { segment, ..request(0, SendOpcode::SEND, Sge::default()) },
            &list,
        );
        let response = self.receive(sim).pop().unwrap();
        (response[5], response[64..128].try_into().unwrap())
    }

    pub fn set(&mut self, sim: &mut Sim, lid: u16, attribute: u8, modifier: u32, data: &[u8]) {
        assert_eq!(self.ask(sim, lid, attribute, modifier, Some(data)).0, 0);
    }

    /// Changes these bytes of a PortInfo, and neither state unless it is among them. Returns the status.
    pub fn set_port(&mut self, sim: &mut Sim, lid: u16, port: u32, bytes: &[(usize, u8)]) -> u8 {
        let (_, mut info) = self.ask(sim, lid, PORT_INFO, port, None);
        (info[32], info[33]) = (0, 0);
        bytes.iter().for_each(|&(place, byte)| info[place] = byte);
        self.ask(sim, lid, PORT_INFO, port, Some(&info)).0
    }

    /// Has a switch send its traps here.
    pub fn adopt(&mut self, sim: &mut Sim, lid: u16) {
        let own = sim.lid(0).0 as u8;
        assert_eq!(self.set_port(sim, lid, 0, &[(19, own)]), 0);
    }

    /// The notices that have come since the last call, each with its trap's number.
    pub fn take_traps(&mut self, sim: &mut Sim) -> Vec<(u16, Data)> {
        self.receive(sim);
        self.traps
            .drain(..)
            .map(|notice| (u16::from_be_bytes([notice[4], notice[5]]), notice))
            .collect()
    }
}

/// Each error counter that is not zero, as `name:port counter`, with its count.
pub fn errors(sim: &Sim) -> Vec<(String, u64)> {
    let survey = sim.fabric.survey();
    let ports = survey.links.iter().flat_map(|link| &link.ports);
    let named = ports.flat_map(|port| {
        let name = &survey.nodes[port.node].name;
        port.errors
            .iter()
            .map(move |(counter, count)| (format!("{name}:{} {counter}", port.number), *count))
    });
    named.collect()
}

pub fn error_names(sim: &Sim) -> Vec<String> {
    errors(sim).into_iter().map(|(name, _)| name).collect()
}

pub fn inject(sim: &mut Sim, rule: &str) {
    let now = sim.now();
    sim.fabric.add_rule(now, rule.parse().unwrap()).unwrap();
    sim.settle();
}
