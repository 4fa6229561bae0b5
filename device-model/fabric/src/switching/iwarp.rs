//! TCP segments to and from our RNICs.
//!
//! A port's RNIC takes the segments of its own connections and listeners. All others are the netdev's.

use vhca_abi::ids::{Mac, QpNumber};
use vhca_faults::PacketFault;
use vhca_hca::{Env, Event, Hca, Time};
use vhca_iwarp::TcpFrame;
use vhca_wire::FOREIGN;

use crate::{
    bridge::{Exit, Lan},
    hooks::DelayedSegment,
    network::{Network, Place, hops::Labelled},
    topology::End,
};

/// The most turns that each RNIC gets in one pass. A READ, its response and their ACKs take three.
const TURNS: usize = 3;
/// After a turn with more bytes than this, the UARs are polled first.
const SMALL_BYTES: usize = 16 << 10;

/// A segment on its way.
#[derive(Clone, Copy)]
struct Segment<'a> {
    frame: TcpFrame<'a>,
    from: End,
    /// Whether it has come from the Ethernet switch, and so has no cables to cross.
    is_foreign: bool,
}

/// The RNIC that a segment is for.
#[derive(Clone, Copy)]
struct Claim {
    hca: usize,
    port: End,
    qp: QpNumber,
}

impl Network {
    /// Lets the RNICs work, and carries what they send. Returns whether there was anything to do.
    #[inline(never)]
    pub(crate) fn run_rnics(&mut self, envs: &[Env], now: Time) -> bool {
        let mut worked = self.hcas.iter().any(Hca::has_work);
        while let Some(late) = self.delayed_segments.pop_due(now) {
            self.send_late_segment(envs, now, &late);
            worked = true;
        }
        let mut frames = std::mem::take(&mut self.frames);
        for _ in 0..TURNS {
            let mut bytes = 0;
            for (index, env) in envs.iter().enumerate() {
                self.hcas[index].transmit_frames(env, now, &mut frames);
                bytes += frames.bytes();
                for (frame, source) in frames.iter() {
                    let from = End { node: self.local[index], port: source.port };
                    match TcpFrame::parse(frame).filter(|_| self.port(from).carries(0)) {
                        Some(frame) => self.send_segment(
                            envs,
                            now,
                            Segment { frame, from, is_foreign: false },
                            source.qp,
                        ),
                        None => self.port_mut(from).counters.discards += 1,
                    }
                }
            }
            worked |= bytes > 0;
            if !(1..=SMALL_BYTES).contains(&bytes) {
                break;
            }
        }
        self.frames = frames;
        worked
    }

    /// Takes a frame from the Ethernet switch if it is for an RNIC, and returns whether it is.
    pub(super) fn take_segment(
        &mut self,
        envs: &[Env],
        now: Time,
        entry: Exit,
        frame: &[u8],
    ) -> bool {
        let Some(frame) = TcpFrame::parse(frame).filter(|frame| self.claim(frame).is_some()) else {
            return false;
        };
        let from = self.sender_of(Mac(frame.route.next_hop));
        let segment = Segment { frame, from, is_foreign: true };
        if let Exit::Tunnel(_) = entry {
            // The sender's host has the same fault rules.
            self.record(from, || frame.bytes.into(), None);
            self.carry_segment(envs, now, segment);
        } else {
            self.send_segment(envs, now, segment, QpNumber(0));
        }
        true
    }

    fn claim(&self, frame: &TcpFrame<'_>) -> Option<Claim> {
        let port = self.own_port(Mac(frame.route.own_mac))?;
        let Place::Local(hca) = self.nodes[port.node].place else { return None };
        Some(Claim { hca, port, qp: self.hcas[hca].claims(port.port, frame)? })
    }

    /// Shows a segment of the QP `sender` to the fault rules and the capture, and carries it.
    fn send_segment(&mut self, envs: &[Env], now: Time, segment: Segment<'_>, sender: QpNumber) {
        let Segment { frame, from, is_foreign } = segment;
        if !self.hooks_see_packets {
            return self.carry_segment(envs, now, segment);
        }
        let to = self.current_nickname(Mac(frame.route.own_mac));
        let qps = [sender, self.claim(&frame).map_or(sender, |claim| claim.qp)];
        let fired = self.fire_rules_for_segment(from, to, qps, !frame.payload().is_empty());
        let rule = fired.map(|rule| &mut self.packet_rules[rule]);
        let Some((fault, rule)) = rule.and_then(|rule| Some((rule.fault?, rule))) else {
            self.record(from, || frame.bytes.into(), None);
            self.delayed_segments.release(now, from);
            return self.carry_segment(envs, now, segment);
        };
        let bytes = match fault {
            PacketFault::Corrupt { is_silent } => {
                frame.with_flipped_bit(rule.trigger.choose(usize::MAX), is_silent)
            }
            _ => frame.bytes.into(),
        };
        let note = format!("the rule `{}` fired", rule.text);
        if let Place::Local(index) = self.nodes[from.node].place {
            envs[index]
                .emit(Event::Note(&format!("a TCP segment to {}: {note}", frame.route.local)));
        }
        let late = DelayedSegment { from, is_foreign, frame: bytes, note };
        match fault {
            PacketFault::Drop => self.record(from, || late.frame, Some(&late.note)),
            PacketFault::Delay(delay) => self.delayed_segments.push(now + delay, late),
            PacketFault::Reorder => self.delayed_segments.hold(now, from, late),
            PacketFault::Duplicate(delay) => {
                self.record(from, || frame.bytes.into(), None);
                self.delayed_segments.push(now + delay, late);
                self.carry_segment(envs, now, segment);
            }
            PacketFault::Corrupt { is_silent: true } => self.send_late_segment(envs, now, &late),
            PacketFault::Corrupt { is_silent: false } => {
                // The port at the cable's other end finds the FCS wrong.
                self.record(from, || late.frame, Some(&late.note));
                self.count_bad_packet(
                    self.peer(from).filter(|&to| !self.is_remote(to)).unwrap_or(from),
                );
            }
        }
    }

    fn send_late_segment(&mut self, envs: &[Env], now: Time, late: &DelayedSegment) {
        let &DelayedSegment { from, is_foreign, .. } = late;
        self.record(from, || late.frame.clone(), Some(&late.note));
        if let Some(frame) = TcpFrame::parse(&late.frame) {
            self.carry_segment(envs, now, Segment { frame, from, is_foreign });
        }
    }

    fn carry_segment(&mut self, envs: &[Env], now: Time, segment: Segment<'_>) {
        let Segment { frame, from, is_foreign } = segment;
        let to = self.current_nickname(Mac(frame.route.own_mac));
        let load = Labelled::of_frame(self.port(from).lid, to, frame.bytes.len());
        let claim = self.claim(&frame);
        let has_arrived = match to {
            _ if is_foreign => claim.is_some_and(|claim| self.admit(claim.port, load).is_ok()),
            _ if self.port(from).has_lid(to) => true,
            FOREIGN => self.leave(from, load).is_ok(),
            _ => self.route_by_hops(from, load).is_ok(),
        };
        match claim {
            _ if !has_arrived => {}
            Some(Claim { hca, port, .. }) if self.port(port).carries(0) => {
                self.hcas[hca].receive_frame(&envs[hca], now, port.port, &frame);
            }
            Some(Claim { port, .. }) => self.port_mut(port).counters.discards += 1,
            None => self.switch_frame(now, Lan::Data, None, self.origin(from), frame.bytes),
        }
    }
}
