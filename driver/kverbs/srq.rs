// SPDX-License-Identifier: GPL-2.0

//! A kernel SRQ.

use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

use super::{entries, errno, memory::QueueMemory, List};
use crate::{
    abi::{
        memory::Translation,
        queue::{advance_freed, SharedRecvQueue},
        srq::SrqShape,
    },
    hca::Hca,
    rdma::RecvWr,
};

struct State {
    ring: SharedRecvQueue<QueueMemory>,
    freed: u32,
}

#[pin_data]
pub(crate) struct KernelSrq {
    #[pin]
    state: SpinLockIrq<State>,
}

impl KernelSrq {
    pub(crate) fn new(hca: &Hca<'_>, shape: SrqShape) -> Result<(Arc<Self>, Translation)> {
        let (memory, pages) = QueueMemory::new(hca.function, shape.bytes())?;
        let state = State {
            ring: SharedRecvQueue::new(memory, shape),
            freed: 0,
        };
        Ok((
            Arc::pin_init(
                pin_init!(Self { state <- new_spinlock_irq!(state) }),
                GFP_KERNEL,
            )?,
            pages,
        ))
    }

    pub(crate) fn post<'a>(&self, mut requests: impl Iterator<Item = RecvWr<'a>>) -> Result {
        let State { ring, freed } = &mut *self.state.lock();
        let outcome = requests.try_for_each(|wr| {
            ring.post(wr.id, entries(wr.list, &mut List::default())?, *freed)
                .map_err(errno)
        });
        ring.publish();
        outcome
    }

    pub(super) fn free(&self, wqe_index: u32) {
        let freed = &mut self.state.lock().freed;
        *freed = advance_freed(*freed, wqe_index);
    }
}
