//! The verbs that create, change and destroy queue pairs.

use std::ffi::c_int;

use vhca_abi::{
    ids::QpNumber,
    qp::QpState,
    ring::{QpCapacity, QpPlan},
    user::QpRequest,
};

use crate::{
    cq::Cq,
    ffi::{c, check, pointer, status, Errno, Extended, Result},
    memory::Memory,
    queues::{Attachment, QueuePair},
};

pub(crate) type Qp = Extended<c::ibv_qp, QueuePair>;

pub(crate) unsafe extern "C" fn create_qp(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_qp_init_attr,
) -> *mut c::ibv_qp {
    // SAFETY: The caller's pointer is valid.
    let attr = unsafe { &mut *attr };
    let mut create = || {
        let plan = plan(attr)?;
        // SAFETY: The PD is valid, and so are the CQs, which `plan` has found not to be null.
        if unsafe { [(*attr.send_cq).context, (*attr.recv_cq).context] != [(*pd).context; 2] } {
            return Err(Errno::INVALID);
        }
        // SAFETY: The CQs belong to this provider's context, so `create_cq` made them.
        let (send_cq, recv_cq) = unsafe { (Cq::data(attr.send_cq), Cq::data(attr.recv_cq)) };
        let memory = Memory::ring(plan.bytes())?;
        let send = Attachment::new(send_cq, plan.send_log(memory.clone()));
        let recv = Attachment::new(recv_cq, plan.recv_log(memory.clone()));

        let request = QpRequest {
            buffer: memory.address(),
            send_tag: send.tag,
            recv_tag: recv.tag,
            shape: plan.shape,
            reserved: 0,
        };
        let mut command = Extended { core: c::ibv_create_qp::default(), data: request };
        let (command_at, command_size) = command.raw();
        let mut response = c::ib_uverbs_create_qp_resp::default();
        let mut granted = c::ibv_qp_init_attr { cap: capacity(&plan), ..*attr };
        Qp::create(|qp| {
            // SAFETY: The pointers are valid, and each size is that of its buffer.
            let number = unsafe {
                check(c::ibv_cmd_create_qp(
                    pd,
                    qp,
                    &mut granted,
                    command_at,
                    command_size,
                    &mut response,
                    size_of_val(&response),
                ))?;
                QpNumber((*qp).qp_num)
            };
            attr.cap = granted.cap;
            Ok(QueuePair::new(number, memory, &plan, [send, recv], attr.sq_sig_all != 0))
        })
    };
    pointer(create())
}

fn plan(attr: &c::ibv_qp_init_attr) -> Result<QpPlan> {
    if attr.qp_type != c::IBV_QPT_RC || !attr.srq.is_null() {
        return Err(Errno::UNSUPPORTED);
    }
    let wanted = QpCapacity {
        send_wqes: attr.cap.max_send_wr,
        recv_wqes: attr.cap.max_recv_wr,
        send_sges: attr.cap.max_send_sge,
        recv_sges: attr.cap.max_recv_sge,
        inline: attr.cap.max_inline_data,
    };
    QpPlan::holding(wanted)
        .filter(|_| !attr.send_cq.is_null() && !attr.recv_cq.is_null())
        .ok_or(Errno::INVALID)
}

fn capacity(plan: &QpPlan) -> c::ibv_qp_cap {
    let QpCapacity { send_wqes, recv_wqes, send_sges, recv_sges, inline } = plan.capacity;
    c::ibv_qp_cap {
        max_send_wr: send_wqes,
        max_recv_wr: recv_wqes,
        max_send_sge: send_sges,
        max_recv_sge: recv_sges,
        max_inline_data: inline,
    }
}

pub(crate) unsafe extern "C" fn modify_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let mut command = c::ibv_modify_qp::default();
    // SAFETY: The caller's pointers are valid, `create_qp` made the QP, and the size is right.
    unsafe {
        let outcome = c::ibv_cmd_modify_qp(qp, attr, mask, &mut command, size_of_val(&command));
        if outcome == 0 && mask as u32 & c::IBV_QP_STATE != 0 {
            Qp::data(qp).enter(QpState((*attr).qp_state as u8));
        }
        outcome
    }
}

pub(crate) unsafe extern "C" fn query_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
    init: *mut c::ibv_qp_init_attr,
) -> c_int {
    let mut command = c::ibv_query_qp::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the command.
    unsafe { c::ibv_cmd_query_qp(qp, attr, mask, init, &mut command, size_of_val(&command)) }
}

pub(crate) unsafe extern "C" fn destroy_qp(qp: *mut c::ibv_qp) -> c_int {
    // SAFETY: `create_qp` made the QP, and on success this is its last use.
    status(unsafe { check(c::ibv_cmd_destroy_qp(qp)).map(|()| Qp::destroy(qp)) })
}
