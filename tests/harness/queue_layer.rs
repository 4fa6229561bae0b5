//! The queue layer that the provider and the kernel share: QP states, resets, and a dead device.

use vhca_abi::{
    cqe::{CqeOpcode, CqeStatus},
    qp::{QpState, Transport},
    queue::{PollError, PostError, SendRequest, WorkQueue},
    tags::{TagOpcode, TagOperation, TagShape},
    wqe::{SendFlags, SendOpcode},
};
use vhca_sim::{Qp, Settings};

use crate::pair::*;

const FLUSHED: CqeStatus = CqeStatus::FLUSHED;

/// A pair whose queues know that their QPs are in RTS.
fn ready_pair() -> Pair {
    let mut pair = Pair::new();
    for end in [&mut pair.a, &mut pair.b] {
        end.qp.enter(QpState::RTS, &mut end.cq);
    }
    pair
}

fn kill(pair: &mut Pair, node: usize) {
    let (hca, bus) = pair.sim.fabric.slot(node);
    hca.fail_by_rule(bus);
}

fn empty(id: u64, opcode: SendOpcode) -> SendRequest {
    SendRequest { id, opcode, flags: SendFlags::SIGNALLED, ..SendRequest::default() }
}

/// Posts an empty WRITE as `ibv_post_send` does.
fn post_send(qp: &mut Qp, id: u64) -> Result<(), PostError> {
    qp.send.post_list(&qp.context, |queue| queue.post(&empty(id, SendOpcode::WRITE), &[]))
}

/// Posts an empty receive as `ibv_post_recv` does.
fn post_recv(qp: &mut Qp, id: u64) -> Result<(), PostError> {
    qp.recv.post_list(&qp.context, |queue| queue.post(id, &[]))
}

#[test]
fn each_state_opens_the_queues_that_the_verbs_allow() {
    use QpState as S;
    for (state, sends, receives) in [
        (S::RESET, false, false),
        (S::INIT, false, true),
        (S::RTR, false, true),
        (S::RTS, true, true),
        (S::SQD, true, true),
        (S::ERROR, true, true),
    ] {
        let Pair { mut a, .. } = Pair::new();
        a.qp.enter(state, &mut a.cq);
        let expected = |is_open| if is_open { Ok(()) } else { Err(PostError::BadState) };
        assert_eq!(post_send(&mut a.qp, 1), expected(sends), "{state:?}");
        assert_eq!(post_recv(&mut a.qp, 2), expected(receives), "{state:?}");
        assert_eq!(a.qp.send.will_flush(&a.context), state == S::ERROR, "{state:?}");
    }
}

#[test]
fn the_wrs_before_a_bad_one_are_posted() {
    let mut pair = ready_pair();
    let list =
        [empty(1, SendOpcode::WRITE), empty(2, SendOpcode::BIND), empty(3, SendOpcode::WRITE)];
    let outcome = pair.a.qp.send.post_list(&pair.a.context, |queue| {
        list.iter().try_for_each(|request| queue.post(request, &[]))
    });
    assert_eq!(outcome, Err(PostError::BadOperation));
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(pair.a.cq.try_poll().err(), Some(PollError::Empty));
}

#[test]
fn a_dead_device_flushes_each_announced_wr_once_and_in_order() {
    let mut pair = ready_pair();
    post_send(&mut pair.a.qp, 1).unwrap();
    pair.sim.settle();
    let unsignalled = SendRequest { flags: SendFlags::NONE, ..empty(2, SendOpcode::WRITE) };
    pair.post_list(unsignalled, &[]);
    post_send(&mut pair.a.qp, 3).unwrap();
    (11..=12).for_each(|id| post_recv(&mut pair.a.qp, id).unwrap());
    // This WQE is never announced, as in a batch that `ibv_wr_complete` has not ended.
    pair.a.qp.send.post(&empty(4, SendOpcode::WRITE), &[]).unwrap();
    kill(&mut pair, 0);

    assert!(pair.a.cq.has_pending_flush());
    let completions = pair.a.cq.drain();
    assert!(completions.iter().all(|done| done.cqe.qp == pair.a.qp.number));
    let seen: Vec<_> =
        completions.iter().map(|done| (done.id, done.cqe.status, done.cqe.opcode)).collect();
    assert_eq!(
        seen,
        [
            (1, OK, CqeOpcode::WRITE),
            (2, FLUSHED, CqeOpcode::SEND),
            (3, FLUSHED, CqeOpcode::SEND),
            (11, FLUSHED, CqeOpcode::RECV),
            (12, FLUSHED, CqeOpcode::RECV),
        ]
    );
    assert!(!pair.a.cq.has_pending_flush());
    assert_eq!(pair.a.cq.try_poll().err(), Some(PollError::DeviceDead));
}

#[test]
fn full_queues_of_many_qps_are_flushed_across_the_wrap() {
    let mut pair = ready_pair();
    for id in 0..40 {
        post_send(&mut pair.a.qp, id).unwrap();
    }
    assert_eq!(pair.settle().len(), 40);
    let mut second = pair.sim.create_qp(&pair.a.context, &mut pair.a.cq, CAPACITY).unwrap();
    second.enter(QpState::INIT, &mut pair.a.cq);
    let depth = u64::from(CAPACITY.send_wqes);
    for id in 0..depth {
        post_send(&mut pair.a.qp, id).unwrap();
        post_recv(&mut second, depth + id).unwrap();
    }
    kill(&mut pair, 0);
    assert_eq!(pair.a.outcomes(), (0..2 * depth).map(|id| (id, FLUSHED)).collect::<Vec<_>>());
}

#[test]
fn a_process_cannot_post_to_a_dead_device() {
    let mut pair = ready_pair();
    let shape = TagShape::holding(1, 1).unwrap();
    let (mut srq, mut tags) =
        pair.sim.create_matching_srq(&pair.a.context, 4, 1, shape, &mut pair.a.cq).unwrap();
    kill(&mut pair, 0);
    assert_eq!(post_send(&mut pair.a.qp, 1), Err(PostError::DeviceDead));
    assert_eq!(post_recv(&mut pair.a.qp, 2), Err(PostError::DeviceDead));
    assert_eq!(srq.post(3, &[]), Err(PostError::DeviceDead));
    let sync = TagOperation { opcode: TagOpcode::SYNC, ..TagOperation::default() };
    assert_eq!(tags.post(sync), Err(PostError::DeviceDead));
    assert_eq!(pair.a.cq.try_poll().err(), Some(PollError::DeviceDead));
}

#[test]
fn a_kernel_client_can_drain_a_qp_of_a_dead_device() {
    let mut pair = ready_pair();
    let End { mut context, mut cq, .. } = End::new(&mut pair.sim, 0);
    context.privileged = true;
    let mut qp = pair.sim.create_qp(&context, &mut cq, CAPACITY).unwrap();
    qp.enter(QpState::INIT, &mut cq);
    assert_eq!(post_send(&mut qp, 1), Err(PostError::BadState));
    kill(&mut pair, 0);
    assert!(qp.send.will_flush(&context));

    // The send queue has the lower cookie, so its flush makes the scan start over.
    for id in [2, 4] {
        post_recv(&mut qp, id).unwrap();
        assert_eq!(cq.poll().map(|done| (done.id, done.cqe.status)), Some((id, FLUSHED)));
        post_send(&mut qp, id + 1).unwrap();
        assert!(cq.has_pending_flush());
        assert_eq!(cq.poll().map(|done| (done.id, done.cqe.status)), Some((id + 1, FLUSHED)));
        assert_eq!(cq.try_poll().err(), Some(PollError::DeviceDead));
    }
}

/// Gives `b` a QP on an SRQ of two WQEs, and has `a` use up `messages` of them.
fn pair_on_srq(messages: u64) -> (Pair, vhca_sim::Srq) {
    let mut pair = Pair::new();
    let Pair { sim, a, b } = &mut pair;
    let mut srq = sim.create_srq(&b.context, 2, 1, None).unwrap();
    *a = End::new(sim, 0);
    b.qp = sim.create_qp_of(Transport::RC, &b.context, &mut b.cq, CAPACITY, Some(&srq)).unwrap();
    sim.connect(&a.qp, &b.qp, Settings::default(), QpState::RTS).unwrap();
    sim.connect(&b.qp, &a.qp, Settings::default(), QpState::RTS).unwrap();
    (1..=2).for_each(|id| srq.post(id, &[]).unwrap());
    (0..messages).for_each(|id| pair.post_list(empty(id, SendOpcode::SEND), &[]));
    assert_eq!(pair.settle().len() as u64, messages);
    (pair, srq)
}

#[test]
fn the_receives_of_an_srq_are_not_flushed() {
    let (mut pair, _srq) = pair_on_srq(1);
    kill(&mut pair, 1);
    assert_eq!(pair.b.outcomes(), [(1, OK)]);
    assert_eq!(pair.b.cq.try_poll().err(), Some(PollError::DeviceDead));
}

#[test]
fn a_purge_gives_an_srq_its_places_back() {
    let (mut pair, mut srq) = pair_on_srq(2);
    assert_eq!(srq.post(3, &[]), Err(PostError::Full));
    enter(&mut pair.sim, &pair.b.qp, QpState::RESET);
    pair.b.qp.enter(QpState::RESET, &mut pair.b.cq);
    assert_eq!(pair.b.outcomes(), []);
    assert_eq!([3, 4, 5].map(|id| srq.post(id, &[])), [Ok(()), Ok(()), Err(PostError::Full)]);
}

#[test]
fn a_reset_qp_has_nothing_to_complete_or_to_flush() {
    let mut pair = ready_pair();
    let mut other = pair.sim.create_qp(&pair.a.context, &mut pair.a.cq, CAPACITY).unwrap();
    other.enter(QpState::INIT, &mut pair.a.cq);
    post_recv(&mut other, 9).unwrap();
    post_send(&mut pair.a.qp, 1).unwrap();
    pair.sim.settle();
    post_send(&mut pair.a.qp, 2).unwrap();
    post_recv(&mut pair.a.qp, 3).unwrap();
    enter(&mut pair.sim, &pair.a.qp, QpState::RESET);
    pair.a.qp.enter(QpState::RESET, &mut pair.a.cq);
    kill(&mut pair, 0);
    assert_eq!(pair.a.outcomes(), [(9, FLUSHED)]);
}
