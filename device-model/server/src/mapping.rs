//! Mapping a client's file, so that nothing the client then does to it can kill the server.
//!
//! Touching a page past the end of a file raises SIGBUS, and so does a page for which tmpfs or
//! hugetlbfs has no room. Only a memfd can be sealed against the first, and nothing prevents the
//! second. So a handler puts anonymous memory in place of the file and disconnects that client.
//! Its HCA is then reset, and the other HCAs carry on.

#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    fs::File,
    io,
    net::Shutdown,
    ops::Range,
    os::unix::net::UnixStream,
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use nix::{
    libc::{BUS_ADRERR, siginfo_t},
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction},
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use vm_memory::{FileOffset, MmapRegion};

/// The end and the client of each [`Mapping`], by its start. No thread touches a mapping while it
/// holds this lock, so the handler cannot deadlock on it.
static GUARDED: Mutex<BTreeMap<usize, (usize, Arc<Client>)>> = Mutex::new(BTreeMap::new());
/// The handler that SIGBUS had before.
static PREVIOUS: OnceLock<nix::Result<SigAction>> = OnceLock::new();

/// One vfio-user connection.
pub(crate) struct Client {
    pub(crate) stream: UnixStream,
    has_lost_memory: AtomicBool,
}

impl Client {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self { stream, has_lost_memory: AtomicBool::new(false) }
    }

    pub(crate) fn has_lost_memory(&self) -> bool {
        self.has_lost_memory.load(Ordering::Relaxed)
    }
}

/// A range of a client's file.
pub(crate) struct Mapping {
    pub(crate) memory: Arc<MmapRegion>,
    /// Views that point into `memory`, and do not own it.
    views: Vec<Weak<MmapRegion>>,
}

impl Mapping {
    pub(crate) fn new(
        client: &Arc<Client>,
        file: File,
        range: Range<u64>,
        writable: bool,
    ) -> io::Result<Self> {
        (*PREVIOUS.get_or_init(install_handler))?;
        let size = (range.end - range.start) as usize;
        let memory = map_file(file, range.start, size, writable)?;
        // SAFETY: The range is the mapping that was just made, and this advice changes no contents.
        // It lets the mapping use the huge pages that QEMU has asked for. Most hosts give none.
        _ = unsafe { madvise(memory.as_ptr().cast(), size, Advice::LinuxHugepage) };
        let start = memory.as_ptr().expose_provenance();
        guarded().insert(start, (start + size, Arc::clone(client)));
        Ok(Self { memory: Arc::new(memory), views: Vec::new() })
    }

    /// Returns a part of the mapping as an `MmapRegion` of its own, which the DMA fast path needs.
    pub(crate) fn view(&mut self, part: Range<usize>) -> io::Result<Arc<MmapRegion>> {
        if part.is_empty() || part.end > self.memory.size() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let start = self.memory.as_ptr().wrapping_add(part.start);
        // SAFETY: The part lies within `memory`, which `drop` leaves mapped while a view exists.
        let view = unsafe {
            MmapRegion::build_raw(start, part.len(), self.memory.prot(), self.memory.flags())
        };
        let view = Arc::new(view.map_err(io::Error::other)?);
        self.views.retain(|view| view.strong_count() > 0);
        self.views.push(Arc::downgrade(&view));
        Ok(view)
    }

    pub(crate) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.memory) > 1 || self.views.iter().any(|view| view.strong_count() > 0)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_in_use() {
            // The device can still reach the memory, so it must stay mapped and guarded.
            std::mem::forget(Arc::clone(&self.memory));
        } else {
            guarded().remove(&self.memory.as_ptr().addr());
        }
    }
}

pub(crate) fn map_file(
    file: File,
    offset: u64,
    size: usize,
    writable: bool,
) -> io::Result<MmapRegion> {
    let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    let place = Some(FileOffset::new(file, offset));
    MmapRegion::build(place, size, protection.bits() as i32, flags.bits() as i32).map_err(|error| {
        match error {
            vm_memory::mmap::MmapRegionError::Mmap(error) => error,
            other => io::Error::other(other),
        }
    })
}

fn guarded() -> MutexGuard<'static, BTreeMap<usize, (usize, Arc<Client>)>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn install_handler() -> nix::Result<SigAction> {
    let handler = SigHandler::SigAction(on_bus_error);
    let action = SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty());
    // SAFETY: The handler allocates nothing, and its thread never holds the one lock that it takes.
    unsafe { sigaction(Signal::SIGBUS, &action) }
}

extern "C" fn on_bus_error(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: The kernel passes a valid `siginfo_t` to a handler with `SA_SIGINFO`.
    let info = unsafe { &*info };
    // SAFETY: With this code the signal comes from a page fault, which sets the address.
    if info.si_code == BUS_ADRERR && replace_mapping(unsafe { info.si_addr() }.addr()) {
        return;
    }
    if let Some(Ok(previous)) = PREVIOUS.get() {
        // SAFETY: This is the action that the process had before.
        _ = unsafe { sigaction(Signal::SIGBUS, previous) };
    }
    _ = raise(Signal::SIGBUS);
}

/// Returns whether `address` was in a client's file, and can now be touched.
fn replace_mapping(address: usize) -> bool {
    let guarded = guarded();
    let found = guarded.range(..=address).next_back();
    let Some((&start, (end, client))) = found.filter(|(_, (end, _))| address < *end) else {
        return false;
    };
    client.has_lost_memory.store(true, Ordering::Relaxed);
    _ = client.stream.shutdown(Shutdown::Both);
    let place = ptr::with_exposed_provenance_mut(start);
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: The range is a live `Mapping`, since that leaves `GUARDED` before it is unmapped.
    // It is reached only by volatile and atomic accesses, which allow its contents to change.
    unsafe { mmap_anonymous(place, end - start, protection, flags) }.is_ok()
}
