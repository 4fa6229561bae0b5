//! ICM: the guest memory that holds the QP, CQ, SRQ and mkey contexts, and its on-chip caches.

pub(crate) mod directory;
pub(crate) mod table;
