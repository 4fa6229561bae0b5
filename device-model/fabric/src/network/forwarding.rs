//! Carrying packets from port to port, as the switches' tables say, and counting them on the way.
//!
//! This is the fast path. `hops` has the slow one, with the checks that are usually off.

use vhca_abi::{
    command::PortState,
    ids::{Lid, QpNumber},
};
use vhca_hca::PacketBatch;
use vhca_management::Node;
use vhca_wire::Headers;

use super::{Cable, Network, NetworkNode, Place, flows::Volume};
use crate::topology::End;

/// Wrong forwarding tables can make a loop, so a packet is dropped after this many links.
pub(crate) const MAX_HOPS: usize = 64;
/// A port's data counters leave the VCRC out.
const VCRC_BYTES: u64 = 2;

/// All that the links and the switches see of a packet batch.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) lid: Lid,
    /// The destination QP. Switches treat the SMI's and the GSI's packets apart.
    qp: QpNumber,
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
}

impl Load {
    #[inline(always)]
    pub(crate) fn of(batch: &PacketBatch<'_>) -> Self {
        let headers = batch.first();
        Self {
            lid: headers.lrh.destination,
            qp: headers.bth.destination,
            packets: batch.count() as u64,
            bytes: batch.wire_bytes() as u64,
        }
    }

    /// Data packets for `lid`, as many as `volume` has.
    pub(crate) fn sum(lid: Lid, Volume { packets, bytes, .. }: Volume) -> Self {
        Self { lid, qp: QpNumber::MULTICAST, packets, bytes }
    }

    pub(super) fn is_smp(self) -> bool {
        self.qp == QpNumber(0)
    }

    pub(crate) fn is_mad(self) -> bool {
        self.qp.0 <= 1
    }

    #[inline]
    fn words(self) -> u64 {
        (self.bytes - VCRC_BYTES * self.packets) / 4
    }

    /// Whether a port in `state` carries the load. SMPs need only INIT, and data needs `for_data`.
    #[inline]
    fn passes(self, state: PortState, for_data: PortState) -> bool {
        state.0 >= for_data.0 || (self.is_smp() && state.0 >= PortState::INIT.0)
    }
}

/// Whether the packet travels on VL15, which needs no active port.
#[inline]
pub(crate) fn is_smp(headers: &Headers) -> bool {
    headers.bth.destination == QpNumber(0)
}

/// Whether unicast packets that have come in to `node` go no further.
#[inline(always)]
pub(crate) fn ends_at(node: &Node, load: Load) -> bool {
    node.tables.is_none() || load.lid == Lid::PERMISSIVE || node.port(0).has_lid(load.lid)
}

/// The parts of a node that one hop needs, so that the hop looks the node up once.
pub(super) struct Hop<'a> {
    node: &'a mut Node,
    cables: &'a mut [Cable],
    forwarded: &'a mut u64,
    no_route: &'a mut u64,
}

impl Hop<'_> {
    /// Returns the other end of the link, if the port's state lets the load leave.
    #[inline(always)]
    pub(super) fn send(&mut self, port: u8, load: Load) -> Option<End> {
        let cable = self.cables.get_mut(usize::from(port))?;
        let port = self.node.port_mut(port);
        if cable.peer.is_none() || !load.passes(port.state, PortState::ACTIVE) {
            port.counters.count_inactive(load.packets);
            return None;
        }
        port.counters.sent_packets += load.packets;
        port.counters.sent_words += load.words();
        cable.packets += load.packets;
        cable.bytes += load.bytes;
        cable.peer
    }

    /// Returns `None` if the port's state does not let the load in.
    #[inline(always)]
    pub(super) fn take(&mut self, port: u8, load: Load) -> Option<()> {
        let port = self.node.port_mut(port);
        if !load.passes(port.state, PortState::ARMED) {
            port.counters.count_inactive(load.packets);
            return None;
        }
        port.counters.received_packets += load.packets;
        port.counters.received_words += load.words();
        Some(())
    }

    /// The port by which a switch sends on what has come in on `port`.
    #[inline(always)]
    fn relay(&mut self, port: u8, load: Load) -> Option<u8> {
        let exit = self.node.tables.as_ref()?.route(load.lid);
        let exit = exit.filter(|&exit| (1..self.cables.len()).contains(&exit.into()));
        if exit.is_some() {
            *self.forwarded += load.packets;
        } else {
            self.node.port_mut(port).counters.count_unrouted(load.packets);
            *self.no_route += load.packets;
        }
        exit
    }
}

impl Network {
    /// Returns the port at which unicast packets end, unless they are lost on the way.
    #[inline]
    pub(crate) fn route(&mut self, from: End, load: Load) -> Option<End> {
        let mut hop = self.hop(from.node);
        let mut exit = from.port;
        if hop.node.port(exit).has_lid(load.lid) {
            return Some(from);
        }
        for _ in 0..MAX_HOPS {
            let to = hop.send(exit, load)?;
            hop = self.hop(to.node);
            hop.take(to.port, load)?;
            if ends_at(hop.node, load) {
                return Some(to);
            }
            exit = hop.relay(to.port, load)?;
        }
        *hop.no_route += load.packets;
        None
    }

    /// Returns the port by which a switch forwards unicast packets that have arrived at `at`.
    pub(crate) fn exit_port(&mut self, at: End, load: Load) -> Option<End> {
        Some(End { port: self.hop(at.node).relay(at.port, load)?, ..at })
    }

    #[inline(always)]
    pub(super) fn hop(&mut self, node_index: usize) -> Hop<'_> {
        let NetworkNode { place, cables, forwarded, no_route } = &mut self.nodes[node_index];
        let node = match place {
            Place::Local(index) => self.hcas[*index].node_mut(),
            Place::Passive(node) | Place::Remote(node, _) => node,
        };
        Hop { node, cables, forwarded, no_route }
    }

    /// The links over which the forwarding tables lead from `from` to `lid`.
    pub(crate) fn path(&self, from: End, lid: Lid) -> impl Iterator<Item = [End; 2]> {
        let link = |exit| Some([exit, self.peer(exit)?]);
        let first = link(from).filter(|_| !self.port(from).has_lid(lid));
        let next = move |&[_, to]: &[End; 2]| {
            link(End { port: self.node(to.node).tables.as_ref()?.route(lid)?, ..to })
        };
        std::iter::successors(first, next).take(MAX_HOPS)
    }
}
