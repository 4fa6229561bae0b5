//! The native benchmark's workloads do what they say. Nothing here is timed.

use std::time::Duration;

use vhca_hca::CacheSize;
use vhca_server::Threads;
use vhca_sim::native::{Bench, Cores, Lockstep, Population, SMALL, Streams};

#[test]
fn a_stream_of_small_writes_allocates_nothing() {
    let mut lockstep = Lockstep::new(Default::default()).unwrap();
    let allocations =
        allocation_counter::measure(|| assert_eq!(lockstep.run(10_000).unwrap(), 160_000));
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn every_workload_completes_on_the_real_engine() {
    let population = Population {
        active_qps: 2,
        idle_qps: 3,
        idle_contexts: 3,
        buffer_bytes: 1 << 20,
        is_odp: false,
    };
    let mut bench =
        Bench::new(Cores::find().unwrap(), CacheSize::new(4).unwrap().into(), population).unwrap();
    let duration = Duration::from_millis(60);
    assert!(bench.write_rate(duration).unwrap() > 0.0);
    assert!(bench.write_bandwidth(duration).unwrap() > 0.0);
    assert!(!bench.read_latencies(duration).unwrap().is_empty());
}

#[test]
fn streams_complete_in_sections_on_two_cores() {
    for bytes in [SMALL, 1 << 20] {
        let mut streams = Streams::new(Default::default(), &[[0, 1], [1, 0]], bytes).unwrap();
        assert!(streams.rate(Cores::find().unwrap(), &[0, 1]).unwrap() > 0.0);
    }
}

/// Runs the streams until the engine has had time for several reviews of them, however slow the host.
fn most_sections(pairs: &[[usize; 2]], threads: &str) -> usize {
    let streams = Streams::new(Default::default(), pairs, 1 << 20).unwrap();
    let mut streams = streams.on_engine(threads.parse::<Threads>().unwrap()).unwrap();
    streams.rate(Duration::ZERO, Duration::from_millis(200)).unwrap();
    streams.engine.most_sections()
}

#[test]
fn the_engine_takes_as_many_threads_as_help_and_are_allowed() {
    assert_eq!(most_sections(&[[0, 1]], "4"), 1);
    assert_eq!(most_sections(&[[0, 1], [2, 3]], "1"), 1);
    assert_eq!(most_sections(&[[0, 1], [2, 3]], "2"), 2);
    assert_eq!(most_sections(&[[0, 1], [1, 2], [2, 0]], "each"), 3);
}
