// SPDX-License-Identifier: GPL-2.0

//! The verbs for the MRs of processes, and for MWs. Processes bind an MW with WQEs.

use kernel::{prelude::*, sync::Arc};
use rdma::{Access, AddressSpace, FaultMode, Keyed, MrSource, Sge, Udata, UserRange};

use super::{dm::Block, pd::Pd, stale_pages::StaleWatch, umem::UserBuffer, Vhca};
use crate::{
    abi::{
        command::{CreateKey, ReplaceKey},
        ids::Mkey,
        memory::{Translation, WindowType, MAX_ODP_BYTES},
    },
    hw::MkeyEntry,
    odp::{Leaf, OdpMemory, PageFaults},
};

/// An MR owns an mkey, and keeps the memory behind it.
pub(crate) struct Mr<'bound> {
    range: UserRange,
    access: Access,
    backing: Backing<'bound>,
    watch: StaleWatch<'bound>,
    entry: MkeyEntry<'bound>,
}

enum Backing<'bound> {
    Pinned(UserBuffer<'bound>),
    Odp(Arc<OdpMemory<'bound>>, Arc<PageFaults<'bound>>),
    Device(Arc<Block>),
}

impl Backing<'_> {
    fn translation(&self, range: UserRange) -> Translation {
        match self {
            Self::Pinned(buffer) => buffer.translation,
            Self::Odp(memory, _) => memory.translation,
            // `ib_core` has checked the range.
            Self::Device(block) => {
                Translation::on_device((block.bytes.start as u64 + range.start) as u32)
            }
        }
    }
}

impl Drop for Mr<'_> {
    fn drop(&mut self) {
        // The device must let go of the memory before the driver does.
        self.entry.destroy();
        if let Backing::Odp(_, page_faults) = &self.backing {
            page_faults.remove(self.entry.mkey());
        }
    }
}

/// Checks the range of an ODP MR. An implicit one asks for all addresses, and gets all that it can.
fn odp_range(mut range: UserRange) -> Result<UserRange> {
    if range.start == 0 && range.iova == 0 && range.length == u64::MAX {
        range.length = MAX_ODP_BYTES;
    }
    let fits = range.length > 0 && range.start.saturating_add(range.length) <= MAX_ODP_BYTES;
    fits.then_some(range).ok_or(EINVAL)
}

fn describe(
    mkey: Mkey,
    pd: &Pd,
    pages: Translation,
    range: UserRange,
    access: Access,
) -> CreateKey {
    CreateKey {
        pages,
        address: if access.zero_based { 0 } else { range.iova },
        length: range.length,
        key: mkey,
        pd: pd.number(),
        access: access.into(),
        reserved: [0; 7],
    }
}

impl<'bound> Vhca<'bound> {
    fn pin_mr(
        &self,
        udata: &Udata<'_, Self>,
        dmabuf: Option<c_int>,
        range: UserRange,
        access: Access,
    ) -> Result<UserBuffer<'bound>> {
        if !(1..=self.hca.info.max_region_bytes).contains(&range.length) {
            return Err(EINVAL);
        }
        self.pin(udata, dmabuf, range, access)
    }
}

#[vtable]
impl<'bound> rdma::MrOps for Vhca<'bound> {
    type Mr = Mr<'bound>;

    fn reg_user_mr(
        &self,
        pd: &Pd,
        source: MrSource<'_, Self>,
        mut range: UserRange,
        access: Access,
        udata: &Udata<'_, Self>,
    ) -> Result<Keyed<Self::Mr>> {
        rdma::no_udata_io(Some(udata))?;
        let entry = MkeyEntry::reserve(&self.hca)?;
        let mkey = entry.mkey();
        let mut watch = None;
        let backing = match source {
            MrSource::Process if access.on_demand => {
                range = odp_range(range)?;
                let space = AddressSpace::new(udata, access)?;
                let memory = OdpMemory::new(&self.hca, space, mkey, pd.number(), range, access)?;
                let memory = Arc::new(memory, GFP_KERNEL)?;
                self.page_faults.add(mkey, &memory)?;
                Backing::Odp(memory, self.page_faults.clone())
            }
            _ if access.on_demand => return Err(EINVAL),
            MrSource::Process => {
                let buffer = self.pin_mr(udata, None, range, access)?;
                watch = self.watch_pages(udata, mkey, range)?;
                Backing::Pinned(buffer)
            }
            MrSource::DmaBuf(fd) => Backing::Pinned(self.pin_mr(udata, Some(fd), range, access)?),
            MrSource::Dm(memory) => Backing::Device(memory.block.clone()),
        };
        let command = describe(mkey, pd, backing.translation(range), range, access);
        let mut mr = Mr {
            range,
            access,
            backing,
            watch,
            entry,
        };
        mr.entry.create(&command)?;
        Ok(MkeyEntry::keyed(mkey, mr))
    }

    fn rereg_user_mr(
        &self,
        mr: &mut Self::Mr,
        pd: &Pd,
        new_range: Option<UserRange>,
        access: Option<Access>,
        udata: &Udata<'_, Self>,
    ) -> Result {
        rdma::no_udata_io(Some(udata))?;
        let range = new_range.unwrap_or(mr.range);
        let access = access.unwrap_or(mr.access);
        let (Backing::Pinned(old), false) = (&mut mr.backing, access.on_demand) else {
            return Err(EOPNOTSUPP);
        };
        // Pages that were pinned for reading may be shared with a file or another process, and
        // pinning the range again might find other pages there.
        if new_range.is_none() && access.is_writable() && !old.is_writable {
            return Err(EACCES);
        }
        let buffer = new_range
            .map(|range| self.pin_mr(udata, None, range, access))
            .transpose()?;
        let watch = new_range
            .map(|range| self.watch_pages(udata, mr.entry.mkey(), range))
            .transpose()?;
        let pages = buffer.as_ref().unwrap_or(old).translation;
        let region = describe(mr.entry.mkey(), pd, pages, range, access);
        self.hca.commands.run(&ReplaceKey { region })?;
        mr.range = range;
        mr.access = access;
        if let Some((buffer, watch)) = buffer.zip(watch) {
            *old = buffer;
            mr.watch = watch;
        }
        Ok(())
    }

    fn dereg_mr(&self, mr: &mut Self::Mr) -> Result {
        mr.entry.try_destroy()
    }
}

#[vtable]
impl<'bound> rdma::OdpOps for Vhca<'bound> {
    type Interval = Leaf<'bound>;

    fn advise_mr(&self, pd: &Pd, ranges: &[Sge], mode: FaultMode, flush: bool) -> Result {
        let workers = (!flush).then_some(&*self.workers);
        self.page_faults
            .prefetch(pd.number(), ranges, mode, workers)
    }
}

impl<'bound> rdma::MwOps for Vhca<'bound> {
    type Mw = MkeyEntry<'bound>;

    fn alloc_mw(&self, pd: &Pd, kind: u8, udata: &Udata<'_, Self>) -> Result<Keyed<Self::Mw>> {
        rdma::no_udata_io(Some(udata))?;
        let entry = MkeyEntry::unbound(&self.hca, pd.number(), WindowType(kind))?;
        Ok(MkeyEntry::keyed(entry.mkey(), entry))
    }
}
