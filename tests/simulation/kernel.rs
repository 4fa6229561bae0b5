//! A kernel that takes pages away at random, and is slow to answer faults.

use fastrand::Rng;
use vhca_abi::command::PageFault;
use vhca_sim::{OdpMr, Sim};

use crate::random::Draw;

pub struct Kernel {
    /// It takes no pages while this is set.
    pub relents: bool,
    /// Each with its node.
    pub mrs: Vec<(usize, OdpMr)>,
    taken: Vec<(usize, PageFault)>,
    rng: Rng,
}

impl Kernel {
    pub fn new(rng: Rng) -> Self {
        Self { relents: false, mrs: Vec::new(), taken: Vec::new(), rng }
    }

    /// Takes a node's faults, which an event has told of.
    pub fn take_faults(&mut self, sim: &mut Sim, node: usize) {
        while let Some(fault) = sim.take_page_fault(node).unwrap() {
            self.taken.push((node, fault));
        }
    }

    /// Answers any one page fault, at times with only its first page. Returns whether there was one.
    pub fn answer(&mut self, sim: &mut Sim) -> bool {
        let Some(index) = self.rng.choice(0..self.taken.len()) else { return false };
        let (node, mut fault) = self.taken.swap_remove(index);
        fault.pages = self.rng.pick(&[1, fault.pages]);
        let is_meant = |own: &&(usize, OdpMr)| (own.0, own.1.mr.mkey) == (node, fault.key);
        self.mrs.iter().find(is_meant).expect("a page fault outside every ODP MR").1.serve(&fault);
        sim.resolve_page_fault(node, &fault, false).unwrap();
        true
    }

    /// What it does between two passes.
    pub fn act(&mut self, sim: &mut Sim) {
        if self.rng.one_in(3) {
            self.answer(sim);
        }
        if !self.relents
            && self.rng.one_in(12)
            && let Some((_, odp)) = self.rng.choice(&self.mrs)
        {
            let first = self.rng.usize(..odp.pages());
            sim.evict(odp, first..odp.pages().min(first + self.rng.usize(1..10))).unwrap();
        }
    }
}
