//! `--adversarial`: the ways in which the device can be awkward, and its seeded choices.

use std::{cell::RefCell, collections::HashMap, fmt, str::FromStr, time::Duration};

use vhca_abi::ids::QpNumber;

/// A QP's first delays of each kind are all long, so that a short program meets one.
const FIRST_LONG: u64 = 16;
/// After those, one delay in this many is long, so that a long program still ends.
const ONE_LONG_IN: u64 = 16;
const SHORT_MICROS: u64 = 100;

/// One way to be as awkward as the specification allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Awkwardness {
    /// A send queue begins its WQEs, and so reads their buffers, long after their doorbell.
    LateRead,
    /// The end of a message lands long before the rest.
    Placement,
    /// CQEs are written late, and arrive between a poll and the arming of their CQ.
    Completion,
    /// QPs overtake each other, and their messages alternate in short quanta.
    Interleave,
    /// An MR's lkey is not its rkey.
    Keys,
    /// A queue holds exactly what was asked for.
    Capacity,
}

impl Awkwardness {
    /// Every kind.
    pub const ALL: [Self; 6] = [
        Self::LateRead,
        Self::Placement,
        Self::Completion,
        Self::Interleave,
        Self::Keys,
        Self::Capacity,
    ];

    /// Returns the name that `--adversarial` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::LateRead => "late-read",
            Self::Placement => "placement",
            Self::Completion => "completion",
            Self::Interleave => "interleave",
            Self::Keys => "keys",
            Self::Capacity => "capacity",
        }
    }

    /// A long delay is between half of this and all of it. Those that hold an ACK back stay far
    /// below the `local_ca_ack_delay` that the driver advertises.
    fn longest_micros(self) -> u64 {
        match self {
            Self::LateRead => 40_000,
            Self::Placement => 16_000,
            Self::Completion => 8_000,
            _ => 2_000,
        }
    }
}

impl fmt::Display for Awkwardness {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(self.name())
    }
}

impl FromStr for Awkwardness {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|kind| kind.name() == name);
        known.ok_or_else(|| format!("the kinds are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// The kinds of awkwardness that are on, and the source of the choices.
#[derive(Clone, Default)]
pub struct Adversary {
    kinds: Vec<Awkwardness>,
    seed: u64,
    /// The choices that have been made for each QP since it was created or reset.
    choices: RefCell<HashMap<(QpNumber, Awkwardness), u64>>,
}

impl Adversary {
    /// Returns an adversary whose choices follow from `seed`.
    pub fn new(kinds: &[Awkwardness], seed: u64) -> Self {
        Self { kinds: kinds.into(), seed, choices: RefCell::default() }
    }

    /// Returns the same adversary with choices of its own, for the HCA with this index.
    pub fn for_hca(&self, index: usize) -> Self {
        Self::new(&self.kinds, mix(self.seed, index as u64))
    }

    /// Returns whether any kind is on.
    pub fn is_on(&self) -> bool {
        !self.kinds.is_empty()
    }

    /// Returns whether this kind is on.
    pub fn has(&self, kind: Awkwardness) -> bool {
        self.kinds.contains(&kind)
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    /// Chooses a QP's next delay of this kind, which is zero if the kind is off. It depends only on
    /// the seed, the QP's number and the count of its earlier delays, and not on what other QPs do.
    pub(crate) fn delay(&self, kind: Awkwardness, qp: QpNumber) -> Duration {
        if !self.has(kind) {
            return Duration::ZERO;
        }
        let mut choices = self.choices.borrow_mut();
        let count = choices.entry((qp, kind)).or_default();
        *count += 1;
        let seed = [qp.0.into(), kind as u64, *count].into_iter().fold(self.seed, mix);
        let mut random = fastrand::Rng::with_seed(seed);
        let longest = kind.longest_micros();
        Duration::from_micros(if *count <= FIRST_LONG || random.u64(..ONE_LONG_IN) == 0 {
            random.u64(longest / 2..=longest)
        } else {
            random.u64(..2 * SHORT_MICROS).saturating_sub(SHORT_MICROS)
        })
    }

    /// Begins a QP's choices anew.
    pub(crate) fn forget(&self, qp: QpNumber) {
        let mut choices = self.choices.borrow_mut();
        self.kinds.iter().for_each(|&kind| _ = choices.remove(&(qp, kind)));
    }
}

fn mix(seed: u64, value: u64) -> u64 {
    fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ value).u64(..)
}
