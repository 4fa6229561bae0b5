//! Stock programs in real QEMU. Many checks share one boot, and any kernel warning fails a check.
//!
//! `scripts/test` runs these. The ignored ones are slow, and each belongs to a shard.

mod adversarial;
mod applications;
mod archive;
mod bench;
mod cards;
mod checking;
mod checkpoint;
mod cluster;
mod command_line;
mod distributions;
mod disturbances;
mod docs;
mod driver;
mod edit_loop;
mod ending;
mod explaining;
mod faults;
mod files;
mod from_nothing;
mod host;
mod hosts;
mod iwarp;
mod kvm;
mod library;
mod mirror;
mod model;
mod netdev;
mod nodes;
mod observing;
mod outputs;
mod outside;
mod own_vm;
mod programs;
mod project;
mod rdma_core;
mod recipes;
mod recovery;
mod roce;
mod roots;
mod set_up;
mod shell;
mod shipping;
mod subnet;
mod threads;
mod topologies;
mod tutorial;
mod twin;
mod verbs;

use std::{process::ExitCode, time::Instant};

use libtest_mimic::{Arguments, Trial};

/// A trial that fails by panicking. It prints the time that it took.
fn trial(name: impl Into<String>, check: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        let start = Instant::now();
        check();
        print!("{:.1} s ", start.elapsed().as_secs_f64());
        Ok(())
    })
}

/// Leaves `trials` to their shard.
fn slow(trials: impl IntoIterator<Item = Trial>) -> impl Iterator<Item = Trial> {
    trials.into_iter().map(|trial| trial.with_ignored_flag(true))
}

/// Marks `trials` as part of `scripts/test --quick`.
fn without_vm(trials: Vec<Trial>) -> Vec<Trial> {
    trials.into_iter().map(|trial| trial.with_kind("no-vm")).collect()
}

/// Marks `trials` as ones that boot a single vCPU and wait for nothing else, so two can run at once.
fn on_one_core(trials: Vec<Trial>) -> Vec<Trial> {
    trials.into_iter().map(|trial| trial.with_kind("one-core")).collect()
}

/// A trial for each of these functions, under its name.
#[macro_export]
macro_rules! trials {
    ($group:literal: $($check:ident),+ $(,)?) => {
        vec![$($crate::trial(concat!($group, "::", stringify!($check)), $check)),+]
    };
}

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    // The guests need the cores.
    arguments.test_threads = Some(1);
    if arguments.filter.as_deref() == Some("[one-core]") {
        // The root cannot change while the other thread has a guest.
        host::install(cluster::PACKAGES);
        arguments.test_threads = Some(2);
    }
    // Each group comes with the shard of its slow trials. Those that share a cluster are neighbours.
    let groups = [
        ("perftest", files::shared_trials()),
        ("perftest", programs::trials(cluster::USUAL_CACHE)),
        ("perftest", verbs::trials(cluster::USUAL_CACHE)),
        ("perftest", explaining::shared_trials()),
        ("perftest", model::example_trials()),
        ("perftest", driver::trials()),
        // The harness and the simulation have tiny caches too.
        ("perftest", slow(programs::trials(cluster::TINY_CACHE)).collect()),
        ("perftest", slow(verbs::trials(cluster::TINY_CACHE)).collect()),
        ("limits", verbs::slow_trials()),
        ("subnet", subnet::trials()),
        ("subnet", explaining::managed_trials()),
        ("subnet", rdma_core::trials()),
        ("subnet", recipes::trials()),
        ("roce", roce::trials()),
        ("roce", netdev::trials()),
        ("iwarp", iwarp::trials()),
        ("cards", cards::trials()),
        ("recovery", faults::trials()),
        ("recovery", disturbances::trials()),
        ("recovery", recovery::trials()),
        ("races", disturbances::slow_trials()),
        ("check", checking::trials()),
        ("check", adversarial::trials()),
        ("check", explaining::trials()),
        ("tools", edit_loop::trials()),
        ("tools", tutorial::trials()),
        ("tools", model::trials()),
        ("tools", observing::trials()),
        ("tools", library::trials()),
        ("subnet", hosts::trials()),
        ("subnet", topologies::trials()),
        ("twin", twin::trials()),
        ("host", threads::trials()),
        ("host", command_line::trials()),
        ("host", project::trials()),
        ("projects", roots::trials()),
        ("projects", nodes::trials()),
        ("projects", applications::trials()),
        ("outside", outside::trials()),
        ("host", outputs::trials()),
        ("host", files::trials()),
        ("host", ending::trials()),
        ("host", checkpoint::trials()),
        ("setup", set_up::trials()),
        ("archive", archive::trials()),
        ("mirror", mirror::trials()),
        ("kvm", kvm::trials()),
        ("release", shipping::trials()),
        ("release", distributions::trials()),
        ("machines", own_vm::trials()),
        ("manual", docs::trials()),
        ("setup", from_nothing::trials()),
        ("bench", bench::trials()),
    ];
    let trials = groups.into_iter().flat_map(|(shard, trials)| {
        let assign = move |it: Trial| if it.has_ignored_flag() { it.with_kind(shard) } else { it };
        trials.into_iter().map(assign)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    cluster::shut_down();
    conclusion.exit_code()
}
