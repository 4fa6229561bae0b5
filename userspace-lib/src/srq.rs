//! The verbs that create, change and destroy shared receive queues.

use std::ffi::c_int;

use vhca_abi::{
    srq::SrqShape,
    tags::TagShape,
    user::{SrqRequest, SrqResponse},
};

use crate::{
    cq,
    domains::Pd,
    ffi::{c, check, pointer, require, status, Errno, Extended},
    pages,
    queues::UserSrq,
};

pub(crate) type Srq = Extended<c::verbs_srq, UserSrq>;

pub(crate) unsafe extern "C" fn create_srq(
    pd: *mut c::ibv_pd,
    init: *mut c::ibv_srq_init_attr,
) -> *mut c::ibv_srq {
    // SAFETY: The caller's pointers are valid.
    unsafe {
        let c::ibv_srq_init_attr { srq_context, attr } = *init;
        let mut extended = c::ibv_srq_init_attr_ex {
            srq_context,
            attr,
            comp_mask: c::IBV_SRQ_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        let srq = create_srq_ex((*pd).context, &mut extended);
        (*init).attr = extended.attr;
        srq
    }
}

pub(crate) unsafe extern "C" fn create_srq_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_srq_init_attr_ex,
) -> *mut c::ibv_srq {
    // SAFETY: The caller's pointers are valid or null, objects of our context are ours, and each
    // size is that of its buffer.
    let srq = Srq::create(|srq| unsafe {
        let c::ibv_srq_init_attr_ex { attr, comp_mask, pd, .. } = *init;
        let has = |bits| comp_mask & bits == bits;
        require(
            has(c::IBV_SRQ_INIT_ATTR_PD) && !pd.is_null() && (*pd).context == context,
            Errno::INVALID,
        )?;
        let (cq, tags) = match has(c::IBV_SRQ_INIT_ATTR_TYPE).then(|| (*init).srq_type) {
            None | Some(c::IBV_SRQT_BASIC) => (None, TagShape::default()),
            Some(c::IBV_SRQT_XRC) => {
                require(
                    has(c::IBV_SRQ_INIT_ATTR_XRCD | c::IBV_SRQ_INIT_ATTR_CQ)
                        && !(*init).xrcd.is_null(),
                    Errno::INVALID,
                )?;
                (Some(cq::of_context((*init).cq, context)?), TagShape::default())
            }
            Some(c::IBV_SRQT_TM) => {
                require(has(c::IBV_SRQ_INIT_ATTR_TM | c::IBV_SRQ_INIT_ATTR_CQ), Errno::INVALID)?;
                let c::ibv_tm_cap { max_num_tags, max_ops } = (*init).tm_cap;
                let tags = TagShape::holding(max_num_tags, max_ops).ok_or(Errno::INVALID)?;
                (Some(cq::of_context((*init).cq, context)?), tags)
            }
            Some(_) => return Err(Errno::UNSUPPORTED),
        };
        let shape = SrqShape::holding(attr.max_wr, attr.max_sge).ok_or(Errno::INVALID)?;
        let domain = Pd::data(pd);
        let uar = pages::of(context).uar(domain)?;
        UserSrq::new(domain, uar, shape, tags, cq, |request| {
            let mut command = Extended::command(request);
            let mut response = Extended::<c::ib_uverbs_create_srq_resp, SrqResponse>::default();
            check(c::ibv_cmd_create_srq_ex(
                context,
                srq,
                init,
                command.raw(),
                size_of_val(&command),
                response.raw(),
                size_of_val(&response),
            ))
            .map(|()| response.data.srq)
        })
    });
    pointer(srq).cast()
}

pub(crate) unsafe extern "C" fn modify_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    let run = |request| {
        let mut command = Extended::command(request);
        // SAFETY: The caller's pointers are valid, and the size is that of the command.
        check(unsafe {
            c::ibv_cmd_modify_srq(srq, attr, mask, command.raw(), size_of_val(&command))
        })
    };
    // SAFETY: `create_srq_ex` made the SRQ.
    status(unsafe { Srq::own(srq.cast()) }.and_then(|queue| {
        if mask as u32 & c::IBV_SRQ_MAX_WR == 0 {
            return run(SrqRequest::default());
        }
        // SAFETY: The caller's attributes are valid, and the mask selects this one.
        unsafe { queue.resize((*attr).max_wr, run).map(|wqes| (*attr).max_wr = wqes) }
    }))
}

pub(crate) unsafe extern "C" fn query_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
) -> c_int {
    let mut command = c::ibv_query_srq::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the command.
    unsafe { c::ibv_cmd_query_srq(srq, attr, &mut command, size_of_val(&command)) }
}

pub(crate) unsafe extern "C" fn get_srq_num(srq: *mut c::ibv_srq, number: *mut u32) -> c_int {
    let srq = srq.cast::<c::verbs_srq>();
    // SAFETY: The caller's pointers are valid, and `create_srq_ex` made the SRQ.
    status(unsafe {
        require((*srq).srq_type == c::IBV_SRQT_XRC, Errno::UNSUPPORTED)
            .map(|()| number.write((*srq).srq_num))
    })
}

pub(crate) unsafe extern "C" fn destroy_srq(srq: *mut c::ibv_srq) -> c_int {
    // SAFETY: `create_srq_ex` made the SRQ, and on success this is its last use.
    status(unsafe { Srq::destroy(srq.cast(), |_| check(c::ibv_cmd_destroy_srq(srq))) })
}
