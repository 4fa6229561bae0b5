//! Accounting, profiles, the timing model and its advice. Nothing here needs a VM.

mod accounting;
mod advice;
mod experiments;
#[expect(dead_code, reason = "the harness uses the rest")]
#[path = "../harness/pair.rs"]
mod pair;
mod perftest;
mod profiles;
