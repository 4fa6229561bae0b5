// SPDX-License-Identifier: GPL-2.0

//! User contexts, and their mappings.

use kernel::{
    bindings::vm_area_struct, error::to_result, page::PAGE_SIZE, prelude::*, types::Opaque,
};

use super::{
    super::{bindings as c, object::Object, Caller, Context, Device, Mapped},
    shared, status,
};

type Entry<D> = Object<c::rdma_user_mmap_entry, <D as Device>::Mapped>;

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.size_ib_ucontext = size_of::<Object<c::ib_ucontext, D::Context>>();
    table.alloc_ucontext = Some(alloc_ucontext::<D>);
    table.dealloc_ucontext = Some(dealloc_ucontext::<D>);
    table.query_ucontext = Some(query_ucontext);
    table.disassociate_ucontext = Some(disassociate_ucontext);
    table.mmap = Some(mmap::<D>);
    table.mmap_free = Some(mmap_free::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_ucontext<D: Device>(
    context: *mut c::ib_ucontext,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the context's device is ours.
        let (shared, caller) = unsafe {
            (
                shared::<D>((*context).device),
                Caller::new((*context).device, udata)?,
            )
        };
        let data = D::Context::create(&shared.device, &caller)?;
        // SAFETY: By the contract the context is new, and has room for the data.
        unsafe { Object::init(context, data) };
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dealloc_ucontext<D: Device>(context: *mut c::ib_ucontext) {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Context>::drop_data(context) };
}

/// A process that imports a context needs to be told nothing. That this exists allows the import.
extern "C" fn query_ucontext(_: *mut c::ib_ucontext, _: *mut c::uverbs_attr_bundle) -> c_int {
    0
}

/// ib_core does all the work. That this exists tells it not to wait for processes at an unbind.
extern "C" fn disassociate_ucontext(_: *mut c::ib_ucontext) {}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn mmap<D: Device>(
    context: *mut c::ib_ucontext,
    vma: *mut vm_area_struct,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the data is initialized.
        let (ours, offset) = unsafe { (Object::<_, D::Context>::get(context), (*vma).vm_pgoff) };
        let data = ours.map(offset)?;
        let core = Opaque::new(c::rdma_user_mmap_entry::default());
        let object = KBox::new(Entry::<D> { core, data }, GFP_KERNEL)?;
        // SAFETY: The context is valid, and the entry does not move.
        to_result(unsafe {
            c::rdma_user_mmap_entry_insert(context, object.core.get(), PAGE_SIZE)
        })?;
        let entry = KBox::into_raw(object).cast::<c::rdma_user_mmap_entry>();
        // SAFETY: ib_core now counts references to the entry, and calls `mmap_free` after the last.
        // Ours keeps the data until it is removed, and from then on only mappings do.
        unsafe {
            let outcome = Entry::<D>::get(entry).page().insert(context, vma, entry);
            c::rdma_user_mmap_entry_remove(entry);
            outcome
        }
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn mmap_free<D: Device>(entry: *mut c::rdma_user_mmap_entry) {
    // SAFETY: `mmap` made the pointer from such a box, and this is its last use.
    drop(unsafe { KBox::from_raw(entry.cast::<Entry<D>>()) });
}
