//! What mlx5's provider and a ConnectX make of the sizes and the attributes that a program asks for.

#![forbid(unsafe_code)]

use vhca_abi::{limits::LINE_BYTES, qp::Transport, queue::QpCapacity};

use crate::sys::ffi::c;

/// What mlx5 makes room for in each send WQE of a QP.
pub(crate) struct SendWqeRoom {
    /// The lines of the whole send queue.
    pub(crate) queue_lines: u64,
    /// The WRs that fit once that is rounded up to a power of two.
    pub(crate) wqes: u32,
    /// The inline bytes, which may be more than the program has asked for.
    pub(crate) inline: u32,
}

impl SendWqeRoom {
    /// `operations` are the QP's `send_ops_flags`, if it has those.
    pub(crate) fn of(transport: Transport, wanted: QpCapacity, operations: Option<u64>) -> Self {
        const SEGMENT: u64 = 16;
        const INLINE_HEADER: u64 = 4;
        let has = |flags: u32| operations.is_none_or(|all| all & u64::from(flags) != 0);
        let rdma = c::IBV_QP_EX_WITH_RDMA_WRITE
            | c::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | c::IBV_QP_EX_WITH_RDMA_READ;
        let atomics = c::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | c::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        let segments = match transport {
            Transport::UD => 4,
            _ if has(c::IBV_QP_EX_WITH_BIND_MW | c::IBV_QP_EX_WITH_LOCAL_INV) => 12,
            _ if has(atomics) => 3,
            _ if has(rdma) => 2,
            _ => 1,
        };
        let header = SEGMENT * (segments + u64::from(transport == Transport::XRC_INITIATOR));
        let data =
            (SEGMENT * u64::from(wanted.send_sges)).max(INLINE_HEADER + u64::from(wanted.inline));
        let lines = (header + data).div_ceil(LINE_BYTES as u64);
        let queue_lines = lines * u64::from(wanted.send_wqes);
        let wqes = if queue_lines == 0 { 0 } else { queue_lines.next_power_of_two() / lines };
        Self {
            queue_lines,
            wqes: u32::try_from(wqes).unwrap_or(u32::MAX),
            inline: u32::try_from(lines * LINE_BYTES as u64 - header - INLINE_HEADER)
                .unwrap_or(u32::MAX),
        }
    }
}

/// Drops the bits for which a card's fields have no room. Says what was dropped from each field.
macro_rules! cut {
    ($mistakes:ident, $($field:expr => $name:expr, $bits:literal;)+) => {$(
        let kept = $field & ((1 << $bits) - 1);
        if kept != $field {
            $mistakes.push(format!(
                "{} is {}, which does not fit its {} bits, and a ConnectX takes it for {kept}",
                $name, $field, $bits
            ));
            $field = kept;
        }
    )+};
}

/// Cuts the attributes that `mask` selects to size. Returns a sentence about each that has changed.
pub(crate) fn cut_qp_attr(attr: &mut c::ibv_qp_attr, mask: u32) -> Vec<String> {
    let mut mistakes = Vec::new();
    macro_rules! fields {
        ($($bit:ident: $field:ident, $bits:literal;)+) => {$(
            if mask & c::$bit != 0 {
                cut!(mistakes, attr.$field => stringify!($field), $bits;);
            }
        )+};
    }
    fields! {
        IBV_QP_DEST_QPN: dest_qp_num, 24;
        IBV_QP_RQ_PSN: rq_psn, 24;
        IBV_QP_SQ_PSN: sq_psn, 24;
        IBV_QP_TIMEOUT: timeout, 5;
        IBV_QP_ALT_PATH: alt_timeout, 5;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer, 5;
        IBV_QP_RETRY_CNT: retry_cnt, 3;
        IBV_QP_RNR_RETRY: rnr_retry, 3;
    }
    for (bit, vector) in
        [(c::IBV_QP_AV, &mut attr.ah_attr), (c::IBV_QP_ALT_PATH, &mut attr.alt_ah_attr)]
    {
        if mask & bit != 0 {
            mistakes.extend(cut_ah_attr(vector));
        }
    }
    mistakes
}

/// Cuts an address vector to size. Returns a sentence about each field that has changed.
pub(crate) fn cut_ah_attr(attr: &mut c::ibv_ah_attr) -> Vec<String> {
    let mut mistakes = Vec::new();
    cut!(mistakes, attr.sl => "sl", 4; attr.src_path_bits => "src_path_bits", 7;);
    if attr.is_global != 0 {
        cut!(mistakes, attr.grh.flow_label => "grh.flow_label", 20;);
    }
    mistakes
}
