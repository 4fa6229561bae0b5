//! A switch's forwarding tables, and the SwitchInfo attribute.

use vhca_abi::{ids::Lid, limits::PKEYS};

use crate::mad::{Field, Refusal, Request, valid_if};

const NO_PORT: u8 = 0xff;
const LINEAR_ENTRIES: usize = Lid::FIRST_MULTICAST.0 as usize;
const MULTICAST_ENTRIES: usize = 1024;

const LINEAR_CAPACITY: Field = Field(0, 16);
const MULTICAST_CAPACITY: Field = Field(32, 16);
const LINEAR_TOP: Field = Field(48, 16);
const LIFETIME: Field = Field(88, 5);
const PORT_STATE_CHANGE: Field = Field(93, 1);
const PARTITION_CAPACITY: Field = Field(112, 16);
const ENFORCES_BOTH_WAYS: Field = Field(128, 2);

/// A set of ports, in pieces of 16.
type PortMask = [u16; 16];

/// The way out of a switch for each LID. The tables grow as they are written.
#[derive(Clone, Debug, Default)]
pub struct Tables {
    linear: Vec<u8>,
    /// LIDs above this have no route, whatever the table holds.
    top: u16,
    multicast: Vec<PortMask>,
    lifetime: u8,
    /// A link has gone down or come up since the subnet manager cleared this.
    pub(crate) port_state_change: bool,
}

impl Tables {
    /// The port for a unicast LID.
    #[inline]
    pub fn route(&self, lid: Lid) -> Option<u8> {
        self.linear
            .get(usize::from(lid.0))
            .copied()
            .filter(|&port| port != NO_PORT && lid.0 <= self.top)
    }

    /// Whether packets for a multicast LID leave by `port`.
    pub fn floods(&self, lid: Lid, port: u8) -> bool {
        let mask = self.multicast.get(usize::from(lid.0.wrapping_sub(Lid::FIRST_MULTICAST.0)));
        mask.is_some_and(|mask| (mask[usize::from(port / 16)] >> (port % 16)) & 1 == 1)
    }

    /// Adds a route, as a subnet manager would.
    pub fn set_route(&mut self, lid: Lid, port: u8) {
        *grown(&mut self.linear, lid.0.into(), NO_PORT) = port;
        self.top = self.top.max(lid.0);
    }

    pub(crate) fn switch_info(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        if request.is_set {
            valid_if((LINEAR_TOP.get(data) as usize) < LINEAR_ENTRIES)?;
            self.top = LINEAR_TOP.get(data) as u16;
            self.lifetime = LIFETIME.get(data) as u8;
            self.port_state_change &= PORT_STATE_CHANGE.get(data) == 0;
        }
        data.fill(0);
        LINEAR_CAPACITY.set(data, LINEAR_ENTRIES as u64);
        MULTICAST_CAPACITY.set(data, MULTICAST_ENTRIES as u64);
        PARTITION_CAPACITY.set(data, PKEYS as u64);
        ENFORCES_BOTH_WAYS.set(data, 0b11u8);
        LINEAR_TOP.set(data, self.top);
        LIFETIME.set(data, self.lifetime);
        PORT_STATE_CHANGE.set(data, self.port_state_change);
        Ok(())
    }

    pub(crate) fn linear_block(
        &mut self,
        request: Request,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        let first = request.modifier as usize * data.len();
        valid_if(first < LINEAR_ENTRIES)?;
        for (lid, port) in (first..).zip(data) {
            if request.is_set {
                *grown(&mut self.linear, lid, NO_PORT) = *port;
            }
            *port = self.linear.get(lid).copied().unwrap_or(NO_PORT);
        }
        Ok(())
    }

    pub(crate) fn multicast_block(
        &mut self,
        request: Request,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        let (entries, _) = data.as_chunks_mut::<2>();
        let piece = request.modifier as usize >> 28;
        let first = (request.modifier as usize & 0x1ff) * entries.len();
        valid_if(first < MULTICAST_ENTRIES)?;
        for (group, ports) in (first..).zip(entries) {
            if request.is_set {
                grown(&mut self.multicast, group, PortMask::default())[piece] =
                    u16::from_be_bytes(*ports);
            }
            *ports = self.multicast.get(group).map_or(0, |mask| mask[piece]).to_be_bytes();
        }
        Ok(())
    }
}

/// Returns an entry of a table, which grows to have it.
pub(crate) fn grown<T: Clone>(table: &mut Vec<T>, index: usize, empty: T) -> &mut T {
    table.resize(table.len().max(index + 1), empty);
    &mut table[index]
}
