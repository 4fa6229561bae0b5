//! What a subnet manager can set on a port, and what the traffic then does.

use vhca_abi::{
    command::{PortInfo, PortState, ProcessMad, QueryPort, Status},
    cqe::CqeStatus,
    event::EventKind,
    ids::Lid,
    mad::MAD_BYTES,
    qp::{Path, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::SendOpcode,
};
use vhca_fabric::Addressing;
use vhca_sim::Sim;

use crate::{
    datagrams::datagram,
    pair::*,
    topologies::{FAT_TREE, PAIR, fabric},
};

const PORT_INFO: u8 = 0x15;
const PKEY_TABLE: u8 = 0x16;
const BAD_VALUE: u8 = 0x1c;

type Data = [u8; 64];

/// Gets an attribute of a node's first port, or sets it to `data`. Returns the status and the data.
fn ask(
    sim: &mut Sim,
    node: usize,
    attribute: u8,
    data: Option<Data>,
) -> Result<(u8, Data), Status> {
    let mad = sim.machine(node).contiguous(MAD_BYTES);
    mad.write(0, &[1, 1, 1, 1 + u8::from(data.is_some())]);
    mad.write(17, &[attribute]);
    mad.write(64, &data.unwrap_or([0; 64]));
    sim.command(node, &ProcessMad { address: mad.address(), port: 1, reserved: 0 })?;
    Ok((mad.read(5, 1)[0], mad.read(64, 64).try_into().unwrap()))
}

/// Changes these bytes of PortInfo, and neither state unless it is among them.
fn set_port(sim: &mut Sim, node: usize, bytes: &[(usize, u8)]) -> u8 {
    let (_, mut info) = ask(sim, node, PORT_INFO, None).unwrap();
    (info[32], info[33]) = (0, 0);
    bytes.iter().for_each(|&(place, byte)| info[place] = byte);
    ask(sim, node, PORT_INFO, Some(info)).unwrap().0
}

fn set_pkey(sim: &mut Sim, node: usize, pkey: u16) {
    let mut table = [0; 64];
    table[..2].copy_from_slice(&pkey.to_be_bytes());
    assert_eq!(ask(sim, node, PKEY_TABLE, Some(table)), Ok((0, table)));
}

fn port(sim: &mut Sim, node: usize) -> PortInfo {
    sim.command(node, &QueryPort { port: 1, reserved: 0 }).unwrap()
}

#[test]
fn a_port_goes_through_its_states_in_order_and_reports_them() {
    let mut sim = fabric(FAT_TREE, Addressing::Managed);
    let enter = |sim: &mut Sim, state: PortState| set_port(sim, 0, &[(32, state.0)]);
    assert_eq!((port(&mut sim, 0).state, port(&mut sim, 0).lid), (PortState::INIT, Lid(0)));
    assert_eq!(enter(&mut sim, PortState::ACTIVE), BAD_VALUE);
    assert_eq!(set_port(&mut sim, 0, &[(17, 9)]), 0);
    for state in [PortState::ARMED, PortState::ACTIVE] {
        assert_eq!((enter(&mut sim, state), port(&mut sim, 0).state), (0, state));
    }
    sim.settle();
    assert_eq!(sim.take_events(0), [(EventKind::LID_CHANGE, 1), (EventKind::PORT_ACTIVE, 1)]);

    assert_eq!(enter(&mut sim, PortState::DOWN), 0);
    sim.settle();
    assert_eq!(sim.take_events(0), [(EventKind::PORT_DOWN, 1)]);
    assert_eq!(port(&mut sim, 0).state, PortState::INIT);
}

#[test]
fn a_port_that_is_not_active_carries_no_data() {
    for node in [0, 1] {
        let mut pair = Pair::new();
        set_port(&mut pair.sim, node, &[(32, PortState::DOWN.0)]);
        pair.sim.settle();
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
        assert_eq!(pair.sim.counters(1).port.packets_received.get(), 0);
    }
}

#[test]
fn a_partition_needs_one_key_and_a_full_member() {
    for (sender, receiver, passes) in [
        (0x8005, 0x8005, true),
        (0x0005, 0x8005, true),
        (0x8005, 0x0005, true),
        (0x0005, 0x0005, false),
        (0x8005, 0x8006, false),
        (0x8000, 0x8000, false),
    ] {
        let mut pair = Pair::with(settings(|qp| qp.retry = 0));
        set_pkey(&mut pair.sim, 0, sender);
        set_pkey(&mut pair.sim, 1, receiver);
        pair.post(1, SendOpcode::WRITE, 0, 8);
        let status = if passes { OK } else { CqeStatus::RETRY_EXCEEDED };
        assert_eq!(pair.after(LONG), [(1, status)], "{sender:x} to {receiver:x}");
        assert_eq!(pair.sim.counters(1).dropped.wrong_pkey.get(), u64::from(!passes));
        assert_eq!(port(&mut pair.sim, 1).pkey_violations, u16::from(!passes));
    }
}

#[test]
fn every_lmc_address_takes_packets_and_the_completion_says_which() {
    let mut sim = fabric(PAIR, Addressing::Preset);
    let [mut a, mut b] = [0, 1].map(|node| End::of(Transport::UD, &mut sim, node));
    for (end, lid) in [(&a, 4), (&b, 8)] {
        set_port(&mut sim, end.context.node, &[(17, lid), (34, 2)]);
        sim.connect(&end.qp, &end.qp, Default::default(), QpState::RTS).unwrap();
    }
    for bits in 0..5 {
        sim.post_recv(&mut b.qp, 7, &[b.mr.sge(0, 100)]).unwrap();
        let path = Path { lid: Lid(8 + u16::from(bits)), source_bits: 3, ..Path::default() };
        let request = SendRequest { segment: Segment::Datagram(path), ..datagram(&mut sim, 1, &b) };
        a.post(&mut sim, request, &[]);
        sim.settle();
        let got: Vec<_> =
            b.cq.drain().iter().map(|got| (got.cqe.path_bits, got.cqe.source_lid)).collect();
        assert_eq!(got, Vec::from_iter((bits < 4).then_some((bits, Lid(7)))));
    }
}

#[test]
fn an_m_key_keeps_other_managers_out() {
    let mut sim = fabric(FAT_TREE, Addressing::Managed);
    let hidden_from_readers = (34, 1 << 6);
    assert_eq!(set_port(&mut sim, 0, &[(7, 42), hidden_from_readers]), 0);
    let (_, info) = ask(&mut sim, 0, PORT_INFO, None).unwrap();
    assert_eq!(info[..8], [0; 8]);
    assert_eq!(ask(&mut sim, 0, PKEY_TABLE, Some([0; 64])), Err(Status::BAD_PARAMETER));
    assert_eq!(port(&mut sim, 0).pkeys[0], 0xffff);
}

proptest::proptest! {
    #[test]
    fn any_request_gets_a_response_or_a_refusal(
        class in proptest::sample::select(vec![1u8, 4, 0x81]),
        method in 1..3u8,
        attribute in 0..0x20u8,
        modifier in proptest::prop_oneof![0..4u32, proptest::num::u32::ANY],
        data in proptest::collection::vec(proptest::num::u8::ANY, 192),
    ) {
        let mut sim = fabric(FAT_TREE, Addressing::Managed);
        let mad = sim.machine(0).contiguous(MAD_BYTES);
        mad.write(0, &[1, class, 1, method]);
        mad.write(17, &[attribute]);
        mad.write(20, &modifier.to_be_bytes());
        mad.write(64, &data);
        let outcome = sim.command(0, &ProcessMad { address: mad.address(), port: 1, reserved: 0 });
        sim.settle();
        assert_eq!(mad.read(3, 1), [if outcome.is_ok() { 0x81 } else { method }]);
    }
}
