//! A link that loses, repeats and delays packets. Delays reorder them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;
use vhca_abi::ids::{Lid, Psn, QpNumber};
use vhca_fabric::{Tap, Verdict};
use vhca_hca::{Payload, Time};
use vhca_wire::{Headers, Operation, Service, Syndrome};

use crate::random::Draw;

/// After this many retries from one PSN, a connection gets a spell without faults. The rest of its
/// 7 retries are for NAKs that are still on their way, so a device that runs out is at fault.
const RETRIES_BEFORE_SPELL: u32 = 3;
/// Enough for a retry to be answered while every other QP is busy.
const SPELL: Duration = Duration::from_micros(100);

/// The packets in a thousand that meet each fate.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Faults {
    lost: u32,
    repeated: u32,
    delayed: u32,
    /// Pages come and go, so UC and UD packets can be lost while they wait for one.
    pub has_odp: bool,
}

impl Faults {
    pub fn random(rng: &mut Rng) -> Self {
        let [lost, repeated, delayed] = [(); 3].map(|()| rng.pick(&[0, 10, 40, 150]));
        let has_odp = rng.one_in(3);
        if rng.one_in(8) { Self::default() } else { Self { lost, repeated, delayed, has_odp } }
    }

    pub fn only_odp(self) -> Self {
        Self { has_odp: self.has_odp, ..Self::default() }
    }

    pub fn any(self) -> bool {
        self != Self::default()
    }

    /// How often one packet can arrive.
    pub fn most_copies(self) -> u32 {
        if self.repeated > 0 { 2 } else { 1 }
    }
}

/// A port and a QP on it.
pub type Address = (Lid, QpNumber);

/// What the packets show of one reliable requester.
#[derive(Default)]
struct Requester {
    last_psn: Option<Psn>,
    retried_from: Option<Psn>,
    retries: u32,
    spared_until: Time,
}

pub struct Link {
    pub wraps: Arc<AtomicU64>,
    faults: Faults,
    rng: Rng,
    /// The requester of each responder. A packet names only the QP that it is for.
    peers: HashMap<Address, Address>,
    requesters: HashMap<Address, Requester>,
}

impl Link {
    pub fn new(faults: Faults, rng: Rng, peers: HashMap<Address, Address>) -> Self {
        Self { wraps: Arc::default(), faults, rng, peers, requesters: HashMap::new() }
    }

    fn draw(&mut self) -> Verdict {
        let Faults { lost, repeated, delayed, .. } = self.faults;
        match self.rng.u32(..1000) {
            draw if draw < lost => Verdict::Drop,
            draw if draw < lost + repeated => Verdict::Duplicate(self.rng.duration()),
            draw if draw < lost + repeated + delayed => Verdict::Delay(self.rng.duration()),
            _ => Verdict::Pass,
        }
    }
}

impl Tap for Link {
    fn inspect(&mut self, now: Time, headers: &Headers, _: Payload<'_>) -> Verdict {
        let verdict = self.draw();
        if matches!(headers.service, Service::Uc | Service::Ud(_)) {
            return verdict;
        }
        let (psn, is_request) = (headers.bth.psn, headers.operation.is_request());
        let receiver = (headers.lrh.destination, headers.bth.destination);
        let address = if is_request { self.peers[&receiver] } else { receiver };
        let requester = self.requesters.entry(address).or_default();
        if is_request && let Some(last) = requester.last_psn.replace(psn) {
            if !last.is_before(psn) {
                requester.retry_from(psn, now);
            } else if psn.0 < last.0 {
                self.wraps.fetch_add(1, Ordering::Relaxed);
            }
        }
        let verdict = if now < requester.spared_until { Verdict::Pass } else { verdict };
        // An RNR NAK reloads the retries, so a wait for a receive needs no sparing.
        if let (Operation::Acknowledge(aeth), Verdict::Pass) = (headers.operation, verdict)
            && matches!(aeth.syndrome, Syndrome::ReceiverNotReady(_))
            && requester.retried_from == Some(psn)
        {
            requester.retries = 0;
        }
        verdict
    }
}

impl Requester {
    fn retry_from(&mut self, psn: Psn, now: Time) {
        let is_stuck = self.retried_from.replace(psn) == Some(psn);
        self.retries = if is_stuck { self.retries + 1 } else { 1 };
        if self.retries >= RETRIES_BEFORE_SPELL {
            self.spared_until = now + SPELL;
        }
    }
}
