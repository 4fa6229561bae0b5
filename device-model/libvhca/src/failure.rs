//! How a failure or a panic becomes an errno and a message.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use rustix::io::Errno;

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) struct Failure(pub(crate) Errno, pub(crate) String);

impl Failure {
    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self(Errno::INVAL, cause.to_string())
    }

    pub(crate) fn broken() -> Self {
        Self(Errno::NOTRECOVERABLE, "the device model has met a bug of its own".into())
    }
}

/// Runs the body of a function of the interface.
pub(crate) fn guard(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Failure::broken()));
    outcome.unwrap_or_else(|Failure(errno, cause)| {
        let cause = CString::new(cause.replace('\0', " ")).unwrap_or_default();
        // A thread that is ending has nowhere to keep it.
        LAST.try_with(|last| last.replace(cause)).ok();
        -errno.raw_os_error()
    })
}

pub(crate) fn last() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
