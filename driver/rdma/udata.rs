// SPDX-License-Identifier: GPL-2.0

//! The driver's own part of a process's command, and of the response.

use core::{marker::PhantomData, ptr::NonNull};

use kernel::{error::to_result, prelude::*};
use zerocopy::Immutable;

use crate::{bindings as c, callback::Arg, registration::RegistrationGuard};

/// The `struct ib_udata` of a verb that a process has called on a device `D`.
///
/// # Invariants
///
/// For `'a`, `raw` is part of the `uverbs_attr_bundle` of this task's verb on `D`.
pub struct Udata<'a, D> {
    raw: NonNull<c::ib_udata>,
    /// `D` is invariant, so that the lifetimes in it stay those of the registration.
    _device: PhantomData<(&'a D, *mut D)>,
}

/// The pointer must be the `udata` of a verb on `D`, which is null for a kernel client.
impl<D> Arg for Option<Udata<'_, D>> {
    type Raw = *mut c::ib_udata;

    unsafe fn from_raw(raw: *mut c::ib_udata) -> Self {
        // INVARIANT: `ib_core` passes no other `ib_udata` than that of a bundle.
        NonNull::new(raw).map(|raw| Udata {
            raw,
            _device: PhantomData,
        })
    }
}

/// The pointer must be the bundle of a verb on `D`.
impl<D> Arg for Udata<'_, D> {
    type Raw = *mut c::uverbs_attr_bundle;

    unsafe fn from_raw(bundle: *mut c::uverbs_attr_bundle) -> Self {
        // SAFETY: The bundle is valid, and the address of its field is not null.
        let raw =
            unsafe { NonNull::new_unchecked(&raw mut (*bundle).__bindgen_anon_1.hdr.driver_udata) };
        // INVARIANT: `raw` is part of that bundle.
        Self {
            raw,
            _device: PhantomData,
        }
    }
}

/// Refuses any input that is not zero, and zeroes any room for output, as `ib_no_udata_io` does.
///
/// A verb with no request or response of the driver's calls this, so that it can gain them later.
pub fn no_udata_io<D>(udata: Option<&Udata<'_, D>>) -> Result {
    udata.map_or(Ok(()), |udata| {
        udata.request::<()>()?;
        udata.respond(&())
    })
}

impl<D> Udata<'_, D> {
    pub(crate) fn bundle(&self) -> *mut c::uverbs_attr_bundle {
        // SAFETY: `raw` is part of a bundle, by the invariant.
        unsafe { c::rdma_udata_to_uverbs_attr_bundle(self.raw.as_ptr()) }
    }

    /// Returns the ucontext of the verb. It is live in a verb that creates any other object.
    pub(crate) fn ucontext(&self) -> *mut c::ib_ucontext {
        // SAFETY: The bundle is valid while its verb runs, and `hdr` overlays its own fields.
        unsafe { (*self.bundle()).__bindgen_anon_1.hdr.context }
    }

    pub(crate) fn registration_guard(&self) -> Result<RegistrationGuard> {
        // SAFETY: The ucontext of a running verb is null or valid, and its device is allocated.
        unsafe {
            let context = NonNull::new(self.ucontext()).ok_or(EINVAL)?;
            RegistrationGuard::new(NonNull::new((*context.as_ptr()).device).ok_or(ENODEV)?)
        }
    }

    /// Copies in the provider's request. Any bytes after a `T` must be zero.
    pub fn request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let mut request = T::new_zeroed();
        let size = size_of::<T>();
        let bytes = request.as_mut_bytes().as_mut_ptr().cast();
        // SAFETY: `raw` is valid by the invariant, and `bytes` is writable for `size` bytes.
        to_result(unsafe { c::_ib_copy_validate_udata_in(self.raw.as_ptr(), bytes, size, size) })?;
        Ok(request)
    }

    /// Whether the provider has left room for a response.
    pub fn wants_response(&self) -> bool {
        // SAFETY: `raw` is valid by the invariant.
        unsafe { (*self.raw.as_ptr()).outlen > 0 }
    }

    /// Copies out the response. Any room that the provider has after a `T` is zeroed.
    pub fn respond<T: IntoBytes + Immutable>(&self, response: &T) -> Result {
        let bytes = response.as_bytes().as_ptr().cast();
        // SAFETY: `raw` is valid by the invariant, and every byte of a `T` is initialized.
        to_result(unsafe { c::_ib_respond_udata(self.raw.as_ptr(), bytes, size_of::<T>()) })
    }
}
