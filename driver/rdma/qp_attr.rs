// SPDX-License-Identifier: GPL-2.0

//! The attributes of queue pairs.

use kernel::prelude::*;

use super::{bindings as c, Access};

/// A QP's state, as `enum ib_qp_state` numbers it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct QpState(pub(crate) u8);

/// A QP's transport.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum QpType {
    Subnet = c::IB_QPT_SMI,
    General = c::IB_QPT_GSI,
    Rc = c::IB_QPT_RC,
    Uc = c::IB_QPT_UC,
    Ud = c::IB_QPT_UD,
    XrcInitiator = c::IB_QPT_XRC_INI,
    XrcTarget = c::IB_QPT_XRC_TGT,
}

/// What a QP's queues hold.
#[derive(Clone, Copy)]
pub(crate) struct QpCapacity {
    pub(crate) send_wr: u32,
    pub(crate) recv_wr: u32,
    pub(crate) send_sge: u32,
    pub(crate) recv_sge: u32,
    pub(crate) inline_data: u32,
}

/// What a QP is created with.
#[derive(Clone, Copy)]
pub(crate) struct QpInit {
    pub(crate) kind: QpType,
    /// Only for a QP0 or a QP1.
    pub(crate) port: u8,
    pub(crate) capacity: QpCapacity,
    pub(crate) signal_all: bool,
}

/// The way to a peer.
#[derive(Clone, Copy)]
pub(crate) struct PathAttr {
    pub(crate) lid: u16,
    pub(crate) service_level: u8,
    pub(crate) static_rate: u8,
    pub(crate) source_bits: u8,
    pub(crate) global: Option<GlobalRoute>,
    /// On Ethernet the next hop, in place of the LID and the source bits.
    pub(crate) mac: Option<[u8; 6]>,
}

#[derive(Clone, Copy)]
pub(crate) struct GlobalRoute {
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u8,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
}

/// Declares [`QpAttr`], with the plain numbers that need no more than a range check.
macro_rules! qp_attr {
    ($($field:ident: $type:ty = $mask:ident,)+) => {
        /// A QP's attributes, under ib_core's names. In a change, those that stay are `None`.
        pub(crate) struct QpAttr {
            pub(crate) state: QpState,
            pub(crate) draining: bool,
            pub(crate) access: Option<Access>,
            pub(crate) path: Option<PathAttr>,
            pub(crate) alternate_path: Option<PathAttr>,
            $(pub(crate) $field: Option<$type>,)+
        }

        impl QpAttr {
            /// The change that `attr` and `mask` ask of a QP in the state `current`.
            pub(super) fn from_c(attr: &c::ib_qp_attr, mask: u32, kind: QpType, current: QpState) -> Result<Self> {
                let has = |bit| mask & bit != 0;
                Ok(Self {
                    state: next_state(attr, mask, kind, current)?,
                    draining: false,
                    access: has(c::IB_QP_ACCESS_FLAGS).then(|| Access::known_part(attr.qp_access_flags)),
                    path: has(c::IB_QP_AV).then(|| PathAttr::from_c(&attr.ah_attr)),
                    alternate_path: has(c::IB_QP_ALT_PATH).then(|| PathAttr::from_c(&attr.alt_ah_attr)),
                    $($field: has(c::$mask).then(|| <$type>::try_from(attr.$field)).transpose()?,)+
                })
            }

            pub(super) fn to_c(&self, init: &QpInit) -> c::ib_qp_attr {
                let port = self.port_num.unwrap_or_default();
                let alternate_port = self.alt_port_num.unwrap_or_default();
                c::ib_qp_attr {
                    qp_state: self.state.0.into(),
                    cur_qp_state: self.state.0.into(),
                    sq_draining: self.draining.into(),
                    cap: init.to_c().cap,
                    qp_access_flags: self.access.map_or(0, Access::to_c),
                    ah_attr: self.path.map(|path| path.to_c(port)).unwrap_or_default(),
                    alt_ah_attr: self.alternate_path.map(|path| path.to_c(alternate_port)).unwrap_or_default(),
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

/// Checks a change against ib_core's table, and against what [`QpAttr`] can express.
fn next_state(attr: &c::ib_qp_attr, mask: u32, kind: QpType, current: QpState) -> Result<QpState> {
    let has = |bit| mask & bit != 0;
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
    if !unsafe { c::ib_modify_qp_is_ok(current, next, kind as u32, mask) } {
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
        let kind = [Subnet, General, Rc, Uc, Ud, XrcInitiator, XrcTarget]
            .into_iter()
            .find(|&kind| kind as u32 == attr.qp_type);
        let kind = kind.filter(|_| attr.create_flags == 0).ok_or(EOPNOTSUPP)?;
        let capacity = QpCapacity {
            send_wr: attr.cap.max_send_wr,
            recv_wr: attr.cap.max_recv_wr,
            send_sge: attr.cap.max_send_sge,
            recv_sge: attr.cap.max_recv_sge,
            inline_data: attr.cap.max_inline_data,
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
            cap: c::ib_qp_cap {
                max_send_wr: self.capacity.send_wr,
                max_recv_wr: self.capacity.recv_wr,
                max_send_sge: self.capacity.send_sge,
                max_recv_sge: self.capacity.recv_sge,
                max_inline_data: self.capacity.inline_data,
                max_rdma_ctxs: 0,
            },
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

impl PathAttr {
    pub(super) fn from_c(attr: &c::rdma_ah_attr) -> Self {
        let global = (u32::from(attr.ah_flags) & c::IB_AH_GRH != 0).then_some(GlobalRoute {
            // SAFETY: Every member of the union is 16 plain bytes.
            gid: unsafe { attr.grh.dgid.raw },
            gid_index: attr.grh.sgid_index,
            flow_label: attr.grh.flow_label,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
        });
        // SAFETY: The union's members are plain bytes, and the type says which has been filled in.
        let (lid, source_bits, mac) = unsafe {
            match (attr.type_, &attr.__bindgen_anon_1) {
                (c::RDMA_AH_ATTR_TYPE_ROCE, link) => (0, 0, Some(link.roce.dmac)),
                (_, link) => (link.ib.dlid, link.ib.src_path_bits, None),
            }
        };
        Self {
            lid,
            source_bits,
            service_level: attr.sl,
            static_rate: attr.static_rate,
            global,
            mac,
        }
    }

    pub(super) fn to_c(self, port: u8) -> c::rdma_ah_attr {
        let mut attr = c::rdma_ah_attr {
            type_: c::RDMA_AH_ATTR_TYPE_IB,
            sl: self.service_level,
            static_rate: self.static_rate,
            port_num: port.into(),
            ..Default::default()
        };
        attr.__bindgen_anon_1.ib = c::ib_ah_attr {
            dlid: self.lid,
            src_path_bits: self.source_bits,
        };
        if let Some(dmac) = self.mac {
            attr.type_ = c::RDMA_AH_ATTR_TYPE_ROCE;
            attr.__bindgen_anon_1.roce = c::roce_ah_attr { dmac };
        }
        if let Some(route) = self.global {
            attr.ah_flags = c::IB_AH_GRH as u8;
            attr.grh.dgid.raw = route.gid;
            attr.grh.sgid_index = route.gid_index;
            attr.grh.flow_label = route.flow_label;
            attr.grh.hop_limit = route.hop_limit;
            attr.grh.traffic_class = route.traffic_class;
        }
        attr
    }
}
