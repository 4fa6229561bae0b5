//! The fault rules for packets: which packets each one looks at.

use vhca_abi::ids::{Lid, QpNumber};
use vhca_faults::{PacketFault, PacketFilter, PacketKind, RuleError};
use vhca_hca::Payload;
use vhca_wire::{Gid, Headers};

use crate::{
    hooks::{PacketRule, Packets},
    network::Network,
    topology::End,
};

/// The management class of subnet administration, in the second byte of a MAD.
const SA_CLASS: u8 = 0x03;

impl Network {
    /// Looks up the names in `filter`.
    pub(crate) fn find_packets(&self, filter: &PacketFilter) -> Result<Packets, RuleError> {
        let hca = |name: &Option<String>, may_be_remote| {
            name.as_ref().map(|name| Ok(vec![self.find_end_node(name, may_be_remote)?])).transpose()
        };
        Ok(Packets {
            links: filter.link.as_ref().map(|place| self.find_links(place)).transpose()?,
            from: hca(&filter.from, filter.is_partition)?,
            to: hca(&filter.to, true)?,
            either_way: filter.is_partition,
            with_services: filter.is_partition,
            qp: filter.qp,
            kind: filter.kind,
        })
    }

    pub(crate) fn add_packet_rule(&mut self, rule: PacketRule) {
        let place = self.packet_rules.partition_point(|older| older.id < rule.id);
        self.packet_rules.insert(place, rule);
        self.update_fast_path();
    }

    pub(crate) fn remove_packet_rule(&mut self, id: u64) {
        self.packet_rules.retain(|rule| rule.id != id);
        self.update_fast_path();
    }

    /// Shows a packet to each rule that applies to it. Returns the first rule that acts on it.
    pub(super) fn fire_rules(
        &mut self,
        from: End,
        sender: QpNumber,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Option<usize> {
        let to = (headers.lrh.destination, headers.grh.map(|grh| grh.destination));
        self.fire_rules_that(!payload.is_empty(), |network, packets| {
            packets.has_kind(sender, headers, payload)
                && network.has_route(packets, from, to, || network.whole_path(from, headers))
        })
    }

    /// Does the same for a TCP segment to the port with the nickname `to`, between the QPs `qps`.
    pub(super) fn fire_rules_for_segment(
        &mut self,
        from: End,
        to: Lid,
        qps: [QpNumber; 2],
        has_payload: bool,
    ) -> Option<usize> {
        self.fire_rules_that(has_payload, |network, packets| {
            packets.qp.is_none_or(|qp| qps.contains(&qp))
                && packets.kind.is_none_or(|kind| kind == PacketKind::Ack && !has_payload)
                && network.has_route(packets, from, (to, None), || network.path(from, to).collect())
        })
    }

    fn fire_rules_that(
        &mut self,
        has_payload: bool,
        applies: impl Fn(&Self, &Packets) -> bool,
    ) -> Option<usize> {
        let mut first = None;
        for index in 0..self.packet_rules.len() {
            let PacketRule { fault, packets, .. } = &self.packet_rules[index];
            let needs_payload = *fault == Some(PacketFault::Corrupt { is_silent: true });
            let applies = (has_payload || !needs_payload) && applies(self, packets);
            let rule = &mut self.packet_rules[index];
            if applies && rule.trigger.fires() {
                first = first.or(rule.fault.map(|_| index));
                if std::mem::take(&mut rule.begins_timed_rule) {
                    self.counted_rules.push(rule.id);
                }
            }
        }
        first
    }

    fn has_route(
        &self,
        packets: &Packets,
        from: End,
        (lid, gid): (Lid, Option<Gid>),
        path: impl FnOnce() -> Vec<[End; 2]>,
    ) -> bool {
        let is_receiver =
            |&node_index: &usize| self.node(node_index).is_reached(self.port(from), lid, gid);
        let goes = |senders: &Option<Vec<usize>>, receivers: &Option<Vec<usize>>| {
            senders.as_ref().is_none_or(|senders| senders.contains(&from.node))
                && receivers.as_ref().is_none_or(|receivers| receivers.iter().any(is_receiver))
        };
        (goes(&packets.from, &packets.to) || packets.either_way && goes(&packets.to, &packets.from))
            && packets
                .links
                .as_ref()
                .is_none_or(|ends| path().as_flattened().iter().any(|end| ends.contains(end)))
    }
}

impl Packets {
    fn has_kind(&self, sender: QpNumber, headers: &Headers, payload: Payload<'_>) -> bool {
        let receiver = headers.bth.destination;
        let has_qp = match (self.qp, receiver.0) {
            (Some(qp), _) => qp == receiver || qp == sender.on_wire(),
            // A node that lost its SA could reach no third node either.
            (None, 1) => self.with_services && payload.to_vec().get(1) != Some(&SA_CLASS),
            (None, number) => number != 0,
        };
        has_qp && self.kind.is_none_or(|kind| kind == PacketKind::of(headers.operation))
    }
}
