//! What the provider stands on: libibverbs' declarations, mappings, `fork`, stacks and spin locks.

pub(crate) mod device;
pub(crate) mod dwarf;
pub(crate) mod ffi;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod refusal;
pub(crate) mod release;
pub(crate) mod spin;
pub(crate) mod stack;
pub(crate) mod symbols;
