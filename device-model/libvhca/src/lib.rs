//! The C interface. cbindgen makes `vhca.h` from this file, comments included.
//!
//! Released functions and layouts never change. One contract covers every function: a pointer is
//! NULL or valid for what its description says, and a fabric is not used once it has been freed.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod failure;
mod model;

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    os::fd::AsRawFd,
    ptr, slice,
    sync::{Arc, Mutex},
};

use rustix::mm::{MapFlags, ProtFlags};
use vhca_abi::{limits::PAGE_BYTES, pci};
use vhca_fabric::Addressing;
use vhca_faults::Rule;
use vhca_hca::VfioRegion;
use vm_memory::MmapRegion;

use self::{
    failure::{Failure, Result, guard},
    model::Model,
};

/// The version of this header. A later library has a higher one if it has added something.
pub const VHCA_VERSION: u32 = 1;
/// The BAR of the registers. Regions are numbered as in VFIO.
pub const VHCA_REGISTERS: u32 = 0;
/// The BAR of the UARs and device memory.
pub const VHCA_DOORBELLS: u32 = 2;
/// PCI configuration space.
pub const VHCA_CONFIG: u32 = 7;
/// The MSI-X vectors of an HCA. Their table and their masks are the caller's to emulate.
pub const VHCA_VECTORS: u32 = 16;
/// A flag of vhca_fabric_new(): the ports wait for a subnet manager, and have no LID until then.
pub const VHCA_MANAGED: u32 = 1;
/// A flag of vhca_dma_map(): the HCA may write to the memory.
pub const VHCA_WRITABLE: u32 = 1;

const _: () = assert!(
    VHCA_REGISTERS == pci::REGISTER_BAR
        && VHCA_DOORBELLS == pci::DOORBELL_BAR
        && VHCA_VECTORS == pci::VECTORS
);

/// An InfiniBand subnet. Its HCAs are numbered from 0.
pub struct Handle(Mutex<Model>);

/// The memory behind VHCA_DOORBELLS, which belongs to the fabric.
#[repr(C)]
pub struct Doorbells {
    /// The address of that memory in this process.
    pub memory: *mut c_void,
    /// A file that holds it from the offset 0, for another process to map.
    pub fd: c_int,
    /// Zeros, for later versions.
    pub reserved: [u32; 5],
}

/// What a pass of vhca_poll() has done, and when the next is needed.
#[repr(C)]
pub struct Pass {
    /// The next is due at this time at the latest. If no timer runs it is UINT64_MAX, which is no time.
    pub deadline_ns: u64,
    /// A doorbell had rung, or a packet has moved.
    pub worked: bool,
    /// Whether a store to a UAR can bring work with no other sign, so that the next poll must come
    /// soon.
    pub is_watching: bool,
    /// Zeros, for later versions.
    pub reserved: [u8; 22],
}

/// The VHCA_VERSION of the library that has been loaded.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_version() -> u32 {
    VHCA_VERSION
}

/// Says why this thread's last call to fail did so. The text lasts until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_error() -> *const c_char {
    failure::last()
}

/// Returns the size of a VFIO region, or 0 if there is none of that number.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_region_size(region: u32) -> usize {
    VfioRegion::from_index(region).map_or(0, VfioRegion::bytes)
}

/// Makes a fabric with `hcas` HCAs, and stores it in `*fabric`.
///
/// `topology` is the text of a topology file in which that many HCAs have a node, or NULL for one switch.
/// `profile` is a name such as "cx6", or the text of a profile file, or NULL for the default device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_fabric_new(
    hcas: u32,
    topology: *const c_char,
    profile: *const c_char,
    flags: u32,
    fabric: *mut *mut Handle,
) -> c_int {
    guard(|| {
        let addressing =
            if has_flag(flags, VHCA_MANAGED)? { Addressing::Managed } else { Addressing::Preset };
        required(fabric, "the place for the fabric")?;
        // SAFETY: The caller passes NULL or a C string for each, which outlives this call.
        let (topology, profile) = unsafe { (text(topology), text(profile)) };
        let model = Model::new(hcas, topology, profile, addressing)?;
        // SAFETY: `required` has refused NULL, so the caller has made `fabric` valid for a write.
        unsafe { fabric.write(Box::into_raw(Box::new(Handle(Mutex::new(model))))) };
        Ok(0)
    })
}

/// Frees a fabric, which no other thread may be using. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_fabric_free(fabric: *mut Handle) {
    guard(|| {
        // SAFETY: A `fabric` that is not NULL is the `Box` that `vhca_fabric_new` has leaked, and the
        // caller does not use it again.
        drop((!fabric.is_null()).then(|| unsafe { Box::from_raw(fabric) }));
        Ok(0)
    });
}

/// Reads `size` bytes of a VFIO region into `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_read(
    fabric: Option<&Handle>,
    hca: u32,
    region: u32,
    offset: u64,
    data: *mut c_void,
    size: usize,
) -> c_int {
    enter(fabric, |model| {
        let region = find_region(region, size)?;
        let (hca, env) = model.slot(hca)?;
        required(data, "the data")?;
        // The caller's bytes may be uninitialised, which those of a slice must not be.
        let mut bytes = vec![0; size];
        hca.read(env, region, offset, &mut bytes).map_err(Failure::invalid)?;
        // SAFETY: `data` is not NULL, so the caller has given it room for `size` bytes. `bytes` has
        // that length, and is a new allocation, so the two do not overlap.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data.cast(), size) };
        Ok(0)
    })
}

/// Writes `size` bytes to a VFIO region, after a pass at the time `now_ns`. Call vhca_poll()
/// afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_write(
    fabric: Option<&Handle>,
    hca: u32,
    region: u32,
    offset: u64,
    data: *const c_void,
    size: usize,
    now_ns: u64,
) -> c_int {
    enter(fabric, |model| {
        let region = find_region(region, size)?;
        required(data, "the data")?;
        // SAFETY: `data` is not NULL, so the caller has made `size` bytes readable there for this call.
        // `find_region` has checked that `size` is far below `isize::MAX`.
        let data = unsafe { slice::from_raw_parts(data.cast(), size) };
        region.check(offset, size).map_err(Failure::invalid)?;
        model.slot(hca)?;
        let now = model.advance(now_ns)?;
        // A real card has long sent a WQE by the time that a command could destroy its QP.
        model.poll(now);
        let (hca, env) = model.slot(hca)?;
        hca.write(env, now, region, offset, data).map(|()| 0).map_err(Failure::invalid)
    })
}

/// Stores in `*doorbells` where VHCA_DOORBELLS is, so that a guest can reach it without a call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_get_doorbells(
    fabric: Option<&Handle>,
    hca: u32,
    doorbells: *mut Doorbells,
) -> c_int {
    enter(fabric, |model| {
        required(doorbells, "the place for the doorbells")?;
        let bar = &model.slot(hca)?.1.bus.bar;
        let fd = bar.file_offset().map_or(-1, |place| place.file().as_raw_fd());
        // SAFETY: `required` has refused NULL, so the caller has made `doorbells` valid for a write.
        unsafe { doorbells.write(Doorbells { memory: bar.as_ptr().cast(), fd, reserved: [0; 5] }) };
        Ok(0)
    })
}

/// Lets an HCA reach the `size` bytes of `memory` at the bus address `address`, in place of every
/// map that they touch. Both must begin a page, and the memory must stay until it is unmapped or
/// the fabric freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_dma_map(
    fabric: Option<&Handle>,
    hca: u32,
    address: u64,
    memory: *mut c_void,
    size: usize,
    flags: u32,
) -> c_int {
    enter(fabric, |model| {
        let is_writable = has_flag(flags, VHCA_WRITABLE)?;
        required(memory, "the memory")?;
        if !memory.addr().is_multiple_of(PAGE_BYTES) || !address.is_multiple_of(PAGE_BYTES as u64) {
            return Err(Failure::invalid("the memory and its address must each begin a page"));
        }
        if size == 0 || size > isize::MAX as usize || address.checked_add(size as u64).is_none() {
            return Err(Failure::invalid(format!("{size} bytes cannot be mapped at {address:#x}")));
        }
        let protection =
            if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let protection = protection.bits() as i32;
        let flags = MapFlags::SHARED.bits() as i32;
        // SAFETY: The caller keeps these `size` bytes mapped until `vhca_dma_unmap` or
        // `vhca_fabric_free`, which drop the `MmapRegion`. One from `build_raw` never unmaps them.
        let region = unsafe { MmapRegion::build_raw(memory.cast(), size, protection, flags) };
        let region = Arc::new(region.map_err(Failure::invalid)?);
        model.slot(hca)?.1.bus.memory.map(address, is_writable, region);
        Ok(0)
    })
}

/// Removes every map that a range touches. When it returns, the HCA has stopped using them.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_dma_unmap(
    fabric: Option<&Handle>,
    hca: u32,
    address: u64,
    size: u64,
) -> c_int {
    enter(fabric, |model| {
        model.slot(hca)?.1.bus.memory.unmap(address, size);
        Ok(0)
    })
}

/// Resets an HCA as PCI does. Its maps stay. Call vhca_poll() afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_reset(fabric: Option<&Handle>, hca: u32) -> c_int {
    enter(fabric, |model| {
        model.slot(hca)?.0.reset();
        *model.interrupts(hca)? = 0;
        Ok(0)
    })
}

/// Does a bounded amount of work at the time `now_ns`, and describes it in `*pass`.
/// The time is real or virtual, from any start, and at most INT64_MAX. One that is earlier than
/// the latest counts as that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_poll(fabric: Option<&Handle>, now_ns: u64, pass: *mut Pass) -> c_int {
    enter(fabric, |model| {
        required(pass, "the place for the pass")?;
        let now = model.advance(now_ns)?;
        let worked = model.poll(now);
        let fabric = &model.fabric;
        let deadline = if fabric.has_work() { Some(now) } else { fabric.next_deadline() };
        let deadline_ns = deadline.map_or(u64::MAX, |deadline| deadline.nanoseconds());
        // SAFETY: `required` has refused NULL, so the caller has made `pass` valid for a write.
        unsafe {
            pass.write(Pass {
                deadline_ns,
                worked,
                is_watching: fabric.is_polling(),
                reserved: [0; 22],
            })
        };
        Ok(0)
    })
}

/// Returns a bit for each MSI-X vector that an HCA has raised since the last call.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_take_interrupts(fabric: Option<&Handle>, hca: u32) -> c_int {
    enter(fabric, |model| Ok(std::mem::take(model.interrupts(hca)?) as c_int))
}

/// Puts a fault rule in force, such as "drop=2%", at the time `now_ns`. Call vhca_poll()
/// afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_add_fault(
    fabric: Option<&Handle>,
    rule: *const c_char,
    now_ns: u64,
) -> c_int {
    enter(fabric, |model| {
        // SAFETY: The caller passes NULL or a C string, which outlives this call.
        let rule = String::from_utf8_lossy(unsafe { text(rule) }.unwrap_or_default());
        let rule: Rule = rule.parse().map_err(Failure::invalid)?;
        let now = model.advance(now_ns)?;
        model.fabric.add_rule(now, rule).map(|()| 0).map_err(Failure::invalid)
    })
}

/// Removes every fault rule, and repairs the links and the HCAs that they have taken away. Call
/// vhca_poll() afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn vhca_clear_faults(fabric: Option<&Handle>) -> c_int {
    enter(fabric, |model| {
        model.fabric.clear_rules();
        Ok(0)
    })
}

/// Writes every counter to `json`, as snprintf() would: at most `size` bytes, of which the last is
/// NUL. Returns the length of the whole text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vhca_get_counters(
    fabric: Option<&Handle>,
    json: *mut c_char,
    size: usize,
) -> c_int {
    enter(fabric, |model| {
        let whole = serde_json::to_vec(&model.fabric.stats()).map_err(Failure::invalid)?;
        if let Some(room) = size.checked_sub(1) {
            required(json, "the place for the text")?;
            let length = whole.len().min(room);
            // SAFETY: `json` is not NULL, so the caller has given it room for `size` bytes, which is
            // more than `length` and so holds the NUL too. `whole` is our own allocation.
            unsafe {
                ptr::copy_nonoverlapping(whole.as_ptr(), json.cast(), length);
                json.add(length).write(0);
            }
        }
        c_int::try_from(whole.len()).map_err(Failure::invalid)
    })
}

fn enter(fabric: Option<&Handle>, body: impl FnOnce(&mut Model) -> Result<c_int>) -> c_int {
    model::enter(fabric.map(|fabric| &fabric.0), body)
}

fn find_region(index: u32, size: usize) -> Result<VfioRegion> {
    let region = VfioRegion::from_index(index).filter(|region| size <= region.bytes());
    region.ok_or_else(|| Failure::invalid(format!("there is no region {index} with {size} bytes")))
}

/// Whether `flags` is the only flag that a function knows.
fn has_flag(flags: u32, known: u32) -> Result<bool> {
    if flags & !known != 0 {
        return Err(Failure::invalid(format!("the flags {flags:#x} are not known")));
    }
    Ok(flags == known)
}

fn required<T>(pointer: *const T, what: &str) -> Result<()> {
    if pointer.is_null() { Err(Failure::invalid(format!("{what} is NULL"))) } else { Ok(()) }
}

/// # Safety
///
/// `string` is NULL, or ends with NUL and lasts as long as the result.
unsafe fn text<'a>(string: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: `string` is not NULL, so by this function's contract it is a C string that lives for `'a`.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_bytes())
}
