// SPDX-License-Identifier: GPL-2.0

//! A kernel client's CQ, and the table of the work queues that complete to it.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{atomic::Atomic, new_spinlock_irq, Arc, SpinLockIrq},
};
use rdma::{Completion, QpToken};

use super::memory::QueueMemory;
use crate::{
    abi::{
        cqe::{CqShape, CqeFlags, CqeOpcode},
        ids::CqNumber,
        memory::Translation,
        queue::{self, CompletionQueue, Sources, Uar},
    },
    hw::{Hca, KernelUar},
};

pub(super) type Source = queue::Source<QueueMemory, Arc<Atomic<u32>>>;

/// The work queues of a CQ and their QPs, by the cookie that their CQEs carry.
type Table = RBTree<u32, (Source, Arc<QpToken>)>;

impl<'a> Sources for &'a Table {
    type Memory = QueueMemory;
    type Counter = Arc<Atomic<u32>>;
    type Owner = &'a QpToken;

    fn find(&mut self, cookie: u32) -> Option<(&Source, &'a QpToken)> {
        self.get(&cookie).map(|(source, qp)| (source, &**qp))
    }

    fn next_cookie(&mut self, first: u32) -> Option<u32> {
        Some(*self.cursor_lower_bound(&first)?.current().0)
    }
}

struct State {
    queue: CompletionQueue<QueueMemory>,
    sources: Table,
    /// A poll has left the CQ empty since it was last armed.
    was_drained: bool,
    /// The CQ has been armed, and no event has been made up for it since.
    was_armed: bool,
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
            queue: CompletionQueue::new(memory, shape, number),
            sources: RBTree::new(),
            was_drained: false,
            was_armed: false,
        };
        let this = pin_init!(Self { state <- new_spinlock_irq!(state) });
        Ok((Arc::pin_init(this, GFP_KERNEL)?, pages))
    }

    pub(crate) fn poll(
        &self,
        uar: &KernelUar<'_>,
        most: usize,
        report: impl FnMut(Completion<'_>),
    ) {
        let state = &mut *self.state.lock();
        let mut sources = &state.sources;
        let polled = core::iter::from_fn(|| state.queue.poll(&mut sources, uar).ok());
        state.was_drained = polled.take(most).map(completion).map(report).count() < most;
    }

    /// Returns whether CQEs may be waiting for which no event will come. Those that came after the
    /// CQ was drained do get one, and reporting them makes IPoIB overrun its budget.
    pub(crate) fn arm(&self, uar: &KernelUar<'_>, solicited_only: bool) -> bool {
        let mut state = self.state.lock();
        state.was_armed = true;
        // If the device is dead, `take_flush_event` makes up the event.
        uar.ring(state.queue.arm(solicited_only), &[]).ok();
        !core::mem::take(&mut state.was_drained) && !state.queue.is_empty()
    }

    /// Whether a dead device owes the CQ a completion event.
    pub(crate) fn take_flush_event(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_owed = state.was_armed && state.queue.has_pending_flush(&mut &state.sources);
        state.was_armed &= !is_owed;
        is_owed
    }
}

fn completion(queue::Completion { id, cqe, owner }: queue::Completion<&QpToken>) -> Completion<'_> {
    let has = |flag| cqe.flags.contains(flag);
    Completion {
        wr_id: id,
        qp: owner,
        status: cqe.status.0,
        opcode: match cqe.opcode {
            CqeOpcode::REGISTER => Completion::REG_MR,
            opcode => opcode.0,
        },
        byte_len: cqe.length,
        immediate: has(CqeFlags::IMMEDIATE).then_some(cqe.immediate),
        invalidated_rkey: has(CqeFlags::INVALIDATED).then_some(u32::from_ne_bytes(cqe.immediate)),
        has_grh: has(CqeFlags::GRH),
        vlan_id: has(CqeFlags::VLAN).then_some(cqe.vlan),
        src_qp: cqe.source_qp.0,
        slid: cqe.source_lid.0,
        sl: cqe.service_level,
        dlid_path_bits: cqe.path_bits,
        pkey_index: cqe.pkey_index,
    }
}

/// A work queue's entry in a CQ's table. Dropping it removes that queue's CQEs.
pub(super) struct Attachment {
    cq: Arc<KernelCq>,
    pub(super) cookie: u32,
}

impl Attachment {
    /// No other work queue of the CQ may have `cookie`.
    pub(super) fn new(
        cq: &Arc<KernelCq>,
        cookie: u32,
        source: Source,
        qp: Arc<QpToken>,
    ) -> Result<Self> {
        let node = RBTreeNode::new(cookie, (source, qp), GFP_KERNEL)?;
        let _replaced = cq.state.lock().sources.insert(node);
        Ok(Self {
            cq: cq.clone(),
            cookie,
        })
    }

    pub(super) fn purge(&self) {
        let state = &mut *self.cq.state.lock();
        state.queue.purge(self.cookie, &mut &state.sources);
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.purge();
        // Coherent memory cannot be freed with interrupts off, so the node outlives the lock.
        let _node = self.cq.state.lock().sources.remove_node(&self.cookie);
    }
}
