//! Why the kernel or the device refuses `ibv_modify_qp`.

use super::{
    address,
    names::{bits, name, state, QP_MASK, QP_TYPES},
    out_of_range,
};
use crate::sys::{
    device::Device,
    ffi::{c, Errno},
};

const STATES: [u32; 7] = [
    c::IBV_QPS_RESET,
    c::IBV_QPS_INIT,
    c::IBV_QPS_RTR,
    c::IBV_QPS_RTS,
    c::IBV_QPS_SQD,
    c::IBV_QPS_SQE,
    c::IBV_QPS_ERR,
];
const RIGHTS: u32 = c::IBV_QP_ACCESS_FLAGS | c::IBV_QP_QKEY;
const BINDING: u32 = RIGHTS | c::IBV_QP_PKEY_INDEX | c::IBV_QP_PORT;
const PEER: u32 = c::IBV_QP_AV | c::IBV_QP_PATH_MTU | c::IBV_QP_DEST_QPN | c::IBV_QP_RQ_PSN;
const REQUESTER: u32 = c::IBV_QP_RETRY_CNT | c::IBV_QP_RNR_RETRY | c::IBV_QP_MAX_QP_RD_ATOMIC;
const RESPONDER: u32 = c::IBV_QP_MAX_DEST_RD_ATOMIC | c::IBV_QP_MIN_RNR_TIMER;
const MIGRATION: u32 = c::IBV_QP_ALT_PATH | c::IBV_QP_PATH_MIG_STATE;

/// A call of `ibv_modify_qp`, and the QP as it is.
pub(crate) struct Change<'a> {
    pub(crate) qp_type: u32,
    pub(crate) current: &'a c::ibv_qp_attr,
    pub(crate) new: &'a c::ibv_qp_attr,
    pub(crate) mask: u32,
}

impl Change<'_> {
    pub(crate) fn states(&self) -> [u32; 2] {
        let from = self.current.qp_state;
        [from, if self.has(c::IBV_QP_STATE) { self.new.qp_state } else { from }]
    }

    pub(crate) fn explain(&self, device: Device<'_>, errno: Errno) -> Option<String> {
        if errno == Errno::IO {
            return None;
        }
        if device.is_iwarp() {
            return self.explain_on_iwarp(device);
        }
        self.explain_mask()
            .or_else(|| self.explain_paths(device, errno))
            .or_else(|| self.explain_values(device, errno))
    }

    fn has(&self, bit: u32) -> bool {
        self.mask & bit != 0
    }

    fn explain_on_iwarp(&self, device: Device<'_>) -> Option<String> {
        let port = || {
            self.has(c::IBV_QP_PORT)
                .then(|| address::port(device, "port_num", self.new.port_num))?
        };
        port().or_else(|| match self.states() {
            [c::IBV_QPS_RTS | c::IBV_QPS_ERR, c::IBV_QPS_INIT | c::IBV_QPS_RTR] => {
                Some("an iWARP QP that has been connected must go to RESET first".into())
            }
            [_, c::IBV_QPS_RTS] | [_, c::IBV_QPS_RTR] => Some(
                "iWARP connects only through rdma_cm, and not by LIDs, GIDs and QP numbers as InfiniBand can; perftest needs -R".into(),
            ),
            _ => None,
        })
    }

    fn explain_mask(&self) -> Option<String> {
        let [from, to] = self.states();
        let Some((required, optional)) = transition(from, to, self.qp_type) else {
            let next =
                STATES.into_iter().filter(|&to| transition(from, to, self.qp_type).is_some());
            let next = next.map(state).collect::<Vec<_>>().join(", ");
            return Some(match self.has(c::IBV_QP_STATE) {
                true => format!(
                    "qp_state is {}, and from {} a QP can go only to {next}",
                    state(to),
                    state(from)
                ),
                false => format!(
                    "attr_mask lacks IBV_QP_STATE, and from {} a QP must go to one of {next}",
                    state(from)
                ),
            });
        };
        // ib_core drops the attributes of the role that an XRC QP does not have.
        let ignored = match self.qp_type {
            c::IBV_QPT_XRC_SEND => RESPONDER,
            c::IBV_QPT_XRC_RECV => REQUESTER,
            _ => 0,
        };
        let allowed = required | optional | c::IBV_QP_STATE;
        let (lacking, extra) = (required & !self.mask, self.mask & !(allowed | ignored));
        if lacking != 0 {
            return Some(format!("attr_mask lacks {}", bits(QP_MASK, lacking)));
        }
        if extra != 0 {
            return Some(format!(
                "attr_mask has {}, and for {} this change allows only {}",
                bits(QP_MASK, extra),
                name(QP_TYPES, self.qp_type),
                bits(QP_MASK, allowed)
            ));
        }
        let assumed = self.new.cur_qp_state;
        (self.has(c::IBV_QP_CUR_STATE) && assumed != from).then(|| {
            format!("cur_qp_state is {}, and the QP is in {}", state(assumed), state(from))
        })
    }

    fn explain_paths(&self, device: Device<'_>, errno: Errno) -> Option<String> {
        let new = self.new;
        let port = if self.has(c::IBV_QP_PORT) { new.port_num } else { self.current.port_num };
        let same = |field: &str, value: u8, other: &str, other_value: u8| {
            (value != other_value)
                .then(|| format!("{field} is {value}, and {other} is {other_value}"))
        };
        let primary = || {
            address::vector(device, "ah_attr.", &new.ah_attr, errno)
                .or_else(|| same("ah_attr.port_num", new.ah_attr.port_num, "the QP's port", port))
        };
        let alternate = || {
            let is_roce = u32::from(device.port(1)?.link_layer) == c::IBV_LINK_LAYER_ETHERNET;
            is_roce
                .then(|| "attr_mask has IBV_QP_ALT_PATH, and RoCE has no alternate paths".into())
                .or_else(|| address::port(device, "alt_port_num", new.alt_port_num))
                .or_else(|| address::vector(device, "alt_ah_attr.", &new.alt_ah_attr, errno))
                .or_else(|| {
                    same(
                        "alt_ah_attr.port_num",
                        new.alt_ah_attr.port_num,
                        "alt_port_num",
                        new.alt_port_num,
                    )
                })
        };
        self.has(c::IBV_QP_PORT)
            .then(|| address::port(device, "port_num", new.port_num))
            .flatten()
            .or_else(|| self.has(c::IBV_QP_AV).then(primary)?)
            .or_else(|| self.has(c::IBV_QP_ALT_PATH).then(alternate)?)
    }

    fn explain_values(&self, device: Device<'_>, errno: Errno) -> Option<String> {
        let new = self.new;
        if self.has(c::IBV_QP_QKEY) && new.qkey >> 31 != 0 && errno.0 as u32 == c::EPERM {
            return Some(format!(
                "qkey is {:#x}, and a Q_Key with its top bit set needs CAP_NET_RAW",
                new.qkey
            ));
        }
        if self.has(c::IBV_QP_PATH_MTU)
            && !(c::IBV_MTU_256..=c::IBV_MTU_4096).contains(&new.path_mtu)
        {
            return Some(format!(
                "path_mtu is {}, and must be an enum ibv_mtu, from IBV_MTU_256 (1) to IBV_MTU_4096 (5)",
                new.path_mtu
            ));
        }
        let limits = device.limits()?.orig_attr;
        let last_pkey = i64::from(limits.max_pkeys) - 1;
        let ranges: [(u32, &str, u32, i64); 11] = [
            (c::IBV_QP_PKEY_INDEX, "pkey_index", new.pkey_index.into(), last_pkey),
            (c::IBV_QP_DEST_QPN, "dest_qp_num", new.dest_qp_num, 0xff_ffff),
            (
                c::IBV_QP_MAX_DEST_RD_ATOMIC,
                "max_dest_rd_atomic",
                new.max_dest_rd_atomic.into(),
                limits.max_qp_rd_atom.into(),
            ),
            (c::IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", new.min_rnr_timer.into(), 31),
            (c::IBV_QP_TIMEOUT, "timeout", new.timeout.into(), 31),
            (c::IBV_QP_RETRY_CNT, "retry_cnt", new.retry_cnt.into(), 7),
            (c::IBV_QP_RNR_RETRY, "rnr_retry", new.rnr_retry.into(), 7),
            (
                c::IBV_QP_PATH_MIG_STATE,
                "path_mig_state",
                new.path_mig_state,
                c::IBV_MIG_ARMED.into(),
            ),
            (c::IBV_QP_ALT_PATH, "alt_pkey_index", new.alt_pkey_index.into(), last_pkey),
            (c::IBV_QP_ALT_PATH, "alt_timeout", new.alt_timeout.into(), 31),
            (
                c::IBV_QP_MAX_QP_RD_ATOMIC,
                "max_rd_atomic",
                new.max_rd_atomic.into(),
                limits.max_qp_init_rd_atom.into(),
            ),
        ];
        let mut given = ranges.into_iter().filter(|range| self.has(range.0));
        given.find_map(|(_, field, value, most)| out_of_range(field, value, 0..=most))
    }
}

/// The attributes that a transition requires, and the others that it allows, as ib_core has them.
fn transition(from: u32, to: u32, qp_type: u32) -> Option<(u32, u32)> {
    use c::{
        IBV_QPS_ERR as ERR, IBV_QPS_INIT as INIT, IBV_QPS_RESET as RESET, IBV_QPS_RTR as RTR,
        IBV_QPS_RTS as RTS, IBV_QPS_SQD as SQD, IBV_QPS_SQE as SQE,
    };
    let unreliable = matches!(qp_type, c::IBV_QPT_UC | c::IBV_QPT_UD);
    let sending = c::IBV_QP_CUR_STATE | RIGHTS | c::IBV_QP_MIN_RNR_TIMER | MIGRATION;
    let retries = REQUESTER | c::IBV_QP_TIMEOUT;
    let (required, optional) = match (from, to) {
        (RESET, ERR) => return None,
        (_, RESET | ERR) => (0, 0),
        (RESET, INIT) => (BINDING, 0),
        (INIT, INIT) => (0, BINDING),
        (INIT, RTR) => (PEER | RESPONDER, RIGHTS | c::IBV_QP_PKEY_INDEX | c::IBV_QP_ALT_PATH),
        (RTR, RTS) => (c::IBV_QP_SQ_PSN | retries, sending),
        (RTS | SQD, RTS) => (0, sending),
        (SQE, RTS) => (0, c::IBV_QP_CUR_STATE | RIGHTS),
        (RTS, SQD) => (0, c::IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (SQD, SQD) if unreliable => (0, RIGHTS | c::IBV_QP_PKEY_INDEX | c::IBV_QP_AV | MIGRATION),
        (SQD, SQD) => (0, BINDING | c::IBV_QP_AV | retries | RESPONDER | MIGRATION),
        _ => return None,
    };
    let lacks = match qp_type {
        c::IBV_QPT_UD => c::IBV_QP_ACCESS_FLAGS | PEER | MIGRATION | retries | RESPONDER,
        c::IBV_QPT_UC => c::IBV_QP_QKEY | retries | RESPONDER,
        c::IBV_QPT_XRC_SEND => c::IBV_QP_QKEY | RESPONDER,
        c::IBV_QPT_XRC_RECV => c::IBV_QP_QKEY | REQUESTER,
        _ => c::IBV_QP_QKEY,
    };
    Some((required & !lacks, optional & !lacks))
}
