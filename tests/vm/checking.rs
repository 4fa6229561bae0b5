//! `--check`: the gallery, each rule on other programs, and stock software.

use std::{collections::BTreeSet, fs, path::Path};

use libtest_mimic::Trial;
use regex::Regex;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{Cluster, Shape},
    host::{TOP, assert_failed, succeeded, text, vhca},
    programs, rdma_core, recipes, trials,
};

const GALLERY: &str = include_str!("../../examples/bugs/README.md");

/// Each rule, with its programs in `check-bugs.c`.
const RULES: [(&str, &[&str]); 6] = [
    (
        "buffer-reused",
        &["reuse_after_sleep", "reuse_in_batch", "reuse_by_thread", "reuse_across_nodes"],
    ),
    (
        "mr-in-use",
        &[
            "deregister_read_sink",
            "deregister_shared_receive",
            "deregister_by_thread",
            "deregister_peers_target",
        ],
    ),
    (
        "mr-stale",
        &[
            "stale_read_sink",
            "stale_shared_receive",
            "stale_by_thread",
            "stale_peers_target",
            "stale_huge_page",
            "stale_hole",
        ],
    ),
    (
        "missing-fence",
        &["unfenced_batch", "unfenced_atomic", "unfenced_other_qp", "unfenced_across_nodes"],
    ),
    (
        "write-race",
        &["race_in_batch", "race_by_threads", "race_through_two_mrs", "race_across_nodes"],
    ),
    ("leak", &["leak_at_exit", "leak_at_close", "leak_by_thread", "leak_in_handler"]),
];

/// The programs in `check-correct.c`.
const CORRECT: &str = "write-behind-rnr write-in-sqd same-pages small-stack";

pub fn trials() -> Vec<Trial> {
    let shape = Shape::new("checked", "--nodes 2 --sm none --check");
    let rules = RULES.map(|(rule, programs)| {
        shape
            .trial(rule, move |cluster| programs.iter().for_each(|name| finds(cluster, rule, name)))
    });
    let gallery = shape.trial("the_gallery_shows_its_reports", gallery);
    let correct = shape.trial("correct_programs", |cluster| {
        let script = format!("for name in {CORRECT}; do ./check-correct $name; done");
        finds_nothing(cluster, |it| _ = it.sh(&script));
    });
    let perftest =
        shape.trial("perftest", |cluster| finds_nothing(cluster, programs::mixed_perftest));
    let alone =
        crate::on_one_core(trials!("checked": a_report_sets_the_status_of_a_run_that_succeeds));

    let stock = Shape::new("checked_stock", "--nodes 3 --check");
    let suite =
        stock.trial("rdma_core", |cluster| finds_nothing(cluster, rdma_core::run_on_infiniband));
    let recipes = recipes::sections().map(|(title, blocks)| {
        stock.trial(title, move |cluster| {
            finds_nothing(cluster, |it| recipes::follow(it, title, &blocks))
        })
    });
    let slow = crate::slow([perftest, suite].into_iter().chain(recipes));
    rules.into_iter().chain([gallery, correct]).chain(slow).chain(alone).collect()
}

fn reports(cluster: &Cluster) -> Vec<Value> {
    let mut all: Value = serde_json::from_str(&cluster.vhca("inspect reports --json")).unwrap();
    serde_json::from_value(all["reports"].take()).unwrap()
}

fn finds(cluster: &Cluster, rule: &str, name: &str) {
    let pair =
        if name.contains("nodes") || name.contains("peers") { "vhca-pair node1" } else { "" };
    let before = reports(cluster);
    cluster.sh(&format!("{pair} ./check-bugs {name} mended"));
    assert_eq!(reports(cluster), before, "{name}");

    let culprits = cluster.sh(&format!("{pair} ./check-bugs {name} buggy"));
    let new = reports(cluster).split_off(before.len());
    assert!(!new.is_empty() && new.iter().all(|report| report["rule"] == rule), "{name}: {new:#?}");
    let calls = new.iter().flat_map(|report| report["calls"].as_array().unwrap());
    let lines: BTreeSet<_> = calls
        .inspect(|call| assert!(call["qp"].is_null() || call["wr_id"] == 1, "{call}"))
        .flat_map(|call| call["stack"].as_array().unwrap())
        .filter(|frame| frame["file"].as_str().is_some_and(|file| file.ends_with("/check-bugs.c")))
        .map(|frame| frame["line"].to_string())
        .collect();
    let names_all = culprits.lines().all(|line| lines.contains(line));
    assert!(names_all && !culprits.is_empty(), "{name}: {culprits} in {new:#?}");
}

fn build_gallery(folder: &Path) {
    fs::create_dir(folder.join("bugs")).unwrap();
    let sources = RULES.map(|(rule, _)| format!("bugs/{rule}.c"));
    for file in
        sources.iter().map(String::as_str).chain(["connect.h", "bugs/loopback.h", "bugs/Makefile"])
    {
        fs::copy(format!("{TOP}/examples/{file}"), folder.join(file)).unwrap();
    }
    succeeded(vhca(folder, "build -- make -j 2 -C bugs").output().unwrap());
}

/// Keeps what every run has in common: the words, and the lines of the gallery's own files.
fn without_numbers(report: &str) -> String {
    let own = report.lines().filter(|line| !line.contains("ibv_") && !line.starts_with("check: "));
    let own = own.map(|line| line.trim_start_matches("vhca: ").trim_start_matches("check: "));
    let varying = Regex::new(r"0x[0-9a-f]+|(pid|QP) \d+|[\d.]+[µm]?s earlier|\S*/|#\d+").unwrap();
    varying.replace_all(&own.collect::<Vec<_>>().join("\n"), "").into_owned()
}

fn gallery(cluster: &Cluster) {
    build_gallery(cluster.folder.path());
    for (rule, _) in RULES {
        let before = cluster.vhca("inspect reports");
        cluster.sh(&format!("bugs/{rule}-mended"));
        assert_eq!(cluster.vhca("inspect reports"), before);
        cluster.sh(&format!("bugs/{rule}"));
        let all = cluster.vhca("inspect reports");
        let section = GALLERY.split_once(&format!("\n## {rule}\n")).unwrap().1;
        let shown = section.split_once("```text\n").unwrap().1.split_once("```").unwrap().0;
        assert_eq!(
            without_numbers(all.strip_prefix(&before).unwrap_or(&all)),
            without_numbers(shown)
        );
    }
}

fn finds_nothing(cluster: &Cluster, run: impl FnOnce(&Cluster)) {
    let before = reports(cluster).len();
    run(cluster);
    assert_eq!(reports(cluster)[before..], [] as [Value; 0]);
}

fn a_report_sets_the_status_of_a_run_that_succeeds() {
    let folder = TempDir::new().unwrap();
    build_gallery(folder.path());
    let run = |options: &str, script: &str| {
        let run = format!("run --sm none --memory 1G --timeout 5m {options} -- sh -c");
        vhca(folder.path(), &run).arg(script).output().unwrap()
    };
    let options = "--check-ignore leak,mr-stale --check-json reports.json";
    let output = run(options, "cd bugs; ./mr-in-use; ./mr-in-use; ./mr-stale; ./leak");
    assert_eq!(text(&output.stderr).matches("was deregistered while").count(), 1);
    assert_failed(output, 122, &["mr-in-use.c:", ", 2 times", "--check has made 1 report\n"]);
    let json: Value =
        serde_json::from_slice(&fs::read(folder.path().join("reports.json")).unwrap()).unwrap();
    let [report] = &json["reports"].as_array().unwrap()[..] else { panic!("{json}") };
    assert!(
        json["version"] == 1 && report["rule"] == "mr-in-use" && report["count"] == 2,
        "{json}"
    );

    assert_failed(run("--check", "bugs/write-race; exit 7"), 7, &["--check has made 1 report"]);
}
