//! What a profile says, and the values that each key may have.

use std::ops::RangeInclusive;

use vhca_abi::limits::{MAX_CQ_ENTRIES, MAX_INLINE, MAX_QUEUE_WQES, MAX_READS, MAX_SGE};
use vhca_hca::CacheSize;

const MAX_ENTRIES: u32 = CacheSize::MAX as u32;
const MAX_NS: u32 = 100_000;
pub(crate) const ALL_KEYS: u64 = (1 << KEYS.len()) - 1;

/// One key of a profile.
pub struct Key {
    /// The key's table and name, as in `pcie.lanes`.
    pub name: &'static str,
    /// What the key stands for.
    pub meaning: &'static str,
    rule: Rule,
    load: fn(&Profile) -> u32,
    store: fn(&mut Profile, u32),
}

enum Rule {
    Number(RangeInclusive<u32>),
    PowerOfTwo(RangeInclusive<u32>),
    Switch,
}

/// The type of a field. A switch is stored from 0 or 1.
trait Field {
    fn of(value: u32) -> Self;
}

impl Field for u32 {
    fn of(value: u32) -> Self {
        value
    }
}

impl Field for bool {
    fn of(value: u32) -> Self {
        value != 0
    }
}

macro_rules! profile {
    ($(
        #[doc = $doc:literal]
        $table:ident: $Table:ident { $(#[doc = $meaning:literal] $key:ident: $type:ty = $rule:expr,)+ }
    )+) => {
        /// A card and its host.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Profile {
            $(#[doc = $doc] pub $table: $Table,)+
            /// A bit for each of [`KEYS`] whose value no measurement of this card supports.
            pub(crate) assumed: u64,
        }

        impl Profile {
            pub(crate) fn zero() -> Self {
                Self { $($table: $Table { $($key: Field::of(0),)+ },)+ assumed: ALL_KEYS }
            }
        }

        $(
            #[doc = $doc]
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $Table { $(#[doc = $meaning] pub $key: $type,)+ }
        )+

        /// Every key.
        pub const KEYS: &[Key] = &[$($(Key {
            name: concat!(stringify!($table), ".", stringify!($key)),
            meaning: $meaning.trim_ascii(),
            rule: { use Rule::*; $rule },
            load: |profile| profile.$table.$key.into(),
            store: |profile, value| profile.$table.$key = Field::of(value),
        },)+)+];
    };
}

profile! {
    /// The network.
    link: Link {
        /// The ports, which share the traffic.
        ports: u32 = Number(1..=8),
        /// Each port's nominal rate, in Gb/s.
        gbps: u32 = Number(1..=1600),
        /// A packet's time from one card to another, apart from its length.
        latency_ns: u32 = Number(0..=MAX_NS),
        /// What RoCE adds to that time.
        roce_ns: u32 = Number(0..=MAX_NS),
    }
    /// The bus.
    pcie: Pcie {
        /// The generation, which decides a lane's rate and the size of headers.
        generation: u32 = Number(1..=5),
        /// The lanes.
        lanes: u32 = Number(1..=32),
        /// The time of a small DMA read. A write takes half of it.
        round_trip_ns: u32 = Number(1..=MAX_NS),
    }
    /// The processing units.
    units: Units {
        /// The processing units. One serves each QP.
        count: u32 = Number(1..=1024),
        /// A unit's time to make a request's first packet.
        send_ns: u32 = Number(1..=MAX_NS),
        /// A unit's time to take a message's first packet, or an ACK.
        receive_ns: u32 = Number(1..=MAX_NS),
        /// A unit's further time for each DMA of payload, and for each CQE.
        dma_ns: u32 = Number(0..=MAX_NS),
        /// The reads of WQEs and of the MTT for which a unit can wait at once.
        overlap: u32 = Number(1..=1024),
        /// The most bytes of one QP's READ responses that a responder fetches in a PCIe round trip.
        read_bytes: u32 = Number(256..=1 << 24),
    }
    /// The doorbell registers of a verbs context, which its QPs get in the order of their creation.
    uars: Uars {
        /// The QPs of a context that get a doorbell register to themselves.
        own: u32 = Number(0..=1024),
        /// The doorbell registers, each with a lock, that its other QPs get in turn.
        shared: u32 = Number(1..=1024),
    }
    /// Atomics at the responder.
    atomics: Atomics {
        /// The locks. An atomic takes the one of its address modulo this.
        locks: u32 = Number(1..=1 << 20),
        /// A unit's further time for an atomic.
        work_ns: u32 = Number(0..=MAX_NS),
    }
    /// The caches.
    caches: Caches {
        /// The QP contexts on the card.
        qps: u32 = Number(1..=MAX_ENTRIES),
        /// The CQ contexts.
        cqs: u32 = Number(1..=MAX_ENTRIES),
        /// The SRQ contexts.
        srqs: u32 = Number(1..=MAX_ENTRIES),
        /// The contexts of MRs and MWs.
        keys: u32 = Number(1..=MAX_ENTRIES),
        /// The MTT cache entries, each for eight pages.
        translations: u32 = Number(1..=MAX_ENTRIES),
        /// The 64-byte lines of send WQEs.
        wqe_lines: u32 = PowerOfTwo(1..=MAX_ENTRIES),
        /// How long a unit waits for a context that is not cached.
        miss_ns: u32 = Number(0..=MAX_NS),
        /// The most bytes that the card moves to fetch a context, or to write one back.
        context_bytes: u32 = Number(1..=4096),
    }
    /// The host's cores.
    cpu: Cpu {
        /// The cores that an experiment uses when it uses all.
        cores: u32 = Number(1..=128),
        /// A core's time to build a send WQE.
        wqe_ns: u32 = Number(1..=MAX_NS),
        /// The CPU's time for a call that posts, with the fences.
        post_ns: u32 = Number(0..=MAX_NS),
        /// The CPU's time to write a doorbell, or a line of a BlueFlame WQE, to the card.
        mmio_ns: u32 = Number(0..=MAX_NS),
        /// The CPU's time to use a line of memory that is not in its own cache.
        touch_ns: u32 = Number(0..=MAX_NS),
        /// The time in which a lock's line moves to another core, for each doubling of the cores that want it.
        handoff_ns: u32 = Number(0..=MAX_NS),
    }
    /// What the card offers.
    limits: Limits {
        /// The most inline bytes.
        inline_bytes: u32 = Number(0..=MAX_INLINE),
        /// The most WQEs in a send queue, a receive queue or an SRQ.
        queue_depth: u32 = PowerOfTwo(1..=MAX_QUEUE_WQES),
        /// The most entries in a CQ.
        cq_entries: u32 = PowerOfTwo(1..=MAX_CQ_ENTRIES),
        /// The most SGEs in a WR.
        gather_entries: u32 = Number(1..=MAX_SGE),
        /// The most READs and atomics in progress on a QP, each way. With 16, and without `connectx`, a QP may have 128 of its own.
        reads: u32 = Number(1..=MAX_READS as u32),
        /// Whether the card has atomics.
        atomics: bool = Switch,
        /// Whether the card has SRQs, and so XRC.
        shared_queues: bool = Switch,
        /// Whether the verbs behave as those of a ConnectX-5 or later.
        connectx: bool = Switch,
    }
}

impl Key {
    /// The values that it may have, in words.
    pub fn values(&self) -> String {
        match &self.rule {
            Rule::Number(range) => {
                format!("a whole number from {} to {}", range.start(), range.end())
            }
            Rule::PowerOfTwo(range) => {
                format!("a power of two from {} to {}", range.start(), range.end())
            }
            Rule::Switch => "true or false".into(),
        }
    }

    fn parse(&self, text: &str) -> Option<u32> {
        let number = text.parse::<u32>().ok();
        match &self.rule {
            Rule::Number(range) => number.filter(|number| range.contains(number)),
            Rule::PowerOfTwo(range) => {
                number.filter(|number| range.contains(number) && number.is_power_of_two())
            }
            Rule::Switch => text.parse::<bool>().ok().map(u32::from),
        }
    }

    /// The nearest value that it may have, unless it takes only powers of two.
    pub fn clamp(&self, value: u32) -> u32 {
        match &self.rule {
            Rule::Number(range) | Rule::PowerOfTwo(range) => {
                value.clamp(*range.start(), *range.end())
            }
            Rule::Switch => value.min(1),
        }
    }

    /// Its value in a profile. A switch is 0 or 1.
    pub fn get(&self, profile: &Profile) -> u32 {
        (self.load)(profile)
    }

    /// Its value in a profile, as a file has it.
    pub fn text(&self, profile: &Profile) -> String {
        match self.rule {
            Rule::Switch => (self.get(profile) != 0).to_string(),
            _ => self.get(profile).to_string(),
        }
    }

    /// The key of this name.
    pub fn named(name: &str) -> Option<&'static Self> {
        KEYS.iter().find(|key| key.name == name)
    }

    fn table(&self) -> &'static str {
        self.name.split_once('.').map_or("", |(table, _)| table)
    }
}

impl Profile {
    /// Gives a key the value that `text` spells. The error says what is wrong with either.
    /// The value no longer counts as assumed.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), String> {
        let key = Key::named(name).ok_or_else(|| unknown(name))?;
        let wrong = || format!("`{name}` must be {}, not `{text}`", key.values());
        (key.store)(self, key.parse(text).ok_or_else(wrong)?);
        self.assumed &= !bit(name);
        Ok(())
    }

    /// Whether the key's value is only carried over from another card, or guessed.
    pub fn is_assumed(&self, name: &str) -> bool {
        self.assumed & bit(name) != 0
    }

    /// Marks the key's value as assumed.
    pub fn assume(&mut self, name: &str) {
        self.assumed |= bit(name);
    }
}

fn bit(name: &str) -> u64 {
    KEYS.iter().position(|key| key.name == name).map_or(0, |index| 1 << index)
}

pub(crate) fn is_table(name: &str) -> bool {
    KEYS.iter().any(|key| key.table() == name)
}

fn unknown(name: &str) -> String {
    let table = name.split('.').next().unwrap_or(name);
    let last = name.rsplit('.').next();
    let matching = |is_near: &dyn Fn(&Key) -> bool| {
        let names: Vec<_> = KEYS.iter().filter(|key| is_near(key)).map(|key| key.name).collect();
        (!names.is_empty()).then(|| format!("try {}", names.join(", ")))
    };
    let hint = matching(&|key| key.name.rsplit('.').next() == last)
        .or_else(|| matching(&|key| key.table() == table))
        .unwrap_or_else(|| {
            let mut tables: Vec<_> = KEYS.iter().map(Key::table).collect();
            tables.dedup();
            format!("its tables are {}", tables.join(", "))
        });
    format!("a profile has no key `{name}`; {hint}")
}
