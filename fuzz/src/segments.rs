//! The TCP segments of a live iWARP connection.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use vhca_abi::{
    command::LinkLayer,
    cqe::CqeStatus,
    ids::Mac,
    memory::Access,
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode},
};
use vhca_hca::Config;
use vhca_sim::{Cq, Destination, Mr, Qp, Relay, Sim, TcpSegment, Terms};

use crate::{iwarp::reseal, outside::damage, scene::MAX_MOVES};

const BYTES: usize = 4096;
const WQES: u32 = MAX_MOVES as u32;
const OPCODES: [SendOpcode; 4] =
    [SendOpcode::SEND, SendOpcode::SEND_INVALIDATE, SendOpcode::WRITE, SendOpcode::READ];

struct End {
    qp: Qp,
    cq: Cq,
    mr: Mr,
}

impl End {
    fn new(sim: &mut Sim, node: usize) -> Self {
        let context = sim.open(node).unwrap();
        let mut cq = sim.create_cq(&context, 4 * WQES).unwrap();
        let capacity =
            QpCapacity { send_wqes: WQES, recv_wqes: WQES, send_sges: 1, recv_sges: 1, inline: 0 };
        let mut qp = sim.create_qp_of(Transport::IWARP, &context, &mut cq, capacity, None).unwrap();
        let mr = sim.register(&context, BYTES, 0, Access::ALL).unwrap();
        (0..WQES).for_each(|_| sim.post_recv(&mut qp, 0, &[mr.sge(0, BYTES)]).unwrap());
        Self { qp, cq, mr }
    }

    fn pair(sim: &mut Sim, next_hop: Option<Mac>, run: impl FnMut(&mut Sim)) -> [Self; 2] {
        let [a, b] = [0, 1].map(|node| Self::new(sim, node));
        sim.connect_by_cm([&a.qp, &b.qp], Default::default(), next_hop, run).unwrap();
        [a, b]
    }

    fn post(&mut self, sim: &mut Sim, opcode: SendOpcode, peer: &Mr, length: usize) {
        let (remote_key, remote_address, flags) = (peer.mkey, peer.address, SendFlags::SIGNALLED);
        let request =
            SendRequest { opcode, flags, remote_key, remote_address, ..Default::default() };
        self.qp.send.post(&request, &[self.mr.sge(0, length)]).unwrap();
        sim.ring(&mut self.qp).unwrap();
    }
}

/// Damaged segments, during a set-up and after one. Another connection must keep its memory, and work.
pub fn segments(input: &[u8]) {
    let input = &mut Unstructured::new(input);
    let sim =
        &mut Sim::new(2, Config { link_layer: LinkLayer::IWARP, ..Config::default() }).unwrap();
    let relay = Relay::new(sim);
    let [mut reader, source] = End::pair(sim, None, Sim::settle);
    source.mr.memory.write(0, &[7; BYTES]);
    let mut victims = End::pair(sim, Some(Relay::MAC), |sim| relay.settle(sim));
    let (_, direct) = sim.listen(1, 4420).unwrap();
    let [caller, callee] = [0, 1].map(|node| End::new(sim, node));
    let mut make_move = || -> Result<()> {
        match input.int_in_range(0..=7)? {
            0 => sim.run_for(Duration::from_millis(input.arbitrary::<u16>()?.into())),
            1 => {
                let destination = Destination { next_hop: Relay::MAC, ..direct };
                sim.request_connection(&caller.qp, destination, Terms::default()).ok();
            }
            _ => {
                victims.rotate_left(input.choose_index(2)?);
                let [from, to] = &mut victims;
                from.post(sim, *input.choose(&OPCODES)?, &to.mr, input.int_in_range(0..=BYTES)?);
            }
        }
        if let Some((event, _)) = sim.take_cm_event(1) {
            sim.accept(&callee.qp, event.connection, Terms::default()).ok();
        }
        sim.settle();
        relay.take(sim).into_iter().try_for_each(|segment| mangle(sim, relay, segment, input))
    };
    (0..MAX_MOVES).try_for_each(|_| make_move()).ok();

    sim.run_for(Duration::from_secs(200));
    assert!(reader.cq.drain().is_empty() && reader.mr.memory.read(0, BYTES) == [0; BYTES]);
    reader.post(sim, SendOpcode::READ, &source.mr, BYTES);
    sim.settle();
    assert_eq!(reader.cq.poll().map(|completion| completion.cqe.status), Some(CqeStatus::SUCCESS));
    assert_eq!(reader.mr.memory.read(0, BYTES), [7; BYTES]);
}

fn mangle(
    sim: &mut Sim,
    relay: Relay,
    mut segment: TcpSegment,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    match input.int_in_range(0..=15)? {
        0 => return Ok(()),
        1 => relay.forward(sim, &segment),
        2 if !segment.payload.is_empty() => {
            damage(&mut segment.payload, input)?;
            reseal(&mut segment.payload);
        }
        3 if !segment.payload.is_empty() => damage(&mut segment.payload, input)?,
        // The ports stay, since TCP cannot keep out a forger who sees the other connection's numbers.
        4 | 5 => {
            let place = input.int_in_range(24..=segment.headers.len() - 1)?;
            segment.headers[place] = input.arbitrary()?;
        }
        6 => segment.headers[input.int_in_range(0..=15)?] = input.arbitrary()?,
        _ => {}
    }
    relay.forward(sim, &segment);
    Ok(())
}
