//! The check that libibverbs is the one that this provider was built for.
//!
//! libibverbs' private structures change between releases that share a private ABI version, so a provider
//! that is copied into another container would load, and then be called through the wrong table.

use std::{
    ffi::{c_void, CStr, OsStr},
    fs,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
};

use super::ffi::c;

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
    let mut found = c::Dl_info::default();
    // SAFETY: `dladdr` only looks the address up, and writes only to `found`.
    if unsafe { c::dladdr(c::verbs_set_ops as *const c_void, &mut found) } == 0
        || found.dli_fname.is_null()
    {
        return None;
    }
    // SAFETY: The name is a C string that lasts while libibverbs is loaded, and this provider links it.
    let name = unsafe { CStr::from_ptr(found.dli_fname) };
    let file = fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()?;
    Some(file.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?.split('.').nth(1)?.into())
}
