//! What a subnet manager sees of an HCA or a switch: its ports, its forwarding tables, its SMA and
//! its PMA.
//!
//! The SMA and the PMA belong to the device, as a real adapter's firmware does. So a node answers
//! before its driver has loaded, and also if it has no guest at all.
//!
//! Not implemented: traps for violations, M_Key leases, alias GUIDs, more than one data lane, and
//! partition enforcement in switches.

#![forbid(unsafe_code)]

mod ethernet;
mod mad;
mod node;
mod performance;
mod port;
mod port_info;
mod routing;
mod subnet;
mod tables;
mod traps;

pub use self::{
    ethernet::{GidEntry, Netdev},
    mad::Mad,
    node::Node,
    port::{Link, Port, PortCounters, Speed, Width},
    routing::{Disposal, Exit, Packet},
    tables::Tables,
};
