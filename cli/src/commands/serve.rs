//! `vhca serve`: the device model alone.

use std::{
    fs, io,
    os::unix::{fs::FileTypeExt, net::UnixListener},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;

use crate::{
    args::{DeviceOptions, SubnetManager},
    device::DevicePlan,
    named::ClusterFile,
    process::Janitor,
    progress::say,
    signals::{self, Interrupted},
};

pub(super) fn run(
    named: Option<ClusterFile>,
    paths: &[PathBuf],
    topology: Option<&Path>,
    sm: SubnetManager,
    options: &DeviceOptions,
) -> Result<()> {
    let _claim = named.as_ref().map(ClusterFile::claim).transpose()?;
    let mut plan = DevicePlan::new(options, topology, paths.len())?;
    // Whoever can connect becomes a member of the subnet.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let (mut listeners, mut janitors) = (Vec::new(), Vec::new());
    for path in paths {
        listeners.push(
            listen(path).with_context(|| format!("cannot create the socket {}", path.display()))?,
        );
        janitors.push(Janitor::new(path)?);
    }
    let mut device = plan.start(sm.addressing(), listeners)?;
    device.inject_faults()?;
    named.iter().try_for_each(|file| file.publish(&device.server, None))?;
    for (hca, path) in device.server.stats().hcas.iter().zip(paths) {
        let lid = if hca.lid == 0 { String::new() } else { format!(" with LID {}", hca.lid) };
        say(format_args!("serving the HCA {}{lid} on {}", hca.name, path.display()));
    }
    let ended: Result<()> = signals::wait_for(|| {
        device.tend();
        Ok(None)
    });
    device.audit();
    device.finish()?;
    // A signal is the normal way to end a server.
    ended.or_else(|error| if error.is::<Interrupted>() { Ok(()) } else { Err(error) })
}

fn listen(path: &Path) -> Result<UnixListener> {
    match UnixListener::bind(path) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            if !fs::symlink_metadata(path)?.file_type().is_socket() {
                bail!("a file of that name exists");
            }
            bail!("it is in use; if no server has it, delete it")
        }
        outcome => Ok(outcome?),
    }
}
