//! The owner's way to the outside: it moves the bytes of netdevs and of other hosts.

use std::net::SocketAddr;

use vhca_hca::Time;

use super::Fabric;
use crate::{
    bridge::{Exit, Lan, Netdev, Plug},
    hosts::{
        HostStatus, Uplink,
        cipher::Unreadable,
        datagram::{Hello, Phase},
        session::Session,
        tunnel::{LEAST_WINDOW, Tunnel},
    },
    outbox::{Datagrams, Outbox},
    topology::Addressing,
};

/// A larger credit window would only make a packet wait longer.
const LARGEST_WINDOW: usize = 4 << 20;

impl Fabric {
    /// Plugs a netdev in. `wake` is called when frames have begun to wait for it.
    pub fn plug(&mut self, lan: Lan, wake: Box<dyn Fn() + Send>) -> Plug {
        let bridge = &mut self.network.outside.bridge;
        bridge.plugged += 1;
        bridge.netdevs.insert(
            Plug(bridge.plugged),
            Netdev { lan, outbox: Outbox::default(), wake, is_port_netdev: false },
        );
        Plug(bridge.plugged)
    }

    /// Unplugs a netdev, and wakes it a last time.
    pub fn unplug(&mut self, plug: Plug) {
        let bridge = &mut self.network.outside.bridge;
        bridge.addresses.retain(|_, exit| *exit != Exit::Plug(plug));
        bridge.netdevs.remove(&plug).iter().for_each(|netdev| (netdev.wake)());
    }

    /// Takes a frame that a netdev has sent, which is not trusted.
    pub fn take_frame(&mut self, now: Time, plug: Plug, frame: &[u8]) {
        if let Some(&Netdev { lan, .. }) = self.network.outside.bridge.netdevs.get(&plug) {
            self.network.take_frame(&self.envs, now, lan, Exit::Plug(plug), frame);
        }
    }

    /// Hands `send` the frames that wait for a netdev, if any. Returns false if it is unplugged.
    pub fn give_frames(&mut self, now: Time, plug: Plug, send: impl FnOnce(Datagrams<'_>)) -> bool {
        let netdev = self.network.outside.bridge.netdevs.get_mut(&plug);
        netdev.map(|netdev| netdev.outbox.take(now, |_| true, send)).is_some()
    }

    /// Begins to speak to the topology's other hosts.
    pub fn join_hosts(&mut self, uplink: Uplink) {
        let network = &mut self.network;
        let version = env!("CARGO_PKG_VERSION").as_bytes();
        let hosts = &mut network.outside.hosts;
        // Linux frees a quarter of a socket's buffer only late.
        let share = uplink.buffer_bytes / 4 * 3;
        let hello = Hello {
            release: std::array::from_fn(|index| version.get(index).copied().unwrap_or(0)),
            topology: hosts.digest.into(),
            window: (share.min(LARGEST_WINDOW) as u32).max(LEAST_WINDOW).into(),
            link_layer: network.link_layer.0,
            is_managed: (network.addressing == Addressing::Managed).into(),
            phase: Phase::Booting as u8,
        };
        for tunnel in &mut hosts.tunnels {
            let session = |own| Session::new(&uplink.key, uplink.run, own, tunnel.host.address);
            tunnel.session = hosts.own_address.map(session);
        }
        hosts.uplink = Some((uplink, hello));
    }

    /// Tells the other hosts which phase of the run this host has reached.
    pub fn set_phase(&mut self, phase: Phase) {
        let hosts = &mut self.network.outside.hosts;
        hosts.uplink.iter_mut().for_each(|(_, hello)| hello.phase = phase as u8);
        hosts.tunnels.iter_mut().for_each(|tunnel| tunnel.must_greet = true);
    }

    /// The other hosts.
    pub fn hosts(&self) -> Vec<HostStatus> {
        self.network.outside.hosts.statuses()
    }

    /// Takes an untrusted datagram from `sender`, and decrypts it in place.
    pub fn take_datagram(&mut self, now: Time, sender: SocketAddr, datagram: &mut [u8]) {
        let outside = &mut self.network.outside;
        let is_sender = |tunnel: &Tunnel| {
            (tunnel.host.address.ip(), tunnel.host.address.port()) == (sender.ip(), sender.port())
        };
        let Some(tunnel) = outside.hosts.tunnels.iter().position(is_sender) else {
            outside.dropped.misaddressed += 1;
            return;
        };
        let Some(session) = &mut outside.hosts.tunnels[tunnel].session else {
            outside.dropped.link_down += 1;
            return;
        };
        match session.open(datagram) {
            Ok(opened) => {
                let is_sound = self.network.take_message(&self.envs, now, tunnel, &opened);
                self.network.outside.dropped.damaged += u64::from(is_sound.is_none());
            }
            Err(Unreadable::Damaged) => outside.dropped.damaged += 1,
            Err(doubt) => {
                outside.dropped.unauthenticated += 1;
                outside.hosts.doubt(tunnel, doubt);
            }
        }
    }
}
