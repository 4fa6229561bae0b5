//! Functions, files and lines for an address, from elfutils' libdw.
//!
//! The library is loaded only when `--check` needs a stack, so no program depends on it. It reads
//! one module at a time, where libbacktrace and Rust's `Backtrace` take seconds for all of them.

use std::{
    ffi::{c_char, c_int, c_uint, c_void, CStr, CString},
    fs::File,
    mem,
    os::fd::IntoRawFd,
    path::Path,
    ptr,
};

use super::{
    ffi::{c, list},
    symbols::text,
};

const TAG_INLINED_SUBROUTINE: c_int = 0x1d;
const TAG_SUBPROGRAM: c_int = 0x2e;
const AT_NAME: c_uint = 0x03;
const AT_COMP_DIR: c_uint = 0x1b;
const AT_CALL_FILE: c_uint = 0x58;
const AT_CALL_LINE: c_uint = 0x59;
const AT_LINKAGE_NAME: c_uint = 0x6e;

type Handle = *mut c_void;
/// `Dwarf_Die` and `Dwarf_Attribute`, whose fields only libdw uses.
type Die = [usize; 4];
type Attribute = [usize; 3];

macro_rules! library {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        pub(crate) struct Libdw {
            /// A `Dwfl_Callbacks`, which finds separate debug files by their build id.
            callbacks: [usize; 4],
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Libdw {
            pub(crate) fn load() -> Option<Self> {
                // SAFETY: The name is a C string, and the library is never unloaded.
                let library = unsafe { c::dlopen(c"libdw.so.1".as_ptr(), c::RTLD_NOW as c_int) };
                let find = |name: &[u8]| {
                    let name = CStr::from_bytes_with_nul(name).ok().filter(|_| !library.is_null())?;
                    // SAFETY: The library is open, and the name is a C string.
                    Some(unsafe { c::dlsym(library, name.as_ptr()) }).filter(|found| !found.is_null())
                };
                Some(Self {
                    callbacks: [0, find(b"dwfl_build_id_find_debuginfo\0")?.expose_provenance(), 0, 0],
                    $($name: {
                        let found = find(concat!(stringify!($name), "\0").as_bytes())?;
                        // SAFETY: libdw.h and libdwfl.h declare the function with this type.
                        unsafe { mem::transmute::<Handle, unsafe extern "C" fn($($argument),*) -> $result>(found) }
                    },)+
                })
            }
        }
    };
}

library! {
    dwfl_begin(*const [usize; 4]) -> Handle;
    dwfl_report_elf(Handle, *const c_char, *const c_char, c_int, u64, bool) -> Handle;
    dwfl_report_end(Handle, Handle, Handle) -> c_int;
    dwfl_module_addrname(Handle, u64) -> *const c_char;
    dwfl_module_addrdie(Handle, u64, *mut u64) -> *mut Die;
    dwfl_module_getsrc(Handle, u64) -> Handle;
    dwfl_lineinfo(Handle, Handle, *mut c_int, Handle, Handle, Handle) -> *const c_char;
    dwarf_getscopes(*mut Die, u64, *mut *mut Die) -> c_int;
    dwarf_getscopes_die(*mut Die, *mut *mut Die) -> c_int;
    dwarf_tag(*mut Die) -> c_int;
    dwarf_attr_integrate(*mut Die, c_uint, *mut Attribute) -> *mut Attribute;
    dwarf_formstring(*mut Attribute) -> *const c_char;
    dwarf_formudata(*mut Attribute, *mut u64) -> c_int;
    dwarf_getsrcfiles(*mut Die, *mut Handle, *mut usize) -> c_int;
    dwarf_filesrc(Handle, usize, Handle, Handle) -> *const c_char;
}

/// A function at an address. An address has several if functions have been inlined there.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) function: Option<String>,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u64>,
}

/// The symbols and the debug information of one module. They stay open until the process ends.
pub(crate) struct DebugInfo {
    libdw: &'static Libdw,
    module: Handle,
}

// SAFETY: libdw ties no handle to a thread, and `places` takes `&mut self`.
unsafe impl Send for DebugInfo {}

impl DebugInfo {
    /// Opens the file of a module that is loaded at `base`.
    pub(crate) fn open(libdw: &'static Libdw, path: &str, base: usize) -> Option<Self> {
        let (name, file) = (CString::new(path).ok()?, File::open(path).ok()?);
        // SAFETY: The callbacks last for ever, as the session does.
        let session = unsafe { (libdw.dwfl_begin)(&libdw.callbacks) };
        if session.is_null() {
            return None;
        }
        // SAFETY: The session is new, copies the names, and takes over the descriptor.
        let module = unsafe {
            let module = (libdw.dwfl_report_elf)(
                session,
                name.as_ptr(),
                name.as_ptr(),
                file.into_raw_fd(),
                base as u64,
                false,
            );
            (libdw.dwfl_report_end)(session, ptr::null_mut(), ptr::null_mut());
            module
        };
        (!module.is_null()).then_some(Self { libdw, module })
    }

    /// What lies at `address`, innermost first. There is at least one place.
    pub(crate) fn places(&mut self, address: u64) -> Vec<Place> {
        let (libdw, null) = (self.libdw, ptr::null_mut());
        let (mut line, mut bias) = (0, 0);
        // SAFETY: The module is open. Each call takes null from the one before, and gives null or a C string.
        let (file, unit) = unsafe {
            let row = (libdw.dwfl_module_getsrc)(self.module, address);
            let file = text((libdw.dwfl_lineinfo)(row, null, &mut line, null, null, null));
            (file, (libdw.dwfl_module_addrdie)(self.module, address, &mut bias))
        };
        let mut place = Place { function: None, line: file.as_ref().map(|_| line as u64), file };
        let mut places = Vec::new();
        // SAFETY: `unit` is null or a DIE of the open module, and so are those that libdw finds from it.
        unsafe {
            for mut function in self.functions(unit, address.wrapping_sub(bias)) {
                let name = self
                    .string(&mut function, AT_LINKAGE_NAME)
                    .or_else(|| self.string(&mut function, AT_NAME));
                places.push(Place { function: name, ..place });
                let file = self
                    .number(&mut function, AT_CALL_FILE)
                    .and_then(|index| self.file(unit, index));
                place =
                    Place { function: None, file, line: self.number(&mut function, AT_CALL_LINE) };
            }
        }
        if places.is_empty() {
            // SAFETY: The module is open, and the call gives null or a C string.
            let function = unsafe { text((libdw.dwfl_module_addrname)(self.module, address)) };
            places.push(Place { function, ..place });
        }
        // SAFETY: `unit` is null or a DIE of the open module, which nothing else refers to now.
        let folder = unsafe { unit.as_mut().and_then(|unit| self.string(unit, AT_COMP_DIR)) };
        // Debian's packages give a relative folder, which their files begin with already.
        if let Some(folder) = folder.filter(|folder| folder.starts_with('/')) {
            for file in places.iter_mut().filter_map(|place| place.file.as_mut()) {
                *file = Path::new(&folder).join(&*file).display().to_string();
            }
        }
        places
    }

    /// The inlined functions at `address`, and then the one that they are inlined into.
    ///
    /// # Safety
    ///
    /// `unit` must be null, or a compilation unit of this module.
    unsafe fn functions(&self, unit: *mut Die, address: u64) -> Vec<Die> {
        let scopes = |find: &mut dyn FnMut(*mut *mut Die) -> c_int| {
            let mut first = ptr::null_mut();
            let count = usize::try_from(find(&mut first)).unwrap_or(0);
            // SAFETY: libdw has allocated `count` DIEs with `malloc`, or has left the pointer null.
            unsafe {
                let scopes = list(first, count).to_vec();
                c::free(first.cast());
                scopes
            }
        };
        // SAFETY: The caller promises `unit`, and the call takes null.
        let mut find = |found| unsafe { (self.libdw.dwarf_getscopes)(unit, address, found) };
        let mut innermost = scopes(&mut find);
        let Some(innermost) = innermost.first_mut() else { return Vec::new() };
        // The first list goes on at an inlined function's definition, and this one at its caller.
        // SAFETY: libdw has just found this DIE.
        let mut find = |found| unsafe { (self.libdw.dwarf_getscopes_die)(innermost, found) };
        let mut all = scopes(&mut find);
        // SAFETY: libdw has just found these DIEs.
        let tag = |die: &mut Die| unsafe { (self.libdw.dwarf_tag)(die) };
        all.retain_mut(|die| matches!(tag(die), TAG_SUBPROGRAM | TAG_INLINED_SUBROUTINE));
        let outermost = all.iter_mut().position(|die| tag(die) == TAG_SUBPROGRAM);
        all.truncate(outermost.map_or(0, |index| index + 1));
        all
    }

    /// # Safety
    ///
    /// `die` must be one of this module's.
    unsafe fn string(&self, die: &mut Die, name: c_uint) -> Option<String> {
        let mut room = Attribute::default();
        // SAFETY: The caller promises the DIE. The second call takes null, and gives null or a C string.
        unsafe {
            text((self.libdw.dwarf_formstring)((self.libdw.dwarf_attr_integrate)(
                die, name, &mut room,
            )))
        }
    }

    /// # Safety
    ///
    /// `die` must be one of this module's.
    unsafe fn number(&self, die: &mut Die, name: c_uint) -> Option<u64> {
        let (mut room, mut value) = (Attribute::default(), 0);
        // SAFETY: The caller promises the DIE, and the second call takes null.
        let status = unsafe {
            (self.libdw.dwarf_formudata)(
                (self.libdw.dwarf_attr_integrate)(die, name, &mut room),
                &mut value,
            )
        };
        (status == 0).then_some(value)
    }

    /// # Safety
    ///
    /// `unit` must be a compilation unit of this module.
    unsafe fn file(&self, unit: *mut Die, index: u64) -> Option<String> {
        let (mut files, null) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: The caller promises `unit`. The second call takes null, checks the index, and gives
        // null or a C string.
        unsafe {
            (self.libdw.dwarf_getsrcfiles)(unit, &mut files, ptr::null_mut());
            text((self.libdw.dwarf_filesrc)(files, index as usize, null, null))
        }
    }
}
