//! Ethernet frames, on their way through the learning switch to netdevs and to other hosts.

use vhca_abi::command::PortState;
use vhca_hca::{Env, Time};
use vhca_wire::is_roce;

use crate::{
    bridge::{Exit, Lan, Netdev, Plug, addresses},
    hosts::datagram::Kind,
    network::{Network, Place},
    outbox::Origin,
};

impl Network {
    pub(crate) fn take_frame(
        &mut self,
        envs: &[Env],
        now: Time,
        lan: Lan,
        entry: Exit,
        frame: &[u8],
    ) {
        let Some([destination, source]) = addresses(frame) else {
            self.outside.dropped.damaged += 1;
            return;
        };
        let [to, from] =
            [destination, source].map(|mac| self.own_port(mac).filter(|_| lan == Lan::Data));
        // A port's netdev shares the port's cable.
        if [to, from].iter().flatten().any(|&end| self.port(end).state != PortState::ACTIVE) {
            self.outside.dropped.link_down += 1;
            return;
        }
        let [is_for_hca, is_from_port_netdev] = [to, from].map(|end| {
            end.is_some_and(|end| matches!(self.nodes[end.node].place, Place::Local(_)))
        });
        self.outside.bridge.learn((lan, source), entry, is_from_port_netdev);
        if lan == Lan::Data && self.is_iwarp() {
            if self.take_segment(envs, now, entry, frame) {
                return;
            }
            self.record(self.sender_of(source), || frame.into(), None);
        } else if lan == Lan::Data {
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
        self.switch_frame(now, lan, Some(entry), None, frame);
    }

    /// Passes on a frame that has come in at `entry`, or that one of our HCAs has sent.
    pub(crate) fn switch_frame(
        &mut self,
        now: Time,
        lan: Lan,
        entry: Option<Exit>,
        origin: Option<Origin>,
        frame: &[u8],
    ) {
        let Some([destination, _]) = addresses(frame) else { return };
        let bridge = &self.outside.bridge;
        let hosts = &self.outside.hosts;
        let exits: Vec<_> = match bridge.addresses.get(&(lan, destination)) {
            Some(&known) => vec![known],
            None => {
                let wants = |netdev: &Netdev| {
                    netdev.lan == lan && !(netdev.is_port_netdev && is_roce(frame))
                };
                let netdevs = bridge.netdevs.iter().filter(|(_, netdev)| wants(netdev));
                let tunnels = (0..hosts.tunnels.len()).filter(|&it| hosts.tunnels[it].is_up());
                netdevs
                    .map(|(&plug, _)| Exit::Plug(plug))
                    .chain(tunnels.map(Exit::Tunnel))
                    .collect()
            }
        };
        for exit in exits {
            match (entry, exit) {
                (Some(Exit::Tunnel(_)), Exit::Tunnel(_)) => {}
                _ if entry == Some(exit) => {}
                (_, Exit::Tunnel(tunnel)) => {
                    let kind =
                        if lan == Lan::Data { Kind::DATA_FRAME } else { Kind::MANAGEMENT_FRAME };
                    self.send_to_host(now, origin, tunnel, kind, 0, |bytes| bytes.extend(frame));
                }
                (_, Exit::Plug(plug)) => self.send_to_netdev(now, origin, plug, frame),
            }
        }
    }

    fn send_to_netdev(&mut self, now: Time, origin: Option<Origin>, plug: Plug, frame: &[u8]) {
        let Some(netdev) = self.outside.bridge.netdevs.get_mut(&plug) else { return };
        if netdev.outbox.is_empty() {
            (netdev.wake)();
        }
        self.outside.dropped.overflow +=
            u64::from(!netdev.outbox.push(now, origin, |bytes| bytes.extend(frame)));
        self.hold_if_congested(now, origin, Exit::Plug(plug));
    }
}
