//! The `vhca` command: set-up, VMs and reports.

mod args;
mod assets;
mod cache;
mod cluster;
mod commands;
mod control;
mod credentials;
mod device;
mod diagnosis;
mod exit;
mod files;
mod host;
mod hosts;
mod key;
mod named;
mod observers;
mod plot;
mod power;
mod process;
mod profile;
mod progress;
mod sandbox;
mod setup;
mod signals;
mod stats;
mod stream;
mod table;
mod topology;

use std::process::ExitCode;

use clap::Parser;

use crate::{args::Cli, signals::Interrupted};

fn main() -> ExitCode {
    let cli = Cli::parse();
    host::needs::set_consent(cli.yes);
    tracing_subscriber::fmt()
        .with_writer(|| stream::Stderr)
        // The report of a failed write would go to standard error too, and panic there.
        .log_internal_errors(false)
        .with_max_level(cli.command.log_level())
        .without_time()
        .with_target(false)
        .init();
    let outcome = signals::catch()
        .and_then(|()| process::adopt_orphans())
        .and_then(|()| commands::dispatch(cli.command));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if let Some(Interrupted(signal)) = error.downcast_ref() {
            // A shell reports this status for a process that the signal has killed.
            return 128 + signal;
        }
        progress::say(format_args!("{error:#}"));
        exit::status(&error)
    }))
}
