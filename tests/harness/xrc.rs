//! XRC: one connection reaches every SRQ of a domain, each with its own PD and CQ.

use vhca_abi::{
    command::{DestroyCq, DestroySrq, Status},
    cqe::CqeStatus as S,
    event::EventKind,
    ids::XrcDomain,
    qp::{QpState, Transport},
    queue::SendRequest,
    wqe::SendOpcode as Op,
};
use vhca_fabric::Verdict;
use vhca_hca::CacheSize;
use vhca_sim::{QpHandle, Settings, Sim, Srq};

use crate::pair::*;

/// An initiator, its target, and three processes with an SRQ each. The last is in another domain.
struct Xrc {
    sim: Sim,
    sender: End,
    target: QpHandle,
    owners: [(End, Srq); 3],
}

impl Xrc {
    fn new() -> Self {
        let mut sim = Sim::new(2, CacheSize::new(1).unwrap()).unwrap();
        let sender = End::of(Transport::XRC_INITIATOR, &mut sim, 0);
        let target = sim.create_xrc_target(1, XrcDomain(1)).unwrap();
        sim.connect(&sender.qp, target, Settings::default(), QpState::RTS).unwrap();
        sim.connect(target, &sender.qp, Settings::default(), QpState::RTS).unwrap();
        sender.mr.memory.write(0, &pattern(1, MR_BYTES));
        let owners = [1, 1, 2].map(|domain| {
            let mut end = End::new(&mut sim, 1);
            let mut srq =
                sim.create_srq(&end.context, 4, 1, Some((XrcDomain(domain), &mut end.cq))).unwrap();
            srq.post(7, &[end.mr.sge(0, MR_BYTES)]).unwrap();
            (end, srq)
        });
        Self { sim, sender, target, owners }
    }

    /// Posts a request through the SRQ of owner `srq`, for the MR of owner `mr`.
    fn post(&mut self, opcode: Op, srq: usize, mr: usize, length: usize) {
        let request = request(1, opcode, self.owners[mr].0.mr.sge(0, 0));
        let list = [self.sender.mr.sge(0, length)];
        self.sender.post(
            &mut self.sim,
            SendRequest { target: self.owners[srq].1.number.0, ..request },
            &list,
        );
    }

    fn outcomes(&mut self) -> Vec<(u64, S)> {
        self.sim.run_for(LONG);
        self.sender.outcomes()
    }

    fn assert_target_failed(&mut self, event: EventKind) {
        assert_eq!(
            self.sim.take_events(1),
            [event, EventKind::LAST_WQE].map(|kind| (kind, self.target.number.0))
        );
        assert_eq!(self.sim.query(self.target).unwrap().state, QpState::ERROR);
    }
}

#[test]
fn each_send_completes_to_the_srq_that_it_names() {
    let mut xrc = Xrc::new();
    xrc.post(Op::SEND, 1, 1, 5000);
    xrc.post(Op::WRITE_IMMEDIATE, 0, 0, 3000);
    assert_eq!(xrc.outcomes(), [(1, OK); 2]);
    for ((end, _), length) in xrc.owners.iter_mut().zip([3000, 5000]) {
        let done = end.cq.drain();
        assert_eq!(
            (done.len(), done[0].id, done[0].cqe.qp, done[0].cqe.length),
            (1, 7, xrc.target.number, length)
        );
        assert_eq!(end.mr.memory.read(0, length as usize), pattern(1, length as usize));
    }
}

#[test]
fn a_repeated_read_keeps_the_domain_of_its_own_srq() {
    let mut xrc = Xrc::new();
    xrc.owners[0].0.mr.memory.write(0, &pattern(2, 3 * MTU));
    let mut packets = 0;
    xrc.sim.fabric.set_tap(Some(Box::new(move |_: &_| {
        packets += 1;
        if packets == 4 { Verdict::Drop } else { Verdict::Pass }
    })));
    xrc.post(Op::READ, 0, 0, 3 * MTU);
    xrc.post(Op::FETCH_ADD, 1, 1, 8);
    assert_eq!(xrc.outcomes(), [(1, OK); 2]);
    assert_eq!(xrc.sender.mr.memory.read(8, 3 * MTU - 8), pattern(2, 3 * MTU)[8..]);
    assert_eq!(xrc.owners[1].0.word(0), 1);
    assert!(xrc.sim.counters(1).transport.duplicate_requests.get() > 0);
}

#[test]
fn a_key_works_only_with_an_srq_of_its_own_pd() {
    for opcode in [Op::WRITE, Op::READ, Op::FETCH_ADD] {
        let mut xrc = Xrc::new();
        xrc.post(opcode, 0, 1, 8);
        assert_eq!((xrc.outcomes(), xrc.owners[1].0.word(0)), (vec![(1, S::REMOTE_ACCESS)], 0));
        xrc.assert_target_failed(EventKind::QP_ACCESS_ERROR);
    }
}

#[test]
fn an_srq_of_another_domain_or_of_none_is_an_invalid_request() {
    for opcode in [Op::SEND, Op::WRITE, Op::READ] {
        for case in 0..3 {
            let mut xrc = Xrc::new();
            let (end, srq) = &mut xrc.owners[2];
            match case {
                0 => {}
                1 => *srq = xrc.sim.create_srq(&end.context, 1, 1, None).unwrap(),
                _ => srq.number.0 = 0xff_ffff,
            }
            xrc.post(opcode, 2, 2, 8);
            assert_eq!(
                (xrc.outcomes(), xrc.owners[2].0.word(0)),
                (vec![(1, S::REMOTE_INVALID_REQUEST)], 0)
            );
            xrc.assert_target_failed(EventKind::QP_INVALID_REQUEST);
        }
    }
}

#[test]
fn an_srq_can_go_away_in_the_middle_of_a_message() {
    let mut xrc = Xrc::new();
    xrc.post(Op::SEND, 0, 0, MR_BYTES);
    xrc.sim.step();
    let (end, srq) = &xrc.owners[0];
    let destroy_cq = DestroyCq { cq: end.cq.number, reserved: 0 };
    xrc.sim.command(1, &vhca_abi::command::DestroyQp { qp: end.qp.number, reserved: 0 }).unwrap();
    assert_eq!(xrc.sim.command(1, &destroy_cq), Err(Status::IN_USE));
    xrc.sim.command(1, &DestroySrq { srq: srq.number, reserved: 0 }).unwrap();
    xrc.sim.command(1, &destroy_cq).unwrap();
    assert_eq!(xrc.outcomes(), [(1, S::REMOTE_INVALID_REQUEST)]);
    xrc.assert_target_failed(EventKind::QP_INVALID_REQUEST);
    assert_eq!((xrc.owners[0].0.outcomes(), xrc.sim.counters(1).errors.faults.get()), (vec![], 0));
}

#[test]
fn an_xrc_srq_is_for_no_other_qp_and_a_target_needs_a_domain() {
    let Xrc { mut sim, owners: [(mut end, srq), ..], .. } = Xrc::new();
    for transport in [Transport::RC, Transport::XRC_INITIATOR, Transport::XRC_TARGET] {
        let qp = sim.create_qp_of(transport, &end.context, &mut end.cq, CAPACITY, Some(&srq));
        assert_eq!(qp.err(), Some(Status::BAD_PARAMETER));
    }
    assert_eq!(sim.create_xrc_target(1, XrcDomain::NONE).err(), Some(Status::BAD_PARAMETER));
}
