//! MWs, invalidation, and MRs that change.

use vhca_abi::{
    command::{CreateKey, DestroyKey, ReplaceKey, Status},
    cqe::{CqeFlags, CqeOpcode, CqeStatus as S},
    ids::Mkey,
    memory::{Access, WindowType as Type},
    qp::{QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::{Binding, SendOpcode as Op, Sge},
};
use vhca_fabric::Verdict;
use vhca_sim::Mr;

use crate::pair::*;

/// The MW lies here in the responder's MR, across a page boundary.
const START: usize = 4000;
const LENGTH: usize = 200;

fn bind_request(
    mr: &Mr,
    key: Mkey,
    window_type: Type,
    change: impl FnOnce(&mut Binding),
) -> SendRequest {
    let mut binding = Binding {
        length: LENGTH as u64,
        region: mr.mkey,
        access: Access::REMOTE,
        window_type,
        ..Binding::default()
    };
    change(&mut binding);
    SendRequest {
        segment: Segment::Bind(binding),
        ..request(1, Op::BIND, Sge { key, ..mr.sge(START, 0) })
    }
}

fn named(key: Mkey) -> Sge {
    Sge { key, ..Sge::default() }
}

impl Pair {
    /// Runs a request on the responder's own send queue.
    fn run_locally(&mut self, request: SendRequest) -> S {
        self.b.post(&mut self.sim, request, &[]);
        self.sim.settle();
        self.b.outcomes()[0].1
    }

    fn bind(&mut self, key: Mkey, window_type: Type, change: impl FnOnce(&mut Binding)) -> S {
        self.run_locally(bind_request(&self.b.mr, key, window_type, change))
    }

    fn mw(&mut self, window_type: Type, change: impl FnOnce(&mut Binding)) -> Mkey {
        let key = self.sim.create_mw(&self.b.context, window_type).unwrap().next();
        assert_eq!(self.bind(key, window_type, change), OK);
        key
    }

    /// Tries 8 bytes at `offset` in the MR, under `key`. After a failure it connects again.
    fn try_access(&mut self, opcode: Op, key: Mkey, offset: usize) -> S {
        self.post_list(
            request(1, opcode, Sge { key, ..self.b.mr.sge(offset, 0) }),
            &[self.a.mr.sge(0, 8)],
        );
        let status = self.settle()[0].1;
        if status != OK {
            self.connect();
        }
        status
    }

    fn destroy_key(&mut self, key: Mkey) -> Result<(), Status> {
        self.sim.command(1, &DestroyKey { key, reserved: 0 })
    }
}

#[test]
fn an_mw_grants_its_own_range_and_rights_and_no_more() {
    for window_type in [Type::ONE, Type::TWO] {
        for (opcode, right) in [
            (Op::WRITE, Access::REMOTE_WRITE),
            (Op::READ, Access::REMOTE_READ),
            (Op::FETCH_ADD, Access::REMOTE_ATOMIC),
        ] {
            let mut pair = Pair::new();
            pair.b.mr = pair
                .sim
                .register(&pair.b.context, MR_BYTES, 0, Access::LOCAL_WRITE | Access::BIND)
                .unwrap();
            let key = pair.mw(window_type, |binding| binding.access = right);
            let other = pair
                .mw(window_type, |binding| binding.access = Access(Access::REMOTE.0 & !right.0));
            for offset in [START, START + LENGTH - 8] {
                assert_eq!(pair.try_access(opcode, key, offset), OK);
            }
            for (key, offset) in [
                (key, START - 8),
                (key, START + LENGTH),
                (key.next(), START),
                (other, START),
                (pair.b.mr.mkey, START),
            ] {
                assert_eq!(pair.try_access(opcode, key, offset), S::REMOTE_ACCESS);
            }
        }
    }
}

#[test]
fn a_zero_based_mw_begins_at_address_zero() {
    let mut pair = Pair::new();
    let key = pair.mw(Type::TWO, |binding| binding.zero_based = 1);
    pair.a.mr.memory.write(0, &pattern(1, LENGTH));
    pair.post_list(request(1, Op::WRITE, named(key)), &[pair.a.mr.sge(0, LENGTH)]);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(
        pair.b.mr.memory.read(START - 1, LENGTH + 2),
        [&[0], &pattern(1, LENGTH)[..], &[0]].concat()
    );
    assert_eq!(pair.try_access(Op::WRITE, key, START), S::REMOTE_ACCESS);

    // Its aligned atomics would be misaligned in memory.
    let key = pair.sim.create_mw(&pair.b.context, Type::TWO).unwrap();
    let mut misaligned = bind_request(&pair.b.mr, key, Type::TWO, |binding| binding.zero_based = 1);
    misaligned.remote_address += 4;
    assert_eq!(pair.run_locally(misaligned), S::WINDOW_ERROR);
}

#[test]
fn an_mw_is_no_lkey_and_no_mr() {
    let mut pair = Pair::new();
    let key = pair.mw(Type::ONE, |_| {});
    let other = pair.sim.create_mw(&pair.b.context, Type::ONE).unwrap();
    assert_eq!(pair.bind(other, Type::ONE, |binding| binding.region = key), S::WINDOW_ERROR);
    pair.connect();
    let list = [Sge { key, ..pair.b.mr.sge(START, 8) }];
    pair.b.post(&mut pair.sim, request(1, Op::WRITE, pair.a.mr.sge(0, 0)), &list);
    pair.settle();
    assert_eq!(pair.b.outcomes(), [(1, S::LOCAL_PROTECTION)]);
}

#[test]
fn only_type_two_is_tied_to_the_qp_that_bound_it() {
    for (window_type, status) in [(Type::ONE, OK), (Type::TWO, S::REMOTE_ACCESS)] {
        let mut pair = Pair::new();
        let key = pair.mw(window_type, |_| {});
        pair.b.qp = pair.sim.create_qp(&pair.b.context, &mut pair.b.cq, CAPACITY).unwrap();
        pair.connect();
        assert_eq!(pair.try_access(Op::WRITE, key, START), status);
        assert_eq!(pair.run_locally(request(1, Op::INVALIDATE, named(key))), S::WINDOW_ERROR);
    }
}

#[test]
fn binding_type_one_again_ends_its_old_key_and_a_length_of_zero_unbinds_it() {
    let mut pair = Pair::new();
    let old = pair.mw(Type::ONE, |_| {});
    let new = old.next();
    assert_eq!(pair.bind(new, Type::ONE, |_| {}), OK);
    assert_eq!([old, new].map(|key| pair.try_access(Op::READ, key, START)), [S::REMOTE_ACCESS, OK]);
    assert_eq!(
        pair.bind(new, Type::ONE, |binding| (binding.length, binding.region) = (0, Mkey(0))),
        OK
    );
    assert_eq!(pair.try_access(Op::READ, new, START), S::REMOTE_ACCESS);
    assert_eq!(pair.destroy_key(pair.b.mr.mkey), Ok(()));
}

#[test]
fn a_bad_bind_fails_its_qp_and_changes_nothing() {
    let mut pair = Pair::new();
    let key = pair.mw(Type::ONE, |_| {});
    let stranger = pair.sim.open(1).unwrap();
    let mrs = [
        (&pair.b.context, Access::LOCAL_WRITE),
        (&pair.b.context, Access::BIND),
        (&stranger, Access::ALL),
    ]
    .map(|(context, access)| pair.sim.register(context, MR_BYTES, 0, access).unwrap());
    let bind = |change: fn(&mut Binding)| bind_request(&pair.b.mr, key.next(), Type::ONE, change);
    let mut bad = vec![
        bind(|binding| binding.length = (MR_BYTES - START + 1) as u64),
        bind(|binding| binding.length = u64::MAX),
        bind(|binding| binding.region = binding.region.next()),
        bind(|binding| binding.window_type = Type::TWO),
        bind(|binding| binding.zero_based = 1),
        bind(|binding| binding.access = Access::LOCAL_WRITE),
        bind(|binding| binding.reserved = 1),
        SendRequest { remote_address: pair.b.mr.address - 1, ..bind(|_| {}) },
        bind_request(&pair.b.mr, pair.b.mr.mkey, Type(0), |_| {}),
    ];
    bad.extend(mrs.iter().map(|mr| bind_request(mr, key.next(), Type::ONE, |_| {})));
    let foreign = pair.sim.create_mw(&stranger, Type::ONE).unwrap();
    let (bound, free) =
        (pair.mw(Type::TWO, |_| {}), pair.sim.create_mw(&pair.b.context, Type::TWO).unwrap());
    bad.extend([
        bind_request(&pair.b.mr, foreign, Type::ONE, |_| {}),
        bind_request(&pair.b.mr, bound.next(), Type::TWO, |_| {}),
        bind_request(&pair.b.mr, free, Type::TWO, |binding| binding.length = 0),
    ]);
    bad.extend(
        [key, bound.next(), pair.b.mr.mkey, Mkey(0)]
            .map(|key| request(1, Op::INVALIDATE, named(key))),
    );
    for request in bad {
        assert_eq!(pair.run_locally(request), S::WINDOW_ERROR, "{request:?}");
        assert_eq!(pair.states()[1], vhca_abi::qp::QpState::ERROR);
        pair.connect();
        assert_eq!([key, bound].map(|key| pair.try_access(Op::READ, key, START)), [OK; 2]);
    }
}

#[test]
fn type_two_is_invalidated_from_either_end_and_can_then_be_bound_again() {
    let mut pair = Pair::new();
    let key = pair.mw(Type::TWO, |_| {});
    for _ in 0..2 {
        assert_eq!(pair.run_locally(request(1, Op::INVALIDATE, named(key))), OK);
        assert_eq!(pair.try_access(Op::READ, key, START), S::REMOTE_ACCESS);
    }
    let key = key.next();
    assert_eq!(pair.bind(key, Type::TWO, |_| {}), OK);

    // The ACK is lost, so the SEND comes twice.
    pair.lose(&[3]);
    pair.post_recv(7, 0, 3 * MTU);
    pair.post_list(request(1, Op::SEND_INVALIDATE, named(key)), &[pair.a.mr.sge(0, 3 * MTU)]);
    pair.sim.settle();
    let cqe = pair.b.cq.drain()[0].cqe;
    assert_eq!(
        (cqe.status, cqe.flags, cqe.immediate),
        (OK, CqeFlags::INVALIDATED, key.0.to_le_bytes())
    );
    assert_eq!(pair.bind(key, Type::TWO, |_| {}), OK);
    assert_eq!(pair.after(LONG), [(1, OK)]);
    assert_eq!(pair.try_access(Op::READ, key, START), OK);
}

#[test]
fn a_peer_cannot_invalidate_an_mr_or_type_one() {
    let mut pair = Pair::new();
    for key in [pair.b.mr.mkey, pair.mw(Type::ONE, |_| {})] {
        pair.post_recv(7, 0, 8);
        pair.post_list(request(1, Op::SEND_INVALIDATE, named(key)), &[]);
        assert_eq!(pair.settle(), [(1, S::REMOTE_INVALID_REQUEST)]);
        assert_eq!(pair.b.outcomes(), [(7, S::REMOTE_INVALID_REQUEST)]);
        pair.connect();
        assert_eq!(pair.try_access(Op::READ, key, START), OK);
    }
}

#[test]
fn local_wqes_complete_in_order_once_each_and_use_no_psn() {
    for transport in [Transport::RC, Transport::UC] {
        let mut pair = Pair::of(transport);
        let mut key = pair.sim.create_mw(&pair.a.context, Type::TWO).unwrap();
        let first = pair.sim.query(&pair.a.qp).unwrap().send_psn;
        pair.lose(&[0, 3, 4, 9]);
        for _ in 0..20 {
            key = key.next();
            pair.post(1, Op::WRITE, 0, 8);
            pair.post_list(bind_request(&pair.a.mr, key, Type::TWO, |_| {}), &[]);
            pair.post_list(request(1, Op::INVALIDATE, named(key)), &[]);
        }
        pair.sim.run_for(LONG);
        let done: Vec<_> =
            pair.a.cq.drain().iter().map(|done| (done.cqe.opcode, done.cqe.status)).collect();
        assert_eq!(
            done,
            [CqeOpcode::WRITE, CqeOpcode::BIND, CqeOpcode::INVALIDATE]
                .map(|opcode| (opcode, OK))
                .repeat(20)
        );
        assert_eq!(pair.sim.query(&pair.a.qp).unwrap().send_psn, first.plus(20));
    }
}

#[test]
fn a_stream_of_responses_does_not_starve_a_bind() {
    let mut pair = Pair::new();
    let key = pair.sim.create_mw(&pair.b.context, Type::ONE).unwrap();
    (0..16).for_each(|id| pair.post(id, Op::READ, 0, MR_BYTES));
    pair.sim.step();
    pair.b.post(&mut pair.sim, bind_request(&pair.b.mr, key, Type::ONE, |_| {}), &[]);
    for _ in 0..4 {
        pair.sim.step();
    }
    assert_eq!(pair.b.outcomes(), [(1, OK)]);
    assert!(pair.a.outcomes().len() < 16);
}

fn replacement(pair: &mut Pair, mr: &Mr, access: Access) -> ReplaceKey {
    let (pages, pd) = (pair.sim.machine(1).translate(&mr.memory), pair.b.context.pd());
    let (address, key) = (mr.address, pair.b.mr.mkey);
    ReplaceKey {
        region: CreateKey {
            pages,
            address,
            length: MR_BYTES as u64,
            key,
            pd,
            access,
            ..Default::default()
        },
    }
}

#[test]
fn an_mr_stays_as_it_is_while_an_mw_is_bound_to_it() {
    let mut pair = Pair::new();
    let mr = pair.b.mr.clone();
    let replace = replacement(&mut pair, &mr, Access::ALL);
    let mws = [Type::ONE, Type::TWO].map(|window_type| pair.mw(window_type, |_| {}));
    for key in mws {
        assert_eq!(
            [pair.sim.command(1, &replace), pair.destroy_key(mr.mkey)],
            [Err(Status::IN_USE); 2]
        );
        pair.destroy_key(Mkey::new(key.index(), 0)).unwrap();
        assert_eq!(pair.try_access(Op::READ, key, START), S::REMOTE_ACCESS);
    }
    assert_eq!([pair.sim.command(1, &replace), pair.destroy_key(mr.mkey)], [Ok(()); 2]);
}

#[test]
fn a_replaced_mr_has_its_new_pages_and_rights_at_once() {
    let mut pair = Pair::new();
    let (key, new) =
        (pair.b.mr.mkey, pair.sim.register(&pair.b.context, MR_BYTES, 0, Access::NONE).unwrap());
    new.memory.write(START, &[9]);
    assert_eq!(pair.try_access(Op::WRITE, key, START), OK);
    let bad = replacement(&mut pair, &new, Access::REMOTE_WRITE);
    assert_eq!(pair.sim.command(1, &bad), Err(Status::BAD_PARAMETER));
    assert_eq!(pair.try_access(Op::WRITE, key, START), OK);

    let good = replacement(&mut pair, &new, Access::REMOTE_READ);
    pair.sim.command(1, &good).unwrap();
    assert_eq!((pair.try_access(Op::READ, key, START), pair.a.word(0)), (OK, 9));
    assert_eq!(pair.try_access(Op::WRITE, key, START), S::REMOTE_ACCESS);
}

/// The ways to take away the key of an MW that the responder has bound.
const INVALIDATIONS: [fn(&mut Pair, Mkey); 2] = [
    |pair, key| assert_eq!(pair.run_locally(request(1, Op::INVALIDATE, named(key))), OK),
    |pair, key| pair.destroy_key(key).unwrap(),
];

#[test]
fn a_late_copy_of_a_completed_read_does_no_harm_once_its_key_is_gone() {
    for invalidate in INVALIDATIONS {
        let mut pair = Pair::new();
        let key = pair.mw(Type::TWO, |_| {});
        pair.tap(|place, _| if place == 0 { Verdict::Duplicate(LONG / 2) } else { Verdict::Pass });
        assert_eq!(pair.try_access(Op::READ, key, START), OK);
        invalidate(&mut pair, key);
        assert_eq!(pair.after(LONG), []);
        assert_eq!(pair.sim.counters(1).transport.duplicate_requests.get(), 1);
        assert_eq!((pair.states(), pair.sim.take_events(1)), ([QpState::RTS; 2], vec![]));
        assert_eq!(pair.try_access(Op::READ, pair.b.mr.mkey, START), OK);
    }
}

#[test]
fn a_read_whose_key_is_gone_when_it_is_retried_fails() {
    for invalidate in INVALIDATIONS {
        let mut pair = Pair::new();
        let key = pair.mw(Type::TWO, |_| {});
        pair.lose(&[1]);
        let source = Sge { key, ..pair.b.mr.sge(START, 0) };
        pair.post_list(request(1, Op::READ, source), &[pair.a.mr.sge(0, 8)]);
        assert_eq!(pair.settle(), []);
        invalidate(&mut pair, key);
        assert_eq!(pair.after(LONG), [(1, S::REMOTE_ACCESS)]);
    }
}
