//! The vhca host channel adapter.
//!
//! It does no I/O and has no clock. Register accesses, packets and the time go in; packets,
//! interrupts and the next deadline come out. Memory is reached only through a [`Bus`].
//!
//! Nothing that a guest writes is trusted. A bad WQE fails its QP, a bad command fails that
//! command, and a bad address or damaged ICM stops this HCA with a fatal error.

#![forbid(unsafe_code)]

mod bus;
mod commands;
mod config;
mod device;
mod env;
mod fatal;
mod function;
mod icm;
pub mod identity;
mod link;
mod memory;
mod names;
mod observe;
mod pci;
mod placement;
mod queues;
mod rnic;
mod strict;
mod time;
mod timers;
mod transport;
mod wq;

pub use self::{
    bus::{AddressSpace, Bus, Direction, Payload},
    commands::describe_command,
    config::{CacheSize, CacheSizeError, CacheSizes, Config, Limits, PcieLink},
    env::{Adversary, Awkwardness, Env, Lender},
    function::{Contexts, Hca, OutOfRange, VfioRegion},
    icm::{IcmContext, IcmTable},
    link::{Agenda, Packet, PacketBatch, Quantum, QueuedBatch, Ticket, TxClass},
    memory::{Buffer, MkeyContext},
    names::{access_names, bit_names},
    observe::{
        Activity, Cache, CacheCounters, Caches, Counter, Counters, Detail, DropCause, ErrorLog,
        Event, LogEntry, LogItem, Object, Observer, Observers, PcieHeaders, PeerQuery, PostedWqe,
        ProcessEvent, QpCounters, Request, StrictRule, Traffic, TransferCounters, View, WirePacket,
        WrIndex,
    },
    queues::{CqContext, SrqContext, TagList, TagLists},
    rnic::FrameSource,
    strict::Strict,
    time::Time,
    transport::{QpContext, Role, SendWait},
    wq::{SendWqe, WqContext, WqeError, describe_wr_id},
};
