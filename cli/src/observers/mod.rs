//! The files of `--capture` and `--trace`. Each is written by a thread of its own, and the devices
//! wait for that if they must, so nothing is left out.

mod capture;
mod describe;
mod follow;
mod perfetto;
mod steps;
mod trace;

use std::{
    io,
    path::{Path, PathBuf},
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

pub(crate) use self::{capture::capture, trace::trace};
use crate::files::{Output, Writer};

const BACKLOG: usize = 16 * 1024;
/// After this long with nothing to write, a file is brought up to date.
const PAUSE: Duration = Duration::from_millis(100);

/// Empties `output`. The writer outlives it, and keeps its lock.
fn begin(mut output: Output) -> Result<Writer> {
    output.begin().with_context(|| cannot_write(output.path()))
}

/// What turns items into a file's contents.
trait Sink: Send + 'static {
    type Item: Send;

    fn write(&mut self, item: Self::Item) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()> {
        self.flush()
    }
}

/// A thread that writes. Dropping this completes its files too, but says nothing of a failure.
pub(crate) struct Observer(Option<Box<dyn FnOnce() -> Result<()>>>);

impl Observer {
    /// Starts a thread for `sink`, which writes `name`. `None` on the channel ends it.
    fn start<S: Sink>(sink: S, name: PathBuf) -> Result<(Self, SyncSender<Option<S::Item>>)> {
        let (sender, items) = mpsc::sync_channel(BACKLOG);
        let thread = thread::Builder::new()
            .name("vhca-observer".into())
            .spawn(move || drain(sink, &items))?;
        let own = sender.clone();
        let finish = move || {
            own.send(None).ok();
            let outcome = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            outcome.with_context(|| cannot_write(&name))
        };
        Ok((Self(Some(Box::new(finish))), sender))
    }

    /// Writes all that is left.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |finish| finish())
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.finish().ok();
    }
}

fn drain<S: Sink>(mut sink: S, items: &Receiver<Option<S::Item>>) -> io::Result<()> {
    loop {
        let item = match items.recv_timeout(PAUSE) {
            Err(RecvTimeoutError::Timeout) => sink.flush().map(|()| items.recv().ok())?,
            item => item.ok(),
        };
        match item.flatten() {
            Some(item) => sink.write(item)?,
            None => return sink.finish(),
        }
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
