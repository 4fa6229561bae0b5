// SPDX-License-Identifier: GPL-2.0

//! A memory region: it owns a key and the pinned pages behind it.

use kernel::prelude::*;

use crate::{
    abi::{
        command::{CreateKey, DestroyKey, ReplaceKey},
        ids::Key,
        memory::Access,
    },
    domains::Pd,
    hca::Hca,
    memory::UserBuffer,
    rdma::{self, Caller, UserRange},
    tables::Entry,
};

pub(crate) struct Region<'bound> {
    key: Key,
    range: UserRange,
    access: rdma::Access,
    registered: bool,
    entry: Entry<'bound>,
    buffer: UserBuffer,
}

fn pin(
    hca: &Hca<'_>,
    caller: &Caller<'_>,
    range: UserRange,
    access: rdma::Access,
) -> Result<UserBuffer> {
    if !(1..=hca.info.max_region_bytes).contains(&range.length) {
        return Err(EINVAL);
    }
    UserBuffer::pin(hca.function, caller, range, access)
}

fn describe(
    key: Key,
    pd: &Pd<'_>,
    buffer: &UserBuffer,
    range: UserRange,
    access: rdma::Access,
) -> CreateKey {
    CreateKey {
        pages: buffer.translation,
        address: if access.zero_based { 0 } else { range.iova },
        length: range.length,
        key,
        pd: pd.number(),
        access: access.into(),
        reserved: [0; 7],
    }
}

impl<'bound> rdma::Mr<Hca<'bound>> for Region<'bound> {
    fn register(
        pd: &Pd<'bound>,
        caller: &Caller<'_>,
        range: UserRange,
        access: rdma::Access,
    ) -> Result<Self> {
        caller.request::<()>()?;
        let buffer = pin(&pd.hca, caller, range, access)?;
        let (entry, key) = Entry::key(&pd.hca)?;
        pd.hca
            .commands
            .run(&describe(key, pd, &buffer, range, access))?;
        Ok(Self {
            key,
            range,
            access,
            registered: true,
            entry,
            buffer,
        })
    }

    fn reregister(
        &mut self,
        pd: &Pd<'bound>,
        caller: &Caller<'_>,
        new_range: Option<UserRange>,
        access: Option<rdma::Access>,
    ) -> Result {
        caller.request::<()>()?;
        let (range, access) = (
            new_range.unwrap_or(self.range),
            access.unwrap_or(self.access),
        );
        // Pages that were pinned for reading may be shared with a file or another process, and
        // pinning the range again might find other pages there.
        if new_range.is_none() && access.is_writable() && !self.buffer.is_writable {
            return Err(EACCES);
        }
        let buffer = new_range
            .map(|range| pin(&pd.hca, caller, range, access))
            .transpose()?;
        let region = describe(
            self.key,
            pd,
            buffer.as_ref().unwrap_or(&self.buffer),
            range,
            access,
        );
        pd.hca.commands.run(&ReplaceKey { region })?;
        (self.range, self.access) = (range, access);
        if let Some(buffer) = buffer {
            self.buffer = buffer;
        }
        Ok(())
    }

    fn deregister(&mut self) -> Result {
        self.entry.hca.commands.release_unless_busy(&DestroyKey {
            key: self.key,
            reserved: 0,
        })?;
        self.registered = false;
        Ok(())
    }

    fn key(&self) -> u32 {
        self.key.0
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        if self.registered {
            self.entry.hca.commands.release(&DestroyKey {
                key: self.key,
                reserved: 0,
            });
        }
    }
}

impl From<rdma::Access> for Access {
    fn from(access: rdma::Access) -> Self {
        Self::LOCAL_WRITE.when(access.local_write)
            | Self::REMOTE_WRITE.when(access.remote_write)
            | Self::REMOTE_READ.when(access.remote_read)
            | Self::REMOTE_ATOMIC.when(access.remote_atomic)
            | Self::BIND.when(access.bind)
    }
}

impl From<Access> for rdma::Access {
    fn from(access: Access) -> Self {
        Self {
            local_write: access.contains(Access::LOCAL_WRITE),
            remote_write: access.contains(Access::REMOTE_WRITE),
            remote_read: access.contains(Access::REMOTE_READ),
            remote_atomic: access.contains(Access::REMOTE_ATOMIC),
            bind: access.contains(Access::BIND),
            zero_based: false,
        }
    }
}
