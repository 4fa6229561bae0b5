//! Metering the traffic between this process's HCAs, which decides on which threads they run.

use std::{collections::BTreeMap, ops::AddAssign};

use vhca_abi::ids::Lid;
use vhca_hca::PacketBatch;

use super::{Network, Place, forwarding::Load};
use crate::topology::End;

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// The packet batches.
    pub batches: u64,
    /// The packets in them.
    pub packets: u64,
    /// Their size on a link.
    pub bytes: u64,
}

impl Volume {
    #[inline]
    pub(crate) fn of(batch: &PacketBatch<'_>) -> Self {
        Self { batches: 1, packets: batch.count() as u64, bytes: batch.wire_bytes() as u64 }
    }
}

impl AddAssign for Volume {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.batches += other.batches;
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

/// The packets that one HCA's port has sent to one LID of an HCA in this process.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The index of the sending HCA.
    pub from: usize,
    /// The index of the receiving HCA.
    pub to: usize,
    /// The traffic since the flows were last taken.
    pub volume: Volume,
    pub(crate) from_port: u8,
    pub(crate) to_port: u8,
    pub(crate) lid: Lid,
}

/// By the sender's node and port, and the LID.
pub(crate) type Flows = BTreeMap<(usize, u8, u16), Volume>;

/// Whether only the forwarding tables decide where a batch goes. MADs and multicast need more.
#[inline]
pub(crate) fn is_unicast_data(batch: &PacketBatch<'_>) -> bool {
    let headers = batch.first();
    headers.bth.destination.0 > 1 && !headers.lrh.destination.is_multicast()
}

impl Network {
    #[inline]
    pub(crate) fn meter(&mut self, from: End, batch: &PacketBatch<'_>) {
        if self.flows.is_some() && is_unicast_data(batch) {
            self.add_to_flow(from, batch.first().lrh.destination, Volume::of(batch));
        }
    }

    pub(crate) fn add_to_flow(&mut self, from: End, lid: Lid, volume: Volume) {
        if let Some(flows) = &mut self.flows {
            *flows.entry((from.node, from.port, lid.0)).or_default() += volume;
        }
    }

    /// Returns the metered flows that the forwarding tables now lead to an HCA in this process, in
    /// the order of their senders, ports and LIDs.
    pub(crate) fn routed_flows(&mut self) -> Vec<Flow> {
        let metered = self.flows.clone().unwrap_or_default();
        let route = |((node, port, lid), volume)| {
            // An empty load changes no counter.
            let end = self.route(End { node, port }, Load::sum(Lid(lid), Volume::default()))?;
            match (&self.nodes[node].place, &self.nodes[end.node].place) {
                (&Place::Local(from), &Place::Local(to)) => Some(Flow {
                    from,
                    to,
                    volume,
                    from_port: port,
                    to_port: end.port,
                    lid: Lid(lid),
                }),
                _ => None,
            }
        };
        metered.into_iter().filter_map(route).collect()
    }
}
