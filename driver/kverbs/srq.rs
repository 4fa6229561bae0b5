// SPDX-License-Identifier: GPL-2.0

//! A kernel client's SRQ.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};
use rdma::RecvWr;

use super::{cq::Source, memory::QueueMemory, wr::with_sges};
use crate::{
    abi::{
        memory::Translation,
        queue::{Counter, SharedRecvQueue, WorkQueue},
        srq::SrqShape,
    },
    hw::{Hca, KernelUar},
};

impl Counter for Atomic<u32> {
    fn get(&self) -> u32 {
        self.load(Acquire)
    }

    fn change(&self, next: impl Fn(u32) -> u32) {
        let mut count = self.load(Relaxed);
        while let Err(found) = self.cmpxchg(count, next(count), Release) {
            count = found;
        }
    }
}

pub(crate) struct KernelSrq {
    queue: Pin<KBox<SpinLockIrq<SharedRecvQueue<QueueMemory>>>>,
    /// The count of WQEs that polling has freed.
    freed: Arc<Atomic<u32>>,
}

impl KernelSrq {
    pub(crate) fn new(hca: &Hca<'_>, shape: SrqShape) -> Result<(Self, Translation)> {
        let (memory, pages) = QueueMemory::new(hca.function, shape.bytes())?;
        let queue = SharedRecvQueue::new(memory, shape);
        let queue = KBox::pin_init(new_spinlock_irq!(queue), GFP_KERNEL)?;
        let freed = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        Ok((Self { queue, freed }, pages))
    }

    pub(super) fn source(&self) -> Source {
        Source::Srq(self.freed.clone())
    }

    pub(crate) fn post<'a>(
        &self,
        uar: &KernelUar<'_>,
        mut wrs: impl Iterator<Item = RecvWr<'a>>,
    ) -> Result {
        self.queue.lock().post_list(uar, |queue| {
            wrs.try_for_each(|wr| {
                with_sges(wr.sg_list, |sges| {
                    queue.post(wr.wr_id, sges, self.freed.get())
                })
            })
        })
    }
}
