//! What a node tells its subnet manager unasked. Each trap is sent once.

use vhca_abi::{
    command::PortInfo,
    ids::{Psn, QKey, QpNumber},
    mad::{CLASS_SUBNET, MAD_BYTES},
};
use vhca_wire::{Bth, DEFAULT_PKEY, Deth, Headers, Lrh, Operation, Position, Service};

use crate::{Exit, Label, Mad, Node, Packet, Port, mad::Field};

const METHOD_TRAP: u8 = 0x05;
const NOTICE: u16 = 0x02;

/// A node reports bad packets at most this often, in nanoseconds, since a stream of them would
/// otherwise swamp the manager.
const QUIET_TIME: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trap {
    LinkChange,
    LinkIntegrity { port: u8 },
    CapabilityChange,
    BadPkeyAtSwitch { port: u8, label: Label },
}

impl Trap {
    fn number(self) -> u16 {
        match self {
            Self::LinkChange => 128,
            Self::LinkIntegrity { .. } => 129,
            Self::CapabilityChange => 144,
            Self::BadPkeyAtSwitch { .. } => 259,
        }
    }

    /// Writes the notice's type and details.
    fn describe(self, info: &PortInfo, notice: &mut [u8]) {
        const URGENT: u8 = 0x81;
        const SECURITY: u8 = 0x82;
        const INFORMATION: u8 = 0x84;
        let (kind, issuer) = match self {
            Self::LinkChange => (URGENT, Field(80, 16)),
            Self::LinkIntegrity { port } => {
                Field(112, 8).set(notice, port);
                (URGENT, Field(96, 16))
            }
            Self::CapabilityChange => {
                Field(128, 32).set(notice, info.capabilities);
                (INFORMATION, Field(96, 16))
            }
            Self::BadPkeyAtSwitch { port, label } => {
                let has_lids_pkey_and_service_level = 0b1111u8;
                Field(80, 16).set(notice, has_lids_pkey_and_service_level);
                Field(96, 16).set(notice, label.source.0);
                Field(112, 16).set(notice, label.destination.0);
                Field(128, 16).set(notice, label.pkey);
                Field(144, 4).set(notice, label.service_level);
                Field(480, 8).set(notice, port);
                (SECURITY, Field(464, 16))
            }
        };
        notice[0] = kind;
        issuer.set(notice, info.lid.0);
    }
}

impl Node {
    /// Notes a trap for the manager of `port`, if that has one and no trap of this kind waits.
    pub(crate) fn raise(&mut self, port: u8, trap: Trap) {
        let is_alike =
            |waiting: &(u8, Trap)| (waiting.0, waiting.1.number()) == (port, trap.number());
        if !self.traps.iter().any(is_alike) && self.port(port).has_manager() {
            self.traps.push((port, trap));
        }
    }

    /// A trap that is waiting to be sent. The time is in nanoseconds from any fixed start.
    pub fn next_trap(&mut self, now: u64) -> Option<Packet> {
        loop {
            let (port, trap) = self.traps.pop()?;
            if matches!(trap, Trap::LinkIntegrity { .. } | Trap::BadPkeyAtSwitch { .. }) {
                if now < self.quiet_until {
                    continue;
                }
                self.quiet_until = now.saturating_add(QUIET_TIME);
            }
            return Some(self.trap_packet(port, trap));
        }
    }

    #[cold]
    fn trap_packet(&mut self, port: u8, trap: Trap) -> Packet {
        let info = self.port(port).describe();
        let mut mad = Mad([0; MAD_BYTES]);
        mad.0[..4].copy_from_slice(&[1, CLASS_SUBNET, 1, METHOD_TRAP]);
        self.traps_sent += 1;
        Mad::TRANSACTION.set(&mut mad.0, self.traps_sent);
        Mad::ATTRIBUTE.set(&mut mad.0, NOTICE);
        Mad::M_KEY.set(&mut mad.0, self.port(port).m_key());

        let notice = &mut mad.0[Mad::DATA..];
        Field(8, 24).set(notice, self.node_type as u8);
        Field(32, 16).set(notice, trap.number());
        Field(48, 16).set(notice, info.lid.0);
        trap.describe(&info, notice);
        let headers = self.port(port).headers_to_manager(QpNumber(0), QKey(0), DEFAULT_PKEY);
        Packet { exit: if port == 0 { Exit::Routed } else { Exit::Port(port) }, headers, mad }
    }
}

impl Port {
    /// Returns whether the port's MasterSMLID is set.
    pub fn has_manager(&self) -> bool {
        self.describe().sm_lid.0 != 0
    }

    /// Returns the headers of a MAD from the SMI or the GSI to the same QP of the manager.
    pub(crate) fn headers_to_manager(&self, qp: QpNumber, qkey: QKey, pkey: u16) -> Headers {
        let info = self.describe();
        Headers {
            lrh: Lrh {
                source: info.lid,
                destination: info.sm_lid,
                service_level: info.sm_service_level,
            },
            grh: None,
            bth: Bth {
                destination: qp,
                psn: Psn(0),
                pkey,
                migrated: true,
                solicited: false,
                ack_request: false,
            },
            service: Service::Ud(Deth { qkey, source: qp }),
            operation: Operation::Send {
                position: Position { first: true, last: true },
                immediate: None,
                invalidate: None,
            },
        }
    }
}
