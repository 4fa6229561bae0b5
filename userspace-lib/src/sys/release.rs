//! The check that libibverbs is the one that this provider was built for.
//!
//! libibverbs' private structures change between releases that share a private ABI version, so a provider
//! that is copied into another container would load, and then be called through the wrong table.

use std::{
    fs,
    io::{self, Write},
};

use super::{ffi::c, symbols::module_at};

const BUILT_FOR: &str = env!("RDMA_CORE_RELEASE");

/// Returns whether the provider may register, and prints the reason if it may not.
pub(crate) fn check() -> bool {
    let Some(loaded) = loaded().filter(|loaded| loaded != BUILT_FOR) else {
        return true;
    };
    _ = writeln!(
        io::stderr(),
        "vhca: this provider is for rdma-core {BUILT_FOR}, and libibverbs is from {loaded}; \
         `vhca provider` builds one for it"
    );
    false
}

/// The library's file is `libibverbs.so.1.N.RELEASE.PATCH`, unless someone has renamed it.
fn loaded() -> Option<String> {
    let file = fs::canonicalize(module_at(c::verbs_set_ops as usize)?.path).ok()?;
    Some(file.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?.split('.').nth(1)?.into())
}
