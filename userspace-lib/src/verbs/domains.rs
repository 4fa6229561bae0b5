//! Protection, thread, parent and XRC domains.

use std::{ffi::c_int, sync::Arc};

use vhca_abi::annotation::ObjectKind;

use super::{mr, verb::Verb};
use crate::{
    annotate::Parents,
    queues::{Domain, ThreadDomain},
    sys::{
        ffi::{c, plain_command, Errno, Extended},
        memory::Allocator,
        process::Process,
        refusal::{check, ensure, Explain, Outcome},
        spin::Locking,
    },
};

/// A protection domain or a parent domain.
type Pd = Extended<c::ibv_pd, Arc<Domain>>;
type Td = Extended<c::ibv_td, Arc<ThreadDomain>>;
type Xrcd = Extended<c::verbs_xrcd, ()>;

/// A call of the verb `name` that creates an object in `pd`, and that object's parents.
///
/// # Safety
///
/// `pd` must be one of this provider's, whose context stays open for `'a`.
pub(crate) unsafe fn in_pd<'a>(pd: *mut c::ibv_pd, name: &'static str) -> (Verb<'a>, Parents) {
    // SAFETY: The caller promises a PD of this provider, and so an open context of it.
    let (verb, handle) = unsafe { (Verb::new((*pd).context, name), (*pd).handle) };
    (verb.on(ObjectKind::PD, handle), Parents { pd: Some(handle), ..Parents::default() })
}

/// The domain that a program has given in `field`.
///
/// # Safety
///
/// `pd` must be null, or valid for `'a`. `context` must be one of this provider's.
pub(crate) unsafe fn of_context<'a>(
    pd: *mut c::ibv_pd,
    context: *mut c::ibv_context,
    field: &str,
) -> Outcome<&'a Arc<Domain>> {
    ensure!(!pd.is_null(), INVALID, "{field} is NULL, and must be a PD");
    // SAFETY: The PD is not null, so the caller promises that it is valid.
    ensure!(unsafe { (*pd).context } == context, INVALID, "{field} is a PD of another context");
    // SAFETY: The PD has this provider's context, so this file made it as a `Pd`.
    Ok(unsafe { Pd::data(pd) })
}

pub(crate) unsafe extern "C" fn alloc_pd(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_alloc_pd") };
    // SAFETY: `context` is the verb's, and `create` has just allocated `pd`, which the command fills in.
    verb.pointer(Pd::create(|pd| unsafe {
        check(plain_command!(ibv_cmd_alloc_pd(context, pd)))?;
        verb.created(ObjectKind::PD, (*pd).handle, Parents::default());
        Ok(Domain::plain())
    }))
}

pub(crate) unsafe extern "C" fn dealloc_pd(pd: *mut c::ibv_pd) -> c_int {
    // SAFETY: `pd` is the verb's, and its context outlives it.
    let (verb, _) = unsafe { in_pd(pd, "ibv_dealloc_pd") };
    let dealloc = |domain: &Arc<Domain>| {
        ensure!(Arc::strong_count(domain) == 1, BUSY, "a queue or a parent domain still uses it");
        match domain.protection {
            // SAFETY: `pd` is alive until this closure has returned, and has a kernel handle.
            None => verb.destroyed(check(unsafe { c::ibv_cmd_dealloc_pd(pd) })),
            Some(_) => Ok(()),
        }
    };
    // SAFETY: This file made the PD, which the program does not use after a success.
    let outcome = unsafe { Pd::destroy(pd, dealloc) };
    verb.status(outcome.explain(|errno| {
        (errno == Errno::BUSY).then(|| "an object of another process still uses it".into())
    }))
}

pub(crate) unsafe extern "C" fn import_pd(
    context: *mut c::ibv_context,
    handle: u32,
) -> *mut c::ibv_pd {
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_import_pd") };
    verb.pointer(Pd::create(|pd| {
        // SAFETY: `create` has just allocated `pd`.
        unsafe { pd.write(c::ibv_pd { context, handle }) };
        // The kernel has no query for a PD, so an MW, which needs nothing else, tests the handle.
        // SAFETY: `new_mw` reads only the `ibv_pd`, which is now filled in.
        let probe = unsafe { mr::new_mw(pd, c::IBV_MW_TYPE_1) };
        let probe =
            probe.explain(|_| Some(format!("the context has no PD with the handle {handle}")))?;
        // SAFETY: `new_mw` has just made the MW, and nobody else has it.
        unsafe { mr::Mw::destroy(probe, |()| check(c::ibv_cmd_dealloc_mw(probe))) }?;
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
    // SAFETY: `context` and `attr` are the verb's.
    let (verb, mask) = unsafe { (Verb::new(context, "ibv_alloc_td"), (*attr).comp_mask) };
    verb.pointer(Td::create(|td| {
        ensure!(mask == 0, INVALID, "comp_mask is {mask:#x}, and must be 0");
        // SAFETY: A program that makes a thread domain promises that one thread at a time uses the
        // objects in it, and the provider never takes a lock that it holds.
        let locking = unsafe { Locking::none() };
        let dedicated = verb.mappings.dedicate(locking)?;
        // SAFETY: `create` has just allocated `td`.
        unsafe { td.write(c::ibv_td { context }) };
        Ok(Arc::new(ThreadDomain { creator: Process::current()?, dedicated, locking }))
    }))
}

pub(crate) unsafe extern "C" fn dealloc_td(td: *mut c::ibv_td) -> c_int {
    // SAFETY: `td` is the verb's, and its context outlives it.
    let verb = unsafe { Verb::new((*td).context, "ibv_dealloc_td") };
    let dealloc = |thread: &Arc<ThreadDomain>| {
        ensure!(Arc::strong_count(thread) == 1, BUSY, "a parent domain still uses it");
        Ok(())
    };
    // SAFETY: `alloc_td` made the domain, which the program does not use after a success.
    verb.status(unsafe { Td::destroy(td, dealloc) })
}

pub(crate) unsafe extern "C" fn alloc_parent_domain(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_parent_domain_init_attr,
) -> *mut c::ibv_pd {
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_alloc_parent_domain") };
    // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `parent`.
    verb.pointer(Pd::create(|parent| unsafe { fill_parent(context, parent, &*attr) }.map(Arc::new)))
}

/// # Safety
///
/// `attr` must be as `ibv_alloc_parent_domain` describes, and `parent` must be a new [`Pd`].
unsafe fn fill_parent(
    context: *mut c::ibv_context,
    parent: *mut c::ibv_pd,
    attr: &c::ibv_parent_domain_init_attr,
) -> Outcome<Domain> {
    let known =
        c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | c::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    ensure!(
        attr.comp_mask & !known == 0,
        INVALID,
        "comp_mask is {:#x}, and only the bits {known:#x} are allowed",
        attr.comp_mask
    );
    let has_allocator = attr.comp_mask & c::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS != 0;
    // SAFETY: The caller promises that `attr.pd` is null or valid.
    let protection = unsafe { of_context(attr.pd, context, "pd") }?;
    // SAFETY: The caller promises that `attr.td` is null or valid.
    let td = unsafe { attr.td.as_ref() };
    ensure!(td.is_none_or(|td| td.context == context), INVALID, "td is of another context");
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
    // SAFETY: `context` and `attr` are the verb's.
    let (verb, c::ibv_xrcd_init_attr { comp_mask, fd, .. }) =
        unsafe { (Verb::new(context, "ibv_open_xrcd"), *attr) };
    // SAFETY: `context` and `attr` are the verb's, and `xrcd` is new and has `size` bytes.
    let xrcd = Xrcd::create(|xrcd| unsafe {
        check(plain_command!(ibv_cmd_open_xrcd(context, xrcd, size, attr)))?;
        verb.created(ObjectKind::XRCD, (*xrcd).handle, Parents::default());
        Ok(())
    });
    let cause = |errno: Errno| {
        match errno.0 as u32 {
        _ if comp_mask != c::IBV_XRCD_INIT_ATTR_FD | c::IBV_XRCD_INIT_ATTR_OFLAGS => {
            Some(format!("comp_mask is {comp_mask:#x}, and must be IBV_XRCD_INIT_ATTR_FD|IBV_XRCD_INIT_ATTR_OFLAGS"))
        }
        c::EBADF => Some(format!("fd is {fd}, and must be an open file or -1")),
        c::EAGAIN => Some("the file has no XRC domain, and oflags lacks O_CREAT".into()),
        c::EINVAL => Some("the file has an XRC domain, and oflags has O_EXCL".into()),
        _ => None,
    }
    };
    verb.pointer(xrcd.explain(cause)).cast()
}

pub(crate) unsafe extern "C" fn close_xrcd(xrcd: *mut c::ibv_xrcd) -> c_int {
    let xrcd = xrcd.cast::<c::verbs_xrcd>();
    // SAFETY: `open_xrcd` made the domain as a `verbs_xrcd`, and its context outlives it.
    let verb = unsafe {
        Verb::new((*xrcd).xrcd.context, "ibv_close_xrcd").on(ObjectKind::XRCD, (*xrcd).handle)
    };
    // SAFETY: `open_xrcd` made the domain, which the program does not use after a success.
    let outcome =
        unsafe { Xrcd::destroy(xrcd, |()| verb.destroyed(check(c::ibv_cmd_close_xrcd(xrcd)))) };
    verb.status(outcome.explain(|errno| {
        (errno == Errno::BUSY).then(|| "an XRC SRQ or an IBV_QPT_XRC_RECV QP still uses it".into())
    }))
}
