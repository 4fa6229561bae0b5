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
        let lid = headers.lrh.destination;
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
    /// Notes why unicast packets from `from` have found no way to their port.
    #[cold]
    pub(crate) fn note_unrouted(&mut self, from: End, headers: &Headers) {
        let lid = headers.lrh.destination;
        let links: Vec<_> = self.path(from, lid).collect();
        let mut ends = [from].into_iter().chain(links.iter().flatten().copied());
        let down = ends.find(|&end| self.port(end).state != PortState::ACTIVE);
        let cause = match (down, links.last()) {
            (Some(end), _) => format!("the link at {} is not active", self.name_of(end)),
            _ if links.len() == MAX_HOPS => format!("the route has over {MAX_HOPS} hops"),
            (_, Some([_, end])) => {
                format!("`{}` has no route to LID {}", self.node(end.node).name, lid.0)
            }
            (_, None) => format!("{} has no cable", self.name_of(from)),
        };
        self.losses.note(from, headers, cause);
    }
}
