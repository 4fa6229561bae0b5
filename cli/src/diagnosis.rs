//! `--check` and `--adversarial`, and the thread that watches a fabric for stalls and reports.

use std::{
    io::Write,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use vhca_diagnosis::Finding;
use vhca_fabric::{Diagnostics, Fabric};
use vhca_hca::{Adversary, Awkwardness};
use vhca_server::Server;

use crate::{args::tools::DiagnosisOptions, exit::Reported, files::Output, progress::say};

const WATCH_PERIOD: Duration = Duration::from_millis(400);
/// A fabric that waits for the reader of a trace does not answer.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// The options, with their file open.
pub(crate) struct DiagnosisPlan {
    options: DiagnosisOptions,
    json: Option<Output>,
}

/// The diagnosis of a running fabric.
pub(crate) struct Diagnosis {
    server: Server,
    json: Option<Output>,
    /// The thread ends when the sender is dropped, and returns the count of reports that it has printed.
    watcher: Option<(Sender<()>, JoinHandle<usize>)>,
}

impl DiagnosisPlan {
    pub(crate) fn new(options: &DiagnosisOptions) -> Result<Self> {
        let json = options.check_json.as_deref().map(Output::open).transpose()?;
        Ok(Self { options: options.clone(), json })
    }

    /// This must come before any guest starts.
    pub(crate) fn start(&mut self, server: &Server) -> Result<Diagnosis> {
        let DiagnosisOptions { check, check_ignore, adversarial, seed, .. } = &self.options;
        let checks = *check || !check_ignore.is_empty() || self.json.is_some();
        let adversary = adversarial.as_ref().map(|kinds| {
            let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
            say(format_args!("--adversarial runs with --seed {seed}"));
            Adversary::new(if kinds.is_empty() { &Awkwardness::ALL } else { kinds }, seed)
        });
        let diagnostics = Diagnostics {
            check: checks.then(|| check_ignore.clone()),
            adversary: adversary.unwrap_or_default(),
        };
        server.inspect(|fabric| fabric.diagnose(&diagnostics));
        let (sender, stop) = mpsc::channel();
        let watched = server.clone();
        let watch = move || {
            let mut printed = 0;
            while stop.recv_timeout(WATCH_PERIOD) == Err(RecvTimeoutError::Timeout) {
                watched.watch();
                printed += print_from(&watched, printed);
            }
            printed
        };
        let thread = thread::Builder::new().name("vhca-watch".into()).spawn(watch)?;
        Ok(Diagnosis {
            server: server.clone(),
            json: self.json.take(),
            watcher: Some((sender, thread)),
        })
    }
}

impl Diagnosis {
    /// Returns a line for each QP of each process, which says what it waits for.
    pub(crate) fn waits(&self) -> Vec<String> {
        let (sender, answer) = mpsc::channel();
        let server = self.server.clone();
        let ask = move || sender.send(server.update(|fabric, now| fabric.waits(now)));
        let waits = thread::Builder::new()
            .spawn(ask)
            .ok()
            .and_then(|_| answer.recv_timeout(ANSWER_TIME).ok());
        waits.iter().flatten().map(|wait| format!("{}: {wait}", wait.hca)).collect()
    }

    /// Prints the last reports and their counts, and writes the file. Fails if there is any report.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let printed = self.watcher.take().and_then(|(sender, thread)| {
            drop(sender);
            thread.join().ok()
        });
        print_from(&self.server, printed.unwrap_or_default());
        let (findings, left_out, document) = self.server.inspect(|fabric| {
            (
                findings_from(fabric, 0),
                fabric.findings().map_or(0, |all| all.left_out),
                to_json(fabric),
            )
        });
        findings.iter().for_each(|finding| say(summary(finding)));
        if left_out > 0 {
            say(format_args!("check: {left_out} further reports have been left out"));
        }
        if let Some((output, document)) = self.json.as_mut().zip(document) {
            let written = output.replace(|file| writeln!(file, "{document:#}"));
            written.with_context(|| {
                format!("cannot write the reports to {}", output.path().display())
            })?;
        }
        ensure!(findings.is_empty(), Reported(findings.len()));
        Ok(())
    }
}

/// Returns what `--check-json` holds, if the checker runs.
pub(crate) fn to_json(fabric: &Fabric) -> Option<Value> {
    fabric
        .findings()
        .map(|all| json!({ "version": 1, "reports": all.list, "left_out": all.left_out }))
}

/// Names a finding's rule and innermost lines of the program, and says how often it has been seen.
pub(crate) fn summary(Finding { rule, count, calls, .. }: &Finding) -> String {
    // Many programs post through one wrapper, whose caller tells the reports apart.
    let frames = calls.iter().take(1).flat_map(|call| call.program_frames());
    let place: String = [" in", ", from"]
        .iter()
        .zip(frames)
        .map(|(word, frame)| format!("{word} {frame}"))
        .collect();
    let times = if *count == 1 { "once".into() } else { format!("{count} times") };
    format!("check: {rule}{place}, {times}")
}

fn findings_from(fabric: &Fabric, first: usize) -> Vec<Finding> {
    fabric.findings().and_then(|all| all.list.get(first..)).unwrap_or_default().into()
}

/// Prints the findings from the index `first` on, and returns their number.
fn print_from(server: &Server, first: usize) -> usize {
    let findings = server.inspect(|fabric| findings_from(fabric, first));
    for finding in &findings {
        // One write keeps the program's own output from coming between the lines.
        say(format!("check: {finding}").replace('\n', "\nvhca: "));
    }
    findings.len()
}
