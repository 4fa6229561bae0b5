// SPDX-License-Identifier: GPL-2.0

//! The MRs of processes, and MWs.

use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*, types::Opaque};

use super::pd::PdRef;
use crate::{
    bindings as c,
    callback::{Arg, Callback, In, Return},
    object::{kind, Dying, New, Object, Slot},
    Access, DmRef, Ops, PdOps, Udata, UserRange,
};

/// The memory in which the `start` of an MR's range is a place.
pub enum MrSource<'a, D> {
    /// The address space of the process.
    Process,
    /// The dma-buf behind this file descriptor.
    DmaBuf(c_int),
    /// Device memory.
    Dm(DmRef<'a, D>),
}

/// An MR or an MW that has just been created.
pub struct Keyed<T> {
    /// The driver's value.
    pub object: T,
    /// The lkey, which an MW does not have.
    pub lkey: u32,
    /// The rkey, which each bind or fast registration changes.
    pub rkey: u32,
}

/// The verbs for the MRs of processes.
#[vtable]
pub trait MrOps: PdOps {
    /// A memory region.
    type Mr: Send + Sync;

    /// Registers an MR. The driver returns `EOPNOTSUPP` for a source that it does not support.
    fn reg_user_mr(
        &self,
        pd: &Self::Pd,
        source: MrSource<'_, Self>,
        range: UserRange,
        access: Access,
        udata: &Udata<'_, Self>,
    ) -> Result<Keyed<Self::Mr>>;

    /// Moves the MR to `pd`, and changes what else is given. The MR keeps its lkey and its rkey,
    /// and after a failure everything else too.
    fn rereg_user_mr(
        &self,
        _mr: &mut Self::Mr,
        _pd: &Self::Pd,
        _range: Option<UserRange>,
        _access: Option<Access>,
        _udata: &Udata<'_, Self>,
    ) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Lets the driver refuse a deregistration, as it must while an MW is bound to the MR. After a
    /// success the MR is dropped.
    fn dereg_mr(&self, _mr: &mut Self::Mr) -> Result {
        Ok(())
    }
}

/// The verbs for memory windows.
pub trait MwOps: PdOps {
    /// A memory window.
    type Mw: Send + Sync;

    /// Allocates an MW of type 1 or type 2.
    fn alloc_mw(&self, pd: &Self::Pd, kind: u8, udata: &Udata<'_, Self>)
        -> Result<Keyed<Self::Mw>>;
}

kind!(ib_mw, MwOps::Mw, ());

/// The start of every MR. One verb deregisters those of processes and those of kernel clients,
/// whose data differs, so each MR has the function that frees it.
#[repr(C)]
pub(super) struct MrHeader {
    mr: c::ib_mr,
    free: unsafe fn(*mut MrHeader) -> Result,
}

/// Allocates an MR as a box of `Object<MrHeader, T>`, which `ib_core` leaves to the driver.
///
/// # Safety
///
/// `free` must accept a live MR with that layout, and free it unless it fails.
pub(super) unsafe fn allocate<T>(
    new: Keyed<T>,
    kind: c::ib_mr_type,
    free: unsafe fn(*mut MrHeader) -> Result,
) -> Result<*mut c::ib_mr> {
    let mr = c::ib_mr {
        lkey: new.lkey,
        rkey: new.rkey,
        type_: kind,
        ..Default::default()
    };
    let core = Opaque::new(MrHeader { mr, free });
    let data = new.object;
    Ok(KBox::into_raw(KBox::new(Object { core, data }, GFP_KERNEL)?).cast())
}

/// # Safety
///
/// `header` must be that of a live MR from [`allocate`] for `T`, which is not used again.
pub(super) unsafe fn free<T>(header: *mut MrHeader) -> Result {
    // SAFETY: `allocate` has made the pointer from such a box, and this is its last use.
    drop(unsafe { KBox::from_raw(header.cast::<Object<MrHeader, T>>()) });
    Ok(())
}

/// # Safety
///
/// `mr` must be a live MR from [`allocate`], which is not used again after a success.
pub(super) unsafe extern "C" fn dereg_mr(mr: *mut c::ib_mr, _: *mut c::ib_udata) -> c_int {
    let header = mr.cast::<MrHeader>();
    // SAFETY: `allocate` has put the MR in a header, beside a function that accepts it.
    unsafe { ((*header).free)(header) }.into_raw()
}

/// The MR of a verb that changes it.
struct MrMut<'a, D: MrOps>(&'a mut D::Mr);

/// The pointer must be to a live MR of a process on `D`, which no other verb is using.
impl<D: MrOps> Arg for MrMut<'_, D> {
    type Raw = *mut c::ib_mr;

    unsafe fn from_raw(mr: *mut c::ib_mr) -> Self {
        // SAFETY: `Ops::register` has put a `D::Mr` behind the header, and the access is exclusive.
        Self(unsafe { &mut (*mr.cast::<Object<MrHeader, D::Mr>>()).data })
    }
}

#[allow(
    clippy::too_many_arguments,
    reason = "These are the signatures of `ib_device_ops`."
)]
impl<D: MrOps> Ops<D> {
    /// Adds [`MrOps`].
    pub fn mr(&mut self) -> &mut Self {
        // SAFETY: `ib_core` passes live objects, its own attributes and the verb's bundle or
        // `udata`. Only a process can reregister an MR, and `ib_core` locks that MR for writing.
        unsafe {
            self.table.reg_user_mr = Self::reg_user_mr.to_c();
            self.table.reg_user_mr_dmabuf = Self::reg_user_mr_dmabuf.to_c();
            self.table.reg_dm_mr = Self::reg_dm_mr.to_c();
            self.table.rereg_user_mr = Self::rereg_user_mr.to_c_if(D::HAS_REREG_USER_MR);
        }
        self.table.dereg_mr = Some(dereg_mr);
        self
    }

    fn reg_user_mr(
        pd: PdRef<'_, D>,
        start: u64,
        length: u64,
        iova: u64,
        access: c_int,
        dma_handle: *mut c::ib_dmah,
        udata: Option<Udata<'_, D>>,
    ) -> Result<*mut c::ib_mr> {
        let udata = udata.filter(|_| dma_handle.is_null()).ok_or(EOPNOTSUPP)?;
        let range = UserRange::new(start, length, iova);
        Self::register(pd, MrSource::Process, range, access, udata)
    }

    fn reg_user_mr_dmabuf(
        pd: PdRef<'_, D>,
        start: u64,
        length: u64,
        iova: u64,
        file: c_int,
        access: c_int,
        dma_handle: *mut c::ib_dmah,
        udata: Udata<'_, D>,
    ) -> Result<*mut c::ib_mr> {
        if !dma_handle.is_null() {
            return Err(EOPNOTSUPP);
        }
        let range = UserRange::new(start, length, iova);
        Self::register(pd, MrSource::DmaBuf(file), range, access, udata)
    }

    fn reg_dm_mr(
        pd: PdRef<'_, D>,
        dm: DmRef<'_, D>,
        attr: In<'_, c::ib_dm_mr_attr>,
        udata: Udata<'_, D>,
    ) -> Result<*mut c::ib_mr> {
        let range = UserRange::new(attr.offset, attr.length, 0);
        let access = attr.access_flags as c_int;
        Self::register(pd, MrSource::Dm(dm), range, access, udata)
    }

    fn register(
        pd: PdRef<'_, D>,
        source: MrSource<'_, D>,
        range: UserRange,
        access: c_int,
        udata: Udata<'_, D>,
    ) -> Result<*mut c::ib_mr> {
        let access = Access::from_c(access)?;
        let new = D::reg_user_mr(pd.device(), &pd, source, range, access, &udata)?;
        // SAFETY: `free_user_mr` accepts an MR whose data is a `D::Mr`.
        let mr = unsafe { allocate(new, c::IB_MR_TYPE_USER, Self::free_user_mr) }?;
        // `ib_core` sets these itself only for a process's own memory.
        // SAFETY: The MR has just been allocated, and no other task knows it.
        unsafe {
            (*mr).iova = range.iova;
            (*mr).length = range.length;
        }
        Ok(mr)
    }

    /// `pd` is the MR's present PD if that is not to change.
    fn rereg_user_mr(
        MrMut(mr): MrMut<'_, D>,
        flags: c_int,
        start: u64,
        length: u64,
        iova: u64,
        access: c_int,
        pd: PdRef<'_, D>,
        udata: Option<Udata<'_, D>>,
    ) -> Result<*mut c::ib_mr> {
        let has = |flag| flags as u32 & flag != 0;
        let range = has(c::IB_MR_REREG_TRANS).then_some(UserRange::new(start, length, iova));
        let access = has(c::IB_MR_REREG_ACCESS).then(|| Access::from_c(access));
        let udata = udata.ok_or(EINVAL)?;
        D::rereg_user_mr(pd.device(), mr, &pd, range, access.transpose()?, &udata)?;
        // Null tells `ib_core` that the MR has been changed in place.
        Ok(core::ptr::null_mut())
    }

    /// # Safety
    ///
    /// `header` must be that of a live MR from [`Ops::register`], which no other verb is using.
    unsafe fn free_user_mr(header: *mut MrHeader) -> Result {
        // SAFETY: `ib_core` has set the PD of a live MR to a live one of the same device.
        let pd = unsafe { PdRef::<D>::new((*header).mr.pd) }?;
        // SAFETY: The header begins with a live MR of a process, which no other verb is using.
        let MrMut(mr) = unsafe { MrMut::<D>::from_raw(header.cast()) };
        pd.device().dereg_mr(mr)?;
        // SAFETY: The MR's data is a `D::Mr`, and `ib_core` does not use it after a success.
        unsafe { free::<D::Mr>(header) }
    }
}

impl<D: MwOps> Ops<D> {
    /// Adds [`MwOps`].
    pub fn mw(&mut self) -> &mut Self {
        self.table.size_ib_mw = size_of::<Slot<D, c::ib_mw>>();
        // SAFETY: `ib_core` passes these a new MW with its `udata`, and a live one to destroy.
        unsafe {
            self.table.alloc_mw = Self::alloc_mw.to_c();
            self.table.dealloc_mw = Self::dealloc_mw.to_c();
        }
        self
    }

    fn alloc_mw(mut mw: New<'_, D, c::ib_mw>, udata: Option<Udata<'_, D>>) -> Result {
        // SAFETY: `ib_core` has set the PD of the new MW to a live one of the same device.
        let pd = unsafe { PdRef::<D>::new(mw.core().pd) }?;
        let kind = mw.core().type_.try_into()?;
        let new = pd.device().alloc_mw(&pd, kind, &udata.ok_or(EINVAL)?)?;
        mw.core().rkey = new.rkey;
        mw.init((), new.object);
        Ok(())
    }

    fn dealloc_mw(_: Dying<'_, D, c::ib_mw>) -> Result {
        Ok(())
    }
}
