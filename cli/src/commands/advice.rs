//! The report of `vhca run --advise`.

use std::{ffi::OsString, path::PathBuf, thread};

use anyhow::{Result, bail};
use vhca_profile::Profile;
use vhca_server::Server;
use vhca_timing::{
    advice::{Advice, Prediction, Recordings, Report},
    model::Resource,
};

use crate::{
    args::DeviceOptions,
    exit::BadOption,
    progress::say,
    signals,
    table::{rounded, table},
};

/// A purpose with fewer transactions for each request has no row of its own.
const NEGLIGIBLE: f64 = 0.005;

/// The card that is timed when none is named, since the plain device is no real card.
const USUAL_CARD: &str = "cx6";

pub(super) struct Adviser {
    /// Each card, with its name.
    cards: Vec<(String, Profile)>,
}

impl Adviser {
    /// Advises on `cards` or, with none, on that of the device.
    pub(super) fn new(
        options: &DeviceOptions,
        cards: &[PathBuf],
        command: &[OsString],
    ) -> Result<Self> {
        let is_cards = |word: &&str| word.split(',').all(|it| Profile::named(it).is_some());
        if let Some(word) = command
            .first()
            .and_then(|word| word.to_str())
            .filter(is_cards)
            .filter(|_| cards.is_empty())
        {
            bail!(BadOption(format!("write --advise={word}, with no space")));
        }
        let own = [options.profile_name().unwrap_or(USUAL_CARD.as_ref()).into()];
        let load = |name: &PathBuf| Ok((name.display().to_string(), options.load_profile(name)?));
        let cards =
            if cards.is_empty() { &own } else { cards }.iter().map(load).collect::<Result<_>>()?;
        Ok(Self { cards })
    }

    pub(super) fn listen(&self, server: &Server) {
        server.inspect(Recordings::start);
    }

    /// A failure to advise is only printed, so that the command's exit status stands.
    pub(super) fn report(&self, server: &Server) {
        let recordings = server.inspect(Recordings::take);
        let profiles: Vec<_> = self.cards.iter().map(|card| card.1).collect();
        let advise = move || {
            profiles.iter().map(|it| recordings.advise(it)).collect::<Result<Option<Vec<_>>, _>>()
        };
        let reports =
            thread::Builder::new().spawn(advise).map_err(Into::into).and_then(signals::join);
        match reports.and_then(|reports| Ok(reports?)) {
            Ok(Some(reports)) => {
                for ((card, _), report) in self.cards.iter().zip(&reports) {
                    say(format_args!("{}", text(card, report)));
                }
                say(format_args!(
                    "the most that the cards could do for this run, each with its profile's host\n\n{}",
                    self.summary(&reports).trim_end()
                ));
            }
            Ok(None) => say(format_args!("no advice: no process posted a request to another QP")),
            Err(error) => say(format_args!("no advice: {error}")),
        }
    }

    /// A column for each card: its rate, its limit, and the gain of each piece of advice.
    fn summary(&self, reports: &[Report]) -> String {
        let row = |title: &str, cell: &dyn Fn(&Report) -> String| {
            [title.into()].into_iter().chain(reports.iter().map(cell)).collect::<Vec<String>>()
        };
        let mut rows = vec![
            [String::new()]
                .into_iter()
                .chain(self.cards.iter().map(|card| card.0.clone()))
                .collect(),
            row("M requests/s", &|report| rounded(report.now.mops)),
            row("MB/s", &|report| rounded(report.now.megabytes)),
            row("limit", &|report| report.now.limit.to_string()),
            row("rests on assumed values", &|report| {
                if report.now.assumed.is_empty() { "no" } else { "yes" }.into()
            }),
        ];
        for Advice { kind, .. } in reports.iter().flat_map(|report| &report.advice) {
            if rows.iter().all(|row| row[0] != *kind) {
                rows.push(row(kind, &|report| {
                    let advice = report.advice.iter().find(|advice| advice.kind == *kind);
                    advice.map_or("-".into(), |it| {
                        gain(&it.before, &it.after)
                            + if it.needs_the_others { " after the others" } else { "" }
                    })
                }));
            }
        }
        if reports.iter().any(|report| report.together.is_some()) {
            rows.push(row("all together", &|report| {
                let all =
                    report.together.as_ref().or(report.advice.first().map(|advice| &advice.after));
                all.map_or("-".into(), |all| gain(&report.now, all))
            }));
        }
        table(&rows)
    }
}

fn text(card: &str, Report { requests, cores, now, advice, together }: &Report) -> String {
    let mut rows = vec![
        ["PCIe a request, both ends", "reads", "writes", "bytes to card", "bytes to host"]
            .map(String::from),
    ];
    let costs = now.costs.iter().copied().filter(|cost| cost.reads + cost.writes >= NEGLIGIBLE);
    rows.extend(costs.chain([now.total()]).map(|cost| {
        let [reads, writes] = [cost.reads, cost.writes].map(|count| format!("{count:.2}"));
        let [to_device, to_host] =
            [cost.to_device, cost.to_host].map(|bytes| format!("{bytes:.1}"));
        [cost.purpose.into(), reads, writes, to_device, to_host]
    }));
    let mut text = format!(
        "on {card}, for {requests} requests from {cores} {}\n\n{}\nLimit: {}.\nRate: {} M requests/s, {} MB/s.\n",
        if *cores == 1 { "core" } else { "cores" },
        table(&rows),
        limit(now),
        rounded(now.mops),
        rounded(now.megabytes),
    );
    text += &assumptions("", &now.assumed);
    text.extend(advice.iter().map(paragraph));
    if let Some(together) = together {
        text +=
            &format!("\nAll together: {}. Limit: {}.\n", change(now, together), limit(together));
    } else if advice.is_empty() {
        text += "\nNo change that vhca knows would help.\n";
    }
    text
}

fn limit(prediction: &Prediction) -> String {
    match prediction.limit {
        Resource::Latency => "latency, since few requests are in progress at a time".into(),
        resource => format!("{resource} ({:.0}% busy)", 100.0 * prediction.busy),
    }
}

fn gain(before: &Prediction, after: &Prediction) -> String {
    format!("{:+}%", (100.0 * (after.mops / before.mops - 1.0)).round() + 0.0)
}

fn change(before: &Prediction, after: &Prediction) -> String {
    format!("{} -> {} M/s ({})", rounded(before.mops), rounded(after.mops), gain(before, after))
}

fn assumptions(indent: &str, keys: &[&str]) -> String {
    match keys {
        [] => String::new(),
        _ => format!("{indent}This rests on assumed values: {}.\n", keys.join(", ")),
    }
}

fn paragraph(advice: &Advice) -> String {
    let Advice {
        kind, action, evidence, assumed, needs_the_others, before, after, counter, ..
    } = advice;
    let worth = if advice.is_faster() { "" } else { ", but less work for PCIe" };
    let condition = if *needs_the_others { ", after the other changes" } else { "" };
    let counter = counter
        .map(|(name, before, after)| format!("; {name} {before:.2} -> {after:.2} a request"));
    format!(
        "\n* {kind}: {action}.\n  Evidence: {evidence}.\n  Predicted{condition}: {}{worth}{}.\n{}",
        change(before, after),
        counter.unwrap_or_default(),
        assumptions("  ", assumed)
    )
}
