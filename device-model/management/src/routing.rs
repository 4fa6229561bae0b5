//! What a node does with a management packet: answer it, pass it along its directed route, or
//! leave it to software.

use vhca_abi::{
    ids::{Lid, QKey, QpNumber},
    mad::{CLASS_DIRECTED, CLASS_PERFORMANCE, is_for_sma_or_pma},
};
use vhca_wire::{Bth, Deth, Grh, Headers, Lrh, Service};

use crate::{Mad, Node, mad::Field};

/// The Q_Key of every GSI QP.
pub(crate) const GSI_QKEY: QKey = QKey(0x8001_0000);

const HOP_POINTER: usize = 6;
const HOP_COUNT: usize = 7;
const DIRECTED_SOURCE: Field = Field(256, 16);
const DIRECTED_DESTINATION: Field = Field(272, 16);
const INITIAL_PATH: usize = 128;
const RETURN_PATH: usize = 192;
const MAX_HOPS: u8 = 63;

/// How a node's own packet leaves it.
#[derive(Clone, Copy)]
pub enum Exit {
    /// By this port.
    Port(u8),
    /// As the switch's forwarding table says.
    Routed,
}

/// A management packet that a node sends.
#[derive(Clone, Copy)]
pub struct Packet {
    /// The way out.
    pub exit: Exit,
    /// The packet's headers.
    pub headers: Headers,
    /// The packet's payload.
    pub mad: Mad,
}

/// The fate of a management packet.
pub enum Disposal {
    /// The MAD is for the guest's SMI or GSI QP, if there is a guest.
    ForSoftware,
    /// The MAD breaks a rule.
    Dropped,
    /// This goes out in its place.
    Send(Box<Packet>),
}

impl Node {
    /// Takes a MAD for the SMI or the GSI that arrived on `port`, with this node's LID or the
    /// permissive one.
    pub fn take_mad(&mut self, port: u8, headers: &Headers, mad: Mad) -> Disposal {
        let Service::Ud(deth) = headers.service else {
            return Disposal::Dropped;
        };
        let is_subnet = headers.bth.destination == QpNumber(0);
        if is_subnet && mad.class() == CLASS_DIRECTED && self.tables.is_some() {
            return self.follow_route(port, headers, deth, mad).unwrap_or(Disposal::Dropped);
        }
        if !is_for_sma_or_pma(&mad.0) {
            return Disposal::ForSoftware;
        }
        let is_allowed = match mad.class() {
            CLASS_PERFORMANCE => !is_subnet && deth.qkey == GSI_QKEY,
            CLASS_DIRECTED => is_subnet && mad.0[HOP_POINTER] >= mad.0[HOP_COUNT],
            _ => is_subnet,
        };
        is_allowed
            .then(|| self.reply(port, headers, deth, mad))
            .flatten()
            .unwrap_or(Disposal::Dropped)
    }

    fn reply(&mut self, port: u8, request: &Headers, deth: Deth, mut mad: Mad) -> Option<Disposal> {
        let own = self.port(self.addressed_port(port));
        let pkey = match request.bth.destination {
            QpNumber(0) => request.bth.pkey,
            _ => own.pkey(own.find_pkey(request.bth.pkey)?),
        };
        let Lrh { source, destination, service_level } = request.lrh;
        let headers = Headers {
            lrh: Lrh { source: destination, destination: source, service_level },
            grh: request.grh.map(|grh| Grh {
                source: own.gid(),
                destination: grh.source,
                hop_limit: u8::MAX,
                ..grh
            }),
            bth: Bth { destination: deth.source, pkey, ..request.bth },
            service: Service::Ud(Deth { source: request.bth.destination, ..deth }),
            ..*request
        };
        let exit = if self.tables.is_some() && source != Lid::PERMISSIVE {
            Exit::Routed
        } else {
            Exit::Port(port)
        };
        self.answer(port, &mut mad).then(|| Disposal::Send(Box::new(Packet { exit, headers, mad })))
    }

    /// A switch's step along a directed route, which may begin or end with a part routed by LID.
    fn follow_route(
        &mut self,
        port: u8,
        headers: &Headers,
        deth: Deth,
        mut mad: Mad,
    ) -> Option<Disposal> {
        let hop = mad.0[HOP_POINTER];
        let hops = mad.0[HOP_COUNT];
        if hops > MAX_HOPS || hop > hops + 1 {
            return None;
        }
        let by_lid = |field: Field| {
            Some(Lid(field.get(&mad.0) as u16)).filter(|&lid| lid != Lid::PERMISSIVE)
        };
        let first = by_lid(DIRECTED_SOURCE);
        let last = by_lid(DIRECTED_DESTINATION);
        let along = |mad: &Mad, path: usize, hop: u8| {
            (Exit::Port(mad.0[path + usize::from(hop)]), Lid::PERMISSIVE)
        };
        let (next, (exit, destination)) = if Mad::IS_RETURNING.get(&mad.0) == 1 {
            let next = hop.checked_sub(1)?;
            (next, if next > 0 { along(&mad, RETURN_PATH, next) } else { (Exit::Routed, first?) })
        } else {
            if (1..=hops).contains(&hop) {
                mad.0[RETURN_PATH + usize::from(hop)] = port;
            }
            match last {
                _ if hop < hops => (hop + 1, along(&mad, INITIAL_PATH, hop + 1)),
                Some(last) if hop == hops => (hop + 1, (Exit::Routed, last)),
                _ => return self.reply(port, headers, deth, mad),
            }
        };
        mad.0[HOP_POINTER] = next;
        let source = if destination == Lid::PERMISSIVE { destination } else { self.port(0).lid };
        let headers = Headers { lrh: Lrh { source, destination, ..headers.lrh }, ..*headers };
        Some(Disposal::Send(Box::new(Packet { exit, headers, mad })))
    }
}
