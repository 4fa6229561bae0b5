//! MRs and MWs.

use std::ffi::{c_int, c_uint, c_void};

use vhca_abi::annotation::{Diagnostics, ObjectKind, LKEY_BIT};

use super::{domains::in_pd, verb::Verb};
use crate::{
    annotate::Parents,
    explain::{
        memory::{self, Registration},
        out_of_range,
    },
    sys::{
        ffi::{c, list, plain_command, pointer, Errno, Extended},
        refusal::{check, Explain, Outcome},
    },
};

type Mr = Extended<c::verbs_mr, ()>;
pub(crate) type Mw = Extended<c::ibv_mw, ()>;

pub(crate) unsafe extern "C" fn reg_mr(
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's.
    let (verb, parents) = unsafe { in_pd(pd, "ibv_reg_mr") };
    // SAFETY: `pd` is the verb's, `mr` is new, and only the kernel follows `address`.
    let mr = new_mr(&verb, parents, |mr| unsafe {
        plain_command!(ibv_cmd_reg_mr(pd, address, length, iova, access, mr))
    });
    let wanted = Registration {
        address: address.addr() as u64,
        length: length as u64,
        iova,
        access: access as u32,
    };
    verb.pointer(mr.explain(|errno| memory::registration(verb.device, wanted, errno)))
}

pub(crate) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut c::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    file: c_int,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's.
    let (verb, parents) = unsafe { in_pd(pd, "ibv_reg_dmabuf_mr") };
    // SAFETY: `pd` is the verb's, `mr` is new, and the other arguments are numbers.
    let mr = new_mr(&verb, parents, |mr| unsafe {
        c::ibv_cmd_reg_dmabuf_mr(
            pd,
            offset,
            length,
            iova,
            file,
            access,
            mr,
            #[cfg(dmabuf_driver_attrs)]
            std::ptr::null_mut(),
        )
    });
    // UCX and NCCL probe for the verb in this way, and expect it to fail.
    if (file, iova) == (-1, 0) {
        return pointer(mr.map_err(|refusal| refusal.errno));
    }
    let cause = |errno| memory::dma_buf(file, offset, length, errno);
    verb.pointer(mr.explain(|errno| memory::access(access as u32).or_else(|| cause(errno))))
}

/// Allocates an MR that `command` fills in, and [`dereg_mr`] frees.
pub(crate) fn new_mr(
    verb: &Verb<'_>,
    parents: Parents,
    command: impl FnOnce(*mut c::verbs_mr) -> c_int,
) -> Outcome<*mut c::ibv_mr> {
    let mr = Mr::create(|mr| {
        check(command(mr))?;
        // SAFETY: `create` has just allocated `mr`, and nobody else has it.
        let mr = unsafe { &mut (*mr).ibv_mr };
        verb.created(ObjectKind::MR, mr.rkey, parents);
        mr.lkey = other_key(verb, mr.rkey);
        Ok(())
    });
    Ok(mr?.cast())
}

/// Turns an MR's rkey, which is the one that the kernel knows, into its lkey, or back.
fn other_key(verb: &Verb<'_>, key: u32) -> u32 {
    if verb.asks_for(Diagnostics::SEPARATE_LKEYS) {
        key ^ LKEY_BIT
    } else {
        key
    }
}

/// # Safety
///
/// `mr` must be one of this provider's, whose context stays open for `'a`.
unsafe fn verb<'a>(mr: *mut c::verbs_mr, name: &'static str) -> Verb<'a> {
    // SAFETY: The caller promises an MR of this provider, and so an open context of it.
    unsafe { Verb::new((*mr).ibv_mr.context, name).on(ObjectKind::MR, (*mr).ibv_mr.rkey) }
}

pub(crate) unsafe extern "C" fn advise_mr(
    pd: *mut c::ibv_pd,
    advice: c_uint,
    flags: u32,
    first: *mut c::ibv_sge,
    entries: u32,
) -> c_int {
    // SAFETY: `pd` is the verb's, and the program gives `entries` SGEs at `first`.
    let ((verb, _), sges) = unsafe { (in_pd(pd, "ibv_advise_mr"), list(first, entries as usize)) };
    let mut sges: Vec<_> =
        sges.iter().map(|&sge| c::ibv_sge { lkey: other_key(&verb, sge.lkey), ..sge }).collect();
    // SAFETY: `pd` is the verb's, and the count is that of the list.
    let status =
        unsafe { c::ibv_cmd_advise_mr(pd, advice, flags, sges.as_mut_ptr(), sges.len() as u32) };
    let cause = "each SGE must lie in mapped memory of an ODP MR of this PD, with the rights that the advice needs";
    verb.status(check(status).explain(|errno| (errno != Errno::UNSUPPORTED).then(|| cause.into())))
}

pub(crate) unsafe extern "C" fn dereg_mr(mr: *mut c::verbs_mr) -> c_int {
    // SAFETY: `mr` is the verb's, and its context outlives it.
    let verb = unsafe { verb(mr, "ibv_dereg_mr") };
    let deregister = |_: &()| {
        verb.before_change();
        // SAFETY: The MR is alive until this closure has returned.
        verb.destroyed(check(unsafe { c::ibv_cmd_dereg_mr(mr) }))
    };
    // SAFETY: `new_mr` made the MR, which the program does not use after a success.
    verb.status(unsafe { Mr::destroy(mr, deregister) })
}

pub(crate) unsafe extern "C" fn rereg_mr(
    mr: *mut c::verbs_mr,
    flags: c_int,
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    // SAFETY: `mr` is the verb's.
    let verb = unsafe { verb(mr, "ibv_rereg_mr") };
    let changes = |what| flags as u32 & what != 0;
    let iova = address.addr() as u64;
    let reregister = || {
        // SAFETY: `new_mr` made the MR.
        unsafe { Mr::own(mr) }?;
        verb.before_change();
        // SAFETY: `mr` and `pd` are the verb's, and only the kernel follows `address`.
        check(unsafe {
            plain_command!(ibv_cmd_rereg_mr(mr, flags as u32, address, length, iova, access, pd))
        })?;
        // SAFETY: `ibv_rereg_mr(3)` gives the provider the MR to update.
        let mr = unsafe { &mut (*mr).ibv_mr };
        // SAFETY: An MR's PD is valid, and so is the new one if the flags ask for it.
        let pd = unsafe { (*if changes(c::IBV_REREG_MR_CHANGE_PD) { pd } else { mr.pd }).handle };
        verb.created(ObjectKind::MR, mr.rkey, Parents { pd: Some(pd), ..Parents::default() });
        mr.lkey = other_key(&verb, mr.rkey);
        Ok(())
    };
    let wanted = Registration { address: iova, length: length as u64, iova, access: access as u32 };
    verb.status(reregister().explain(|errno| match errno.0 as u32 {
        c::EACCES => Some("the MR's pages were pinned for reading, so write access needs IBV_REREG_MR_CHANGE_TRANSLATION too".into()),
        c::EOPNOTSUPP => Some("only an MR of pinned memory can be reregistered, and it cannot become ODP".into()),
        _ if changes(c::IBV_REREG_MR_CHANGE_TRANSLATION) => memory::registration(verb.device, wanted, errno),
        _ => memory::access(wanted.access),
    }))
}

pub(crate) unsafe extern "C" fn import_mr(pd: *mut c::ibv_pd, handle: u32) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's.
    let (verb, _) = unsafe { in_pd(pd, "ibv_import_mr") };
    // SAFETY: `pd` is the verb's, `mr` is new and so nobody else's, and the kernel checks the handle.
    let mr = Mr::create(|mr| unsafe {
        check(c::ibv_cmd_query_mr(pd, mr, handle))?;
        (*mr).ibv_mr.lkey = other_key(&verb, (*mr).ibv_mr.rkey);
        Ok(())
    });
    verb.pointer(mr.explain(|_| Some(format!("the context has no MR with the handle {handle}"))))
        .cast()
}

pub(crate) unsafe extern "C" fn unimport_mr(mr: *mut c::ibv_mr) {
    // SAFETY: This file made the MR, which the program does not use again.
    _ = unsafe { Mr::destroy(mr.cast(), |()| Ok(())) };
}

pub(crate) unsafe extern "C" fn alloc_mw(
    pd: *mut c::ibv_pd,
    window_type: c_uint,
) -> *mut c::ibv_mw {
    // SAFETY: `pd` is the verb's.
    let ((verb, parents), mw) = unsafe { (in_pd(pd, "ibv_alloc_mw"), new_mw(pd, window_type)) };
    // SAFETY: `new_mw` has just made the MW.
    let mw = mw.inspect(|&mw| verb.created(ObjectKind::MW, unsafe { mw_number(mw) }, parents));
    verb.pointer(mw.explain(|_| out_of_range("type", window_type, 1..=2)))
}

/// # Safety
///
/// `pd` must be a valid `ibv_pd` of this provider's context.
pub(crate) unsafe fn new_mw(pd: *mut c::ibv_pd, window_type: c_uint) -> Outcome<*mut c::ibv_mw> {
    // SAFETY: The caller promises `pd`, and `create` has just allocated `mw`.
    Mw::create(|mw| check(unsafe { plain_command!(ibv_cmd_alloc_mw(pd, window_type, mw)) }))
}

/// The part of an MW's rkey that no bind changes.
///
/// # Safety
///
/// `mw` must be valid.
unsafe fn mw_number(mw: *mut c::ibv_mw) -> u32 {
    // SAFETY: The caller promises that the MW is valid.
    unsafe { (*mw).rkey & !0xff }
}

pub(crate) unsafe extern "C" fn dealloc_mw(mw: *mut c::ibv_mw) -> c_int {
    // SAFETY: `mw` is the verb's, and its context outlives it.
    let verb =
        unsafe { Verb::new((*mw).context, "ibv_dealloc_mw").on(ObjectKind::MW, mw_number(mw)) };
    // SAFETY: `new_mw` made the MW, which is alive during the command and unused after a success.
    verb.status(unsafe { Mw::destroy(mw, |()| verb.destroyed(check(c::ibv_cmd_dealloc_mw(mw)))) })
}
