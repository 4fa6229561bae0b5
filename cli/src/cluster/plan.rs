//! What is settled before any node starts.

use std::{
    env, fs,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use crate::{
    args::{ClusterOptions, Link, SubnetManager, tools::GuestOptions},
    cache::{CONTENTS, Cache},
    device::DevicePlan,
    exit::BadOption,
    host::{accel::Accel, limits, resources},
    setup::{Installation, Setup, Sources},
    stream::limit_write_timeout,
};

pub(crate) struct Plan {
    pub(super) options: ClusterOptions,
    pub(super) device: DevicePlan,
    pub(super) accel: Accel,
    /// The folder that the nodes share, if any.
    pub(super) workdir: Option<PathBuf>,
    pub(super) installation: Installation,
}

impl Plan {
    /// Checks all that can be checked quickly, and then sets up if need be.
    pub(crate) fn new(
        cache: &Cache,
        options: ClusterOptions,
        workdir: Option<PathBuf>,
    ) -> Result<Self> {
        workdir.iter().try_for_each(|folder| check_outside_cache(folder, cache))?;
        Self::with(options, workdir, |guest| Setup::new(cache, None).ensure_for(guest))
    }

    /// Like [`Plan::new`], with the set-up that `install` returns.
    pub(crate) fn with(
        mut options: ClusterOptions,
        workdir: Option<PathBuf>,
        install: impl FnOnce(&GuestOptions) -> Result<Installation>,
    ) -> Result<Self> {
        let implying = [
            ("--rxe-nodes", !options.rxe_nodes.is_empty()),
            ("--uplink", options.fabric.uplink.is_some()),
        ];
        options.machine.device.settle_link(options.sm, implying)?;
        options.timeout.into_iter().for_each(limit_write_timeout);
        let mut device =
            DevicePlan::new(&options.machine.device, &options.fabric, options.nodes.into())?;
        if let (SubnetManager::Opensm, Some(hca)) = (options.sm, device.topology.out_of_reach()) {
            bail!(
                "opensm on node0 could not reach port 1 of the HCA `{hca}`; link it, or use --sm none or manual"
            );
        }
        options.nodes = device.topology.nodes();
        if let Some(node) = options.rxe_nodes.iter().find(|&&node| node >= options.nodes) {
            let last = options.nodes - 1;
            bail!(BadOption(format!(
                "--rxe-nodes: there is no node{node}, since the last is node{last}; see --nodes"
            )));
        }
        device.topology.set_foreign_nodes(&options.rxe_nodes);
        check_server(&options.server, device.topology.local_hcas().count())?;
        let accel = Accel::choose(options.machine.accel)?;
        resources::require_memory(device.topology.own_nodes().len() as u8, options.memory_mib)?;
        limits::require_ram(
            device.topology.local_hcas().count(),
            ByteSize::mib(options.memory_mib),
        )?;
        let guest = &mut options.guest;
        guest.driver = guest.driver.as_deref().map(Sources::check_driver).transpose()?;
        guest.kernel = guest.kernel.as_deref().map(std::path::absolute).transpose()?;
        let installation = install(guest)?;
        Ok(Self { options, device, accel, workdir, installation })
    }

    pub(super) fn is_roce(&self) -> bool {
        self.options.machine.device.link == Some(Link::Roce)
    }
}

/// The file servers hide the cache below the shared folder, but not a folder that is a part of it.
fn check_outside_cache(folder: &Path, cache: &Cache) -> Result<()> {
    let Ok(cache) = cache.folder().canonicalize() else { return Ok(()) };
    let mut parts = CONTENTS.iter().chain(&["clusters", "locks"]);
    ensure!(
        folder != cache && !parts.any(|part| folder.starts_with(cache.join(part))),
        "the guests cannot share {}, since it holds vhca's set-up; run vhca in another directory",
        folder.display()
    );
    Ok(())
}

/// The sockets of `--server` must be there, one for each HCA.
fn check_server(sockets: &[PathBuf], hcas: usize) -> Result<()> {
    if !sockets.is_empty() && sockets.len() != hcas {
        bail!(BadOption(format!(
            "--server needs a socket for each HCA, which is {hcas}; see --nodes"
        )));
    }
    for socket in sockets {
        let metadata = fs::metadata(socket)
            .with_context(|| format!("cannot find the socket {}", socket.display()))?;
        ensure!(metadata.file_type().is_socket(), "{} is not a socket", socket.display());
    }
    Ok(())
}

/// The caller's directory, unless it would hide a part of the guest's own system.
pub(crate) fn working_directory() -> Result<PathBuf> {
    let folder = env::current_dir().context("cannot find the current directory")?;
    let hides = [
        "/usr/bin",
        "/usr/sbin",
        "/usr/lib/x86_64-linux-gnu",
        "/usr/share",
        "/etc/ssh",
        "/var/log",
        "/run/sshd",
        "/dev/shm",
        "/opt/vhca/bin",
    ];
    let hides_system = hides.iter().any(|system| Path::new(system).starts_with(&folder));
    ensure!(
        !hides_system && !folder.starts_with("/proc") && !folder.starts_with("/sys"),
        "the guests cannot share {}, since it would hide their own; run vhca in another directory",
        folder.display()
    );
    Ok(folder)
}
