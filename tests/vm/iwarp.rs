//! iWARP between our own RNICs, and with siw, which shares no code with them.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::{
    cluster::{self, Cluster, Shape, count},
    command_line::run,
    host::{self, eventually, succeeded, text, vhca},
    hosts::on_two_hosts,
    programs::results,
    rdma_core,
    roce::{rping, storage},
    slow,
    subnet::{assert_says, sh},
    trials,
};

/// Clients and their servers. node2 has siw.
const WAYS: [(&str, &str); 3] = [("node0", "node1"), ("node1", "node2"), ("node2", "node0")];
const BANDWIDTHS: [&str; 3] = ["send_bw -s 10000", "write_bw -s 10000", "read_bw -s 10000"];
const LATENCIES: [&str; 3] = ["send_lat", "write_lat", "read_lat"];
const INTACT: &str = "206 cases intact\n";
const OPTIONS: &str = "--nodes 3 --siw-nodes 2";

pub fn trials() -> Vec<Trial> {
    let shape = Shape::new("iwarp", OPTIONS);
    let usual = [
        shape.trial("every_byte_crosses_among_ourselves_and_with_siw", every_byte),
        shape.trial("the_rnic_advertises_only_what_iwarp_has", capabilities),
    ];
    let rare = [
        shape.trial("rping_works_with_siw", pings),
        shape.trial("perftest_works_with_siw", perftest),
        shape.trial("ipv6_and_vlans_work", addresses),
        shape.trial("the_rnic_and_the_guests_tcp_keep_their_own_ports", ports),
        shape.trial("connections_end_with_a_reset_an_unbind_or_their_netdev", resets),
        shape.trial(rdma_core::NAME, suite),
        // The NVMe targets stay, so this is the cluster's last trial.
        shape.trial("nvme_over_fabrics_works_with_siw", |cluster| storage(cluster, &WAYS)),
        Shape::new("lossy_iwarp", OPTIONS).trial("all_survives_a_loss_of_1_percent", loss),
    ];
    let alone = trials!("iwarp":
        tshark_decodes_a_capture,
        infinibands_assumptions_are_named,
        a_correct_program_passes_the_checker_and_the_adversary,
        two_hosts_carry_every_byte,
    );
    slow(alone).chain(usual).chain(slow(rare)).collect()
}

fn every_byte(cluster: &Cluster) {
    for (from, to) in WAYS {
        assert_eq!(cluster.sh(&format!("ssh {from} vhca-pair {to} ./check-iwarp")), INTACT);
    }
}

fn capabilities(cluster: &Cluster) {
    let facts = [
        "transport: iWARP",
        "link_layer: Ethernet",
        "atomic_cap: ATOMIC_NONE",
        "max_sge_rd: 1 ",
        "max_ah: 0",
        "max_mcast_grp: 0",
        "MEM_MGT_EXTENSIONS",
    ];
    assert_says(cluster, "ibv_devinfo -v", &facts);
    let all = cluster.sh("ibv_devinfo -v");
    for absent in ["RC_RNR_NAK_GEN", "AUTO_PATH_MIG", "ODP_SUPPORT", " XRC\n", "\tXRC\n"] {
        assert!(!all.contains(absent), "{absent} is in {all}");
    }
}

fn pings(cluster: &Cluster) {
    for (from, to) in WAYS.into_iter().chain([("node0", "node0")]) {
        rping(cluster, from, to, &format!("{to}-ib"));
    }
}

fn perftest(cluster: &Cluster) {
    for program in BANDWIDTHS.iter().chain(&LATENCIES) {
        for (from, to) in WAYS {
            let command = format!("ssh {from} vhca-pair {to} ib_{program} -F -n 200 -R");
            let output = cluster.sh(&command);
            assert_eq!(results(&output, 200), 1, "{command}\n{output}");
        }
    }
}

fn loss(cluster: &Cluster) {
    cluster.vhca("fault drop=1%");
    pings(cluster);
    perftest(cluster);
    every_byte(cluster);
    storage(cluster, &WAYS);
    let rules: Value = serde_json::from_str(&cluster.vhca("fault --json")).unwrap();
    assert!(count(&rules[0], "strikes") > 300, "{rules}");
    assert!(count(&cluster.counters(), "transport.resent_packets") > 0);
    cluster.vhca("fault --clear");
}

fn addresses(cluster: &Cluster) {
    cluster.sh("for n in 0 2; do ssh node$n ip address add fd00::1$n/64 dev iwarp0 nodad; done");
    rping(cluster, "node0", "node2", "fd00::12");
    rping(cluster, "node2", "node0", "fd00::10");
    cluster.sh("for n in 0 2; do ssh node$n ip address del fd00::1$n/64 dev iwarp0; done
        for n in 0 1; do ssh node$n \"ip link add link iwarp0 name tagged up type vlan id 7
            ip address add 192.0.2.1$n/24 dev tagged\"; done");
    rping(cluster, "node0", "node1", "192.0.2.11");
    cluster.sh("for n in 0 1; do ssh node$n ip link del tagged; done");
}

fn ports(cluster: &Cluster) {
    let script = r#"bind="import socket; socket.socket().bind(('10.0.4.100', 7174))"
        rping -s -C 1 -a 10.0.4.100 & listening node0
        python3 -c "$bind" || true
        ssh node1 ssh node0-ib echo the guest keeps its own port
        ssh node1 rping -c -C 1 -a node0-ib; wait $!
        until python3 -c "$bind" 2>/dev/null; do :; done
        rping -s -a 10.0.4.100 -p 22 || true
        rping -c -a node1-ib -p 7175 || true"#;
    let facts =
        ["[Errno 98]", "keeps its own port", "rdma_listen: Address already in use", "REJECTED"];
    assert_says(cluster, script, &facts);
}

fn resets(cluster: &Cluster) {
    let driver = "/sys/bus/virtio/drivers/virtio_net";
    let name = cluster.sh("basename $(readlink /sys/class/net/iwarp0/device)");
    let name = name.trim();
    let replug = format!(
        "echo {name} >{driver}/unbind; while test -e /sys/class/infiniband/vhca_0; do :; done
        echo {name} >{driver}/bind; new=$(ls {driver}/{name}/net); ip link set $new name iwarp0
        ip link set iwarp0 mtu 9000 up; ip address replace 10.0.4.100/24 dev iwarp0"
    );
    let rebind = "function=$(basename $(readlink /sys/class/infiniband/vhca_0/device))
        for file in unbind bind; do echo $function >/sys/bus/pci/drivers/vhca/$file; done";
    let upsets: [&dyn Fn() -> String; 3] =
        [&|| cluster.vhca("fault fatal,hca=node0"), &|| cluster.sh(&replug), &|| {
            cluster.sh(rebind)
        }];
    for upset in upsets {
        let before = count(&cluster.counters(), "iwarp.connections");
        sh(
            cluster,
            "ssh node1 'rping -s & echo $! >server; wait' >/dev/null 2>&1 & listening
            rping -c -a node1-ib >/dev/null 2>&1 & echo $! >client",
        );
        eventually("rping has connected", || {
            count(&cluster.counters(), "iwarp.connections") > before
        });
        upset();
        cluster.sh("kill $(<client) || true; ssh node1 kill $(<server) || true
            while ssh node1 rdma resource show cm_id | grep .; do :; done
            until rdma link | grep ACTIVE && ping -c 1 -W 1 node1-ib; do :; done");
        cluster.vhca("fault --clear");
        rping(cluster, "node1", "node0", "node0-ib");
        rping(cluster, "node0", "node2", "node2-ib");
    }
    cluster.forgive_faults();
}

fn suite(cluster: &Cluster) {
    rdma_core::run_suite(cluster, rdma_core::IWARP_SKIPS);
    let on_siw = rdma_core::skipped_on(cluster, "node2");
    let mut listed = rdma_core::IWARP_SKIPS.lines().filter(|line| line.starts_with("test_"));
    assert_eq!(listed.find(|name| !on_siw.contains(*name)), None);
}

fn tshark_decodes_a_capture() {
    cluster::shut_down();
    let folder = cluster::guest_programs();
    let script =
        "vhca-pair node1 ./check-iwarp; ssh node1 vhca-pair node0 ib_read_bw -R -F -n 50 -s 20000";
    let options = "--nodes 2 --siw-nodes 1 --capture wire.pcapng";
    succeeded(run(folder.path(), options, script).output().unwrap());
    // These two take any SEND's payload for their own.
    let tshark = "build -- tshark -r wire.pcapng --disable-protocol rpcordma --disable-protocol smb_direct -V -O iwarp_mpa,iwarp_ddp_rdmap";
    let decoded = succeeded(vhca(folder.path(), tshark).output().unwrap());
    let times = |fact| decoded.matches(fact).count();
    assert_eq!(["Malformed", "Bad CRC32"].map(times), [0; 2]);
    assert!(times("Good CRC32") > 1000 && times("Good CRC32") == times("ULPDU length"));
    for fact in [
        "Request frame header",
        "Reply frame header",
        "Write (0x0)",
        "Read Request (0x1)",
        "Read Response (0x2)",
        "Send (0x3)",
    ] {
        assert!(times(fact) > 0, "there is no {fact}");
    }
}

fn infinibands_assumptions_are_named() {
    cluster::shut_down();
    host::install(cluster::PACKAGES);
    let script = "for program in 'ibv_rc_pingpong -g 0' ibv_ud_pingpong; do vhca-pair node1 $program || true; done
        vhca-pair node1 ib_write_lat -R -F -n 10";
    let folder = tempfile::tempdir().unwrap();
    let output = run(folder.path(), "--nodes 2 --link iwarp --explain", script).output().unwrap();
    let said = text(&output.stdout) + &text(&output.stderr);
    for fact in
        ["connects only through rdma_cm", "iWARP has only IBV_QPT_RC", "passive side sends first"]
    {
        assert!(output.status.success() && said.contains(fact), "{fact} is not in {said}");
    }
}

fn a_correct_program_passes_the_checker_and_the_adversary() {
    cluster::shut_down();
    let folder = cluster::guest_programs();
    let options = "--nodes 2 --link iwarp --check --adversarial --strict";
    let output = run(folder.path(), options, "vhca-pair node1 ./check-iwarp").output().unwrap();
    assert_eq!(succeeded(output), INTACT);
}

fn two_hosts_carry_every_byte() {
    assert_eq!(on_two_hosts("--link iwarp", "vhca-pair node1 ./check-iwarp"), INTACT);
}
