//! Device memory: allocating, importing and registering it, and copying through its mapping.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
    sync::{
        atomic::{AtomicU32, Ordering},
        Arc,
    },
};

use vhca_abi::{ring::Words, user::UserPage};

use crate::{
    ffi::{c, check, pointer, require, status, Errno, Extended, Result},
    memory::Memory,
    mr, pages,
};

/// Offsets and lengths are multiples of this, as on a card.
const UNIT: usize = size_of::<u32>();

type Dm = Extended<c::verbs_dm, Block>;

struct Block {
    memory: Arc<Memory>,
    length: usize,
}

impl Block {
    /// Maps the memory that `dm` has the handle of, and completes `dm`.
    ///
    /// # Safety
    ///
    /// `context` must be open, and `dm` new.
    unsafe fn map(context: *mut c::ibv_context, dm: *mut c::verbs_dm, handle: u32) -> Result<Self> {
        let (memcpy_to_dm, memcpy_from_dm) = (Some(copy_to as _), Some(copy_from as _));
        let core = c::ibv_dm {
            context,
            memcpy_to_dm,
            memcpy_from_dm,
            #[cfg(not(import_dm))]
            comp_mask: 0,
            #[cfg(import_dm)]
            comp_mask: c::IBV_DM_MASK_HANDLE,
            #[cfg(import_dm)]
            handle,
        };
        // SAFETY: The caller's promise.
        let command_fd = unsafe {
            dm.write(c::verbs_dm { dm: core, handle });
            (*context).cmd_fd
        };
        let page = UserPage::DEVICE_MEMORY.0 + 2 * handle as usize;
        let length =
            Memory::mapped(command_fd, UserPage(page), UNIT, c::PROT_READ)?.load(0) as usize;
        let memory =
            Memory::mapped(command_fd, UserPage(page + 1), length, c::PROT_READ | c::PROT_WRITE)?;
        let memory = Arc::new(memory);
        // SAFETY: The caller's promise.
        unsafe { pages::of(context) }.add_block(&memory)?;
        Ok(Self { memory, length })
    }

    fn part(&self, offset: u64, length: usize) -> Result<&[AtomicU32]> {
        let offset = offset as usize;
        let end =
            offset.checked_add(length).filter(|&end| end <= self.length).ok_or(Errno::FAULT)?;
        require((offset | length) % UNIT == 0, Errno::INVALID)?;
        Ok(&self.memory.half_words()[offset / UNIT..end / UNIT])
    }
}

pub(crate) unsafe extern "C" fn alloc_dm(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_alloc_dm_attr,
) -> *mut c::ibv_dm {
    // SAFETY: The caller's pointers are valid, and `dm` is the new object.
    let dm = Dm::create(|dm| unsafe {
        require((*attr).comp_mask == 0, Errno::INVALID)?;
        check(c::ibv_cmd_alloc_dm(context, attr, dm, ptr::null_mut()))?;
        Block::map(context, dm, (*dm).handle).inspect_err(|_| _ = c::ibv_cmd_free_dm(dm))
    });
    pointer(dm).cast()
}

#[cfg(import_dm)]
pub(crate) unsafe extern "C" fn import_dm(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_dm {
    // SAFETY: The context is valid, and `dm` is the new object. The kernel checks the handle.
    pointer(Dm::create(|dm| unsafe { Block::map(context, dm, handle) })).cast()
}

pub(crate) unsafe extern "C" fn free_dm(dm: *mut c::ibv_dm) -> c_int {
    // SAFETY: The object is ours, and on success this is its last use.
    status(unsafe { Dm::destroy(dm.cast(), |_| check(c::ibv_cmd_free_dm(dm.cast()))) })
}

#[cfg(import_dm)]
pub(crate) unsafe extern "C" fn unimport_dm(dm: *mut c::ibv_dm) {
    // SAFETY: The object is ours, and this is its last use.
    _ = unsafe { Dm::destroy(dm.cast(), |_| Ok(())) };
}

pub(crate) unsafe extern "C" fn reg_dm_mr(
    pd: *mut c::ibv_pd,
    dm: *mut c::ibv_dm,
    offset: u64,
    length: usize,
    access: c_uint,
) -> *mut c::ibv_mr {
    // SAFETY: The caller's objects are valid, and the kernel checks the range.
    mr::new_region(|mr| unsafe {
        c::ibv_cmd_reg_dm_mr(pd, dm.cast(), offset, length, access, mr, ptr::null_mut())
    })
}

unsafe extern "C" fn copy_to(
    dm: *mut c::ibv_dm,
    offset: u64,
    from: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: The object is ours.
    let block = unsafe { Dm::data(dm.cast()) };
    status(block.part(offset, length).map(|part| {
        for (index, word) in part.iter().enumerate() {
            // SAFETY: The caller has `length` bytes there.
            let value = unsafe { from.cast::<u32>().add(index).read_unaligned() };
            word.store(value, Ordering::Relaxed);
        }
        // The mapping is write-combining, and the data must be there before the caller posts a WQE.
        block.memory.store_fence();
    }))
}

unsafe extern "C" fn copy_from(
    to: *mut c_void,
    dm: *mut c::ibv_dm,
    offset: u64,
    length: usize,
) -> c_int {
    // SAFETY: The object is ours.
    let block = unsafe { Dm::data(dm.cast()) };
    status(block.part(offset, length).map(|part| {
        // A load from write-combining memory could otherwise pass the load of the CQE before it.
        block.memory.fence();
        for (index, word) in part.iter().enumerate() {
            // SAFETY: The caller has room for `length` bytes there.
            unsafe { to.cast::<u32>().add(index).write_unaligned(word.load(Ordering::Acquire)) };
        }
    }))
}
