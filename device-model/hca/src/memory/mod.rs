//! Memory protection and translation: MRs, MWs, the MTT and ODP.
//!
//! Every byte of payload passes two steps. [`access`] checks its lkey or rkey against the mkey
//! context, and [`mtt`] translates its address. [`transfer`] does both, and moves the data.

mod access;
mod late_payload;
mod mkey;
mod mtt;
mod mw;
mod odp;
mod peek;
mod recent_page;
mod transfer;
mod walk;

pub(crate) use self::{
    access::{AccessError, KeyCheck, SgList},
    mkey::MAX_MR_BYTES,
    mtt::{Extent, Mtt},
    mw::{Binder, MwError},
    odp::{Stage, Verdict},
    recent_page::RecentPage,
    walk::Walk,
};
use self::{late_payload::LatePayload, odp::Odp};
pub use self::{mkey::MkeyContext, mtt::Buffer};
use crate::{config::CacheSizes, icm::IcmTable};

/// The units that every access to registered memory goes through.
pub(crate) struct Memory {
    /// The contexts of MRs and MWs, by the index in their lkey and rkey.
    pub(crate) mkeys: IcmTable<MkeyContext>,
    pub(crate) mtt: Mtt,
    pub(crate) odp: Odp,
    pub(crate) late: LatePayload,
}

impl Memory {
    pub(crate) fn new(caches: &CacheSizes) -> Self {
        Self {
            mkeys: IcmTable::new(caches.keys),
            mtt: Mtt::new(caches.translations),
            odp: Odp::default(),
            late: LatePayload::default(),
        }
    }
}
