// SPDX-License-Identifier: GPL-2.0

//! A completion queue: it owns a number and a ring, which is a process's or the kernel's.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};

use crate::{
    abi::{
        command::{CreateCq, DestroyCq, ModerateCq, ResizeCq},
        cqe::CqShape,
        ids::{CqNumber, UarIndex},
        memory::Translation,
        user::{CqRequest, CqResizeRequest, CqResponse},
    },
    context::UserContext,
    events,
    hca::Hca,
    kverbs::KernelCq,
    memory::UserBuffer,
    page::Page,
    rdma::{self, Caller, Completion},
    tables::Entry,
};

pub(crate) struct CompletionQueue<'bound> {
    pub(crate) number: CqNumber,
    entry: Entry<'bound>,
    owner: Owner<'bound>,
}

enum Owner<'bound> {
    Process {
        ring: Pin<KBox<Mutex<Ring>>>,
        _page: Page<'bound>,
        /// Not zero once the process has been woken because the device is dead.
        woken: Atomic<u32>,
    },
    Kernel(Arc<KernelCq>, CqShape),
}

impl<'bound> CompletionQueue<'bound> {
    fn new(
        entry: Entry<'bound>,
        (pages, shape): (Translation, CqShape),
        page: UarIndex,
        vector: u32,
        owner: Owner<'bound>,
    ) -> Result<Self> {
        let (number, event_queue) = (CqNumber(entry.number), events::completion_queue(vector)?);
        entry.hca.commands.run(&CreateCq {
            pages,
            cq: number,
            page,
            shape,
            event_queue,
            ..Default::default()
        })?;
        Ok(Self {
            number,
            entry,
            owner,
        })
    }

    pub(crate) fn of_kernel(&self) -> Result<&Arc<KernelCq>> {
        match &self.owner {
            Owner::Kernel(cq, _) => Ok(cq),
            Owner::Process { .. } => Err(EINVAL),
        }
    }
}

struct Ring {
    shape: CqShape,
    buffer: UserBuffer,
}

impl Ring {
    /// Pins a ring, which must have at least `entries` entries.
    fn pin(
        hca: &Hca<'_>,
        caller: &Caller<'_>,
        start: u64,
        shape: CqShape,
        entries: u32,
    ) -> Result<Self> {
        if !shape.is_valid() || !(entries..=hca.info.max_cq_entries).contains(&shape.entries()) {
            return Err(EINVAL);
        }
        Ok(Self {
            shape,
            buffer: UserBuffer::pin_queue(hca.function, caller, start, shape.bytes())?,
        })
    }
}

impl<'bound> rdma::Cq<Hca<'bound>> for CompletionQueue<'bound> {
    fn create(
        context: &UserContext<'bound>,
        caller: &Caller<'_>,
        entries: u32,
        vector: u32,
    ) -> Result<Self> {
        let hca = &context.hca;
        let CqRequest {
            buffer,
            page,
            shape,
            reserved,
        } = caller.request()?;
        if reserved != [0; 3] {
            return Err(EOPNOTSUPP);
        }
        let page = context.page(page)?;
        let ring = Ring::pin(hca, caller, buffer, shape, entries)?;
        let pages = ring.buffer.translation;
        let ring = KBox::pin_init(new_mutex!(ring), GFP_KERNEL)?;
        let entry = Entry::new(hca, |hca| &hca.cqs)?;
        let this = Self::new(
            entry,
            (pages, shape),
            page.number,
            vector,
            Owner::Process {
                ring,
                _page: page,
                woken: Atomic::new(0),
            },
        )?;
        caller.respond(&CqResponse {
            cq: this.number,
            reserved: 0,
        })?;
        Ok(this)
    }

    fn create_kernel(hca: &Arc<Hca<'bound>>, entries: u32, vector: u32) -> Result<Self> {
        let shape = CqShape::holding(entries).ok_or(EINVAL)?;
        let entry = Entry::new(hca, |hca| &hca.cqs)?;
        let (cq, pages) = KernelCq::new(hca, shape, CqNumber(entry.number))?;
        Self::new(
            entry,
            (pages, shape),
            hca.doorbell.number,
            vector,
            Owner::Kernel(cq, shape),
        )
    }

    fn poll(&self, most: usize, report: impl FnMut(Completion)) -> Result {
        self.of_kernel()
            .map(|cq| cq.poll(&self.entry.hca.doorbell, most, report))
    }

    fn arm(&self, solicited_only: bool) -> Result<bool> {
        Ok(self
            .of_kernel()?
            .arm(&self.entry.hca.doorbell, solicited_only))
    }

    fn take_flush_event(&self) -> bool {
        match &self.owner {
            // Its provider does the flushing, and only the device knew whether it was armed.
            Owner::Process { woken, .. } => woken.xchg(1, Relaxed) == 0,
            Owner::Kernel(cq, _) => cq.take_flush_event(),
        }
    }

    fn number(&self) -> u32 {
        self.number.0
    }

    fn entries(&self) -> u32 {
        match &self.owner {
            Owner::Process { ring, .. } => ring.lock().shape.entries(),
            Owner::Kernel(_, shape) => shape.entries(),
        }
    }

    fn resize(&self, caller: &Caller<'_>, entries: u32) -> Result {
        let hca = &self.entry.hca;
        let CqResizeRequest {
            buffer,
            shape,
            reserved,
        } = caller.request()?;
        if reserved != [0; 7] {
            return Err(EOPNOTSUPP);
        }
        caller.respond(&())?;
        let new = Ring::pin(hca, caller, buffer, shape, entries)?;
        let Owner::Process { ring, .. } = &self.owner else {
            return Err(EINVAL);
        };
        let mut ring = ring.lock();
        hca.commands.run(&ResizeCq {
            pages: new.buffer.translation,
            cq: self.number,
            shape,
            reserved: [0; 3],
        })?;
        *ring = new;
        Ok(())
    }

    fn moderate(&self, count: u16, period: u16) -> Result {
        self.entry.hca.commands.run(&ModerateCq {
            cq: self.number,
            count,
            period,
        })
    }
}

impl Drop for CompletionQueue<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyCq {
            cq: self.number,
            reserved: 0,
        });
    }
}
