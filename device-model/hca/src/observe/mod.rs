//! What watches the HCA.

pub(crate) mod counters;
pub(crate) mod error_log;
pub(crate) mod pcie;
pub(crate) mod qp_counters;
pub(crate) mod recording;
pub(crate) mod trace;
