// SPDX-License-Identifier: GPL-2.0

//! A kernel CQ, and the queues that complete to it.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

use super::{memory::QueueMemory, KernelDoorbell, KernelSrq};
use crate::{
    abi::{
        cqe::{CqShape, Cqe, CqeFlags},
        ids::CqNumber,
        memory::Translation,
        queue::{CompletionQueue, WorkLog},
    },
    hca::Hca,
    rdma::{Completion, QpToken},
};

/// A queue that completes to a CQ.
pub(super) enum Source {
    Log(WorkLog<QueueMemory>),
    Shared(Arc<KernelSrq>),
}

impl Source {
    /// Frees the request that `cqe` names, and returns its id.
    fn complete(&self, cqe: &Cqe) -> u64 {
        match self {
            Self::Log(log) => log.complete(cqe.wqe_index),
            Self::Shared(srq) => {
                srq.free(cqe.wqe_index);
                cqe.id
            }
        }
    }
}

struct State {
    ring: CompletionQueue<QueueMemory>,
    /// By the tag that their CQEs carry.
    sources: RBTree<u32, (QpToken, Source)>,
    /// A poll has left the ring empty since it was last armed.
    was_drained: bool,
    /// It has been armed, and no event has been made up for it since.
    was_armed: bool,
}

impl State {
    /// The CQE that flushes a request, in place of a dead device.
    fn flushed(&self) -> Option<Cqe> {
        self.sources
            .iter()
            .find_map(|(&tag, (_, source))| match source {
                Source::Log(log) => Some(Cqe {
                    tag,
                    ..log.flushed()?
                }),
                Source::Shared(_) => None,
            })
    }

    fn has_last_words(&self) -> bool {
        !self.ring.is_empty() || self.flushed().is_some()
    }
}

#[pin_data]
pub(crate) struct KernelCq {
    #[pin]
    state: SpinLockIrq<State>,
}

impl KernelCq {
    pub(crate) fn new(
        hca: &Hca<'_>,
        shape: CqShape,
        number: CqNumber,
    ) -> Result<(Arc<Self>, Translation)> {
        let (memory, pages) = QueueMemory::new(hca.function, shape.bytes())?;
        let state = State {
            ring: CompletionQueue::new(memory, shape, number),
            sources: RBTree::new(),
            was_drained: false,
            was_armed: false,
        };
        Ok((
            Arc::pin_init(
                pin_init!(Self { state <- new_spinlock_irq!(state) }),
                GFP_KERNEL,
            )?,
            pages,
        ))
    }

    pub(crate) fn poll(
        &self,
        doorbell: &KernelDoorbell<'_>,
        most: usize,
        report: impl FnMut(Completion),
    ) {
        let state = &mut *self.state.lock();
        // This is read first, since a device may write one more entry before it dies.
        let is_dead = doorbell.is_dead();
        let next = || loop {
            let cqe = state
                .ring
                .pop()
                .or_else(|| is_dead.then(|| state.flushed()).flatten())?;
            let Some((qp, source)) = state.sources.get(&cqe.tag) else {
                continue;
            };
            return Some(Completion {
                id: source.complete(&cqe),
                qp: *qp,
                status: cqe.status.0,
                opcode: cqe.opcode.0,
                length: cqe.length,
                extra: cqe.immediate,
                has_immediate: cqe.flags.contains(CqeFlags::IMMEDIATE),
                has_invalidated: cqe.flags.contains(CqeFlags::INVALIDATED),
                has_grh: cqe.flags.contains(CqeFlags::GRH),
                vlan: cqe.flags.contains(CqeFlags::VLAN).then_some(cqe.vlan),
                source_qp: cqe.source_qp.0,
                source_lid: cqe.source_lid.0,
                service_level: cqe.service_level,
                path_bits: cqe.path_bits,
                pkey_index: cqe.pkey_index,
            });
        };
        state.was_drained = core::iter::from_fn(next).take(most).map(report).count() < most;
    }

    /// Returns whether completions may be waiting for which no event will come. Those that came
    /// after the ring was drained do get one, and reporting them makes IPoIB overrun its budget.
    pub(crate) fn arm(&self, doorbell: &KernelDoorbell<'_>, solicited_only: bool) -> bool {
        let mut state = self.state.lock();
        state.was_armed = true;
        // If the device is dead, the event is made up for it.
        doorbell.ring(state.ring.arm(solicited_only)).ok();
        !core::mem::take(&mut state.was_drained) && !state.ring.is_empty()
    }

    /// Whether a dead device owes it an event.
    pub(crate) fn take_flush_event(&self) -> bool {
        let mut state = self.state.lock();
        let is_owed = state.was_armed && state.has_last_words();
        state.was_armed &= !is_owed;
        is_owed
    }
}

/// A queue's place in a CQ. Dropping it removes that queue's completions.
pub(super) struct Attachment {
    cq: Arc<KernelCq>,
    pub(super) tag: u32,
}

impl Attachment {
    /// No other queue of the CQ may have `tag`.
    pub(super) fn new(cq: &Arc<KernelCq>, tag: u32, qp: QpToken, source: Source) -> Result<Self> {
        let node = RBTreeNode::new(tag, (qp, source), GFP_KERNEL)?;
        let _replaced = cq.state.lock().sources.insert(node);
        Ok(Self {
            cq: cq.clone(),
            tag,
        })
    }

    pub(super) fn purge(&self) {
        let State { ring, sources, .. } = &mut *self.cq.state.lock();
        if let Some((_, source)) = sources.get(&self.tag) {
            ring.remove(self.tag, |cqe| _ = source.complete(cqe));
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.purge();
        // Coherent memory cannot be freed with interrupts off, so this outlives the lock.
        let _node = self.cq.state.lock().sources.remove_node(&self.tag);
    }
}
