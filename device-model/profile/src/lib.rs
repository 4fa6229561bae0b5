//! A profile describes a card and its host.
//!
//! The device takes its caches, its limits and its link's name from one, and runs as fast as ever.
//! Only the timing model uses the costs.

#![forbid(unsafe_code)]

mod file;
mod keys;

use vhca_abi::command::{Behaviour, Features};
use vhca_format::FileError;
use vhca_hca::{CacheSizes, Config, PcieHeaders, PcieLink};
use vhca_management::Speed;

pub use self::{
    file::MAX_FILE_BYTES,
    keys::{Atomics, Caches, Cpu, KEYS, Key, Limits, Link, Pcie, Profile, Uars, Units},
};

/// The profiles that come with vhca, by name.
pub const SHIPPED: [(&str, &str); 5] = [
    ("cx3", include_str!("../../../qemu-config/profiles/cx3.toml")),
    ("cib", include_str!("../../../qemu-config/profiles/cib.toml")),
    ("cx5", include_str!("../../../qemu-config/profiles/cx5.toml")),
    ("cx6", include_str!("../../../qemu-config/profiles/cx6.toml")),
    ("cx7", include_str!("../../../qemu-config/profiles/cx7.toml")),
];

impl Profile {
    /// The shipped profile of this name, or the plain device for `default`.
    pub fn named(name: &str) -> Option<Self> {
        let shipped = |name| {
            let (_, text) = SHIPPED.iter().find(|shipped| shipped.0 == name)?;
            file::read(text.as_bytes(), || Some(Self::blank())).ok()
        };
        if name != "default" {
            return shipped(name);
        }
        // The plain device has no costs, but a profile that is built on it may be timed.
        let Self { link, caches, .. } = shipped("cib")?;
        let Caches { miss_ns, context_bytes, .. } = caches;
        Some(Self {
            link: Link { ports: 1, gbps: 100, ..link },
            caches: Caches { miss_ns, context_bytes, ..Self::blank().caches },
            assumed: keys::ALL_KEYS,
            ..shipped("cib")?
        })
    }

    /// The names that [`Profile::named`] knows, for a message.
    pub fn names() -> String {
        format!("{} and default", SHIPPED.map(|(name, _)| name).join(", "))
    }

    /// Reads a profile's file.
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        file::read(bytes, || Self::named("default"))
    }

    /// The device that it describes.
    pub fn config(&self) -> Config {
        let Self { caches, limits, .. } = self;
        Config {
            caches: CacheSizes {
                qps: caches.qps as usize,
                cqs: caches.cqs as usize,
                srqs: caches.srqs as usize,
                keys: caches.keys as usize,
                translations: caches.translations as usize,
                wqe_lines: caches.wqe_lines as usize,
            },
            limits: vhca_hca::Limits {
                queue_wqes: limits.queue_depth,
                cq_entries: limits.cq_entries,
                sges: limits.gather_entries,
                inline: limits.inline_bytes,
                reads: limits.reads as u8,
                features: Features::ATOMICS.when(limits.atomics)
                    | Features::SHARED_QUEUES.when(limits.shared_queues),
                behaviour: if limits.connectx { Behaviour::CONNECTX } else { Behaviour::STRICT },
            },
            pcie: PcieHeaders::of_generation(self.pcie.generation),
            pcie_link: PcieLink {
                generation: self.pcie.generation as u8,
                lanes: self.pcie.lanes as u8,
            },
            ..Config::default()
        }
    }

    /// Gives every cache one size.
    pub fn set_caches(&mut self, size: vhca_hca::CacheSize) {
        let Caches { qps, cqs, srqs, keys, translations, wqe_lines, .. } = &mut self.caches;
        for entries in [qps, cqs, srqs, keys, translations, wqe_lines] {
            *entries = size.entries() as u32;
        }
    }

    /// The plain device's caches and limits, and zero for all else.
    fn blank() -> Self {
        let vhca_hca::Limits { queue_wqes, cq_entries, sges, inline, reads, .. } =
            Default::default();
        let limits = Limits {
            queue_depth: queue_wqes,
            cq_entries,
            gather_entries: sges,
            inline_bytes: inline,
            reads: reads.into(),
            atomics: true,
            shared_queues: true,
            connectx: false,
        };
        let mut profile = Self { limits, ..Self::zero() };
        profile.set_caches(Default::default());
        profile
    }
}

impl Link {
    /// What a port calls itself: the link of this rate or, if none has it, the fastest 4X link below it.
    pub fn reported(&self) -> vhca_management::Link {
        vhca_management::Link::of_rate(self.gbps).unwrap_or_else(|| {
            let below = Speed::ALL
                .into_iter()
                .rfind(|&it| it != Speed::Fdr10 && it.nominal_gbps() <= self.gbps);
            vhca_management::Link { speed: below.unwrap_or(Speed::Sdr), ..Default::default() }
        })
    }

    /// Says which rate a port reports, if no link has this one.
    pub fn inexact_rate(&self) -> Option<u32> {
        let is_inexact = vhca_management::Link::of_rate(self.gbps).is_none();
        is_inexact.then(|| self.reported().speed.nominal_gbps())
    }

    /// What all ports carry each way. The nominal rates of QDR and FDR count the line code's bits
    /// too, and those of EDR, later links and Ethernet do not.
    pub fn bytes_per_ns(&self, is_roce: bool) -> f64 {
        let encoding = match self.gbps {
            _ if is_roce => 1.0,
            25 | 50 | 100.. => 1.0,
            ..=40 => 8.0 / 10.0,
            _ => 64.0 / 66.0,
        };
        f64::from(self.ports * self.gbps) * encoding / 8.0
    }
}

impl Pcie {
    /// What all lanes carry each way.
    pub fn bytes_per_ns(&self) -> f64 {
        let lane = match self.generation {
            generation @ ..3 => 0.25 * f64::from(generation),
            generation => f64::from(1 << (generation - 3)) * 128.0 / 130.0,
        };
        lane * f64::from(self.lanes)
    }
}
