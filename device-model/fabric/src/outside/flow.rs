//! Flow control. Whoever sends to a congested exit is held until that has drained, as a port is by
//! a link's credits. So nothing is lost on the way to a slow receiver, and nothing is sent again.

use vhca_hca::Time;

use super::{Exit, Outside};
use crate::network::{End, Network, Place};

/// A sender that can be held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Hca(usize),
    Trunk(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Wait {
    origin: Origin,
    exit: Exit,
}

impl Outside {
    fn end_of(&self, Wait { origin, exit }: Wait, now: Time) -> Option<Time> {
        let outbox = match exit {
            Exit::Plug(plug) => &self.bridge.devices.get(&plug)?.outbox,
            // It would wait for credit from the host that it gives none.
            Exit::Trunk(trunk) if origin == Origin::Trunk(trunk) => return None,
            Exit::Trunk(trunk) => &self.hosts.trunks[trunk].outbox,
        };
        outbox.holds_until(now, origin)
    }

    /// Whether [`Network::tend_outside`] has anything to look at.
    #[inline]
    pub(crate) fn needs_tending(&self) -> bool {
        !self.waits.is_empty() || self.hosts.uplink.is_some()
    }

    /// When a hold ends, or the other hosts must be greeted.
    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let ends = self.waits.iter().filter_map(|&wait| self.end_of(wait, Time::default()));
        ends.chain(self.hosts.uplink.is_some().then_some(self.hosts.next_beat)).min()
    }
}

impl Network {
    /// Who is to be held for packets that have come from `from`.
    pub(super) fn origin(&self, from: End) -> Option<Origin> {
        match self.stations[from.station].place {
            Place::Hosted(index) => Some(Origin::Hca(index)),
            Place::Away(_, trunk) => Some(Origin::Trunk(trunk)),
            Place::Alone(_) => None,
        }
    }

    /// Holds `origin` if what it has just sent to `exit` was too much.
    pub(super) fn hold_if_congested(&mut self, now: Time, origin: Option<Origin>, exit: Exit) {
        if let Some(origin) = origin
            && self.outside.end_of(Wait { origin, exit }, now).is_some()
            && !self.outside.waits.contains(&Wait { origin, exit })
        {
            self.outside.waits.push(Wait { origin, exit });
            self.hold(origin, true);
        }
    }

    /// Sends what can be sent to the other hosts, and lets those go on who need wait no longer.
    #[cold]
    pub(crate) fn tend_outside(&mut self, now: Time) {
        self.watch_trunks(now);
        self.outside.hosts.flush(now);
        let mut waits = std::mem::take(&mut self.outside.waits);
        waits.iter().for_each(|wait| self.hold(wait.origin, false));
        waits.retain(|&wait| self.outside.end_of(wait, now).is_some());
        waits.iter().for_each(|wait| self.hold(wait.origin, true));
        self.outside.waits = waits;
        self.outside.hosts.return_credit();
    }

    fn hold(&mut self, origin: Origin, is_held: bool) {
        match origin {
            Origin::Hca(index) => self.hcas[index].hold(is_held),
            Origin::Trunk(trunk) => self.outside.hosts.trunks[trunk].is_held = is_held,
        }
    }
}
