//! The error of a verb that is not on the data path.

use std::ffi::c_int;

use super::ffi::Errno;

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

pub(crate) struct Refusal {
    pub(crate) errno: Errno,
    /// The field that is wrong, its value and what is allowed, if that is known.
    pub(crate) cause: Option<String>,
    /// Whether the kernel has refused, in which case the device may know more.
    pub(crate) is_kernels: bool,
}

impl Errno {
    pub(crate) fn because(self, cause: impl Into<String>) -> Refusal {
        Refusal { cause: Some(cause.into()), ..self.into() }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None, is_kernels: false }
    }
}

/// Returns from the function with this `Errno` and cause, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $errno:ident, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::sys::ffi::Errno::$errno.because(format!($($cause)+)));
        }
    };
}
pub(crate) use ensure;

/// Reads the result of an `ibv_cmd_*` function.
pub(crate) fn check(status: c_int) -> Outcome {
    match status {
        0 => Ok(()),
        _ => Err(Refusal { is_kernels: true, ..Errno(status).into() }),
    }
}

pub(crate) trait Explain {
    /// Has `find` look for the cause of a refusal that has none yet.
    fn explain(self, find: impl FnOnce(Errno) -> Option<String>) -> Self;
}

impl<T> Explain for Outcome<T> {
    fn explain(self, find: impl FnOnce(Errno) -> Option<String>) -> Self {
        self.map_err(|refusal| Refusal {
            cause: refusal.cause.or_else(|| find(refusal.errno)),
            ..refusal
        })
    }
}
