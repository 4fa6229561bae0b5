//! `vhca demo`: stock perftest between two nodes.

use anyhow::Result;

use super::measure::{measure_in, plain_cluster};
use crate::{
    args::{ClusterOptions, DeviceAndAccel},
    cache::Cache,
    commands::perftest::{Figure, measure, option_for},
    progress::Progress,
    stream::print,
    table::table,
};

const TESTS: [(&str, Figure); 8] = [
    ("ib_send_lat -s 8", Figure::Latency),
    ("ib_write_lat -s 8", Figure::Latency),
    ("ib_read_lat -s 8", Figure::Latency),
    ("ib_atomic_lat", Figure::Latency),
    ("ib_write_bw -s 8 -l 16 -n 320000", Figure::Rate),
    ("ib_send_bw -s 1048576", Figure::Bandwidth),
    ("ib_write_bw -s 1048576", Figure::Bandwidth),
    ("ib_read_bw -s 1048576", Figure::Bandwidth),
];

pub(super) fn run(cache: &Cache, machine: DeviceAndAccel) -> Result<()> {
    let identity = machine.device.config()?.identity;
    let option = option_for(&identity).unwrap_or_default();
    let device = String::from_utf8_lossy(&identity.name).replace('\0', "");
    let options = ClusterOptions { nodes: 2, ..plain_cluster(machine) };
    let report = measure_in(cache, options, |cluster| {
        let mut progress = Progress::start("running perftest from node0 to node1");
        let mut rows = vec![["perftest".into(), "result".into()]];
        for (program, figure) in TESTS {
            progress.update(|| program.into());
            let value = measure(cluster, "node1", &format!("{program} {option}"), figure)?.value;
            let decimals = match figure {
                Figure::Latency => 2,
                Figure::Bandwidth => 0,
                Figure::Rate => 3,
            };
            rows.push([program.into(), format!("{value:.decimals$} {}", figure.unit())]);
        }
        Ok(format!(
            "Two nodes under {}, RC over {device}0. Latencies are medians.\n\n{}",
            cluster.accel().name(),
            table(&rows)
        ))
    })?;
    print(&report)
}
