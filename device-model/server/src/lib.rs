//! Serves a fabric to QEMU over vfio-user. This is the only part of the device model that has
//! sockets, threads and a clock.
//!
//! Each HCA has a thread that answers its QEMU's trapped accesses. The engine's threads poll the
//! UARs and move the packets. Netdevs and the other hosts have threads that read for them. All but
//! the engine's reach the fabric under one lock.

mod engine;
mod ethernet;
mod guest;
mod heap;
mod kicks;
mod mapping;
mod udp;
mod vfio;

use std::{io, os::unix::net::UnixListener, sync::Arc, thread};

use vhca_fabric::{Addressing, Fabric, Stats, Topology};
use vhca_hca::{Config, Time};

use self::guest::Vectors;
pub use self::{
    engine::{Engine, Threads},
    ethernet::TapDevice,
    guest::new_env,
};

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The sockets are not one for each HCA that has a guest.
    #[error(
        "the topology has {0} HCA{s} with a node on this host, and needs a socket for each", s = if *.0 == 1 { "" } else { "s" }
    )]
    Sockets(usize),
    /// The host refused memory or a thread.
    #[error("cannot start the device model")]
    Host(#[from] io::Error),
}

/// A running fabric. Its threads last as long as the process.
#[derive(Clone)]
pub struct Server {
    engine: Arc<Engine>,
}

impl Server {
    /// Starts a fabric. Each of its HCAs that has a guest is served on the next of `listeners`.
    pub fn start(
        topology: &Topology,
        addressing: Addressing,
        listeners: Vec<UnixListener>,
        config: Config,
        threads: Threads,
    ) -> Result<Self, Error> {
        if listeners.len() != topology.local_hcas().count() {
            return Err(Error::Sockets(topology.local_hcas().count()));
        }
        heap::return_freed_memory();
        let fabric = Fabric::new(topology, addressing, config, new_env)?;
        let vectors: Arc<[_]> = listeners.iter().map(|_| Vectors::default()).collect();
        let raised = Arc::clone(&vectors);
        let engine =
            Arc::new(Engine::new(fabric, threads, move |hca, bits| raised[hca].raise(bits))?);
        for (index, listener) in listeners.into_iter().enumerate() {
            let engine = Arc::clone(&engine);
            let vectors = Arc::clone(&vectors);
            thread::Builder::new()
                .name(format!("vhca-hca{index}"))
                .spawn(move || vfio::serve(&engine, index, &vectors[index], listener))?;
        }
        let runner = Arc::clone(&engine);
        thread::Builder::new().name("vhca-engine".into()).spawn(move || runner.run())?;
        Ok(Self { engine })
    }

    /// Does `access`, which must bring the fabric no work, between two of its passes.
    pub fn inspect<T>(&self, access: impl FnOnce(&mut Fabric) -> T) -> T {
        self.engine.inspect(access)
    }

    /// Does `access` between two passes, and then lets the fabric act on it.
    pub fn update<T>(&self, access: impl FnOnce(&mut Fabric, Time) -> T) -> T {
        self.engine.update(access)
    }

    /// Does [`Fabric::watch`], and leaves an idle engine asleep.
    pub fn watch(&self) {
        self.engine.feed(Fabric::watch);
    }

    /// A copy of every counter.
    pub fn stats(&self) -> Stats {
        self.engine.inspect(|fabric| fabric.stats())
    }
}
