//! The command of `vhca run`, from its start to its end by a time-out or a signal.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rustix::process::Signal;

use super::{Cluster, agent::Answer, session::Session};
use crate::{
    files::limit_patience,
    process::TimedOut,
    progress::say,
    signals::{self, Interrupted},
};

/// The time that a command gets after a signal, to write its report and end.
const GRACE: Duration = Duration::from_secs(10);

impl Cluster {
    /// Runs the command given at the boot on node0, and returns its exit status.
    pub(super) fn run_command(&mut self) -> Result<u8> {
        let mut session = Session::start(&self.login(), 0, &["vhca_run".into()])?;
        let outcome = self.wait_within(self.plan.options.timeout, || session.ended());
        let signal = match &outcome {
            Ok(status) => return self.confirm(*status),
            Err(error) => match error.downcast_ref() {
                Some(&Interrupted(number)) if i32::from(number) != Signal::XCPU.as_raw() => {
                    number.into()
                }
                _ => Signal::TERM.as_raw(),
            },
        };
        limit_patience(Duration::ZERO);
        if let Some(error) = self.stop_command(&mut session, signal).err()
            && !error.is::<Interrupted>()
        {
            say(format_args!("{error:#}"));
        }
        outcome
    }

    /// Tends the cluster until `ended` gives a status, a signal comes, or `timeout` passes.
    pub(super) fn wait_within(
        &mut self,
        timeout: Option<Duration>,
        mut ended: impl FnMut() -> Result<Option<u8>>,
    ) -> Result<u8> {
        let start = Instant::now();
        signals::wait_for(|| {
            self.tend()?;
            if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
                let problem = format!("timed out after {}", humantime::format_duration(timeout));
                bail!(TimedOut(self.nodes[0].report(&problem)));
            }
            ended()
        })
    }

    /// ssh ends with 255 or by a signal if it fails itself, so node0 must confirm such a status.
    fn confirm(&mut self, status: u8) -> Result<u8> {
        if status <= 128 {
            return Ok(status);
        }
        self.nodes[0].ask("status");
        let answer = signals::wait_for(|| {
            self.tend()?;
            let node = &mut self.nodes[0];
            Ok(node.answer().map(Some).or((node.silence() > GRACE).then_some(None)))
        })?;
        if answer != Some(Answer::Ended(status)) {
            let problem =
                format!("lost the command's ssh session, which ended with status {status}");
            bail!(self.nodes[0].report(&problem));
        }
        Ok(status)
    }

    /// Gives the command a signal, and waits a while for its end and its last output.
    fn stop_command(&mut self, session: &mut Session, signal: i32) -> Result<()> {
        let node = &mut self.nodes[0];
        node.ask(&format!("signal {signal}"));
        signals::wait_for_clean_up(|| {
            // The failure of a node has been reported already.
            let is_over = node.check().is_err() || node.answer() == Some(Answer::NoCommand);
            if is_over || session.ended()?.is_some() {
                return Ok(Some(()));
            }
            if node.silence() < GRACE {
                return Ok(None);
            }
            Err(anyhow!("the command has not ended {} s after signal {signal}", GRACE.as_secs()))
        })
    }
}
