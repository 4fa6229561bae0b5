//! Feeding paced links from the guests' QPs. A QP whose VL is full is set aside, and the others go on.

use std::collections::HashMap;

use vhca_abi::ids::QpNumber;
use vhca_hca::{Env, PacketBatch, Quantum, Time, TxClass};

use super::queues::{Contents, GuestPacket, LaneId, Transit};
use crate::{
    arbiter::Carrier,
    network::{Network, Place, hops::Labelled},
    topology::End,
};

/// A VL of an HCA takes another quantum only while it has fewer bytes than this.
const FULL_BYTES: u64 = 4096;
/// The most QPs of each class and HCA that are looked at in one go.
const MOST_TURNS: usize = 1024;

#[derive(Default)]
pub(super) struct Senders {
    /// By the HCA's node.
    qps: HashMap<(usize, QpNumber), Sender>,
    /// The QPs that wait for each lane, in the order in which they came.
    waiting: HashMap<LaneId, Vec<QpNumber>>,
    /// The QPs whose lane has room again, each with the index of its HCA.
    released: Vec<(usize, QpNumber)>,
    /// Whether an HCA may have something new to send.
    has_news: bool,
}

struct Sender {
    /// The lane of the QP's latest packet.
    lane: LaneId,
    is_waiting: bool,
}

impl Senders {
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
            let transit =
                Transit { packet: Labelled::of(&single), holder: None, hops: 0, contents };
            if let Some(lane) = self.enqueue(from, 0, transit) {
                self.pace
                    .senders
                    .qps
                    .entry((from.node, qp))
                    .or_insert(Sender { lane, is_waiting: false })
                    .lane = lane;
            }
        }
    }

    /// Returns whether a QP has had a quantum.
    pub(super) fn give_paced_quanta(&mut self, envs: &[Env], now: Time) -> bool {
        // These share one class, which is served first, and so keep the order in which they came.
        for (index, qp) in self.pace.senders.released.drain(..) {
            self.hcas[index].put_back(&envs[index], qp, TxClass::Bulk);
        }
        let mut quantum = Quantum::default();
        quantum.shorten();
        let mut worked = false;
        for index in 0..envs.len() {
            for class in [TxClass::Ack, TxClass::Bulk, TxClass::Latency] {
                for _ in 0..MOST_TURNS {
                    let Some(qp) = self.hcas[index].next_waiting(class) else { break };
                    if class != TxClass::Ack && self.set_aside(index, qp) {
                        self.hcas[index].take_waiting(&envs[index], class);
                    } else {
                        worked |= self.give_quantum(envs, now, index, class, &mut quantum);
                    }
                }
            }
        }
        worked
    }

    /// Makes a QP wait for its lane, if that is full. Returns whether the QP waits.
    fn set_aside(&mut self, index: usize, qp: QpNumber) -> bool {
        let key = (self.local[index], qp);
        let Some(&Sender { lane, is_waiting }) = self.pace.senders.qps.get(&key) else {
            return false;
        };
        if is_waiting || self.pace.lane_mut(lane).bytes < FULL_BYTES {
            return is_waiting;
        }
        self.pace.senders.qps.insert(key, Sender { lane, is_waiting: true });
        self.pace.senders.waiting.entry(lane).or_default().push(qp);
        true
    }

    /// Lets the QPs go on that wait for a lane, if it has room.
    pub(super) fn release_senders(&mut self, lane: LaneId) {
        let Place::Local(index) = self.nodes[lane.end.node].place else { return };
        if self.pace.lane_mut(lane).bytes >= FULL_BYTES {
            return;
        }
        let senders = &mut self.pace.senders;
        for qp in senders.waiting.remove(&lane).unwrap_or_default() {
            senders.qps.entry((lane.end.node, qp)).and_modify(|sender| sender.is_waiting = false);
            senders.released.push((index, qp));
            senders.has_news = true;
        }
    }
}
