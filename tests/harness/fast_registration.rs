//! Fast registration, which only a privileged QP may ask for.

use vhca_abi::{
    cqe::CqeStatus,
    ids::Mkey,
    memory::{Access, WindowType},
    qp::QpState,
    queue::{Segment, SendRequest},
    wqe::{Registration, SendOpcode as Op, Sge},
};
use vhca_hca::CacheSize;
use vhca_sim::{Memory, Settings, Sim};

use crate::pair::*;

const BYTES: usize = 3 * 4096;
const ADDRESS: u64 = 0x7000_0100;

/// A pair whose responder has asked to register the memory, which the entry describes.
fn registering(privileged: bool) -> (Pair, Memory, Sge) {
    let mut sim = Sim::new(2, CacheSize::default()).unwrap();
    let [a, mut b] = [0, 1].map(|node| End::new(&mut sim, node));
    b.context.privileged = privileged;
    b.qp = sim.create_qp(&b.context, &mut b.cq, CAPACITY).unwrap();
    sim.connect(&a.qp, &b.qp, Settings::default(), QpState::RTS).unwrap();
    sim.connect(&b.qp, &a.qp, Settings::default(), QpState::RTS).unwrap();
    let key = Mkey(sim.create_mw(&b.context, WindowType::FAST).unwrap().0 + 1);
    let memory = sim.machine(1).scattered(BYTES, 0x100);
    let mut pair = Pair { sim, a, b };
    let target = Sge { address: ADDRESS, length: BYTES as u32, key };
    register(&mut pair, &memory, target);
    (pair, memory, target)
}

fn register(pair: &mut Pair, memory: &Memory, target: Sge) {
    let pages = pair.sim.machine(1).translate(memory);
    let mr = Registration {
        pages,
        length: BYTES as u64,
        access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        reserved: [0; 7],
    };
    let request =
        SendRequest { segment: Segment::Register(mr), ..request(1, Op::REGISTER, target) };
    pair.b.post(&mut pair.sim, request, &[]);
    pair.sim.settle();
}

fn write(pair: &mut Pair, target: Sge) -> CqeStatus {
    pair.a.mr.memory.write(0, &pattern(1, BYTES));
    pair.post_list(request(2, Op::WRITE, target), &[pair.a.mr.sge(0, BYTES)]);
    pair.settle()[0].1
}

#[test]
fn a_fast_registration_mr_works_until_either_end_invalidates_it() {
    for is_remote in [false, true] {
        let (mut pair, memory, target) = registering(true);
        assert_eq!((pair.b.outcomes(), write(&mut pair, target)), (vec![(1, OK)], OK));
        assert_eq!(memory.read(0, BYTES), pattern(1, BYTES));
        if is_remote {
            pair.post_recv(3, 0, 0);
            pair.post_list(request(3, Op::SEND_INVALIDATE, target), &[]);
        } else {
            pair.b.post(&mut pair.sim, request(3, Op::INVALIDATE, target), &[]);
        }
        pair.settle();
        assert_eq!(pair.b.outcomes(), [(3, OK)]);
        assert_eq!(write(&mut pair, target), CqeStatus::REMOTE_ACCESS);
    }
}

#[test]
fn an_ordinary_qp_cannot_register() {
    let (mut pair, memory, target) = registering(false);
    assert_eq!(pair.b.outcomes(), [(1, CqeStatus::LOCAL_QP_OPERATION)]);
    pair.connect();
    assert_eq!(write(&mut pair, target), CqeStatus::REMOTE_ACCESS);
    assert_eq!(memory.read(0, BYTES), [0; BYTES]);
}
