//! The clusters of vhca's own measurements.

use anyhow::Result;

use crate::{
    args::{
        ClusterOptions, DeviceAndAccel, FabricOptions, ProjectOptions, SubnetManager,
        tools::GuestOptions,
    },
    cache::Cache,
    cluster::{Cluster, Plan},
};

/// The options of one small node with no subnet manager.
pub(super) fn plain_cluster(machine: DeviceAndAccel) -> ClusterOptions {
    ClusterOptions {
        nodes: 1,
        fabric: FabricOptions::default(),
        rxe_nodes: Vec::new(),
        siw_nodes: Vec::new(),
        server: Vec::new(),
        sm: SubnetManager::None,
        opensm_conf: None,
        partitions: None,
        cpus: 1,
        memory_mib: 1024,
        timeout: None,
        user: false,
        host_network: false,
        forward: Vec::new(),
        project: ProjectOptions::default(),
        guest: GuestOptions::default(),
        machine,
    }
}

/// Boots a cluster, and runs `work` in it.
pub(super) fn measure_in<T>(
    cache: &Cache,
    options: ClusterOptions,
    work: impl FnOnce(&mut Cluster) -> Result<T>,
) -> Result<T> {
    let mut cluster = Cluster::boot(Plan::new(cache, options, None)?, &[])?;
    let outcome = cluster.inject_faults().and_then(|()| work(&mut cluster));
    cluster.shut_down(outcome)
}
