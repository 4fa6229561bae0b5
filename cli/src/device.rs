//! The device model that the options describe.

use std::{net::UdpSocket, os::unix::net::UnixListener, path::Path};

use anyhow::{Context, Result, bail};
use vhca_abi::command::LinkLayer;
use vhca_fabric::{Addressing, Key, Topology};
use vhca_faults::Rule;
use vhca_hca::{Config, QpCounters, Strict, identity};
use vhca_profile::{Link, Profile};
use vhca_server::{Server, TapDevice, Threads};

use crate::{
    args::{DeviceOptions, FabricOptions},
    diagnosis::{Diagnosis, DiagnosisPlan},
    exit::{BadOption, Breached},
    files::Output,
    host::limits,
    hosts, key,
    observers::{self, Observer},
    power::Power,
    profile,
    progress::say,
    signals::Deferral,
    stats::StatsFile,
    topology,
};

/// A fabric that has been checked, and not started.
pub(crate) struct DevicePlan {
    pub(crate) topology: Topology,
    config: Config,
    threads: Threads,
    /// This host's socket and the key of its tunnels, if the topology has several hosts.
    socket: Option<(UdpSocket, Key)>,
    uplink: Option<TapDevice>,
    is_strict: bool,
    diagnosis: DiagnosisPlan,
    faults: Vec<Rule>,
    stats: Option<StatsFile>,
    capture: Option<Output>,
    traces: Vec<Output>,
}

/// A running fabric, with the files that it writes.
pub(crate) struct Device {
    pub(crate) server: Server,
    pub(crate) diagnosis: Diagnosis,
    faults: Vec<Rule>,
    stats: Option<StatsFile>,
    observers: Vec<Observer>,
    /// The files must be completed after a signal too.
    _deferral: Deferral,
}

impl DeviceOptions {
    /// The name of the profile, which is that of the identity unless another is given.
    pub(crate) fn profile_name(&self) -> Option<&Path> {
        self.profile.as_deref().or(self.identity.as_deref().map(Path::new))
    }

    /// The profile of this name, with the size of cache that is asked for.
    pub(crate) fn load_profile(&self, name: &Path) -> Result<Profile> {
        let mut profile = profile::load(name)?;
        if let Some(size) = self.context_cache {
            profile.set_caches(size);
        }
        Ok(profile)
    }

    /// How the HCAs are built.
    pub(crate) fn config(&self) -> Result<Config> {
        let card =
            identity::CARDS.into_iter().find(|card| Some(card.0) == self.identity.as_deref());
        Ok(Config {
            identity: card.map_or(identity::OWN, |card| card.1),
            link_layer: self.link_layer(),
            max_ack_timeout: self.max_ack_timeout,
            ..self.device_profile()?.config()
        })
    }

    /// The link of a port that no topology describes. An identity has its card's, whatever the profile.
    fn port_link(&self) -> Result<Link> {
        let card = self.identity.as_deref().and_then(Profile::named);
        let link = card.unwrap_or(self.device_profile()?).link;
        if let Some(gbps) = link.inexact_rate() {
            say(format_args!(
                "no InfiniBand link has the profile's {} Gb/s, so the ports report {gbps}",
                link.gbps
            ));
        }
        Ok(link)
    }

    fn device_profile(&self) -> Result<Profile> {
        self.load_profile(self.profile_name().unwrap_or("default".as_ref()))
    }
}

impl DevicePlan {
    /// The fabric has `nodes` guests, unless `fabric` or its topology says otherwise.
    pub(crate) fn new(
        options: &DeviceOptions,
        fabric: &FabricOptions,
        nodes: usize,
    ) -> Result<Self> {
        let mut topology = topology::load(fabric, nodes)?;
        topology.dispersion = options.dispersion;
        topology.pace = fabric.pace;
        let is_ethernet = options.link_layer().is_ethernet();
        if fabric.pace.is_some() && (is_ethernet || !topology.hosts().is_empty()) {
            bail!(BadOption("--pace is for an InfiniBand fabric on one host".into()));
        }
        let foreign = [
            ("--dispersion", options.dispersion.is_some()),
            ("--identity", options.identity.is_some()),
            ("--max-ack-timeout", options.max_ack_timeout.is_some()),
        ];
        if let Some((option, _)) = foreign.iter().find(|option| option.1)
            && options.link_layer() == LinkLayer::IWARP
        {
            bail!(BadOption(format!("{option} is for InfiniBand and RoCE, not iWARP")));
        }
        if is_ethernet && topology.is_routed() {
            bail!(BadOption("the topology's routers are for InfiniBand, not Ethernet".into()));
        }
        if fabric.topology.is_none() {
            topology.set_links(options.port_link()?.reported());
        }
        limits::require_files(topology.local_hcas().count(), topology.hosts().len())?;
        let open_tap = |name: &str| {
            TapDevice::open(name).with_context(|| {
                format!("cannot open the TAP device {name}; `ip tuntap add {name} mode tap user USER` makes one")
            })
        };
        let probes = &options.probes;
        Ok(Self {
            config: options.config()?,
            threads: options.threads,
            socket: hosts::bind_own_host(&mut topology, fabric.host.as_deref())?
                .map(|socket| key::load(fabric.key_file.as_deref()).map(|key| (socket, key)))
                .transpose()?,
            uplink: fabric.uplink.as_deref().map(open_tap).transpose()?,
            topology,
            is_strict: probes.strict,
            diagnosis: DiagnosisPlan::new(&probes.diagnosis)?,
            faults: probes.fault.clone(),
            stats: options.stats.as_deref().map(StatsFile::open).transpose()?,
            capture: probes.capture.as_deref().map(Output::open).transpose()?,
            traces: probes.trace.iter().map(|path| Output::open(path)).collect::<Result<_>>()?,
        })
    }

    /// Starts the fabric, which takes over the files. Its fault rules are not yet in force.
    /// Without `power`, none may crash or pause a node.
    pub(crate) fn start(
        &mut self,
        addressing: Addressing,
        sockets: Vec<UnixListener>,
        power: Option<Power>,
    ) -> Result<Device> {
        let server = Server::start(&self.topology, addressing, sockets, self.config, self.threads)?;
        server.inspect(|fabric| {
            for env in fabric.envs() {
                if self.stats.is_some() {
                    env.attach(QpCounters::default());
                }
                if self.is_strict {
                    env.attach(Strict::default());
                }
            }
            power.into_iter().for_each(|power| fabric.control_nodes(power));
            // Every host is given the same rules.
            self.faults.retain(|rule| !fabric.is_for_another_host(rule));
            let check = |rule: &Rule| {
                fabric
                    .check_rule(rule)
                    .map_err(|error| BadOption(format!("--fault {}: {error}", rule.text)))
            };
            self.faults.iter().try_for_each(check)
        })?;
        let diagnosis = self.diagnosis.start(&server)?;
        let mut observers = Vec::new();
        if let Some(output) = self.capture.take() {
            observers.push(observers::capture(&server, output, self.config.link_layer)?);
        }
        if !self.traces.is_empty() {
            observers.push(observers::trace(&server, std::mem::take(&mut self.traces))?);
        }
        self.uplink.take().map(|tap| server.plug_tap(tap)).transpose()?;
        if let Some((socket, key)) = self.socket.take() {
            server.join_hosts(socket, key).context("cannot use this host's socket")?;
        }
        Ok(Device {
            server,
            diagnosis,
            faults: std::mem::take(&mut self.faults),
            stats: self.stats.take(),
            observers,
            _deferral: Deferral::new(),
        })
    }
}

impl Device {
    /// Puts the rules of `--fault` in force.
    pub(crate) fn inject_faults(&mut self) -> Result<()> {
        Ok(self.server.update(|fabric, now| {
            self.faults.drain(..).try_for_each(|rule| fabric.add_rule(now, rule))
        })?)
    }

    /// Names the rules that have never fired, since a test that counts on one has shown nothing.
    pub(crate) fn report_unfired_rules(&self) {
        let (rules, hosts) = self.server.inspect(|fabric| (fabric.rules(), fabric.hosts()));
        let place = if hosts.is_empty() { "" } else { " on this host" };
        for rule in rules.iter().filter(|rule| rule.fired == 0) {
            say(format_args!("the fault rule `{}` never fired{place}", rule.rule));
        }
    }

    /// Keeps the counters' file current.
    pub(crate) fn refresh_stats(&mut self) {
        self.stats.iter_mut().for_each(|stats| stats.refresh(&self.server));
    }

    /// Has `--strict` take a last look at the guests' memory, which must still be there.
    pub(crate) fn audit(&self) {
        self.server.update(|fabric, now| fabric.audit(now));
    }

    /// Completes the files. Fails if one cannot be written, or if `--strict` or `--check` has made a report.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let stats = self.stats.as_mut().map_or(Ok(()), |stats| stats.write(&self.server));
        let written = self.observers.iter_mut().map(Observer::finish).fold(stats, Result::and);
        let checked = self.diagnosis.finish();
        written?;
        match self.server.inspect(|fabric| fabric.reports().breach_count) {
            0 => checked,
            count => {
                checked.err().into_iter().for_each(|error| say(format_args!("{error:#}")));
                bail!(Breached(count))
            }
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        hosts::announce_finish(&self.server);
    }
}
