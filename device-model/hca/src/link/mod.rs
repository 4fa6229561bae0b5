//! The way to the link: which QP sends next, and the packets that it sends.

mod batch;
mod quantum;
mod scheduler;

pub(crate) use self::scheduler::Scheduler;
pub use self::{
    batch::{Packet, PacketBatch},
    quantum::Quantum,
    scheduler::TxClass,
};
