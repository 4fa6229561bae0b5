//! What a node tells its subnet manager unasked. Each trap is sent once.

use vhca_abi::{
    ids::{Psn, QKey, QpNumber},
    mad::{CLASS_SUBNET, MAD_BYTES},
};
use vhca_wire::{Bth, DEFAULT_PKEY, Deth, Headers, Lrh, Operation, Position, Service};

use crate::{Exit, Mad, Node, Packet, mad::Field};

const METHOD_TRAP: u8 = 0x05;
const NOTICE: u16 = 0x02;

/// The values are the traps' numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trap {
    LinkChange = 128,
    CapabilityChange = 144,
}

impl Node {
    /// Notes a trap for the manager of `port`, if that has one.
    pub(crate) fn raise(&mut self, port: u8, trap: Trap) {
        if self.port(port).describe().sm_lid.0 != 0 && !self.traps.contains(&(port, trap)) {
            self.traps.push((port, trap));
        }
    }

    /// A trap that is waiting to be sent.
    #[inline]
    pub fn next_trap(&mut self) -> Option<Packet> {
        let (port, trap) = self.traps.pop()?;
        Some(self.trap_packet(port, trap))
    }

    #[cold]
    fn trap_packet(&mut self, port: u8, trap: Trap) -> Packet {
        let info = self.port(port).describe();
        let mut mad = Mad([0; MAD_BYTES]);
        mad.0[..4].copy_from_slice(&[1, CLASS_SUBNET, 1, METHOD_TRAP]);
        self.traps_sent += 1;
        Field(64, 64).set(&mut mad.0, self.traps_sent);
        Field(128, 16).set(&mut mad.0, NOTICE);
        Mad::M_KEY.set(&mut mad.0, self.port(port).m_key());

        let notice = &mut mad.0[Mad::DATA..];
        let generic_urgent = 0x81;
        let generic_information = 0x84;
        let (kind, subject) = match trap {
            Trap::LinkChange => (generic_urgent, Field(80, 16)),
            Trap::CapabilityChange => {
                Field(128, 32).set(notice, info.capabilities);
                (generic_information, Field(96, 16))
            }
        };
        notice[..4].copy_from_slice(&[kind, 0, 0, self.node_type()]);
        for (field, value) in
            [(Field(32, 16), trap as u16), (Field(48, 16), info.lid.0), (subject, info.lid.0)]
        {
            field.set(notice, value);
        }
        let headers = Headers {
            lrh: Lrh {
                source: info.lid,
                destination: info.sm_lid,
                service_level: info.sm_service_level,
            },
            grh: None,
            bth: Bth {
                destination: QpNumber(0),
                psn: Psn(0),
                pkey: DEFAULT_PKEY,
                migrated: true,
                solicited: false,
                ack_request: false,
            },
            service: Service::Ud(Deth { qkey: QKey(0), source: QpNumber(0) }),
            operation: Operation::Send {
                position: Position { first: true, last: true },
                immediate: None,
                invalidate: None,
            },
        };
        Packet { exit: if port == 0 { Exit::Routed } else { Exit::Port(port) }, headers, mad }
    }
}
