//! VL arbitration: which of a port's lanes sends next. See section 7.6.9 of the specification.

use vhca_management::{ARBITRATION_ENTRIES, Arbitration, Port, Weight};

use super::queues::BLOCK_BYTES;

#[derive(Default)]
pub(super) struct Arbiter {
    high: Turn,
    low: Turn,
    /// The bytes of high priority since the low table last had its chance.
    high_bytes: u64,
}

/// The entry of a table that is being served.
#[derive(Default)]
struct Turn {
    index: usize,
    /// An entry begins a packet as long as this is below its weight.
    used_blocks: u32,
}

/// A port with one data VL does not arbitrate.
fn tables_of(port: &Port) -> Arbitration {
    if port.operational_lanes() > 1 { port.arbitration() } else { Arbitration::default() }
}

/// Returns whether the tables give `lane` any turn.
pub(super) fn serves(port: &Port, lane: u8) -> bool {
    let Arbitration { high, low } = tables_of(port);
    high.iter().chain(&low).any(|entry| entry.lane == lane && entry.blocks > 0)
}

impl Turn {
    fn pick(&mut self, table: &[Weight], ready: &impl Fn(u8) -> Option<u32>) -> Option<(u8, u32)> {
        (0..=ARBITRATION_ENTRIES).find_map(|step| {
            let index = (self.index + step) % ARBITRATION_ENTRIES;
            let used_blocks = if step == 0 { self.used_blocks } else { 0 };
            let entry = Some(table[index]).filter(|entry| used_blocks < entry.blocks.into())?;
            let blocks = ready(entry.lane)?;
            *self = Self { index, used_blocks: used_blocks + blocks };
            Some((entry.lane, blocks))
        })
    }
}

impl Arbiter {
    /// Chooses a lane. `ready` gives the blocks of a lane's next packet, if it has one and credits for it.
    pub(super) fn pick(&mut self, port: &Port, ready: impl Fn(u8) -> Option<u32>) -> Option<u8> {
        let tables = tables_of(port);
        if port.high_limit_bytes().is_some_and(|limit| self.high_bytes > limit) {
            self.high_bytes = 0;
            if let Some((lane, _)) = self.low.pick(&tables.low, &ready) {
                return Some(lane);
            }
        }
        if let Some((lane, blocks)) = self.high.pick(&tables.high, &ready) {
            self.high_bytes += u64::from(blocks) * BLOCK_BYTES;
            return Some(lane);
        }
        self.low.pick(&tables.low, &ready).map(|(lane, _)| lane)
    }
}
