//! The command of `vhca run`, from its start to its end by a time-out or a signal.

use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::Signal;

use super::{
    Cluster,
    login::{GRACE, Session},
    node::{Answer, Node},
};
use crate::{
    exit::TimedOut,
    progress::say,
    signals::{self, Interrupted, Stopwatch},
    stream::limit_write_timeout,
};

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
        self.release_nodes();
        match stop_command(&mut self.nodes[0], &mut session, signal) {
            Ok(Some(status)) if outcome.as_ref().is_err_and(|error| error.is::<TimedOut>()) => {
                return self.confirm(status);
            }
            Err(error) if !error.is::<Interrupted>() => say(format_args!("{error:#}")),
            _ => {}
        }
        limit_write_timeout(Duration::ZERO);
        outcome
    }

    /// Checks the cluster until `ended` gives a status, a signal comes, or `timeout` passes.
    pub(super) fn wait_within(
        &mut self,
        timeout: Option<Duration>,
        mut ended: impl FnMut() -> Result<Option<u8>>,
    ) -> Result<u8> {
        let mut start = Stopwatch::start();
        signals::wait_for(|| {
            self.check()?;
            if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
                let problem = format!("timed out after {}", humantime::format_duration(timeout));
                bail!(TimedOut(self.nodes[0].report(&problem) + &self.describe_waits()));
            }
            ended()
        })
    }

    /// ssh ends with 255 or by a signal if it fails itself, so node0 must confirm such a status.
    fn confirm(&mut self, status: u8) -> Result<u8> {
        if status <= 128 {
            return Ok(status);
        }
        let answer = request(&mut self.nodes[0], "status")?;
        if answer != Some(Answer::Ended(status)) {
            self.check()?;
            let problem =
                format!("lost the command's ssh session, which ended with status {status}");
            bail!(self.nodes[0].report(&problem));
        }
        Ok(status)
    }
}

/// Asks the node's init. No answer comes if the node has hung or failed.
fn request(node: &mut Node, request: &str) -> Result<Option<Answer>> {
    node.ask(request);
    signals::wait_for_clean_up(|| {
        let is_over = node.check().is_err() || node.answer.is_some() || node.silence() > GRACE;
        Ok(is_over.then_some(node.answer))
    })
}

/// Gives the command a signal, and waits a while for its end and its last output. Returns the status if
/// the command had ended by itself, and only its output was still on the way.
fn stop_command(node: &mut Node, session: &mut Session, signal: i32) -> Result<Option<u8>> {
    match request(node, &format!("signal {signal}"))? {
        Some(Answer::Ended(_)) => return await_session(node, session, true),
        Some(Answer::Running) => limit_write_timeout(Duration::ZERO),
        _ => return Ok(None),
    }
    if await_session(node, session, false)?.is_none() {
        match request(node, "status")? {
            Some(Answer::Ended(_)) => _ = await_session(node, session, true)?,
            Some(_) => {
                bail!("the command has not ended {} s after signal {signal}", GRACE.as_secs())
            }
            None => {}
        }
    }
    Ok(None)
}

/// Waits for the session's end for the grace period, which with `follows_output` begins again
/// whenever output has been passed on.
fn await_session(
    node: &mut Node,
    session: &mut Session,
    follows_output: bool,
) -> Result<Option<u8>> {
    let mut since = node.time();
    let mut relayed = session.relayed();
    signals::wait_for_clean_up(|| {
        if follows_output && std::mem::replace(&mut relayed, session.relayed()) != relayed {
            since = node.time();
        }
        let status = session.ended()?;
        // The failure of a node is reported elsewhere.
        let is_over = status.is_some() || node.check().is_err() || node.time() - since > GRACE;
        Ok(is_over.then_some(status))
    })
}
