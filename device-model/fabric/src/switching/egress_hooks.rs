//! The egress hooks, which stand between a sender and its link: the tap, the fault rules and the
//! capture.

use vhca_abi::ids::QpNumber;
use vhca_faults::PacketFault;
use vhca_hca::{AddressSpace, Detail, Env, Event, PacketBatch, Time, WirePacket};
use vhca_wire::Headers;

use crate::{
    hooks::{Delayed, Verdict},
    network::{Network, Place, hops::Labelled},
    topology::End,
};

const ICRC_BYTES: usize = 4;
const VCRC_BYTES: usize = 2;

/// Where a packet comes from.
#[derive(Clone, Copy)]
pub(crate) struct Sender<'a> {
    pub(crate) from: End,
    pub(crate) qp: QpNumber,
    /// The packet's bytes, if it has come from the Ethernet switch.
    pub(crate) frame: Option<&'a [u8]>,
}

impl Network {
    /// Makes packets pass one by one through [`Network::run_egress_hooks`] if anything must see them.
    pub(crate) fn update_fast_path(&mut self) {
        self.hooks_see_packets = self.tap.is_some()
            || self.wire.wants(Detail::Coarse)
            || self.is_traced
            || self.cable_faults.has_noise()
            || !self.packet_rules.is_empty();
        self.has_egress_hooks = self.hooks_see_packets
            || self.is_ethernet()
            || self.flows.is_some()
            || self.checks_hops()
            || self.pace.factor.is_some();
    }

    /// Shows a batch of one packet to the hooks. Returns whether the packet goes on at once.
    #[cold]
    pub(crate) fn run_egress_hooks(
        &mut self,
        envs: &[Env],
        now: Time,
        Sender { from, qp: sender, frame }: Sender<'_>,
        packet: &PacketBatch<'_>,
    ) -> bool {
        let headers = packet.first();
        let payload = packet.payload(&packet.packets()[0]);
        let bytes = || frame.map_or_else(|| headers.encode(&payload.to_vec()), Vec::from);
        let tapped = match self.tap.as_mut().map(|tap| tap.inspect(now, &headers, payload)) {
            None | Some(Verdict::Pass) => None,
            Some(Verdict::Drop) => Some(PacketFault::Drop),
            Some(Verdict::Delay(delay)) => Some(PacketFault::Delay(delay)),
            Some(Verdict::Duplicate(delay)) => Some(PacketFault::Duplicate(delay)),
        };
        let fired = self.fire_rules(from, sender, &headers, payload);
        let Some((fault, rule)) =
            tapped.map(|fault| (fault, "tap".into())).or(fired.and_then(|rule| {
                let rule = &self.packet_rules[rule];
                Some((rule.fault?, rule.text.clone()))
            }))
        else {
            self.record(from, bytes, None);
            self.delayed.release(now, from);
            return true;
        };

        let note = format!("the rule `{rule}` fired");
        if let Place::Local(index) = self.nodes[from.node].place {
            let note = format!("{} with PSN {}: {note}", headers.operation, headers.bth.psn.0);
            envs[index].emit(Event::Note(&note));
        }
        if matches!(fault, PacketFault::Drop | PacketFault::Corrupt { is_silent: false }) {
            self.losses.note(from, &headers, note.clone());
        }
        let late = Delayed {
            from,
            qp: sender,
            headers,
            is_foreign: frame.is_some(),
            payload: payload.to_vec(),
            note,
        };
        match fault {
            PacketFault::Drop => self.record(from, bytes, Some(&late.note)),
            PacketFault::Delay(delay) => self.delayed.push(now + delay, late),
            PacketFault::Reorder => self.delayed.hold(now, from, late),
            PacketFault::Duplicate(delay) => {
                self.record(from, bytes, None);
                self.delayed.push(now + delay, late);
            }
            PacketFault::Corrupt { is_silent } => {
                let bit =
                    fired.map_or(0, |rule| self.packet_rules[rule].trigger.choose(usize::MAX));
                let cables = fired.and_then(|rule| self.packet_rules[rule].packets.links.clone());
                self.corrupt(envs, now, late, bit, is_silent, &cables.unwrap_or_default());
            }
        }
        matches!(fault, PacketFault::Duplicate(_))
    }

    /// Sends a packet whose time has come.
    #[cold]
    pub(crate) fn send_late(&mut self, envs: &[Env], now: Time, packet: &Delayed) {
        self.record(packet.from, || packet.headers.encode(&packet.payload), Some(&packet.note));
        self.losses.sender = packet.qp;
        PacketBatch::with_one(packet.headers, &packet.payload, |batch| {
            if packet.is_foreign {
                self.deliver_foreign(envs, now, batch)
            } else {
                self.forward(envs, now, packet.from, batch)
            }
        });
    }

    /// Shows a packet to the capture, if there is one.
    pub(crate) fn record(
        &mut self,
        from: End,
        bytes: impl FnOnce() -> Vec<u8>,
        note: Option<&str>,
    ) {
        if self.wire.wants(Detail::Coarse) {
            let mut bytes = bytes();
            if !self.is_ethernet() {
                Headers::assign_lane(&mut bytes, |level| {
                    self.port(from).lane_for(0, level).unwrap_or(0)
                });
            }
            let packet = WirePacket { port: self.name_of(from), bytes, note: note.map(Into::into) };
            self.wire.emit(&AddressSpace::default(), Event::OnWire(&packet));
        }
    }

    /// Flips a bit of the payload or, if there is none, of the ICRC.
    fn corrupt(
        &mut self,
        envs: &[Env],
        now: Time,
        mut packet: Delayed,
        bit: usize,
        is_silent: bool,
        cables: &[End],
    ) {
        let length = packet.payload.len();
        let mask = 1 << (bit % 8);
        let place = (bit / 8).checked_rem(length);
        if is_silent {
            place.into_iter().for_each(|place| packet.payload[place] ^= mask);
            return self.send_late(envs, now, &packet);
        }
        let mut bytes = packet.headers.encode(&packet.payload);
        let crcs = packet.headers.ethernet().map_or(ICRC_BYTES + VCRC_BYTES, |_| ICRC_BYTES);
        let payload_start = bytes.len() - crcs - length.next_multiple_of(4);
        bytes[payload_start + place.unwrap_or(0)] ^= mask;
        self.record(packet.from, || bytes, Some(&packet.note));
        self.carry_to_bad_cable(&packet, cables);
    }

    /// Takes a packet over the first of `cables` on its path, or else over its sender's, and counts it
    /// as bad there. Each switch checks the CRC before it forwards, so no later port sees it.
    fn carry_to_bad_cable(&mut self, packet: &Delayed, cables: &[End]) {
        let path = self.whole_path(packet.from, &packet.headers);
        let bad =
            path.iter().position(|link| link.iter().any(|end| cables.contains(end))).unwrap_or(0);
        let packets = PacketBatch::with_one(packet.headers, &packet.payload, Labelled::of);
        let mut blamed = packet.from;
        for &[from, to] in path.iter().take(bad + 1) {
            if self.cross(from, packets).is_err() {
                return;
            }
            // The packet never reaches another host's counters, so this end of the cable stands in.
            blamed = if self.is_remote(to) { from } else { to };
        }
        self.count_bad_packet(blamed);
    }
}
