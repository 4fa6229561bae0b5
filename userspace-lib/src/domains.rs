//! Protection, thread, parent and XRC domains.

use std::{ffi::c_int, sync::Arc};

use crate::{
    ffi::{c, check, pointer, require, status, Errno, Extended, Result},
    memory::Allocator,
    mr, pages,
    process::Process,
    queues::{Domain, ThreadDomain},
    spin::Locking,
};

/// A protection domain or a parent domain.
pub(crate) type Pd = Extended<c::ibv_pd, Arc<Domain>>;
type Td = Extended<c::ibv_td, Arc<ThreadDomain>>;
type Xrcd = Extended<c::verbs_xrcd, ()>;

pub(crate) unsafe extern "C" fn alloc_pd(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    let (mut command, mut response) =
        (c::ibv_alloc_pd::default(), c::ib_uverbs_alloc_pd_resp::default());
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: The context is ours, and each size is that of its buffer.
    pointer(Pd::create(|pd| unsafe {
        check(c::ibv_cmd_alloc_pd(
            context,
            pd,
            &mut command,
            command_size,
            &mut response,
            response_size,
        ))?;
        Ok(Domain::plain())
    }))
}

pub(crate) unsafe extern "C" fn dealloc_pd(pd: *mut c::ibv_pd) -> c_int {
    let dealloc = |domain: &Arc<Domain>| {
        require(Arc::strong_count(domain) == 1, Errno::BUSY)?;
        match domain.protection {
            // SAFETY: The caller's PD is valid.
            None => check(unsafe { c::ibv_cmd_dealloc_pd(pd) }),
            Some(_) => Ok(()),
        }
    };
    // SAFETY: This file made the domain, and on success this is its last use.
    status(unsafe { Pd::destroy(pd, dealloc) })
}

pub(crate) unsafe extern "C" fn import_pd(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_pd {
    // SAFETY: The context is ours, and the new PD is whole before it is used.
    pointer(Pd::create(|pd| unsafe {
        pd.write(c::ibv_pd { context, handle });
        // The kernel has no query for a PD. A window needs one, and nothing else.
        let probe = mr::alloc_mw(pd, c::IBV_MW_TYPE_1);
        require(!probe.is_null(), Errno::last())?;
        check(mr::dealloc_mw(probe))?;
        Ok(Domain::plain())
    }))
}

pub(crate) unsafe extern "C" fn unimport_pd(pd: *mut c::ibv_pd) {
    // SAFETY: This file made the domain, and this is its last use.
    _ = unsafe { Pd::destroy(pd, |_| Ok(())) };
}

pub(crate) unsafe extern "C" fn alloc_td(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_td_init_attr,
) -> *mut c::ibv_td {
    // SAFETY: The caller's pointers are valid. A program that makes a thread domain promises that
    // one thread at a time uses all that is in it.
    pointer(Td::create(|td| unsafe {
        require((*attr).comp_mask == 0, Errno::INVALID)?;
        let locking = Locking::none();
        let dedicated = pages::of(context).dedicate(locking)?;
        td.write(c::ibv_td { context });
        Ok(Arc::new(ThreadDomain { creator: Process::current()?, dedicated, locking }))
    }))
}

pub(crate) unsafe extern "C" fn dealloc_td(td: *mut c::ibv_td) -> c_int {
    // SAFETY: `alloc_td` made the domain, and on success this is its last use.
    status(unsafe {
        Td::destroy(td, |thread| require(Arc::strong_count(thread) == 1, Errno::BUSY))
    })
}

pub(crate) unsafe extern "C" fn alloc_parent_domain(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_parent_domain_init_attr,
) -> *mut c::ibv_pd {
    // SAFETY: The caller's pointers are valid, and `parent` is the new object.
    pointer(Pd::create(|parent| unsafe { fill_parent(context, parent, &*attr) }.map(Arc::new)))
}

/// # Safety
///
/// `attr` must be as `ibv_alloc_parent_domain` describes, and `parent` must be a new [`Pd`].
unsafe fn fill_parent(
    context: *mut c::ibv_context,
    parent: *mut c::ibv_pd,
    attr: &c::ibv_parent_domain_init_attr,
) -> Result<Domain> {
    let known =
        c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    require(attr.comp_mask & !known == 0, Errno::INVALID)?;
    let has_allocator = attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS != 0;
    // SAFETY: The caller promises that each domain is null or valid, and those of this context are
    // ours. `dealloc_pd` keeps `parent` for as long as a queue has memory from its allocator.
    unsafe {
        let pd = attr.pd.as_ref().filter(|pd| pd.context == context).ok_or(Errno::INVALID)?;
        require(attr.td.as_ref().is_none_or(|td| td.context == context), Errno::INVALID)?;
        parent.write(*pd);
        let protection = Pd::data(attr.pd);
        let thread = (!attr.td.is_null()).then(|| Td::data(attr.td));
        let thread = thread.or(protection.thread.as_ref()).cloned();
        let allocator = has_allocator.then(|| Allocator::new(parent, attr)).transpose()?;
        Ok(Domain { thread, allocator, protection: Some(Arc::clone(protection)) })
    }
}

pub(crate) unsafe extern "C" fn open_xrcd(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_xrcd_init_attr,
) -> *mut c::ibv_xrcd {
    let (mut command, mut response) =
        (c::ibv_open_xrcd::default(), c::ib_uverbs_open_xrcd_resp::default());
    let (size, command_size, response_size) =
        (size_of::<c::verbs_xrcd>() as c_int, size_of_val(&command), size_of_val(&response));
    // SAFETY: The caller's pointers are valid, and each size is that of its buffer.
    let xrcd = Xrcd::create(|xrcd| unsafe {
        check(c::ibv_cmd_open_xrcd(
            context,
            xrcd,
            size,
            attr,
            &mut command,
            command_size,
            &mut response,
            response_size,
        ))
    });
    pointer(xrcd).cast()
}

pub(crate) unsafe extern "C" fn close_xrcd(xrcd: *mut c::ibv_xrcd) -> c_int {
    let xrcd = xrcd.cast::<c::verbs_xrcd>();
    // SAFETY: `open_xrcd` made the domain, and on success this is its last use.
    status(unsafe { Xrcd::destroy(xrcd, |()| check(c::ibv_cmd_close_xrcd(xrcd))) })
}
