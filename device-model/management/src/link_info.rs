//! The fields of PortInfo, and Mellanox's extension of it, that describe a link's widths and speeds.

use crate::{Port, Speed, link::Modes, mad::Field};

/// The three fields for a set of widths or speeds.
struct Fields {
    supported: Field,
    enabled: Field,
    active: Field,
}

const WIDTH: Fields =
    Fields { supported: Field(240, 8), enabled: Field(232, 8), active: Field(248, 8) };

/// The speeds that share their fields. The first has bit 0 of each.
struct Generation {
    fields: Fields,
    first: Speed,
    count: u16,
    /// The values of the enabled field that stand for none of the speeds, and for all supported.
    none: Option<u16>,
    all: u16,
}

const BASE: Generation = Generation {
    fields: Fields { supported: Field(256, 4), enabled: Field(284, 4), active: Field(280, 4) },
    first: Speed::Sdr,
    count: 3,
    none: None,
    all: 15,
};
const EXTENDED: Generation = Generation {
    fields: Fields { supported: Field(500, 4), enabled: Field(507, 5), active: Field(496, 4) },
    first: Speed::Fdr,
    count: 4,
    none: Some(30),
    all: 31,
};
const EXTENDED_2: Generation = Generation {
    fields: Fields { supported: Field(451, 2), enabled: Field(453, 3), active: Field(449, 2) },
    first: Speed::Xdr,
    count: 1,
    none: None,
    all: 7,
};
const MELLANOX: Generation = Generation {
    fields: Fields { supported: Field(56, 8), enabled: Field(88, 8), active: Field(120, 8) },
    first: Speed::Fdr10,
    count: 1,
    none: Some(0),
    all: 255,
};
const MELLANOX_STATE_CHANGE: Field = Field(31, 1);

impl Generation {
    fn value(&self, speeds: u16) -> u16 {
        (speeds / self.first.bit()) % (1 << self.count)
    }

    fn read(&self, port: &Port, data: &mut [u8]) {
        let supported = self.value(port.supported.speeds);
        let enabled = self.value(port.enabled.speeds);
        let is_disabled = enabled == 0 && supported != 0;
        self.fields.supported.set(data, supported);
        self.fields.enabled.set(data, self.none.filter(|_| is_disabled).unwrap_or(enabled));
        self.fields.active.set(data, self.value(port.link.speed.bit()));
    }

    /// Returns `speeds`, with the change that `data` asks for.
    fn write(&self, supported: Modes, speeds: u16, data: &[u8]) -> u16 {
        let supported = self.value(supported.speeds);
        let enabled = match self.fields.enabled.get(data) as u16 {
            value if Some(value) == self.none => 0,
            value if value == self.all => supported,
            value if value & supported != 0 => value & supported,
            _ => return speeds,
        };
        let others = speeds - self.value(speeds) * self.first.bit();
        others + enabled * self.first.bit()
    }
}

impl Port {
    pub(crate) fn read_link_info(&self, data: &mut [u8]) {
        WIDTH.supported.set(data, self.supported.widths);
        WIDTH.enabled.set(data, self.enabled.widths);
        WIDTH.active.set(data, self.link.width.bit());
        for generation in [BASE, EXTENDED, EXTENDED_2] {
            generation.read(self, data);
        }
        // Software that knows no later speed takes the link for the fastest that it does know.
        if self.link.speed > Speed::Qdr {
            BASE.fields.active.set(data, Speed::Qdr.bit());
        }
        if self.link.speed > Speed::Ndr {
            EXTENDED.fields.active.set(data, EXTENDED.value(Speed::Ndr.bit()));
        }
    }

    /// Returns the modes that a PortInfo enables. They take effect when the link next trains.
    ///
    /// A value with no supported mode changes nothing, and is no error. The real port may support more
    /// than its link shows, and opensm's `force_link_*` values come in the Set that arms the port.
    pub(crate) fn enabled_by(&self, data: &[u8]) -> Modes {
        let widths = match WIDTH.enabled.get(data) as u8 & self.supported.widths {
            0 => self.enabled.widths,
            widths => widths,
        };
        let write = |speeds, generation: Generation| generation.write(self.supported, speeds, data);
        let mut speeds = [BASE, EXTENDED, EXTENDED_2].into_iter().fold(self.enabled.speeds, write);
        // XDR's field has no value for "none". It is on only while NDR, which it builds on, is.
        if speeds & Speed::Ndr.bit() == 0 {
            speeds &= !Speed::Xdr.bit();
        } else if EXTENDED.fields.enabled.get(data) == EXTENDED.all.into() {
            speeds |= self.supported.speeds & Speed::Xdr.bit();
        }
        Modes { widths, speeds }
    }

    pub(crate) fn mellanox_info(&mut self, is_set: bool, data: &mut [u8]) {
        if is_set && MELLANOX_STATE_CHANGE.get(data) == 1 {
            self.enabled.speeds = MELLANOX.write(self.supported, self.enabled.speeds, data);
        }
        data.fill(0);
        MELLANOX.read(self, data);
    }
}
