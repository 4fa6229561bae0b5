//! `vhca top`: a running cluster's rates, from the growth of its counters.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    time::Instant,
};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::{
    args::tools::TopOptions,
    cache::Cache,
    control::{
        Request,
        sample::{Rows, Sample},
    },
    named::ClusterFile,
    signals::{self, Interrupted},
    stream::Stream,
    table::{rounded, table},
};

const SHOWN_QPS: usize = 16;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

const PORT_FIELDS: [&str; 4] = ["packets_sent", "bytes_sent", "packets_received", "bytes_received"];
const QP_FIELDS: [&str; 5] = ["doorbells", "bytes_sent", "cqes", "bytes_received", "cache_misses"];
const CACHES: [&str; 6] = ["qp", "cq", "key", "srq", "translation", "wqe"];
const ERROR_FIELDS: [&str; 8] = [
    "resent_packets",
    "timeouts",
    "naks_received",
    "rnr_naks_received",
    "failed_wqes",
    "flushed_wqes",
    "commands",
    "faults",
];

impl Sample {
    /// The growth of the counters, and not their rates, so that a program can add views up.
    fn json_since(&self, before: &Self) -> String {
        fn objects(fields: &[impl ToString], rows: &Rows) -> Vec<Map<String, Value>> {
            let object = |(name, counts): &(String, Vec<u64>)| {
                let counts =
                    fields.iter().zip(counts).map(|(field, n)| (field.to_string(), json!(n)));
                [("name".into(), json!(name))].into_iter().chain(counts).collect()
            };
            rows.iter().map(object).collect()
        }
        let cache_fields = CACHES.map(|cache| [format!("{cache}_hits"), format!("{cache}_misses")]);
        let view = json!({
            "seconds": (self.nanoseconds - before.nanoseconds) as f64 / 1e9,
            "ports": objects(&PORT_FIELDS, &growth(&self.ports, &before.ports)),
            "qps": objects(&QP_FIELDS, &growth(&self.qps, &before.qps)),
            "caches": objects(cache_fields.as_flattened(), &growth(&self.caches, &before.caches)),
            "errors": objects(&ERROR_FIELDS, &growth(&self.errors, &before.errors)),
            "latest": self.latest,
        });
        format!("{view}\n")
    }

    fn view_since(&self, before: &Self) -> String {
        let seconds = (self.nanoseconds - before.nanoseconds).max(1) as f64 / 1e9;
        // The second and the fourth column count bytes.
        let rates = |counts: &[u64]| -> Vec<String> {
            let units = [1.0, 1e6, 1.0, 1e6, 1.0];
            let rate = |(&count, unit): (&u64, f64)| rounded(count as f64 / unit / seconds);
            counts.iter().zip(units).map(rate).collect()
        };
        let share = |pair: &[u64]| match pair[0] + pair[1] {
            0 => "-".into(),
            all => format!("{:.1}%", 100.0 * pair[0] as f64 / all as f64),
        };
        let mut qps = growth(&self.qps, &before.qps);
        qps.retain(|(_, counts)| counts.iter().any(|&count| count > 0));
        qps.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.iter().sum::<u64>()));
        let busy = format!("busiest of {} active QPs", qps.len());
        qps.truncate(SHOWN_QPS);

        let errors = [
            "errors in all",
            "resent",
            "timeouts",
            "NAKs",
            "RNR NAKs",
            "failed",
            "flushed",
            "commands",
            "fatal",
        ];
        let ports = ["port", "packets/s out", "MB/s out", "packets/s in", "MB/s in"];
        let queues = [&busy, "doorbells/s", "MB/s out", "CQEs/s", "MB/s in", "misses/s"];
        let tables = [
            section(&ports, &growth(&self.ports, &before.ports), rates),
            section(&queues, &qps, rates),
            section(
                &[&["cache hits"][..], &CACHES].concat(),
                &growth(&self.caches, &before.caches),
                |counts| counts.chunks(2).map(share).collect(),
            ),
            section(&errors, &self.errors, |counts| counts.iter().map(u64::to_string).collect()),
        ];
        tables.join("\n")
            + &self.latest.iter().map(|error| format!("{error}\n")).collect::<String>()
    }
}

fn growth(now: &Rows, before: &Rows) -> Rows {
    // A row's name ends with the port's state, and that may have changed.
    let stem = |name: &str| name.rsplit_once(" (").map_or(name, |(stem, _)| stem).to_owned();
    let before: BTreeMap<_, _> = before.iter().map(|(name, counts)| (stem(name), counts)).collect();
    let row = |(name, counts): &(String, Vec<u64>)| {
        let old = before.get(&stem(name));
        let growth = counts
            .iter()
            .enumerate()
            .map(|(column, count)| count.saturating_sub(old.map_or(0, |old| old[column])));
        (name.clone(), growth.collect())
    };
    now.iter().map(row).collect()
}

fn section(titles: &[&str], rows: &Rows, cells: impl Fn(&[u64]) -> Vec<String>) -> String {
    let rows = rows.iter().map(|(name, counts)| [vec![name.clone()], cells(counts)].concat());
    let titles: Vec<String> = titles.iter().map(|&title| title.into()).collect();
    table(&[titles].into_iter().chain(rows).collect::<Vec<_>>())
}

pub(super) fn run(cache: &Cache, options: &TopOptions) -> Result<()> {
    let mut client = ClusterFile::new(cache, &options.name.name)?.connect()?;
    let mut before: Sample = client.ask(&Request::Sample)?;
    let is_live = io::stdout().is_terminal() && options.count != Some(1);
    for view in 0..options.count.unwrap_or(u64::MAX) {
        let start = Instant::now();
        match signals::wait_for(|| Ok((start.elapsed() >= options.interval).then_some(()))) {
            Err(error) if error.is::<Interrupted>() => break,
            waited => waited?,
        }
        let now: Sample = client.ask(&Request::Sample)?;
        let lead = match view {
            _ if is_live => CLEAR_SCREEN,
            0 => "",
            _ => "\n",
        };
        let view = match options.json {
            true => now.json_since(&before),
            false => format!("{lead}{}", now.view_since(&before)),
        };
        match Stream::new(io::stdout()).write_all(view.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.context("cannot write the view")?,
        }
        before = now;
    }
    Ok(())
}
