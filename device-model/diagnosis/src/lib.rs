//! Diagnosis of verbs programs: explanations in a program's own terms, and the checker.
//!
//! An HCA knows QPs and WQEs. The provider's annotations add processes, stacks, and the verbs that
//! never reach the device. This crate joins the two, over all the HCAs of a fabric. Like the HCA, it
//! has no I/O and no clock, and it trusts nothing that a guest says.

#![forbid(unsafe_code)]

mod check;
mod diagnosis;
mod explain;
mod guest;
mod hcas;

pub use self::{
    check::{Call, Finding, Findings, Rule},
    diagnosis::Diagnosis,
    explain::{Explanation, Wait},
    guest::{Frame, Process, printable},
    hcas::Hcas,
};
