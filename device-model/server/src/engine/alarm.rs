//! What ends the sleep of the engine's first thread: the server's other threads, and the guests' kicks.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

pub(crate) struct Alarm(OwnedFd);

impl Alarm {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(super) fn ring(&self) {
        // An eventfd that is full has rung already.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets that the alarm has rung.
    pub(super) fn reset(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Returns once the alarm has rung, or after `longest`. A signal ends the wait too.
    pub(super) fn wait(&self, longest: Option<Duration>) {
        let timeout = longest.and_then(|time| Timespec::try_from(time).ok());
        _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref());
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
