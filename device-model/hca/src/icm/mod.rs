//! ICM: the guest memory that holds the QP, CQ, SRQ and mkey contexts, and its on-chip caches.

mod directory;
mod table;

pub(crate) use self::directory::{Directory, Lookup};
pub use self::table::{IcmContext, IcmTable};
