//! The management network, which carries ssh and the TCP connections of RDMA programs.
//!
//! It is a hub in node0's QEMU. The other nodes join it over Unix sockets, and so does the host,
//! through QEMU's user-mode stack. It needs no rights and opens no port on the host.

use super::folder::IN_SANDBOX;
use crate::args::ClusterOptions;

/// The addresses of QEMU's user-mode stack.
const GATEWAY: &str = "10.0.2.2";
const NAME_SERVER: &str = "10.0.2.3";

fn address(node: u8) -> String {
    format!("10.0.2.{}", 100 + u32::from(node))
}

/// The socket, as the sandboxes see it, that leads to a node's ssh server.
pub(super) fn ssh_socket(node: u8) -> String {
    format!("{IN_SANDBOX}/node{node}.ssh")
}

/// The values of a node's `-netdev` options. Its card uses the one called `management`.
pub(super) fn netdevs(options: &ClusterOptions, node: u8) -> Vec<String> {
    let link = |node: u8| format!("addr.type=unix,addr.path={IN_SANDBOX}/node{node}.link");
    if node > 0 {
        return vec![format!("stream,id=management,{},reconnect-ms=50", link(node))];
    }
    let forwards: String = (0..options.nodes)
        .map(|node| format!(",hostfwd=unix:{}-{}:22", ssh_socket(node), address(node)))
        .collect();
    let restrict = if options.host_network { "off" } else { "on" };
    let mut netdevs = vec![
        "hubport,id=management,hubid=0".into(),
        format!("user,id=host,ipv6=off,restrict={restrict}{forwards}"),
        "hubport,id=host-port,hubid=0,netdev=host".into(),
    ];
    for other in 1..options.nodes {
        netdevs.push(format!("stream,id=link{other},server=on,{}", link(other)));
        netdevs.push(format!("hubport,id=port{other},hubid=0,netdev=link{other}"));
    }
    netdevs
}

/// The input for `ip -batch` on a node.
pub(super) fn ip_commands(options: &ClusterOptions, node: u8) -> String {
    let route = if options.host_network {
        format!("route add default via {GATEWAY}\n")
    } else {
        String::new()
    };
    format!("link set lo up\naddress add {}/24 dev eth0\nlink set eth0 up\n{route}", address(node))
}

pub(super) fn hosts(options: &ClusterOptions) -> String {
    let nodes: String =
        (0..options.nodes).map(|node| format!("{} node{node}\n", address(node))).collect();
    format!("127.0.0.1 localhost\n::1 localhost\n{nodes}")
}

pub(super) fn resolver(options: &ClusterOptions) -> String {
    if options.host_network { format!("nameserver {NAME_SERVER}\n") } else { String::new() }
}
