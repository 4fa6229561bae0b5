//! The check that libibverbs is the one that this provider was built for.
//!
//! Its private structures change between releases that share a private ABI version, so a provider
//! that is copied into another container would load, and then be called through the wrong table.

use std::{
    ffi::{c_void, CStr, OsStr},
    fs,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
};

use crate::ffi::c;

const BUILT_FOR: &str = env!("RDMA_CORE_RELEASE");

/// Whether the provider may register. If not, it has said why.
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
    // SAFETY: The call only writes `found`. On success that names a library that stays loaded.
    let name = unsafe {
        let is_found = c::dladdr(c::verbs_set_ops as *const c_void, &mut found) != 0;
        (is_found && !found.dli_fname.is_null()).then(|| CStr::from_ptr(found.dli_fname))?
    };
    let file = fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()?;
    Some(file.file_name()?.to_str()?.strip_prefix("libibverbs.so.1.")?.split('.').nth(1)?.into())
}
