//! A fabric: HCAs, switches, routers and the links between them. Like the HCA, it has no I/O and no clock.
//!
//! Each QP's quantum is delivered whole before anything else happens. That makes the links
//! lossless, and no packet that refers to a sender's memory is ever left waiting.
//!
//! A packet that leaves the process is copied, and waits in an outbox. One for an HCA in another
//! [`Section`] waits in a queue, with a lease on the sender's memory. On paced links every packet is
//! a copy, and waits in the buffers of the ports on its way.

#![forbid(unsafe_code)]

mod arbiter;
mod bridge;
mod fabric;
mod hooks;
mod hosts;
mod network;
mod observe;
mod outbox;
mod section;
mod switching;
mod topology;

pub use self::{
    bridge::{Lan, MAX_FRAME_BYTES, Plug},
    fabric::{
        Fabric,
        diagnostics::Diagnostics,
        fault_rules::RuleStatus,
        node_faults::{NodeControl, Outage},
        reports::{Report, Reports},
    },
    hooks::{Tap, Verdict},
    hosts::{
        HostStatus, Uplink,
        cipher::{Cipher, Key, Opened, Run, Unreadable},
        datagram::Phase,
    },
    network::{
        flows::{Flow, Volume},
        outside::Dropped,
    },
    observe::{
        inspect::Query,
        stats::{HcaStats, LinkStats, QpStats, Stats, SwitchStats},
        survey::{Role, Survey, SurveyedLink, SurveyedNode, SurveyedPort},
    },
    outbox::Datagrams,
    section::{Section, assignment::assign},
    topology::{
        Addressing, Dispersion, Host, MAX_FILE_BYTES, Topology, reach::distances,
        subnets::Attachment,
    },
};
