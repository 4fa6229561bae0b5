//! The vhca host channel adapter.
//!
//! It does no I/O and has no clock. Register accesses, packets and the time go in; packets,
//! interrupts and the next deadline come out. Memory is reached only through a [`Bus`].
//!
//! Nothing that a guest writes is trusted. A bad WQE fails its QP, a bad command fails that
//! command, and a bad address or damaged context memory stops this HCA with a [`Fatal`].

#![forbid(unsafe_code)]

mod bus;
mod commands;
mod config;
mod device;
mod env;
mod fatal;
mod function;
mod icm;
mod link;
mod memory;
mod names;
mod observe;
mod pci;
mod qp;
mod queues;
mod strict;
mod time;
mod timers;

pub use self::{
    bus::{
        Bus,
        address_space::{AddressSpace, Direction},
    },
    commands::describe_command,
    config::{CacheSize, CacheSizeError, CacheSizes, Config, Limits},
    env::Env,
    function::{
        Hca,
        inspect::Query,
        stepping::Role,
        vfio_regions::{OutOfRange, VfioRegion},
    },
    link::{
        batch::{Packet, PacketBatch},
        payload::Payload,
        quantum::Quantum,
        scheduler::TxClass,
    },
    observe::{
        Observer, Observers, View,
        counters::{
            Activity, Cache, CacheCounters, Caches, Counter, Counters, DropCause, TransferCounters,
        },
        error_log::{ErrorLog, LogEntry, Object, PeerQuery, StrictRule},
        event::{Detail, Event, PostedWqe, WirePacket},
        pcie::{PcieHeaders, Traffic},
        qp_counters::QpCounters,
    },
    strict::Strict,
    time::Time,
};
