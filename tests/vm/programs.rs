//! Stock programs, and our own checks of the data, between two nodes and in loopback.

use libtest_mimic::Trial;

use crate::cluster::{Cluster, TINY_CACHE, count, trial};

/// Each program, with the options that it has.
const PERFTEST: [(&str, &[&str]); 8] = [
    ("ib_send_lat", &["-a", "-e", "-m 256 -s 1000"]),
    ("ib_write_lat", &["-a", "-m 512 -s 2000"]),
    ("ib_read_lat", &["-a", "-e", "-m 1024 -s 3000"]),
    ("ib_atomic_lat", &["-e", "-m 2048", "-A CMP_AND_SWAP"]),
    ("ib_send_bw", &["-a", "-b", "-e", "-q 8", "-l 16", "-m 2048"]),
    ("ib_write_bw", &["-a", "-b", "-q 8", "-l 16", "-m 256"]),
    ("ib_read_bw", &["-a", "-b", "-e", "-q 8", "-l 16", "-m 512"]),
    ("ib_atomic_bw", &["-b", "-e", "-q 8", "-l 16", "-m 1024", "-A CMP_AND_SWAP"]),
];

pub fn trials(cache: u32) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (place, server) in [("two_nodes", "node1"), ("loopback", "node0")] {
        trials.push(trial(cache, &format!("{place}::every_byte"), move |cluster| {
            assert_eq!(
                cluster.sh(&format!("vhca-pair {server} ./check-data")),
                "982 cases intact\n"
            );
        }));
        trials.push(trial(cache, &format!("{place}::ibv_rc_pingpong"), move |cluster| {
            for options in ["", "-e", "-g 0", "-m 256 -s 10000"] {
                let output =
                    cluster.sh(&format!("vhca-pair {server} ibv_rc_pingpong -n 200 {options}"));
                assert!(output.contains("200 iters in"), "{output}");
            }
        }));
        for (program, options) in PERFTEST {
            trials.push(trial(cache, &format!("{place}::{program}"), move |cluster| {
                [""].iter()
                    .chain(options)
                    .for_each(|options| perftest(cluster, server, program, options));
            }));
        }
    }
    for check in ["errors", "refusals", "channel", "threads", "no-allocation"] {
        trials.push(trial(cache, &format!("verbs::{check}"), move |cluster| {
            assert_eq!(cluster.sh(&format!("./check-verbs {check}")), "");
        }));
    }
    trials.push(trial(cache, "the_counters_show_the_misses", move |cluster| {
        let before = cluster.counters();
        cluster.sh("vhca-pair node0 ib_write_bw -F -q 8 -s 65536 -n 1000");
        let after = cluster.counters();
        let growth = |path| count(&after, path) - count(&before, path);
        for path in [
            "caches.qp.misses",
            "caches.translation.misses",
            "dma.context.reads",
            "dma.context.writes",
        ] {
            assert_eq!(growth(path) > 1000, cache == TINY_CACHE, "{path} grew by {}", growth(path));
        }
        assert!(growth("dma.payload.write_bytes") >= 8 * 1000 * 65536);
    }));
    trials
}

fn perftest(cluster: &Cluster, server: &str, program: &str, options: &str) {
    // `-a` goes through the 23 sizes from 2 bytes to 8 MiB.
    let (iterations, rows) = if options == "-a" { (16, 23) } else { (320, 1) };
    let output = cluster.sh(&format!("vhca-pair {server} {program} -F -n {iterations} {options}"));
    let is_result = |line: &&str| {
        let numbers: Vec<f64> =
            line.split_whitespace().map_while(|word| word.parse().ok()).collect();
        numbers.len() >= 5 && numbers[1] >= f64::from(iterations)
    };
    assert_eq!(output.lines().filter(is_result).count(), rows, "{program} {options}\n{output}");
}
