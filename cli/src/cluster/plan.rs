//! What is settled before any node starts.

use std::{collections::BTreeMap, fs, net::TcpListener, os::unix::fs::FileTypeExt, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use super::{Shares, forwards, opensm};
use crate::{
    args::{ClusterOptions, Forward, Link, SubnetManager, tools::GuestOptions},
    cache::Cache,
    device::DevicePlan,
    exit::BadOption,
    host::{accel::Accel, limits, resources},
    setup::{Installation, OwnProvider, OwnRoot, Setup, Sources},
    stream::limit_write_timeout,
};

pub(crate) struct Plan {
    pub(super) options: ClusterOptions,
    pub(super) device: DevicePlan,
    pub(super) accel: Accel,
    /// The text of each of opensm's files, by its name.
    pub(super) opensm_files: BTreeMap<String, String>,
    /// The user's folders that the nodes share, if any.
    pub(super) shares: Option<Shares>,
    /// The ports of `--forward`, until the nodes have booted.
    pub(super) listeners: Vec<(Forward, TcpListener)>,
    pub(super) installation: Installation,
    /// The root of `--root`, with its provider.
    pub(super) own_root: Option<(OwnProvider, OwnRoot)>,
    /// The cluster is that of `vhca up`, and has no command on node0.
    pub(super) is_kept: bool,
}

impl Plan {
    /// Checks all that can be checked quickly, and then sets up if need be.
    pub(crate) fn new(
        cache: &Cache,
        options: ClusterOptions,
        shares: Option<Shares>,
    ) -> Result<Self> {
        let (setup, source) = (Setup::new(cache, None), options.project.root.clone());
        let mut own_root = None;
        let plan = Self::with(options, shares, |guest| {
            // This may add packages, which cannot be done once the installation is in use.
            if let Some(source) = &source {
                let root = setup.open_root(source)?;
                root.require_shell()?;
                own_root = Some((setup.provider_for(&root)?, root));
            }
            setup.ensure_for(guest)
        })?;
        Ok(Self { own_root, ..plan })
    }

    /// Like [`Plan::new`], with the set-up that `install` returns.
    pub(crate) fn with(
        mut options: ClusterOptions,
        shares: Option<Shares>,
        install: impl FnOnce(&GuestOptions) -> Result<Installation>,
    ) -> Result<Self> {
        let implying = [
            ("--rxe-nodes", !options.rxe_nodes.is_empty(), &[Link::Roce][..]),
            ("--siw-nodes", !options.siw_nodes.is_empty(), &[Link::Iwarp]),
            ("--uplink", options.fabric.uplink.is_some(), Link::ON_ETHERNET),
        ];
        options.machine.device.settle_link(options.sm, &implying)?;
        options.timeout.into_iter().for_each(limit_write_timeout);
        let mut device =
            DevicePlan::new(&options.machine.device, &options.fabric, options.nodes.into())?;
        if options.sm == SubnetManager::Opensm {
            opensm::check_reach(&device.topology)?;
        }
        let opensm_files = opensm::files(&options, &device.topology)?;
        options.nodes = device.topology.nodes();
        let (option, foreign_nodes) = match &options.siw_nodes[..] {
            [] => ("--rxe-nodes", &options.rxe_nodes[..]),
            nodes => ("--siw-nodes", nodes),
        };
        if let Some(node) = foreign_nodes.iter().find(|&&node| node >= options.nodes) {
            let last = options.nodes - 1;
            bail!(BadOption(format!(
                "{option}: there is no node{node}, since the last is node{last}; see --nodes"
            )));
        }
        device.topology.set_foreign_nodes(foreign_nodes);
        check_server(&options.server, device.topology.local_hcas().count())?;
        let listeners = forwards::bind(&options.forward, &device.topology)?;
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
        Ok(Self {
            options,
            device,
            accel,
            opensm_files,
            shares,
            listeners,
            installation,
            own_root: None,
            is_kept: false,
        })
    }

    pub(crate) fn kept(self) -> Self {
        Self { is_kept: true, ..self }
    }

    pub(super) fn link(&self) -> Link {
        self.options.machine.device.link.unwrap_or(Link::Ib)
    }

    pub(super) fn is_ethernet(&self) -> bool {
        self.link() != Link::Ib
    }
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
