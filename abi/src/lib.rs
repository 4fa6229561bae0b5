// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The contract between the vhca device, its driver and its provider.
//!
//! The top-level modules are layouts, all little-endian. [`ring`] and [`queue`] are the software
//! that uses them. `Documentation/hardware.md` explains both, and its tables come from this source.
//!
//! The kernel module includes these files as a module of its own, so they keep to Rust 1.85 and
//! name each other through `super`, never `crate`.

#![cfg_attr(not(MODULE), no_std)]
#![forbid(unsafe_code)]

#[macro_use]
mod macros;

pub mod annotation;
pub mod command;
pub mod cqe;
pub mod doorbell;
pub mod event;
pub mod ids;
pub mod limits;
pub mod mad;
pub mod memory;
pub mod pci;
pub mod qp;
pub mod queue;
pub mod ring;
pub mod srq;
pub mod tags;
pub mod user;
mod words;
pub mod wqe;
