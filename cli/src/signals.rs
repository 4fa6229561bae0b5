//! Ctrl-C and its kin become an error, so that everything is cleaned up on the way out.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// vhca was asked to stop by this signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub(crate) struct Interrupted(u8);

impl Interrupted {
    /// What a shell reports for a process that the signal killed.
    pub(crate) fn exit_status(&self) -> u8 {
        128 + self.0
    }
}

pub(crate) fn catch() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let under_nohup = signal == SIGHUP && ignored.unwrap_or(0) & (1 << (SIGHUP - 1)) != 0;
        if !under_nohup {
            signal_hook::flag::register_usize(signal, Arc::clone(&CAUGHT), signal as usize)?;
        }
    }
    Ok(())
}

/// Fails if a signal has come.
pub(crate) fn check() -> Result<()> {
    match CAUGHT.load(Ordering::SeqCst) {
        0 => Ok(()),
        signal => Err(Interrupted(signal as u8).into()),
    }
}

/// Calls `attempt` until it gives a value or an error, or a signal comes. The pauses grow, so a
/// short wait ends promptly and a long one costs next to nothing.
pub(crate) fn wait_for<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(50);
    let mut pause = Duration::from_millis(2);
    loop {
        let outcome = attempt();
        // A child that Ctrl-C has ended is no failure of its own.
        check()?;
        if let Some(value) = outcome? {
            return Ok(value);
        }
        thread::sleep(pause);
        pause = (pause + pause / 8).min(LONGEST_PAUSE);
    }
}

/// Waits for a thread's value, or for a signal.
pub(crate) fn join<T>(thread: thread::JoinHandle<T>) -> Result<T> {
    wait_for(|| Ok(thread.is_finished().then_some(())))?;
    thread.join().map_err(|panic| std::panic::resume_unwind(panic))
}
