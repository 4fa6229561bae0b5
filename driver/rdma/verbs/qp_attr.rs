// SPDX-License-Identifier: GPL-2.0

//! The attributes of queue pairs.

// The fields have the names and the meanings of `ib_verbs.h`.
#![allow(missing_docs)]

use kernel::prelude::*;

use crate::{attr::attributes, bindings as c, Access, AhAttr};

/// A QP's state, as `enum ib_qp_state` numbers it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct QpState(pub u8);

/// A QP's transport.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum QpType {
    Smi = c::IB_QPT_SMI,
    Gsi = c::IB_QPT_GSI,
    Rc = c::IB_QPT_RC,
    Uc = c::IB_QPT_UC,
    Ud = c::IB_QPT_UD,
    XrcInitiator = c::IB_QPT_XRC_INI,
    XrcTarget = c::IB_QPT_XRC_TGT,
}

attributes! {
    /// What a QP's work queues hold (`struct ib_qp_cap`).
    QpCapacity => ib_qp_cap {}
    copied { max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data: u32, }
}

/// What a QP is created with.
#[derive(Clone, Copy)]
pub struct QpInit {
    pub kind: QpType,
    /// Only an SMI or a GSI QP is created with a port.
    pub port: u8,
    pub capacity: QpCapacity,
    pub signal_all: bool,
}

/// Declares [`QpAttr`], with the plain numbers that need no more than a range check.
macro_rules! qp_attr {
    ($($field:ident: $type:ty = $mask:ident,)+) => {
        /// A QP's attributes, under ib_core's names. In a change, those that stay are `None`.
        pub struct QpAttr {
            pub state: QpState,
            pub draining: bool,
            pub access: Option<Access>,
            pub ah_attr: Option<AhAttr>,
            pub alt_ah_attr: Option<AhAttr>,
            $(pub $field: Option<$type>,)+
        }

        impl QpAttr {
            /// Returns the change that `attr` and `mask` ask of a QP in the state `current`.
            pub(super) fn from_c(attr: &c::ib_qp_attr, mask: u32, kind: Option<QpType>, current: QpState) -> Result<Self> {
                let has = |bit| mask & bit != 0;
                Ok(Self {
                    state: next_state(attr, mask, kind, current)?,
                    draining: false,
                    access: has(c::IB_QP_ACCESS_FLAGS).then(|| Access::known_part(attr.qp_access_flags)),
                    ah_attr: has(c::IB_QP_AV).then(|| AhAttr::from_c(&attr.ah_attr)),
                    alt_ah_attr: has(c::IB_QP_ALT_PATH).then(|| AhAttr::from_c(&attr.alt_ah_attr)),
                    $($field: has(c::$mask).then(|| <$type>::try_from(attr.$field)).transpose()?,)+
                })
            }

            /// Returns the change that only moves a QP to the error state.
            pub(super) fn to_error() -> Self {
                Self {
                    state: QpState(c::IB_QPS_ERR as u8),
                    draining: false,
                    access: None,
                    ah_attr: None,
                    alt_ah_attr: None,
                    $($field: None,)+
                }
            }

            pub(super) fn to_c(&self, init: &QpInit) -> c::ib_qp_attr {
                let port = self.port_num.unwrap_or_default();
                let alternate_port = self.alt_port_num.unwrap_or_default();
                c::ib_qp_attr {
                    qp_state: self.state.0.into(),
                    cur_qp_state: self.state.0.into(),
                    sq_draining: self.draining.into(),
                    cap: init.capacity.copied_to_c(),
                    qp_access_flags: self.access.map_or(0, Access::to_c),
                    ah_attr: self.ah_attr.map(|path| path.to_c(port)).unwrap_or_default(),
                    alt_ah_attr: self.alt_ah_attr.map(|path| path.to_c(alternate_port)).unwrap_or_default(),
                    $($field: self.$field.unwrap_or_default().into(),)+
                    ..Default::default()
                }
            }
        }
    };
}

qp_attr! {
    pkey_index: u16 = IB_QP_PKEY_INDEX,
    port_num: u8 = IB_QP_PORT,
    qkey: u32 = IB_QP_QKEY,
    path_mtu: u8 = IB_QP_PATH_MTU,
    dest_qp_num: u32 = IB_QP_DEST_QPN,
    rq_psn: u32 = IB_QP_RQ_PSN,
    sq_psn: u32 = IB_QP_SQ_PSN,
    max_dest_rd_atomic: u8 = IB_QP_MAX_DEST_RD_ATOMIC,
    max_rd_atomic: u8 = IB_QP_MAX_QP_RD_ATOMIC,
    min_rnr_timer: u8 = IB_QP_MIN_RNR_TIMER,
    timeout: u8 = IB_QP_TIMEOUT,
    retry_cnt: u8 = IB_QP_RETRY_CNT,
    rnr_retry: u8 = IB_QP_RNR_RETRY,
    en_sqd_async_notify: u8 = IB_QP_EN_SQD_ASYNC_NOTIFY,
    path_mig_state: u8 = IB_QP_PATH_MIG_STATE,
    alt_port_num: u8 = IB_QP_ALT_PATH,
    alt_pkey_index: u16 = IB_QP_ALT_PATH,
    alt_timeout: u8 = IB_QP_ALT_PATH,
}

/// Checks a change against ib_core's table for `kind`, if any, and against what [`QpAttr`] can express.
fn next_state(
    attr: &c::ib_qp_attr,
    mask: u32,
    kind: Option<QpType>,
    current: QpState,
) -> Result<QpState> {
    let has = |bit| mask & bit != 0;
    if has(c::IB_QP_ACCESS_FLAGS) && attr.qp_access_flags as u32 & !c::IB_ACCESS_SUPPORTED != 0 {
        return Err(EOPNOTSUPP);
    }
    let current = u32::from(current.0);
    let next = if has(c::IB_QP_STATE) {
        attr.qp_state
    } else {
        current
    };
    if current.max(next) > c::IB_QPS_ERR
        || (has(c::IB_QP_CUR_STATE) && attr.cur_qp_state != current)
    {
        return Err(EINVAL);
    }
    // SAFETY: Both states and the type are within the table that the function indexes with them.
    let is_ok = |kind| unsafe { c::ib_modify_qp_is_ok(current, next, kind as u32, mask) };
    if !kind.is_none_or(is_ok) {
        return Err(EINVAL);
    }
    if has(c::IB_QP_RATE_LIMIT) {
        return Err(EOPNOTSUPP);
    }
    Ok(QpState(next as u8))
}

impl QpInit {
    /// Fails for a type that [`QpType`] lacks, and for any flag.
    pub(super) fn from_c(attr: &c::ib_qp_init_attr) -> Result<Self> {
        use QpType::*;
        let kind = [Smi, Gsi, Rc, Uc, Ud, XrcInitiator, XrcTarget]
            .into_iter()
            .find(|&kind| kind as u32 == attr.qp_type);
        let kind = kind.filter(|_| attr.create_flags == 0).ok_or(EOPNOTSUPP)?;
        let capacity = QpCapacity {
            max_send_wr: attr.cap.max_send_wr,
            max_recv_wr: attr.cap.max_recv_wr,
            max_send_sge: attr.cap.max_send_sge,
            max_recv_sge: attr.cap.max_recv_sge,
            max_inline_data: attr.cap.max_inline_data,
        };
        Ok(Self {
            kind,
            port: attr.port_num as u8,
            capacity,
            signal_all: attr.sq_sig_type == c::IB_SIGNAL_ALL_WR,
        })
    }

    pub(super) fn to_c(self) -> c::ib_qp_init_attr {
        c::ib_qp_init_attr {
            cap: self.capacity.copied_to_c(),
            sq_sig_type: if self.signal_all {
                c::IB_SIGNAL_ALL_WR
            } else {
                c::IB_SIGNAL_REQ_WR
            },
            qp_type: self.kind as u32,
            ..Default::default()
        }
    }
}
