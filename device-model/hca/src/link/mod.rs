//! The way to the link: which QP sends next, and the packets that it sends.

mod agenda;
mod batch;
mod quantum;
mod queued;
mod scheduler;

pub(crate) use self::scheduler::Scheduler;
pub use self::{
    agenda::{Agenda, Ticket},
    batch::{Packet, PacketBatch},
    quantum::Quantum,
    queued::QueuedBatch,
    scheduler::TxClass,
};
