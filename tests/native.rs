//! The native benchmark's workloads do what they say. Nothing here is timed.

use std::time::Duration;

use vhca_hca::CacheSize;
use vhca_sim::native::{Bench, Cores, Lockstep, Population};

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
