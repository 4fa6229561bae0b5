//! P_Key tables, and the checks that HCAs and switches make with them.

use vhca_abi::{event::EventKind, ids::Lid, limits::PKEYS};
use vhca_wire::DEFAULT_PKEY;

use crate::{
    Node, Port,
    mad::{Field, Refusal, Request, valid_if},
    traps::Trap,
};

const FULL_MEMBER: u16 = 0x8000;
const ENFORCES_INBOUND: Field = Field(348, 1);
const ENFORCES_OUTBOUND: Field = Field(349, 1);
pub(crate) const ENFORCEMENT: [Field; 2] = [ENFORCES_INBOUND, ENFORCES_OUTBOUND];

/// A port's table until a manager writes it.
pub(crate) const DEFAULT_PKEYS: [u16; PKEYS] = {
    let mut pkeys = [0; PKEYS];
    pkeys[0] = DEFAULT_PKEY;
    pkeys
};

/// The way in which packets pass a switch's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// They enter the switch.
    Inbound,
    /// They leave the switch.
    Outbound,
}

/// What a switch checks of a packet, and reports in a trap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// The SLID.
    pub source: Lid,
    /// The DLID.
    pub destination: Lid,
    /// The P_Key.
    pub pkey: u16,
    /// The SL.
    pub service_level: u8,
}

#[inline]
fn is_same_partition(entry: u16, pkey: u16) -> bool {
    (entry ^ pkey) & !FULL_MEMBER == 0 && entry & !FULL_MEMBER != 0
}

impl Port {
    /// Returns entry `index` of the P_Key table, or the P_Key of no partition.
    #[inline]
    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Whether entry `index` takes a packet with `pkey`. Two limited members cannot talk.
    #[inline]
    pub fn admits(&self, index: u16, pkey: u16) -> bool {
        let own = self.pkey(index);
        is_same_partition(own, pkey) && (own | pkey) & FULL_MEMBER != 0
    }

    /// The first entry that takes a packet with `pkey`.
    pub fn find_pkey(&self, pkey: u16) -> Option<u16> {
        (0..PKEYS as u16).find(|&index| self.admits(index, pkey))
    }

    /// A switch's port has the table of the HCA behind it. That HCA may send only what its table
    /// entitles it to, and is sent only what it would take.
    fn lets_pass(&self, direction: Direction, pkey: u16) -> bool {
        let entitles = |&entry: &u16| is_same_partition(entry, pkey) && entry >= pkey;
        match direction {
            Direction::Inbound => {
                ENFORCES_INBOUND.get(&self.info) == 0 || self.pkeys.iter().any(entitles)
            }
            Direction::Outbound => {
                ENFORCES_OUTBOUND.get(&self.info) == 0 || self.find_pkey(pkey).is_some()
            }
        }
    }
}

impl Node {
    /// Returns whether `packets` with this label may pass a port. If not, they are counted and reported.
    pub fn enforce_partition(
        &mut self,
        port: u8,
        direction: Direction,
        label: Label,
        packets: u64,
    ) -> bool {
        if self.tables.is_none() || self.port(port).lets_pass(direction, label.pkey) {
            return true;
        }
        let counters = &mut self.port_mut(port).counters;
        match direction {
            Direction::Inbound => counters.receive_constraint_errors += packets,
            Direction::Outbound => counters.send_constraint_errors += packets,
        }
        self.raise(0, Trap::BadPkeyAtSwitch { port, label });
        false
    }

    /// The P_KeyTable attribute. A port's whole table is one block.
    pub(crate) fn pkey_table(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        let number =
            if self.tables.is_some() { request.modifier >> 16 } else { request.port.into() };
        valid_if(request.modifier as u16 == 0 && self.has_port(number))?;
        let port = self.port_mut(number as u8);
        let (entries, _) = data.as_chunks_mut::<2>();
        let before = port.pkeys;
        for (pkey, bytes) in port.pkeys.iter_mut().zip(entries) {
            if request.is_set {
                *pkey = u16::from_be_bytes(*bytes);
            }
            *bytes = pkey.to_be_bytes();
        }
        if port.pkeys != before {
            port.report(EventKind::PKEY_CHANGE);
            self.has_partitions = true;
        }
        Ok(())
    }
}
