//! What a run tells of itself: explanations, the capture and the traces.

use std::{collections::HashSet, fs, path::Path};

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{self, count},
    host::{self, Stopping, eventually, signal, succeeded, text, vhca},
    trials,
};

pub fn trials() -> Vec<Trial> {
    let light = crate::on_one_core(trials!("observing": a_failure_is_explained_only_if_asked));
    [light, trials!("observing": a_lossy_run_is_captured_and_traced_whole)]
        .into_iter()
        .flatten()
        .collect()
}

fn a_failure_is_explained_only_if_asked() {
    let folder = TempDir::new().unwrap();
    for option in ["--explain", ""] {
        let run = format!(
            "run --sm none --memory 1G --timeout 5m --fault fail-qp=EIO {option} -- ibv_rc_pingpong"
        );
        let output = vhca(folder.path(), &run).output().unwrap();
        let said = text(&output.stderr);
        assert!(said.contains("Couldn't create QP"), "{said}");
        assert_eq!(said.contains("the rule `fail-qp=EIO`"), !option.is_empty(), "{said}");
    }
}

const TRAFFIC: &str = "for test in 'write_bw -s 20000' 'read_bw -s 20000' 'send_lat -e -s 64' atomic_lat 'send_bw -x 0'; do
        vhca-pair node1 ib_$test -F -n 100 -u 12
    done; touch done; sleep 1000";

fn a_lossy_run_is_captured_and_traced_whole() {
    cluster::shut_down();
    host::install("debug");
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let options = "run --nodes 2 --memory 1G --timeout 10m --fault drop=2% --stats stats.json --capture wire.pcapng --trace steps.txt --trace steps.json";
    let mut run =
        Stopping(vhca(folder, options).args(["--", "sh", "-ec", TRAFFIC]).spawn().unwrap());
    eventually("the traffic is over", || {
        assert_eq!(run.0.try_wait().unwrap(), None);
        folder.join("done").exists()
    });
    signal(&run.0, Signal::INT);
    assert_eq!(run.0.wait().unwrap().code(), Some(130));

    let stats: Value =
        serde_json::from_slice(&fs::read(folder.join("stats.json")).unwrap()).unwrap();
    let total =
        |path: &str| (0..2).map(|hca| count(&stats["hcas"][hca], path)).sum::<u64>() as usize;
    check_capture(folder, total);
    check_text(&fs::read_to_string(folder.join("steps.txt")).unwrap(), total);
    check_perfetto(
        &serde_json::from_slice(&fs::read(folder.join("steps.json")).unwrap()).unwrap(),
        total,
    );
}

fn check_capture(folder: &Path, total: impl Fn(&str) -> usize) {
    let fields = "_ws.malformed infiniband.bth.opcode infiniband.bth.destqp infiniband.bth.psn infiniband.aeth.syndrome.opcode frame.interface_name frame.comment infiniband.mad.method";
    let mut tshark = vhca(folder, "build -- tshark -r wire.pcapng -T fields");
    let table =
        succeeded(tshark.args(fields.split(' ').flat_map(|field| ["-e", field])).output().unwrap());
    let packets: Vec<Vec<_>> = table.lines().map(|line| line.split('\t').collect()).collect();
    let malformed: Vec<_> =
        packets.iter().filter(|packet| !packet[0].is_empty() || packet[1].is_empty()).collect();
    assert!(malformed.is_empty(), "{} such as {:?}", malformed.len(), malformed[0]);
    let number =
        |test: &dyn Fn(&[&str]) -> bool| packets.iter().filter(|packet| test(packet)).count();

    // The SMAs' answers are on the wire too.
    assert!(
        packets.len() > total("port.packets_sent") && number(&|packet| packet[7] == "0x81") > 0
    );
    assert_eq!(number(&|packet| packet[4] == "3"), total("transport.naks_sent"));
    assert!(
        number(&|packet| packet[4] == "3") > 0
            && number(&|packet| packet[6].contains("drop=2%")) > 10
    );
    let mut seen = HashSet::new();
    let writes = packets.iter().filter(|packet| ["6", "7", "8"].contains(&packet[1]));
    assert!(
        writes.filter(|packet| !seen.insert([packet[2], packet[3], packet[5]])).count() > 0,
        "no resend"
    );
}

fn check_text(text: &str, total: impl Fn(&str) -> usize) {
    let lines: Vec<Vec<_>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    let of_kind = |kind| lines.iter().filter(move |line| line[4] == kind);
    assert_eq!(
        [of_kind("sent").count(), of_kind("cqe").count()],
        [total("port.packets_sent"), total("completions")]
    );

    // A SEND of ib_send_lat -e, for which its receiver sleeps.
    let journey = [
        "node0 doorbell",
        "node0 posted",
        "node0 begun",
        "node0 dma",
        "node0 sent",
        "node1 received",
        "node1 cache",
        "node1 dma",
        "node1 cqe",
        "node1 interrupt",
        "node0 received",
        "node0 cqe",
    ];
    let is_whole = |posted: &Vec<&str>| {
        let steps: HashSet<_> = lines
            .iter()
            .filter(|line| line[3] == posted[3])
            .map(|line| format!("{} {}", line[1], line[4]))
            .collect();
        journey.iter().all(|step| steps.contains(*step))
    };
    assert!(of_kind("posted").filter(|line| line[5..8] == ["SEND", "of", "64"]).any(is_whole));
}

fn check_perfetto(trace: &Value, total: impl Fn(&str) -> usize) {
    let with = |field: &str, value: &str| {
        trace.as_array().unwrap().iter().filter(|event| event[field] == value).count()
    };
    assert_eq!(with("name", "sent"), total("port.packets_sent"));
    assert_eq!([with("ph", "b"), with("ph", "e")], [with("name", "posted"); 2]);
}
