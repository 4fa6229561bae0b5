//! Protection, thread, parent and XRC domains.

use std::{ffi::c_int, sync::Arc};

use super::{mappings, mr};
use crate::{
    queues::{Domain, ThreadDomain},
    sys::{
        ffi::{c, check, plain_command, pointer, require, status, Errno, Extended, Result},
        memory::Allocator,
        process::Process,
        spin::Locking,
    },
};

/// A protection domain or a parent domain.
type Pd = Extended<c::ibv_pd, Arc<Domain>>;
type Td = Extended<c::ibv_td, Arc<ThreadDomain>>;
type Xrcd = Extended<c::verbs_xrcd, ()>;

/// # Safety
///
/// `pd` must be null, or valid for `'a`. `context` must be one of this provider's.
pub(crate) unsafe fn of_context<'a>(
    pd: *mut c::ibv_pd,
    context: *mut c::ibv_context,
) -> Result<&'a Arc<Domain>> {
    // SAFETY: The caller promises that `pd` is valid unless it is null.
    require(!pd.is_null() && unsafe { (*pd).context } == context, Errno::INVALID)?;
    // SAFETY: The PD has this provider's context, so this file made it as a `Pd`.
    Ok(unsafe { Pd::data(pd) })
}

pub(crate) unsafe extern "C" fn alloc_pd(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    // SAFETY: `context` is the verb's, and `create` has just allocated `pd`.
    pointer(Pd::create(|pd| unsafe {
        check(plain_command!(ibv_cmd_alloc_pd(context, pd)))?;
        Ok(Domain::plain())
    }))
}

pub(crate) unsafe extern "C" fn dealloc_pd(pd: *mut c::ibv_pd) -> c_int {
    let dealloc = |domain: &Arc<Domain>| {
        require(Arc::strong_count(domain) == 1, Errno::BUSY)?;
        match domain.protection {
            // SAFETY: `pd` is alive until this closure has returned, and has a kernel handle.
            None => check(unsafe { c::ibv_cmd_dealloc_pd(pd) }),
            Some(_) => Ok(()),
        }
    };
    // SAFETY: This file made the PD, which the program does not use after a success.
    status(unsafe { Pd::destroy(pd, dealloc) })
}

pub(crate) unsafe extern "C" fn import_pd(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_pd {
    pointer(Pd::create(|pd| {
        // SAFETY: `create` has just allocated `pd`.
        unsafe { pd.write(c::ibv_pd { context, handle }) };
        // The kernel has no query for a PD, so an MW, which needs nothing else, tests the handle.
        // SAFETY: `alloc_mw` reads only the `ibv_pd`, which is now filled in.
        let probe = unsafe { mr::alloc_mw(pd, c::IBV_MW_TYPE_1) };
        require(!probe.is_null(), Errno::last())?;
        // SAFETY: `alloc_mw` has just made the MW, and nobody else has it.
        check(unsafe { mr::dealloc_mw(probe) })?;
        Ok(Domain::plain())
    }))
}

pub(crate) unsafe extern "C" fn unimport_pd(pd: *mut c::ibv_pd) {
    // SAFETY: This file made the PD, which the program does not use again.
    _ = unsafe { Pd::destroy(pd, |_| Ok(())) };
}

pub(crate) unsafe extern "C" fn alloc_td(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_td_init_attr,
) -> *mut c::ibv_td {
    pointer(Td::create(|td| {
        // SAFETY: `attr` is the verb's.
        require(unsafe { (*attr).comp_mask } == 0, Errno::INVALID)?;
        // SAFETY: A program that makes a thread domain promises that one thread at a time uses the
        // objects in it, and the provider never takes a lock that it holds.
        let locking = unsafe { Locking::none() };
        // SAFETY: libibverbs found this verb through `context`, which stays open during the call.
        let dedicated = unsafe { mappings::of(context) }.dedicate(locking)?;
        // SAFETY: `create` has just allocated `td`.
        unsafe { td.write(c::ibv_td { context }) };
        Ok(Arc::new(ThreadDomain { creator: Process::current()?, dedicated, locking }))
    }))
}

pub(crate) unsafe extern "C" fn dealloc_td(td: *mut c::ibv_td) -> c_int {
    // SAFETY: `alloc_td` made the domain, which the program does not use after a success.
    status(unsafe {
        Td::destroy(td, |thread| require(Arc::strong_count(thread) == 1, Errno::BUSY))
    })
}

pub(crate) unsafe extern "C" fn alloc_parent_domain(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_parent_domain_init_attr,
) -> *mut c::ibv_pd {
    // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `parent`.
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
    // SAFETY: The caller promises that `attr.pd` is null or valid.
    let protection = unsafe { of_context(attr.pd, context) }?;
    // SAFETY: The caller promises that `attr.td` is null or valid.
    let td = unsafe { attr.td.as_ref() };
    require(td.is_none_or(|td| td.context == context), Errno::INVALID)?;
    // SAFETY: `parent` is new, and `of_context` has found that `attr.pd` is not null.
    unsafe { parent.write(*attr.pd) };
    // SAFETY: The thread domain has this provider's context, so `alloc_td` made it.
    let thread = td.map(|_| unsafe { Td::data(attr.td) }).or(protection.thread.as_ref()).cloned();
    // SAFETY: The callbacks are the program's, and `dealloc_pd` refuses to free `parent` while a
    // queue has memory from them.
    let allocator = has_allocator.then(|| unsafe { Allocator::new(parent, attr) }).transpose()?;
    Ok(Domain { thread, allocator, protection: Some(Arc::clone(protection)) })
}

pub(crate) unsafe extern "C" fn open_xrcd(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_xrcd_init_attr,
) -> *mut c::ibv_xrcd {
    let size = size_of::<c::verbs_xrcd>() as c_int;
    // SAFETY: `context` and `attr` are the verb's, and `xrcd` is new and has `size` bytes.
    let xrcd = Xrcd::create(|xrcd| unsafe {
        check(plain_command!(ibv_cmd_open_xrcd(context, xrcd, size, attr)))
    });
    pointer(xrcd).cast()
}

pub(crate) unsafe extern "C" fn close_xrcd(xrcd: *mut c::ibv_xrcd) -> c_int {
    let xrcd = xrcd.cast::<c::verbs_xrcd>();
    // SAFETY: `open_xrcd` made the domain, which the program does not use after a success.
    status(unsafe { Xrcd::destroy(xrcd, |()| check(c::ibv_cmd_close_xrcd(xrcd))) })
}
