//! One seed's run: software acts at random between the fabric's passes, until all is done.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use vhca_abi::{
    cqe::CqeOpcode,
    event::EventKind,
    ids::Lid,
    qp::{QpAttributes, QpMask, QpState},
};
use vhca_sim::Completion;

use crate::{
    link::Link,
    random::Draw,
    tally::Tally,
    world::{Completions, Mode, Pause, Queue, Sender, World},
};

/// A run that goes this many passes without a send completing has stalled.
pub const PATIENCE: u32 = 50_000;
/// After this many, the kernel leaves the pages alone. A packet needs all its pages at once and
/// faults on one entry at a time, so a long list can lose them as fast as they come.
const THRASHING: u32 = 5_000;

/// Panics if the device and the model disagree.
pub fn run(seed: u64) -> Tally {
    play(World::new(seed, Mode::Plain))
}

/// Does the same under `--adversarial`, which must keep every promise too.
pub fn run_adversarial(seed: u64) -> Tally {
    play(World::new(seed, Mode::Adversarial))
}

/// Does the same with the HCAs in sections, as on several threads.
pub fn run_in_sections(seed: u64) -> Tally {
    let mut world = World::new(seed, Mode::Sections);
    world.sim.split_at_random(seed);
    finish(world, &AtomicU64::new(0))
}

fn play(mut world: World) -> Tally {
    let link = Link::new(world.model.faults, world.rng.fork(), world.peers());
    let wraps = Arc::clone(&link.wraps);
    world.sim.fabric.set_tap(Some(Box::new(link)));
    finish(world, &wraps)
}

fn finish(mut world: World, wraps: &AtomicU64) -> Tally {
    world.work();
    world.empty_the_link();
    world.model.finish();

    let World { mut sim, model, mut tally, .. } = world;
    tally.add("passes of sections", sim.section_passes());
    sim.whole().stats().hcas.iter().for_each(|hca| tally.add_counters(&hca.counters));
    tally.add("PSN wraps", wraps.load(Ordering::Relaxed));
    if !model.faults.any() {
        tally.add("faultless links", 1);
        // A retry would hide a lost ACK or a forgotten quantum.
        for name in ["transport.timeouts", "transport.naks_sent"] {
            assert_eq!(tally.get(name), 0, "{name} on a faultless link");
        }
    }
    tally
}

impl World {
    fn work(&mut self) {
        // How rarely software posts and polls decides which queues run full, and which run dry.
        let [sends, receives, polls] = [(); 3].map(|()| self.rng.pick(&[1, 1, 2, 5]));
        let mut fruitless_passes = 0;
        let is_busy = |sender: &Sender| sender.quota > 0 || sender.pause.is_some();
        while self.senders.iter().any(is_busy) || !self.model.is_done() {
            if self.rng.one_in(sends) {
                self.post_sends();
            }
            if self.rng.one_in(receives) {
                self.post_receives();
            }
            if !self.sim.step() && self.rng.bool() {
                self.sim.sleep(8 * self.rng.duration());
            }
            self.disturb();
            self.model.heap.kernel.relents = fruitless_passes >= THRASHING;
            self.model.heap.kernel.act(&mut self.sim);
            self.take_events();
            let has_completed = self.rng.one_in(polls) && self.poll();
            fruitless_passes = if has_completed { 0 } else { fruitless_passes + 1 };
            assert!(fruitless_passes < PATIENCE, "stalled at {:?}", self.oldest_requests());
        }
    }

    /// Lets late packets arrive and every timer run out.
    fn empty_the_link(&mut self) {
        for _ in 0..PATIENCE {
            let is_busy = self.sim.step();
            self.take_events();
            if !is_busy && !self.model.heap.kernel.answer(&mut self.sim) {
                if self.sim.whole().next_deadline().is_none() {
                    self.poll();
                    return;
                }
                self.sim.sleep(Duration::MAX);
            }
        }
        panic!("the fabric stays busy with no work left");
    }

    fn post_sends(&mut self) {
        for _ in 0..self.rng.pick(&[1, 1, 4]) {
            let sender = self.rng.usize(..self.senders.len());
            let count = self.rng.pick(&[1, 1, 1, 2, 5, 40]);
            self.post_batch(sender, count);
        }
    }

    fn post_receives(&mut self) {
        let inbox = self.rng.usize(..self.inboxes.len());
        for _ in 0..self.rng.pick(&[1, 2, 8]) {
            self.post_receive(inbox);
        }
    }

    /// Now and then, changes a queue that is in use.
    fn disturb(&mut self) {
        match self.rng.u32(..300) {
            0 => {
                let index = self.rng.usize(..self.cqs.len());
                let Completions { cq, demand, .. } = &mut self.cqs[index];
                self.sim.resize_cq(cq, *demand * self.rng.u32(1..=3)).unwrap();
                self.tally.add("CQ resizes", 1);
            }
            1 | 2 => {
                let index = self.rng.usize(..self.inboxes.len());
                let inbox = &mut self.inboxes[index];
                if let Queue::Shared(srq) | Queue::Xrc(srq) = &mut inbox.queue {
                    self.sim.resize_srq(srq, inbox.depth as u32 * self.rng.u32(1..=3)).unwrap();
                    self.tally.add("SRQ resizes", 1);
                }
            }
            3..6 => self.pause_a_sender(),
            6..30 => self.resume_senders(),
            _ => {}
        }
    }

    fn pause_a_sender(&mut self) {
        let index = self.rng.usize(..self.senders.len());
        let (sender, awaits_event) = (&mut self.senders[index], self.rng.bool());
        if sender.pause.is_none() {
            sender.pause = Some(Pause { awaits_event, last_id: self.last_id });
            let mask = QpMask::DRAIN_EVENT.when(awaits_event);
            self.sim
                .modify(&sender.qp, QpState::SQD, mask, QpAttributes::default())
                .expect("the QP has left RTS");
        }
    }

    fn resume_senders(&mut self) {
        for sender in &mut self.senders {
            if sender.pause.take_if(|pause| !pause.awaits_event).is_some() {
                let attributes = QpAttributes::default();
                self.sim
                    .modify(&sender.qp, QpState::RTS, QpMask::NONE, attributes)
                    .expect("the QP has left SQD");
            }
        }
    }

    /// The only events of a correct run are page faults, and those that a pause has asked for.
    fn take_events(&mut self) {
        for node in 0..self.nodes {
            for (kind, object) in self.sim.take_events(node) {
                if kind == EventKind::PAGE_FAULT {
                    self.model.heap.kernel.take_faults(&mut self.sim, node);
                    continue;
                }
                let name = kind.name().unwrap_or("an unknown event");
                assert!(kind == EventKind::SQ_DRAINED, "{name} for {object} on node {node}");
                let sender = self.sender_at(node, object);
                let pause = self.senders[sender].pause.as_mut().filter(|pause| pause.awaits_event);
                pause.expect("a drain that nobody waits for").awaits_event = false;
                self.tally.add("drained send queues", 1);
            }
        }
    }

    /// Shows every new CQE to the model. Returns whether a send has completed.
    fn poll(&mut self) -> bool {
        let mut sends = Vec::new();
        for index in 0..self.cqs.len() {
            let node = self.cqs[index].owner.node;
            for completion @ Completion { cqe, .. } in self.cqs[index].cq.drain() {
                self.tally.record(&cqe);
                if matches!(cqe.opcode, CqeOpcode::RECV | CqeOpcode::RECV_WRITE) {
                    // Asking the fabric for the LID would join its sections.
                    self.model.complete_receive((Lid(node as u16 + 1), cqe.qp), completion);
                } else {
                    sends.push((index, self.sender_at(node, cqe.qp.0), completion));
                }
            }
        }
        for &(cq, index, completion) in &sends {
            let sender = &self.senders[index];
            assert_eq!(cq, sender.cq, "{completion:?} is on another QP's CQ");
            let may_run = sender.pause.is_none_or(|pause| completion.id <= pause.last_id);
            assert!(may_run, "{completion:?} began in SQD");
            self.model.complete_send(index, completion);
        }
        !sends.is_empty()
    }

    fn sender_at(&self, node: usize, number: u32) -> usize {
        let mut qps = self.senders.iter().map(|sender| &sender.qp);
        let index = qps.position(|qp| (qp.context.node, qp.number.0) == (node, number));
        index.expect("no such QP has a send queue")
    }

    fn oldest_requests(&self) -> Vec<String> {
        let describe = |index: usize| {
            let (qp, work) = (&self.senders[index].qp, self.model.senders[index].front()?);
            Some(format!(
                "{:?} {} of {:?} on node {}",
                work.opcode, work.id, qp.number, qp.context.node
            ))
        };
        (0..self.senders.len()).filter_map(describe).collect()
    }
}
