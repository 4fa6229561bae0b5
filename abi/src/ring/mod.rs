// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The software side of the control rings: commands, events and a UAR's doorbells.
//!
//! The rings neither allocate nor lock. Their owner supplies memory as [`Words`], and keeps two
//! threads from using one ring at once.

mod command;
mod doorbell;
mod event;

pub use self::{
    command::CommandRing,
    doorbell::{DeviceGone, DoorbellReader, DoorbellWriter, Kick},
    event::EventRing,
};
pub use super::words::{Words, WORD_BYTES};
