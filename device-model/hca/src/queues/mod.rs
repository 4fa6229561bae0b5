//! The queues and tables that QPs share.

pub(crate) mod cq;
pub(crate) mod multicast;
pub(crate) mod srq;
pub(crate) mod tag_list;
pub(crate) mod wqe_cache;
