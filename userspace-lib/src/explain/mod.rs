//! Finding the cause of a refusal: the field, its value, and what is allowed.
//!
//! The kernel gives only an error number. So after it has refused a verb, these functions go
//! through its checks again, in its order. They never decide whether a verb succeeds.

#![forbid(unsafe_code)]

pub(crate) mod address;
pub(crate) mod capacity;
pub(crate) mod memory;
pub(crate) mod modify_qp;
pub(crate) mod names;
pub(crate) mod post;

use std::ops::RangeInclusive;

use crate::sys::{ffi::Errno, refusal::Refusal};

/// Says that a field is out of range, if it is.
pub(crate) fn out_of_range(
    field: &str,
    value: impl Into<i64>,
    allowed: RangeInclusive<i64>,
) -> Option<String> {
    let value = value.into();
    let range = match allowed.start() == allowed.end() {
        true => format!("only {} is", allowed.start()),
        false => format!("{} to {} are", allowed.start(), allowed.end()),
    };
    (!allowed.contains(&value)).then(|| format!("{field} is {value}, and {range} allowed"))
}

pub(crate) const INHERITED: &str =
    "the object was created before a fork, and only the parent can use it";
pub(crate) const DEAD: &str = "the device has failed, or has been removed";

/// The cause of a refusal that has none of its own, as far as its error number tells.
pub(crate) fn general_cause(&Refusal { errno, is_kernels, .. }: &Refusal) -> Option<String> {
    match errno {
        Errno::INHERITED if !is_kernels => Some(INHERITED.into()),
        Errno::IO => Some(DEAD.into()),
        Errno::NO_MEMORY if is_kernels => Some(format!(
            "the device has no such object left, or the kernel has no memory for it{}",
            memory::memlock_limit()
                .map(|limit| format!(", or it would pass RLIMIT_MEMLOCK, which is {limit} bytes"))
                .unwrap_or_default()
        )),
        Errno::NO_MEMORY => Some(
            "the process cannot map the memory for a queue, or the device has no UAR left".into(),
        ),
        Errno::UNSUPPORTED => Some("the device does not have this feature".into()),
        _ if is_kernels => None,
        _ => Some(std::io::Error::from_raw_os_error(errno.0).to_string()),
    }
}
