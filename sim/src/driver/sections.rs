//! A simulated fabric in sections, whose passes come in an order that a seed or the caller chooses.

use fastrand::Rng;
use vhca_fabric::{Fabric, Section};

use super::{PASS, Sim};

#[derive(Default)]
pub(super) struct Sections {
    /// Empty while the fabric is whole.
    all: Vec<Section>,
    /// If set, each pass chooses at random whether to split, and which section runs.
    rng: Option<Rng>,
    passes: u64,
}

impl Sections {
    #[inline]
    pub(super) fn may_exist(&self) -> bool {
        self.rng.is_some() || !self.all.is_empty()
    }
}

impl Sim {
    /// Puts each node in the section that `assignment` has for it, until the whole fabric is needed.
    /// Only the routes that have been used since [`Fabric::meter`] need no join.
    pub fn split(&mut self, assignment: &[usize]) {
        self.sections.all = self.whole().split(assignment);
    }

    /// From now on, splits the fabric at random, and lets its sections run at random paces.
    pub fn split_at_random(&mut self, seed: u64) {
        self.whole().meter(true);
        self.sections.rng = Some(Rng::with_seed(seed));
    }

    /// Returns the fabric, after joining its sections.
    pub fn whole(&mut self) -> &mut Fabric {
        if !self.sections.all.is_empty() {
            self.fabric.join(self.now, std::mem::take(&mut self.sections.all));
        }
        &mut self.fabric
    }

    /// Returns how many passes sections have had.
    pub fn section_passes(&self) -> u64 {
        self.sections.passes
    }

    /// Runs one pass of one section, while the others stand still. Returns whether it had work.
    pub fn step_section(&mut self, index: usize) -> bool {
        self.now = self.now + PASS;
        self.sections.passes += 1;
        let interrupt = |node: usize, vectors| self.drivers[node].interrupt(vectors);
        self.sections.all[index].poll(self.now, interrupt, drop)
    }

    /// Returns whether there was work, or `None` if the whole fabric is to have this pass.
    pub(super) fn pass_in_sections(&mut self) -> Option<bool> {
        let count = self.sections.all.len();
        if self.sections.all.iter().any(Section::needs_fabric) {
            self.whole();
            return None;
        }
        let first = match &mut self.sections.rng {
            Some(rng) if count == 0 => {
                if rng.bool() && self.fabric.can_split() {
                    let nodes = self.drivers.len();
                    let assignment: Vec<_> = (0..nodes).map(|_| rng.usize(..nodes)).collect();
                    self.split(&assignment);
                    return Some(true);
                }
                return None;
            }
            Some(rng) => rng.usize(..count),
            None => 0,
        };
        let worked = (0..count).any(|turn| self.step_section((first + turn) % count));
        Some(worked || self.sections.all.iter().any(Section::needs_fabric))
    }
}
