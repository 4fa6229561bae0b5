//! `--explain` in a program's terms: refused verbs, drops, hangs, and the report of a time-out.

use std::{fs, time::Duration};

use libtest_mimic::Trial;
use regex::Regex;
use serde_json::Value;

use crate::{
    cluster::{Cluster, USUAL_CACHE, guest_programs, trial},
    host::{assert_failed, eventually, vhca},
    roce, subnet, trials,
};

const MISTAKES: [&str; 6] =
    ["modify-qp", "posts", "creations", "destructions", "deregistered-keys", "datagrams"];

/// These share the cluster of the verbs' checks.
pub fn shared_trials() -> Vec<Trial> {
    let mistakes = MISTAKES.map(|name| {
        trial(USUAL_CACHE, &format!("explained::{name}"), move |cluster| {
            let before = errors(cluster).len();
            let expected = cluster.sh(&format!("./check-explained {name}"));
            assert_explained(&errors(cluster)[before..], &expected);
        })
    });
    mistakes
        .into_iter()
        .chain([trial(USUAL_CACHE, "explained::hang", a_hang_is_explained_once)])
        .collect()
}

pub fn managed_trials() -> Vec<Trial> {
    vec![subnet::managed().trial("a_healthy_program_gets_no_explanation", |cluster| {
        let before = errors(cluster).len();
        roce::rping(cluster, "node1", "node0", "node0-ib");
        cluster.sh("vhca-pair node1 ib_send_bw -F -n 100; vhca-pair node1 ibv_ud_pingpong -n 100");
        assert_eq!(errors(cluster)[before..], [] as [Value; 0]);
    })]
}

pub fn trials() -> Vec<Trial> {
    trials!("explained": a_time_out_says_what_each_node_waits_for)
}

fn errors(cluster: &Cluster) -> Vec<Value> {
    serde_json::from_str(&cluster.vhca("inspect errors --json")).unwrap()
}

/// Each line of `expected` is a pattern, in which `#` stands for a number and `*` for any text.
fn assert_explained(errors: &[Value], expected: &str) {
    assert_eq!(errors.len(), expected.lines().count(), "{errors:#?}");
    for (error, pattern) in errors.iter().zip(expected.lines()) {
        let line = ["object", "text"].map(|field| error[field].as_str().unwrap()).join(": ");
        let pattern = regex::escape(pattern).replace(r"\#", r"\d+").replace(r"\*", ".*");
        assert!(
            Regex::new(&format!("^{pattern}$")).unwrap().is_match(&line),
            "{line}\nis not\n{pattern}"
        );
        assert!(
            error["process"] == "check-explained" && error["pid"].as_u64() > Some(1),
            "{error}"
        );
    }
}

fn a_hang_is_explained_once(cluster: &Cluster) {
    let before = errors(cluster).len();
    let pid = cluster.sh("nice ./check-explained hang >expected & echo $!");
    let pid: u64 = pid.trim().parse().unwrap();
    eventually("the hang is explained", || errors(cluster).len() > before);

    let qps: Vec<Value> = serde_json::from_str(&cluster.vhca("inspect qp --json")).unwrap();
    let own = qps.iter().filter(|qp| qp["pid"] == pid && qp["process"] == "check-explained");
    let details = own.map(|qp| cluster.vhca(&format!("inspect qp {} --json", qp["qp"])));
    let details: Vec<Value> = details.map(|text| serde_json::from_str(&text).unwrap()).collect();
    let [stalled, unsignalled] = &details[..] else { panic!("{qps:#?}") };
    assert_eq!(stalled["requester"]["waiting"][0]["wr_id"], 1);
    assert_eq!(unsignalled["requester"]["unpolled"], 4);
    assert!(cluster.vhca("inspect waits").contains("no poll has freed the last 4 sends"));

    // The device looks at the QP several more times in this while.
    std::thread::sleep(Duration::from_secs(2));
    cluster.sh(&format!("kill {pid}"));
    let expected = fs::read_to_string(cluster.folder.path().join("expected")).unwrap();
    assert_explained(&errors(cluster)[before..], &expected);
}

fn a_time_out_says_what_each_node_waits_for() {
    crate::cluster::shut_down();
    let folder = guest_programs();
    let source = fs::read_to_string(folder.path().join("check-explained.c")).unwrap();
    let line = source.lines().position(|line| line.contains("It hangs here.")).unwrap() + 1;
    let run = "run --nodes 2 --sm none --memory 1G --timeout 8s -- sh -c";
    let script = "ssh node1 ./check-explained hang & ./check-explained hang";
    let output = vhca(folder.path(), run).arg(script).output().unwrap();
    let said = crate::host::text(&output.stderr);
    for node in ["node0", "node1"] {
        let wait = format!(r"(?m)^  {node}: check-explained \(pid \d+\): QP \d+: .* gets RNR NAKs");
        assert!(Regex::new(&wait).unwrap().is_match(&said), "{said}");
        assert!(said.contains(&format!("On {node}, the processes")), "{said}");
    }
    assert_eq!(said.matches(&format!("check-explained.c:{line}:")).count(), 2, "{said}");
    assert_failed(output, 124, &["timed out after 8s"]);
}
