//! Predicts how long RDMA work takes on a real card.
//!
//! [`model`] runs the work on simulated HCAs and charges for what they do. [`experiments`] repeats
//! published measurements on it, and [`advice`] replays a program's recorded work with changes.
//! [`perftest`] predicts that suite's figures, and fits a profile to them.

#![forbid(unsafe_code)]

pub mod advice;
mod error;
pub mod experiments;
pub mod model;
pub mod perftest;

pub use self::error::Error;
