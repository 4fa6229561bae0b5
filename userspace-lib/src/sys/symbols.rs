//! Return addresses, and the modules that they lie in.

use std::{
    ffi::{c_char, c_int, c_void, CStr},
    ptr,
};

use super::ffi::c;

/// The frames that tell one stack from another, the provider's own included.
const FRAMES: usize = 32;

pub(crate) type ReturnAddresses = [usize; FRAMES];

/// This thread's innermost return addresses, and then zeroes.
pub(crate) fn return_addresses() -> ReturnAddresses {
    let mut frames = [ptr::null_mut(); FRAMES];
    // SAFETY: The array has room for the count that is given.
    unsafe { c::backtrace(frames.as_mut_ptr(), FRAMES as c_int) };
    frames.map(<*mut c_void>::addr)
}

/// The executable or the library that has an address.
pub(crate) struct Module {
    pub(crate) path: String,
    pub(crate) base: usize,
    /// The exported function that has the address, if one does.
    pub(crate) function: Option<String>,
}

/// An address in the program's executable, whose path `dladdr` takes from `argv[0]`.
pub(crate) fn address_in_executable() -> usize {
    // SAFETY: The call only reads the auxiliary vector.
    unsafe { c::getauxval(c::AT_PHDR.into()) as usize }
}

pub(crate) fn module_at(address: usize) -> Option<Module> {
    let mut found = c::Dl_info::default();
    // SAFETY: `dladdr` only looks the address up, and writes only to `found`.
    if unsafe { c::dladdr(ptr::without_provenance(address), &mut found) } == 0 {
        return None;
    }
    // SAFETY: `dladdr` gives null or C strings, which last while the module is loaded. The callers
    // ask about code that this thread is running, or that the provider links.
    let [path, function] = [found.dli_fname, found.dli_sname].map(|name| unsafe { text(name) });
    Some(Module { path: path?, base: found.dli_fbase.addr(), function })
}

/// # Safety
///
/// `string` must be null, or a C string.
pub(super) unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: The pointer is not null here, so the caller promises a C string.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned())
}
