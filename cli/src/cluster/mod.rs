//! A running cluster: the device model in this process, and a QEMU for each node.

pub(crate) mod debugger;
pub(crate) mod folder;
mod guest_files;
mod network;
mod node;
mod plan;
pub(crate) mod reload;
pub(crate) mod ssh;

use std::{
    ffi::OsString,
    fs::{self, File},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use vhca_fabric::{Lan, Phase};
use vhca_server::Server;

pub(crate) use self::plan::{Plan, working_directory};
use self::{folder::RunFolder, node::Node, ssh::Login};
use crate::{
    args::SubnetManager,
    device::Device,
    host::{accel::Accel, resources},
    hosts,
    process::{Process, TimedOut, exit_code},
    progress::{Progress, say},
    signals,
};

/// A boot may take this long, and more when the nodes outnumber the host's cores.
const BOOT_PATIENCE: Duration = Duration::from_secs(120);
/// A user's kernel may have KASAN and lockdep.
const DEBUG_KERNEL_SLOWNESS: u32 = 5;
/// The other hosts may take this long to start and boot.
const HOST_PATIENCE: Duration = Duration::from_secs(600);
/// A host that has not answered after this long is named.
const HOST_NOTICE: Duration = Duration::from_secs(5);
/// ssh's own exit status, which a command can have too.
const SSH_FAILED: u8 = 255;

/// Dropping it ends the nodes, and then removes their folder.
pub(crate) struct Cluster {
    nodes: Vec<Node>,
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
        let sockets = (0..plan.device.topology.hosted().count())
            .map(|hca| folder.listen(&format!("hca{hca}")))
            .collect::<Result<_>>()?;
        let device = plan.device.start(plan.options.sm.addressing(), sockets)?;
        device.server.serve_ethernet(Lan::Management, folder.listen(network::MANAGEMENT)?)?;
        if plan.is_roce() {
            device.server.serve_ethernet(Lan::Data, folder.listen(network::DATA)?)?;
        }
        let mut cluster =
            Self { nodes: Vec::new(), device, folder, plan, has_command: !command.is_empty() };
        for number in cluster.plan.device.topology.own_nodes() {
            cluster.nodes.push(Node::start(&cluster.plan, &cluster.folder, number)?);
        }
        cluster.await_boot(&mut progress, false)?;
        cluster.device.server.update(|fabric, _| fabric.set_phase(Phase::Ready));
        Ok(cluster)
    }

    /// Waits for this host's nodes, which may need the other hosts, and perhaps for those too.
    pub(crate) fn await_boot(&mut self, progress: &mut Progress, with_hosts: bool) -> Result<()> {
        let slowness =
            if self.plan.options.guest.kernel.is_some() { DEBUG_KERNEL_SLOWNESS } else { 1 };
        let patience =
            BOOT_PATIENCE * slowness * self.nodes.len().div_ceil(resources::cores()).max(1) as u32;
        let (start, mut has_said) = (Instant::now(), false);
        let mut hosts_ready = start;
        signals::wait_for(|| {
            self.tend()?;
            let (unready, late) = (
                hosts::unready(&self.device.server)?,
                self.nodes.iter().find(|node| !node.is_ready()),
            );
            if late.is_none() && (unready.is_empty() || !with_hosts) {
                return Ok(Some(()));
            }
            // Under `vhca up` it may yet be started again.
            if let Some(host) = unready
                .iter()
                .find(|host| host.phase == Some(Phase::Finished))
                .filter(|_| with_hosts || self.has_command)
            {
                bail!("the host {} has ended before all were ready", host.name);
            }
            progress.update(|| hosts::describe(&unready));
            if unready.is_empty() {
                if let Some(late) = late.filter(|_| hosts_ready.elapsed() >= patience) {
                    bail!(late.report(&format!("did not boot within {} s", patience.as_secs())));
                }
                return Ok(None);
            }
            hosts_ready = Instant::now();
            let waited = start.elapsed();
            ensure!(
                waited < patience + HOST_PATIENCE,
                "after {} s {}",
                waited.as_secs(),
                hosts::describe(&unready)
            );
            if waited > HOST_NOTICE
                && (with_hosts || self.plan.options.sm == SubnetManager::Opensm)
                && unready.iter().any(|host| host.phase.is_none())
                && !std::mem::replace(&mut has_said, true)
            {
                say(format_args!("waiting: {}", hosts::describe(&unready)));
            }
            Ok(None)
        })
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
            has_own_server: !self.plan.options.server.is_empty(),
        }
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
            signals::wait_for(|| self.tend().map(|()| attached.exists().then_some(())))?;
        }
        self.inject_faults()?;
        let session = Process::foreground(&mut self.login().command(0, &["vhca_run".into()])?)?;
        self.wait_for(session, self.plan.options.timeout)
    }

    fn follow(&mut self, leader: &str) -> Result<()> {
        let (booted, mut start, timeout) = (Instant::now(), None, self.plan.options.timeout);
        signals::wait_for(|| {
            self.tend()?;
            // The command begins when all are ready.
            if start.is_none()
                && hosts::unready(&self.device.server).is_ok_and(|hosts| hosts.is_empty())
            {
                start = Some(Instant::now());
                self.inject_faults()?;
            }
            let limit = timeout.map(|timeout| {
                start.map_or((booted, timeout.saturating_add(HOST_PATIENCE)), |start| {
                    (start, timeout)
                })
            });
            if let Some((_, timeout)) = limit.filter(|(since, timeout)| since.elapsed() >= *timeout)
            {
                bail!(TimedOut(format!(
                    "the host {leader} has not finished after {}",
                    humantime::format_duration(timeout)
                )));
            }
            Ok(hosts::has_finished(&self.device.server, leader).then_some(()))
        })
    }

    /// Runs a line of shell on node0, and returns its output. Failing is an error.
    pub(crate) fn capture(&mut self, script: &str, patience: Duration) -> Result<String> {
        let path = self.folder.path().join("output");
        let session = Process::background(
            &mut self.login().batch(0, &[script.into()])?,
            &File::create(&path)?,
        )?;
        let status = self.wait_for(session, Some(patience));
        let output = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        ensure!(status? == 0, "`{script}` failed on node0:\n{output}");
        Ok(output)
    }

    /// Keeps the cluster until a signal, a failure or its time-out.
    pub(crate) fn keep(&mut self) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.plan.options.timeout);
        signals::wait_for(|| {
            self.tend().map(|()| timeout.filter(|&timeout| start.elapsed() >= timeout).map(drop))
        })
    }

    /// Ends the nodes, and completes the device's files even if the work has failed.
    pub(crate) fn shut_down<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.device.audit();
        self.nodes.clear();
        match (outcome, self.device.finish()) {
            (Err(first), Err(second)) => {
                say(format_args!("{second:#}"));
                Err(first)
            }
            (outcome, written) => outcome.and_then(|value| written.map(|()| value)),
        }
    }

    fn wait_for(&mut self, mut session: Process, timeout: Option<Duration>) -> Result<u8> {
        let start = Instant::now();
        let status = signals::wait_for(|| {
            self.tend()?;
            if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
                let problem = format!("timed out after {}", humantime::format_duration(timeout));
                bail!(TimedOut(self.nodes[0].report(&problem)));
            }
            session.ended()
        })?;
        if exit_code(status) == SSH_FAILED {
            // If a dying QEMU broke the connection, it takes a moment more to be gone.
            std::thread::sleep(Duration::from_millis(500));
            self.tend()?;
        }
        Ok(exit_code(status))
    }

    /// Fails if a node has died, and keeps the counters' file current.
    fn tend(&mut self) -> Result<()> {
        self.device.tend();
        self.nodes.iter_mut().try_for_each(Node::check)
    }
}
