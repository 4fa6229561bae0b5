//! What a second thread gives the device, natively, and what a hand-over between two costs.

use std::time::Duration;

use anyhow::Result;
use vhca_hca::Config;
use vhca_server::Threads;
use vhca_sim::native::{Cores, SMALL, Streams};

use super::{
    MIB,
    guest::RUNS,
    native::rounds,
    report::{Report, Runs},
};
use crate::{
    commands::perftest::Figure::{Bandwidth, Rate},
    progress::Progress,
    signals,
};

const ONE_PAIR: &[[usize; 2]] = &[[0, 1]];
const TWO_PAIRS: &[[usize; 2]] = &[[0, 1], [2, 3]];
const BOTH_WAYS: &[[usize; 2]] = &[[0, 1], [1, 0]];

pub(super) fn measure(report: &mut Report, config: Config) -> Result<()> {
    let _progress = Progress::start("measuring the device on two threads");
    let cores = Cores::find()?;
    for (id, size, bytes, figure, unit) in
        [("write_rate", "8 B", SMALL, Rate, 1e6), ("write_bandwidth", "1 MiB", MIB, Bandwidth, 1.0)]
    {
        let streams = |pairs| Streams::new(config, pairs, bytes);
        let (mut one, mut two, mut both) =
            (streams(ONE_PAIR)?, streams(TWO_PAIRS)?, streams(BOTH_WAYS)?);
        let [alone, others @ ..] = rounds(|| {
            let rates = [
                one.rate(cores, &[0, 0])?,
                two.rate(cores, &[0, 0, 1, 1])?,
                one.rate(cores, &[0, 1])?,
                both.rate(cores, &[0, 1])?,
            ];
            Ok(rates.map(|rate| (rate / unit, None)))
        })?;
        let id = format!("native.threads.{id}");
        report.add(&id, &format!("{size}, one pair on one thread"), figure, &alone);
        let layouts = [
            ("pairs", "two pairs on two threads"),
            ("apart", "one pair on two threads"),
            ("both_ways", "both ways on two threads"),
        ];
        for ((suffix, layout), runs) in layouts.into_iter().zip(others) {
            let (id, title) = (format!("{id}.{suffix}"), format!("{size}, {layout}"));
            report.add(&id, &title, figure, &runs);
            report.ratio(&id, &format!("{title} / one on one"), runs.median() / alone.median());
        }
    }
    on_the_engine(report, config)
}

/// The engine finds the free cores and the sections itself here, and reviews them as it goes.
fn on_the_engine(report: &mut Report, config: Config) -> Result<()> {
    const WARM_UP: Duration = Duration::from_millis(100);
    const DURATION: Duration = Duration::from_millis(500);
    let engine = |pairs| Streams::new(config, pairs, MIB)?.on_engine(Threads::Auto);
    let mut all = [(engine(ONE_PAIR)?, Runs::default()), (engine(TWO_PAIRS)?, Runs::default())];
    for _ in 0..RUNS {
        for (streams, runs) in &mut all {
            signals::check()?;
            runs.push(streams.rate(WARM_UP, DURATION)?, None);
        }
    }
    let [(_, one), (_, two)] = all;
    let title = "1 MiB, the engine's own choice, two pairs / one";
    report.ratio("native.threads.auto", title, two.median() / one.median());
    Ok(())
}
