//! Subnets that the user manages, dispersion, and a large fabric.

use std::{fmt::Write, fs};

use libtest_mimic::Trial;
use serde_json::Value;

use crate::{
    cluster::{self, Cluster, Shape, count, guest_programs},
    host::status_field,
    subnet::assert_says,
};

pub fn trials() -> Vec<Trial> {
    let dispersed =
        Shape::new("dispersed", "--topology fat-tree --sm none --dispersion round-robin");
    crate::slow([
        Shape::new("manual", "--topology two-ports.toml --sm manual").trial(
            "the_users_manager_rules",
            |cluster| {
                assert_says(
                    cluster,
                    "ibstat",
                    &["State: Initializing Physical state: LinkUp Rate: 100 Base lid: 0"],
                );
                // A manager that runs once is not there when IPoIB asks to join its group.
                cluster.sh("ip link set ib0 down; ssh node1 ip link set ib0 down");
                both_ports_and_every_lmc_address_carry_traffic(cluster);
                a_wrong_pkey_is_dropped_and_counted(cluster);
                a_rewritten_entry_moves_traffic(cluster);
            },
        ),
        dispersed.trial("data_is_intact_on_every_equal_path", dispersion),
        crate::trial("large::opensm_brings_up_648_hcas", large_fat_tree),
    ])
    .collect()
}

/// The packets that the first switch has sent on these two ports.
fn loads(stats: &Value, ports: [usize; 2]) -> [u64; 2] {
    ports.map(|port| count(&stats["switches"][0]["links"][port - 1], "packets"))
}

fn both_ports_and_every_lmc_address_carry_traffic(cluster: &Cluster) {
    // The two nodes get different partitions as their second entries.
    let start = "printf '%s\n' 'Default=0x7fff: ALL=full;' 'A=0x1: 0x7668636100000001=full;' 'B=0x2: 0x7668636100000002=full;' >partitions
        opensm --once --lmc 1 --Pconfig partitions --part_enforce off >/dev/null; ssh node1 ibstat";
    assert_says(
        cluster,
        start,
        &[
            "Port 1: State: Active",
            "Port 2: State: Active Physical state: LinkUp Rate: 5 ",
            "LMC: 1",
        ],
    );
    for (port, bits) in [(1, 0), (1, 1), (2, 0), (2, 1)] {
        let script = format!(
            "lid=$(( $(ssh node1 cat /sys/class/infiniband/vhca_0/ports/{port}/lid) + {bits} ))
            ssh node1 ib_write_bw -F -n 320 -i {port} >/dev/null &
            until ssh node1 ss -ltn | grep :18515; do :; done; ib_write_bw -F -n 320 --dlid $lid node1; wait $!"
        );
        assert_says(cluster, &script, &["65536 320 "]);
    }
    let links = &cluster.stats()["switches"][1]["links"];
    assert!([2, 3].iter().all(|&link| count(&links[link], "bytes") > 2 * 320 * 65536), "{links}");
}

fn a_wrong_pkey_is_dropped_and_counted(cluster: &Cluster) {
    let script = "! vhca-pair node1 ib_write_bw -F -n 5 -s 8 -u 10 --pkey_index 1";
    assert_says(cluster, script, &["Failed status 12"]);
    let dropped = count(&cluster.stats()["hcas"][1], "dropped.wrong_pkey");
    assert!(dropped > 0);
    assert_says(
        cluster,
        "ssh node1 ibv_devinfo -v -i 1",
        &[&format!("bad_pkey_cntr: {dropped:#x} ")],
    );
    // By default opensm has the last switch drop the packets first. No SA is left to ask for SLs.
    let enforced = format!(
        "opensm --once --lmc 1 --Pconfig partitions >/dev/null; {script}; ! ibqueryerrors --skip-sl"
    );
    assert_says(cluster, &enforced, &["Failed status 12", "PortXmitConstraintErrors"]);
    assert_eq!(count(&cluster.stats()["hcas"][1], "dropped.wrong_pkey"), dropped);
}

fn a_rewritten_entry_moves_traffic(cluster: &Cluster) {
    for port in [1, 2, 1] {
        let before = loads(&cluster.stats(), [1, 2]);
        cluster.sh(&format!(
            "lid=$(ssh node1 cat /sys/class/infiniband/vhca_0/ports/1/lid)
            dump_fts | awk -v lid=$(printf 0x%04x $lid) '/^Unicast/ {{ own = /leaf0/ }} own && $1 == lid {{ $2 = \"00{port}\" }} 1' >tables
            opensm --once --lmc 1 --routing_engine file --lfts_file tables >/dev/null
            vhca-pair node1 ib_write_bw -F -n 320"
        ));
        let after = loads(&cluster.stats(), [1, 2]);
        let carried = [0, 1].map(|link| after[link] - before[link] >= 320 * 16);
        assert_eq!(carried, [port == 1, port == 2], "{before:?} {after:?}");
    }
}

fn dispersion(cluster: &Cluster) {
    assert_eq!(cluster.sh("vhca-pair node1 ./check-data"), "982 cases intact\n");
    let stats = cluster.stats();
    let [first, second] = loads(&stats, [3, 4]);
    assert!(first > 1000 && first.abs_diff(second) <= 1, "{first} {second}");
    assert!(count(&stats["hcas"][1], "dropped.out_of_sequence") > 0);
}

/// 36 leaves and 18 spines, of 36 ports each.
fn large_fat_tree() {
    let mut text = String::from("version = 1\n");
    for hca in 0..648 {
        let node =
            [0, 647].iter().position(|&local| local == hca).map(|node| format!("node = {node}"));
        writeln!(text, "[[hca]]\nname = 'hca{hca}'\n{}", node.unwrap_or_default()).unwrap();
        let leaf = hca / 18;
        let spine = 36 + hca % 18;
        writeln!(text, "[[link]]\nfrom = 'hca{hca}'\nto = 's{leaf}'").unwrap();
        writeln!(text, "[[link]]\nfrom = 's{leaf}'\nto = 's{spine}'").unwrap();
    }
    (0..54)
        .for_each(|switch| writeln!(text, "[[switch]]\nname = 's{switch}'\nports = 36").unwrap());
    let folder = guest_programs();
    fs::write(folder.path().join("large.toml"), text).unwrap();
    cluster::shut_down();
    let cluster = Cluster::boot(Shape::new("large", "--topology large.toml"), folder);
    assert_eq!(cluster.sh("saquery -N | grep -c 'Channel Adapter'"), "648\n");
    assert_says(&cluster, "ping -c 1 -w 60 node1-ib", &[" 1 received"]);
    assert!(status_field(&cluster.device_process(), "RssAnon") < 64 * 1024);
    cluster.assert_no_warnings();
}
