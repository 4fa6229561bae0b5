//! Faults on a running cluster behind an IOMMU, and the tools that look at it.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::{
    cluster::{Cluster, Shape, count},
    host::{assert_failed, succeeded, vhca},
};

pub fn shape() -> Shape {
    Shape::new("faults", "--topology two-ports.toml --cpus 2 --iommu")
}

pub fn trials() -> Vec<Trial> {
    vec![
        shape().trial("every_byte_survives_a_loss_of_2_percent", loss),
        shape().trial("verbs_fail_as_they_are_told_and_inspect_says_why", verbs),
        shape().trial("a_lost_interrupt_is_made_up_for", lost_interrupt),
        shape().trial("a_connection_migrates_off_a_failed_link", migration),
        shape().trial("top_shows_the_traffic", top),
        shape()
            .trial("valgrind_and_address_sanitizer_find_nothing", memory_checkers)
            .with_ignored_flag(true),
    ]
}

/// Runs a check of `check-faults` on `node`, and adds `rule` once it is ready.
pub fn with_fault(cluster: &Cluster, node: &str, check: &str, rule: &str) {
    cluster.sh(&format!(
        "rm -f said status; (ssh {node} ./check-faults {check} && echo 0 >status || echo 1 >status) >said 2>&1 </dev/null &
        until test -s said; do sleep 0.05; done"
    ));
    cluster.vhca(&format!("fault {rule}"));
    assert_eq!(
        cluster.sh("until test -s status; do sleep 0.05; done; cat said status"),
        "ready\n0\n"
    );
}

/// The number of times that the first rule has fired. All rules are then removed.
fn times_fired(cluster: &Cluster) -> u64 {
    let rules: Value = serde_json::from_str(&cluster.vhca("fault --json")).unwrap();
    assert_eq!(cluster.vhca("fault --clear --json"), "[]\n");
    count(&rules[0], "strikes")
}

fn loss(cluster: &Cluster) {
    cluster.vhca("fault drop=2%");
    assert_eq!(cluster.sh("vhca-pair node1 env ACK_TIMEOUT=10 ./check-data"), "982 cases intact\n");
    assert!(times_fired(cluster) > 1000);
}

fn verbs(cluster: &Cluster) {
    cluster.vhca(
        "fault fail-registration=EPERM,nth=3 fail-qp=ENOSPC,nth=3 fail-request=GENERAL_ERR,nth=2",
    );
    with_fault(cluster, "node0", "chosen", "event=QP_ACCESS_ERR,hca=node0");
    assert_eq!(times_fired(cluster), 1);
    let errors = cluster.vhca("inspect errors --hca node0");
    assert!(errors.contains("(READ, 8 bytes, wr_id 1) failed with IBV_WC_GENERAL_ERR: on the requester's side, the rule `fail-request="), "{errors}");

    let qp: Value = serde_json::from_str(&cluster.vhca("inspect qp 3 --hca node1 --json")).unwrap();
    assert_eq!([&qp["state"], &qp["owner"], &qp["qkey"]], ["RTS", "kernel", "0x80010000"]);
    assert!(cluster.vhca("inspect qp 0 --send 0").contains("SIGNALLED|DATAGRAM"));
    assert!(cluster.vhca("inspect regions").contains("LOCAL_WRITE"));
    let refused = |words| {
        vhca(cluster.folder.path(), words).env("VHCA_CLUSTER", &cluster.name).output().unwrap()
    };
    assert_failed(refused("inspect cq 9999"), 2, &["node0: there is no CQ 9999"]);
    assert_failed(
        refused("fault drop link-down=leaf9"),
        2,
        &["`leaf9`: there is no HCA or switch"],
    );
    assert_eq!(cluster.vhca("fault"), "none\n");
}

fn lost_interrupt(cluster: &Cluster) {
    cluster.vhca("fault lose-interrupt,hca=node0");
    assert_eq!(cluster.sh("./check-faults interrupt"), "");
    assert!(times_fired(cluster) > 0);
}

fn migration(cluster: &Cluster) {
    cluster
        .sh("until ssh node1 grep ACTIVE /sys/class/infiniband/vhca_0/ports/2/state; do :; done");
    with_fault(cluster, "node1", "migration", "link-down=node1:2");
    assert_eq!(times_fired(cluster), 1);
}

fn top(cluster: &Cluster) {
    cluster.sh("./check-verbs outlive-device >said 2>&1 </dev/null & echo $! >busy; until grep -s busy said; do sleep 0.05; done");
    let view = cluster.vhca("top --count 1");
    cluster.sh("kill $(<busy)");
    let figure = |row: &str, from_end| -> f64 {
        let row = view
            .lines()
            .find(|line| line.starts_with(row))
            .unwrap_or_else(|| panic!("no {row} in {view}"));
        row.split_whitespace().nth_back(from_end).unwrap().parse().unwrap()
    };
    assert!(figure("node0 with loopback", 0) > 1.0 && figure("node0:1", 0) < 1.0, "{view}");
    assert!(figure("node0 QP", 1) + figure("node0 QP", 3) > 1.0 && view.contains('%'), "{view}");
}

fn memory_checkers(cluster: &Cluster) {
    let build = "build -- gcc -g -fsanitize=address -o sanitized check-faults.c -libverbs";
    succeeded(vhca(cluster.folder.path(), build).output().unwrap());
    assert_eq!(cluster.sh("./sanitized tidy"), "");
    assert_eq!(
        cluster.sh("valgrind --quiet --leak-check=full --error-exitcode=9 ./check-faults tidy"),
        ""
    );
}
