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

use super::{mappings, mr};
use crate::sys::{
    ffi::{c, check, pointer, require, status, Errno, Extended, Result},
    memory::{mfence, sfence, Memory, READ_WRITE},
};

/// Offsets and lengths are multiples of this, as on a card.
const UNIT: usize = size_of::<u32>();

type Dm = Extended<c::verbs_dm, Block>;

struct Block {
    memory: Arc<Memory<AtomicU32>>,
    length: usize,
}

impl Block {
    /// Maps the memory that `dm` has the handle of, and completes `dm`.
    ///
    /// # Safety
    ///
    /// `context` must be an open one of this provider's, and `dm` new.
    unsafe fn map(context: *mut c::ibv_context, dm: *mut c::verbs_dm, handle: u32) -> Result<Self> {
        let core = c::ibv_dm {
            context,
            memcpy_to_dm: Some(copy_to),
            memcpy_from_dm: Some(copy_from),
            #[cfg(not(import_dm))]
            comp_mask: 0,
            #[cfg(import_dm)]
            comp_mask: c::IBV_DM_MASK_HANDLE,
            #[cfg(import_dm)]
            handle,
        };
        // SAFETY: The caller promises that `dm` is new, so nobody else reads it.
        unsafe { dm.write(c::verbs_dm { dm: core, handle }) };
        // SAFETY: The caller promises that `context` is open.
        let command_fd = unsafe { (*context).cmd_fd };
        let page = UserPage::DEVICE_MEMORY.0 + 2 * handle as usize;
        let length =
            Memory::mapped(command_fd, UserPage(page), UNIT, c::PROT_READ)?.load(0) as usize;
        let memory = Memory::mapped(command_fd, UserPage(page + 1), length, READ_WRITE)?;
        let memory = Arc::new(memory);
        // SAFETY: The caller promises that `context` is open and this provider's.
        unsafe { mappings::of(context) }.add_block(&memory)?;
        Ok(Self { memory, length })
    }

    fn part(&self, offset: u64, length: usize) -> Result<&[AtomicU32]> {
        let offset = offset as usize;
        let end =
            offset.checked_add(length).filter(|&end| end <= self.length).ok_or(Errno::FAULT)?;
        require((offset | length) % UNIT == 0, Errno::INVALID)?;
        Ok(&self.memory.cells()[offset / UNIT..end / UNIT])
    }
}

pub(crate) unsafe extern "C" fn alloc_dm(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_alloc_dm_attr,
) -> *mut c::ibv_dm {
    let dm = Dm::create(|dm| {
        // SAFETY: `attr` is the verb's.
        require(unsafe { (*attr).comp_mask } == 0, Errno::INVALID)?;
        // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `dm`.
        check(unsafe { c::ibv_cmd_alloc_dm(context, attr, dm, ptr::null_mut()) })?;
        // SAFETY: `context` is the verb's, and the command has filled in the new `dm`.
        let block = unsafe { Block::map(context, dm, (*dm).handle) };
        // SAFETY: `dm` has the kernel's handle, and is not used after this failure.
        block.inspect_err(|_| _ = unsafe { c::ibv_cmd_free_dm(dm) })
    });
    pointer(dm).cast()
}

#[cfg(import_dm)]
pub(crate) unsafe extern "C" fn import_dm(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_dm {
    // SAFETY: `context` is the verb's, and `dm` is new. The kernel checks the handle.
    pointer(Dm::create(|dm| unsafe { Block::map(context, dm, handle) })).cast()
}

pub(crate) unsafe extern "C" fn free_dm(dm: *mut c::ibv_dm) -> c_int {
    // SAFETY: This file made `dm`, which is alive during the command and unused after a success.
    status(unsafe { Dm::destroy(dm.cast(), |_| check(c::ibv_cmd_free_dm(dm.cast()))) })
}

#[cfg(import_dm)]
pub(crate) unsafe extern "C" fn unimport_dm(dm: *mut c::ibv_dm) {
    // SAFETY: This file made `dm`, which the program does not use again.
    _ = unsafe { Dm::destroy(dm.cast(), |_| Ok(())) };
}

pub(crate) unsafe extern "C" fn reg_dm_mr(
    pd: *mut c::ibv_pd,
    dm: *mut c::ibv_dm,
    offset: u64,
    length: usize,
    access: c_uint,
) -> *mut c::ibv_mr {
    // SAFETY: `pd` and `dm` are the verb's, `mr` is new, and the kernel checks the range.
    mr::new_mr(|mr| unsafe {
        c::ibv_cmd_reg_dm_mr(pd, dm.cast(), offset, length, access, mr, ptr::null_mut())
    })
}

unsafe extern "C" fn copy_to(
    dm: *mut c::ibv_dm,
    offset: u64,
    from: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: `Block::map` put this function only into objects that are a `Dm`.
    let block = unsafe { Dm::data(dm.cast()) };
    status(block.part(offset, length).map(|part| {
        for (index, word) in part.iter().enumerate() {
            // SAFETY: The program gives `length` bytes at `from`, and `part` has `length / 4` cells.
            let value = unsafe { from.cast::<u32>().add(index).read_unaligned() };
            word.store(value, Ordering::Relaxed);
        }
        // The mapping is write-combining, and the data must be there before the caller posts a WQE.
        sfence();
    }))
}

unsafe extern "C" fn copy_from(
    to: *mut c_void,
    dm: *mut c::ibv_dm,
    offset: u64,
    length: usize,
) -> c_int {
    // SAFETY: `Block::map` put this function only into objects that are a `Dm`.
    let block = unsafe { Dm::data(dm.cast()) };
    status(block.part(offset, length).map(|part| {
        // A load from write-combining memory could otherwise pass the load of the CQE before it.
        mfence();
        for (index, word) in part.iter().enumerate() {
            // SAFETY: The program gives `length` bytes at `to`, and `part` has `length / 4` cells.
            unsafe { to.cast::<u32>().add(index).write_unaligned(word.load(Ordering::Acquire)) };
        }
    }))
}
