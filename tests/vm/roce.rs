//! RoCE between our own HCAs, and with Soft-RoCE, which shares no code with them.

use std::fs;

use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{self, Cluster, Shape, count},
    host::{self, succeeded, vhca},
    programs::results,
    rdma_core, recipes, slow,
    subnet::{self, sh},
};

/// Clients and their servers. node2 has Soft-RoCE.
const BOTH_WAYS: [(&str, &str); 2] = [("node0", "node2"), ("node2", "node0")];
const BANDWIDTHS: [&str; 4] =
    ["send_bw -s 10000", "write_bw -s 10000", "read_bw -s 10000", "atomic_bw"];
const LATENCIES: [&str; 4] = ["send_lat", "write_lat", "read_lat", "atomic_lat"];
/// An ACK timeout. Soft-RoCE answers only when the host runs its guest, and only after the rest of a
/// READ. On a busy host either outlasts the usual retries.
const PATIENCE: u8 = 17;
pub const INTACT: &str = "982 cases intact\n";

pub fn shape() -> Shape {
    Shape::new("roce", "--nodes 3 --rxe-nodes 2")
}

pub fn trials() -> Vec<Trial> {
    let shape = shape();
    let usual = [
        shape.trial("our_own_hcas_carry_every_byte_and_multicast", among_ourselves),
        shape.trial("vlans_ipv6_and_unknown_addresses_work_with_soft_roce", addresses),
        shape.trial("rping_and_the_ping_pongs_work_with_soft_roce", ping_pongs),
        shape.trial("a_port_follows_its_netdev_and_outlives_a_reset", netdev),
    ];
    let rare = [
        shape.trial("perftest_works_with_soft_roce", |cluster| perftest(cluster, &BANDWIDTHS, "")),
        shape.trial("perftest_works_with_soft_roce_by_rdma_cm", |cluster| {
            perftest(cluster, &BANDWIDTHS, "-R")
        }),
        shape.trial("perftests_latencies_work_with_soft_roce", |cluster| {
            ["", "-R"].iter().for_each(|options| perftest(cluster, &LATENCIES, options))
        }),
        shape.trial("every_byte_crosses_to_and_from_soft_roce", |cluster| {
            every_byte(cluster, "", cluster::USUAL_MINUTES)
        }),
        shape.trial("soft_roce_and_we_survive_a_loss_of_1_percent", loss),
        shape.trial("nvme_over_fabrics_works_with_soft_roce", |cluster| {
            storage(cluster, &BOTH_WAYS)
        }),
        shape
            .trial(rdma_core::NAME, |cluster| rdma_core::run_suite(cluster, rdma_core::ROCE_SKIPS)),
    ];
    let capture = crate::trial("roce::tshark_decodes_a_lossy_capture", capture);
    slow([capture]).chain(usual).chain(slow(rare)).collect()
}

/// Runs a program that connects by rdma_cm, with `server` as its server's arguments.
fn by_rdma_cm(cluster: &Cluster, from: &str, to: &str, server: &str, client: &str) -> String {
    sh(
        cluster,
        &format!("ssh {to} {server} >/dev/null & listening {to}; ssh {from} {client}; wait $!"),
    )
}

fn perftest(cluster: &Cluster, programs: &[&str], options: &str) {
    for (program, (from, to)) in
        programs.iter().flat_map(|program| BOTH_WAYS.map(|way| (program, way)))
    {
        let command = format!("ib_{program} -F -n 200 -u {PATIENCE} {options}");
        let output = match options {
            "-R" => by_rdma_cm(cluster, from, to, &command, &format!("{command} {to}-ib")),
            _ => cluster.sh(&format!("ssh {from} vhca-pair {to} {command}")),
        };
        assert_eq!(results(&output, 200), 1, "{command} from {from}\n{output}");
    }
}

fn every_byte(cluster: &Cluster, settings: &str, minutes: u32) {
    for (from, to) in BOTH_WAYS {
        assert_eq!(
            cluster.sh_within(
                minutes,
                &format!("ssh {from} vhca-pair {to} env {settings} ./check-data")
            ),
            INTACT
        );
    }
}

fn among_ourselves(cluster: &Cluster) {
    assert_eq!(cluster.sh("vhca-pair node1 ./check-data"), INTACT);
    subnet::mckey(cluster);
    rping(cluster, "node0", "node0", "node0-ib");
    let links = &cluster.stats()["switches"][0]["links"];
    assert!(count(&links[1], "bytes") > 50 << 20 && count(&links[2], "bytes") == 0, "{links}");
}

pub fn rping(cluster: &Cluster, from: &str, to: &str, address: &str) {
    let output = by_rdma_cm(
        cluster,
        from,
        to,
        &format!("rping -s -V -C 10 -a {address}"),
        &format!("rping -c -V -v -C 10 -a {address}"),
    );
    assert!(output.contains("rdma-ping-9"), "{output}");
}

fn ping_pongs(cluster: &Cluster) {
    for (from, to) in BOTH_WAYS {
        rping(cluster, from, to, &format!("{to}-ib"));
        for program in ["rc_pingpong -s 10000", "uc_pingpong -s 10000", "ud_pingpong"] {
            let output =
                cluster.sh(&format!("ssh {from} vhca-pair {to} ibv_{program} -g 1 -n 50 -c"));
            assert!(output.contains("50 iters in") && !output.contains("invalid data"), "{output}");
        }
    }
}

fn addresses(cluster: &Cluster) {
    cluster.sh("for n in 0 2; do ssh node$n \"ip address add fd00::1$n/64 dev roce0 nodad
        ip link add link roce0 name tagged up type vlan id 7; ip address add 192.0.2.1$n/24 dev tagged\"; done");
    eventually_has_gid(cluster, r#""ip":"192.0.2.10","vlan":7"#);
    for ((from, to), last) in BOTH_WAYS.into_iter().zip([12, 10]) {
        rping(cluster, from, to, &format!("fd00::{last}"));
        rping(cluster, from, to, &format!("192.0.2.{last}"));
    }
    // To the switch, node2 is now a machine behind an uplink.
    let readdress = |mac| {
        cluster.sh(&format!("ssh node2 ip link set roce0 address {mac}; ip neigh flush dev roce0"))
    };
    readdress("02:00:00:00:00:01");
    rping(cluster, "node0", "node2", "node2-ib");
    readdress("76:68:63:61:00:03");
    cluster.sh("for n in 0 2; do ssh node$n \"ip link del tagged; ip address del fd00::1$n/64 dev roce0\"; done");
    host::eventually("the addresses are gone", || {
        ports(cluster)[0]["gids"].as_array().unwrap().len() == 2
    });
}

fn ports(cluster: &Cluster) -> Value {
    serde_json::from_str::<Value>(&cluster.vhca("inspect --json")).unwrap()["ports"].take()
}

fn eventually_has_gid(cluster: &Cluster, entry: &str) {
    host::eventually(entry, || ports(cluster).to_string().contains(entry));
}

fn netdev(cluster: &Cluster) {
    let await_port = |fact| {
        cluster.sh(&format!("until ibv_devinfo 2>&1 | tr -s '\\t' ' ' | grep '{fact}'; do :; done"))
    };
    for (change, fact) in [
        ("mtu 1500", "active_mtu: 1024"),
        ("down", "PORT_DOWN"),
        ("up mtu 4200", "active_mtu: 4096"),
    ] {
        cluster.sh(&format!("ip link set roce0 {change}"));
        await_port(fact);
    }
    cluster.vhca("fault link-down=node0");
    await_port("PORT_DOWN");
    cluster.sh("! ping -c 1 -W 1 node1-ib");
    cluster.vhca("fault --clear");
    cluster.vhca("fault fatal,hca=node0");
    eventually_has_gid(cluster, r#""index":1,"ip":"10.0.4.100""#);
    await_port("PORT_ACTIVE");
    cluster.sh("until ping -c 1 -W 1 node2-ib; do :; done");
    rping(cluster, "node2", "node0", "node0-ib");
    cluster.vhca("fault --clear");
    cluster.forgive_faults();
}

fn loss(cluster: &Cluster) {
    cluster.vhca("fault drop=1%");
    perftest(cluster, &BANDWIDTHS, "");
    // Soft-RoCE finds each gap in the response to a READ only by its timeout.
    every_byte(cluster, &format!("ACK_TIMEOUT={PATIENCE}"), 25);
    let rules: Value = serde_json::from_str(&cluster.vhca("fault --json")).unwrap();
    assert!(count(&rules[0], "strikes") > 1000);
    cluster.vhca("fault --clear");
}

/// Runs the recipe for NVMe over Fabrics between each client and its server.
pub fn storage(cluster: &Cluster, ways: &[(&str, &str)]) {
    let (_, blocks) = recipes::sections().find(|recipe| recipe.0 == "NVMe over Fabrics").unwrap();
    for (from, to) in ways {
        let address = to.replace("node", "10.0.4.10");
        let blocks: Vec<_> = blocks
            .iter()
            .map(|block| block.replace("node1", to).replace("10.0.4.101", &address))
            .collect();
        let script = recipes::write_and_read_back(&blocks, "/dev/nvme0n1");
        fs::write(cluster.folder.path().join("storage"), script).unwrap();
        cluster.sh(&format!("ssh {from} bash -eo pipefail storage"));
    }
}

fn capture() {
    cluster::shut_down();
    host::install("debug,storage");
    let folder = TempDir::new().unwrap();
    let run = "run --nodes 2 --rxe-nodes 1 --memory 1G --timeout 10m --fault drop=1% --capture wire.pcapng -- sh -ec";
    let options = format!("-F -n 100 -s 20000 -u {PATIENCE}");
    let traffic =
        format!("vhca-pair node1 ib_write_bw {options}; vhca-pair node1 ib_read_bw {options} -x 0");
    succeeded(vhca(folder.path(), run).arg(traffic).output().unwrap());
    let tshark = "build -- tshark -r wire.pcapng -o ip.check_checksum:TRUE -T fields -e frame.interface_name -e frame.protocols -e ip.checksum.status -e frame.comment";
    let table = succeeded(vhca(folder.path(), tshark).output().unwrap());
    assert!(!table.contains("malformed") && !table.contains("\t0\t"), "{table}");
    let roce: Vec<_> = table.lines().filter(|line| line.contains("udp")).collect();
    assert!(roce.iter().all(|line| line.contains("udp:infiniband")), "{table}");
    for sender in ["node0:1", "node1:1"] {
        for fact in [":ip:", ":ipv6:"] {
            assert!(
                roce.iter().any(|line| line.starts_with(sender) && line.contains(fact)),
                "no {fact} from {sender}"
            );
        }
    }
    assert!(table.contains("drop=1%"));
}
