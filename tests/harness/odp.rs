//! ODP MRs: who waits for a page, who fails, and that a page which has gone is not used.

use std::time::Duration;

use vhca_abi::{
    command::{PageFault, ResolveFault},
    cqe::CqeStatus,
    event::EventKind,
    memory::{Access, PageRights},
    qp::{QpState, Transport},
    wqe::SendOpcode as Op,
};
use vhca_sim::{OdpMr, Settings};

use crate::{datagrams::datagram, pair::*};

const PAGE: usize = 4096;

/// Gives the end on `node` an ODP MR in place of its own.
fn page(pair: &mut Pair, node: usize) -> OdpMr {
    let end = if node == 0 { &mut pair.a } else { &mut pair.b };
    let odp = pair.sim.register_odp(&end.context, MR_BYTES, 0, Access::ALL).unwrap();
    end.mr = odp.mr.clone();
    odp
}

/// The one fault that a node has.
fn fault(pair: &mut Pair, node: usize) -> PageFault {
    pair.sim.run_for(Duration::from_millis(20));
    let fault = pair.sim.take_page_fault(node).unwrap().unwrap();
    assert_eq!(pair.sim.take_events(node), [(EventKind::PAGE_FAULT, fault.qp.0)]);
    assert_eq!(pair.sim.take_page_fault(node), Ok(None));
    fault
}

fn serve(pair: &mut Pair, node: usize, odp: &OdpMr) -> PageFault {
    let fault = fault(pair, node);
    odp.serve(&fault);
    pair.sim.resolve_page_fault(node, &fault, false).unwrap();
    fault
}

#[test]
fn each_operation_waits_for_its_pages_on_either_side_with_no_timeout() {
    for (opcode, node) in
        [Op::WRITE, Op::READ, Op::FETCH_ADD].into_iter().flat_map(|op| [(op, 0), (op, 1)])
    {
        let mut pair = Pair::with(settings(|it| (it.timeout, it.retry) = (0, 0)));
        let (odp, length) = (page(&mut pair, node), if opcode.is_atomic() { 8 } else { 5 * PAGE });
        let source = if opcode == Op::WRITE { &pair.a } else { &pair.b };
        source.mr.memory.write(PAGE + 8, &pattern(1, length));
        pair.post(1, opcode, PAGE + 8, length);
        assert_eq!(pair.after(LONG), []);

        let fault = serve(&mut pair, node, &odp);
        let writes = (opcode, node) != (Op::WRITE, 0) && (opcode, node) != (Op::READ, 1);
        let pages = if opcode.is_atomic() { 1 } else { 6 };
        assert_eq!(
            (fault.key, fault.page, fault.pages, fault.write),
            (odp.mr.mkey, 1, pages, writes.into())
        );
        assert_eq!(pair.after(LONG), [(1, OK)], "{opcode:?} {node}");
        let target = if opcode == Op::WRITE { &pair.b } else { &pair.a };
        assert!(target.mr.memory.read(PAGE + 8, length) == pattern(1, length));
        assert_eq!(pair.sim.counters(1).transport.rnr_naks_sent.get() > 0, node == 1);
        assert_eq!(pair.sim.counters(node).paging.faults.get(), 1);
    }
}

#[test]
fn a_slow_fault_costs_no_retry_and_stalls_no_other_qp() {
    for (opcode, node) in [(Op::WRITE, 0), (Op::WRITE, 1), (Op::READ, 0), (Op::READ, 1)] {
        let mut pair = Pair::new();
        let odp = page(&mut pair, node);
        odp.map(0..2, PageRights::ALL);
        pair.post(1, opcode, 0, 4 * PAGE);
        let (mut other, peer) = connected_ends(&mut pair.sim, [0, 1], Settings::default());
        other.stream_to(&mut pair.sim, &peer, 1);
        assert_eq!(pair.after(10 * LONG), []);
        other.assert_streamed(&peer, 1);
        assert_eq!(serve(&mut pair, node, &odp).page, 2);
        assert_eq!(pair.after(LONG), [(1, OK)], "{opcode:?} {node}");
    }
}

#[test]
fn a_refused_page_fails_the_request_as_a_bad_key_would_and_is_named() {
    use CqeStatus as S;
    for (opcode, node, status, right) in [
        (Op::SEND, 0, S::LOCAL_PROTECTION, "reading"),
        (Op::READ, 0, S::LOCAL_PROTECTION, "writing"),
        (Op::SEND, 1, S::REMOTE_OPERATION, "writing"),
        (Op::WRITE, 1, S::REMOTE_ACCESS, "writing"),
        (Op::READ, 1, S::REMOTE_ACCESS, "reading"),
        (Op::FETCH_ADD, 1, S::REMOTE_ACCESS, "writing"),
    ] {
        let mut pair = Pair::new();
        let odp = page(&mut pair, node);
        if right == "writing" {
            odp.map(0..odp.pages(), PageRights::READ);
        }
        pair.post_recv(7, 3 * PAGE, 8);
        pair.post(1, opcode, 3 * PAGE, 8);
        let fault = fault(&mut pair, node);
        pair.sim.resolve_page_fault(node, &fault, true).unwrap();
        assert_eq!(pair.after(LONG), [(1, status)], "{opcode:?} {node}");
        let (address, key) = (odp.mr.address + 3 * PAGE as u64, fault.key.0);
        let said = pair.last_error(node);
        assert!(
            said.ends_with(&format!(
                "the page at {address:#x} of the ODP MR {key:#x} is not mapped for {right}"
            )),
            "{said}"
        );
        assert_eq!(odp.mr.memory.read(3 * PAGE, 8), [0; 8]);
    }
}

#[test]
fn the_oldest_of_two_requests_whose_pages_are_refused_fails() {
    for (node, status) in [(0, CqeStatus::LOCAL_PROTECTION), (1, CqeStatus::REMOTE_ACCESS)] {
        let mut pair = Pair::new();
        page(&mut pair, node);
        pair.post(1, Op::READ, 0, 8);
        pair.post(2, Op::WRITE, PAGE, 8);
        for _ in 0..4 {
            pair.sim.run_for(Duration::from_millis(20));
            if let Some(fault) = pair.sim.take_page_fault(node).unwrap() {
                pair.sim.resolve_page_fault(node, &fault, true).unwrap();
            }
        }
        assert_eq!(pair.after(LONG), [(1, status), (2, CqeStatus::FLUSHED)]);
    }
}

#[test]
fn a_refusal_that_was_not_needed_fails_no_later_request() {
    let mut pair = Pair::new();
    let odp = page(&mut pair, 1);
    pair.post(1, Op::WRITE, 0, 8);
    let fault = fault(&mut pair, 1);
    pair.sim.resolve_page_fault(1, &fault, true).unwrap();
    odp.serve(&fault);
    assert_eq!(pair.after(LONG), [(1, OK)]);
    pair.sim.evict(&odp, 0..1).unwrap();
    pair.post(2, Op::WRITE, 0, 8);
    serve(&mut pair, 1, &odp);
    assert_eq!(pair.after(LONG), [(2, OK)]);
}

#[test]
fn a_page_that_goes_in_the_middle_of_a_message_is_asked_for_again() {
    let mut pair = Pair::new();
    let odp = page(&mut pair, 1);
    odp.map(0..odp.pages(), PageRights::ALL);
    pair.post(1, Op::WRITE, 0, MR_BYTES);
    assert_eq!(pair.settle(), [(1, OK)]);

    pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
    pair.post(2, Op::WRITE, 0, MR_BYTES);
    pair.sim.step();
    pair.sim.evict(&odp, 0..odp.pages()).unwrap();
    assert!(serve(&mut pair, 1, &odp).page > 0);
    assert_eq!(pair.after(LONG), [(2, OK)]);
    assert!(odp.mr.memory.read(0, MR_BYTES) == pattern(1, MR_BYTES));
    let counters = &pair.sim.counters(1).paging;
    assert_eq!((counters.invalidations.get(), counters.invalidated_pages.get()), (1, 64));
}

#[test]
fn datagrams_wait_in_order_for_a_receives_page_as_long_as_there_is_room() {
    let mut pair = Pair::of(Transport::UD);
    let odp = page(&mut pair, 1);
    (0..4).for_each(|id| pair.post_recv(id, 100 * id as usize, 100));
    for id in 0..300 {
        pair.a.mr.memory.write(0, &[id as u8]);
        let request = datagram(&mut pair.sim, id, &pair.b);
        pair.post_list(request, &[pair.a.mr.sge(0, 1)]);
        assert_eq!(pair.settle(), [(id, OK)]);
    }
    serve(&mut pair, 1, &odp);
    assert_eq!(pair.b.outcomes(), [0, 1, 2, 3].map(|id| (id, OK)));
    assert_eq!([40, 140, 240, 340].map(|place| odp.mr.memory.read(place, 1)[0]), [0, 1, 2, 3]);
    let dropped = &pair.sim.counters(1).dropped;
    assert_eq!((dropped.page_fault.get(), dropped.no_receive.get()), (300 - 256, 256 - 4));
}

#[test]
fn the_answer_to_a_fault_from_before_a_reset_changes_nothing() {
    let mut pair = Pair::new();
    let odp = page(&mut pair, 0);
    pair.post(1, Op::WRITE, 0, 8);
    let old = fault(&mut pair, 0);
    pair.connect();
    pair.post(2, Op::WRITE, 0, 8);
    pair.sim.settle();
    pair.sim.resolve_page_fault(0, &old, true).unwrap();
    pair.sim.command(0, &ResolveFault::default()).unwrap();
    serve(&mut pair, 0, &odp);
    assert_eq!((pair.settle(), pair.states()), (vec![(2, OK)], [QpState::RTS; 2]));
}
