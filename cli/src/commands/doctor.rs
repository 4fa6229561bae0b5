//! `vhca doctor`: what is there and what is missing. It changes nothing.

use std::fmt::Write;

use anyhow::Result;

use super::print;
use crate::{
    cache::Cache,
    credentials::redact,
    host::{
        accel::{self, Accel},
        needs::{self, Missing},
        resources,
    },
    setup::{Setup, Step},
};

/// Returns 1 if the host lacks something, and otherwise 0.
pub(super) fn run(cache: &Cache, wanted: Option<Accel>) -> Result<u8> {
    let setup = Setup::new(cache, None);
    let missing = Missing::find(setup.record(Step::Root).is_none());
    let problem = if missing.is_empty() {
        needs::check_namespaces().err().map(|error| error.to_string())
    } else {
        Some(missing.advice())
    };
    let accelerator = match (Accel::choose(wanted), accel::why_not_kvm()) {
        (Err(error), _) => error.to_string(),
        (Ok(accel), None) => accel.name().into(),
        (Ok(accel), Some(reason)) => format!("{}, because {reason}", accel.name()),
    };
    let mut facts = vec![
        ("host", problem.clone().unwrap_or("has the tools and the rights".into())),
        ("accelerator", accelerator),
        ("memory", format!("{} available", resources::available_memory()?)),
        (
            "cache",
            format!(
                "{}, with {} free",
                cache.folder().display(),
                resources::available_disk(cache.folder())?
            ),
        ),
    ];
    for step in Step::ALL {
        let state = setup
            .record(step)
            .map(|record| format!("ready: {}", redact(record.trim()).replace('\n', ", ")));
        facts.push((step.name(), state.unwrap_or("to be set up".into())));
    }
    let mut report = String::new();
    for (name, fact) in facts {
        writeln!(report, "{name:<12} {fact}")?;
    }
    print(&report)?;
    Ok(problem.is_some().into())
}
