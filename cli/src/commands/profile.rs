//! `vhca profile`: fitting a profile to perftest's output, and predicting that output.

use std::{
    io::{self, Write},
    path::Path,
    thread,
};

use anyhow::{Context, Result};
use vhca_profile::{KEYS, Profile, SHIPPED};
use vhca_timing::perftest::{self, Fit, Kind, MAX_OUTPUT_BYTES, Reading};

use crate::{
    args::{FitOptions, ProfileCommand},
    files::{self, Output},
    profile,
    progress::Progress,
    signals,
    stream::print,
    table::{rounded, table},
};

/// The shipped profiles are nearer than this to every published figure.
const POOR_FIT_PERCENT: f64 = 20.0;

pub(super) fn run(command: ProfileCommand) -> Result<()> {
    match command {
        ProfileCommand::Fit(options) => fit(&options),
        ProfileCommand::Perftest { profile } => {
            let profile = profile::load(&profile)?;
            print(&signals::join(
                thread::Builder::new().spawn(move || perftest::print(&profile))?,
            )??)
        }
    }
}

fn fit(FitOptions { files, base, output }: &FitOptions) -> Result<()> {
    let readings = files.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?.concat();
    let output = output.as_deref().map(Output::open).transpose()?;
    let names = SHIPPED.into_iter().map(|(name, _)| name);
    let (names, bases): (Vec<_>, Vec<_>) = names
        .filter(|name| base.as_deref().is_none_or(|base| base == *name))
        .filter_map(|name| Some((name, Profile::named(name)?)))
        .unzip();
    let fit = {
        let _progress = Progress::transient(format_args!("fitting {} results", readings.len()));
        let readings = readings.clone();
        signals::join(thread::Builder::new().spawn(move || perftest::fit(&readings, &bases))?)??
    };
    let (text, errors) = (file(names[fit.base], &fit.profile), errors(&readings, &fit));
    let Some(mut output) = output else {
        _ = io::stderr().write_all(errors.as_bytes());
        return print(&text);
    };
    let written = output.replace(|file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write the profile to {}", output.path().display()))?;
    print(&errors)
}

fn read(path: &Path) -> Result<Vec<Reading>> {
    let is_input = path == Path::new("-");
    let name = if is_input { "standard input".into() } else { path.display().to_string() };
    let bytes =
        files::read_up_to(if is_input { Path::new("/dev/stdin") } else { path }, MAX_OUTPUT_BYTES);
    perftest::parse(&bytes.with_context(|| format!("cannot read {name}"))?).context(name)
}

/// The profile's file. It has every key, so that a later change to its base leaves it as it is.
fn file(base: &str, profile: &Profile) -> String {
    let mut text = "# Made by `vhca profile fit`.\nversion = 1\n".to_owned();
    let mut current = "";
    for key in KEYS {
        let (table, name) = key.name.split_once('.').unwrap_or_default();
        if std::mem::replace(&mut current, table) != table {
            text += &format!("\n[{table}]\n");
        }
        let is_assumed = profile.is_assumed(key.name) || table == "limits";
        let mark = if is_assumed { format!("assumed: as for {base}") } else { "fitted".into() };
        text += &format!("{name} = {} # {mark}\n", key.text(profile));
    }
    text
}

fn errors(readings: &[Reading], fit: &Fit) -> String {
    let mut rows = vec![
        ["test", "link", "mtu", "qps", "bytes", "measured", "profile", "unit", "error"]
            .map(String::from),
    ];
    let mut errors = Vec::new();
    for (Reading { test, bytes, value }, predicted) in readings.iter().zip(&fit.predictions) {
        let gbps = f64::from(*bytes) * 8e-3;
        let (suffix, unit, scale) = match test.kind {
            Kind::Latency => ("lat", "µs", 1.0),
            Kind::Bandwidth => ("bw", "Gb/s", gbps),
            Kind::Bidirectional => ("bw -b", "Gb/s", gbps),
        };
        let error = 100.0 * (predicted / value - 1.0);
        errors.push(error.abs());
        rows.push([
            format!("ib_{:?}_{suffix}", test.verb).to_lowercase(),
            if test.is_roce { "roce" } else { "ib" }.into(),
            test.mtu.bytes().to_string(),
            test.qps.to_string(),
            bytes.to_string(),
            rounded(value * scale),
            rounded(predicted * scale),
            unit.into(),
            format!("{:+.1}%", (10.0 * error).round() / 10.0 + 0.0),
        ]);
    }
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    let worst = errors.into_iter().fold(0.0, f64::max);
    let doubt = if mean > POOR_FIT_PERCENT {
        " The model cannot explain these results, so do not trust this profile. Were they all from one pair of real cards?"
    } else {
        ""
    };
    format!("{}\nThe mean error is {mean:.1}%, and the worst {worst:.1}%.{doubt}\n", table(&rows))
}
