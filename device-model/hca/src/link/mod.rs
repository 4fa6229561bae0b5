//! The way to the link: which QP sends next, and the packets that it sends.

pub(crate) mod batch;
pub(crate) mod quantum;
pub(crate) mod scheduler;
