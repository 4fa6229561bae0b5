//! `vhca serve`: the device model alone.

mod qemu;

use std::{
    collections::HashSet,
    fs, io,
    os::unix::{fs::FileTypeExt, net::UnixListener},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use vhca_fabric::{Lan, Phase};

use crate::{
    args::{Link, ServeOptions},
    device::DevicePlan,
    exit::BadOption,
    named::ClusterFile,
    process::CleanupGuard,
    progress::say,
    signals::{self, Interrupted},
    stream::print,
};

pub(super) fn run(named: Option<ClusterFile>, mut options: ServeOptions) -> Result<()> {
    let _claim = named.as_ref().map(ClusterFile::claim).transpose()?;
    let implying =
        [("--ethernet", options.ethernet.is_some()), ("--uplink", options.fabric.uplink.is_some())];
    let implying = implying.map(|(option, is_given)| (option, is_given, Link::ON_ETHERNET));
    options.device.settle_link(options.sm, &implying)?;
    let mut plan = DevicePlan::new(&options.device, &options.fabric, options.socket.len())?;
    check_sockets(&options, plan.topology.local_hcas().count())?;
    let arguments = qemu::arguments(&options, &plan.topology)?;
    // Whoever can connect becomes a member of the subnet.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let mut cleanups = Vec::new();
    let mut create = |path: &PathBuf| -> Result<_> {
        let listener =
            listen(path).with_context(|| format!("cannot create the socket {}", path.display()))?;
        cleanups.push(CleanupGuard::of_file(path)?);
        Ok(listener)
    };
    let listeners = options.socket.iter().map(&mut create).collect::<Result<_>>()?;
    let ethernet = options.ethernet.as_ref().map(create).transpose()?;
    let mut device = plan.start(options.sm.addressing(), listeners, None)?;
    ethernet.map(|listener| device.server.serve_ethernet(Lan::Data, listener)).transpose()?;
    device.server.update(|fabric, _| fabric.set_phase(Phase::Ready));
    device.inject_faults()?;
    named.iter().try_for_each(|file| file.publish(&device.server, None))?;
    for (hca, path) in device.server.stats().hcas.iter().zip(&options.socket) {
        let address = match (&hca.mac, hca.lid) {
            (Some(mac), _) => format!(" with the MAC address {mac}"),
            (None, 0) => String::new(),
            (None, lid) => format!(" with LID {lid}"),
        };
        say(format_args!("serving the HCA {}{address} on {}", hca.name, path.display()));
    }
    if options.device.link_layer().is_ethernet() && options.ethernet.is_none() {
        say("without --ethernet the guests' network devices cannot join this fabric");
    }
    say("give each guest's QEMU one of these lines");
    print(&arguments)?;
    let ended: Result<()> = signals::wait_for(|| {
        device.refresh_stats();
        Ok(None)
    });
    device.report_unfired_rules();
    device.audit();
    device.finish()?;
    // A signal is the normal way to end a server.
    ended.or_else(|error| if error.is::<Interrupted>() { Ok(()) } else { Err(error) })
}

fn check_sockets(options: &ServeOptions, hcas: usize) -> Result<(), BadOption> {
    if options.socket.len() != hcas {
        let given = options.socket.len();
        return Err(BadOption(format!(
            "the topology has {hcas} HCAs for guests, and --socket names {given}"
        )));
    }
    let mut seen = HashSet::new();
    match options.socket.iter().chain(&options.ethernet).find(|path| !seen.insert(*path)) {
        Some(path) => Err(BadOption(format!("the socket {} is named twice", path.display()))),
        None => Ok(()),
    }
}

fn listen(path: &Path) -> Result<UnixListener> {
    match UnixListener::bind(path) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            if !fs::symlink_metadata(path)?.file_type().is_socket() {
                bail!("a file of that name exists");
            }
            bail!("the socket is in use; if no server has it, delete it")
        }
        outcome => Ok(outcome?),
    }
}
