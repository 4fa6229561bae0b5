//! `vhca bench`: vhca beside Soft-RoCE and the host's own limits, in one run.

mod guest;
mod native;
mod plot;
mod report;

use anyhow::Result;

use self::report::Report;
use super::{measure_in, print};
use crate::{
    args::{BenchOptions, BenchPart},
    cache::Cache,
    plot::PlotFile,
};

const MIB: usize = 1 << 20;

pub(super) fn run(cache: &Cache, options: BenchOptions) -> Result<()> {
    let config = options.machine.device.profile_or("default")?.config();
    if options.counted {
        return native::be_counted(config);
    }
    let plot = options.plot.as_deref().map(PlotFile::check).transpose()?;
    let mut report = Report::new();
    if options.only != Some(BenchPart::Guest) {
        native::measure(&mut report, config)?;
    }
    if options.only != Some(BenchPart::Native) {
        let work = |cluster: &mut _| guest::measure(&mut report, cluster);
        measure_in(cache, (1, 2, 2048), options.machine, work)?;
    }
    print(&if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.text()
    })?;
    plot.map_or(Ok(()), |file| file.write(&plot::draw(&report)?))
}
