//! What comes from outside the process as bytes. Checksums and authentication tags are made right
//! again after the damage, or hardly any input would get past them.

use std::{
    net::SocketAddr,
    sync::mpsc::{self, Receiver},
    time::Duration,
};

use arbitrary::{Result, Unstructured};
use vhca_abi::command::{LinkLayer, PortState};
use vhca_fabric::{Addressing, Cipher, Datagrams, Dropped, Key, Lan, Opened, Topology, Uplink};
use vhca_hca::Config;
use vhca_sim::Sim;

use crate::scene::{MAX_MOVES, Scene};

const ETHERNET_BYTES: usize = 14;
const TWO_HOSTS: &str = "version = 1
    host = [{ name = 'a', address = '192.0.2.0:1' }, { name = 'b', address = '192.0.2.1:1' }]
    hca = [{ name = 'n0', node = 0 }, { name = 'n1', node = 1, host = 'b' }]
    switch = [{ name = 's', ports = 2, host = 'b' }]
    link = [{ from = 'n0', to = 's' }, { from = 'n1', to = 's' }]";

/// Ethernet frames from a foreign device, most of them RoCE for node 0. No device must stop.
pub fn frames(input: &[u8]) {
    let mut plug = None;
    let scene = Scene::play_on(LinkLayer::ETHERNET, input, |scene, input| {
        let plug = *plug.get_or_insert_with(|| scene.sim.fabric.plug(Lan::Data, Box::new(|| {})));
        let (mut sample, length) = *input.choose(&scene.sample_packets())?;
        sample.bth.psn = sample.bth.psn.plus(input.int_in_range(0..=12)?);
        let mut frame = sample.encode(&vec![1; length]);
        damage(&mut frame, input)?;
        reseal_frame(&mut frame);
        let now = scene.sim.now();
        scene.sim.fabric.take_frame(now, plug, &frame);
        scene.sim.fabric.give_frames(now, plug, |_| {});
        Ok(())
    });
    scene.assert_no_device_stopped();
}

/// The datagrams between two hosts. Their link must come back once one of them has restarted.
pub fn datagrams(input: &[u8]) {
    exchange_datagrams(input);
}

/// Returns what the second host has dropped.
fn exchange_datagrams(input: &[u8]) -> Dropped {
    let input = &mut Unstructured::new(input);
    let link_layer = *input.choose(&[LinkLayer::INFINIBAND, LinkLayer::ETHERNET]).unwrap();
    let mut hosts = [0, 1].map(|index| Host::start(index, 1, link_layer));
    let packets = Scene::on(link_layer, 0).sample_packets();
    // Packets reach their parser only over a link that is up.
    carry(&mut hosts, input.int_in_range(0..=7).unwrap_or(0).min(1) * 6);
    let mut make_move = || -> Result<()> {
        let sender = input.int_in_range(0..=1)?;
        for mut datagram in hosts[sender].run() {
            let mut cipher = Cipher::new(&key(), address(sender), address(1 - sender));
            let opened = cipher.open(&mut datagram);
            // The notice for a host of another version is not sealed.
            let Ok(Opened { sender: run, number, message }) = opened else { continue };
            let mut message = message.to_vec();
            if input.ratio(1, 2)? {
                let (sample, length) = *input.choose(&packets)?;
                message = as_packet(&message, &sample.encode(&vec![1; length]), link_layer);
            }
            damage(&mut message, input)?;
            datagram.clear();
            Cipher::frame(&mut datagram, |bytes| bytes.extend(message));
            cipher.seal(run, number, &mut datagram);
            if input.ratio(1, 8)? {
                let mut forgery = datagram.clone();
                damage(&mut forgery, input)?;
                hosts[1 - sender].take(sender, &forgery);
            }
            hosts[1 - sender].take(sender, &datagram);
        }
        Ok(())
    };
    (0..MAX_MOVES).try_for_each(|_| make_move()).ok();

    hosts[0] = Host::start(0, 2, link_layer);
    carry(&mut hosts, 40);
    for host in &mut hosts {
        assert_eq!(host.sim.fabric.slot(0).0.node().port(1).state, PortState::ACTIVE);
    }
    hosts[1].sim.fabric.stats().dropped
}

/// Carries the datagrams unharmed for some heartbeats.
fn carry(hosts: &mut [Host; 2], heartbeats: usize) {
    for sender in [0, 1].repeat(heartbeats) {
        hosts[sender].run().iter().for_each(|datagram| hosts[1 - sender].take(sender, datagram));
    }
}

fn key() -> Key {
    Key::new(&[1; Key::BYTES], String::new())
}

fn address(host: usize) -> SocketAddr {
    ([192, 0, 2, host as u8], 1).into()
}

struct Host {
    sim: Sim,
    sent: Receiver<Vec<u8>>,
}

impl Host {
    fn start(index: usize, run: u8, link_layer: LinkLayer) -> Self {
        let mut topology = Topology::parse(TWO_HOSTS.as_bytes()).unwrap();
        topology.set_own_host(index);
        let config = Config { link_layer, ..Config::default() };
        let mut sim = Sim::with_topology(&topology, Addressing::Preset, config).unwrap();
        let (socket, sent) = mpsc::channel();
        let send = move |_, batch: Datagrams<'_>| {
            batch.iter().for_each(|datagram| _ = socket.send(datagram.into()));
        };
        sim.fabric.join_hosts(Uplink {
            key: key(),
            run: [run; 16],
            buffer_bytes: 1 << 20,
            send: Box::new(send),
        });
        Self { sim, sent }
    }

    /// Runs for a heartbeat, and returns what it has sent.
    fn run(&mut self) -> Vec<Vec<u8>> {
        self.sim.run_for(Duration::from_millis(100));
        self.sent.try_iter().collect()
    }

    fn take(&mut self, sender: usize, datagram: &[u8]) {
        let now = self.sim.now();
        self.sim.fabric.take_datagram(now, address(sender), &mut datagram.to_vec());
    }
}

/// A message with the header of `model`, that carries `packet`.
fn as_packet(model: &[u8], packet: &[u8], link_layer: LinkLayer) -> Vec<u8> {
    let (header_bytes, packet_kind) = (39, 3);
    let vcrc_bytes = if link_layer == LinkLayer::ETHERNET { 0 } else { 2 };
    [&[packet_kind], &model[1..header_bytes], &packet[..packet.len() - vcrc_bytes]].concat()
}

pub(crate) fn damage(bytes: &mut Vec<u8>, input: &mut Unstructured<'_>) -> Result<()> {
    for _ in 0..input.int_in_range(0..=4)? {
        let place = input.choose_index(bytes.len().min(112))?;
        bytes[place] = input.arbitrary()?;
    }
    if input.ratio(1, 8)? {
        bytes.resize(input.int_in_range(0..=bytes.len() + 8)?, 0);
    }
    Ok(())
}

/// Writes the IPv4 checksum and the ICRC of a frame that has no VLAN tag.
fn reseal_frame(frame: &mut [u8]) -> Option<()> {
    let (packet, icrc) = frame.get_mut(ETHERNET_BYTES..)?.split_last_chunk_mut()?;
    let is_ipv4 = packet.first()? >> 4 == 4;
    if is_ipv4 {
        packet.get_mut(10..12)?.fill(0);
        let halves = packet.get(..20)?.as_chunks().0.iter().map(|&half| u16::from_be_bytes(half));
        let sum = halves.map(u32::from).sum::<u32>() % 0xffff;
        packet[10..12].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    }
    let mut masked = packet.to_vec();
    let variant: &[usize] =
        if is_ipv4 { &[1, 8, 10, 11, 26, 27, 32] } else { &[1, 2, 3, 7, 46, 47, 52] };
    variant.iter().try_for_each(|&place| masked.get_mut(place).map(|byte| *byte = 0xff))?;
    masked[0] |= if is_ipv4 { 0 } else { 0x0f };
    *icrc = crc32fast::hash(&[&[0xff; 8], &masked[..]].concat()).to_le_bytes();
    Some(())
}

#[test]
fn resealing_leaves_a_sound_frame_as_it_is() {
    let (sample, length) = Scene::on(LinkLayer::ETHERNET, 0).sample_packets()[0];
    let sound = sample.encode(&vec![1; length]);
    let mut frame = sound.clone();
    *frame.last_mut().unwrap() ^= 1;
    reseal_frame(&mut frame).unwrap();
    assert_eq!(frame, sound);
}

#[test]
fn damaged_datagrams_get_past_the_cipher_to_the_packet_parser() {
    let mut random = fastrand::Rng::with_seed(1);
    // Only a packet that has been decoded can be counted as for no link.
    assert!((0..50).any(|_| {
        let input: Vec<_> = (0..2000).map(|_| random.u8(..)).collect();
        exchange_datagrams(&input).misaddressed > 0
    }));
}
