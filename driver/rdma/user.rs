// SPDX-License-Identifier: GPL-2.0

//! The process behind a verb: its request, its response, its memory and its mappings.

use core::marker::PhantomData;

use kernel::{error::to_result, prelude::*};
use zerocopy::Immutable;

use super::{bindings as c, Access, AddressSpace, Umem, UserRange};

/// The system call that is running a verb.
///
/// # Invariants
///
/// For `'a`, `udata` is part of a `uverbs_attr_bundle` and `device` is registered.
pub(crate) struct Caller<'a> {
    device: *mut c::ib_device,
    udata: *mut c::ib_udata,
    _call: PhantomData<&'a ()>,
}

/// [`Caller::exchange_nothing`], for a verb that the kernel calls too.
///
/// # Safety
///
/// The pointers must be those that ib_core passed to the verb that is running.
pub(super) unsafe fn exchange_nothing(
    device: *mut c::ib_device,
    udata: *mut c::ib_udata,
) -> Result {
    // SAFETY: The caller passes the pointers of the running verb, as `new` requires.
    unsafe { Caller::new(device, udata) }.map_or(Ok(()), |caller| caller.exchange_nothing())
}

impl Caller<'_> {
    /// Fails if the verb was called from the kernel.
    ///
    /// # Safety
    ///
    /// The pointers must be those that ib_core passed to the verb that is running.
    pub(super) unsafe fn new(device: *mut c::ib_device, udata: *mut c::ib_udata) -> Result<Self> {
        if udata.is_null() {
            return Err(EOPNOTSUPP);
        }
        // INVARIANT: ib_core passes no other `ib_udata` than that of a bundle.
        Ok(Self {
            device,
            udata,
            _call: PhantomData,
        })
    }

    pub(super) fn context(&self) -> *mut c::ib_ucontext {
        // SAFETY: `udata` is part of a bundle, by the invariant.
        unsafe { c::rdma_helper_udata_context(self.udata) }
    }

    /// The provider's part of the command. Any bytes after a `T` must be zero.
    pub(crate) fn request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let mut request = T::new_zeroed();
        let bytes = request.as_mut_bytes();
        // SAFETY: `udata` is valid by the invariant, and any bytes make a valid `T`.
        to_result(unsafe {
            c::_ib_copy_validate_udata_in(
                self.udata,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                bytes.len(),
            )
        })?;
        Ok(request)
    }

    /// Answers the provider. Any room that it has after a `T` is zeroed.
    pub(crate) fn respond<T: IntoBytes + Immutable>(&self, response: &T) -> Result {
        let bytes = response.as_bytes();
        // SAFETY: `udata` is valid by the invariant, and `bytes` is initialized throughout.
        to_result(unsafe { c::_ib_respond_udata(self.udata, bytes.as_ptr().cast(), bytes.len()) })
    }

    /// For a verb with no request and no response of the driver's: refuses any input that is not
    /// zero, and zeroes any room for output.
    pub(crate) fn exchange_nothing(&self) -> Result {
        self.request::<()>()?;
        self.respond(&())
    }

    /// Pins memory of the process, or of its `dmabuf`. The result belongs in the object that the
    /// verb is for.
    pub(crate) fn pin(
        &self,
        dmabuf: Option<c_int>,
        range: UserRange,
        access: Access,
        page_sizes: u64,
    ) -> Result<Umem> {
        // SAFETY: The device is registered by the invariant, and it outlives all of its objects.
        unsafe { Umem::pin(self.device, dmabuf, range, access, page_sizes) }
    }

    /// The process's address space. It belongs in the same place, and workers may borrow it.
    pub(crate) fn address_space(&self, access: Access) -> Result<AddressSpace> {
        // SAFETY: The device is registered by the invariant, and it outlives its objects and workers.
        unsafe { AddressSpace::current(self.device, access) }
    }
}
