//! Why the network has lost packets. No packet tells, so the cause is noted where it is lost.

use std::collections::HashMap;

use vhca_abi::{
    command::PortState,
    ids::{Lid, Psn, QpNumber},
};
use vhca_wire::{Headers, Service};

use super::{Network, forwarding::MAX_HOPS};
use crate::topology::End;

/// The most destinations that are remembered. A guest can send to any.
const MAX_DESTINATIONS: usize = 1 << 16;

/// Why a port has discarded a packet.
#[derive(Clone, Copy)]
pub(crate) enum Discard {
    Inactive(End),
    NoCable(End),
    NoRoute(End),
    Loop,
    Partition(End),
    SymbolError(End),
    NoLane(End),
    Expired(End),
    Overflow(End),
    NoGrh(End),
    HopLimit(End),
    UnknownGid(End),
}

/// A UC or UD packet that has been lost.
pub(crate) struct Loss {
    /// The node and the QP that have sent it.
    pub(crate) from: usize,
    pub(crate) qp: QpNumber,
    pub(crate) is_datagram: bool,
    pub(crate) lid: Lid,
    pub(crate) cause: String,
}

#[derive(Default)]
pub(crate) struct Losses {
    /// The latest reliable packet that was lost on its way to each QP: its PSN, and the cause.
    reliable: HashMap<(Lid, QpNumber), (Psn, String)>,
    news: Vec<Loss>,
    /// The QP whose quantum is being delivered. A UC packet does not name it.
    pub(crate) sender: QpNumber,
    /// Beyond a router, the port that has sent the packet in hand, and the DLID that it had there.
    pub(crate) origin: Option<(End, Lid)>,
}

impl Losses {
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub(crate) fn take_news(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.news)
    }

    /// Returns why a packet for this QP was lost, if that has happened to `psn` or to a later one.
    pub(crate) fn cause(&self, to: (Lid, QpNumber), psn: Psn) -> Option<&str> {
        // No QP has more packets than this outstanding, so the loss of a later PSN is another QP's.
        const WINDOW: u32 = 1 << 20;
        let (lost, cause) = self.reliable.get(&to)?;
        (lost.0.wrapping_sub(psn.0) & Psn::MAX < WINDOW).then_some(cause)
    }

    /// Notes that a packet which has left by `from` is lost, since `cause`.
    pub(crate) fn note(&mut self, from: End, headers: &Headers, cause: String) {
        let (from, lid) = self.origin.unwrap_or((from, headers.lrh.destination));
        let qp = match headers.service {
            Service::Ud(deth) => deth.source,
            Service::Uc => self.sender,
            _ => {
                if self.reliable.len() == MAX_DESTINATIONS {
                    self.reliable.clear();
                }
                self.reliable.insert((lid, headers.bth.destination), (headers.bth.psn, cause));
                return;
            }
        };
        let is_datagram = matches!(headers.service, Service::Ud(_));
        self.news.push(Loss { from: from.node, qp, is_datagram, lid, cause });
    }
}

impl Network {
    /// Notes why unicast packets from `from` have found no way to their port on the fast path.
    #[cold]
    pub(crate) fn note_unrouted(&mut self, from: End, headers: &Headers) {
        let links: Vec<_> = self.path(from, headers.lrh.destination).collect();
        let mut ends = [from].into_iter().chain(links.iter().flatten().copied());
        let discard =
            match (ends.find(|&end| self.port(end).state != PortState::ACTIVE), links.last()) {
                (Some(end), _) => Discard::Inactive(end),
                _ if links.len() == MAX_HOPS => Discard::Loop,
                (_, Some(&[_, end])) => Discard::NoRoute(end),
                (_, None) => Discard::NoCable(from),
            };
        self.note_discard(from, headers, discard);
    }

    /// Notes that packets which have left by `from` are lost.
    #[cold]
    pub(crate) fn note_discard(&mut self, from: End, headers: &Headers, discard: Discard) {
        let port = |end: End| self.name_of(end);
        let node = |end: End| &self.node(end.node).name;
        let cause = match discard {
            Discard::Inactive(at) => format!("the link at {} is not active", port(at)),
            Discard::NoCable(at) => format!("{} has no cable", port(at)),
            Discard::NoRoute(at) => {
                format!("`{}` has no route to LID {}", node(at), headers.lrh.destination.0)
            }
            Discard::Loop => format!("the route has over {MAX_HOPS} hops"),
            Discard::Partition(at) => {
                format!(
                    "{} enforces partitions, and its table does not admit the P_Key {:#06x}",
                    port(at),
                    headers.bth.pkey
                )
            }
            Discard::SymbolError(at) => format!("the cable at {} has symbol errors", port(at)),
            Discard::NoLane(at) => {
                format!("{} maps SL {} to no data VL", port(at), headers.lrh.service_level)
            }
            Discard::Expired(at) => {
                format!("the head-of-queue lifetime ran out at {}, as in a credit loop", port(at))
            }
            Discard::Overflow(at) => {
                format!("a VL of {} is stalled, and its transmit queue is full", port(at))
            }
            Discard::NoGrh(at) => {
                format!("the router `{}` forwards only packets with a GRH", node(at))
            }
            Discard::HopLimit(at) => {
                format!("the GRH's hop limit ran out at the router `{}`", node(at))
            }
            Discard::UnknownGid(at) => {
                format!("the router `{}` has no route to the DGID", node(at))
            }
        };
        self.losses.note(from, headers, cause);
    }
}
