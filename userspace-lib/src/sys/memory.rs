//! Memory that is shared with the device: the rings, and the pages that the driver maps.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        atomic::{fence, AtomicBool, AtomicU32, AtomicU64, Ordering},
        Arc,
    },
};

use vhca_abi::{
    limits::{LINE_BYTES, PAGE_BYTES},
    ring::Words,
    user::UserPage,
};

use super::{
    ffi::{c, require, Errno, Result},
    refusal::Outcome,
};

pub(crate) const READ_WRITE: u32 = c::PROT_READ | c::PROT_WRITE;
pub(super) const ANONYMOUS: u32 = c::MAP_PRIVATE | c::MAP_ANONYMOUS;

/// An atomic integer, through which shared memory is reached.
///
/// # Safety
///
/// Every bit pattern must be a valid value, every access must be atomic, and the alignment must
/// divide [`LINE_BYTES`].
pub(crate) unsafe trait Cell: Sync {}
// SAFETY: This is an atomic integer, aligned to 4 bytes.
unsafe impl Cell for AtomicU32 {}
// SAFETY: This is an atomic integer, aligned to 8 bytes.
unsafe impl Cell for AtomicU64 {}

/// A handle to a mapping, which lasts until its last handle is dropped. A mapping has one type of
/// cell for life, because racing atomic accesses of different sizes are undefined behaviour.
pub(crate) struct Memory<C = AtomicU64> {
    /// A copy of the mapping's bounds, which saves the data path a load.
    cells: *const [C],
    mapping: Arc<Mapping>,
}

// SAFETY: `cells` is used only as a `&[C]` that `mapping` keeps valid, and `C` is `Sync`.
unsafe impl<C: Cell> Send for Memory<C> {}
// SAFETY: A shared handle gives out only `&[C]`, and `C` is `Sync`.
unsafe impl<C: Cell> Sync for Memory<C> {}

impl<C> Clone for Memory<C> {
    fn clone(&self) -> Self {
        Self { cells: self.cells, mapping: Arc::clone(&self.mapping) }
    }
}

struct Mapping {
    address: usize,
    bytes: usize,
    kept_from_children: bool,
    /// A failed [`Memory::detach`] may have unmapped the range, so it must not be unmapped again.
    is_lost: AtomicBool,
    /// The allocator that lent the memory, if it was not mapped here.
    lender: Option<(Allocator, Resource)>,
}

/// The callbacks of a parent domain.
#[derive(Clone, Copy)]
pub(crate) struct Allocator {
    alloc: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, *mut c_void, u64),
    pd: *mut c::ibv_pd,
    pd_context: *mut c_void,
}

// SAFETY: The pointers are only handed back to the program, whose callbacks any thread may call.
unsafe impl Send for Allocator {}
// SAFETY: A shared `Allocator` can only be copied, and a copy may go to any thread.
unsafe impl Sync for Allocator {}

/// The `resource_type` that an allocator is told.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Qp = 1,
    Cq = 2,
    Srq = 3,
}

impl Allocator {
    /// # Safety
    ///
    /// The callbacks must do as `ibv_alloc_parent_domain` describes, and `pd` must outlive all the
    /// memory that they lend.
    pub(crate) unsafe fn new(
        pd: *mut c::ibv_pd,
        attr: &c::ibv_parent_domain_init_attr,
    ) -> Outcome<Self> {
        let cause = "comp_mask asks for allocators, and alloc or free is NULL";
        let (alloc, free) =
            attr.alloc.zip(attr.free).ok_or_else(|| Errno::INVALID.because(cause))?;
        let has_context = attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0;
        Ok(Self {
            alloc,
            free,
            pd,
            pd_context: if has_context { attr.pd_context } else { ptr::null_mut() },
        })
    }

    /// Zeroed memory from the program, unless it leaves this allocation to the provider.
    fn lend(self, bytes: usize, resource: Resource) -> Result<Option<Mapping>> {
        const USE_DEFAULT: usize = usize::MAX;
        // SAFETY: The caller of `new` has promised a callback that takes these arguments.
        let start =
            unsafe { (self.alloc)(self.pd, self.pd_context, bytes, PAGE_BYTES, resource as u64) };
        let address = match start.expose_provenance() {
            0 => return Err(Errno::NO_MEMORY),
            USE_DEFAULT => return Ok(None),
            address => address,
        };
        let mapping = Mapping::at(address, bytes, Some((self, resource)));
        require(address % LINE_BYTES == 0, Errno::INVALID)?;
        // SAFETY: The program has just lent `bytes` at `start`, and nothing else uses them.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Some(mapping))
    }
}

impl Memory {
    /// Zeroed memory for a ring, in pages of its own.
    pub(crate) fn ring(
        bytes: usize,
        allocator: Option<Allocator>,
        resource: Resource,
    ) -> Result<Self> {
        let bytes = bytes.next_multiple_of(PAGE_BYTES);

        let lent = allocator.map_or(Ok(None), |allocator| allocator.lend(bytes, resource))?;
        let mut mapping =
            lent.map_or_else(|| Mapping::new(bytes, READ_WRITE, ANONYMOUS, -1, 0), Ok)?;
        // SAFETY: The range is the mapping that was just made.
        if unsafe { c::ibv_dontfork_range(mapping.start(), bytes) } != 0 {
            return Err(Errno::NO_MEMORY);
        }
        mapping.kept_from_children = true;
        Ok(mapping.into())
    }

    /// One of the pages of the context that `command_fd` has.
    pub(crate) fn page(command_fd: c_int, page: UserPage) -> Result<Self> {
        let protection = if page == UserPage::STATUS { c::PROT_READ } else { c::PROT_WRITE };
        Self::mapped(command_fd, page, PAGE_BYTES, protection)
    }
}

impl<C: Cell> Memory<C> {
    /// The pages of that context, from `page` on, that hold `bytes`.
    pub(crate) fn mapped(
        command_fd: c_int,
        page: UserPage,
        bytes: usize,
        protection: u32,
    ) -> Result<Self> {
        let bytes = bytes.next_multiple_of(PAGE_BYTES);
        Mapping::new(bytes, protection, c::MAP_SHARED, command_fd, page.0 * PAGE_BYTES)
            .map(Into::into)
    }

    /// Lets go of what is mapped, and puts zeroes in its place as the kernel does when a device
    /// goes away.
    ///
    /// # Safety
    ///
    /// No handle may reach the cells afterwards, because a failed `mmap` can leave the range unmapped.
    pub(crate) unsafe fn detach(&self) {
        let Mapping { bytes, is_lost, .. } = &*self.mapping;
        let flags = (ANONYMOUS | c::MAP_FIXED) as c_int;
        // SAFETY: The range is this handle's own mapping, which the caller promises is unused.
        let start =
            unsafe { c::mmap(self.mapping.start(), *bytes, READ_WRITE as c_int, flags, -1, 0) };
        is_lost.store(start != self.mapping.start(), Ordering::Relaxed);
    }

    pub(crate) fn address(&self) -> u64 {
        self.cells.addr() as u64
    }

    #[inline]
    pub(crate) fn cells(&self) -> &[C] {
        // SAFETY: `cells` covers the mapping, which is aligned to a line and which this handle keeps
        // alive. By `Cell`, whatever the device stores there is a valid value.
        unsafe { &*self.cells }
    }
}

/// Orders every earlier load and store before every later one, in write-combining memory too.
#[inline]
pub(crate) fn mfence() {
    // SAFETY: The instruction needs SSE2, which every x86-64 CPU has.
    unsafe { std::arch::x86_64::_mm_mfence() };
}

/// Orders every earlier store before every later one, in write-combining memory too.
#[inline]
pub(crate) fn sfence() {
    // SAFETY: The instruction needs SSE, which every x86-64 CPU has.
    unsafe { std::arch::x86_64::_mm_sfence() };
}

/// The queues mask their indices to the size that the memory was made with.
impl Words for Memory {
    #[inline]
    fn load(&self, index: usize) -> u64 {
        // A status page is read-only, and Rust allows only relaxed atomic loads on such memory.
        let word = self.cells()[index].load(Ordering::Relaxed);
        fence(Ordering::Acquire);
        word
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        self.cells()[index].store(value, Ordering::Release);
    }

    /// The bounds are loaded and checked once, and not again after each store.
    #[inline(always)]
    fn store_all(&self, first: usize, values: &[u64]) {
        for (cell, value) in self.cells()[first..][..values.len()].iter().zip(values) {
            cell.store(*value, Ordering::Release);
        }
    }

    #[inline]
    fn fence(&self) {
        mfence();
    }

    #[inline]
    fn store_fence(&self) {
        sfence();
    }
}

impl<C: Cell> From<Mapping> for Memory<C> {
    fn from(mapping: Mapping) -> Self {
        let cells =
            ptr::slice_from_raw_parts(mapping.start().cast(), mapping.bytes / size_of::<C>());
        Self { cells, mapping: Arc::new(mapping) }
    }
}

impl Mapping {
    fn new(bytes: usize, protection: u32, flags: u32, fd: c_int, offset: usize) -> Result<Self> {
        // SAFETY: The kernel chooses the address, so nothing that exists is replaced.
        let start = unsafe {
            c::mmap(ptr::null_mut(), bytes, protection as c_int, flags as c_int, fd, offset as i64)
        };
        match start.expose_provenance() {
            usize::MAX => Err(Errno::last()),
            address => Ok(Self::at(address, bytes, None)),
        }
    }

    fn at(address: usize, bytes: usize, lender: Option<(Allocator, Resource)>) -> Self {
        Self { address, bytes, kept_from_children: false, is_lost: AtomicBool::new(false), lender }
    }

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let start = self.start();
        if self.kept_from_children {
            // SAFETY: `Memory::ring` gave this same range to `ibv_dontfork_range`.
            unsafe { c::ibv_dofork_range(start, self.bytes) };
        }
        if let Some((from, resource)) = self.lender {
            // SAFETY: This allocator lent `start`, and its PD outlives the loan by `Allocator::new`.
            unsafe { (from.free)(from.pd, from.pd_context, start, resource as u64) };
        } else if !*self.is_lost.get_mut() {
            // SAFETY: The range is still this mapping, and no handle to it is left.
            unsafe { c::munmap(start, self.bytes) };
        }
    }
}
