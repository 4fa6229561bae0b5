//! Memory protection and translation: MRs, MWs, the MTT and ODP.
//!
//! Every byte of payload passes two steps. [`access`] checks its lkey or rkey against the mkey
//! context, and [`mtt`] translates its address. [`transfer`] does both, and moves the data.

pub(crate) mod access;
pub(crate) mod mkey;
pub(crate) mod mtt;
pub(crate) mod mw;
pub(crate) mod odp;
mod transfer;

use self::{mkey::MkeyContext, mtt::Mtt, odp::Odp};
use crate::{config::CacheSizes, icm::table::IcmTable};

/// The units that every access to registered memory goes through.
pub(crate) struct Memory {
    /// The contexts of MRs and MWs, by the index in their lkey and rkey.
    pub(crate) mkeys: IcmTable<MkeyContext>,
    pub(crate) mtt: Mtt,
    pub(crate) odp: Odp,
}

impl Memory {
    pub(crate) fn new(caches: &CacheSizes) -> Self {
        Self {
            mkeys: IcmTable::new(caches.keys),
            mtt: Mtt::new(caches.translations),
            odp: Odp::default(),
        }
    }
}
