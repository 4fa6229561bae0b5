// SPDX-License-Identifier: GPL-2.0

//! A memory region: it owns a key, and keeps the memory behind it.

use kernel::{prelude::*, sync::Arc};

use crate::{
    abi::{
        command::{CreateKey, ReplaceKey},
        ids::Mkey,
        memory::{Access, Translation, MAX_ODP_BYTES},
    },
    device_memory::Block,
    domains::Pd,
    hca::Hca,
    key::KeyEntry,
    memory::UserBuffer,
    paged::PagedMemory,
    rdma::{self, Caller, Demand, Sge, Source, UserRange, Workers},
};

pub(crate) struct Region<'bound> {
    range: UserRange,
    access: rdma::Access,
    backing: Backing<'bound>,
    entry: KeyEntry<'bound>,
}

enum Backing<'bound> {
    Pinned(UserBuffer),
    Paged(Arc<PagedMemory<'bound>>),
    Device(Arc<Block<'bound>>),
}

impl Backing<'_> {
    fn translation(&self, range: UserRange) -> Translation {
        match self {
            Self::Pinned(buffer) => buffer.translation,
            Self::Paged(memory) => memory.translation,
            // ib_core has checked the range.
            Self::Device(block) => {
                Translation::on_device((block.bytes.start as u64 + range.start) as u32)
            }
        }
    }
}

fn pin(
    hca: &Hca<'_>,
    caller: &Caller<'_>,
    dmabuf: Option<c_int>,
    range: UserRange,
    access: rdma::Access,
) -> Result<UserBuffer> {
    if !(1..=hca.info.max_region_bytes).contains(&range.length) {
        return Err(EINVAL);
    }
    UserBuffer::pin(hca.function, caller, dmabuf, range, access)
}

/// Gives an implicit region, which is asked for as all that there could be, the length that it can have.
fn paged_range(range: UserRange) -> Result<UserRange> {
    let is_implicit = (range.start, range.iova, range.length) == (0, 0, u64::MAX);
    let length = if is_implicit {
        MAX_ODP_BYTES
    } else {
        range.length
    };
    let fits = length > 0
        && range
            .start
            .checked_add(length)
            .is_some_and(|end| end <= MAX_ODP_BYTES);
    fits.then_some(UserRange { length, ..range }).ok_or(EINVAL)
}

fn describe(
    key: Mkey,
    pd: &Pd<'_>,
    pages: Translation,
    range: UserRange,
    access: rdma::Access,
) -> CreateKey {
    CreateKey {
        pages,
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
        source: Source<'_, Hca<'bound>>,
        mut range: UserRange,
        access: rdma::Access,
    ) -> Result<Self> {
        caller.exchange_nothing()?;
        let (hca, entry) = (&pd.hca, KeyEntry::reserve(&pd.hca)?);
        let key = entry.key();
        let backing = match (source, access.on_demand) {
            (Source::Process, false) => Backing::Pinned(pin(hca, caller, None, range, access)?),
            (Source::DmaBuf(file), false) => {
                Backing::Pinned(pin(hca, caller, Some(file), range, access)?)
            }
            (Source::Device(memory), false) => Backing::Device(memory.block.clone()),
            (Source::Process, true) => {
                range = paged_range(range)?;
                let place = (
                    range.start..range.start + range.length,
                    if access.zero_based { 0 } else { range.iova },
                );
                let memory = PagedMemory::new(hca, caller, (key, pd.number()), place, access)?;
                let memory = Arc::new(memory, GFP_KERNEL)?;
                hca.faults.add(key, &memory)?;
                Backing::Paged(memory)
            }
            (_, true) => return Err(EINVAL),
        };
        let command = describe(key, pd, backing.translation(range), range, access);
        let mut region = Self {
            range,
            access,
            backing,
            entry,
        };
        region.entry.create(&command)?;
        Ok(region)
    }

    fn prefetch(
        pd: &Pd<'bound>,
        ranges: &[Sge],
        demand: Demand,
        workers: Option<&Workers>,
    ) -> Result {
        pd.hca.faults.prefetch(pd.number(), ranges, demand, workers)
    }

    fn reregister(
        &mut self,
        pd: &Pd<'bound>,
        caller: &Caller<'_>,
        new_range: Option<UserRange>,
        access: Option<rdma::Access>,
    ) -> Result {
        caller.exchange_nothing()?;
        let (range, access) = (
            new_range.unwrap_or(self.range),
            access.unwrap_or(self.access),
        );
        let (Backing::Pinned(old), false) = (&mut self.backing, access.on_demand) else {
            return Err(EOPNOTSUPP);
        };
        // Pages that were pinned for reading may be shared with a file or another process, and
        // pinning the range again might find other pages there.
        if new_range.is_none() && access.is_writable() && !old.is_writable {
            return Err(EACCES);
        }
        let buffer = new_range
            .map(|range| pin(&pd.hca, caller, None, range, access))
            .transpose()?;
        let region = describe(
            self.entry.key(),
            pd,
            buffer.as_ref().unwrap_or(old).translation,
            range,
            access,
        );
        pd.hca.commands.run(&ReplaceKey { region })?;
        (self.range, self.access) = (range, access);
        if let Some(buffer) = buffer {
            *old = buffer;
        }
        Ok(())
    }

    fn deregister(&mut self) -> Result {
        self.entry.try_destroy()
    }

    fn key(&self) -> u32 {
        self.entry.key().0
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        // The device must let go of the memory before the driver does.
        self.entry.destroy();
        if let Backing::Paged(_) = self.backing {
            self.entry.hca().faults.remove(self.entry.key());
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
            | Self::FLUSH.when(access.flush)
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
            flush: access.contains(Access::FLUSH),
            ..Self::default()
        }
    }
}
