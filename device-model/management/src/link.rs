//! A link's width and speed, and how two ports agree on them.

use std::fmt;

/// A link's lanes, from the fewest to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum Width {
    X1,
    X2,
    #[default]
    X4,
    X8,
    X12,
}

/// A lane's speed, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    #[default]
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

impl Width {
    /// Every width, in their order.
    pub const ALL: [Self; 5] = [Self::X1, Self::X2, Self::X4, Self::X8, Self::X12];

    /// Returns the name that the diagnostics use.
    pub fn name(self) -> &'static str {
        ["1X", "2X", "4X", "8X", "12X"][self as usize]
    }

    /// Returns the number of lanes.
    pub fn lanes(self) -> u32 {
        [1, 2, 4, 8, 12][self as usize]
    }

    /// Returns the width's bit in the fields of PortInfo.
    pub(crate) fn bit(self) -> u8 {
        [1, 16, 2, 4, 8][self as usize]
    }
}

impl Speed {
    /// Every speed, in their order.
    pub const ALL: [Self; 9] = [
        Self::Sdr,
        Self::Ddr,
        Self::Qdr,
        Self::Fdr10,
        Self::Fdr,
        Self::Edr,
        Self::Hdr,
        Self::Ndr,
        Self::Xdr,
    ];

    /// Returns the name that the diagnostics use.
    pub fn name(self) -> &'static str {
        ["SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR", "XDR"][self as usize]
    }

    /// Returns the Gb/s by which a 4X link is known. Up to FDR, they count the line code's bits too.
    pub fn nominal_gbps(self) -> u32 {
        [10, 20, 40, 40, 56, 100, 200, 400, 800][self as usize]
    }

    /// Returns the speed's value in `enum ib_port_speed`.
    pub(crate) fn bit(self) -> u16 {
        1 << self as u16
    }

    fn picoseconds_per_byte(self) -> u32 {
        [4000, 2000, 1000, 800, 587, 320, 160, 80, 40][self as usize]
    }
}

/// A width and a speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    /// The number of lanes.
    pub width: Width,
    /// The speed of each lane.
    pub speed: Speed,
}

impl Link {
    /// No link is wider or faster than this.
    pub const BEST: Self = Self { width: Width::X12, speed: Speed::Xdr };

    /// Returns the link with this nominal rate in Gb/s, if there is one. A 4X link is preferred.
    pub fn of_rate(gbps: u32) -> Option<Self> {
        [Width::X4].into_iter().chain(Width::ALL).find_map(|width| {
            let has_rate = |speed: &Speed| speed.nominal_gbps() * width.lanes() == 4 * gbps;
            Some(Self { width, speed: Speed::ALL.into_iter().find(has_rate)? })
        })
    }

    /// Returns the time for which a byte of data occupies the link.
    pub fn picoseconds_per_byte(self) -> f64 {
        f64::from(self.speed.picoseconds_per_byte()) / f64::from(self.width.lanes())
    }

    /// Returns the Gb/s of data that the link carries in each direction.
    pub fn data_gbps(self) -> f64 {
        8000.0 / self.picoseconds_per_byte()
    }

    /// Returns the lesser width with the lesser speed.
    pub fn within(self, other: Self) -> Self {
        Self { width: self.width.min(other.width), speed: self.speed.min(other.speed) }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.width.name(), self.speed.name())
    }
}

/// Sets of widths and speeds, with the bits of [`Width::bit`] and [`Speed::bit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modes {
    pub(crate) widths: u8,
    pub(crate) speeds: u16,
}

impl Modes {
    /// Returns what a port supports whose best link is `best`.
    pub(crate) fn up_to(best: Link) -> Self {
        // 2X came with HDR, and only Mellanox's ports know FDR10.
        let has_width = |width: &Width| {
            *width != Width::X2 || best.width == Width::X2 || best.speed >= Speed::Hdr
        };
        let has_speed = |speed: &Speed| *speed != Speed::Fdr10 || best.speed == Speed::Fdr10;
        let widths = Width::ALL.into_iter().filter(|&width| width <= best.width);
        let speeds = Speed::ALL.into_iter().filter(|&speed| speed <= best.speed);
        Self {
            widths: widths.filter(has_width).map(Width::bit).sum(),
            speeds: speeds.filter(has_speed).map(Speed::bit).sum(),
        }
    }

    /// Returns the best link that both sets have, and that a cable of the quality `cable` carries.
    pub(crate) fn agree(self, other: Self, cable: Link) -> Option<Link> {
        let widths = self.widths & other.widths;
        let speeds = self.speeds & other.speeds;
        Some(Link {
            width: Width::ALL
                .into_iter()
                .rfind(|it| *it <= cable.width && it.bit() & widths != 0)?,
            speed: Speed::ALL
                .into_iter()
                .rfind(|it| *it <= cable.speed && it.bit() & speeds != 0)?,
        })
    }
}
