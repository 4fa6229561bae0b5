//! What a subnet manager sees of an HCA, a switch or a router: its ports, its forwarding tables, its SMA and
//! its PMA.
//!
//! The SMA and the PMA belong to the device, as a real adapter's firmware does. So a node answers
//! before its driver has loaded, and also if it has no guest at all.
//!
//! Not implemented: traps for an HCA's key violations, M_Key leases, alias GUIDs, and congestion control.

#![forbid(unsafe_code)]

mod counters;
mod ethernet;
mod lanes;
mod link;
mod link_info;
mod mad;
mod node;
mod partitions;
mod paths;
mod performance;
mod port;
mod port_info;
mod routing;
mod subnet;
mod tables;
mod traps;

pub use self::{
    counters::PortCounters,
    ethernet::{GidEntry, Netdev},
    lanes::{ARBITRATION_ENTRIES, Arbitration, DATA_LANES, Weight},
    link::{Link, Speed, Width},
    mad::Mad,
    node::{Model, Node, NodeType},
    partitions::{Direction, Label},
    paths::PathRecord,
    port::{DEFAULT_PREFIX, Port},
    routing::{Disposal, Exit, Packet},
    tables::Tables,
};
