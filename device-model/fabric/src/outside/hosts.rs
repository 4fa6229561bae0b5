//! A fabric's part on one of several hosts.
//!
//! Every host knows the whole topology, and runs only its own stations. A packet that reaches
//! another's goes there in a datagram, and on from the port where it would have come in.

use std::{collections::HashMap, mem::discriminant, net::SocketAddr, time::Duration};

use serde::Serialize;
use vhca_hca::{Env, PacketBatch, Time};
use vhca_wire::Headers;
use zerocopy::FromBytes;

use super::{
    Datagrams, Exit, Lan, Origin, Phase,
    cipher::{self, Key, Opened, Run, Unreadable},
    datagram::{Header, Hello, Kind},
    session::{NOBODY, Session},
    trunk::{LEAST_WINDOW, READY, SharedLink, Trunk},
};
use crate::{
    Addressing, Fabric, Topology,
    forwarding::MAX_HOPS,
    network::{End, Network, Place},
};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// A host that is silent for this many is lost.
const LONGEST_SILENCE: u32 = 30;
/// A larger window would only make a packet wait longer.
const LARGEST_WINDOW: usize = 4 << 20;
/// Wrong tables can send a packet round the hosts in a circle. An agent's answer goes on counting
/// from its request, so this is the longest route there and back.
const MAX_CROSSINGS: u8 = 2 * MAX_HOPS as u8;

type Transmit = dyn FnMut(SocketAddr, Datagrams<'_>) + Send;

/// The way to the other hosts.
pub struct Uplink {
    /// What seals and opens the datagrams.
    pub key: Key,
    /// Random bytes that no other process has had with this key. The nonces are unique only then.
    pub run: Run,
    /// The bytes that the socket to each host can buffer, by Linux's count.
    pub buffer_bytes: usize,
    /// Sends datagrams. It may lose them, and must not wait.
    pub send: Box<Transmit>,
}

/// What is known of another host. The field names are those of `--stats`.
#[derive(Clone, Debug, Serialize)]
pub struct HostStatus {
    /// Its name.
    pub name: String,
    /// Its address.
    pub address: SocketAddr,
    /// How far it is, unless it is out of reach and has not said that it has finished.
    pub phase: Option<Phase>,
    /// The datagrams that have gone to it.
    pub datagrams_sent: u64,
    /// Those that have come from it.
    pub datagrams_received: u64,
    /// Why it is refused, if it is.
    pub refusal: Option<String>,
    /// The likely reason why it is out of reach, by datagrams that could not be authenticated.
    pub hint: Option<String>,
}

#[derive(Default)]
pub(crate) struct Hosts {
    pub(super) trunks: Vec<Trunk>,
    /// For the far end of each link that leaves this host, its place in its trunk.
    places: HashMap<End, u16>,
    pub(super) uplink: Option<(Uplink, Hello)>,
    pub(super) next_beat: Time,
    digest: u32,
    own_address: Option<SocketAddr>,
}

impl Hosts {
    pub(crate) fn new(topology: &Topology) -> Self {
        let others = topology.hosts.iter().enumerate().filter(|host| host.0 != topology.own_host);
        let trunks = others.map(|(_, host)| Trunk::new(host.clone())).collect();
        let own_address = topology.hosts.get(topology.own_host).map(|host| host.address);
        Self { trunks, digest: topology.digest(), own_address, ..Self::default() }
    }

    /// The trunk that leads to the host with this index, unless that is this one.
    pub(crate) fn trunk_to(topology: &Topology, host: usize) -> Option<usize> {
        (host != topology.own_host).then(|| host - usize::from(host > topology.own_host))
    }

    pub(crate) fn add_link(&mut self, trunk: usize, own: End, far: End) {
        let links = &mut self.trunks[trunk].links;
        self.places.insert(far, links.len() as u16);
        links.push(SharedLink { own, far, trainings: 0, far_state: 0 });
    }

    /// Notes that this host is training the link to `far`. Returns whether that end is ready.
    pub(crate) fn train(&mut self, trunk: usize, far: End) -> bool {
        let trunk = &mut self.trunks[trunk];
        trunk.must_greet = true;
        self.places.get(&far).is_some_and(|&place| {
            let link = &mut trunk.links[usize::from(place)];
            link.trainings = (link.trainings + 1) % READY;
            link.far_state & READY != 0
        })
    }

    pub(super) fn flush(&mut self, now: Time) {
        let Some((uplink, _)) = &mut self.uplink else { return };
        for trunk in self.trunks.iter_mut().filter(|trunk| !trunk.outbox.is_empty()) {
            let address = trunk.host.address;
            trunk.flush(now, |batch| (uplink.send)(address, batch));
        }
    }

    pub(super) fn return_credit(&mut self) {
        let Some((uplink, _)) = &mut self.uplink else { return };
        for trunk in self.trunks.iter_mut().filter(|trunk| trunk.owes_credit()) {
            uplink.notify(trunk, None);
        }
    }

    pub(crate) fn statuses(&self) -> Vec<HostStatus> {
        let status = |trunk: &Trunk| HostStatus {
            name: trunk.host.name.clone(),
            address: trunk.host.address,
            phase: trunk.phase.or(trunk.has_finished.then_some(Phase::Finished)),
            datagrams_sent: trunk.datagrams_sent,
            datagrams_received: trunk.datagrams_received,
            refusal: trunk.refusal.clone(),
            hint: trunk
                .doubts
                .last()
                .zip(self.uplink.as_ref())
                .map(|(&doubt, (uplink, _))| uplink.explain(doubt)),
        };
        self.trunks.iter().map(status).collect()
    }

    /// Notes a datagram from a trunk's address that did not open. Anyone can send one, so all that
    /// it leads to is a hint, which is logged once for each kind while the host is out of reach.
    fn doubt(&mut self, index: usize, doubt: Unreadable) {
        let trunk = &mut self.trunks[index];
        let Some((uplink, _)) = self.uplink.as_ref().filter(|_| !trunk.is_up()) else { return };
        let known = trunk.doubts.len();
        trunk.doubts.retain(|old| discriminant(old) != discriminant(&doubt));
        if trunk.doubts.len() == known {
            tracing::warn!("the host {} cannot join: {}", trunk.host.name, uplink.explain(doubt));
        }
        trunk.doubts.push(doubt);
    }

    fn answer(&mut self, index: usize, question: &Opened<'_>) {
        let (trunk, Some((uplink, _))) = (&mut self.trunks[index], &mut self.uplink) else {
            return;
        };
        uplink.send_one(trunk.host.address, &trunk.answer(question));
    }
}

impl Uplink {
    fn notify(&mut self, trunk: &mut Trunk, hello: Option<(&Hello, &[u8])>) {
        self.send_one(trunk.host.address, &trunk.notice(hello));
    }

    fn send_one(&mut self, to: SocketAddr, bytes: &[u8]) {
        (self.send)(to, Datagrams { bytes, lengths: &[bytes.len()] });
    }

    fn explain(&self, doubt: Unreadable) -> String {
        match doubt {
            Unreadable::Version(other) => format!(
                "it probably runs another version of vhca, whose links speak protocol {other}, not {}; install the same on every host",
                cipher::VERSION
            ),
            _ => format!(
                "its datagrams fail authentication, so it probably has another key; every host needs the same as in {}",
                self.key.origin
            ),
        }
    }
}

impl Fabric {
    /// Begins to speak to the topology's other hosts.
    pub fn join_hosts(&mut self, uplink: Uplink) {
        let (network, version) = (&mut self.network, env!("CARGO_PKG_VERSION").as_bytes());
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
        for trunk in &mut hosts.trunks {
            let session = |own| Session::new(&uplink.key, uplink.run, own, trunk.host.address);
            trunk.session = hosts.own_address.map(session);
        }
        hosts.uplink = Some((uplink, hello));
    }

    /// Tells the other hosts how far this one is.
    pub fn set_phase(&mut self, phase: Phase) {
        let hosts = &mut self.network.outside.hosts;
        hosts.uplink.iter_mut().for_each(|(_, hello)| hello.phase = phase as u8);
        hosts.trunks.iter_mut().for_each(|trunk| trunk.must_greet = true);
    }

    /// The other hosts.
    pub fn hosts(&self) -> Vec<HostStatus> {
        self.network.outside.hosts.statuses()
    }

    /// Takes a datagram that has come from `sender`. It may be anything, and is decrypted in place.
    pub fn take_datagram(&mut self, now: Time, sender: SocketAddr, datagram: &mut [u8]) {
        let outside = &mut self.network.outside;
        let is_sender = |trunk: &Trunk| {
            (trunk.host.address.ip(), trunk.host.address.port()) == (sender.ip(), sender.port())
        };
        let Some(trunk) = outside.hosts.trunks.iter().position(is_sender) else {
            outside.dropped.misaddressed += 1;
            return;
        };
        let Some(session) = &mut outside.hosts.trunks[trunk].session else {
            outside.dropped.link_down += 1;
            return;
        };
        match session.open(datagram) {
            Ok(opened) => {
                let is_sound = self.network.take_message(&self.envs, now, trunk, &opened);
                self.network.outside.dropped.damaged += u64::from(is_sound.is_none());
            }
            Err(Unreadable::Damaged) => outside.dropped.damaged += 1,
            Err(doubt) => {
                outside.dropped.unauthenticated += 1;
                outside.hosts.doubt(trunk, doubt);
            }
        }
    }
}

impl Network {
    #[inline]
    pub(crate) fn is_away(&self, end: End) -> bool {
        matches!(self.stations[end.station].place, Place::Away(..))
    }

    /// Sends packets that have come from `from` over the link that ends at `far`.
    #[cold]
    pub(crate) fn send_away(
        &mut self,
        now: Time,
        [from, far]: [End; 2],
        trunk: usize,
        batch: &PacketBatch<'_>,
    ) {
        let (origin, Some(&link)) = (self.origin(from), self.outside.hosts.places.get(&far)) else {
            return;
        };
        for packet in batch.packets() {
            let (headers, payload) = (batch.headers(packet), batch.payload(packet));
            let write = |bytes: &mut Vec<u8>| {
                headers.append(bytes, payload.len(), |room| payload.copy_to(room))
            };
            self.send_to_host(now, (origin, trunk), (Kind::PACKET, link), write);
        }
    }

    pub(super) fn send_to_host(
        &mut self,
        now: Time,
        (origin, index): (Option<Origin>, usize),
        (kind, link): (Kind, u16),
        body: impl FnOnce(&mut Vec<u8>),
    ) {
        let (trunk, dropped) = (&mut self.outside.hosts.trunks[index], &mut self.outside.dropped);
        let header = Header::new(kind, link, self.outside.crossings + 1);
        if !trunk.is_up() {
            dropped.link_down += 1;
        } else if !trunk.outbox.push(now, origin, |bytes| header.append(bytes, body)) {
            dropped.overflow += 1;
        }
        self.hold_if_congested(now, origin, Exit::Trunk(index));
    }

    /// Finds the hosts that are lost, and greets all that should be.
    pub(super) fn watch_trunks(&mut self, now: Time) {
        let is_beat = now >= self.outside.hosts.next_beat;
        if is_beat {
            self.outside.hosts.next_beat = now + HEARTBEAT;
        }
        for index in 0..self.outside.hosts.trunks.len() {
            let trunk = &mut self.outside.hosts.trunks[index];
            trunk.silence = trunk.silence.saturating_add(is_beat.into());
            if trunk.silence > LONGEST_SILENCE {
                self.lose(index);
            }
            if std::mem::take(&mut self.outside.hosts.trunks[index].must_greet) || is_beat {
                self.greet(index);
            }
        }
    }

    fn greet(&mut self, index: usize) {
        let state =
            |link: &SharedLink| (READY * u8::from(self.lets_link_up(link.own))) | link.trainings;
        let states: Vec<_> = self.outside.hosts.trunks[index].links.iter().map(state).collect();
        let Hosts { trunks, uplink: Some((uplink, hello)), .. } = &mut self.outside.hosts else {
            return;
        };
        let trunk = &mut trunks[index];
        uplink.notify(trunk, Some((hello, &states)));
        if let Some(Unreadable::Version(_)) = trunk.doubts.last() {
            uplink.send_one(trunk.host.address, &cipher::version_notice());
        }
    }

    /// Takes an authentic datagram, unless it is a replay. `None` means that it is damaged.
    fn take_message(
        &mut self,
        envs: &[Env],
        now: Time,
        index: usize,
        opened: &Opened<'_>,
    ) -> Option<()> {
        let (header, body) = Header::read_from_prefix(opened.message).ok()?;
        let trunk = &mut self.outside.hosts.trunks[index];
        let was_up = trunk.is_up();
        let session = trunk.session.as_mut()?;
        let is_met = opened.sender == session.far_run;
        let is_for_us = header.receiver == session.own_run;
        let is_taken = if is_met && !session.admit(opened.number, header.kind == Kind::HELLO) {
            false
        } else if header.kind == Kind::HELLO && !is_for_us {
            self.outside.hosts.answer(index, opened);
            // A process's first hello cannot be told from a recording, but is expected only now.
            is_met || (!was_up && header.receiver == NOBODY)
        } else if header.kind == Kind::ANSWER && is_for_us && !is_met {
            let is_fresh = session.meet(opened, u64::from_be_bytes(body.try_into().ok()?));
            if is_fresh {
                self.lose(index);
                self.outside.hosts.trunks[index].restart();
                self.outside.hosts.answer(index, opened);
            }
            is_fresh
        } else if is_met && is_for_us {
            return match header.kind {
                Kind::ANSWER => Some(()),
                Kind::HELLO => self.take_hello(index, &header, body),
                _ => self.take_load(envs, now, index, (&header, body)),
            };
        } else {
            false
        };
        self.outside.dropped.replayed += u64::from(!is_taken);
        Some(())
    }

    /// `None` means that it is damaged.
    fn take_hello(&mut self, index: usize, header: &Header, body: &[u8]) -> Option<()> {
        let (hello, states) = Hello::read_from_prefix(body).ok()?;
        let (_, own) = self.outside.hosts.uplink.as_ref()?;
        let trunk = &mut self.outside.hosts.trunks[index];
        if let Some(refusal) = own.refusal(&hello) {
            self.refuse(index, refusal);
            return Some(());
        }
        (states.len() == trunk.links.len()).then_some(())?;
        trunk.agree(own, &hello);
        trunk.hear(header);
        trunk.has_finished = hello.phase() == Phase::Finished;
        if trunk.phase.replace(hello.phase()).is_none() {
            tracing::info!("the host {} is in reach", trunk.host.name);
            trunk.must_greet = true;
        }
        for (place, &state) in states.iter().enumerate() {
            let link = &mut self.outside.hosts.trunks[index].links[place];
            if std::mem::replace(&mut link.far_state, state) != state {
                let (own, trainings) = (link.own, link.trainings);
                self.replug(own);
                // The other end began this training, and must not hear of it as a new one.
                self.outside.hosts.trunks[index].links[place].trainings = trainings;
            }
        }
        Some(())
    }

    /// Takes any datagram but a hello or an answer. `None` means that it is damaged.
    fn take_load(
        &mut self,
        envs: &[Env],
        now: Time,
        index: usize,
        (header, body): (&Header, &[u8]),
    ) -> Option<()> {
        let trunk = &mut self.outside.hosts.trunks[index];
        if !trunk.is_up() {
            self.outside.dropped.link_down += 1;
            return Some(());
        }
        trunk.hear(header);
        match header.kind {
            Kind::CREDIT => {}
            Kind::DATA_FRAME => self.take_frame(envs, now, (Lan::Data, Exit::Trunk(index)), body),
            Kind::MANAGEMENT_FRAME => {
                self.take_frame(envs, now, (Lan::Management, Exit::Trunk(index)), body)
            }
            Kind::PACKET => {
                let link = trunk
                    .links
                    .get(usize::from(header.link.get()))
                    .map(|link| [link.far, link.own]);
                let decode = if self.is_ethernet() {
                    Headers::decode_frame
                } else {
                    Headers::decode_invariant
                };
                let (headers, payload) = decode(body).ok()?;
                let Some(link) = link.filter(|_| header.crossings.get() <= MAX_CROSSINGS.into())
                else {
                    self.outside.dropped.misaddressed += 1;
                    return Some(());
                };
                self.outside.crossings = header.crossings.get() as u8;
                PacketBatch::with_one(headers, payload, |batch| {
                    self.carry_on(envs, now, link, batch)
                });
                self.outside.crossings = 0;
            }
            _ => return None,
        }
        Some(())
    }

    fn refuse(&mut self, index: usize, refusal: String) {
        self.lose(index);
        let trunk = &mut self.outside.hosts.trunks[index];
        if trunk.refusal.as_ref() != Some(&refusal) {
            tracing::warn!("the host {} is refused: {refusal}", trunk.host.name);
            (trunk.refusal, trunk.must_greet) = (Some(refusal), true);
        }
    }

    /// Takes a trunk's links down, if they are up.
    fn lose(&mut self, index: usize) {
        let trunk = &mut self.outside.hosts.trunks[index];
        match trunk.phase.take() {
            None => return,
            Some(Phase::Finished) => {}
            Some(_) => {
                tracing::warn!("the host {} is lost, and its links are down", trunk.host.name)
            }
        }
        trunk.outbox = Default::default();
        trunk.links.iter_mut().for_each(|link| link.far_state = 0);
        let ends: Vec<_> = trunk.links.iter().map(|link| link.own).collect();
        ends.into_iter().for_each(|end| self.replug(end));
    }
}
