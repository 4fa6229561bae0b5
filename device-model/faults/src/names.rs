//! The names that libibverbs and libc have for what rules can choose.

use vhca_abi::{cqe::CqeStatus, event::EventKind};

/// `enum ibv_wc_status`, from 1, without `IBV_WC_`.
pub(crate) const STATUSES: [&str; 23] = [
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
    "LOC_RDD_VIOL_ERR",
    "REM_INV_RD_REQ_ERR",
    "REM_ABORT_ERR",
    "INV_EECN_ERR",
    "INV_EEC_STATE_ERR",
    "FATAL_ERR",
    "RESP_TIMEOUT_ERR",
    "GENERAL_ERR",
    "TM_ERR",
    "TM_RNDV_INCOMPLETE",
];

/// The kind of object to which an event belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are libibverbs'")]
pub enum EventObject {
    Qp,
    Cq,
    Srq,
    Port,
    Device,
}

/// `enum ibv_event_type` without `IBV_EVENT_`.
pub(crate) const EVENTS: [(&str, (EventKind, EventObject)); 19] = [
    ("CQ_ERR", (EventKind::CQ_ERROR, EventObject::Cq)),
    ("QP_FATAL", (EventKind::QP_FATAL, EventObject::Qp)),
    ("QP_REQ_ERR", (EventKind::QP_INVALID_REQUEST, EventObject::Qp)),
    ("QP_ACCESS_ERR", (EventKind::QP_ACCESS_ERROR, EventObject::Qp)),
    ("COMM_EST", (EventKind::QP_ESTABLISHED, EventObject::Qp)),
    ("SQ_DRAINED", (EventKind::SQ_DRAINED, EventObject::Qp)),
    ("PATH_MIG", (EventKind::PATH_MIGRATED, EventObject::Qp)),
    ("PATH_MIG_ERR", (EventKind::PATH_MIGRATION_ERROR, EventObject::Qp)),
    ("QP_LAST_WQE_REACHED", (EventKind::LAST_WQE, EventObject::Qp)),
    ("SRQ_ERR", (EventKind::SRQ_ERROR, EventObject::Srq)),
    ("SRQ_LIMIT_REACHED", (EventKind::SRQ_LIMIT, EventObject::Srq)),
    ("PORT_ACTIVE", (EventKind::PORT_ACTIVE, EventObject::Port)),
    ("PORT_ERR", (EventKind::PORT_DOWN, EventObject::Port)),
    ("LID_CHANGE", (EventKind::LID_CHANGE, EventObject::Port)),
    ("GID_CHANGE", (EventKind::GID_CHANGE, EventObject::Port)),
    ("PKEY_CHANGE", (EventKind::PKEY_CHANGE, EventObject::Port)),
    ("SM_CHANGE", (EventKind::SM_CHANGE, EventObject::Port)),
    ("CLIENT_REREGISTER", (EventKind::REREGISTER, EventObject::Port)),
    ("DEVICE_FATAL", (EventKind::DEVICE_FATAL, EventObject::Device)),
];

/// The errnos that a verb is likely to fail with. Any other can be given as a number.
pub(crate) const ERRNOS: [(&str, u8); 15] = [
    ("EPERM", 1),
    ("ENOENT", 2),
    ("EINTR", 4),
    ("EIO", 5),
    ("EAGAIN", 11),
    ("ENOMEM", 12),
    ("EACCES", 13),
    ("EFAULT", 14),
    ("EBUSY", 16),
    ("ENODEV", 19),
    ("EINVAL", 22),
    ("ENOSPC", 28),
    ("ENOSYS", 38),
    ("EOPNOTSUPP", 95),
    ("ETIMEDOUT", 110),
];

/// Returns libibverbs' name for a completion status.
pub fn status_name(status: CqeStatus) -> String {
    match usize::from(status.0).checked_sub(1).map(|index| STATUSES.get(index)) {
        None => "IBV_WC_SUCCESS".into(),
        Some(Some(name)) => format!("IBV_WC_{name}"),
        Some(None) => format!("the status {}", status.0),
    }
}

/// Returns libibverbs' name for an asynchronous event.
pub fn event_name(kind: EventKind) -> String {
    let known = EVENTS.iter().find(|event| event.1.0 == kind);
    known.map_or_else(|| format!("the event {}", kind.0), |event| format!("IBV_EVENT_{}", event.0))
}

/// Returns the kind of object that an asynchronous event is about.
pub fn event_object(kind: EventKind) -> EventObject {
    EVENTS.iter().find(|event| event.1.0 == kind).map_or(EventObject::Device, |event| event.1.1)
}
