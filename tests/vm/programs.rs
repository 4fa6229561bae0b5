//! Stock programs, and our own checks of the data, between two nodes and in loopback.

use libtest_mimic::Trial;

use crate::cluster::{Cluster, TINY_CACHE, USUAL_CACHE, count, trial};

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

/// These have every program, transport and option but `-a`, which takes 10 s for each program.
/// The shard has the options one by one.
const MIXED_PERFTEST: [(&str, &str); 15] = [
    ("ib_send_lat", "-e -m 256 -s 1000"),
    ("ib_write_lat", "-m 512 -s 2000"),
    ("ib_read_lat", "-e -m 1024 -s 3000"),
    ("ib_atomic_lat", "-A CMP_AND_SWAP"),
    ("ib_send_bw", "-b -q 8 -l 16 -m 2048"),
    ("ib_write_bw", "-b -q 8 -l 16 -m 256"),
    ("ib_read_bw", "-e -q 8 -l 16 -m 512"),
    ("ib_atomic_bw", "-b -q 8 -l 16"),
    ("ib_write_bw", "-c UC -b -q 4"),
    ("ib_send_lat", "-c UD -x 0 -s 4096"),
    ("ib_send_bw", "-c XRC -q 4"),
    ("ib_read_bw", "-c XRC"),
    ("ib_send_bw", "--use-srq -c UD"),
    ("ib_write_bw", "--odp"),
    ("ib_atomic_lat", "--odp"),
];

/// perftest's other transports and modes, each with the programs and options that it has.
const TRANSPORTS: [(&str, &[(&str, &str)]); 5] = [
    (
        "-c UC",
        &[
            ("ib_send_lat", ""),
            ("ib_send_bw", ""),
            ("ib_write_lat", ""),
            ("ib_write_bw", "-b -q 4"),
        ],
    ),
    (
        "-c UD",
        &[
            ("ib_send_lat", "-e"),
            ("ib_send_lat", "-x 0 -s 4096"),
            ("ib_send_bw", ""),
            ("ib_send_bw", "-l 16 -q 4"),
        ],
    ),
    (
        "-c XRC",
        &[
            ("ib_send_lat", ""),
            ("ib_send_bw", "-q 4"),
            ("ib_write_lat", ""),
            ("ib_write_bw", "-b"),
            ("ib_read_lat", ""),
            ("ib_read_bw", ""),
            ("ib_atomic_lat", ""),
            ("ib_atomic_bw", ""),
        ],
    ),
    ("--use-srq", &[("ib_send_lat", ""), ("ib_send_bw", "-q 4"), ("ib_send_bw", "-c UD")]),
    (
        "--odp",
        &[
            ("ib_send_lat", "-c UD"),
            ("ib_send_bw", "-c XRC"),
            ("ib_write_bw", ""),
            ("ib_read_bw", ""),
            ("ib_atomic_lat", ""),
        ],
    ),
];

const PINGPONG: [(&str, &[&str]); 5] = [
    (
        "ibv_rc_pingpong",
        &["-m 256 -s 10000", "", "-e", "-g 0", "-N -t", "-o -c", "-o -O -P -c", "-j -c"],
    ),
    ("ibv_uc_pingpong", &["-e -g 0 -m 256 -s 10000", ""]),
    ("ibv_ud_pingpong", &["-e -g 0", ""]),
    ("ibv_srq_pingpong", &["-e -m 256 -s 10000", ""]),
    ("ibv_xsrq_pingpong", &["-e -m 256 -s 10000", ""]),
];

pub fn trials(cache: u32) -> Vec<Trial> {
    let mut trials = Vec::new();
    for (place, server) in [("two_nodes", "node1"), ("loopback", "node0")] {
        // Each program takes seconds, and perftest minutes, in each place.
        let is_slow = (cache, server) != (USUAL_CACHE, "node1");
        trials.push(trial(cache, &format!("{place}::every_byte"), move |cluster| {
            assert_eq!(
                cluster.sh(&format!("vhca-pair {server} ./check-data")),
                "982 cases intact\n"
            );
        }));
        for (program, options) in PINGPONG {
            trials.push(
                trial(cache, &format!("{place}::{program}"), move |cluster| {
                    // The first option takes the most paths, so it is the one that runs everywhere.
                    let everywhere =
                        program == "ibv_rc_pingpong" || (cache, server) == (USUAL_CACHE, "node1");
                    for options in if everywhere { options } else { &options[..1] } {
                        let output =
                            cluster.sh(&format!("vhca-pair {server} {program} -n 200 {options}"));
                        assert!(
                            output.contains("200 iters in") || output.ends_with("success\n"),
                            "{output}"
                        );
                    }
                })
                .with_ignored_flag(is_slow && program != "ibv_rc_pingpong"),
            );
        }
        for (program, options) in PERFTEST {
            trials.push(
                trial(cache, &format!("{place}::{program}"), move |cluster| {
                    [""].iter()
                        .chain(options)
                        .for_each(|options| perftest(cluster, server, program, options));
                })
                .with_ignored_flag(true),
            );
        }
    }
    if cache == USUAL_CACHE {
        trials.push(trial(cache, "two_nodes::perftest", mixed_perftest));
        trials.extend(crate::slow(TRANSPORTS.map(|(option, programs)| {
            trial(cache, &format!("two_nodes::perftest {option}"), move |cluster| {
                programs.iter().for_each(|(program, more)| {
                    perftest(cluster, "node1", program, &format!("{option} {more}"))
                });
            })
        })));
    }
    trials.push(trial(cache, "the_counters_show_the_misses", move |cluster| {
        let before = cluster.counters();
        cluster.sh("vhca-pair node0 ib_write_bw -F -q 8 -s 65536 -n 1000");
        let after = cluster.counters();
        let growth = |path| count(&after, path) - count(&before, path);
        // An IOMMU makes the MR one large page.
        let has_tables = cluster.sh("ls /sys/class/iommu").is_empty();
        for path in [
            "caches.qp.misses",
            "caches.translation.misses",
            "dma.context.reads",
            "dma.context.writes",
        ] {
            let misses = cache == TINY_CACHE && (has_tables || !path.contains("translation"));
            assert_eq!(growth(path) > 1000, misses, "{path} grew by {}", growth(path));
        }
        assert!(growth("dma.payload.write_bytes") >= 8 * 1000 * 65536);
    }));
    trials
}

pub fn mixed_perftest(cluster: &Cluster) {
    for (program, options) in MIXED_PERFTEST {
        perftest(cluster, "node1", program, options);
    }
}

fn perftest(cluster: &Cluster, server: &str, program: &str, options: &str) {
    // `-a` goes through the 23 sizes from 2 bytes to 8 MiB.
    let (iterations, rows) = if options == "-a" { (16, 23) } else { (320, 1) };
    let output = cluster.sh(&format!("vhca-pair {server} {program} -F -n {iterations} {options}"));
    assert_eq!(results(&output, iterations), rows, "{program} {options}\n{output}");
}

/// The rows of perftest's table that have at least so many iterations.
pub fn results(output: &str, iterations: u32) -> usize {
    let is_result = |line: &&str| {
        let numbers: Vec<f64> =
            line.split_whitespace().map_while(|word| word.parse().ok()).collect();
        numbers.len() >= 5 && numbers[1] >= f64::from(iterations)
    };
    output.lines().filter(is_result).count()
}
