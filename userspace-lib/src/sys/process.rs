//! Telling a process from the children that it forks.
//!
//! A child gets copies of its parent's rings, counts and locks, but the device goes on using the
//! parent's. So each object records its creator, and the provider touches it in no other process.
//! The mark is a page that the kernel zeroes in a child. Unlike `pthread_atfork` that also covers
//! `_Fork` and `clone`, and unlike `getpid` it takes no system call to read.

use std::{
    ffi::{c_int, c_void},
    iter, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering},
};

use vhca_abi::limits::PAGE_BYTES;

use super::{
    ffi::{c, require, Errno, Result},
    memory::{ANONYMOUS, READ_WRITE},
};

/// This process, or one of its ancestors.
#[derive(Clone, Copy)]
pub(crate) struct Process(&'static AtomicBool);

/// The mark of the last process in this line of descent that needed one.
static NEWEST: AtomicPtr<AtomicBool> = AtomicPtr::new(ptr::null_mut());

impl Process {
    pub(crate) fn current() -> Result<Self> {
        let newest = NEWEST.load(Ordering::Acquire);
        // SAFETY: `NEWEST` is null or comes from `new_mark`, whose pages are never unmapped.
        let known = unsafe { newest.as_ref() }.map(Self);
        if let Some(process) = known.filter(|process| process.is_current()) {
            return Ok(process);
        }
        // Threads that race here make a mark each, and each mark is as good as the others.
        let mark = new_mark()?;
        NEWEST.store(ptr::from_ref(mark).cast_mut(), Ordering::Release);
        Ok(Self(mark))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

fn new_mark() -> Result<&'static AtomicBool> {
    // SAFETY: The kernel chooses the address, so nothing that exists is replaced.
    let page = unsafe {
        c::mmap(ptr::null_mut(), PAGE_BYTES, READ_WRITE as c_int, ANONYMOUS as c_int, -1, 0)
    };
    require(page.addr() != usize::MAX, Errno::NO_MEMORY)?;
    // SAFETY: The range is the page that was just mapped.
    if unsafe { c::madvise(page, PAGE_BYTES, c::MADV_WIPEONFORK as c_int) } != 0 {
        let errno = Errno::last();
        // SAFETY: The page was mapped above, and nothing refers to it yet.
        unsafe { c::munmap(page, PAGE_BYTES) };
        return Err(errno);
    }
    // SAFETY: The page stays mapped for ever, and holds zeroes, which is `false`.
    let mark = unsafe { &*page.cast::<AtomicBool>() };
    mark.store(true, Ordering::Relaxed);
    Ok(mark)
}

/// Has `handler` called with the exit status when this process, or a child that it forks, calls `exit`.
pub(crate) fn on_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    // SAFETY: libibverbs never unloads a provider, so the handler stays. It ignores its pointer.
    unsafe { c::on_exit(Some(handler), ptr::null_mut()) };
}

/// A value that each process makes for itself. There is no lock, as a child could inherit it held.
pub(crate) struct PerProcess<T>(AtomicPtr<Generation<T>>);

struct Generation<T> {
    process: Process,
    value: T,
    /// The value of the nearest ancestor that made one, or null.
    older: *mut Generation<T>,
}

impl<T: Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value, which `make` supplies the first time.
    pub(crate) fn get(&self, make: impl Fn() -> Result<T>) -> Result<&T> {
        loop {
            let older = self.0.load(Ordering::Acquire);
            // SAFETY: The pointer is null or comes from a box that only `drop` frees.
            if let Some(own) = unsafe { older.as_ref() }.filter(|own| own.process.is_current()) {
                return Ok(&own.value);
            }
            let own = Generation { process: Process::current()?, value: make()?, older };
            let own = Box::into_raw(Box::new(own));
            if self.0.compare_exchange(older, own, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: Another thread was first, so nobody has seen this box.
                drop(unsafe { Box::from_raw(own) });
            }
        }
    }

    /// This process's value, if it has made one.
    pub(crate) fn existing(&self) -> Option<&T> {
        // SAFETY: The pointer is null or comes from a box that only `drop` frees.
        let newest = unsafe { self.0.load(Ordering::Acquire).as_ref() }?;
        newest.process.is_current().then_some(&newest.value)
    }

    /// The values of this process and of its ancestors.
    pub(crate) fn all(&self) -> impl Iterator<Item = &T> {
        // SAFETY: Each pointer of the list is null or comes from a box that only `drop` frees.
        let follow = |pointer: *mut Generation<T>| unsafe { pointer.as_ref() };
        iter::successors(follow(self.0.load(Ordering::Acquire)), move |newer| follow(newer.older))
            .map(|generation| &generation.value)
    }
}

/// An ancestor's value is leaked, since a thread may have been changing it at the fork.
impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let newest = *self.0.get_mut();
        // SAFETY: The pointer is null or comes from a box that is still allocated.
        if unsafe { newest.as_ref() }.is_some_and(|newest| newest.process.is_current()) {
            // SAFETY: `get` made the pointer from a box, and nothing borrows it any more.
            drop(unsafe { Box::from_raw(newest) });
        }
    }
}
