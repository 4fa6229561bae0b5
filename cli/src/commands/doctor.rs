//! `vhca doctor`: what is there and what is missing. The command changes nothing.

use anyhow::Result;
use serde_json::{Map, json};

use crate::{
    cache::Cache,
    credentials::redact,
    host::{
        accel::{self, Accel},
        distribution,
        namespaces::why_no_namespaces,
        needs::{Missing, Task},
        resources,
    },
    setup::{Goal, Setup, Step},
    stream::print,
};

/// Returns 1 if the host lacks something that a run needs, and otherwise 0.
pub(super) fn run(cache: &Cache, wanted: Option<Accel>, as_json: bool) -> Result<u8> {
    let setup = Setup::new(cache, None);
    let no_namespaces = why_no_namespaces();
    let problem = setup.next_task(Goal::Run).and_then(|task| match Missing::find(task) {
        missing if !missing.is_empty() => Some(missing.advice()),
        _ if task != Task::Download && no_namespaces.is_some() => {
            Some("cannot set up from a mirror, which needs the sandbox".into())
        }
        _ => None,
    });
    let host = match &problem {
        Some(problem) => format!("{problem}\n`vhca setup --import FILE` needs none of that."),
        None => "has the tools and the rights".into(),
    };
    let has_sandbox = no_namespaces.is_none();
    let sandbox = no_namespaces.map_or("bubblewrap".into(), |reason| {
        format!(
            "only QEMU's own, so packages cannot be added and drivers not built, because {reason}"
        )
    });
    let accelerator = match (Accel::choose(wanted), accel::why_not_kvm()) {
        (Err(error), _) => error.to_string(),
        (Ok(accel), None) => accel.name().into(),
        (Ok(accel), Some(reason)) => format!("{}, because {reason}", accel.name()),
    };
    let disk = resources::available_disk(cache.folder())?;
    let mut facts = vec![
        ("system", distribution::name()),
        ("host", host),
        ("sandbox", sandbox),
        ("accelerator", accelerator),
        ("memory", format!("{} available", resources::available_memory()?)),
        ("cache", format!("{}, with {disk} free", cache.folder().display())),
    ];
    facts.extend(
        setup.next_archive().map(|archive| ("archive", redact(&archive.to_string_lossy()))),
    );
    let mut pending = setup.pending(Goal::Run);
    if setup.next_archive().is_some() {
        pending.retain(|step| !matches!(step, Step::Tools | Step::Kernel));
    }
    for step in Step::ALL {
        let state = match setup.record(step) {
            Some(record) => {
                let record = record.trim().replace(['=', '"'], "");
                format!("ready: {}", record.replace("  ", " ").replace('\n', ", "))
            }
            None if pending.contains(&step) => "to be set up".into(),
            None => "needed only to build a driver or a provider".into(),
        };
        facts.push((step.name(), state));
    }
    let report = if as_json {
        let facts: Map<_, _> =
            facts.into_iter().map(|(name, it)| (name.into(), it.into())).collect();
        let report = json!({
            "can_run": problem.is_none(),
            "is_set_up": pending.is_empty(),
            "has_sandbox": has_sandbox,
            "accelerator": Accel::choose(wanted).ok().map(|accel| accel.name().to_lowercase()),
            "cache": cache.folder().to_string_lossy(),
            "facts": facts,
        });
        format!("{report:#}\n")
    } else {
        let indent = format!("\n{:13}", "");
        facts
            .iter()
            .map(|(name, it)| format!("{name:<12} {}\n", it.replace('\n', &indent)))
            .collect()
    };
    print(&report)?;
    Ok(problem.is_some().into())
}
