//! The InfiniBand transport: packets, PSNs, acknowledgements and retries.
//!
//! The files are named for the roles of the specification. The requester sends requests, and the
//! completer takes their responses. The responder executes requests, and `responses` answers them.
//! RC and XRC use all four. UC and UD have no responses, and `unreliable` takes their packets.
//! An iWARP QP shares only the context, the doorbells and the ways to fail; `iwarp` has its states.
//!
//! The transport reaches WQEs only through [`WorkQueues`], and memory only through [`Placement`].

mod apm;
mod completer;
mod context;
mod drops;
mod explain;
mod failure;
mod fast_path;
mod headers;
mod hold;
mod iwarp;
mod modify;
mod page_faults;
mod qp;
mod receive;
mod request_packets;
mod requester;
mod responder;
mod responses;
mod transmit;
mod unreliable;

pub use self::{context::QpContext, hold::SendWait, transmit::Role};
pub(crate) use self::{
    drops::{is_new_drop, report_drop},
    hold::Hold,
    qp::{Chip, Qp, TransportUnit},
};
