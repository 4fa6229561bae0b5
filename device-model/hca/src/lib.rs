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
    bus::{Bus, address_space::AddressSpace},
    config::{CacheSize, CacheSizeError, CacheSizes, Config, Limits},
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
        counters::{Activity, CacheCounters, Counter, Counters, TransferCounters},
        error_log::{ErrorLog, LogEntry, Object, PeerQuery},
        pcie::{PcieHeaders, Traffic},
        qp_counters::QpCounters,
        recording::{RecordedRegion, RecordedRequest, Recording, Sample},
        trace::Step,
    },
    strict::StrictRule,
    time::Time,
};
