//! RoCE beside InfiniBand: the guest's tests in two clusters, whose runs alternate.

use anyhow::Result;

use super::{
    guest::{TESTS, Test},
    measure_in, one_node,
    report::{Report, Runs},
};
use crate::{
    args::{DeviceAndAccel, Link},
    cache::Cache,
    cluster::Cluster,
    commands::perftest,
    progress::Progress,
};

/// The two links differ by little beside a guest's noise, so this part takes more runs.
const RUNS: usize = 9;

pub(super) fn measure(report: &mut Report, cache: &Cache, machine: &DeviceAndAccel) -> Result<()> {
    let on = |link| {
        let mut machine = machine.clone();
        machine.device.link = Some(link);
        one_node(machine)
    };
    measure_in(cache, on(Link::Ib), |ib| {
        measure_in(cache, on(Link::Roce), |roce| compare(report, [ib, roce]))
    })
}

fn compare(report: &mut Report, mut clusters: [&mut Cluster; 2]) -> Result<()> {
    let mut progress = Progress::start("measuring RoCE and InfiniBand in two guests");
    report.accelerator = Some(clusters[0].accel().name());
    for test in &TESTS {
        let program = format!("{} -n {}", test.program, test.iterations[0]);
        let mut all = [Runs::default(), Runs::default()];
        for _ in 0..RUNS {
            for (cluster, runs) in clusters.iter_mut().zip(&mut all) {
                progress.update(|| program.clone());
                let reading = perftest::measure(cluster, "node0", &program, test.figure)?;
                runs.push(reading.value, reading.p99);
            }
        }
        let [ib, roce] = all;
        let id = test.id.replace("guest", "roce");
        let Test { title, figure, .. } = *test;
        report.add(&id, &format!("{title}, RoCE"), figure, &roce);
        report.add(
            &format!("{id}.infiniband"),
            &format!("{title}, InfiniBand beside it"),
            figure,
            &ib,
        );
        report.ratio(&id, &format!("{title}, RoCE / InfiniBand"), roce.median() / ib.median());
    }
    Ok(())
}
