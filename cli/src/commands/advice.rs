//! The report of `vhca run --advise`.

use std::thread;

use anyhow::Result;
use vhca_profile::Profile;
use vhca_server::Server;
use vhca_timing::{
    advice::{Advice, Prediction, Recordings, Report},
    model::Resource,
};

use crate::{
    args::DeviceOptions,
    profile::USUAL_CARD,
    progress::say,
    signals,
    table::{rounded, table},
};

/// A purpose with fewer transactions for each request has no row of its own.
const NEGLIGIBLE: f64 = 0.005;

pub(super) struct Adviser {
    card: String,
    profile: Profile,
}

impl Adviser {
    pub(super) fn new(options: &DeviceOptions) -> Result<Self> {
        let card =
            options.profile.as_ref().map_or(USUAL_CARD.into(), |path| path.display().to_string());
        Ok(Self { card, profile: options.profile_or(USUAL_CARD)? })
    }

    pub(super) fn listen(&self, server: &Server) {
        server.inspect(Recordings::start);
    }

    /// A failure to advise is only printed, so that the command's exit status stands.
    pub(super) fn report(&self, server: &Server) {
        let recordings = server.inspect(Recordings::take);
        let profile = self.profile;
        let worker = thread::Builder::new().spawn(move || recordings.advise(&profile));
        let report = worker.map_err(Into::into).and_then(signals::join);
        match report.and_then(|report| Ok(report?)) {
            Ok(Some(report)) => say(format_args!("{}", self.text(&report).trim_end())),
            Ok(None) => say(format_args!("no advice: no process posted a request to another QP")),
            Err(error) => say(format_args!("no advice: {error}")),
        }
    }

    fn text(&self, Report { requests, cores, now, advice, together }: &Report) -> String {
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
            "on {}, for {requests} requests from {cores} {}\n\n{}\nLimit: {}.\nRate: {} M requests/s, {} MB/s.\n",
            self.card,
            if *cores == 1 { "core" } else { "cores" },
            table(&rows),
            limit(now),
            rounded(now.mops),
            rounded(now.megabytes),
        );
        text.extend(advice.iter().map(paragraph));
        if let Some(together) = together {
            text += &format!(
                "\nAll together: {}. Limit: {}.\n",
                change(now, together),
                limit(together)
            );
        } else if advice.is_empty() {
            text += "\nNo change that vhca knows would help.\n";
        }
        text
    }
}

fn limit(prediction: &Prediction) -> String {
    match prediction.limit {
        Resource::Latency => "latency, since few requests are in progress at a time".into(),
        resource => format!("{resource} ({:.0}% busy)", 100.0 * prediction.busy),
    }
}

fn change(before: &Prediction, after: &Prediction) -> String {
    let percent = (100.0 * (after.mops / before.mops - 1.0)).round() + 0.0;
    format!("{} -> {} M/s ({percent:+}%)", rounded(before.mops), rounded(after.mops))
}

fn paragraph(advice: &Advice) -> String {
    let Advice { kind, action, evidence, needs_the_others, before, after, counter } = advice;
    let worth = if advice.is_faster() { "" } else { ", but less work for PCIe" };
    let condition = if *needs_the_others { ", after the other changes" } else { "" };
    let counter = counter
        .map(|(name, before, after)| format!("; {name} {before:.2} -> {after:.2} a request"));
    format!(
        "\n* {kind}: {action}.\n  Evidence: {evidence}.\n  Predicted{condition}: {}{worth}{}.\n",
        change(before, after),
        counter.unwrap_or_default()
    )
}
