//! Where packets leave the process, and so become bytes: to netdevs, and to other hosts.

use serde::Serialize;
use vhca_hca::Time;

use crate::{
    bridge::{Bridge, Exit},
    hosts::Hosts,
    outbox::Origin,
};

#[derive(Default)]
pub(crate) struct Outside {
    pub(crate) bridge: Bridge,
    pub(crate) hosts: Hosts,
    pub(crate) waits: Vec<Wait>,
    /// The hosts that the packet in hand has left so far.
    pub(crate) crossings: u8,
    pub(crate) dropped: Dropped,
}

/// The frames and datagrams that have been lost at the edge of the process.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Dropped {
    /// Dropped for being too short or too long, failing a checksum, or making no sense.
    pub damaged: u64,
    /// Dropped for coming from no stated peer, naming no link of that peer, or going in circles.
    pub misaddressed: u64,
    /// Dropped since a port or a host was down.
    pub link_down: u64,
    /// Dropped since the receiver was too far behind.
    pub overflow: u64,
    /// The datagrams that had been changed, or were not sealed with the key for this route.
    pub unauthenticated: u64,
    /// The authentic datagrams that had an old number, or were not between the present processes.
    pub replayed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Wait {
    pub(crate) origin: Origin,
    pub(crate) exit: Exit,
}

impl Outside {
    pub(crate) fn end_of(&self, Wait { origin, exit }: Wait, now: Time) -> Option<Time> {
        let outbox = match exit {
            Exit::Plug(plug) => &self.bridge.netdevs.get(&plug)?.outbox,
            // The other host would wait for credit from this host, while this host waits for its
            // credit.
            Exit::Tunnel(tunnel) if origin == Origin::Tunnel(tunnel) => return None,
            Exit::Tunnel(tunnel) => &self.hosts.tunnels[tunnel].outbox,
        };
        outbox.holds_until(now, origin)
    }

    /// Whether `Network::tend_outside` has anything to look at.
    #[inline]
    pub(crate) fn needs_tending(&self) -> bool {
        !self.waits.is_empty() || self.hosts.uplink.is_some()
    }

    /// Returns when flow control next releases a sender, or the next heartbeat is due.
    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let ends = self.waits.iter().filter_map(|&wait| self.end_of(wait, Time::default()));
        ends.chain(self.hosts.uplink.is_some().then_some(self.hosts.next_beat)).min()
    }
}
