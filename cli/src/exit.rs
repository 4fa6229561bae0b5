//! vhca's exit statuses, and the errors that have one of their own.

/// An option is wrong in a way that the parser could not know of.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadOption(pub(crate) String);

/// The driver or a process has broken the hardware manual's rules, this many times.
#[derive(Debug, thiserror::Error)]
#[error("--strict has made {0} report{s}", s = if *.0 == 1 { "" } else { "s" })]
pub(crate) struct Breached(pub(crate) u64);

/// `--check` has found this many different bugs.
#[derive(Debug, thiserror::Error)]
#[error("--check has made {0} report{s}", s = if *.0 == 1 { "" } else { "s" })]
pub(crate) struct Reported(pub(crate) usize);

/// The run took longer than `--timeout` allows.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct TimedOut(pub(crate) String);

/// As `timeout` and `docker run` do, vhca keeps its own failures apart from the command's.
/// A bad option has the status that the parser gives.
pub(crate) fn status(error: &anyhow::Error) -> u8 {
    match error {
        _ if error.is::<TimedOut>() => 124,
        _ if error.is::<Breached>() => 123,
        _ if error.is::<Reported>() => 122,
        _ if error.is::<BadOption>() => 2,
        _ => 125,
    }
}
