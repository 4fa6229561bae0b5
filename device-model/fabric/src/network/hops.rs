//! The slow path from port to port, on which switches enforce partitions and cables can be bad.

use vhca_abi::ids::Lid;
use vhca_hca::PacketBatch;
use vhca_management::{Direction, Label};
use vhca_wire::{DEFAULT_PKEY, FOREIGN, Headers};

use super::{
    Network,
    flows::Volume,
    forwarding::{Load, MAX_HOPS, ends_at},
    losses::Discard,
};
use crate::topology::End;

/// A load, with the fields that only the slow path looks at.
#[derive(Clone, Copy)]
pub(crate) struct Labelled {
    pub(crate) load: Load,
    pub(crate) label: Label,
}

impl Labelled {
    pub(crate) fn of(batch: &PacketBatch<'_>) -> Self {
        Self { load: Load::of(batch), label: label_of(&batch.first()) }
    }

    /// An Ethernet frame of this many bytes, between the ports with these nicknames.
    pub(crate) fn of_frame(source: Lid, destination: Lid, bytes: usize) -> Self {
        let volume = Volume { packets: 1, bytes: bytes as u64, ..Volume::default() };
        let label = Label { source, destination, pkey: DEFAULT_PKEY, service_level: 0 };
        Self { load: Load::sum(destination, volume), label }
    }

    /// Gives the packets the LIDs of `headers`, as a router does.
    pub(crate) fn readdress(&mut self, headers: &Headers) {
        self.load.lid = headers.lrh.destination;
        self.label = label_of(headers);
    }
}

fn label_of(Headers { lrh, bth, .. }: &Headers) -> Label {
    Label {
        source: lrh.source,
        destination: lrh.destination,
        pkey: bth.pkey,
        service_level: lrh.service_level,
    }
}

impl Network {
    /// Whether a packet could be lost on a route on which all is active.
    pub(crate) fn checks_hops(&self) -> bool {
        self.has_partitions || self.cable_faults.has_noise()
    }

    /// Does what [`Network::route`] does, for packets that are not for `from` itself.
    pub(crate) fn route_by_hops(
        &mut self,
        mut from: End,
        packets: Labelled,
    ) -> Result<End, Discard> {
        for _ in 0..MAX_HOPS {
            let to = self.cross(from, packets)?;
            if ends_at(self.node(to.node), packets.load) {
                return Ok(to);
            }
            from = self.exit_port(to, packets.load).ok_or(Discard::NoRoute(to))?;
        }
        self.nodes[from.node].no_route += packets.load.packets;
        Err(Discard::Loop)
    }

    /// Sends packets over one link, and returns its other end.
    pub(crate) fn cross(&mut self, from: End, packets: Labelled) -> Result<End, Discard> {
        let to = self.leave(from, packets)?;
        self.admit(to, packets).map(|()| to)
    }

    /// Sends packets out of a port. Returns the other end of its link.
    pub(crate) fn leave(&mut self, from: End, packets: Labelled) -> Result<End, Discard> {
        self.enforce_partition(from, Direction::Outbound, packets)?;
        let to =
            self.hop(from.node).send(from.port, packets.load).ok_or(Discard::Inactive(from))?;
        self.port_mut(from).counters.sent_multicast += self.multicast(packets.load);
        Ok(to)
    }

    /// Lets packets in at a port.
    pub(crate) fn admit(&mut self, to: End, packets: Labelled) -> Result<(), Discard> {
        self.hop(to.node).take(to.port, packets.load).ok_or(Discard::Inactive(to))?;
        self.port_mut(to).counters.received_multicast += self.multicast(packets.load);
        if self.cable_faults.has_noise() && self.spoils(to, packets.load) {
            return Err(Discard::SymbolError(to));
        }
        self.enforce_partition(to, Direction::Inbound, packets)
    }

    fn enforce_partition(
        &mut self,
        at: End,
        direction: Direction,
        packets: Labelled,
    ) -> Result<(), Discard> {
        let Labelled { load, label } = packets;
        let is_exempt = !self.has_partitions || load.is_smp();
        if is_exempt
            || self.node_mut(at.node).enforce_partition(at.port, direction, label, load.packets)
        {
            return Ok(());
        }
        self.may_have_traps.insert(at.node);
        Err(Discard::Partition(at))
    }

    fn multicast(&self, load: Load) -> u64 {
        let is_group = load.lid.is_multicast() && !(self.is_ethernet() && load.lid == FOREIGN);
        if is_group { load.packets } else { 0 }
    }

    /// The ports by which a switch sends on the multicast packets that have come in at `at`.
    pub(crate) fn replicate(&mut self, at: End, load: Load) -> Vec<End> {
        let tables = self.node(at.node).tables.as_ref();
        let floods =
            |&port: &u8| port != at.port && tables.is_some_and(|it| it.floods(load.lid, port));
        let ports = (1..=self.node(at.node).port_count()).filter(floods);
        let exits: Vec<_> = ports.map(|port| End { port, ..at }).collect();
        self.nodes[at.node].forwarded += exits.len() as u64 * load.packets;
        exits
    }

    /// The ports at which multicast packets end that have come in at `first`. No switch copies them
    /// twice, even if the tables have a loop.
    #[cold]
    pub(crate) fn flood(&mut self, first: Option<End>, packets: Labelled) -> Vec<End> {
        let mut reached = Vec::new();
        let mut entries = Vec::from_iter(first);
        let mut passed = Vec::new();
        while let Some(at) = entries.pop() {
            if !self.is_switch(at.node) {
                reached.push(at);
            } else if !passed.contains(&at.node) {
                passed.push(at.node);
                let exits = self.replicate(at, packets.load);
                entries.extend(exits.into_iter().filter_map(|exit| self.cross(exit, packets).ok()));
            }
        }
        reached
    }
}
