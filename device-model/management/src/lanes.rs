//! A port's virtual lanes: its SL-to-VL maps, its arbitration tables and its lifetimes.

use std::time::Duration;

use crate::{
    Node, Port,
    mad::{Field, Refusal, Request, valid_if},
};

/// The data VLs of every port.
pub const DATA_LANES: u8 = 8;
/// The entries of each arbitration table.
pub const ARBITRATION_ENTRIES: usize = 8;

const CAPABILITY: Field = Field(296, 4);
const HIGH_LIMIT: Field = Field(304, 8);
const TABLE_CAPACITIES: [Field; 2] = [Field(312, 8), Field(320, 8)];
const STALL_COUNT: Field = Field(336, 3);
const LIFETIME: Field = Field(339, 5);
const OPERATIONAL: Field = Field(344, 4);

/// PortInfo's code for [`DATA_LANES`].
const ALL_LANES: u8 = DATA_LANES.ilog2() as u8 + 1;
/// A port starts with what opensm gives a link between switches, so that a deadlock ends even if
/// the fabric has no manager.
const DEFAULT_LIFETIME: u8 = 18;
const DEFAULT_STALL_COUNT: u8 = 7;
/// A greater exponent makes the lifetime infinite.
const LONGEST_LIFETIME: u64 = 19;

/// An entry of an arbitration table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weight {
    /// The VL.
    pub lane: u8,
    /// The blocks of 64 bytes that the VL may send in its turn.
    pub blocks: u8,
}

/// A port's two arbitration tables.
#[derive(Clone, Copy, Debug)]
pub struct Arbitration {
    /// The table of high priority.
    pub high: [Weight; ARBITRATION_ENTRIES],
    /// The table of low priority.
    pub low: [Weight; ARBITRATION_ENTRIES],
}

impl Default for Arbitration {
    /// Until a manager programs the tables, every VL has an equal share.
    fn default() -> Self {
        let low = std::array::from_fn(|lane| Weight { lane: lane as u8, blocks: 64 });
        Self { high: Default::default(), low }
    }
}

/// What a manager has programmed. Most ports never have any.
#[derive(Clone, Debug, Default)]
pub(crate) struct LaneTables {
    /// By input port, with a VL in 4 bits for each SL, and SL 0 in the highest.
    maps: Vec<Option<u64>>,
    arbitration: Arbitration,
}

impl Port {
    /// Returns the number of data VLs that are in use.
    pub fn operational_lanes(&self) -> u8 {
        1 << (OPERATIONAL.get(&self.info).max(1) - 1)
    }

    /// Returns the VL on which this port sends a packet that has entered its switch at `input`, which
    /// is 0 for any other node. The SL-to-VL map may give none, and the packet is then discarded.
    pub fn lane_for(&self, input: u8, service_level: u8) -> Option<u8> {
        let lane = (self.lane_map(input) >> (60 - 4 * (service_level % 16))) as u8 % 16;
        (lane < self.operational_lanes()).then_some(lane)
    }

    fn lane_map(&self, input: u8) -> u64 {
        let programmed =
            self.lane_tables.as_ref().and_then(|it| *it.maps.get(usize::from(input))?);
        programmed.unwrap_or_else(|| {
            let spread_over_8 = 0x0123_4567_0123_4567;
            spread_over_8 & (0x1111_1111_1111_1111 * u64::from(self.operational_lanes() - 1))
        })
    }

    /// Returns the arbitration tables.
    pub fn arbitration(&self) -> Arbitration {
        self.lane_tables.as_ref().map(|tables| tables.arbitration).unwrap_or_default()
    }

    /// Returns the bytes of high priority after which one packet of low priority may go, if any do.
    pub fn high_limit_bytes(&self) -> Option<u64> {
        Some(HIGH_LIMIT.get(&self.info)).filter(|&limit| limit < 255).map(|limit| limit * 4096)
    }

    /// Returns how long a packet may stay at the head of a queue of a switch or a router, if not for ever.
    pub fn head_of_queue_lifetime(&self) -> Option<Duration> {
        let exponent = LIFETIME.get(&self.info);
        (exponent <= LONGEST_LIFETIME).then(|| Duration::from_nanos(4096 << exponent))
    }

    /// Returns how many packets must expire in a row before their VL counts as stalled.
    pub fn stall_count(&self) -> Option<u8> {
        Some(STALL_COUNT.get(&self.info) as u8).filter(|&count| count > 0)
    }

    pub(crate) fn reset_lane_info(&mut self) {
        CAPABILITY.set(&mut self.info, ALL_LANES);
        OPERATIONAL.set(&mut self.info, ALL_LANES);
        LIFETIME.set(&mut self.info, DEFAULT_LIFETIME);
        STALL_COUNT.set(&mut self.info, DEFAULT_STALL_COUNT);
        for field in TABLE_CAPACITIES {
            field.set(&mut self.info, ARBITRATION_ENTRIES as u8);
        }
    }

    pub(crate) fn check_lane_info(data: &[u8]) -> Result<(), Refusal> {
        valid_if(OPERATIONAL.get(data) <= ALL_LANES.into())
    }

    pub(crate) fn write_lane_info(&mut self, data: &[u8]) {
        self.keep(data, &[HIGH_LIMIT, STALL_COUNT, LIFETIME]);
        if OPERATIONAL.get(data) != 0 {
            self.keep(data, &[OPERATIONAL]);
        }
    }

    /// Returns the VL capability, in InfiniBand's encoding.
    pub(crate) fn lane_capability(&self) -> u8 {
        CAPABILITY.get(&self.info) as u8
    }
}

impl Node {
    /// The SLtoVLMappingTable attribute. A switch has a map for each pair of ports.
    pub(crate) fn lane_map(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        const MAP: Field = Field(0, 64);
        let [.., input, output] = if self.tables.is_some() {
            request.modifier.to_be_bytes()
        } else {
            [0, 0, 0, request.port]
        };
        let names_all_ports = self.tables.is_some() && request.modifier >> 16 != 0;
        valid_if(!names_all_ports && input <= self.port_count() && self.has_port(output.into()))?;
        let port = self.port_mut(output);
        if request.is_set {
            let maps = &mut port.lane_tables.get_or_insert_default().maps;
            *crate::tables::grown(maps, input.into(), None) = Some(MAP.get(data));
        }
        data.fill(0);
        MAP.set(data, port.lane_map(input));
        Ok(())
    }

    /// The VLArbitrationTable attribute. Each table fits its first block.
    pub(crate) fn arbitration_table(
        &mut self,
        request: Request,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        const LOW: u32 = 1;
        const HIGH: u32 = 3;
        let block = request.modifier >> 16;
        let number =
            if self.tables.is_some() { request.modifier % (1 << 16) } else { request.port.into() };
        valid_if(matches!(block, LOW | HIGH) && self.has_port(number))?;
        let port = self.port_mut(number as u8);
        let mut tables = port.arbitration();
        let table = if block == LOW { &mut tables.low } else { &mut tables.high };
        for (entry, bytes) in table.iter_mut().zip(data.as_chunks_mut::<2>().0) {
            if request.is_set {
                *entry = Weight { lane: bytes[0] % 16, blocks: bytes[1] };
            }
            *bytes = [entry.lane, entry.blocks];
        }
        data[2 * ARBITRATION_ENTRIES..].fill(0);
        if request.is_set {
            port.lane_tables.get_or_insert_default().arbitration = tables;
        }
        Ok(())
    }
}
