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
mod placement;
mod queues;
mod strict;
mod time;
mod timers;
mod transport;
mod wq;

pub use self::{
    bus::{
        Bus,
        address_space::{AddressSpace, Direction},
        payload::Payload,
    },
    commands::describe_command,
    config::{CacheSize, CacheSizeError, CacheSizes, Config, Limits},
    env::Env,
    function::{
        Hca,
        contexts::Contexts,
        vfio_regions::{OutOfRange, VfioRegion},
    },
    icm::table::{IcmContext, IcmTable},
    link::{
        batch::{Packet, PacketBatch},
        quantum::Quantum,
        scheduler::TxClass,
    },
    memory::{mkey::MkeyContext, mtt::Buffer},
    names::{access_names, bit_names},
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
    queues::{
        cq::CqContext,
        srq::SrqContext,
        tag_list::{TagList, TagLists},
    },
    strict::Strict,
    time::Time,
    transport::{context::QpContext, transmit::Role},
    wq::{
        context::WqContext,
        send_wqe::{SendWqe, WqeError},
    },
};
