//! How long the checker holds each send queue back.
//!
//! A hold ends when the thread that has posted waits for a completion, or else after a time, since
//! the thread may wait for something that the checker cannot see. Holds from one line of a program
//! get shorter as they repeat, and a process is delayed for a bounded share of its run.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use vhca_abi::ids::UarIndex;
use vhca_hca::Time;

use crate::hcas::QpId;

/// The first hold of a WRITE lasts this long at least, so that another process's WRITE can meet it.
const SHORTEST_FOR_WRITES: Duration = Duration::from_millis(64);
/// The first hold of anything else lasts this long at least, so that other threads can act.
const SHORTEST: Duration = Duration::from_millis(16);
const LONGEST: Duration = Duration::from_millis(256);
/// The longest hold never shrinks below this.
const LONGEST_AT_LAST: Duration = Duration::from_millis(8);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The delay that a process can be given at once. It earns more at one part in [`SHARE`].
const CREDIT: Duration = Duration::from_secs(1);
const SHARE: u32 = 8;
/// The rules compare each new WR with those of every held QP.
const MAX_HOLDS: usize = 64;
const MAX_SITES: usize = 4096;

/// A process's verbs context: the index of its HCA, and the UAR of its annotations.
pub(super) type ContextId = (usize, UarIndex);

/// Where a post comes from.
#[derive(Clone, Copy)]
pub(super) struct Poster {
    pub(super) context: ContextId,
    pub(super) thread: u32,
    /// The number of the post's stack.
    pub(super) site: u32,
}

struct Hold {
    poster: Poster,
    began: Time,
    earliest: Time,
    latest: Time,
    /// When the poster began to wait for a completion.
    waited: Option<Time>,
    /// When the process began to read debug information, which must not use up the hold.
    paused: Option<Time>,
}

impl Hold {
    fn end(&self) -> Time {
        let end = if self.waited.is_some() { self.earliest } else { self.latest };
        if self.paused.is_some() { end + LONGEST_PAUSE } else { end }
    }
}

#[derive(Default)]
struct Patience {
    /// The time at which the process has all its credit again.
    recovered: Time,
    /// The end of the delays that have been charged. Holds that overlap delay a process only once.
    charged: Time,
    sites: HashMap<u32, Site>,
}

#[derive(Clone, Copy, Default)]
struct Site {
    holds: u32,
    /// The holds that no wait has ended.
    expiries: u32,
}

#[derive(Default)]
pub(super) struct Holds {
    holds: BTreeMap<QpId, Hold>,
    contexts: HashMap<ContextId, Patience>,
}

impl Holds {
    /// Begins or continues a hold for a post. Returns false if the QP is not to be held.
    pub(super) fn begin(&mut self, now: Time, qp: QpId, poster: Poster, has_write: bool) -> bool {
        let patience = self.contexts.entry(poster.context).or_default();
        let is_new = !self.holds.contains_key(&qp);
        if is_new && (self.holds.len() >= MAX_HOLDS || patience.recovered > now + CREDIT * SHARE) {
            return false;
        }
        let site = patience.site(poster.site);
        let halved = |time: Duration, times: u32| time / (1 << times.min(20));
        let shortest = halved(if has_write { SHORTEST_FOR_WRITES } else { SHORTEST }, site.holds);
        site.holds = site.holds.saturating_add(is_new.into());
        let latest = now + halved(LONGEST, site.expiries).max(LONGEST_AT_LAST);
        let new = Hold { poster, began: now, earliest: now, latest, waited: None, paused: None };
        let hold = self.holds.entry(qp).or_insert(new);
        hold.poster.thread = poster.thread;
        hold.earliest = hold.earliest.max(hold.began + shortest).min(hold.latest);
        true
    }

    /// Notes that a thread waits for a completion. Returns the held QPs to which it has posted.
    pub(super) fn wait(&mut self, now: Time, context: ContextId, thread: u32) -> Vec<QpId> {
        let is_its = |hold: &Hold| (hold.poster.context, hold.poster.thread) == (context, thread);
        let holds = self.holds.iter_mut().filter(|(_, hold)| is_its(hold));
        holds.map(|(&qp, hold)| (qp, hold.waited.get_or_insert(now)).0).collect()
    }

    /// Stops the clock of a context's holds, or lets it run again.
    pub(super) fn pause(&mut self, now: Time, context: ContextId, is_paused: bool) {
        for hold in self.holds.values_mut().filter(|hold| hold.poster.context == context) {
            let since = std::mem::replace(&mut hold.paused, is_paused.then_some(now));
            let pause = since.map_or(Duration::ZERO, |since| now.since(since));
            for time in [&mut hold.began, &mut hold.earliest, &mut hold.latest] {
                *time = *time + pause;
            }
        }
    }

    /// Ends a hold. Returns whether there was one.
    pub(super) fn end(&mut self, now: Time, qp: QpId) -> bool {
        let Some(hold) = self.holds.remove(&qp) else { return false };
        let has_expired = hold.waited.is_none() && now >= hold.latest;
        if let Some(patience) = self.contexts.get_mut(&hold.poster.context) {
            let site = patience.site(hold.poster.site);
            site.expiries = site.expiries.saturating_add(has_expired.into());
            let since = hold.waited.or(has_expired.then_some(hold.began)).unwrap_or(now);
            let delay = now.since(since.max(patience.charged)).min(LONGEST);
            patience.charged = now;
            patience.recovered = patience.recovered.max(now) + delay * SHARE;
        }
        true
    }

    pub(super) fn qps(&self) -> impl Iterator<Item = QpId> {
        self.holds.keys().copied()
    }

    pub(super) fn qps_of(&self, context: ContextId) -> Vec<QpId> {
        let holds = self.holds.iter().filter(|(_, hold)| hold.poster.context == context);
        holds.map(|(&qp, _)| qp).collect()
    }

    pub(super) fn due(&self, now: Time) -> Vec<QpId> {
        self.holds.iter().filter(|(_, hold)| hold.end() <= now).map(|(&qp, _)| qp).collect()
    }

    pub(super) fn next_end(&self) -> Option<Time> {
        self.holds.values().map(Hold::end).min()
    }

    pub(super) fn forget(&mut self, context: ContextId) {
        self.contexts.remove(&context);
    }
}

impl Patience {
    fn site(&mut self, site: u32) -> &mut Site {
        let is_known = self.sites.len() < MAX_SITES || self.sites.contains_key(&site);
        self.sites.entry(if is_known { site } else { 0 }).or_default()
    }
}
