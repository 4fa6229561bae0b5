// SPDX-License-Identifier: GPL-2.0

//! A completion queue: it owns a number and the process's pinned ring.

use kernel::prelude::*;

use crate::{
    abi::{
        command::{CreateCq, DestroyCq},
        cqe::CqShape,
        ids::CqNumber,
        user::{CqRequest, CqResponse},
    },
    context::UserContext,
    events,
    hca::Hca,
    memory::UserBuffer,
    rdma::{self, Caller},
    tables::Entry,
};

pub(crate) struct CompletionQueue<'bound> {
    pub(crate) number: CqNumber,
    shape: CqShape,
    entry: Entry<'bound>,
    _buffer: UserBuffer,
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
            shape,
            reserved,
        } = caller.request()?;
        if reserved != [0; 7] {
            return Err(EOPNOTSUPP);
        }
        if !shape.is_valid() || !(entries..=hca.info.max_cq_entries).contains(&shape.entries()) {
            return Err(EINVAL);
        }
        let buffer = UserBuffer::pin_queue(hca.function, caller, buffer, shape.bytes())?;
        let entry = Entry::new(hca, |hca| &hca.cqs)?;
        let number = CqNumber(entry.number);
        hca.commands.run(&CreateCq {
            pages: buffer.translation,
            cq: number,
            page: context.page,
            shape,
            event_queue: events::completion_queue(vector)?,
            ..Default::default()
        })?;
        let this = Self {
            number,
            shape,
            entry,
            _buffer: buffer,
        };
        caller.respond(&CqResponse {
            cq: number,
            reserved: 0,
        })?;
        Ok(this)
    }

    fn number(&self) -> u32 {
        self.number.0
    }

    fn entries(&self) -> u32 {
        self.shape.entries()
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
