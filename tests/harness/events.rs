//! The HCA's stream of events, as an observer sees it.

use std::sync::mpsc::{Receiver, channel};

use vhca_abi::wqe::{SendOpcode as Op, Sge};
use vhca_hca::Event;

use crate::pair::*;

/// Attaches an observer to node 0, which keeps what `pick` returns.
fn watch<T: Send + 'static>(pair: &mut Pair, pick: fn(Event<'_>) -> Option<T>) -> Receiver<T> {
    let (sender, receiver) = channel();
    pair.sim.fabric.envs()[0].attach(move |event: Event<'_>| {
        if let Some(picked) = pick(event) {
            sender.send(picked).ok();
        }
    });
    receiver
}

#[test]
fn a_write_is_reported_in_the_order_of_cause_and_effect() {
    let mut pair = Pair::new();
    let steps = watch(&mut pair, |event| match event {
        Event::Doorbell { .. } => Some("doorbell"),
        Event::Posted(_) => Some("posted"),
        Event::WqeBegun { .. } => Some("begun"),
        Event::Sent(_) => Some("sent"),
        Event::Received(_) => Some("ACK"),
        Event::CqeWritten(..) => Some("CQE"),
        _ => None,
    });
    pair.post(1, Op::WRITE, 0, 8);
    assert_eq!(pair.settle(), [(1, OK)]);
    let steps: Vec<_> = steps.try_iter().collect();
    assert_eq!(steps, ["doorbell", "posted", "begun", "sent", "ACK", "CQE"]);
}

#[test]
fn no_wqe_behind_a_malformed_one_is_valid() {
    let mut pair = Pair::new();
    let posted = watch(&mut pair, |event| match event {
        Event::Posted(wqe) => Some(wqe.is_valid),
        _ => None,
    });
    // An atomic must have 8 bytes.
    for (opcode, length) in [(Op::WRITE, 8), (Op::FETCH_ADD, 4), (Op::WRITE, 8)] {
        let mut request = request(1, opcode, pair.b.mr.sge(0, 8));
        if opcode == Op::FETCH_ADD {
            request.segment = operands(1, 0);
        }
        pair.a.qp.send.post(&request, &[Sge { length, ..pair.a.mr.sge(0, 8) }]).unwrap();
    }
    pair.sim.ring(&mut pair.a.qp).unwrap();
    pair.settle();
    assert_eq!(posted.try_iter().collect::<Vec<_>>(), [true, false, false]);
}

#[test]
fn a_dma_of_payload_that_fails_is_not_counted() {
    let mut pair = Pair::new();
    pair.inject("fail-dma=payload,hca=node0");
    pair.post(1, Op::WRITE, 0, 8);
    pair.sim.settle();
    let counters = pair.sim.counters(0);
    assert_eq!((counters.errors.faults.get(), counters.dma.payload.reads.get()), (1, 0));
}
