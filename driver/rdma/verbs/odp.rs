// SPDX-License-Identifier: GPL-2.0

//! On-demand paging (ODP): MRs whose pages are not pinned, so that the kernel may take any back.

use core::{marker::PhantomData, ops::Range, ptr::NonNull};

use kernel::{
    error::{from_err_ptr, to_result, VTABLE_DEFAULT_ERROR},
    page::PAGE_SIZE,
    prelude::*,
};

use super::{pd::PdRef, wr::sg_list};
use crate::{
    bindings as c,
    callback::{Arg, Return},
    registration::RegistrationGuard,
    Access, MrOps, Ops, Sge, Udata,
};

/// How pages are to be faulted in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FaultMode {
    /// No page is faulted in. Those that are present are mapped.
    Snapshot,
    /// The pages are needed for reading.
    Read,
    /// The pages are needed for writing.
    Write,
}

/// The verbs for ODP.
#[vtable]
pub trait OdpOps: MrOps {
    /// What each [`IntervalNotifier`] of the device owns, and calls.
    ///
    /// As an associated type it can borrow only what the device borrows. That outlives even a
    /// notifier that has been leaked, because the device cannot be unregistered while it has one.
    type Interval: Invalidate;

    /// Prefetches ranges of ODP MRs. Unless `flush` is set, it may return before they are mapped.
    fn advise_mr(&self, _: &Self::Pd, _ranges: &[Sge], _: FaultMode, _flush: bool) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// Takes the pages of an [`IntervalNotifier`] back from the device.
pub trait Invalidate: Send + Sync {
    /// Returns once the device has stopped using these addresses of the process. It runs in memory
    /// reclaim, so it may sleep, but must not allocate or wait for a task that does.
    fn invalidate(&self, addresses: Range<u64>);
}

impl<D: OdpOps> Ops<D> {
    /// Adds [`OdpOps`].
    pub fn odp(&mut self) -> &mut Self {
        self.table.advise_mr = D::HAS_ADVISE_MR.then_some(Self::advise_mr);
        self
    }

    /// # Safety
    ///
    /// `pd` must be a live PD of `D`, and `list` must point to `entries` SGEs.
    unsafe extern "C" fn advise_mr(
        pd: *mut c::ib_pd,
        advice: c::ib_uverbs_advise_mr_advice,
        flags: u32,
        list: *mut c::ib_sge,
        entries: u32,
        _: *mut c::uverbs_attr_bundle,
    ) -> c_int {
        let mode = match advice {
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => FaultMode::Read,
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => FaultMode::Write,
            c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => FaultMode::Snapshot,
            _ => return EOPNOTSUPP.to_errno(),
        };
        // SAFETY: `pd` is a live object of `D`.
        let pd = unsafe { PdRef::<D>::from_raw(pd) };
        // SAFETY: The list is `ib_core`'s own copy of that many SGEs, and lasts for the verb.
        let ranges = unsafe { sg_list(list, entries as c_int) };
        let flush = flags & c::IB_UVERBS_ADVISE_MR_FLAG_FLUSH != 0;
        pd.device().advise_mr(&pd, ranges, mode, flush).into_raw()
    }
}

/// The address space of a process that has registered an ODP MR, as an implicit `ib_umem_odp`.
///
/// An `AddressSpace` cannot outlive what its device borrows for `'bound`.
///
/// # Invariants
///
/// `root` comes from `rdma_helper_odp_root` for the device of `guard`, and is owned. `T` is the
/// [`OdpOps::Interval`] of that device.
pub struct AddressSpace<'bound, T> {
    root: NonNull<c::ib_umem_odp>,
    guard: RegistrationGuard,
    _types: PhantomData<(&'bound (), *mut T)>,
}

// SAFETY: Any task may use and release the root and the guard, and the value holds no `T`.
unsafe impl<T> Send for AddressSpace<'_, T> {}
// SAFETY: Making a child only reads the root, and takes an atomic reference to the device.
unsafe impl<T> Sync for AddressSpace<'_, T> {}

impl<'bound, T: Invalidate> AddressSpace<'bound, T> {
    /// Returns the address space of the process that is running a verb.
    pub fn new<D>(udata: &Udata<'_, D>, access: Access) -> Result<Self>
    where
        D: OdpOps<Interval = T> + 'bound,
    {
        let guard = udata.registration_guard()?;
        // SAFETY: The guard keeps the device registered, and a `Udata` exists only in a process.
        let root = unsafe { c::rdma_helper_odp_root(guard.device().as_ptr(), access.to_c()) };
        // INVARIANT: The root is new, and `Udata` is invariant in `D`, whose type `T` is.
        Ok(Self {
            root: NonNull::new(from_err_ptr(root)?).ok_or(ENOMEM)?,
            guard,
            _types: PhantomData,
        })
    }

    /// Inserts an MMU interval notifier for some whole pages, of which none is mapped yet.
    pub fn insert(&self, addresses: Range<u64>, owner: T) -> Result<IntervalNotifier<'bound, T>> {
        /// # Safety
        ///
        /// `owner` must point to a valid `T`.
        unsafe extern "C" fn invalidate<T: Invalidate>(owner: *mut c_void, start: u64, end: u64) {
            // SAFETY: `owner` points to a valid `T`, which is `Sync`.
            unsafe { &*owner.cast::<T>() }.invalidate(start..end);
        }

        let start = usize::try_from(addresses.start)?;
        let end = usize::try_from(addresses.end)?;
        if start >= end || (start | end) % PAGE_SIZE != 0 {
            return Err(EINVAL);
        }
        // SAFETY: `self.guard` keeps the device allocated.
        let guard = unsafe { RegistrationGuard::new(self.guard.device()) }?;
        let owner = KBox::pin(owner, GFP_KERNEL)?;
        let raw = core::ptr::from_ref::<T>(&owner).cast_mut().cast();
        // SAFETY: The root is valid by the invariant. The owner is pinned, and the result releases
        // the child before it drops the owner. If the result is leaked, its guard keeps the
        // registration from ending, and so keeps what `T` borrows alive.
        let child = from_err_ptr(unsafe {
            c::rdma_helper_odp_child(
                self.root.as_ptr(),
                start,
                end - start,
                raw,
                Some(invalidate::<T>),
            )
        })?;
        // INVARIANT: The child is new, and covers these addresses.
        Ok(IntervalNotifier {
            child: NonNull::new(child).ok_or(ENOMEM)?,
            addresses,
            owner,
            _guard: guard,
            _bound: PhantomData,
        })
    }
}

impl<T> Drop for AddressSpace<'_, T> {
    fn drop(&mut self) {
        // SAFETY: This value owns the root, by the invariant. The children do not need it.
        unsafe { c::rdma_helper_odp_release_root(self.root.as_ptr()) };
    }
}

/// A page that [`IntervalNotifier::fault`] has mapped for DMA.
pub struct MappedPage {
    /// The page's address in the process.
    pub address: u64,
    /// The address by which the device reaches the page.
    pub dma_address: u64,
    /// The device may write to the page.
    pub is_writable: bool,
}

/// An MMU interval notifier for a part of an address space. Dropping it invalidates every page.
///
/// # Invariants
///
/// `child` comes from `rdma_helper_odp_child` for `addresses` and `owner`, and is owned.
pub struct IntervalNotifier<'bound, T> {
    child: NonNull<c::ib_umem_odp>,
    addresses: Range<u64>,
    owner: Pin<KBox<T>>,
    _guard: RegistrationGuard,
    _bound: PhantomData<(&'bound (), *mut T)>,
}

// SAFETY: Any task may use and release the child and the guard, and `T` is `Send`.
unsafe impl<T: Invalidate> Send for IntervalNotifier<'_, T> {}

impl<T: Invalidate> IntervalNotifier<'_, T> {
    /// Returns the value that the notifier calls.
    pub fn owner(&self) -> &T {
        &self.owner
    }

    /// Faults whole pages in, maps them for DMA, and passes each to `enter`. That function runs
    /// under the same lock and the same rules as [`Invalidate::invalidate`].
    pub fn fault(
        &mut self,
        Range { start, end }: Range<u64>,
        mode: FaultMode,
        enter: impl Fn(&T, MappedPage),
    ) -> Result {
        let child = self.child.as_ptr();
        let is_within = self.addresses.start <= start && start < end && end <= self.addresses.end;
        if !is_within || (start | end) % PAGE_SIZE as u64 != 0 {
            return Err(EFAULT);
        }
        let write = mode == FaultMode::Write;
        let fault = mode != FaultMode::Snapshot;
        // SAFETY: The child is valid by the invariant, and `&mut self` excludes any other fault.
        to_result(unsafe {
            c::rdma_helper_odp_fault_and_lock(child, start, end - start, write, fault)
        })?;
        let outcome = (start..end).step_by(PAGE_SIZE).try_for_each(|address| {
            let index = (address - self.addresses.start) as usize / PAGE_SIZE;
            let mut page = MappedPage {
                address,
                dma_address: 0,
                is_writable: false,
            };
            // SAFETY: The child is locked, and `index` is within it.
            match to_result(unsafe {
                c::rdma_helper_odp_map_page(
                    child,
                    index,
                    &mut page.dma_address,
                    &mut page.is_writable,
                )
            }) {
                Ok(()) => enter(&self.owner, page),
                Err(error) if error == ENOENT && !fault => {}
                Err(error) => return Err(error),
            }
            Ok(())
        });
        // SAFETY: This task has locked the child above.
        unsafe { c::rdma_helper_odp_unlock(child) };
        outcome
    }
}

impl<T> Drop for IntervalNotifier<'_, T> {
    fn drop(&mut self) {
        // SAFETY: This value owns the child by the invariant, and its owner is still there.
        unsafe { c::rdma_helper_odp_release_child(self.child.as_ptr()) };
    }
}
