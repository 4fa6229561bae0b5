//! The verbs that create, change, arm and destroy completion queues.

use std::{
    ffi::c_int,
    sync::{atomic::Ordering, Arc},
    thread,
    time::Duration,
};

use vhca_abi::{
    annotation::{Diagnostics, ObjectKind},
    cqe::CqShape,
    user::{CqRequest, CqResizeRequest, CqResponse},
};

use super::{domains, events::Events, poll, verb::Verb};
use crate::{
    annotate::Parents,
    explain::{
        capacity,
        names::{bits, WC_FLAGS},
    },
    queues::{CqParts, Domain, UserCq},
    sys::{
        ffi::{c, Errno, Extended},
        memory::Resource,
        refusal::{check, ensure, Explain, Outcome},
        spin::Locking,
    },
};

/// An `ibv_cq_ex` begins as an `ibv_cq` does, so every CQ is one.
pub(crate) type Cq = Extended<c::ibv_cq_ex, Arc<UserCq>>;

const _: () = assert!(size_of::<c::ibv_cq_ex>() == size_of::<c::verbs_cq>());

/// A call of the verb `name` on a CQ.
///
/// # Safety
///
/// `cq` must be one of this provider's, whose context stays open for `'a`.
pub(crate) unsafe fn verb<'a>(cq: *mut c::ibv_cq, name: &'static str) -> Verb<'a> {
    // SAFETY: `create` has made the CQ, since the caller promises that it is this provider's.
    unsafe { Verb::new((*cq).context, name).on(ObjectKind::CQ, Cq::data(cq.cast()).number.0) }
}

/// The CQ that a program has given in `field`.
///
/// # Safety
///
/// `cq` must be null, or valid for `'a`. `context` must be one of this provider's.
pub(crate) unsafe fn of_context<'a>(
    cq: *mut c::ibv_cq,
    context: *mut c::ibv_context,
    field: &str,
) -> Outcome<&'a Arc<UserCq>> {
    ensure!(!cq.is_null(), INVALID, "{field} is NULL, and must be a CQ");
    // SAFETY: The CQ is not null, so the caller promises that it is valid.
    ensure!(unsafe { (*cq).context } == context, INVALID, "{field} is a CQ of another context");
    // SAFETY: The CQ has this provider's context, so `create` made it.
    Ok(unsafe { Cq::own(cq.cast()) }?)
}

pub(crate) unsafe extern "C" fn create_cq(
    context: *mut c::ibv_context,
    entries: c_int,
    channel: *mut c::ibv_comp_channel,
    vector: c_int,
) -> *mut c::ibv_cq {
    // A negative number becomes one that is too large.
    let attr = c::ibv_cq_init_attr_ex {
        cqe: entries as u32,
        channel,
        comp_vector: vector as u32,
        ..Default::default()
    };
    // SAFETY: `context` and `channel` are the verb's, and `attr` names no other object.
    unsafe { create(context, &attr, "ibv_create_cq") }.cast()
}

pub(crate) unsafe extern "C" fn create_cq_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_cq_init_attr_ex,
) -> *mut c::ibv_cq_ex {
    // SAFETY: The verb's attributes are valid, and the program leaves them alone during the call.
    unsafe { create(context, &*attr, "ibv_create_cq_ex") }
}

/// # Safety
///
/// `context` must be this provider's, and `attr` as `ibv_create_cq_ex` describes.
unsafe fn create(
    context: *mut c::ibv_context,
    attr: &c::ibv_cq_init_attr_ex,
    name: &'static str,
) -> *mut c::ibv_cq_ex {
    // SAFETY: The caller promises that the context is this provider's.
    let verb = unsafe { Verb::new(context, name) };
    let cq = Cq::create(|cq| {
        let lacking = attr.wc_flags & !u64::from(poll::FIELDS);
        ensure!(
            lacking == 0,
            UNSUPPORTED,
            "wc_flags has {}, which the device lacks",
            bits(WC_FLAGS, lacking)
        );
        // SAFETY: Both are the arguments of `ibv_create_cq_ex`.
        let (domain, locking) = unsafe { options(context, attr) }?;
        let shape = shape(&verb, attr.cqe)?;
        // One thread may arm the CQ while another posts in its thread domain, whose UAR has no lock.
        let uar = verb.mappings.common_uar()?;
        let memory = domain.ring_memory(shape.bytes(), Resource::Cq)?;
        let mut command = Extended::command(CqRequest {
            buffer: memory.address(),
            page: uar.number,
            shape,
            reserved: [0; 3],
        });
        let mut response = Extended::<c::ib_uverbs_ex_create_cq_resp, CqResponse>::default();
        // SAFETY: `cq` is new and has the size of a `verbs_cq`, and each size is that of its buffer.
        check(unsafe {
            c::ibv_cmd_create_cq_ex(
                context,
                attr,
                #[cfg(cq_provider_attr)]
                std::ptr::null_mut(),
                cq.cast(),
                command.raw(),
                size_of_val(&command),
                response.raw(),
                size_of_val(&response),
                0,
            )
        })?;
        // SAFETY: The CQ is initialized, and the program does not have it yet.
        let core = unsafe { &mut *cq };
        poll::install(core);
        grant(&verb, response.data.cq.0, attr.cqe, &mut core.cqe);
        Ok(Arc::new(UserCq::new(CqParts { domain, uar, locking, memory }, shape, response.data.cq)))
    });
    verb.pointer(cq.explain(|_| capacity::cq(verb.device, attr.cqe, attr.comp_vector)))
}

/// The shape of a CQ for `entries`. mlx5 adds one, and reports one less than the shape has.
fn shape(verb: &Verb<'_>, entries: u32) -> Outcome<CqShape> {
    let spare = u32::from(verb.mappings.is_connectx && entries > 0);
    Ok(CqShape::holding(entries.saturating_add(spare)).ok_or(Errno::INVALID)?)
}

/// Annotates a CQ's new size, which is no more than `wanted` if the device asks for that.
fn grant(verb: &Verb<'_>, number: u32, wanted: u32, granted: &mut c_int) {
    *granted -= c_int::from(verb.mappings.is_connectx);
    if verb.asks_for(Diagnostics::EXACT_CAPACITY) {
        *granted = wanted as c_int;
    }
    verb.created(
        ObjectKind::CQ,
        number,
        Parents { entries: *granted as u32, ..Parents::default() },
    );
}

/// # Safety
///
/// `context` must be this provider's, and `attr` as `ibv_create_cq_ex` describes.
unsafe fn options(
    context: *mut c::ibv_context,
    attr: &c::ibv_cq_init_attr_ex,
) -> Outcome<(Arc<Domain>, Locking)> {
    let has = |bit| attr.comp_mask & bit != 0;
    let flags = if has(c::IBV_CQ_INIT_ATTR_MASK_FLAGS) { attr.flags } else { 0 };
    let is_known = flags & !c::IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0;
    ensure!(
        is_known,
        UNSUPPORTED,
        "flags is {flags:#x}, and only IBV_CREATE_CQ_ATTR_SINGLE_THREADED is allowed"
    );
    let domain = if has(c::IBV_CQ_INIT_ATTR_MASK_PD) {
        // SAFETY: With this bit set, the caller promises that the domain is null or valid.
        let parent = unsafe { domains::of_context(attr.parent_domain, context, "parent_domain") }?;
        ensure!(parent.protection.is_some(), INVALID, "parent_domain is a plain PD");
        Arc::clone(parent)
    } else {
        Domain::plain()
    };
    // SAFETY: With `SINGLE_THREADED` the program promises that one thread at a time uses the CQ,
    // and the provider never takes a CQ's lock while it holds that lock.
    let locking = if flags == 0 { domain.locking() } else { unsafe { Locking::none() } };
    Ok((domain, locking))
}

pub(crate) unsafe extern "C" fn resize_cq(cq: *mut c::ibv_cq, entries: c_int) -> c_int {
    // SAFETY: `cq` is the verb's.
    let verb = unsafe { verb(cq, "ibv_resize_cq") };
    let resize = || {
        let shape = shape(&verb, entries as u32)?;
        // SAFETY: `create` made the CQ.
        let queue = unsafe { Cq::own(cq.cast()) }?;
        // SAFETY: `cq` is the verb's.
        if entries < unsafe { (*cq).cqe } {
            await_held_sends(&verb);
        }
        queue.resize(shape, |buffer| {
            let mut command =
                Extended::command(CqResizeRequest { buffer, shape, reserved: [0; 7] });
            let mut response = c::ib_uverbs_resize_cq_resp::default();
            // SAFETY: `cq` is the verb's, and each size is that of its buffer.
            check(unsafe {
                c::ibv_cmd_resize_cq(
                    cq,
                    entries,
                    command.raw(),
                    size_of_val(&command),
                    &mut response,
                    size_of_val(&response),
                )
            })
        })?;
        // SAFETY: `ibv_resize_cq(3)` gives the provider this field to update.
        grant(&verb, queue.number.0, entries as u32, unsafe { &mut (*cq).cqe });
        Ok(())
    };
    verb.status(resize().explain(|_| capacity::cq(verb.device, entries as u32, 0)))
}

/// A card finishes small sends within the time of a system call. rdma-core's tests count on that
/// when they shrink a CQ, so a send that the device has held back must not overrun it afterwards.
fn await_held_sends(verb: &Verb<'_>) {
    const LONGEST_DELAY: Duration = Duration::from_millis(100);
    verb.before_change();
    if verb.asks_for(Diagnostics::LATE_SENDS) {
        thread::sleep(LONGEST_DELAY);
    }
}

pub(crate) unsafe extern "C" fn modify_cq(
    cq: *mut c::ibv_cq,
    attr: *mut c::ibv_modify_cq_attr,
) -> c_int {
    let mut command = c::ibv_modify_cq::default();
    // SAFETY: `cq` is the verb's, so `create` made it.
    let (verb, own) = unsafe { (verb(cq, "ibv_modify_cq"), Cq::own(cq.cast())) };
    let outcome = own.map_err(Into::into).and_then(|_| {
        // SAFETY: `cq` and `attr` are the verb's, and the size is that of the command.
        check(unsafe { c::ibv_cmd_modify_cq(cq, attr, &mut command, size_of_val(&command)) })
    });
    // SAFETY: `attr` is the verb's.
    verb.status(outcome.explain(|_| capacity::moderation(verb.device, unsafe { &*attr })))
}

pub(crate) unsafe extern "C" fn destroy_cq(cq: *mut c::ibv_cq) -> c_int {
    // SAFETY: `cq` is the verb's, and its context outlives it.
    let verb = unsafe { verb(cq, "ibv_destroy_cq") };
    let destroy = |queue: &Arc<UserCq>| {
        // While a QP or an SRQ has the CQ, the command fails at once.
        if Arc::strong_count(queue) == 1 {
            // SAFETY: The CQ is alive, and each of its two counts goes with its mutex.
            unsafe {
                let mutex = &raw mut (*cq).mutex;
                let [got, got_async] =
                    [queue.events.load(Ordering::Relaxed), verb.async_events(cq.addr())];
                verb.explain_hang(Events {
                    got,
                    acknowledged: &raw const (*cq).comp_events_completed,
                    mutex,
                    are_async: false,
                });
                verb.explain_hang(Events {
                    got: got_async,
                    acknowledged: &raw const (*cq).async_events_completed,
                    mutex,
                    are_async: true,
                });
            }
        }
        // SAFETY: The CQ is alive until this closure has returned.
        verb.destroyed(check(unsafe { c::ibv_cmd_destroy_cq(cq) }))?;
        verb.forget_async_events(cq.addr());
        Ok(())
    };
    // SAFETY: `create` made the CQ, which the program does not use after a success.
    verb.status(unsafe { Cq::destroy(cq.cast(), destroy) })
}

pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut c::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `create` made the CQ.
    match unsafe { Cq::own(cq.cast()) }.map(|cq| cq.arm(solicited_only != 0)) {
        Ok(()) => 0,
        // SAFETY: `cq` is the verb's.
        Err(errno) => unsafe { verb(cq, "ibv_req_notify_cq") }.status(Err(errno.into())),
    }
}
