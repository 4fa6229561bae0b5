//! A fabric's part on one of several hosts.
//!
//! Every host knows the whole topology, and runs only its own nodes. A packet that reaches a remote
//! node goes through the tunnel to that node's host, and on from the port where it would have
//! arrived.

pub(crate) mod cipher;
pub(crate) mod datagram;
pub(crate) mod session;
pub(crate) mod tunnel;

use std::{collections::HashMap, mem::discriminant, net::SocketAddr};

use serde::Serialize;
use vhca_hca::Time;

use self::{
    cipher::{Key, Opened, Run, Unreadable, VERSION},
    datagram::{Hello, Phase},
    tunnel::{READY, SharedLink, Tunnel},
};
use crate::{
    outbox::Datagrams,
    topology::{End, Topology},
};

type Transmit = dyn FnMut(SocketAddr, Datagrams<'_>) + Send;

/// The way to the other hosts.
pub struct Uplink {
    /// The key that seals and opens the datagrams.
    pub key: Key,
    /// Random bytes that no other process has had with this key. The nonces are unique only then.
    pub run: Run,
    /// The bytes that the socket to each host can buffer, by Linux's count.
    pub buffer_bytes: usize,
    /// Sends datagrams. This function may lose them, and must not wait.
    pub send: Box<Transmit>,
}

/// What is known of another host. The field names are those of `--stats`.
#[derive(Clone, Debug, Serialize)]
pub struct HostStatus {
    /// The host's name.
    pub name: String,
    /// The host's address.
    pub address: SocketAddr,
    /// How far the host has come, unless it is out of reach and has not said that it has finished.
    pub phase: Option<Phase>,
    /// The datagrams that have gone to it.
    pub datagrams_sent: u64,
    /// The datagrams that have come from the host.
    pub datagrams_received: u64,
    /// Why the host is refused, if it is.
    pub refusal: Option<String>,
    /// The likely reason why it is out of reach, by datagrams that could not be authenticated.
    pub hint: Option<String>,
}

#[derive(Default)]
pub(crate) struct Hosts {
    pub(crate) tunnels: Vec<Tunnel>,
    /// For the far end of each link that leaves this host, its index in its tunnel.
    pub(crate) places: HashMap<End, u16>,
    pub(crate) uplink: Option<(Uplink, Hello)>,
    pub(crate) next_beat: Time,
    pub(crate) digest: u32,
    pub(crate) own_address: Option<SocketAddr>,
}

impl Hosts {
    pub(crate) fn new(topology: &Topology) -> Self {
        let others = topology.hosts.iter().enumerate().filter(|host| host.0 != topology.own_host);
        let tunnels = others.map(|(_, host)| Tunnel::new(host.clone())).collect();
        let own_address = topology.hosts.get(topology.own_host).map(|host| host.address);
        Self { tunnels, digest: topology.digest(), own_address, ..Self::default() }
    }

    /// Returns the tunnel to the host with this index, unless that is this host.
    pub(crate) fn tunnel_to(topology: &Topology, host: usize) -> Option<usize> {
        (host != topology.own_host).then(|| host - usize::from(host > topology.own_host))
    }

    pub(crate) fn add_link(&mut self, tunnel: usize, own: End, far: End) {
        let links = &mut self.tunnels[tunnel].links;
        self.places.insert(far, links.len() as u16);
        links.push(SharedLink { own, far, trainings: 0, far_state: 0 });
    }

    /// Notes that this host is training the link to `far`. Returns whether that end is ready.
    pub(crate) fn train(&mut self, tunnel: usize, far: End) -> bool {
        let tunnel = &mut self.tunnels[tunnel];
        tunnel.must_greet = true;
        self.places.get(&far).is_some_and(|&place| {
            let link = &mut tunnel.links[usize::from(place)];
            link.trainings = (link.trainings + 1) % READY;
            link.far_state & READY != 0
        })
    }

    pub(crate) fn flush(&mut self, now: Time) {
        let Some((uplink, _)) = &mut self.uplink else { return };
        for tunnel in self.tunnels.iter_mut().filter(|tunnel| !tunnel.outbox.is_empty()) {
            let address = tunnel.host.address;
            tunnel.flush(now, |batch| (uplink.send)(address, batch));
        }
    }

    pub(crate) fn return_credit(&mut self) {
        let Some((uplink, _)) = &mut self.uplink else { return };
        for tunnel in self.tunnels.iter_mut().filter(|tunnel| tunnel.owes_credit()) {
            uplink.notify(tunnel, None);
        }
    }

    pub(crate) fn statuses(&self) -> Vec<HostStatus> {
        let status = |tunnel: &Tunnel| HostStatus {
            name: tunnel.host.name.clone(),
            address: tunnel.host.address,
            phase: tunnel.phase.or(tunnel.has_finished.then_some(Phase::Finished)),
            datagrams_sent: tunnel.datagrams_sent,
            datagrams_received: tunnel.datagrams_received,
            refusal: tunnel.refusal.clone(),
            hint: tunnel
                .doubts
                .last()
                .zip(self.uplink.as_ref())
                .map(|(&doubt, (uplink, _))| uplink.explain(doubt)),
        };
        self.tunnels.iter().map(status).collect()
    }

    /// Notes a datagram from a tunnel's address that did not open. Anyone can send one, so it leads
    /// only to a hint, which is logged once for each kind while the host is out of reach.
    pub(crate) fn doubt(&mut self, index: usize, doubt: Unreadable) {
        let tunnel = &mut self.tunnels[index];
        let Some((uplink, _)) = self.uplink.as_ref().filter(|_| !tunnel.is_up()) else { return };
        let known = tunnel.doubts.len();
        tunnel.doubts.retain(|old| discriminant(old) != discriminant(&doubt));
        if tunnel.doubts.len() == known {
            tracing::warn!("the host {} cannot join: {}", tunnel.host.name, uplink.explain(doubt));
        }
        tunnel.doubts.push(doubt);
    }

    pub(crate) fn answer(&mut self, index: usize, question: &Opened<'_>) {
        let (tunnel, Some((uplink, _))) = (&mut self.tunnels[index], &mut self.uplink) else {
            return;
        };
        uplink.send_one(tunnel.host.address, &tunnel.answer(question));
    }
}

impl Uplink {
    pub(crate) fn notify(&mut self, tunnel: &mut Tunnel, hello: Option<(&Hello, &[u8])>) {
        self.send_one(tunnel.host.address, &tunnel.notice(hello));
    }

    pub(crate) fn send_one(&mut self, to: SocketAddr, bytes: &[u8]) {
        (self.send)(to, Datagrams { bytes, lengths: &[bytes.len()] });
    }

    fn explain(&self, doubt: Unreadable) -> String {
        match doubt {
            Unreadable::Version(other) => format!(
                "it probably runs another version of vhca, whose links speak protocol {other}, not {}; install the same on every host",
                VERSION
            ),
            _ => format!(
                "its datagrams fail authentication, so it probably has another key; every host needs the same as in {}",
                self.key.origin
            ),
        }
    }
}
