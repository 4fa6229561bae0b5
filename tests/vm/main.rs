//! Stock programs in real QEMU. Many checks share one boot, and any kernel warning fails a check.
//!
//! `scripts/test` runs these. The ignored ones are slow, and belong to `scripts/test --all`.

mod cluster;
mod command_line;
mod docs;
mod driver;
mod edit_loop;
mod faults;
mod from_nothing;
mod host;
mod hosts;
mod library;
mod model;
mod observing;
mod own_vm;
mod programs;
mod rdma_core;
mod recipes;
mod recovery;
mod roce;
mod shipping;
mod subnet;
mod topologies;
mod tutorial;
mod verbs;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

/// A trial that fails by panicking.
fn trial(name: impl Into<String>, check: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        check();
        Ok(())
    })
}

/// Leaves `trials` to `scripts/test --all`.
fn slow(trials: impl IntoIterator<Item = Trial>) -> impl Iterator<Item = Trial> {
    trials.into_iter().map(|trial| trial.with_ignored_flag(true))
}

/// A trial for each of these functions, under its name.
#[macro_export]
macro_rules! trials {
    ($group:literal: $($check:ident),+ $(,)?) => {
        vec![$($crate::trial(concat!($group, "::", stringify!($check)), $check)),+]
    };
}

fn main() -> ExitCode {
    // The guests need the cores, and a child must not lose the thread that started it.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let trials = [
        programs::trials(cluster::USUAL_CACHE),
        verbs::trials(cluster::USUAL_CACHE),
        model::example_trials(),
        driver::trials(),
        programs::trials(cluster::TINY_CACHE),
        verbs::trials(cluster::TINY_CACHE),
        verbs::slow_trials(),
        subnet::trials(),
        rdma_core::trials(),
        recipes::trials(),
        roce::trials(),
        hosts::trials(),
        observing::trials(),
        faults::trials(),
        recovery::trials(),
        edit_loop::trials(),
        tutorial::trials(),
        topologies::trials(),
        model::trials(),
        library::trials(),
        command_line::trials(),
        shipping::trials(),
        own_vm::trials(),
        docs::trials(),
        from_nothing::trials(),
    ];
    let conclusion = libtest_mimic::run(&arguments, trials.into_iter().flatten().collect());
    cluster::shut_down();
    conclusion.exit_code()
}
