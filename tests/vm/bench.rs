//! The benchmark runs, and reports every ratio. The test does not judge the figures.

use std::fs;

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    host::{succeeded, vhca},
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    slow(trials!("bench": bench_prints_its_ratios)).collect()
}

fn bench_prints_its_ratios() {
    let folder = TempDir::new().unwrap();
    let json = succeeded(vhca(folder.path(), "bench --json --plot plot.svg").output().unwrap());
    let report: serde_json::Value = serde_json::from_str(&json).unwrap();
    let ratios = report["ratios"].as_array().unwrap();
    assert!(
        ratios.len() >= 13 && ratios.iter().all(|ratio| ratio["value"].as_f64().unwrap() > 0.0),
        "{json}"
    );
    assert!(report["accelerator"].is_string(), "{json}");
    assert!(fs::read_to_string(folder.path().join("plot.svg")).unwrap().contains("ib_read_lat"));
}
