//! Where packets leave the process, and so become bytes: to the network devices on the Ethernet
//! switch, and to other hosts. This does no I/O either: its owner moves the bytes.

mod bridge;
mod cipher;
mod datagram;
mod flow;
mod hosts;
mod outbox;
mod roce;
mod session;
mod trunk;

use serde::Serialize;

pub(crate) use self::hosts::Hosts;
use self::{
    bridge::Bridge,
    flow::{Origin, Wait},
};
pub use self::{
    bridge::{Lan, MAX_FRAME_BYTES, Plug},
    cipher::{Cipher, Key, Opened, Run, Unreadable},
    datagram::Phase,
    hosts::{HostStatus, Uplink},
    outbox::Datagrams,
};

#[derive(Default)]
pub(crate) struct Outside {
    bridge: Bridge,
    pub(crate) hosts: Hosts,
    waits: Vec<Wait>,
    /// The hosts that the packet in hand has left so far.
    crossings: u8,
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

/// A way out of the process.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Plug(Plug),
    /// By its index among the other hosts.
    Trunk(usize),
}
