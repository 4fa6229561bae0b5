//! `vhca bench`: vhca beside Soft-RoCE and the host's own limits, in one run.

mod guest;
mod hosts;
mod native;
mod plot;
mod report;
mod roce;

use anyhow::Result;

use self::report::Report;
use super::measure::{measure_in, plain_cluster};
use crate::{
    args::{BenchOptions, BenchPart},
    cache::Cache,
    plot::PlotFile,
    stream::print,
};

const MIB: usize = 1 << 20;
/// The nodes, their vCPUs and their MiB.
const ONE_NODE: (u8, u8, u64) = (1, 2, 2048);

pub(super) fn run(cache: &Cache, options: BenchOptions) -> Result<()> {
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
    if runs(BenchPart::Guest) {
        let work = |cluster: &mut _| guest::measure(&mut report, cluster);
        measure_in(cache, plain_cluster(ONE_NODE, options.machine.clone()), work)?;
    }
    // These have two clusters, which cannot share the files of --stats and its kin.
    let mut machine = options.machine.clone();
    (machine.device.stats, machine.device.probes.capture, machine.device.probes.trace) =
        (None, None, Vec::new());
    if runs(BenchPart::Roce) {
        roce::measure(&mut report, cache, &machine)?;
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
