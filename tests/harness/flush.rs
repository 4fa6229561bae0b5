//! FLUSH and the atomic WRITE.

use vhca_abi::{
    cqe::CqeStatus,
    memory::Access,
    queue::{Segment, SendRequest},
    wqe::{FlushScope, SendOpcode as Op},
};

use crate::pair::*;

#[test]
fn an_atomic_write_stores_an_aligned_word_once() {
    let mut pair = Pair::new();
    let write = |pair: &mut Pair, offset| {
        let usual = request(1, Op::ATOMIC_WRITE, pair.b.mr.sge(offset, 8));
        pair.post_list(SendRequest { segment: operands(0x0102_0304_0506_0708, 0), ..usual }, &[]);
    };
    pair.lose(&[1]);
    write(&mut pair, 16);
    assert_eq!((pair.settle(), pair.b.word(16)), (vec![], 0x0102_0304_0506_0708));
    pair.b.mr.memory.write(16, &[0; 8]);
    assert_eq!((pair.after(LONG), pair.b.word(16)), (vec![(1, OK)], 0));
    write(&mut pair, 20);
    assert_eq!((pair.settle(), pair.b.word(20)), (vec![(1, CqeStatus::REMOTE_INVALID_REQUEST)], 0));
}

#[test]
fn a_flush_needs_its_right_and_its_range_and_cannot_ask_for_persistence() {
    let (all, refused) = (Access::ALL, CqeStatus::REMOTE_ACCESS);
    for (access, length, placement, whole, status, cause) in [
        (all, 100, 1, 0, OK, ""),
        (all, 101, 1, 1, OK, ""),
        (all, 101, 1, 0, refused, "are not within rkey"),
        (all, 100, 3, 0, refused, "asks for persistence"),
        (Access::REMOTE_READ, 0, 1, 1, refused, "lacks FLUSH"),
    ] {
        let mut pair = Pair::new();
        let mr = pair.sim.register(&pair.b.context, 100, 0, access).unwrap();
        let segment = Segment::Flush(FlushScope { length, placement, whole, reserved: [0; 10] });
        pair.post_list(SendRequest { segment, ..request(1, Op::FLUSH, mr.sge(0, 0)) }, &[]);
        assert_eq!(pair.settle(), [(1, status)], "{cause}");
        assert!(status == OK || pair.last_error(1).contains(cause), "{cause}");
        assert!(status == OK || pair.last_error(0).contains(&format!("(FLUSH, {length} bytes)")));
    }
}
