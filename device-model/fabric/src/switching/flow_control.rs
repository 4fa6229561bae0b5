//! Flow control. Whoever sends to a congested exit is held until that has drained, as a port is by
//! a link's credits. So nothing is lost on the way to a slow receiver, and nothing is sent again.

use vhca_hca::Time;

use crate::{
    bridge::Exit,
    network::{Network, Place, outside::Wait},
    outbox::Origin,
    topology::End,
};

impl Network {
    /// Returns the sender that flow control holds for packets that have come from `from`.
    pub(crate) fn origin(&self, from: End) -> Option<Origin> {
        match self.nodes[from.node].place {
            Place::Local(index) => Some(Origin::Hca(index)),
            Place::Remote(_, tunnel) => Some(Origin::Tunnel(tunnel)),
            Place::Passive(_) => None,
        }
    }

    /// Holds `origin` if what it has just sent to `exit` was too much.
    pub(crate) fn hold_if_congested(&mut self, now: Time, origin: Option<Origin>, exit: Exit) {
        if let Some(origin) = origin
            && self.outside.end_of(Wait { origin, exit }, now).is_some()
            && !self.outside.waits.contains(&Wait { origin, exit })
        {
            self.outside.waits.push(Wait { origin, exit });
            self.hold(origin, true);
        }
    }

    /// Sends what can be sent to the other hosts, and releases the senders whose exit has drained.
    #[cold]
    pub(crate) fn tend_outside(&mut self, now: Time) {
        self.watch_tunnels(now);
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
            Origin::Tunnel(tunnel) => self.outside.hosts.tunnels[tunnel].is_held = is_held,
        }
    }
}
