//! `vhca experiment`: programs on the timing model, beside what real cards have done.

mod plot;

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use anyhow::{Result, bail};
use serde::{Serialize, Serializer, ser::SerializeMap};
use vhca_profile::Profile;
use vhca_timing::Error;
use vhca_timing::experiments::{
    self, Experiment, Outcome, Trial,
    published::{self, Published, Use},
};

use crate::{
    args::ExperimentOptions,
    exit::BadOption,
    host::resources,
    plot::PlotFile,
    profile,
    progress::Progress,
    signals,
    stream::print,
    table::{rounded, table},
};

/// One variant's outcome at one set of settings. Scripts depend on its fields in `--json`.
struct Point {
    trial: Trial,
    outcome: Outcome,
    published: Option<&'static Published>,
}

pub(super) fn run(options: &ExperimentOptions) -> Result<()> {
    let Some(experiment) = options.name.as_deref().and_then(Experiment::named) else {
        return print(&experiments::ALL.iter().map(describe).collect::<Vec<_>>().join("\n"));
    };
    let mut profile = profile::load(&options.profile)?;
    let mut chosen = Vec::new();
    for (key, value) in &options.set {
        let outcome = match key.contains('.') {
            true => profile.set(key, value),
            false => {
                setting(&experiment, key, value).map(|value| chosen.push((key.as_str(), value)))
            }
        };
        outcome.map_err(BadOption)?;
    }
    let plot = options.plot.as_deref().map(PlotFile::check).transpose()?;
    let points = measure(&experiment, &profile, &experiment.trials(&profile, &chosen))?;
    let title = format!("{} on {}", experiment.name, options.profile.display());
    print(&if options.json {
        serde_json::to_string_pretty(&points)? + "\n"
    } else {
        format!("{title}. {}.\n\n{}", experiment.summary, text(&points))
    })?;
    plot.map_or(Ok(()), |file| file.write(&plot::draw(&title, &points)?))
}

fn describe(experiment: &Experiment) -> String {
    let settings = experiment.settings.iter().map(|setting| {
        let range = &setting.range;
        format!("    {}={}..{}: {}\n", setting.name, range.start(), range.end(), setting.meaning)
    });
    format!("{}: {}\n{}", experiment.name, experiment.summary, settings.collect::<String>())
}

fn setting(experiment: &Experiment, key: &str, text: &str) -> Result<u32, String> {
    let Some(setting) = experiment.settings.iter().find(|setting| setting.name == key) else {
        let names: Vec<_> = experiment.settings.iter().map(|setting| setting.name).collect();
        return Err(format!(
            "{} has no setting `{key}`; it has {}, and the profile's keys, such as pcie.lanes",
            experiment.name,
            names.join(", ")
        ));
    };
    let (least, most) = setting.range.clone().into_inner();
    let value = text.parse().ok().filter(|value| setting.range.contains(value));
    value.ok_or_else(|| {
        format!("`{key}` must be a whole number from {least} to {most}, not `{text}`")
    })
}

/// Runs the trials on all cores. A signal ends the experiment at once, without waiting for the threads.
fn measure(experiment: &Experiment, profile: &Profile, trials: &[Trial]) -> Result<Vec<Point>> {
    let _progress = Progress::transient(format_args!("running {}", experiment.name));
    let next = Arc::new(AtomicUsize::new(0));
    let cores = resources::cores().min(trials.len());
    let workers = (0..cores).map(|_| {
        let experiment = *experiment;
        let profile = *profile;
        let trials = trials.to_vec();
        let next = next.clone();
        thread::Builder::new().spawn(move || {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let run = |index: usize| {
                let outcomes = experiment.run(&profile, &trials.get(index)?.settings);
                if outcomes.as_ref().is_err_and(|error| !matches!(error, Error::TooLarge(_))) {
                    // The experiment has failed, so no worker begins another trial.
                    next.store(trials.len(), Ordering::Relaxed);
                }
                Some((index, outcomes))
            };
            claims.map_while(run).collect::<Vec<_>>()
        })
    });
    let mut results = Vec::new();
    for worker in workers.collect::<Result<Vec<_>, _>>()? {
        results.extend(signals::join(worker)?);
    }
    results.sort_by_key(|result| result.0);
    let mut points = Vec::new();
    let mut limit = None;
    for (index, outcomes) in results {
        let trial = &trials[index];
        match outcomes {
            Err(Error::TooLarge(text)) => limit = Some(text),
            Err(Error::Invalid(text)) => bail!(BadOption(text.into())),
            outcomes => points.extend(outcomes?.into_iter().map(|outcome| {
                let published =
                    published::find(profile, experiment, &trial.settings, outcome.variant);
                Point { trial: trial.clone(), outcome, published }
            })),
        }
    }
    // The user has not chosen a sweep's values, so those past a limit are no reason to fail.
    match limit {
        Some(limit) if points.is_empty() => bail!(limit),
        Some(limit) => _ = writeln!(io::stderr(), "vhca: the sweep ends early, since {limit}"),
        None => {}
    }
    Ok(points)
}

fn text(points: &[Point]) -> String {
    let Some(first) = points.first() else { return String::new() };
    let has_published = points.iter().any(|point| point.published.is_some());
    let titles = columns(first, has_published).into_iter().map(|(title, _)| title.into());
    let mut rows: Vec<Vec<String>> = vec![titles.collect()];
    for point in points {
        rows.push(columns(point, has_published).into_iter().map(|(_, cell)| cell).collect());
    }
    let mut text = table(&rows);
    let has = |figure| first.outcome.figures.iter().any(|(name, _)| *name == figure);
    if has("mops") {
        let pcie = if has("dma_reads") {
            " The PCIe transactions are those of one operation."
        } else {
            ""
        };
        text += &format!("\nmops is millions of operations a second.{pcie}\n");
    }
    if points.iter().filter_map(|point| point.published).any(|it| it.used == Use::Fitted) {
        text += "* The profile is fitted to this figure.\n";
    }
    text
}

/// The title and the cell of each column in the row of `point`.
fn columns(point: &Point, has_published: bool) -> Vec<(&'static str, String)> {
    let Point { trial, outcome, published } = point;
    let mut columns = vec![("variant", outcome.variant.into())];
    columns.extend(trial.settings.0.iter().map(|&(name, value)| (name, value.to_string())));
    let (name, result) = outcome.figures[0];
    columns.push((name, rounded(result)));
    if has_published {
        let cells = published.map(|published| {
            let mark = if published.used == Use::Fitted { "*" } else { " " };
            let error = (100.0 * (result / published.value - 1.0)).round() + 0.0;
            [format!("{}{mark}", published.value), format!("{error:+}%")]
        });
        columns.extend(["published", "error"].into_iter().zip(cells.unwrap_or_default()));
    }
    for &(name, value) in &outcome.figures[1..] {
        let decimals = if name == "receives" { 0 } else { 2 };
        columns.push((name, format!("{value:.decimals$}")));
    }
    columns.extend(outcome.limit.map(|limit| ("limit", limit.to_string())));
    columns
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("variant", self.outcome.variant)?;
        for (name, value) in &self.trial.settings.0 {
            map.serialize_entry(name, value)?;
        }
        for (name, value) in &self.outcome.figures {
            map.serialize_entry(name, value)?;
        }
        if let Some(limit) = self.outcome.limit {
            map.serialize_entry("limit", limit.name())?;
        }
        if let Some(published) = self.published {
            map.serialize_entry("published", &published.value)?;
            map.serialize_entry("fitted", &(published.used == Use::Fitted))?;
        }
        map.end()
    }
}
