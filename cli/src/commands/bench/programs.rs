//! What real programs do and a tight loop does not: they pause, wait for events, and cross nodes.

use anyhow::{Context, Result};

use super::{
    guest::{BUILD_COST, RUNS, TIMEOUT},
    measure_in, plain_cluster,
    report::{Report, Runs},
};
use crate::{
    args::{ClusterOptions, DeviceAndAccel},
    cache::Cache,
    cluster::Cluster,
    commands::perftest::{self, Figure::Latency},
    progress::Progress,
};

/// In microseconds. The first is a stream, with which the others are compared.
const PAUSES: [u32; 4] = [0, 300, 1000, 10_000];
/// The id and the command of each test between two nodes. The first has only one busy vCPU.
const BETWEEN_NODES: [(&str, &str); 3] = [
    ("read_latency", "ib_read_lat -s 8 -n 20000"),
    ("send_latency", "ib_send_lat -s 8 -n 5000"),
    ("send_latency.events", "ib_send_lat -s 8 -n 1000 --events"),
];

pub(super) fn measure(report: &mut Report, cache: &Cache, machine: &DeviceAndAccel) -> Result<()> {
    let options = ClusterOptions { nodes: 2, ..plain_cluster(machine.clone()) };
    measure_in(cache, options, |cluster| {
        let mut progress = Progress::start("measuring pauses, events and two nodes");
        report.accelerator = Some(cluster.accel().name());
        after_pauses(report, cluster, &mut progress)?;
        between_nodes(report, cluster, &mut progress)
    })
}

fn after_pauses(report: &mut Report, cluster: &mut Cluster, progress: &mut Progress) -> Result<()> {
    cluster.capture(BUILD_COST, TIMEOUT)?;
    let mut all = PAUSES.map(|_| Runs::default());
    for _ in 0..RUNS {
        for (runs, pause) in all.iter_mut().zip(PAUSES) {
            let command = format!("/tmp/cost read {pause}");
            progress.update(|| command.clone());
            let output = cluster.capture(&command, TIMEOUT)?;
            let mut times = output.split_whitespace().map_while(|time| time.parse().ok());
            let median = times.next().with_context(|| format!("`{command}` printed `{output}`"))?;
            runs.push(median, times.next());
        }
    }
    let [stream, paused @ ..] = &all;
    report.add("programs.pause.0", "a READ in a stream", Latency, stream);
    for (runs, pause) in paused.iter().zip(&PAUSES[1..]) {
        let (id, title) = (format!("programs.pause.{pause}"), format!("a READ after {pause} µs"));
        report.add(&id, &title, Latency, runs);
        report.ratio(&id, &format!("{title} / in a stream"), runs.median() / stream.median());
    }
    Ok(())
}

fn between_nodes(
    report: &mut Report,
    cluster: &mut Cluster,
    progress: &mut Progress,
) -> Result<()> {
    let mut all = BETWEEN_NODES.map(|_| Runs::default());
    for _ in 0..RUNS {
        for (runs, (_, program)) in all.iter_mut().zip(BETWEEN_NODES) {
            progress.update(|| program.into());
            let reading = perftest::measure(cluster, "node1", program, Latency)?;
            runs.push(reading.value, reading.p99);
        }
    }
    let titles = ["ib_read_lat", "ib_send_lat", "ib_send_lat with events"];
    for ((runs, (id, _)), title) in all.iter().zip(BETWEEN_NODES).zip(titles) {
        report.add(&format!("programs.{id}"), &format!("{title}, two nodes"), Latency, runs);
    }
    let [read, send, events] = all.map(|runs| runs.median());
    report.ratio("programs.send_latency", "two nodes, ib_send_lat / ib_read_lat", send / read);
    report.ratio("programs.send_latency.events", "ib_send_lat, events / polling", events / send);
    Ok(())
}
