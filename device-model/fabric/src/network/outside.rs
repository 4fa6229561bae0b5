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
    /// Those that were too short or too long, failed a checksum, or made no sense.
    pub damaged: u64,
    /// Those that came from no stated peer, were for no link of its, or went in circles.
    pub misaddressed: u64,
    /// Those from or to a port or a host that was down.
    pub link_down: u64,
    /// Those for a receiver that was too far behind.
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
            // It would wait for credit from the host that it gives none.
            Exit::Tunnel(tunnel) if origin == Origin::Tunnel(tunnel) => return None,
            Exit::Tunnel(tunnel) => &self.hosts.tunnels[tunnel].outbox,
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
