//! The handling of SIGINT, SIGTERM and the other signals that end vhca.
//!
//! Where there is something to finish, such as a guest's command or a trace, the signal becomes an
//! error and vhca cleans up on its way out. Anywhere else the signal ends vhca, even in a blocking call.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use signal_hook::{
    consts::{SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGXCPU, SIGXFSZ},
    iterator::Signals,
};

/// Signals this close together count as one, since `timeout` signals both its child and its group.
const DUPLICATE_GAP: Duration = Duration::from_millis(500);
/// How long vhca may take to return from `main` when it has nothing to finish.
const UNWINDING: Duration = Duration::from_millis(300);
/// How long vhca may still take to complete its files after a second signal.
const HURRIED_END: Duration = Duration::from_secs(5);

static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static WAS_STOPPED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static IS_REPEATED: AtomicBool = AtomicBool::new(false);
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

/// vhca was asked to stop by this signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub(crate) struct Interrupted(pub(crate) u8);

/// While a deferral exists, a signal waits for [`check`] and does not end the process.
pub(crate) struct Deferral(());

impl Deferral {
    pub(crate) fn new() -> Self {
        DEFERRALS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Counts real time, less that in which vhca was stopped. Only one stopwatch may run at a time.
pub(crate) struct Stopwatch {
    last_reading: Instant,
    elapsed: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { last_reading: Instant::now(), elapsed: Duration::ZERO }
    }

    pub(crate) fn elapsed(&mut self) -> Duration {
        let gap = std::mem::replace(&mut self.last_reading, Instant::now()).elapsed();
        if gap > DUPLICATE_GAP {
            // Another thread may be running the handler of SIGCONT.
            thread::sleep(DUPLICATE_GAP / 10);
        }
        if !WAS_STOPPED.swap(false, Ordering::SeqCst) {
            self.elapsed += gap;
        }
        self.elapsed
    }
}

pub(crate) fn catch() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let under_nohup = ignored.unwrap_or(0) & (1 << (SIGHUP - 1)) != 0;
    let mut wanted = vec![SIGINT, SIGTERM, SIGXCPU];
    wanted.extend((!under_nohup).then_some(SIGHUP));
    for &signal in &wanted {
        signal_hook::flag::register_usize(signal, Arc::clone(&CAUGHT), signal as usize)?;
    }
    // A write past `ulimit -f` then fails with EFBIG, and the error names the file.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    signal_hook::flag::register(SIGCONT, Arc::clone(&WAS_STOPPED))?;
    let signals = Signals::new(wanted)?;
    thread::Builder::new().name("vhca-signals".into()).spawn(|| enforce(signals))?;
    Ok(())
}

/// Ends the process after a signal, unless it is cleaning up.
fn enforce(mut signals: Signals) {
    let Some(signal) = signals.forever().next() else { return };
    let first = Instant::now();
    let mut deadline = first + UNWINDING;
    while Instant::now() < deadline {
        thread::sleep(UNWINDING / 10);
        let is_repeat = signals.pending().count() > 0 && first.elapsed() > DUPLICATE_GAP;
        if is_repeat && !IS_REPEATED.swap(true, Ordering::SeqCst) {
            deadline = Instant::now() + HURRIED_END;
        } else if DEFERRALS.load(Ordering::SeqCst) > 0 && !IS_REPEATED.load(Ordering::SeqCst) {
            deadline = Instant::now() + UNWINDING;
        }
    }
    // The sandboxes die with vhca, and the cleanup guards remove its sockets and folders.
    signal_hook::low_level::exit(128 + signal);
}

/// Fails if a signal has come.
pub(crate) fn check() -> Result<()> {
    match CAUGHT.load(Ordering::SeqCst) {
        0 => Ok(()),
        signal => Err(Interrupted(signal as u8).into()),
    }
}

/// Calls `attempt` until it gives a value or an error, or a signal comes.
pub(crate) fn wait_for<T>(attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(attempt, check)
}

/// Like [`wait_for`], for a step of the clean-up, which only a second signal cuts short.
pub(crate) fn wait_for_clean_up<T>(attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    poll(attempt, || if IS_REPEATED.load(Ordering::SeqCst) { check() } else { Ok(()) })
}

/// The pauses grow, so a short wait ends promptly and a long one costs next to nothing.
fn poll<T>(
    mut attempt: impl FnMut() -> Result<Option<T>>,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(50);
    let _deferral = Deferral::new();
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
