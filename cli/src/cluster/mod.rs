//! A running cluster: the device model in this process, and a QEMU for each node.

mod boot;
mod checkpoint;
mod clock;
mod command;
pub(crate) mod debugger;
pub(crate) mod file_servers;
pub(crate) mod folder;
mod forwards;
mod guest_files;
pub(crate) mod login;
mod network;
mod node;
mod opensm;
mod plan;
mod qemu;
pub(crate) mod reload;
mod restarts;
mod shares;
mod waits;

use std::{
    ffi::OsString,
    fs::{self, File},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use vhca_fabric::{Lan, Phase};
use vhca_server::Server;

use self::{
    folder::RunFolder,
    login::Login,
    node::{Answer, FaultPort, Node},
};
pub(crate) use self::{login::Session, plan::Plan, shares::Shares};
use crate::{
    device::Device,
    exit::TimedOut,
    host::accel::{Accel, KvmFailed},
    hosts,
    power::Power,
    process::{Process, exit_code},
    progress::{Progress, say},
    signals::{self, Stopwatch},
};

/// Another host may take this long to start, or be silent for this long during its boot.
const HOST_TIMEOUT: Duration = Duration::from_secs(600);
/// A node that is shutting down says every second that it is still at work.
const SHUTDOWN_SILENCE: Duration = Duration::from_secs(20);

/// Dropping a cluster ends the nodes, and then removes their folder.
pub(crate) struct Cluster {
    /// This host's nodes that have power, in order.
    nodes: Vec<Node>,
    power: Power,
    device: Device,
    folder: RunFolder,
    plan: Plan,
    has_command: bool,
}

impl Cluster {
    /// Boots the nodes and waits until all are ready. `command` is what [`Cluster::run`] will run.
    pub(crate) fn boot(mut plan: Plan, command: &[OsString]) -> Result<Self> {
        let mut progress = Progress::transient(format_args!("booting with {}", plan.accel.name()));
        let folder = RunFolder::create()?;
        guest_files::write(&plan, &folder, command)?;
        let sockets = (0..plan.device.topology.local_hcas().count())
            .map(|hca| folder.listen(&format!("hca{hca}")))
            .collect::<Result<_>>()?;
        let power = Power::new(!plan.is_kept);
        let device =
            plan.device.start(plan.options.sm.addressing(), sockets, Some(power.clone()))?;
        let server = plan.options.server.is_empty().then(|| device.server.clone());
        let port = FaultPort { server, power: power.clone() };
        for node in plan.device.topology.own_nodes() {
            port.clone().serve(folder.listen(&format!("node{node}.faults"))?)?;
        }
        device.server.serve_kicks(folder.listen("kicks")?)?;
        device.server.serve_ethernet(Lan::Management, folder.listen(network::MANAGEMENT)?)?;
        if plan.is_ethernet() {
            device.server.serve_ethernet(Lan::Data, folder.listen(network::DATA)?)?;
        }
        let mut cluster = Self {
            nodes: Vec::new(),
            power,
            device,
            folder,
            plan,
            has_command: !command.is_empty(),
        };
        let outcome = cluster.start_nodes(&mut progress);
        let may_fall_back = cluster.plan.options.machine.accel.is_none();
        match outcome.as_ref().err().and_then(|error| error.downcast_ref::<KvmFailed>()) {
            Some(failure) if may_fall_back => {
                drop(progress);
                say(format_args!("{failure}; using TCG, which is slower"));
                cluster.plan.accel = Accel::Tcg;
                cluster.start_nodes(&mut Progress::transient("booting with TCG"))?;
            }
            _ => outcome?,
        }
        for (forward, listener) in cluster.plan.listeners.drain(..) {
            forwards::serve(forward, listener, cluster.folder.path())?;
        }
        cluster.device.server.update(|fabric, _| fabric.set_phase(Phase::Ready));
        Ok(cluster)
    }

    /// Starts this host's nodes, from a checkpoint if they can use one, and waits until they are ready.
    fn start_nodes(&mut self, progress: &mut Progress) -> Result<()> {
        let checkpoint = checkpoint::find(&self.plan, &self.folder)?;
        let outcome = self.start_nodes_from(checkpoint.as_deref(), progress);
        let is_damaged = outcome.is_err() && self.nodes.iter().any(Node::has_failed_to_resume);
        let Some(checkpoint) = checkpoint.filter(|_| is_damaged) else { return outcome };
        // The next cluster makes the checkpoint anew.
        fs::remove_file(checkpoint).ok();
        self.start_nodes_from(None, progress)
    }

    /// Starts the nodes, in place of any earlier ones.
    fn start_nodes_from(
        &mut self,
        checkpoint: Option<&Path>,
        progress: &mut Progress,
    ) -> Result<()> {
        self.nodes.clear();
        for number in self.plan.device.topology.own_nodes() {
            fs::remove_file(self.login().console(number)?).ok();
            self.power.switch_on(number);
            self.nodes.push(Node::start(
                &self.plan,
                &self.folder,
                &self.power,
                number,
                checkpoint,
            )?);
        }
        self.await_boot(progress, false)
    }

    pub(crate) fn server(&self) -> Server {
        self.device.server.clone()
    }

    pub(crate) fn accel(&self) -> Accel {
        self.plan.accel
    }

    /// What another process needs to log in.
    pub(crate) fn login(&self) -> Login {
        Login {
            root: self.plan.installation.root.clone(),
            folder: self.folder.path().into(),
            nodes: self.plan.device.topology.own_nodes(),
            as_user: self.plan.options.user,
            guest: self.plan.options.guest.clone(),
            boot: self.plan.installation.boot.clone(),
            has_own_root: self.plan.own_root.is_some(),
            has_own_server: !self.plan.options.server.is_empty(),
        }
    }

    pub(crate) fn power(&self) -> Power {
        self.power.clone()
    }

    /// Puts the rules of `--fault` in force.
    pub(crate) fn inject_faults(&mut self) -> Result<()> {
        self.device.inject_faults()
    }

    /// Runs the command given at the boot, with this process's streams. Returns its exit status.
    /// A host without node0 only stays until the one with it has finished.
    pub(crate) fn run(&mut self) -> Result<u8> {
        let topology = &self.plan.device.topology;
        if let Some(leader) = topology.host_of(0).filter(|_| !topology.own_nodes().contains(&0)) {
            return self.follow(&leader.name.clone()).map(|()| 0);
        }
        self.await_boot(&mut Progress::transient("waiting for the other hosts"), true)?;
        if self.plan.options.guest.gdb {
            say("waiting for `vhca gdb`, in another terminal");
            let attached = self.folder.path().join(debugger::ATTACHED);
            signals::wait_for(|| self.check().map(|()| attached.exists().then_some(())))?;
        }
        self.inject_faults()?;
        self.run_command()
    }

    fn follow(&mut self, leader: &str) -> Result<()> {
        let mut stopwatch = Stopwatch::start();
        let mut has_begun = false;
        signals::wait_for(|| {
            self.check()?;
            // The command begins when all are ready.
            if !has_begun && hosts::unready(&self.device.server).is_ok_and(|hosts| hosts.is_empty())
            {
                stopwatch = Stopwatch::start();
                has_begun = true;
                self.inject_faults()?;
            }
            let margin = if has_begun { Duration::ZERO } else { HOST_TIMEOUT };
            let timeout = self.plan.options.timeout.map(|timeout| timeout.saturating_add(margin));
            if let Some(timeout) = timeout.filter(|&timeout| stopwatch.elapsed() >= timeout) {
                bail!(TimedOut(format!(
                    "the host {leader} has not finished after {}{}",
                    humantime::format_duration(timeout),
                    self.describe_waits()
                )));
            }
            Ok(hosts::has_finished(&self.device.server, leader).then_some(()))
        })
    }

    /// Runs a line of shell on node0, and returns its output. Failing is an error.
    pub(crate) fn capture(&mut self, script: &str, timeout: Duration) -> Result<String> {
        let path = self.folder.path().join("output");
        let mut ssh = self.login().batch(0, &[script.into()])?;
        let mut session = Process::background(&mut ssh, &File::create(&path)?)?;
        let status = self.wait_within(Some(timeout), || Ok(session.ended()?.map(exit_code)));
        let output = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        ensure!(status? == 0, "`{script}` failed on node0:\n{output}");
        Ok(output)
    }

    /// Keeps the cluster until a signal, a failure or its time-out.
    pub(crate) fn keep(&mut self) -> Result<()> {
        let mut start = Stopwatch::start();
        let timeout = self.plan.options.timeout;
        signals::wait_for(|| {
            self.check().map(|()| timeout.filter(|&timeout| start.elapsed() >= timeout).map(drop))
        })
    }

    /// Ends the nodes, and completes the device's files even if the work has failed.
    pub(crate) fn shut_down<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.device.report_unfired_rules();
        let finished = self.finish_nodes();
        self.device.audit();
        self.nodes.clear();
        let steps = [finished, file_servers::check_conflicts(&self.folder), self.device.finish()];
        steps.into_iter().fold(outcome, |outcome, step| match (outcome, step) {
            (Err(first), Err(second)) => {
                say(format_args!("{second:#}"));
                Err(first)
            }
            (outcome, step) => outcome.and_then(|value| step.map(|()| value)),
        })
    }

    /// Lets the paused nodes run, and ends those that are booting again, since neither would answer.
    fn release_nodes(&mut self) {
        self.nodes.retain(|node| node.is_ready);
        self.nodes.iter().for_each(|node| self.power.release(node.number));
    }

    /// Has each node end its processes and write back what they have stored in the shared folder.
    fn finish_nodes(&mut self) -> Result<()> {
        self.release_nodes();
        let mut busy: Vec<_> = self.nodes.iter_mut().collect();
        busy.iter_mut().for_each(|node| node.ask("finish"));
        signals::wait_for_clean_up(|| {
            busy.retain_mut(|node| node.check().is_ok() && node.answer != Some(Answer::Finished));
            Ok(busy.iter_mut().all(|node| node.silence() > SHUTDOWN_SILENCE).then_some(()))
        })
        .context("a second signal has ended the nodes before they wrote their mapped files back")?;
        match busy.first() {
            Some(hung) => bail!(
                "node{} does not answer, so it has not written its mapped files back",
                hung.number
            ),
            None => Ok(()),
        }
    }

    /// Fails if a node has died, and keeps the counters' file current.
    fn check(&mut self) -> Result<()> {
        self.device.refresh_stats();
        self.tend_nodes()
    }
}
