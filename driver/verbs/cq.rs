// SPDX-License-Identifier: GPL-2.0

//! The verbs for CQs. A CQ's buffer is a process's or the driver's.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
};
use rdma::{CqInit, NewCq, UcontextRef, Udata};

use super::{require_unused, umem::UserBuffer, Vhca};
use crate::{
    abi::{
        command::{CreateCq, DestroyCq, ModerateCq, ResizeCq},
        cqe::CqShape,
        ids::CqNumber,
        memory::Translation,
        user::{CqRequest, CqResizeRequest, CqResponse},
    },
    hw::{completion_eq, IcmEntry, Uar},
    kverbs::KernelCq,
};

pub(crate) struct Cq<'bound> {
    pub(super) number: CqNumber,
    entry: IcmEntry<'bound>,
    owner: Owner<'bound>,
}

enum Owner<'bound> {
    User {
        buffer: Pin<KBox<Mutex<UserBuffer<'bound>>>>,
        uar: Uar<'bound>,
        /// The process has been woken because the device is dead.
        woken: Atomic<bool>,
    },
    Kernel(Arc<KernelCq>),
}

impl<'bound> Cq<'bound> {
    fn create(
        entry: IcmEntry<'bound>,
        init: CqInit,
        pages: Translation,
        shape: CqShape,
        owner: Owner<'bound>,
    ) -> Result<NewCq<Self>> {
        if init.ignore_overrun {
            return Err(EOPNOTSUPP);
        }
        let number = CqNumber(entry.number);
        let uar = match &owner {
            Owner::User { uar, .. } => uar.index,
            Owner::Kernel(_) => entry.hca.kernel_uar.index,
        };
        entry.hca.commands.run(&CreateCq {
            pages,
            cq: number,
            page: uar,
            shape,
            event_queue: completion_eq(init.vector)?,
            ..Default::default()
        })?;
        Ok(NewCq {
            cq: Self {
                number,
                entry,
                owner,
            },
            cqn: number.0,
            entries: shape.entries(),
        })
    }

    pub(super) fn kernel(&self) -> Result<&Arc<KernelCq>> {
        match &self.owner {
            Owner::Kernel(cq) => Ok(cq),
            Owner::User { .. } => Err(EINVAL),
        }
    }
}

impl Drop for Cq<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyCq {
            cq: self.number,
            reserved: 0,
        });
    }
}

impl<'bound> Vhca<'bound> {
    /// Pins a CQ's buffer, whose shape must hold at least `entries` CQEs.
    fn pin_cq(
        &self,
        udata: &Udata<'_, Self>,
        start: u64,
        shape: CqShape,
        entries: u32,
    ) -> Result<UserBuffer<'bound>> {
        if !shape.is_valid() || !(entries..=self.hca.info.max_cq_entries).contains(&shape.entries())
        {
            return Err(EINVAL);
        }
        self.pin_queue(udata, start, shape.bytes())
    }

    pub(super) fn create_kernel_cq(&self, init: CqInit) -> Result<NewCq<Cq<'bound>>> {
        // Every CQE has a timestamp, but `struct ib_wc` has no room for one.
        if init.timestamps {
            return Err(EOPNOTSUPP);
        }
        let shape = CqShape::holding(init.entries).ok_or(EINVAL)?;
        let entry = IcmEntry::new(&self.hca, |hca| &hca.cqs)?;
        let (cq, pages) = KernelCq::new(&self.hca, shape, CqNumber(entry.number))?;
        Cq::create(entry, init, pages, shape, Owner::Kernel(cq))
    }
}

#[vtable]
impl<'bound> rdma::CqOps for Vhca<'bound> {
    type Cq = Cq<'bound>;

    fn create_user_cq(
        &self,
        context: UcontextRef<'_, Self>,
        init: CqInit,
        udata: &Udata<'_, Self>,
    ) -> Result<NewCq<Self::Cq>> {
        let request: CqRequest = udata.request()?;
        require_unused(request.reserved)?;
        let uar = self.find_uar(&context, request.page)?;
        let buffer = self.pin_cq(udata, request.buffer, request.shape, init.entries)?;
        let pages = buffer.translation;
        let owner = Owner::User {
            buffer: KBox::pin_init(new_mutex!(buffer), GFP_KERNEL)?,
            uar,
            woken: Atomic::new(false),
        };
        let entry = IcmEntry::new(&self.hca, |hca| &hca.cqs)?;
        let new = Cq::create(entry, init, pages, request.shape, owner)?;
        udata.respond(&CqResponse {
            cq: new.cq.number,
            reserved: 0,
        })?;
        Ok(new)
    }

    fn resize_user_cq(&self, cq: &Self::Cq, entries: u32, udata: &Udata<'_, Self>) -> Result<u32> {
        let request: CqResizeRequest = udata.request()?;
        require_unused(request.reserved)?;
        udata.respond(&())?;
        let new = self.pin_cq(udata, request.buffer, request.shape, entries)?;
        let Owner::User { buffer, .. } = &cq.owner else {
            return Err(EINVAL);
        };
        let mut buffer = buffer.lock();
        self.hca.commands.run(&ResizeCq {
            pages: new.translation,
            cq: cq.number,
            shape: request.shape,
            reserved: [0; 3],
        })?;
        *buffer = new;
        Ok(request.shape.entries())
    }

    fn modify_cq(&self, cq: &Self::Cq, count: u16, period: u16) -> Result {
        let cq = cq.number;
        self.hca.commands.run(&ModerateCq { cq, count, period })
    }

    fn take_flush_event(&self, cq: &Self::Cq) -> bool {
        match &cq.owner {
            // The provider does the flushing, and only the device knew whether the CQ was armed.
            Owner::User { woken, .. } => !woken.xchg(true, Relaxed),
            Owner::Kernel(cq) => cq.take_flush_event(),
        }
    }
}
