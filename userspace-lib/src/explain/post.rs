//! Why a post has failed.

use std::sync::atomic::{AtomicU32, Ordering};

use vhca_abi::{qp::Transport, queue::PostError};

use super::{
    names::{bits, name, state, OPCODES, OTHER_OPCODES, SEND_FLAGS},
    DEAD, INHERITED,
};
use crate::queues::{BadWr, Flaw, UserQp, UserSrq};

/// The bit of a count of overflows that says that the queue is full for good.
const STUCK: u32 = 1 << 31;

/// Each of these gives the cause, or nothing if it has been explained for this queue before.
pub(crate) fn send(qp: Option<&UserQp>, flaw: Flaw, wr: &BadWr) -> Option<String> {
    let Some(qp) = qp else { return Some(common(flaw, wr)) };
    let opcode = || match wr.opcode {
        Some(opcode) => {
            let name = OPCODES.iter().find(|known| known.0 == opcode).map(|known| known.1);
            name.or(opcode.name()).unwrap_or_default().into()
        }
        None => name(OTHER_OPCODES, wr.raw_opcode),
    };
    Some(match flaw {
        Flaw::Queue(PostError::BadState) if !qp.may_send => {
            "the QP's SRQ matches tags, so only the device sends on it".into()
        }
        Flaw::Queue(PostError::BadState) if qp.transport == Transport::IWARP => {
            "the QP is not connected, and on iWARP only rdma_connect and rdma_accept move it to RTS"
                .into()
        }
        Flaw::Queue(PostError::BadState) => {
            let now = qp.send.with(|send| send.queue.state());
            format!(
                "the QP is in {}, and sends can be posted only once it is in RTS",
                state(now.0.into())
            )
        }
        Flaw::Queue(PostError::Full) => return full_send_queue(qp),
        Flaw::Queue(PostError::TooManySges) => {
            too_many(wr, "the QP's max_send_sge", qp.capacity.send_sges)
        }
        Flaw::Queue(PostError::InlineTooLong) => format!(
            "the WR has {} bytes of inline data, and the QP's max_inline_data is {}",
            wr.inline_bytes, qp.capacity.inline
        ),
        Flaw::Queue(PostError::InlineNotAllowed) => {
            format!("opcode is {}, and only a SEND or a WRITE can have IBV_SEND_INLINE", opcode())
        }
        Flaw::Queue(PostError::BadOperation)
            if wr.opcode.is_some_and(|it| qp.transport.allows(it)) =>
        {
            match qp.transport {
                Transport::UD => "a WR of a UD QP needs ibv_wr_set_ud_addr".into(),
                _ => "the WR has the address of a datagram, and the QP is not UD".into(),
            }
        }
        Flaw::Queue(PostError::BadOperation) | Flaw::Opcode => {
            let allowed = OPCODES.iter().filter(|known| qp.transport.allows(known.0));
            format!(
                "opcode is {}, and {} allows only {}",
                opcode(),
                qp.transport.name().unwrap_or_default().replace("IWARP", "iWARP"),
                allowed.map(|known| known.1).collect::<Vec<_>>().join(", ")
            )
        }
        _ => common(flaw, wr),
    })
}

pub(crate) fn receive(qp: Option<&UserQp>, flaw: Flaw, wr: &BadWr) -> Option<String> {
    let Some(qp) = qp else { return Some(common(flaw, wr)) };
    Some(match flaw {
        Flaw::NoQueue if qp.transport == Transport::XRC_INITIATOR => {
            "an IBV_QPT_XRC_SEND QP has no receive queue".into()
        }
        Flaw::NoQueue => {
            "the QP has an SRQ, so its receives are posted with ibv_post_srq_recv".into()
        }
        Flaw::Queue(PostError::BadState) => {
            "the QP is in RESET, and receives can be posted only from INIT on".into()
        }
        Flaw::Queue(PostError::Full) => {
            return full(&qp.overflows[1], "receive queue", "max_recv_wr", qp.capacity.recv_wqes)
        }
        Flaw::Queue(PostError::TooManySges) => {
            too_many(wr, "the QP's max_recv_sge", qp.capacity.recv_sges)
        }
        _ => common(flaw, wr),
    })
}

pub(crate) fn shared_receive(srq: Option<&UserSrq>, flaw: Flaw, wr: &BadWr) -> Option<String> {
    Some(match (srq, flaw) {
        (Some(srq), Flaw::Queue(PostError::Full)) => {
            return full(&srq.overflows[0], "SRQ", "max_wr", srq.capacity().0)
        }
        (Some(srq), Flaw::Queue(PostError::TooManySges)) => {
            too_many(wr, "the SRQ's max_sge", srq.capacity().1)
        }
        _ => common(flaw, wr),
    })
}

pub(crate) fn tag_operation(srq: Option<&UserSrq>, flaw: Flaw, wr: &BadWr) -> Option<String> {
    Some(match (srq, flaw) {
        (Some(srq), Flaw::Queue(PostError::Full)) => {
            let cause = "the SRQ has tm_cap.max_num_tags tags, or tm_cap.max_ops operations that no poll has freed";
            return (srq.overflows[1].swap(1, Ordering::Relaxed) == 0).then(|| cause.into());
        }
        (_, Flaw::NoQueue) => "the SRQ's type is not IBV_SRQT_TM".into(),
        (_, Flaw::Queue(PostError::TooManySges)) => too_many(wr, "tm_caps.max_sge", 1),
        (_, Flaw::Flags) => format!(
            "flags is {:#x}, and IBV_OPS_SIGNALED|IBV_OPS_TM_SYNC are allowed",
            wr.raw_flags
        ),
        (_, Flaw::Opcode) => format!(
            "opcode is {}, and IBV_WR_TAG_ADD, IBV_WR_TAG_DEL and IBV_WR_TAG_SYNC are allowed",
            wr.raw_opcode
        ),
        _ => common(flaw, wr),
    })
}

fn common(flaw: Flaw, wr: &BadWr) -> String {
    match flaw {
        Flaw::Inherited => INHERITED.into(),
        Flaw::Queue(PostError::DeviceDead) => DEAD.into(),
        Flaw::NoQueue => "an IBV_QPT_XRC_RECV QP has no work queues".into(),
        Flaw::Flags => format!(
            "send_flags is {}, and the device has only IBV_SEND_FENCE|IBV_SEND_SIGNALED|IBV_SEND_SOLICITED|IBV_SEND_INLINE",
            bits(SEND_FLAGS, wr.raw_flags)
        ),
        Flaw::List if wr.sges < 0 => format!("num_sge is {}, and must not be negative", wr.sges),
        Flaw::List => format!("num_sge is {}, and sg_list is NULL", wr.sges),
        Flaw::NoAh => "the AH is NULL, and a WR of a UD QP needs one".into(),
        Flaw::NoMw => "the MW is NULL".into(),
        Flaw::MwType => "ibv_bind_mw binds only an MW of type 1, and a WR only one of type 2".into(),
        Flaw::MwAccess => "mw_access_flags has a bit that is no access flag".into(),
        #[cfg(flush)]
        Flaw::FlushLength => format!("a FLUSH of a range can have at most {} bytes", u32::MAX),
        Flaw::NoWr => "an ibv_wr_set_* call has come before the call that begins its WR".into(),
        Flaw::Opcode | Flaw::AtomicLength | Flaw::Queue(_) => "the queue does not take this WR".into(),
    }
}

fn too_many(wr: &BadWr, limit: &str, most: u32) -> String {
    format!("num_sge is {}, and {limit} is {most}", wr.sges)
}

/// Programs post to a full queue again and again, so each cause is given once.
fn full(overflows: &AtomicU32, queue: &str, limit: &str, most: u32) -> Option<String> {
    (overflows.swap(1, Ordering::Relaxed) == 0).then(|| describe_full(queue, limit, most))
}

fn describe_full(queue: &str, limit: &str, most: u32) -> String {
    format!("the {queue} is full: {limit} is {most}, and a WR keeps its place until a poll has taken its completion")
}

fn full_send_queue(qp: &UserQp) -> Option<String> {
    let [overflows, _] = &qp.overflows;
    let earlier = overflows.load(Ordering::Relaxed);
    if earlier & STUCK != 0 {
        return None;
    }
    overflows.store(earlier % (STUCK - 1) + 1, Ordering::Relaxed);
    let most = qp.capacity.send_wqes;
    // Looking through the queue is slow, so it is done ever less often.
    if (earlier + 1).is_power_of_two()
        && most > 0
        && !qp.send.with(|send| send.queue.has_signalled())
    {
        overflows.store(STUCK, Ordering::Relaxed);
        return Some(format!(
            "the send queue is full of unsignalled WRs: max_send_wr is {most}, and only the completion of a later WR with IBV_SEND_SIGNALED frees their places"
        ));
    }
    (earlier == 0).then(|| describe_full("send queue", "max_send_wr", most))
}
