//! Memory that is shared with the device: the rings, and the pages that the driver maps.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        atomic::{AtomicU32, AtomicU64, Ordering},
        Arc,
    },
};

use vhca_abi::{
    limits::{LINE_BYTES, PAGE_BYTES},
    ring::{Words, WORD_BYTES},
    user::UserPage,
};

use crate::ffi::{c, require, Errno, Result};

/// A handle to a mapping, which lasts until its last handle is dropped.
#[derive(Clone)]
pub(crate) struct Memory {
    /// A copy of the mapping's bounds, which saves the data path a load.
    words: *const [AtomicU64],
    mapping: Arc<Mapping>,
}

// SAFETY: The memory is reached only through atomics, and the handle keeps it mapped.
unsafe impl Send for Memory {}
// SAFETY: As for `Send`.
unsafe impl Sync for Memory {}

struct Mapping {
    address: usize,
    bytes: usize,
    kept_from_children: bool,
    /// Whom to give it back to, if it was not mapped here.
    lender: Option<(Allocator, Resource)>,
}

/// The callbacks of a parent domain.
#[derive(Clone, Copy)]
pub(crate) struct Allocator {
    alloc: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut c::ibv_pd, *mut c_void, *mut c_void, u64),
    pd: *mut c::ibv_pd,
    cookie: *mut c_void,
}

// SAFETY: The pointers are only handed back to the program, whose callbacks any thread may call.
unsafe impl Send for Allocator {}
// SAFETY: As for `Send`.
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
    ) -> Result<Self> {
        let (alloc, free) = attr.alloc.zip(attr.free).ok_or(Errno::INVALID)?;
        let has_cookie = attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0;
        Ok(Self {
            alloc,
            free,
            pd,
            cookie: if has_cookie { attr.pd_context } else { ptr::null_mut() },
        })
    }

    /// Zeroed memory from the program, unless it leaves this allocation to the provider.
    fn lend(self, bytes: usize, resource: Resource) -> Result<Option<Mapping>> {
        const USE_DEFAULT: usize = usize::MAX;
        // SAFETY: The promise to `new`.
        let start =
            unsafe { (self.alloc)(self.pd, self.cookie, bytes, PAGE_BYTES, resource as u64) };
        let address = match start.expose_provenance() {
            0 => return Err(Errno::NO_MEMORY),
            USE_DEFAULT => return Ok(None),
            address => address,
        };
        let mapping =
            Mapping { address, bytes, kept_from_children: false, lender: Some((self, resource)) };
        require(address % LINE_BYTES == 0, Errno::INVALID)?;
        // SAFETY: The program has just lent this many bytes.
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
        let (protection, flags) = (c::PROT_READ | c::PROT_WRITE, c::MAP_PRIVATE | c::MAP_ANONYMOUS);
        let lent = allocator.map_or(Ok(None), |allocator| allocator.lend(bytes, resource))?;
        let mut mapping = lent.map_or_else(|| Mapping::new(bytes, protection, flags, -1, 0), Ok)?;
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

    /// The pages from there that hold `bytes`.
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

    /// For memory that is never used as whole words.
    pub(crate) fn half_words(&self) -> &[AtomicU32] {
        // SAFETY: The handle keeps the words mapped, and atomics allow the device's accesses.
        unsafe { std::slice::from_raw_parts(self.words.cast(), 2 * self.words.len()) }
    }

    /// Puts zeroes in place of what is mapped, as the kernel does when a device goes away.
    pub(crate) fn detach(&self) {
        let (protection, flags) =
            (c::PROT_READ | c::PROT_WRITE, c::MAP_PRIVATE | c::MAP_ANONYMOUS | c::MAP_FIXED);
        // SAFETY: The range is this handle's own mapping, and stays mapped for every handle.
        unsafe {
            c::mmap(
                self.mapping.start(),
                self.mapping.bytes,
                protection as c_int,
                flags as c_int,
                -1,
                0,
            )
        };
    }

    pub(crate) fn address(&self) -> u64 {
        self.words.addr() as u64
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: The handle keeps the words mapped, and atomics allow the device's accesses.
        let words = unsafe { &*self.words };
        // The rings mask their indices to the size that the memory was made with.
        &words[index]
    }
}

impl Words for Memory {
    #[inline]
    fn load(&self, index: usize) -> u64 {
        self.word(index).load(Ordering::Acquire)
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        self.word(index).store(value, Ordering::Release);
    }

    #[inline]
    fn fence(&self) {
        // SAFETY: Every x86-64 CPU has this instruction, and it touches no memory.
        unsafe { std::arch::x86_64::_mm_mfence() };
    }

    #[inline]
    fn store_fence(&self) {
        // SAFETY: Every x86-64 CPU has this instruction, and it touches no memory.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

impl From<Mapping> for Memory {
    fn from(mapping: Mapping) -> Self {
        let words = ptr::slice_from_raw_parts(mapping.start().cast(), mapping.bytes / WORD_BYTES);
        Self { words, mapping: Arc::new(mapping) }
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
            address => Ok(Self { address, bytes, kept_from_children: false, lender: None }),
        }
    }

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: The range is this mapping, to which no handle is left. If it was lent, the
        // promise to `Allocator::new` covers the callback.
        unsafe {
            if self.kept_from_children {
                c::ibv_dofork_range(self.start(), self.bytes);
            }
            match self.lender {
                Some((from, resource)) => {
                    (from.free)(from.pd, from.cookie, self.start(), resource as u64)
                }
                None => _ = c::munmap(self.start(), self.bytes),
            }
        }
    }
}
