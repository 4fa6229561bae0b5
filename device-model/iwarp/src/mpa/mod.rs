//! MPA, which starts a connection and then finds the frames in its bytes.

pub(crate) mod fpdu;
mod negotiation;
pub(crate) mod reassembly;
mod startup;

pub use negotiation::Agreement;
pub use startup::{Depths, Role, Rtr, Startup, StartupError};
