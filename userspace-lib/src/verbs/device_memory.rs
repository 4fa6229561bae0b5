//! Device memory: allocating, importing and registering it, and copying through its mapping.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
    sync::{
        atomic::{AtomicU32, Ordering},
        Arc,
    },
};

use vhca_abi::{annotation::ObjectKind, ring::Words, user::UserPage};

use super::{domains::in_pd, mappings, mr, verb::Verb};
use crate::{
    annotate::Parents,
    explain::{capacity, memory},
    sys::{
        ffi::{c, Errno, Extended},
        memory::{mfence, sfence, Memory, READ_WRITE},
        refusal::{check, ensure, Explain, Outcome},
    },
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
    unsafe fn map(
        context: *mut c::ibv_context,
        dm: *mut c::verbs_dm,
        handle: u32,
    ) -> Outcome<Self> {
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

    fn part(&self, offset: u64, length: usize) -> Outcome<&[AtomicU32]> {
        let offset = offset as usize;
        let end = offset.saturating_add(length);
        ensure!(
            end <= self.length,
            FAULT,
            "dm_offset is {offset} and length is {length}, and the memory has {} bytes",
            self.length
        );
        ensure!(
            (offset | length) % UNIT == 0,
            INVALID,
            "dm_offset is {offset} and length is {length}, and both must be multiples of {UNIT}"
        );
        Ok(&self.memory.cells()[offset / UNIT..end / UNIT])
    }
}

pub(crate) unsafe extern "C" fn alloc_dm(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_alloc_dm_attr,
) -> *mut c::ibv_dm {
    // SAFETY: `context` and `attr` are the verb's.
    let (verb, c::ibv_alloc_dm_attr { length, comp_mask, .. }) =
        unsafe { (Verb::new(context, "ibv_alloc_dm"), *attr) };
    let dm = Dm::create(|dm| {
        ensure!(comp_mask == 0, INVALID, "comp_mask is {comp_mask:#x}, and must be 0");
        // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `dm`.
        check(unsafe { c::ibv_cmd_alloc_dm(context, attr, dm, ptr::null_mut()) })?;
        // SAFETY: `context` is the verb's, and the command has filled in the new `dm`.
        let block = unsafe { Block::map(context, dm, (*dm).handle) };
        // SAFETY: `dm` has the kernel's handle, and is not used after this failure.
        let block = block.inspect_err(|_| _ = unsafe { c::ibv_cmd_free_dm(dm) })?;
        // SAFETY: The command has filled in the new `dm`.
        verb.created(ObjectKind::DM, unsafe { (*dm).handle }, Parents::default());
        Ok(block)
    });
    let is_used_up = |errno| {
        (errno == Errno::NO_MEMORY)
            .then(|| format!("length is {length}, and the device has no such room left"))
    };
    verb.pointer(
        dm.explain(|errno| capacity::device_memory(verb.device, length).or(is_used_up(errno))),
    )
    .cast()
}

/// # Safety
///
/// `dm` must be one of this provider's, whose context stays open for `'a`.
unsafe fn verb<'a>(dm: *mut c::ibv_dm, name: &'static str) -> Verb<'a> {
    // SAFETY: The caller promises device memory that this file has made as a `verbs_dm`.
    unsafe { Verb::new((*dm).context, name).on(ObjectKind::DM, (*dm.cast::<c::verbs_dm>()).handle) }
}

#[cfg(import_dm)]
pub(crate) unsafe extern "C" fn import_dm(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_dm {
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_import_dm") };
    // SAFETY: `context` is the verb's, and `dm` is new. The kernel checks the handle.
    let dm = Dm::create(|dm| unsafe { Block::map(context, dm, handle) });
    verb.pointer(
        dm.explain(|_| Some(format!("the context has no device memory with the handle {handle}"))),
    )
    .cast()
}

pub(crate) unsafe extern "C" fn free_dm(dm: *mut c::ibv_dm) -> c_int {
    // SAFETY: `dm` is the verb's, and its context outlives it.
    let verb = unsafe { verb(dm, "ibv_free_dm") };
    // SAFETY: This file made `dm`, which is alive during the command and unused after a success.
    let outcome =
        unsafe { Dm::destroy(dm.cast(), |_| verb.destroyed(check(c::ibv_cmd_free_dm(dm.cast())))) };
    verb.status(
        outcome.explain(|errno| (errno == Errno::BUSY).then(|| "an MR still uses it".into())),
    )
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
    // SAFETY: `pd` and `dm` are the verb's, so this file made `dm`.
    let ((verb, parents), block) = unsafe { (in_pd(pd, "ibv_reg_dm_mr"), Dm::data(dm.cast())) };
    // SAFETY: `pd` and `dm` are the verb's, `mr` is new, and the kernel checks the range.
    let mr = mr::new_mr(&verb, parents, |mr| unsafe {
        c::ibv_cmd_reg_dm_mr(pd, dm.cast(), offset, length, access, mr, ptr::null_mut())
    });
    verb.pointer(mr.explain(|_| match access & c::IBV_ACCESS_ZERO_BASED {
        0 => Some("access lacks IBV_ACCESS_ZERO_BASED".into()),
        _ => memory::access(access).or_else(|| block.part(offset, length).err()?.cause),
    }))
}

unsafe extern "C" fn copy_to(
    dm: *mut c::ibv_dm,
    offset: u64,
    from: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: `Block::map` put this function only into objects that are a `Dm`.
    let (verb, block) = unsafe { (verb(dm, "ibv_memcpy_to_dm"), Dm::data(dm.cast())) };
    verb.status(block.part(offset, length).map(|part| {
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
    let (verb, block) = unsafe { (verb(dm, "ibv_memcpy_from_dm"), Dm::data(dm.cast())) };
    verb.status(block.part(offset, length).map(|part| {
        // A load from write-combining memory could otherwise pass the load of the CQE before it.
        mfence();
        for (index, word) in part.iter().enumerate() {
            // SAFETY: The program gives `length` bytes at `to`, and `part` has `length / 4` cells.
            unsafe { to.cast::<u32>().add(index).write_unaligned(word.load(Ordering::Acquire)) };
        }
    }))
}
