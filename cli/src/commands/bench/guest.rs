//! The part of the benchmark that runs in a guest.

use std::time::Duration;

use anyhow::{Context, Result};
use vhca_sim::native::copy_rate;

use super::{
    MIB,
    report::{Report, Runs},
};
use crate::{
    cluster::Cluster,
    commands::perftest::{self, Figure},
    host::accel::Accel,
    progress::Progress,
};

pub(super) const RUNS: usize = 5;
/// The runs of `cost.c`, which is slow.
const FEW_RUNS: usize = 3;
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);
pub(super) const BUILD_COST: &str = "gcc -O2 -o /tmp/cost /opt/vhca/cost.c -libverbs";
/// Soft-RoCE on a link of its own, with frames that hold its largest MTU. Its second GID is the
/// link's IPv4 address.
const START_SOFT_ROCE: &str = "modprobe -a dummy rdma_rxe && ip link add roce mtu 9000 type dummy \
    && ip address add 192.0.2.1/24 dev roce && ip link set roce up && rdma link add rxe0 type rxe netdev roce";

pub(super) struct Test {
    pub(super) id: &'static str,
    pub(super) title: &'static str,
    pub(super) program: &'static str,
    pub(super) figure: Figure,
    /// The iterations for vhca and for Soft-RoCE, so that each runs for under a second.
    pub(super) iterations: [u32; 2],
    /// The title of the ratio: a bandwidth is compared with `memcpy`, and the others with Soft-RoCE.
    ratio: &'static str,
}

pub(super) const TESTS: [Test; 5] = [
    Test {
        id: "guest.read_latency",
        title: "ib_read_lat, 8 B",
        program: "ib_read_lat -s 8",
        figure: Figure::Latency,
        iterations: [50_000, 3000],
        ratio: "ib_read_lat, Soft-RoCE / vhca",
    },
    Test {
        id: "guest.write_latency",
        title: "ib_write_lat, 8 B",
        program: "ib_write_lat -s 8",
        figure: Figure::Latency,
        iterations: [10_000, 2000],
        ratio: "ib_write_lat, Soft-RoCE / vhca",
    },
    Test {
        id: "guest.write_rate",
        title: "ib_write_bw, 8 B, -l 16",
        program: "ib_write_bw -s 8 -l 16",
        figure: Figure::Rate,
        iterations: [2_000_000, 16_000],
        ratio: "ib_write_bw, 8 B, vhca / Soft-RoCE",
    },
    Test {
        id: "guest.write_bandwidth",
        title: "ib_write_bw, 1 MiB",
        program: "ib_write_bw -s 1048576",
        figure: Figure::Bandwidth,
        iterations: [5000, 20],
        ratio: "ib_write_bw, 1 MiB / memcpy",
    },
    Test {
        id: "guest.read_bandwidth",
        title: "ib_read_bw, 1 MiB",
        program: "ib_read_bw -s 1048576",
        figure: Figure::Bandwidth,
        iterations: [5000, 20],
        ratio: "ib_read_bw, 1 MiB / memcpy",
    },
];

pub(super) fn measure(report: &mut Report, cluster: &mut Cluster) -> Result<()> {
    let mut progress = Progress::start("measuring vhca and Soft-RoCE in a guest");
    report.accelerator = Some(cluster.accel().name());
    if cluster.accel() == Accel::Tcg {
        report.notes.push("Soft-RoCE runs on the emulated CPU and vhca's device on the host's, so TCG flatters the ratios to it.".into());
    }
    cluster.capture(START_SOFT_ROCE, TIMEOUT)?;
    for test in &TESTS {
        run(report, cluster, test, &mut progress)?;
    }
    cluster.capture(BUILD_COST, TIMEOUT)?;

    let [few, many] = costs(cluster, "qps", [1000, 10_000], &mut progress)?;
    report.add("guest.qp_life.1000", "a QP's life among 1,000", Figure::Latency, &few);
    report.add("guest.qp_life.10000", "a QP's life among 10,000", Figure::Latency, &many);
    let ratio = many.median() / few.median();
    report.ratio("guest.qp_life", "a QP's life among 10,000 / among 1,000", ratio);

    let [small, large] = costs(cluster, "mib", [100, 1024], &mut progress)?;
    report.add("guest.register.100_mib", "ibv_reg_mr, 100 MiB", Figure::Latency, &small);
    report.add("guest.register.1_gib", "ibv_reg_mr, 1 GiB", Figure::Latency, &large);
    let ratio = large.median() / small.median();
    report.ratio("guest.register", "ibv_reg_mr, 1 GiB / 100 MiB", ratio);
    Ok(())
}

fn run(
    report: &mut Report,
    cluster: &mut Cluster,
    test: &Test,
    progress: &mut Progress,
) -> Result<()> {
    let [mut ours, mut theirs, mut memcpy] = [(); 3].map(|()| Runs::default());
    for _ in 0..RUNS {
        let devices = [("vhca_0", &mut ours), ("rxe0 -x 1", &mut theirs)];
        if test.figure == Figure::Bandwidth {
            memcpy.push(copy_rate(Duration::from_millis(300)) / MIB as f64, None);
        }
        for ((device, runs), iterations) in devices.into_iter().zip(test.iterations) {
            let program = format!("{} -d {device} -n {iterations}", test.program);
            progress.update(|| program.clone());
            let reading = perftest::measure(cluster, "node0", &program, test.figure)?;
            runs.push(reading.value, reading.p99);
        }
    }
    let ratio = match test.figure {
        Figure::Latency => theirs.median() / ours.median(),
        Figure::Rate => ours.median() / theirs.median(),
        Figure::Bandwidth => ours.median() / memcpy.median(),
    };
    let Test { id, title, figure, .. } = *test;
    report.add(id, &format!("{title}, vhca"), figure, &ours);
    report.add(&format!("{id}.soft_roce"), &format!("{title}, Soft-RoCE"), figure, &theirs);
    if test.figure == Figure::Bandwidth {
        report.add(&format!("{id}.memcpy"), "the host's memcpy, beside them", figure, &memcpy);
    }
    report.ratio(id, test.ratio, ratio);
    Ok(())
}

/// Runs `cost.c` for two amounts. Its results are in microseconds.
fn costs(
    cluster: &mut Cluster,
    kind: &str,
    amounts: [u32; 2],
    progress: &mut Progress,
) -> Result<[Runs; 2]> {
    let mut all = [Runs::default(), Runs::default()];
    for _ in 0..FEW_RUNS {
        for (runs, amount) in all.iter_mut().zip(amounts) {
            let command = format!("/tmp/cost {kind} {amount}");
            progress.update(|| command.clone());
            let output = cluster.capture(&command, TIMEOUT)?;
            let cost =
                output.trim().parse().with_context(|| format!("`{command}` printed `{output}`"))?;
            runs.push(cost, None);
        }
    }
    Ok(all)
}
