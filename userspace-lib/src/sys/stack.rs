//! Running a function on a stack of the provider's own.
//!
//! libdw needs more stack than a small thread or a fiber has. Another thread would not do: a verb may
//! be called by a library's constructor, which holds the dynamic loader's lock.

use std::{arch::asm, ffi::c_void};

/// Only the pages that are touched take memory.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work` on this thread, with a new stack. Gives nothing if there is no memory for that.
pub(crate) fn on_large_stack<R>(work: impl FnOnce() -> R) -> Option<R> {
    /// # Safety
    ///
    /// `job` must point to a `&mut dyn FnMut()` that nothing else uses.
    unsafe extern "C" fn run(job: *mut c_void) {
        // SAFETY: The caller promises the pointer.
        unsafe { (*job.cast::<&mut dyn FnMut()>())() }
    }

    let mut stack = Vec::<u8>::new();
    stack.try_reserve_exact(STACK_BYTES).ok()?;
    let top = stack.as_mut_ptr().wrapping_add(STACK_BYTES).map_addr(|top| top & !15);
    let (mut work, mut result) = (Some(work), None);
    let mut job: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
    // SAFETY: `top` is aligned as a call needs, and ends memory that nothing else uses. `run` gets the
    // pointer that it needs, cannot unwind, and preserves r12, from which the stack is restored.
    unsafe {
        asm!(
            "mov r12, rsp",
            "mov rsp, {top}",
            "call {run}",
            "mov rsp, r12",
            top = in(reg) top,
            run = sym run,
            in("rdi") &raw mut job,
            out("r12") _,
            clobber_abi("C"),
        );
    }
    result
}
