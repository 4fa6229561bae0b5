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
    process::Janitor,
    progress::say,
    signals::{self, Interrupted},
    stats::StatsFile,
};

pub(super) fn run(
    paths: &[PathBuf],
    topology: Option<&Path>,
    sm: SubnetManager,
    options: &DeviceOptions,
) -> Result<()> {
    let device = DevicePlan::new(options, topology, paths.len())?;
    let mut stats = options.stats.as_deref().map(StatsFile::open).transpose()?;
    // Whoever can connect becomes a member of the subnet.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let (mut listeners, mut janitors) = (Vec::new(), Vec::new());
    for path in paths {
        listeners.push(
            listen(path).with_context(|| format!("cannot create the socket {}", path.display()))?,
        );
        janitors.push(Janitor::new(path)?);
    }
    let server = device.start(sm.addressing(), listeners)?;
    for (hca, path) in server.stats().hcas.iter().zip(paths) {
        let lid = if hca.lid == 0 { String::new() } else { format!(" with LID {}", hca.lid) };
        say(format_args!("serving the HCA {}{lid} on {}", hca.name, path.display()));
    }
    let ended: Result<()> = signals::wait_for(|| {
        stats.iter_mut().for_each(|stats| stats.refresh(&server));
        Ok(None)
    });
    stats.map_or(Ok(()), |mut stats| stats.write(&server))?;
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
