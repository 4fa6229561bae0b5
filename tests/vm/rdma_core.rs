//! rdma-core's own test suite.

use std::collections::BTreeSet;

use libtest_mimic::Trial;

use crate::{cluster::Cluster, subnet::managed};

const TESTS: usize = 181;
pub const NAME: &str = "rdma_core::none_fails_and_only_the_listed_tests_skip";
const SKIPS: &str = include_str!("rdma-core-skips/both.txt");
const INFINIBAND_SKIPS: &str = include_str!("rdma-core-skips/ib.txt");
pub const ROCE_SKIPS: &str = include_str!("rdma-core-skips/roce.txt");
pub const IWARP_SKIPS: &str = include_str!("rdma-core-skips/iwarp.txt");

pub fn trials() -> Vec<Trial> {
    vec![managed().trial(NAME, run_on_infiniband)]
}

pub fn run_on_infiniband(cluster: &Cluster) {
    run_suite(cluster, INFINIBAND_SKIPS);
}

pub fn run_suite(cluster: &Cluster, own_skips: &str) {
    let skipped = skipped_on(cluster, "node0");
    let listed = SKIPS.lines().chain(own_skips.lines()).filter(|line| line.starts_with("test_"));
    let listed = listed.map(String::from).collect();
    let changed: Vec<_> = skipped.symmetric_difference(&listed).collect();
    assert!(changed.is_empty(), "these have begun or ceased to skip: {changed:#?}");
}

/// Runs the suite, in which no test may fail, and returns those that skip.
pub fn skipped_on(cluster: &Cluster, node: &str) -> BTreeSet<String> {
    // unittest's own verdict counts. The interpreter can crash after it, as the script explains.
    let output = cluster.sh(&format!("ssh {node} ./rdma-core-tests || true"));
    let (reports, verdict) =
        output.rsplit_once("\nRan ").unwrap_or_else(|| panic!("no result in {output}"));
    assert!(
        verdict.starts_with(&format!("{TESTS} tests")) && verdict.contains("\n\nOK"),
        "{output}"
    );

    // Each report begins as `test_name (tests.module.Class.test_name)`.
    let skipped: BTreeSet<_> = reports
        .split(" (tests.")
        .filter(|report| report.contains("... skipped "))
        .filter_map(|report| Some(report.split_once(')')?.0.into()))
        .collect();
    assert!(verdict.contains(&format!("OK (skipped={})", skipped.len())), "{verdict}");
    skipped
}
