//! Serves a fabric to QEMU over vfio-user. This is the only part of the device model that has
//! sockets, threads and a clock.
//!
//! Each HCA has a thread that answers its QEMU's trapped accesses. One more thread, the engine,
//! polls the doorbell pages and moves the packets. They share the fabric under one lock.

mod engine;
mod guest;
mod pacing;
mod vfio;

use std::{io, os::unix::net::UnixListener, sync::Arc, thread};

use vhca_fabric::{Fabric, SizeError, Stats};
use vhca_hca::CacheSize;

use self::{engine::Engine, guest::Guest};

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There are too few sockets, or too many.
    #[error(transparent)]
    Size(#[from] SizeError),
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
    /// Starts a fabric with an HCA behind each of `listeners`.
    pub fn start(listeners: Vec<UnixListener>, cache: CacheSize) -> Result<Self, Error> {
        let guests = listeners.iter().map(|_| Guest::new()).collect::<io::Result<_>>()?;
        let engine = Arc::new(Engine::new(Fabric::new(guests, cache)?));
        for (index, listener) in listeners.into_iter().enumerate() {
            let engine = Arc::clone(&engine);
            thread::Builder::new()
                .name(format!("vhca-hca{index}"))
                .spawn(move || vfio::serve(&engine, index, listener))?;
        }
        let runner = Arc::clone(&engine);
        thread::Builder::new().name("vhca-engine".into()).spawn(move || runner.run())?;
        Ok(Self { engine })
    }

    /// A copy of every counter.
    pub fn stats(&self) -> Stats {
        self.engine.inspect(|fabric| fabric.stats())
    }
}
