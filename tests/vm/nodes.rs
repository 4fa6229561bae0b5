//! Nodes that crash, pause and reboot, and a guest's own `vhca fault`.

use std::{fs, path::Path};

use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    cluster,
    command_line::folder,
    host::{TOP, assert_failed, eventually, succeeded, text, vhca},
    project::Kept,
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let quick = trials!("nodes": rules_that_cannot_work_are_refused);
    let long = trials!("nodes":
        the_subnet_managers_node_comes_back_from_a_crash_and_from_a_reboot,
        a_partition_stops_connection_requests_between_two_nodes_only,
        a_node_on_roce_rejoins_and_a_run_ends_while_others_are_down,
        a_reboot_of_the_commands_node_fails_the_run,
    );
    crate::without_vm(quick).into_iter().chain(slow(long)).collect()
}

fn rules_that_cannot_work_are_refused() {
    for (words, cause) in [
        ("run --fault crash=node0 -- true", "the command runs there"),
        ("run --nodes 2 --fault pause=node2,for=1s -- true", "the last is node1"),
        ("serve --socket hca --fault crash=node0", "only the nodes of `vhca run`"),
    ] {
        assert_failed(vhca(folder().path(), words).output().unwrap(), 2, &[cause]);
    }
}

fn with_peer() -> TempDir {
    cluster::shut_down();
    let folder = folder();
    fs::copy(format!("{TOP}/examples/peer.c"), folder.path().join("peer.c")).unwrap();
    let build = "build -- gcc -Wall -Wextra -Werror -o peer peer.c -lrdmacm -libverbs";
    succeeded(vhca(folder.path(), build).output().unwrap());
    folder
}

/// Runs `script` on node0, where `serve NODE` starts a server and `ask NODE` reads from it.
fn run(folder: &Path, options: &str, script: &str) -> std::process::Output {
    let functions = r#"serve() { read -r _ < <(exec ssh "$1" ./peer 2>/dev/null); }
        ask() { printf 'connect\nread\n' | timeout "${2-120}" ./peer "$1-ib"; }"#;
    let words = format!("run --memory 512M --timeout 10m {options} -- bash -ec");
    vhca(folder, &words).arg(format!("{functions}\n{script}")).output().unwrap()
}

fn the_subnet_managers_node_comes_back_from_a_crash_and_from_a_reboot() {
    let folder = with_peer();
    let kept = Kept(folder.path(), format!("nodes-{}", std::process::id()));
    let ok = |words: &str| succeeded(kept.vhca(words).output().unwrap());
    let on = |node, script| succeeded(kept.exec(node, script).output().unwrap());
    let boot_id = || on("0", "cat /proc/sys/kernel/random/boot_id; ping -c1 -w60 node1-ib >&2");
    ok("up --nodes 2 --memory 512M --timeout 15m --check");
    let first = boot_id();

    on("1", "vhca fault crash=node0");
    eventually("node0 is known to be down", || {
        text(&kept.exec("0", "true").output().unwrap().stderr).contains("node0 has crashed")
    });
    let all = kept.exec("all", "hostname").output().unwrap();
    assert_eq!((all.status.code(), text(&all.stdout)), (Some(125), "node1: node1\n".into()));
    ok("fault --wait");
    let listed: Value = serde_json::from_str(&on("1", "vhca fault --json")).unwrap();
    assert_eq!(listed, json!([{"rule": "crash=node0", "strikes": 1}]));
    assert_failed(
        kept.exec("1", "vhca fault --remove drop").output().unwrap(),
        2,
        &["no rule in force"],
    );
    ok("fault --remove crash=node0 --wait");
    let second = boot_id();

    assert_failed(kept.exec("0", "echo kept >file; reboot").output().unwrap(), 125, &["node0"]);
    ok("fault --wait");
    let third = boot_id();
    assert!(first != second && second != third);
    assert_eq!(on("0", "cat file"), "kept\n");
    assert_eq!(ok("logs node0").matches("vhca: ready").count(), 3);

    // A node's clock goes on while it is paused.
    let uptime = || on("1", "cut -d. -f1 /proc/uptime").trim().parse::<u64>().unwrap();
    let before = uptime();
    ok("fault pause=node1,for=5s --wait");
    assert!(uptime() >= before + 5);
    ok("fault pause=node1");
    ok("down");
}

fn a_partition_stops_connection_requests_between_two_nodes_only() {
    // opensm is on node0, and node1 must still be able to ask it for the path to node2.
    let script = r#"serve node1; serve node2; ask node1
        vhca fault partition=node1,from=node0
        ask node1 10 || echo "status $?"
        ssh node1 "printf 'connect\nread\n' | ./peer node2-ib"
        vhca fault --remove partition=node1,from=node0; ask node1"#;
    assert_eq!(
        succeeded(run(with_peer().path(), "--nodes 3 --user", script)),
        "connected\nnode1\nstatus 124\nconnected\nnode2\nconnected\nnode1\n"
    );
}

fn a_node_on_roce_rejoins_and_a_run_ends_while_others_are_down() {
    let script = "vhca fault --wait; serve node1; ask node1
        vhca fault pause=node1 crash=node2,for=1ms; timeout 3 ssh node1 true || echo status $?";
    let output =
        run(with_peer().path(), "--nodes 3 --link roce --fault crash=node1,for=1s", script);
    assert!(text(&output.stderr).contains("node1 has crashed"));
    assert_eq!(succeeded(output), "connected\nnode1\nstatus 124\n");
}

fn a_reboot_of_the_commands_node_fails_the_run() {
    cluster::shut_down();
    let output = run(folder().path(), "--sm none", "reboot --help || reboot");
    assert_failed(output, 125, &["usage: reboot", "node0 has rebooted"]);
}
