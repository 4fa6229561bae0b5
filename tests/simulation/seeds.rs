//! Which seeds to run, running them on every core, and naming one that fails.

use std::{env, ops::RangeInclusive, panic, sync::Mutex, thread};

use crate::tally::Tally;

/// The seeds in the quick share.
pub const QUICK: usize = 1000;

pub fn chosen() -> RangeInclusive<u64> {
    match number_in("SEED") {
        Some(seed) => seed..=seed,
        None => 1..=number_in("SEEDS").unwrap_or(QUICK as u64),
    }
}

fn number_in(variable: &str) -> Option<u64> {
    let number = env::var_os(variable)?.to_str().and_then(|text| text.parse().ok());
    assert!(number.is_some_and(|number| number > 0), "{variable} must be a number from 1");
    number
}

/// Panics with the lowest seed that fails.
pub fn run_all(seeds: RangeInclusive<u64>, run: fn(u64) -> Tally) -> Tally {
    let (waiting, failed, total) = (Mutex::new(seeds), Mutex::new(Vec::new()), Mutex::default());
    let next = || waiting.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_empty());
    let work = || {
        while let Some(seed) = next() {
            match panic::catch_unwind(|| run(seed)) {
                Ok(tally) => Tally::merge(&mut total.lock().unwrap(), tally),
                Err(_) => failed.lock().unwrap().push(seed),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    if let Some(seed) = failed.into_inner().unwrap().into_iter().min() {
        panic!(
            "seed {seed} failed. Replay it with:\n\
             SEED={seed} cargo test -p vhca-tests --test simulation"
        );
    }
    total.into_inner().unwrap()
}
