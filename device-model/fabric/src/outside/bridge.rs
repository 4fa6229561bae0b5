//! A learning Ethernet switch, for network devices that are not ours.
//!
//! Each host has one for each LAN. Every host reaches every other directly, so what has come from
//! one is never passed to another, and there are no loops.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::{command::PortState, ids::Mac};
use vhca_hca::{Env, Time};
use vhca_wire::is_roce;

use super::{Datagrams, Exit, Origin, datagram::Kind, outbox::Outbox};
use crate::{
    Fabric,
    network::{Network, Place},
};

/// The longest frame that the switch takes.
pub const MAX_FRAME_BYTES: usize = 16 * 1024;
const HEADER_BYTES: usize = 14;
/// A switch that has learnt this many addresses begins again.
const MOST_ADDRESSES: usize = 1 << 16;

/// Which of the fabric's two Ethernets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lan {
    /// The one that RoCE runs on.
    Data,
    /// The one by which the nodes log in to each other. No fault rule or capture sees it.
    Management,
}

/// A network device's place on the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plug(u64);

pub(super) struct Device {
    lan: Lan,
    pub(super) outbox: Outbox,
    wake: Box<dyn Fn() + Send>,
    /// It shares its address with one of our ports, which takes the RoCE packets.
    is_partner: bool,
}

#[derive(Default)]
pub(super) struct Bridge {
    pub(super) devices: BTreeMap<Plug, Device>,
    plugged: u64,
    addresses: HashMap<(Lan, Mac), Exit>,
}

impl Fabric {
    /// Plugs a network device in. `wake` is called when frames have begun to wait for it.
    pub fn plug(&mut self, lan: Lan, wake: Box<dyn Fn() + Send>) -> Plug {
        let bridge = &mut self.network.outside.bridge;
        bridge.plugged += 1;
        bridge.devices.insert(
            Plug(bridge.plugged),
            Device { lan, outbox: Outbox::default(), wake, is_partner: false },
        );
        Plug(bridge.plugged)
    }

    /// Takes a network device away, and wakes it a last time.
    pub fn unplug(&mut self, plug: Plug) {
        let bridge = &mut self.network.outside.bridge;
        bridge.addresses.retain(|_, exit| *exit != Exit::Plug(plug));
        bridge.devices.remove(&plug).iter().for_each(|device| (device.wake)());
    }

    /// Takes a frame that a network device has sent. It may be anything.
    pub fn take_frame(&mut self, now: Time, plug: Plug, frame: &[u8]) {
        if let Some(&Device { lan, .. }) = self.network.outside.bridge.devices.get(&plug) {
            self.network.take_frame(&self.envs, now, (lan, Exit::Plug(plug)), frame);
        }
    }

    /// Hands `send` the frames that wait for a device, if any. Returns false if it is unplugged.
    pub fn give_frames(&mut self, now: Time, plug: Plug, send: impl FnOnce(Datagrams<'_>)) -> bool {
        let device = self.network.outside.bridge.devices.get_mut(&plug);
        device.map(|device| device.outbox.take(now, |_| true, send)).is_some()
    }
}

/// A frame's destination and source.
fn addresses(frame: &[u8]) -> Option<[Mac; 2]> {
    let (&destination, rest) = frame.split_first_chunk()?;
    let pair = [destination, *rest.first_chunk()?].map(Mac);
    ((HEADER_BYTES..=MAX_FRAME_BYTES).contains(&frame.len()) && !pair[1].is_multicast())
        .then_some(pair)
}

impl Network {
    pub(super) fn take_frame(
        &mut self,
        envs: &[Env],
        now: Time,
        (lan, entry): (Lan, Exit),
        frame: &[u8],
    ) {
        let Some([destination, source]) = addresses(frame) else {
            self.outside.dropped.damaged += 1;
            return;
        };
        let [to, from] =
            [destination, source].map(|mac| self.own_port(mac).filter(|_| lan == Lan::Data));
        // A partner is on its port's cable.
        if [to, from]
            .iter()
            .flatten()
            .any(|end| self.node(end.station).port(end.port).state != PortState::ACTIVE)
        {
            self.outside.dropped.link_down += 1;
            return;
        }
        let [is_for_hca, is_from_partner] = [to, from].map(|end| {
            end.is_some_and(|end| matches!(self.stations[end.station].place, Place::Hosted(_)))
        });
        self.outside.bridge.learn((lan, source), entry, is_from_partner);
        if lan == Lan::Data {
            let sender = self.sender_of(source);
            if is_roce(frame) && (is_for_hca || destination.is_multicast()) {
                self.take_roce(envs, now, sender, frame);
            } else {
                self.record(sender, || frame.into(), None);
            }
            if is_roce(frame) && is_for_hca {
                return;
            }
        }
        self.switch_frame(now, (lan, Some(entry)), None, frame);
    }

    /// Passes on a frame that has come in at `entry`, or that one of our HCAs has sent.
    pub(super) fn switch_frame(
        &mut self,
        now: Time,
        (lan, entry): (Lan, Option<Exit>),
        origin: Option<Origin>,
        frame: &[u8],
    ) {
        let Some([destination, _]) = addresses(frame) else { return };
        let (bridge, hosts) = (&self.outside.bridge, &self.outside.hosts);
        let exits: Vec<_> = match bridge.addresses.get(&(lan, destination)) {
            Some(&known) => vec![known],
            None => {
                let wants =
                    |device: &Device| device.lan == lan && !(device.is_partner && is_roce(frame));
                let plugs = bridge
                    .devices
                    .iter()
                    .filter(|entry| wants(entry.1))
                    .map(|entry| Exit::Plug(*entry.0));
                plugs
                    .chain(
                        (0..hosts.trunks.len())
                            .filter(|&trunk| hosts.trunks[trunk].is_up())
                            .map(Exit::Trunk),
                    )
                    .collect()
            }
        };
        for exit in exits {
            match (entry, exit) {
                (Some(Exit::Trunk(_)), Exit::Trunk(_)) => {}
                _ if entry == Some(exit) => {}
                (_, Exit::Trunk(trunk)) => {
                    let kind =
                        if lan == Lan::Data { Kind::DATA_FRAME } else { Kind::MANAGEMENT_FRAME };
                    self.send_to_host(now, (origin, trunk), (kind, 0), |bytes| bytes.extend(frame));
                }
                (_, Exit::Plug(plug)) => self.send_to_device(now, (origin, plug), frame),
            }
        }
    }

    fn send_to_device(&mut self, now: Time, (origin, plug): (Option<Origin>, Plug), frame: &[u8]) {
        let Some(device) = self.outside.bridge.devices.get_mut(&plug) else { return };
        if device.outbox.is_empty() {
            (device.wake)();
        }
        self.outside.dropped.overflow +=
            u64::from(!device.outbox.push(now, origin, |bytes| bytes.extend(frame)));
        self.hold_if_congested(now, origin, Exit::Plug(plug));
    }
}

impl Bridge {
    fn learn(&mut self, address: (Lan, Mac), entry: Exit, is_partner: bool) {
        if self.addresses.len() >= MOST_ADDRESSES {
            self.addresses.clear();
        }
        self.addresses.insert(address, entry);
        if let Exit::Plug(plug) = entry
            && let Some(device) = self.devices.get_mut(&plug)
        {
            device.is_partner |= is_partner;
        }
    }
}
