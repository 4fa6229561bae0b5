//! The nodes' Ethernet. This network needs no privilege, and QEMU opens no port on the host.
//!
//! `eth0` leads to QEMU's user-mode stack, through which the host reaches a node's ssh server.
//! `eth1` is the management network, for ssh and TCP between nodes. The two are apart because the
//! user-mode stack resets every TCP connection that it overhears. On Ethernet each port has a netdev too.
//! The netdevs and `eth1` are on the fabric's switches, by way of Unix sockets.

use std::collections::BTreeSet;

use vhca_abi::ids::Mac;

use super::Plan;
use crate::args::{ClusterOptions, Link, SSH_PORT};

/// The switches' sockets.
pub(super) const MANAGEMENT: &str = "management";
pub(super) const DATA: &str = "ethernet";
/// A netdev's frames have room for RoCE's largest path MTU, with every header.
const ROCE_MTU: u32 = 4200;
/// iWARP's netdevs have the usual jumbo frames.
const IWARP_MTU: u32 = 9000;
/// The addresses that QEMU's user-mode stack expects.
const GUEST: &str = "10.0.2.15";
const GATEWAY: &str = "10.0.2.2";
const NAME_SERVER: &str = "10.0.2.3";
/// The node itself, the host, and the management network.
pub(super) const TRUSTED: [&str; 3] = ["127.0.0.0/8", "10.0.2.0/24", "10.0.3.0/24"];

fn address(node: u8) -> String {
    format!("10.0.3.{}", 100 + u32::from(node))
}

/// The address of `ib0`, or on Ethernet of the first port's netdev.
fn rdma_address(node: u8) -> String {
    format!("10.0.4.{}", 100 + u32::from(node))
}

/// The socket in the cluster's folder that leads to a node's ssh server.
pub(super) fn ssh_socket(node: u8) -> String {
    port_socket(node, SSH_PORT)
}

/// The socket in the cluster's folder that leads to a TCP port of a node.
pub(super) fn port_socket(node: u8, port: u16) -> String {
    format!("node{node}.port{port}")
}

/// QEMU's arguments for the backends `host` and `management`, and for the ports' netdevs.
pub(super) fn qemu_arguments(plan: &Plan, node: u8) -> Vec<String> {
    let restrict = if plan.options.host_network { "off" } else { "on" };
    let forwards = plan.options.forward.iter().filter(|forward| forward.node == node);
    let ports: BTreeSet<_> = forwards.map(|forward| forward.port.get()).chain([SSH_PORT]).collect();
    // QEMU takes only an absolute path here.
    let forward =
        |&port| format!(",hostfwd=unix:/proc/self/cwd/{}-{GUEST}:{port}", port_socket(node, port));
    let forwards: String = ports.iter().map(forward).collect();
    let stream = |id: &str, socket| format!("stream,id={id},addr.type=unix,addr.path={socket}");
    let mut arguments = vec![
        ("-netdev", format!("user,id=host,ipv6=off,restrict={restrict}{forwards}")),
        ("-netdev", stream("management", MANAGEMENT)),
    ];
    for (index, mac) in netdevs(plan, node) {
        arguments.push(("-netdev", stream(&format!("roce{index}"), DATA)));
        arguments
            .push(("-device", format!("virtio-net-pci,netdev=roce{index},mac={mac},romfile=")));
    }
    arguments.into_iter().flat_map(|(option, value)| [option.into(), value]).collect()
}

pub(super) fn netdevs(plan: &Plan, node: u8) -> impl Iterator<Item = (usize, Mac)> {
    plan.device.topology.macs_of(node).enumerate().filter(|_| plan.is_ethernet())
}

/// The lines of shell that bring up a node's Ethernet interfaces.
pub(super) fn ethernet_commands(plan: &Plan, node: u8) -> String {
    let mut commands = String::from("ip link set lo up\n");
    let mut links = vec![("eth0", GUEST.into()), ("eth1", address(node))];
    let name = plan.link().name();
    let mtu = if plan.link() == Link::Iwarp { IWARP_MTU } else { ROCE_MTU };
    for (index, _) in netdevs(plan, node) {
        commands += &format!("ip link set eth{} name {name}{index}\n", links.len() + index);
        commands += &format!("ip link set {name}{index} mtu {mtu} up\n");
    }
    let first = format!("{name}0");
    links.extend(plan.is_ethernet().then(|| (first.as_str(), rdma_address(node))));
    commands.extend(links.iter().map(|(link, address)| link_commands(link, address)));
    if plan.options.host_network {
        commands += &format!("ip route add default via {GATEWAY}\n");
    }
    commands
}

/// The lines of shell that bring up IPoIB on a node's first port that has a link.
pub(super) fn ipoib_commands(plan: &Plan, node: u8) -> String {
    let port = plan.device.topology.attachment(node).map_or(1, |attachment| attachment.port);
    link_commands(&format!("ib{}", port - 1), &rdma_address(node))
}

fn link_commands(link: &str, address: &str) -> String {
    format!("ip address add {address}/24 dev {link}\nip link set {link} up\n")
}

pub(super) fn hosts(options: &ClusterOptions) -> String {
    let names =
        |node| format!("{} node{node}\n{} node{node}-ib\n", address(node), rdma_address(node));
    let nodes: String = (0..options.nodes).map(names).collect();
    format!("127.0.0.1 localhost\n::1 localhost\n{nodes}")
}

pub(super) fn resolver(options: &ClusterOptions) -> String {
    if options.host_network { format!("nameserver {NAME_SERVER}\n") } else { String::new() }
}
