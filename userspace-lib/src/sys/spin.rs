//! A lock that never enters the kernel, as a contended `Mutex` would.

use std::{
    cell::UnsafeCell,
    hint,
    sync::atomic::{AtomicBool, Ordering},
};

/// Whether a lock has to keep threads apart.
#[derive(Clone, Copy)]
pub(crate) struct Locking(bool);

impl Locking {
    pub(crate) const NEEDED: Self = Self(true);

    /// # Safety
    ///
    /// No lock that is made with the result may be used by two threads at once, or be taken again
    /// while it is held.
    pub(crate) unsafe fn none() -> Self {
        Self(false)
    }
}

pub(crate) struct SpinLock<T> {
    locking: Locking,
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: Only one thread at a time reaches the value, because of `locked` or, without locking,
// because the caller of `Locking::none` has promised it. So `T` need only be `Send`.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(crate) fn new(locking: Locking, value: T) -> Self {
        Self { locking, locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Runs `work`, which must not use this lock, with the lock held.
    #[inline(always)]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.acquire();
        // SAFETY: This thread has just acquired the lock. If `work` took the lock again it would spin
        // for ever, or break the promise made to `Locking::none`.
        let result = unsafe { self.held(work) };
        // SAFETY: This thread still holds the lock.
        unsafe { self.release() };
        result
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.locked.load(Ordering::Relaxed)
    }

    /// Takes the lock, for the interfaces of libibverbs that hold it across calls.
    #[inline]
    pub(crate) fn acquire(&self) {
        while self.locking.0 && self.locked.swap(true, Ordering::Acquire) {
            while self.locked.load(Ordering::Relaxed) {
                hint::spin_loop();
            }
        }
    }

    /// # Safety
    ///
    /// This thread must have acquired the lock, and `work` must not use it.
    #[inline]
    pub(crate) unsafe fn held<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: The lock keeps other threads out, and `work` makes no second reference.
        work(unsafe { &mut *self.value.get() })
    }

    /// # Safety
    ///
    /// This thread must have acquired the lock.
    #[inline]
    pub(crate) unsafe fn release(&self) {
        self.locked.store(false, Ordering::Release);
    }
}
