//! A driver and verbs over plain memory, with no VM.
//!
//! The queue layer of `vhca_abi` drives real HCAs and a real fabric. Nothing runs by itself: the
//! caller moves the fabric on, in virtual time, so every run is repeatable. Objects last as long as
//! the [`Sim`], unless a command destroys them. Only [`native`] runs in real time.
//!
//! Each folder uses only those before it: `machine`, `driver`, `verbs`, `native`.

#![forbid(unsafe_code)]

mod driver;
mod error;
mod machine;
pub mod native;
mod relay;
mod verbs;

pub use vhca_abi::queue::Completion;

pub use self::{
    driver::Sim,
    error::Error,
    machine::{HUGE_PAGE_SHIFT, Machine, Memory, PAGE_SHIFT},
    relay::{Relay, TcpSegment},
    verbs::*,
};
