//! iWARP beside siw: the guest's tests in two clusters, whose runs alternate.

use anyhow::Result;

use super::{
    guest::{RUNS, TESTS, Test},
    measure_in, one_node,
    report::{Report, Runs},
};
use crate::{
    args::{ClusterOptions, DeviceAndAccel, Link},
    cache::Cache,
    cluster::Cluster,
    commands::perftest::{self, Figure},
    host::accel::Accel,
    progress::Progress,
};

/// The RNIC makes every TCP segment, so it gets this share of InfiniBand's iterations.
const SHARE: u32 = 5;

pub(super) fn measure(report: &mut Report, cache: &Cache, machine: &DeviceAndAccel) -> Result<()> {
    let mut machine = machine.clone();
    machine.device.link = Some(Link::Iwarp);
    let siw = ClusterOptions { siw_nodes: vec![0], ..one_node(machine.clone()) };
    measure_in(cache, one_node(machine), |ours| {
        measure_in(cache, siw, |siw| compare(report, [ours, siw]))
    })
}

fn compare(report: &mut Report, mut clusters: [&mut Cluster; 2]) -> Result<()> {
    let mut progress = Progress::start("measuring iWARP and siw in two guests");
    report.accelerator = Some(clusters[0].accel().name());
    if clusters[0].accel() == Accel::Tcg {
        report.notes.push("siw runs on the emulated CPU and vhca's RNIC on the host's, so TCG flatters the ratios to it.".into());
    }
    for &Test { id, title, program, figure, iterations: [ours, theirs], .. } in &TESTS {
        let mut all = [Runs::default(), Runs::default()];
        for _ in 0..RUNS {
            let sides = clusters.iter_mut().zip(&mut all).zip([ours / SHARE, theirs]);
            for ((cluster, runs), iterations) in sides {
                let program = format!("{program} -R -n {iterations}");
                progress.update(|| program.clone());
                let reading = perftest::measure(cluster, "node0", &program, figure)?;
                runs.push(reading.value, reading.p99);
            }
        }
        let [ours, siw] = all;
        let id = id.replace("guest", "iwarp");
        report.add(&id, &format!("{title}, iWARP"), figure, &ours);
        report.add(&format!("{id}.siw"), &format!("{title}, siw beside it"), figure, &siw);
        let (order, ratio) = match figure {
            Figure::Latency => ("siw / iWARP", siw.median() / ours.median()),
            Figure::Rate | Figure::Bandwidth => ("iWARP / siw", ours.median() / siw.median()),
        };
        report.ratio(&id, &format!("{title}, {order}"), ratio);
    }
    Ok(())
}
