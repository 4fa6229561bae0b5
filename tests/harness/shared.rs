//! Shared receive queues.

use std::time::Duration;

use vhca_abi::{
    command::{DestroyQp, DestroySrq, QuerySrq, Status},
    cqe::CqeStatus as S,
    event::EventKind,
    ids::Mkey,
    memory::Access,
    qp::{QpState, Transport},
    queue::PostError,
    ring::Words,
    wqe::{SendOpcode as Op, Sge},
};
use vhca_hca::CacheSize;
use vhca_sim::{Mr, Settings, Sim, Srq};

use crate::{datagrams::datagram, pair::*};

/// Two connections, whose receiving ends share an SRQ of 4 WQEs. The SRQ has a domain of its own.
struct Shared {
    sim: Sim,
    senders: [End; 2],
    receivers: [End; 2],
    srq: Srq,
    mr: Mr,
}

impl Shared {
    fn new(transport: Transport) -> Self {
        let mut sim = Sim::new(2, CacheSize::new(1).unwrap()).unwrap();
        let owner = sim.open(1).unwrap();
        let srq = sim.create_srq(&owner, 4, 3, None).unwrap();
        let mr = sim.register(&owner, 2 * MR_BYTES, 0, Access::LOCAL_WRITE).unwrap();
        let senders = [1, 2].map(|seed| {
            let end = End::of(transport, &mut sim, 0);
            end.mr.memory.write(0, &pattern(seed, MR_BYTES));
            end
        });
        let receivers = senders.each_ref().map(|sender| {
            let mut end = End::new(&mut sim, 1);
            end.qp = sim
                .create_qp_of(transport, &end.context, &mut end.cq, CAPACITY, Some(&srq))
                .unwrap();
            sim.connect(&end.qp, &sender.qp, Settings::default(), QpState::RTS).unwrap();
            sim.connect(&sender.qp, &end.qp, Settings::default(), QpState::RTS).unwrap();
            end
        });
        Self { sim, senders, receivers, srq, mr }
    }

    fn post_recvs(&mut self, ids: std::ops::Range<u64>) {
        ids.for_each(|id| self.srq.post(id, &[self.mr.sge(0, MR_BYTES)]).unwrap());
    }

    fn send(&mut self, on: usize, opcode: Op, length: usize) {
        let (sender, receiver) = (&mut self.senders[on], &self.receivers[on]);
        let request = match sender.qp.plan.transport {
            Transport::UD => datagram(&mut self.sim, 1, receiver),
            _ => request(1, opcode, receiver.mr.sge(0, 0)),
        };
        let list = [sender.mr.sge(0, length)];
        sender.post(&mut self.sim, request, &list);
    }

    fn received(&mut self) -> [Vec<(u64, S)>; 2] {
        self.sim.settle();
        self.receivers.each_mut().map(End::outcomes)
    }

    fn limit(&mut self) -> u32 {
        self.sim.command(1, &QuerySrq { srq: self.srq.number, reserved: 0 }).unwrap().limit
    }
}

#[test]
fn each_transport_takes_the_receives_in_order() {
    for transport in [Transport::RC, Transport::UC, Transport::UD] {
        let mut shared = Shared::new(transport);
        for id in 0..20 {
            shared.post_recvs(id..id + 1);
            shared.send(
                id as usize % 2,
                if id % 3 == 0 { Op::WRITE_IMMEDIATE } else { Op::SEND },
                2000,
            );
            let received = shared.received();
            assert_eq!((&received[id as usize % 2], received.concat().len()), (&vec![(id, OK)], 1));
        }
    }
}

#[test]
fn a_long_message_keeps_its_receive_while_the_ring_goes_round() {
    let mut shared = Shared::new(Transport::RC);
    let list = [shared.mr.sge(0, 5), shared.mr.sge(5, 0), shared.mr.sge(5, MR_BYTES - 5)];
    shared.srq.post(100, &list).unwrap();
    // The rest of the message comes only after a timeout.
    let mut packets = 0;
    shared.sim.fabric.set_tap(Some(Box::new(move |_: &_| {
        packets += 1;
        if packets == 3 { vhca_fabric::Verdict::Drop } else { vhca_fabric::Verdict::Pass }
    })));
    shared.send(0, Op::SEND, 3 * MTU);
    assert_eq!(shared.received(), [vec![], vec![]]);
    for id in 0..10 {
        shared.srq.post(id, &[shared.mr.sge(MR_BYTES, 8)]).unwrap();
        shared.send(1, Op::SEND, 8);
        assert_eq!(shared.received(), [vec![], vec![(id, OK)]]);
    }
    shared.sim.run_for(LONG);
    assert_eq!(shared.received(), [vec![(100, OK)], vec![]]);
    assert_eq!(shared.mr.memory.read(0, 3 * MTU), pattern(1, 3 * MTU));
    shared.post_recvs(0..4);
    assert_eq!(shared.srq.post(4, &[]), Err(PostError::Full));
}

#[test]
fn an_empty_srq_makes_the_sender_wait() {
    let mut shared = Shared::new(Transport::RC);
    shared.send(0, Op::SEND, 8);
    shared.sim.run_for(LONG);
    assert_eq!(shared.senders[0].outcomes(), []);
    shared.post_recvs(0..1);
    shared.sim.run_for(Duration::from_millis(10));
    assert_eq!(
        (shared.senders[0].outcomes(), shared.received()),
        (vec![(1, OK)], [vec![(0, OK)], vec![]])
    );
}

#[test]
fn a_dropped_datagram_leaves_the_receive_to_other_qps() {
    let mut shared = Shared::new(Transport::UD);
    shared.srq.post(0, &[shared.mr.sge(0, 48)]).unwrap();
    shared.send(0, Op::SEND, 9);
    shared.sim.settle();
    shared.send(1, Op::SEND, 8);
    assert_eq!(shared.received(), [vec![], vec![(0, OK)]]);
}

#[test]
fn the_limit_fires_once_when_fewer_receives_than_it_are_left() {
    let mut shared = Shared::new(Transport::RC);
    let event = [(EventKind::SRQ_LIMIT, shared.srq.number.0)];
    assert_eq!(shared.sim.limit_srq(&shared.srq, 5), Err(Status::BAD_PARAMETER));
    shared.post_recvs(0..3);
    shared.sim.limit_srq(&shared.srq, 2).unwrap();
    let step = |shared: &mut Shared| {
        shared.send(0, Op::SEND, 8);
        assert_eq!(shared.received().concat().len(), 1);
        (shared.sim.take_events(1), shared.limit())
    };
    assert_eq!(step(&mut shared), (vec![], 2));
    // The device must notice this one, although it still knows of others.
    shared.post_recvs(3..4);
    assert_eq!(step(&mut shared), (vec![], 2));
    assert_eq!(step(&mut shared), (event.into(), 0));
    assert_eq!(step(&mut shared), (vec![], 0));
}

#[test]
fn resizing_keeps_the_waiting_receives_and_their_order() {
    let mut shared = Shared::new(Transport::RC);
    let mut next = 0;
    for (wqes, posted) in [(4, 0..3), (16, 3..18), (16, 18..19)] {
        shared.sim.resize_srq(&mut shared.srq, wqes).unwrap();
        shared.post_recvs(posted);
        assert_eq!(shared.sim.resize_srq(&mut shared.srq, 2), Err(Status::BAD_PARAMETER));
        for _ in 0..if next == 4 { 13 } else { 2 } {
            shared.send(0, Op::SEND, 8);
            assert_eq!(shared.received()[0], [(next, OK)]);
            next += 1;
        }
    }
    shared.sim.resize_srq(&mut shared.srq, 2).unwrap();
    assert_eq!(shared.srq.post(0, &[]), Err(PostError::Full));
    shared.send(1, Op::SEND, 8);
    assert_eq!(shared.received()[1], [(17, OK)]);
}

#[test]
fn a_failed_qp_flushes_only_the_receive_that_it_has_begun_and_says_so_once() {
    for (begun, flushed) in [(false, vec![]), (true, vec![(0, S::FLUSHED)])] {
        let mut shared = Shared::new(Transport::RC);
        shared.post_recvs(0..3);
        if begun {
            shared.send(0, Op::SEND, MR_BYTES);
            shared.sim.step();
        }
        for _ in 0..2 {
            enter(&mut shared.sim, &shared.receivers[0].qp, QpState::ERROR);
        }
        shared.send(1, Op::SEND, 8);
        assert_eq!(shared.received(), [flushed, vec![(begun.into(), OK)]]);
        assert_eq!(
            shared.sim.take_events(1),
            [(EventKind::LAST_WQE, shared.receivers[0].qp.number.0)]
        );
    }
}

#[test]
fn a_bad_receive_fails_only_the_qp_that_took_it() {
    for wrong_domain in [false, true] {
        let mut shared = Shared::new(Transport::RC);
        let (bad, status) = match wrong_domain {
            true => (shared.receivers[0].mr.sge(0, 8), S::LOCAL_PROTECTION),
            false => (Sge { key: Mkey(0), address: 0, length: 0 }, S::LOCAL_LENGTH),
        };
        shared.srq.post(0, &[bad]).unwrap();
        shared.post_recvs(1..2);
        shared.send(0, Op::SEND, 8);
        shared.send(1, Op::SEND, 8);
        assert_eq!(shared.received(), [[(0, status)], [(1, OK)]]);
        assert_eq!(
            shared.sim.take_events(1),
            [(EventKind::LAST_WQE, shared.receivers[0].qp.number.0)]
        );
    }
}

#[test]
fn a_count_past_its_room_fails_the_srq_and_each_qp_that_needs_it() {
    let mut shared = Shared::new(Transport::RC);
    shared.srq.memory.store(0, 5);
    shared.send(0, Op::SEND, 8);
    shared.send(1, Op::WRITE, 8);
    shared.sim.settle();
    let qp = shared.receivers[0].qp.number.0;
    assert_eq!(
        shared.sim.take_events(1),
        [
            (EventKind::SRQ_ERROR, shared.srq.number.0),
            (EventKind::QP_FATAL, qp),
            (EventKind::LAST_WQE, qp)
        ]
    );
    assert_eq!(shared.senders[1].outcomes(), [(1, OK)]);
    assert_eq!(shared.sim.limit_srq(&shared.srq, 1), Err(Status::BAD_PARAMETER));
}

#[test]
fn an_srq_outlives_its_qps() {
    let Shared { mut sim, receivers, srq, .. } = Shared::new(Transport::RC);
    let destroy = DestroySrq { srq: srq.number, reserved: 0 };
    for end in &receivers {
        assert_eq!(sim.command(1, &destroy), Err(Status::IN_USE));
        sim.command(1, &DestroyQp { qp: end.qp.number, reserved: 0 }).unwrap();
    }
    assert_eq!([(); 2].map(|()| sim.command(1, &destroy)), [Ok(()), Err(Status::NO_SUCH_OBJECT)]);
}
