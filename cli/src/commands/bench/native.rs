//! The part of the benchmark that has no VM.

use std::{env, io::ErrorKind, process::Command, time::Duration};

use anyhow::{Context, Result};
use vhca_hca::Config;
use vhca_sim::native::{Bench, Cores, Lockstep, Population, copy_rate, registration_time};

use super::{
    MIB,
    report::{Report, Runs, percentile},
};
use crate::{commands::perftest::Figure::*, progress::Progress, signals, stream::print};

/// A host's speed drifts, so the tests that are compared alternate in short runs.
const ROUNDS: usize = 21;
const RUN: Duration = Duration::from_millis(60);
const COUNTED_BATCHES: usize = 1000;

pub(super) fn measure(report: &mut Report, config: Config) -> Result<()> {
    let mut progress = Progress::start("measuring natively");
    let cores = Cores::find()?;
    let parts: [(_, fn(&mut Report, _, _) -> _); 5] = [
        ("rates", rates),
        ("latency", latency),
        ("large messages", large_messages),
        ("ODP", odp),
        ("registration", registration),
    ];
    for (name, part) in parts {
        progress.update(|| name.into());
        part(report, cores, config)?;
    }
    progress.update(|| "instructions".into());
    instructions(report, config)
}

/// Repeats `round`, after one for warming up. A round returns a value and a 99th percentile for each test.
pub(super) fn rounds<const N: usize>(
    mut round: impl FnMut() -> Result<[(f64, Option<f64>); N]>,
) -> Result<[Runs; N]> {
    let mut all = [(); N].map(|()| Runs::default());
    round()?;
    for _ in 0..ROUNDS {
        signals::check()?;
        for (runs, (value, p99)) in all.iter_mut().zip(round()?) {
            runs.push(value, p99);
        }
    }
    Ok(all)
}

fn rates(report: &mut Report, cores: Cores, config: Config) -> Result<()> {
    let lone = Population::default();
    let mut benches = [
        Bench::new(cores, config, lone)?,
        Bench::new(cores, config, Population { idle_qps: 10_000, ..lone })?,
        Bench::new(cores, config, Population { idle_contexts: 1000, ..lone })?,
        Bench::new(cores, config, Population { active_qps: 1000, ..lone })?,
    ];
    let [lone, qps, contexts, active] = rounds(|| {
        let mut rates = [(0.0, None); 4];
        for (rate, bench) in rates.iter_mut().zip(&mut benches) {
            rate.0 = bench.write_rate(RUN)? / 1e6;
        }
        Ok(rates)
    })?;
    let mut add = |id, title, runs| report.add(id, title, Rate, runs);
    add("native.write_rate", "native WRITE, 8 B", &lone);
    add("native.write_rate.idle_qps", "native WRITE among 10,000 idle QPs", &qps);
    add("native.write_rate.idle_contexts", "native WRITE among 1,000 idle contexts", &contexts);
    add("native.write_rate.active_qps", "native WRITE on 1,000 QPs", &active);
    let mut compare =
        |id, title, runs: &Runs| report.ratio(id, title, runs.median() / lone.median());
    compare("native.idle_qps", "among 10,000 idle QPs / a lone QP", &qps);
    compare("native.idle_contexts", "among 1,000 idle contexts / a lone QP", &contexts);
    compare("native.active_qps", "1,000 active QPs / a lone QP", &active);
    Ok(())
}

fn latency(report: &mut Report, cores: Cores, config: Config) -> Result<()> {
    let mut bench = Bench::new(cores, config, Population::default())?;
    let [read, trip] = rounds(|| {
        Ok([summary(&bench.read_latencies(RUN)?), (micros(cores.round_trip(RUN / 2)?), None)])
    })?;
    report.add("native.read_latency", "native READ, 8 B", Latency, &read);
    report.add("host.round_trip", "the host's cache-line round trip", Latency, &trip);
    let trips = read.median() / trip.median();
    report.ratio("native.read_latency", "native READ / cache-line round trip", trips);
    Ok(())
}

fn large_messages(report: &mut Report, cores: Cores, config: Config) -> Result<()> {
    let lone = Population::default();
    let mut stream = Bench::new(cores, config, Population { buffer_bytes: MIB, ..lone })?;
    let mut shared =
        Bench::new(cores, config, Population { active_qps: 2, buffer_bytes: 64 * MIB, ..lone })?;
    let [write, copy, read] = rounds(|| {
        Ok([
            (stream.write_bandwidth(RUN)? / MIB as f64, None),
            (copy_rate(RUN) / MIB as f64, None),
            summary(&shared.read_latencies(RUN)?),
        ])
    })?;
    report.add("native.write_bandwidth", "native WRITE, 1 MiB", Bandwidth, &write);
    report.add("native.memcpy", "the host's memcpy, beside it", Bandwidth, &copy);
    report.add("native.read_latency.shared", "native READ beside 64 MiB WRITEs", Latency, &read);
    let copy_64_kib = 1e6 / (16.0 * copy.median());
    let copies = read.p99().unwrap_or(f64::NAN) / copy_64_kib;
    report.ratio("native.fairness", "READ beside WRITEs, 99% / a 64 KiB copy", copies);
    Ok(())
}

fn odp(report: &mut Report, cores: Cores, config: Config) -> Result<()> {
    let buffer = Population { buffer_bytes: MIB, ..Population::default() };
    let bench = |is_odp| Bench::new(cores, config, Population { is_odp, ..buffer });
    let mut pinned = bench(false)?;
    let mut odp = bench(true)?;
    let [pinned_rate, rate, pinned_bandwidth, bandwidth] = rounds(|| {
        let rates = [
            pinned.write_rate(RUN)?,
            odp.write_rate(RUN)?,
            pinned.write_bandwidth(RUN)?,
            odp.write_bandwidth(RUN)?,
        ];
        Ok(rates.map(|rate| (rate, None)))
    })?;
    let ratio = rate.median() / pinned_rate.median();
    report.ratio("native.paged.write_rate", "ODP / pinned, 8 B WRITE", ratio);
    let ratio = bandwidth.median() / pinned_bandwidth.median();
    report.ratio("native.paged.write_bandwidth", "ODP / pinned, 1 MiB WRITE", ratio);
    Ok(())
}

fn registration(report: &mut Report, _: Cores, config: Config) -> Result<()> {
    let time = |mib| Ok::<_, anyhow::Error>((micros(registration_time(config, mib * MIB)?), None));
    let [small, large] = rounds(|| Ok([time(100)?, time(1024)?]))?;
    report.add("native.register.100_mib", "native registration, 100 MiB", Latency, &small);
    report.add("native.register.1_gib", "native registration, 1 GiB", Latency, &large);
    let ratio = large.median() / small.median();
    report.ratio("native.register", "native registration, 1 GiB / 100 MiB", ratio);
    Ok(())
}

/// Runs this program again under callgrind, if the host has that.
fn instructions(report: &mut Report, config: Config) -> Result<()> {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    valgrind.arg(format!("--toggle-collect={}", Lockstep::DEVICE_FUNCTION));
    valgrind.arg(env::current_exe()?);
    valgrind.args(["bench", "--counted", "--context-cache", &config.caches.wqe_lines.to_string()]);
    let output = match valgrind.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            report.notes.push("To count instructions too, install valgrind.".into());
            return Ok(());
        }
        output => output.context("cannot run valgrind")?,
    };
    signals::check()?;
    let writes = String::from_utf8_lossy(&output.stdout);
    let log = String::from_utf8_lossy(&output.stderr);
    let number = |text: &str| text.trim().parse().ok().filter(|&number: &f64| number > 0.0);
    let collected = log.lines().find_map(|line| number(line.split_once("Collected :")?.1));
    match collected.zip(number(&writes)) {
        Some((total, writes)) => report.ratio(
            "native.instructions",
            "the device's instructions for a WRITE",
            total / writes,
        ),
        // valgrind may be too old for this CPU, and a stripped program has no function to count in.
        None => report
            .notes
            .push(format!("valgrind counted no instructions. It said:\n{}", log.trim_end())),
    }
    Ok(())
}

/// Does the WRITEs that [`instructions`] counts, and prints their number.
pub(super) fn be_counted(config: Config) -> Result<()> {
    print(&Lockstep::new(config)?.run(COUNTED_BATCHES)?.to_string())
}

/// The median and the 99th percentile.
fn summary(times: &[Duration]) -> (f64, Option<f64>) {
    let mut times: Vec<_> = times.iter().copied().map(micros).collect();
    (percentile(&mut times, 50).unwrap_or(f64::NAN), percentile(&mut times, 99))
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
