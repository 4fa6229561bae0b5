//! Which of the device's limits a new queue is past.

use super::out_of_range;
use crate::sys::{device::Device, ffi::c};

pub(crate) fn qp(device: Device<'_>, cap: &c::ibv_qp_cap, max_inline: u32) -> Option<String> {
    let limits = device.limits()?.orig_attr;
    let [wrs, sges] = [limits.max_qp_wr, limits.max_sge].map(i64::from);
    out_of_range("cap.max_send_wr", cap.max_send_wr, 0..=wrs)
        .or_else(|| out_of_range("cap.max_recv_wr", cap.max_recv_wr, 0..=wrs))
        .or_else(|| out_of_range("cap.max_send_sge", cap.max_send_sge, 0..=sges))
        .or_else(|| out_of_range("cap.max_recv_sge", cap.max_recv_sge, 0..=sges))
        .or_else(|| out_of_range("cap.max_inline_data", cap.max_inline_data, 0..=max_inline.into()))
}

pub(crate) fn cq(device: Device<'_>, entries: u32, vector: u32) -> Option<String> {
    let last_vector = i64::from(device.completion_vectors()) - 1;
    out_of_range("cqe", entries as i32, 1..=device.limits()?.orig_attr.max_cqe.into())
        .or_else(|| out_of_range("comp_vector", vector as i32, 0..=last_vector))
}

pub(crate) fn moderation(device: Device<'_>, attr: &c::ibv_modify_cq_attr) -> Option<String> {
    let limits = device.limits()?.cq_mod_caps;
    let mask = attr.attr_mask;
    if mask != c::IBV_CQ_ATTR_MODERATE {
        return Some(format!("attr_mask is {mask:#x}, and only IBV_CQ_ATTR_MODERATE is allowed"));
    }
    out_of_range("moderate.cq_count", attr.moderate.cq_count, 0..=limits.max_cq_count.into())
        .or_else(|| {
            out_of_range(
                "moderate.cq_period",
                attr.moderate.cq_period,
                0..=limits.max_cq_period.into(),
            )
        })
}

pub(crate) fn srq(device: Device<'_>, wrs: u32, sges: u32) -> Option<String> {
    let limits = device.limits().map(|all| all.orig_attr).filter(|limits| limits.max_srq > 0)?;
    out_of_range("max_wr", wrs, 1..=limits.max_srq_wr.into())
        .or_else(|| out_of_range("max_sge", sges, 0..=limits.max_srq_sge.into()))
}

pub(crate) fn tags(device: Device<'_>, cap: c::ibv_tm_cap) -> Option<String> {
    let limits = device.limits()?.tm_caps;
    out_of_range("tm_cap.max_num_tags", cap.max_num_tags, 1..=limits.max_num_tags.into())
        .or_else(|| out_of_range("tm_cap.max_ops", cap.max_ops, 0..=limits.max_ops.into()))
}

pub(crate) fn device_memory(device: Device<'_>, length: usize) -> Option<String> {
    let length = i64::try_from(length).unwrap_or(i64::MAX);
    out_of_range("length", length, 1..=device.limits()?.max_dm_size as i64)
}
