// SPDX-License-Identifier: GPL-2.0

//! A memory region: it owns a key and the pinned pages behind it.

use kernel::prelude::*;

use crate::{
    abi::{
        command::{CreateKey, DestroyKey},
        ids::Key,
        memory::Access,
    },
    hca::Hca,
    memory::UserBuffer,
    pd::Domain,
    rdma::{self, Caller},
    tables::Entry,
};

pub(crate) struct Region<'bound> {
    key: Key,
    entry: Entry<'bound>,
    _buffer: UserBuffer,
}

impl<'bound> rdma::Mr<Hca<'bound>> for Region<'bound> {
    fn register(
        pd: &Domain<'bound>,
        caller: &Caller<'_>,
        start: u64,
        length: u64,
        iova: u64,
        access: rdma::Access,
    ) -> Result<Self> {
        caller.request::<()>()?;
        let hca = &pd.hca;
        if length == 0 || length > hca.info.max_region_bytes {
            return Err(EINVAL);
        }
        let buffer = UserBuffer::pin(hca.function, caller, start, length, iova, access)?;
        let entry = Entry::new(hca, |hca| &hca.keys)?;
        let key = Key::new(entry.number, entry.lap);
        hca.commands.run(&CreateKey {
            pages: buffer.translation,
            address: iova,
            length,
            key,
            pd: pd.number,
            access: access.into(),
            ..Default::default()
        })?;
        Ok(Self {
            key,
            entry,
            _buffer: buffer,
        })
    }

    fn key(&self) -> u32 {
        self.key.0
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyKey {
            key: self.key,
            reserved: 0,
        });
    }
}

impl From<rdma::Access> for Access {
    fn from(access: rdma::Access) -> Self {
        Self::LOCAL_WRITE.when(access.local_write)
            | Self::REMOTE_WRITE.when(access.remote_write)
            | Self::REMOTE_READ.when(access.remote_read)
            | Self::REMOTE_ATOMIC.when(access.remote_atomic)
    }
}

impl From<Access> for rdma::Access {
    fn from(access: Access) -> Self {
        Self {
            local_write: access.contains(Access::LOCAL_WRITE),
            remote_write: access.contains(Access::REMOTE_WRITE),
            remote_read: access.contains(Access::REMOTE_READ),
            remote_atomic: access.contains(Access::REMOTE_ATOMIC),
        }
    }
}
