//! Packets and frames on their way to and from other hosts, and the heartbeats between those.

use std::time::Duration;

use vhca_hca::{Env, PacketBatch, Time};
use vhca_wire::Headers;
use zerocopy::FromBytes;

use crate::{
    bridge::{Exit, Lan},
    hosts::{
        Hosts,
        cipher::{Opened, Unreadable, version_notice},
        datagram::{Header, Hello, Kind, Phase},
        session::NOBODY,
        tunnel::{READY, SharedLink},
    },
    network::{Network, forwarding::MAX_HOPS},
    outbox::Origin,
    topology::End,
};

const HEARTBEAT: Duration = Duration::from_millis(100);
/// A host that is silent for this many heartbeats is lost.
const LONGEST_SILENCE: u32 = 30;
/// Wrong forwarding tables can send a packet round the hosts in a loop. An SMA's response goes on
/// counting from its request, so this is the longest route there and back.
const MAX_CROSSINGS: u8 = 2 * MAX_HOPS as u8;

impl Network {
    /// Sends packets that have come from `from` over the link that ends at `far`.
    #[cold]
    pub(crate) fn send_to_remote(
        &mut self,
        now: Time,
        [from, far]: [End; 2],
        tunnel: usize,
        batch: &PacketBatch<'_>,
    ) {
        let Some(&link) = self.outside.hosts.places.get(&far) else { return };
        let origin = self.origin(from);
        for packet in batch.packets() {
            let headers = batch.headers(packet);
            let payload = batch.payload(packet);
            let write = |bytes: &mut Vec<u8>| {
                headers.append(bytes, payload.len(), |room| payload.copy_to(room))
            };
            self.send_to_host(now, origin, tunnel, Kind::PACKET, link, write);
        }
    }

    pub(crate) fn send_to_host(
        &mut self,
        now: Time,
        origin: Option<Origin>,
        index: usize,
        kind: Kind,
        link: u16,
        body: impl FnOnce(&mut Vec<u8>),
    ) {
        let tunnel = &mut self.outside.hosts.tunnels[index];
        let dropped = &mut self.outside.dropped;
        let header = Header::new(kind, link, self.outside.crossings + 1);
        if !tunnel.is_up() {
            dropped.link_down += 1;
        } else if !tunnel.outbox.push(now, origin, |bytes| header.append(bytes, body)) {
            dropped.overflow += 1;
        }
        self.hold_if_congested(now, origin, Exit::Tunnel(index));
    }

    /// Finds the hosts that are lost, and sends the hellos that are due.
    pub(crate) fn watch_tunnels(&mut self, now: Time) {
        let is_beat = now >= self.outside.hosts.next_beat;
        if is_beat {
            self.outside.hosts.next_beat = now + HEARTBEAT;
        }
        for index in 0..self.outside.hosts.tunnels.len() {
            let tunnel = &mut self.outside.hosts.tunnels[index];
            tunnel.silence = tunnel.silence.saturating_add(is_beat.into());
            if tunnel.silence > LONGEST_SILENCE {
                self.lose(index);
            }
            if std::mem::take(&mut self.outside.hosts.tunnels[index].must_greet) || is_beat {
                self.greet(index);
            }
        }
    }

    fn greet(&mut self, index: usize) {
        let state =
            |link: &SharedLink| (READY * u8::from(self.lets_link_up(link.own))) | link.trainings;
        let states: Vec<_> = self.outside.hosts.tunnels[index].links.iter().map(state).collect();
        let Hosts { tunnels, uplink: Some((uplink, hello)), .. } = &mut self.outside.hosts else {
            return;
        };
        let tunnel = &mut tunnels[index];
        uplink.notify(tunnel, Some((hello, &states)));
        if let Some(Unreadable::Version(_)) = tunnel.doubts.last() {
            uplink.send_one(tunnel.host.address, &version_notice());
        }
    }

    /// Takes an authentic datagram, unless it is a replay. `None` means that it is damaged.
    pub(crate) fn take_message(
        &mut self,
        envs: &[Env],
        now: Time,
        index: usize,
        opened: &Opened<'_>,
    ) -> Option<()> {
        let (header, body) = Header::read_from_prefix(opened.message).ok()?;
        let tunnel = &mut self.outside.hosts.tunnels[index];
        let was_up = tunnel.is_up();
        let session = tunnel.session.as_mut()?;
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
                self.outside.hosts.tunnels[index].restart();
                self.outside.hosts.answer(index, opened);
            }
            is_fresh
        } else if is_met && is_for_us {
            return match header.kind {
                Kind::ANSWER => Some(()),
                Kind::HELLO => self.take_hello(index, &header, body),
                _ => self.take_load(envs, now, index, &header, body),
            };
        } else {
            false
        };
        self.outside.dropped.replayed += u64::from(!is_taken);
        Some(())
    }

    /// Returns `None` if the hello is damaged.
    fn take_hello(&mut self, index: usize, header: &Header, body: &[u8]) -> Option<()> {
        let (hello, states) = Hello::read_from_prefix(body).ok()?;
        let (_, own) = self.outside.hosts.uplink.as_ref()?;
        let tunnel = &mut self.outside.hosts.tunnels[index];
        if let Some(refusal) = own.refusal(&hello) {
            self.refuse(index, refusal);
            return Some(());
        }
        (states.len() == tunnel.links.len()).then_some(())?;
        tunnel.agree(own, &hello);
        tunnel.hear(header);
        tunnel.has_finished = hello.phase() == Phase::Finished;
        if tunnel.phase.replace(hello.phase()).is_none() {
            tracing::info!("the host {} is in reach", tunnel.host.name);
            tunnel.must_greet = true;
        }
        for (place, &state) in states.iter().enumerate() {
            let link = &mut self.outside.hosts.tunnels[index].links[place];
            if std::mem::replace(&mut link.far_state, state) != state {
                let own = link.own;
                let trainings = link.trainings;
                self.replug(own);
                // The other end began this training, and must not hear of it as a new one.
                self.outside.hosts.tunnels[index].links[place].trainings = trainings;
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
        header: &Header,
        body: &[u8],
    ) -> Option<()> {
        let tunnel = &mut self.outside.hosts.tunnels[index];
        if !tunnel.is_up() {
            self.outside.dropped.link_down += 1;
            return Some(());
        }
        tunnel.hear(header);
        match header.kind {
            Kind::CREDIT => {}
            Kind::DATA_FRAME => self.take_frame(envs, now, Lan::Data, Exit::Tunnel(index), body),
            Kind::MANAGEMENT_FRAME => {
                self.take_frame(envs, now, Lan::Management, Exit::Tunnel(index), body)
            }
            Kind::PACKET => {
                let link = tunnel.links.get(usize::from(header.link.get()));
                let link = link.map(|link| [link.far, link.own]);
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
        let tunnel = &mut self.outside.hosts.tunnels[index];
        if tunnel.refusal.as_ref() != Some(&refusal) {
            tracing::warn!("the host {} is refused: {refusal}", tunnel.host.name);
            tunnel.refusal = Some(refusal);
            tunnel.must_greet = true;
        }
    }

    /// Takes a tunnel's links down, if they are up.
    fn lose(&mut self, index: usize) {
        let tunnel = &mut self.outside.hosts.tunnels[index];
        match tunnel.phase.take() {
            None => return,
            Some(Phase::Finished) => {}
            Some(_) => {
                tracing::warn!("the host {} is lost, and its links are down", tunnel.host.name)
            }
        }
        tunnel.outbox = Default::default();
        tunnel.links.iter_mut().for_each(|link| link.far_state = 0);
        let ends: Vec<_> = tunnel.links.iter().map(|link| link.own).collect();
        ends.into_iter().for_each(|end| self.replug(end));
    }
}
