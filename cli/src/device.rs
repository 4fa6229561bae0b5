//! The device model that the options describe.

use std::{os::unix::net::UnixListener, path::Path};

use anyhow::Result;
use vhca_profile::Profile;
use vhca_server::{Addressing, Server, Topology};

use crate::{args::DeviceOptions, profile, topology};

/// A fabric that has been checked, and not started.
pub(crate) struct DevicePlan {
    pub(crate) topology: Topology,
    pub(crate) profile: Profile,
    counts_by_qp: bool,
}

impl DeviceOptions {
    /// The profile, or `otherwise` if none is named, with the size of cache that is asked for.
    pub(crate) fn profile_or(&self, otherwise: &str) -> Result<Profile> {
        let mut profile = profile::load(self.profile.as_deref().unwrap_or(otherwise.as_ref()))?;
        if let Some(size) = self.context_cache {
            profile.set_caches(size);
        }
        Ok(profile)
    }
}

impl DevicePlan {
    /// Without a topology's `name` it is one switch with `nodes` HCAs.
    pub(crate) fn new(options: &DeviceOptions, name: Option<&Path>, nodes: usize) -> Result<Self> {
        let (mut topology, profile) =
            (topology::load(name, nodes)?, options.profile_or("default")?);
        topology.dispersion = options.dispersion;
        if name.is_none() {
            topology.set_links(profile.link.reported());
        }
        Ok(Self { topology, profile, counts_by_qp: options.stats.is_some() })
    }

    pub(crate) fn start(
        &self,
        addressing: Addressing,
        sockets: Vec<UnixListener>,
    ) -> Result<Server> {
        let server = Server::start(&self.topology, addressing, sockets, self.profile.config())?;
        if self.counts_by_qp {
            server.inspect(|fabric| {
                fabric.buses().iter_mut().for_each(|bus| bus.ledger = Some(Box::default()))
            });
        }
        Ok(server)
    }
}
