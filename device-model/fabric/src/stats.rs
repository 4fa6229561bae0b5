//! A snapshot of a fabric's counters, in the shape of the `--stats` file.

use serde::Serialize;
use vhca_hca::{Config, Counters};

use crate::SwitchCounters;

/// Every counter of a fabric.
#[derive(Clone, Debug, Serialize)]
pub struct Stats {
    /// The version of this format. Fields are added without changing it.
    pub version: u32,
    /// The HCAs, in the order of their nodes.
    pub hcas: Vec<HcaStats>,
    /// The switches.
    pub switches: Vec<SwitchCounters>,
}

/// One HCA's identity and counters.
#[derive(Clone, Debug, Serialize)]
pub struct HcaStats {
    /// Its GUID, in hexadecimal.
    pub guid: String,
    /// Its LID.
    pub lid: u16,
    /// Its counters.
    #[serde(flatten)]
    pub counters: Counters,
}

impl Stats {
    pub(crate) fn new(hcas: Vec<HcaStats>, switch: SwitchCounters) -> Self {
        Self { version: 1, hcas, switches: vec![switch] }
    }
}

impl HcaStats {
    pub(crate) fn new(config: &Config, counters: &Counters) -> Self {
        Self {
            guid: format!("{:#018x}", config.guid),
            lid: config.lid.0,
            counters: counters.clone(),
        }
    }
}
