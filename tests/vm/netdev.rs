//! A RoCE port obeys its netdev. The harness has the device's side, and this has the driver's.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::{
    cluster::Cluster,
    host::eventually,
    roce::{rping, shape},
};

const PERMANENT_MAC: &str = "76:68:63:61:00:01";
/// What the boot gives node0's netdev.
const SET_UP: &str = "ip link set roce0 mtu 4200 up; ip address replace 10.0.4.100/24 dev roce0";

pub fn trials() -> Vec<Trial> {
    vec![
        shape().trial("the_device_obeys_its_netdevs_state_mtu_and_address", settings),
        shape().trial("the_device_follows_a_netdev_that_moves_or_goes", moves),
    ]
}

/// A field of node0's port, as the device has it.
fn port(cluster: &Cluster, field: &str) -> Value {
    let mut device: Value = serde_json::from_str(&cluster.vhca("inspect --json")).unwrap();
    device["ports"][0][field].take()
}

fn assert_works(cluster: &Cluster) {
    cluster.sh("until ping -c 1 -W 1 node1-ib && grep ACTIVE /sys/class/infiniband/vhca_0/ports/1/state; do :; done");
    rping(cluster, "node1", "node0", "node0-ib");
}

fn settings(cluster: &Cluster) {
    cluster.sh("ip link set roce0 mtu 1500");
    assert_eq!(port(cluster, "mtu"), 1024);
    cluster.sh("ip link set roce0 down");
    assert_eq!(port(cluster, "state"), "DOWN");
    cluster.sh(SET_UP);
    for mac in ["02:00:00:00:00:07", PERMANENT_MAC] {
        cluster.sh(&format!(
            "ip link set roce0 address {mac}; for n in 1 2; do ssh node$n ip neigh flush dev roce0; done"
        ));
        assert_eq!(port(cluster, "mac"), mac);
        assert_works(cluster);
    }
}

fn moves(cluster: &Cluster) {
    let has_no_address = || !port(cluster, "gids").to_string().contains("10.0.4.100");
    cluster.sh("ip netns add other; ip link set roce0 netns other");
    assert_eq!(port(cluster, "state"), "DOWN");
    eventually("the GID has gone", has_no_address);
    cluster.sh("ip -n other link set roce0 up");
    eventually("the port follows its netdev", || port(cluster, "state") == "ACTIVE");
    cluster.sh(&format!("ip -n other link set roce0 netns 1; ip netns delete other; {SET_UP}"));
    assert_works(cluster);

    let driver = "/sys/bus/virtio/drivers/virtio_net";
    let name = cluster.sh("basename $(readlink /sys/class/net/roce0/device)");
    cluster.sh(&format!("echo {} >{driver}/unbind", name.trim()));
    assert_eq!(port(cluster, "state"), "DOWN");
    eventually("the GID has gone", has_no_address);
    cluster.sh(&format!(
        "echo {0} >{driver}/bind; ip link set $(ls {driver}/{0}/net) name roce0; {SET_UP}",
        name.trim()
    ));
    assert_works(cluster);
}
