//! `vhca bench`: vhca beside Soft-RoCE and the host's `memcpy`, in one run.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{measure_in, print, table};
use crate::{
    args::DeviceAndAccel,
    cache::Cache,
    cluster::Cluster,
    host::accel::Accel,
    perftest::{Figure, measure},
    progress::Progress,
};

const MIB: usize = 1 << 20;
/// Each figure is the median of this many runs.
const RUNS: usize = 3;
/// Soft-RoCE on a link of its own, with frames that hold its largest MTU. Its second GID is the
/// link's IPv4 address.
const START_SOFT_ROCE: &str = "modprobe -a dummy rdma_rxe && ip link add roce mtu 9000 type dummy \
    && ip address add 192.0.2.1/24 dev roce && ip link set roce up && rdma link add rxe0 type rxe netdev roce";

const BUILD_QP_COST: &str = "gcc -O2 -o /tmp/qp-cost /opt/vhca/qp-cost.c -libverbs";

struct Test {
    title: &'static str,
    program: &'static str,
    figure: Figure,
    /// The iterations for vhca and for Soft-RoCE, so that each runs for about a second.
    iterations: [u32; 2],
}

const TESTS: [Test; 4] = [
    Test {
        title: "ib_read_lat, 8 B",
        program: "ib_read_lat -s 8",
        figure: Figure::Latency,
        iterations: [20_000, 3000],
    },
    Test {
        title: "ib_write_lat, 8 B",
        program: "ib_write_lat -s 8",
        figure: Figure::Latency,
        iterations: [10_000, 2000],
    },
    Test {
        title: "ib_write_bw, 8 B, -l 16",
        program: "ib_write_bw -s 8 -l 16",
        figure: Figure::Rate,
        iterations: [2_000_000, 16_000],
    },
    Test {
        title: "ib_write_bw, 1 MiB",
        program: "ib_write_bw -s 1048576",
        figure: Figure::Bandwidth,
        iterations: [5000, 40],
    },
];

pub(super) fn run(cache: &Cache, machine: DeviceAndAccel) -> Result<()> {
    print(&measure_in(cache, (1, 2), machine, report)?)
}

fn report(cluster: &mut Cluster) -> Result<String> {
    let mut progress = Progress::start("measuring vhca, Soft-RoCE and memcpy");
    cluster.capture(START_SOFT_ROCE, Duration::from_secs(60))?;
    let mut rows = vec![["", "vhca", "Soft-RoCE", "vhca is better by"].map(String::from)];
    let mut bandwidth = 0.0;
    for test in &TESTS {
        let mut on = |device: &str, iterations: u32| {
            let program = format!("{} {device} -n {iterations}", test.program);
            median(|| {
                progress.update(|| program.clone());
                measure(cluster, "node0", &program, test.figure)
            })
        };
        let (ours, theirs) =
            (on("-d vhca_0", test.iterations[0])?, on("-d rxe0 -x 1", test.iterations[1])?);
        let ratio = if test.figure == Figure::Latency { theirs / ours } else { ours / theirs };
        rows.push([
            test.title.into(),
            test.figure.format(ours),
            test.figure.format(theirs),
            format!("{ratio:.1} x"),
        ]);
        if test.figure == Figure::Bandwidth {
            bandwidth = ours;
        }
    }
    let memcpy = median(|| Ok(memcpy_speed()))?;
    progress.update(|| "the cost of many QPs".into());
    cluster.capture(BUILD_QP_COST, Duration::from_secs(120))?;
    let (few, many) = (qp_cost(cluster, 1000)?, qp_cost(cluster, 10_000)?);
    let caveat = match cluster.accel() {
        Accel::Tcg => {
            "Soft-RoCE runs on the emulated CPU and vhca's device on the host's, so TCG flatters these ratios.\n"
        }
        Accel::Kvm => "",
    };
    Ok(format!(
        "One node with 2 vCPUs under {}, in loopback. Each figure is the median of {RUNS} runs.\n\n{}\n\
         The host's memcpy does {}, and 1 MiB ib_write_bw reaches {:.0}% of that.\n\
         Creating, using and destroying a QP takes {few:.0} µs among 1,000 and {many:.0} µs among 10,000: {:.2} x.\n{caveat}",
        cluster.accel().name(),
        table(&rows),
        Figure::Bandwidth.format(memcpy),
        100.0 * bandwidth / memcpy,
        many / few,
    ))
}

/// The microseconds that the whole life of each of `count` QPs takes.
fn qp_cost(cluster: &mut Cluster, count: u32) -> Result<f64> {
    median(|| {
        let output = cluster.capture(&format!("/tmp/qp-cost {count}"), Duration::from_secs(300))?;
        output.trim().parse().with_context(|| format!("qp-cost printed `{output}`"))
    })
}

fn median(mut run: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    Ok(values[RUNS / 2])
}

/// The MiB a second at which one thread copies the same cached MiB, a page at a time.
fn memcpy_speed() -> f64 {
    const PAGE: usize = 4096;
    let (source, mut target) = (vec![1u8; MIB + PAGE], vec![2u8; MIB + PAGE]);
    let aligned = |buffer: &[u8]| {
        let start = buffer.as_ptr().align_offset(PAGE);
        start..start + MIB
    };
    let (source, target_range) = (&source[aligned(&source)], aligned(&target));
    let (start, mut copies) = (Instant::now(), 0u32);
    while start.elapsed() < Duration::from_millis(300) {
        for (to, from) in target[target_range.clone()].chunks_mut(PAGE).zip(source.chunks(PAGE)) {
            black_box(to).copy_from_slice(black_box(from));
        }
        copies += 1;
    }
    f64::from(copies) / start.elapsed().as_secs_f64()
}
