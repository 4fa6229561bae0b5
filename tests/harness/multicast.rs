//! Multicast groups. With no subnet manager the switch copies nothing, so these use one cable.

use vhca_abi::{
    command::{Attach, DestroyQp, Detach, Status},
    ids::{Lid, QpNumber},
    qp::{Path, QpState, Transport},
    queue::{Segment, SendRequest},
};
use vhca_fabric::Addressing;
use vhca_sim::{Settings, Sim};

use crate::{
    datagrams::datagram,
    pair::*,
    topologies::{PAIR, fabric},
};

const GROUP: [u8; 16] = [0xff; 16];

fn member(sim: &mut Sim, node: usize) -> End {
    let end = End::of(Transport::UD, sim, node);
    sim.connect(&end.qp, &end.qp, Settings::default(), QpState::RTS).unwrap();
    end
}

fn attachment(end: &End) -> Attach {
    Attach { gid: GROUP, qp: end.qp.number, lid: Lid::FIRST_MULTICAST, reserved: 0 }
}

/// Sends one datagram from the first end. Returns how many each end got.
fn copies(sim: &mut Sim, ends: &mut [End]) -> Vec<usize> {
    for end in &mut *ends {
        for _ in 0..2 {
            sim.post_recv(&mut end.qp, 7, &[end.mr.sge(0, 100)]).unwrap();
        }
    }
    let path = Path { lid: Lid::FIRST_MULTICAST, gid: GROUP, global: 1, ..Path::default() };
    let request = SendRequest {
        target: QpNumber::MULTICAST.0,
        segment: Segment::Datagram(path),
        ..datagram(sim, 1, &ends[0])
    };
    ends[0].post(sim, request, &[]);
    sim.settle();
    ends.iter_mut()
        .map(|end| end.outcomes().iter().filter(|&&got| got == (7, OK)).count())
        .collect()
}

#[test]
fn each_attached_qp_gets_one_copy_and_none_after_it_detaches() {
    let mut sim = fabric(PAIR, Addressing::Preset);
    let mut ends = [0, 0, 1, 1, 1].map(|node| member(&mut sim, node));
    assert_eq!(copies(&mut sim, &mut ends), [0; 5]);
    assert_eq!(sim.counters(1).dropped.no_group.get(), 1);
    for place in [0, 1, 2, 3, 3] {
        sim.command(ends[place].context.node, &attachment(&ends[place])).unwrap();
    }
    assert_eq!(copies(&mut sim, &mut ends), [1, 1, 1, 1, 0]);
    let detach = Detach { attachment: attachment(&ends[3]) };
    sim.command(1, &detach).unwrap();
    assert_eq!(copies(&mut sim, &mut ends), [1, 1, 1, 0, 0]);
    assert_eq!(sim.command(1, &detach), Err(Status::NO_SUCH_OBJECT));
}

#[test]
fn only_a_ud_qp_joins_and_only_a_multicast_address() {
    let mut sim = fabric(PAIR, Addressing::Preset);
    let (right, connected) = (attachment(&member(&mut sim, 0)), End::new(&mut sim, 0));
    for wrong in
        [Attach { lid: Lid(1), ..right }, Attach { gid: [0; 16], ..right }, attachment(&connected)]
    {
        assert_eq!(sim.command(0, &wrong), Err(Status::BAD_PARAMETER));
    }
    for group in 0..=1024 {
        let outcome = sim.command(0, &Attach { lid: Lid(right.lid.0 + group), ..right });
        assert_eq!(outcome, if group < 1024 { Ok(()) } else { Err(Status::FULL) });
    }
}

#[test]
fn a_process_that_fills_the_table_leaves_room_for_the_kernel() {
    let mut sim = fabric(PAIR, Addressing::Preset);
    let mut end = member(&mut sim, 0);
    let in_group =
        |end: &End, group| Attach { lid: Lid(Lid::FIRST_MULTICAST.0 + group), ..attachment(end) };
    for group in 0..1024 {
        sim.command(0, &in_group(&end, group)).unwrap();
    }
    let hog = end.qp.number;
    end.context.privileged = true;
    end.qp = sim.create_qp_of(Transport::UD, &end.context, &mut end.cq, CAPACITY, None).unwrap();
    assert_eq!(sim.command(0, &in_group(&end, 1024)), Ok(()));

    let other = member(&mut sim, 0);
    assert_eq!(sim.command(0, &in_group(&other, 1025)), Err(Status::FULL));
    sim.command(0, &DestroyQp { qp: hog, reserved: 0 }).unwrap();
    assert_eq!(sim.command(0, &in_group(&other, 1025)), Ok(()));
}
