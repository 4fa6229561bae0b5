//! What the provider stands on: libibverbs' declarations, mappings, `fork`, and spin locks.

pub(crate) mod ffi;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod release;
pub(crate) mod spin;
