//! `vhca bench`: vhca beside Soft-RoCE and the host's own limits, in one run.

mod guest;
mod hosts;
mod iwarp;
mod native;
mod plot;
mod programs;
mod report;
mod roce;
mod threads;

use anyhow::Result;

use self::report::Report;
use super::measure::{measure_in, plain_cluster};
use crate::{
    args::{BenchOptions, BenchPart, ClusterOptions, DeviceAndAccel},
    cache::Cache,
    exit::BadOption,
    plot::PlotFile,
    stream::print,
};

const MIB: usize = 1 << 20;

/// A node that runs both ends of a test, each on a vCPU of its own.
fn one_node(machine: DeviceAndAccel) -> ClusterOptions {
    ClusterOptions { cpus: 2, memory_mib: 2048, ..plain_cluster(machine) }
}

pub(super) fn run(cache: &Cache, options: BenchOptions) -> Result<()> {
    if options.machine.device.identity.is_some() {
        return Err(BadOption(
            "--identity changes perftest's code paths; bench takes --profile".into(),
        )
        .into());
    }
    let config = options.machine.device.config()?;
    if options.counted {
        return native::be_counted(config);
    }
    let plot = options.plot.as_deref().map(PlotFile::check).transpose()?;
    let mut report = Report::new();
    let runs = |part| options.only.is_none_or(|only| only == part);
    if runs(BenchPart::Native) {
        native::measure(&mut report, config)?;
    }
    if runs(BenchPart::Threads) {
        threads::measure(&mut report, config)?;
    }
    if runs(BenchPart::Guest) {
        let work = |cluster: &mut _| guest::measure(&mut report, cluster);
        measure_in(cache, one_node(options.machine.clone()), work)?;
    }
    // The parts below have clusters of their own, which cannot share the files of --stats, --capture and --trace.
    let mut machine = options.machine.clone();
    machine.device.stats = None;
    machine.device.probes.capture = None;
    machine.device.probes.trace.clear();
    if runs(BenchPart::Programs) {
        programs::measure(&mut report, cache, &machine)?;
    }
    if runs(BenchPart::Roce) {
        roce::measure(&mut report, cache, &machine)?;
    }
    if runs(BenchPart::Iwarp) {
        iwarp::measure(&mut report, cache, &machine)?;
    }
    if runs(BenchPart::Hosts) {
        hosts::measure(&mut report, cache, &machine)?;
    }
    print(&if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.text()
    })?;
    plot.map_or(Ok(()), |file| file.write(&plot::draw(&report)?))
}
