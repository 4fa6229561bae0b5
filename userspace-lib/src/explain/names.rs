//! libibverbs' constants, by the names that programs use.

use vhca_abi::{qp::QpState, wqe::SendOpcode};

use crate::sys::ffi::{c, Errno};

pub(crate) type Names = &'static [(u32, &'static str)];

macro_rules! names {
    ($($name:ident)+) => { &[$((c::$name, stringify!($name))),+] };
}

const ERRNOS: Names = names!(
    EACCES EADDRNOTAVAIL EAGAIN EBADF EBUSY EEXIST EFAULT EHOSTUNREACH EINTR EINVAL EIO ENETUNREACH
    ENODATA ENODEV ENOENT ENOMEM ENOSPC ENXIO EOPNOTSUPP EPERM ERANGE ETIMEDOUT
);

pub(crate) const QP_MASK: Names = names!(
    IBV_QP_STATE IBV_QP_CUR_STATE IBV_QP_EN_SQD_ASYNC_NOTIFY IBV_QP_ACCESS_FLAGS IBV_QP_PKEY_INDEX
    IBV_QP_PORT IBV_QP_QKEY IBV_QP_AV IBV_QP_PATH_MTU IBV_QP_TIMEOUT IBV_QP_RETRY_CNT IBV_QP_RNR_RETRY
    IBV_QP_RQ_PSN IBV_QP_MAX_QP_RD_ATOMIC IBV_QP_ALT_PATH IBV_QP_MIN_RNR_TIMER IBV_QP_SQ_PSN
    IBV_QP_MAX_DEST_RD_ATOMIC IBV_QP_PATH_MIG_STATE IBV_QP_CAP IBV_QP_DEST_QPN IBV_QP_RATE_LIMIT
);

pub(crate) const ACCESS: Names = names!(
    IBV_ACCESS_LOCAL_WRITE IBV_ACCESS_REMOTE_WRITE IBV_ACCESS_REMOTE_READ IBV_ACCESS_REMOTE_ATOMIC
    IBV_ACCESS_MW_BIND IBV_ACCESS_ZERO_BASED IBV_ACCESS_ON_DEMAND IBV_ACCESS_HUGETLB
    IBV_ACCESS_RELAXED_ORDERING
);

pub(crate) const SEND_FLAGS: Names =
    names!(IBV_SEND_FENCE IBV_SEND_SIGNALED IBV_SEND_SOLICITED IBV_SEND_INLINE IBV_SEND_IP_CSUM);

pub(crate) const QP_TYPES: Names = names!(IBV_QPT_RC IBV_QPT_UC IBV_QPT_UD IBV_QPT_RAW_PACKET IBV_QPT_XRC_SEND IBV_QPT_XRC_RECV IBV_QPT_DRIVER);

pub(crate) const QP_INIT_MASK: Names = names!(
    IBV_QP_INIT_ATTR_PD IBV_QP_INIT_ATTR_XRCD IBV_QP_INIT_ATTR_CREATE_FLAGS
    IBV_QP_INIT_ATTR_MAX_TSO_HEADER IBV_QP_INIT_ATTR_IND_TABLE IBV_QP_INIT_ATTR_RX_HASH
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
);

pub(crate) const SEND_OPS: Names = names!(
    IBV_QP_EX_WITH_RDMA_WRITE IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM IBV_QP_EX_WITH_SEND
    IBV_QP_EX_WITH_SEND_WITH_IMM IBV_QP_EX_WITH_RDMA_READ IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD IBV_QP_EX_WITH_LOCAL_INV IBV_QP_EX_WITH_BIND_MW
    IBV_QP_EX_WITH_SEND_WITH_INV IBV_QP_EX_WITH_TSO
);

pub(crate) const WC_FLAGS: Names = names!(
    IBV_WC_EX_WITH_CVLAN IBV_WC_EX_WITH_FLOW_TAG IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
);

/// The opcodes of `ibv_post_send` that the device has.
pub(crate) const OPCODES: [(SendOpcode, &str); 10] = [
    (SendOpcode::SEND, "IBV_WR_SEND"),
    (SendOpcode::SEND_IMMEDIATE, "IBV_WR_SEND_WITH_IMM"),
    (SendOpcode::SEND_INVALIDATE, "IBV_WR_SEND_WITH_INV"),
    (SendOpcode::WRITE, "IBV_WR_RDMA_WRITE"),
    (SendOpcode::WRITE_IMMEDIATE, "IBV_WR_RDMA_WRITE_WITH_IMM"),
    (SendOpcode::READ, "IBV_WR_RDMA_READ"),
    (SendOpcode::COMPARE_SWAP, "IBV_WR_ATOMIC_CMP_AND_SWP"),
    (SendOpcode::FETCH_ADD, "IBV_WR_ATOMIC_FETCH_AND_ADD"),
    (SendOpcode::BIND, "IBV_WR_BIND_MW"),
    (SendOpcode::INVALIDATE, "IBV_WR_LOCAL_INV"),
];

pub(crate) const OTHER_OPCODES: Names = names!(IBV_WR_TSO IBV_WR_DRIVER1);

/// The name of a value, or else its number.
pub(crate) fn name(names: Names, value: u32) -> String {
    names
        .iter()
        .find(|known| known.0 == value)
        .map_or_else(|| value.to_string(), |known| known.1.into())
}

/// The names of the bits that are set, and then any other bits as a number.
pub(crate) fn bits(names: Names, value: impl Into<u64>) -> String {
    let mut rest = value.into();
    let mut parts = Vec::new();
    for &(bit, name) in names {
        parts.extend((rest & u64::from(bit) != 0).then(|| name.to_string()));
        rest &= !u64::from(bit);
    }
    parts.extend((rest != 0 || parts.is_empty()).then(|| format!("{rest:#x}")));
    parts.join("|")
}

pub(crate) fn errno(errno: Errno) -> String {
    name(ERRNOS, errno.0 as u32)
}

pub(crate) fn state(state: u32) -> String {
    let name = u8::try_from(state).ok().and_then(|state| QpState(state).name());
    name.map_or_else(|| state.to_string(), Into::into)
}

/// A `wr_id`, in hexadecimal if it looks like a pointer.
pub(crate) fn wr_id(id: u64) -> String {
    if id > u32::MAX.into() {
        format!("wr_id {id:#x}")
    } else {
        format!("wr_id {id}")
    }
}
