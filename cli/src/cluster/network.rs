//! The nodes' Ethernet. It needs no rights, and opens no port on the host.
//!
//! `eth0` leads to QEMU's user-mode stack, through which the host reaches a node's ssh server.
//! `eth1` is the management network, for ssh and TCP between nodes: a hub in node0's QEMU, which
//! the others join over Unix sockets. The two are apart because the user-mode stack resets every
//! TCP connection that it overhears.

use super::folder::IN_SANDBOX;
use crate::args::ClusterOptions;

/// The addresses that QEMU's user-mode stack expects.
const GUEST: &str = "10.0.2.15";
const GATEWAY: &str = "10.0.2.2";
const NAME_SERVER: &str = "10.0.2.3";

fn address(node: u8) -> String {
    format!("10.0.3.{}", 100 + u32::from(node))
}

pub(super) fn ipoib_address(node: u8) -> String {
    format!("10.0.4.{}", 100 + u32::from(node))
}

/// The socket, as the sandboxes see it, that leads to a node's ssh server.
pub(super) fn ssh_socket(node: u8) -> String {
    format!("{IN_SANDBOX}/node{node}.ssh")
}

/// The values of a node's `-netdev` options, with the ids `host` and `management`.
pub(super) fn netdevs(options: &ClusterOptions, node: u8) -> Vec<String> {
    let restrict = if options.host_network { "off" } else { "on" };
    let forward = format!("unix:{}-{GUEST}:22", ssh_socket(node));
    let mut netdevs = vec![format!("user,id=host,ipv6=off,restrict={restrict},hostfwd={forward}")];
    let link = |node: u8| format!("addr.type=unix,addr.path={IN_SANDBOX}/node{node}.link");
    if node > 0 {
        netdevs.push(format!("stream,id=management,{},reconnect-ms=50", link(node)));
        return netdevs;
    }
    netdevs.push("hubport,id=management,hubid=0".into());
    // QEMU warns about a hub that leads nowhere, so a lone node has one link that stays unused.
    for other in 1..options.nodes.max(2) {
        netdevs.push(format!("stream,id=link{other},server=on,{}", link(other)));
        netdevs.push(format!("hubport,id=port{other},hubid=0,netdev=link{other}"));
    }
    netdevs
}

/// The input for `ip -batch` on a node.
pub(super) fn ip_commands(options: &ClusterOptions, node: u8) -> String {
    let mut commands = String::from("link set lo up\n");
    for (link, address) in [("eth0", GUEST), ("eth1", &address(node))] {
        commands += &format!("address add {address}/24 dev {link}\nlink set {link} up\n");
    }
    if options.host_network {
        commands += &format!("route add default via {GATEWAY}\n");
    }
    commands
}

pub(super) fn hosts(options: &ClusterOptions) -> String {
    let names =
        |node| format!("{} node{node}\n{} node{node}-ib\n", address(node), ipoib_address(node));
    let nodes: String = (0..options.nodes).map(names).collect();
    format!("127.0.0.1 localhost\n::1 localhost\n{nodes}")
}

pub(super) fn resolver(options: &ClusterOptions) -> String {
    if options.host_network { format!("nameserver {NAME_SERVER}\n") } else { String::new() }
}
