//! vhca's own messages. They go to standard error, with a spinner only on a terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::stream::Stderr;

/// How often a long step says that it is still at work, where there is no spinner.
const HEARTBEAT: Duration = Duration::from_secs(30);

pub(crate) fn say(message: impl Display) {
    // With standard error closed there is nobody left to tell.
    Stderr.write_all(format!("vhca: {message}\n").as_bytes()).ok();
}

/// A step that is under way. Dropping it clears its spinner.
pub(crate) struct Progress {
    pub(crate) title: String,
    spinner: Option<ProgressBar>,
    start: Instant,
    beats: u32,
}

impl Progress {
    /// Announces a step that logs should show too.
    pub(crate) fn start(title: impl Display) -> Self {
        let progress = Self::transient(title);
        if progress.spinner.is_none() {
            say(format_args!("{} ...", progress.title));
        }
        progress
    }

    /// Announces a routine step, on a terminal only.
    pub(crate) fn transient(title: impl Display) -> Self {
        let title = title.to_string();
        let spinner = io::stderr().is_terminal().then(|| {
            let style =
                ProgressStyle::with_template("{spinner} {prefix} [{elapsed}] {wide_msg:.dim}");
            let spinner = ProgressBar::new_spinner().with_prefix(title.clone());
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(200));
            spinner
        });
        Self { spinner, ..Self::unannounced(title) }
    }

    /// Begins a step silently, because another step has the terminal's line.
    pub(crate) fn unannounced(title: impl Display) -> Self {
        Self { title: title.to_string(), spinner: None, start: Instant::now(), beats: 0 }
    }

    /// Shows what the step is doing now.
    pub(crate) fn update(&mut self, detail: impl FnOnce() -> String) {
        if let Some(spinner) = &self.spinner {
            spinner.set_message(detail());
        } else if self.start.elapsed() > HEARTBEAT * (self.beats + 1) {
            self.beats += 1;
            say(format_args!("{}: {} s so far", self.title, self.start.elapsed().as_secs()));
        }
    }

    pub(crate) fn finish(self) {
        drop(self.spinner);
        say(format_args!("{}: done in {} s", self.title, self.start.elapsed().as_secs()));
    }
}
