//! Feeding paced links from the guests' QPs. A QP whose VL is full is set aside, and the others go on.

use std::collections::{HashMap, HashSet, VecDeque};

use vhca_abi::{command::PortState, ids::QpNumber};
use vhca_hca::{Env, PacketBatch, Quantum, Time, TxClass};

use super::queues::{Contents, GuestPacket, LaneId, Transit};
use crate::{
    arbiter::Carrier,
    network::{Network, Place, hops::Labelled},
    topology::End,
};

/// A VL of an HCA takes another quantum only while it has fewer bytes than this.
const FULL_BYTES: u64 = 4096;
/// The most quanta in one pass that wait for no VL, such as those in loopback.
const UNPACED_QUANTA: usize = 64;
/// The most QPs of each class and HCA that are looked at in one go.
const MOST_TURNS: usize = 1024;

#[derive(Default)]
pub(super) struct Senders {
    /// The QPs that wait for each VL, in the order in which they came. No list is empty.
    waiting: HashMap<LaneId, VecDeque<QpNumber>>,
    /// The same QPs, so that none is in a list twice.
    is_waiting: HashSet<(LaneId, QpNumber)>,
    /// The VLs that have room again for the QPs that wait.
    with_room: Vec<LaneId>,
    unpaced_quanta: usize,
    /// Whether an HCA may have something new to send.
    has_news: bool,
}

impl Senders {
    pub(super) fn begin_pass(&mut self) {
        self.unpaced_quanta = 0;
    }

    pub(super) fn note_news(&mut self) {
        self.has_news = true;
    }

    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }
}

impl Network {
    /// Copies the packets that an HCA sends into the queues of its port.
    pub(crate) fn send_paced(
        &mut self,
        envs: &[Env],
        now: Time,
        from: End,
        batch: &PacketBatch<'_>,
    ) {
        let qp = self.losses.sender;
        for single in batch.split() {
            let headers = single.first();
            let first_lid = headers.lrh.destination;
            if first_lid.is_multicast() {
                self.deliver(envs, now, [from, from], &single);
            }
            let payload = single.payload(&single.packets()[0]).to_vec();
            let contents =
                Contents::Guest(Box::new(GuestPacket { from, qp, first_lid, headers, payload }));
            self.pace.guest_packets += 1;
            let transit = Transit {
                packet: Labelled::of(&single),
                credit_owner: None,
                copies: None,
                hops: 0,
                contents,
            };
            self.enqueue(from, 0, transit);
        }
    }

    /// Returns whether a QP has had a quantum.
    pub(super) fn give_paced_quanta(&mut self, envs: &[Env], now: Time) -> bool {
        let mut quantum = Quantum::default();
        quantum.shorten();
        let mut worked = false;
        while let Some(lane) = self.pace.senders.with_room.pop() {
            let Place::Local(index) = self.nodes[lane.end.node].place else { continue };
            while let Some(qp) = self.next_waiting_for(lane) {
                self.hcas[index].put_back(&envs[index], qp);
                if self.hcas[index].next_waiting(TxClass::Bulk) == Some(qp) {
                    worked |= self.give_quantum(envs, now, index, TxClass::Bulk, &mut quantum);
                }
            }
        }
        for index in 0..envs.len() {
            while self.give_quantum(envs, now, index, TxClass::Ack, &mut quantum) {
                worked = true;
            }
            for class in [TxClass::Latency, TxClass::Bulk] {
                for _ in 0..MOST_TURNS {
                    let Some(qp) = self.hcas[index].next_waiting(class) else { break };
                    match self.lane_of(&envs[index], index, qp) {
                        Some(lane) if self.set_aside(lane, qp) => {
                            self.hcas[index].take_waiting(&envs[index], class);
                            continue;
                        }
                        Some(_) => {}
                        None if self.pace.senders.unpaced_quanta == UNPACED_QUANTA => break,
                        None => self.pace.senders.unpaced_quanta += 1,
                    }
                    worked |= self.give_quantum(envs, now, index, class, &mut quantum);
                }
            }
        }
        worked
    }

    /// Returns the VL in which a QP's next packet would wait, if it would.
    fn lane_of(&self, env: &Env, index: usize, qp: QpNumber) -> Option<LaneId> {
        let (port, path) =
            self.hcas[index].next_path(env, qp).filter(|_| qp.special_port().is_none())?;
        let end = End { node: self.local[index], port };
        let port = Some(self.port(end))
            .filter(|port| port.state == PortState::ACTIVE && !port.has_lid(path.lid))?;
        Some(LaneId { end, lane: port.lane_for(0, path.service_level)? })
    }

    /// Makes a QP wait for its VL, if that is full or others wait for it. Returns whether the QP waits.
    fn set_aside(&mut self, lane: LaneId, qp: QpNumber) -> bool {
        let must_wait = self.pace.lane_mut(lane).bytes >= FULL_BYTES
            || self.pace.senders.waiting.contains_key(&lane);
        if must_wait && self.pace.senders.is_waiting.insert((lane, qp)) {
            self.pace.senders.waiting.entry(lane).or_default().push_back(qp);
        }
        must_wait
    }

    /// Takes the QP that has waited longest for a VL, if that has room.
    fn next_waiting_for(&mut self, lane: LaneId) -> Option<QpNumber> {
        let has_room = self.pace.lane_mut(lane).bytes < FULL_BYTES;
        let senders = &mut self.pace.senders;
        let qps = senders.waiting.get_mut(&lane).filter(|_| has_room)?;
        let qp = qps.pop_front()?;
        if qps.is_empty() {
            senders.waiting.remove(&lane);
        }
        senders.is_waiting.remove(&(lane, qp));
        Some(qp)
    }

    /// Notes that a packet has left a VL, for which QPs may wait.
    pub(super) fn release_senders(&mut self, lane: LaneId) {
        let is_local = matches!(self.nodes[lane.end.node].place, Place::Local(_));
        if is_local
            && self.pace.lane_mut(lane).bytes < FULL_BYTES
            && self.pace.senders.waiting.contains_key(&lane)
        {
            self.pace.senders.with_room.push(lane);
            self.pace.senders.has_news = true;
        }
    }
}
