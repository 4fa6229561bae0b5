//! Our own programs in `tests/guest`. Each check prints nothing when it passes.

use libtest_mimic::Trial;

use crate::{
    cluster::{Cluster, TINY_CACHE, USUAL_CACHE, count, guest_programs, trial},
    host::{succeeded, vhca},
};

/// Each program, with its checks. They run with both sizes of cache.
const CHECKS: [(&str, &[&str]); 7] = [
    ("verbs", &["errors", "refusals", "channel", "threads", "no-allocation"]),
    ("memory", &["mws", "addresses", "reregistration", "fork"]),
    ("transports", &["unreliable", "datagrams", "shared", "xrc"]),
    ("extended", &["batches", "timestamps", "resizing", "moderation", "domains", "importing"]),
    ("odp", &["errors", "prefetch", "implicit", "unreliable"]),
    ("tags", &["rendezvous", "full-list"]),
    ("backing", &["device-memory", "dmabuf"]),
];
/// These run once, since they take longer or do not depend on the caches.
const LARGE_CHECKS: [(&str, &[&str]); 7] = [
    ("fork", &["new-queues", "inherited-objects", "held-locks", "daemon"]),
    ("sharing", &["thread-domains", "contexts", "purging"]),
    ("unknown", &["udata", "flags"]),
    ("memory", &["longest-message", "largest-mr"]),
    ("transports", &["rounds"]),
    ("counts", &["pds"]),
    ("extended", &["arming-beside-resizing"]),
];

pub fn trials(cache: u32) -> Vec<Trial> {
    let large = if cache == USUAL_CACHE { &LARGE_CHECKS[..] } else { &[] };
    let checks = CHECKS.iter().chain(large).flat_map(|&(program, checks)| {
        checks.iter().map(move |check| {
            trial(cache, &format!("{program}::{check}"), move |cluster| {
                assert_eq!(cluster.sh(&format!("./check-{program} {check}")), "");
            })
        })
    });
    let huge_pages = (cache == TINY_CACHE)
        .then(|| trial(cache, "memory::huge-pages", huge_pages_need_few_translations));
    // No check cleans up, so the driver has had to take down objects that hold one another.
    let leaks = trial(cache, "verbs::nothing_is_left", Cluster::assert_nothing_is_left);
    let stress = (cache == USUAL_CACHE).then(|| trial(cache, "odp::stress", stress));
    checks.chain(huge_pages).chain(stress).chain([leaks]).collect()
}

fn stress(cluster: &Cluster) {
    let swapped =
        cluster.sh("modprobe brd rd_nr=1 rd_size=16384; mkswap --quiet /dev/ram0; swapon /dev/ram0
        ./check-odp stress
        swapoff /dev/ram0; rmmod brd; awk '/^pswpout/ { print $2 }' /proc/vmstat");
    assert!(swapped.trim().parse::<u64>().unwrap() > 100, "{swapped}");
    assert!(count(&cluster.counters(), "paging.invalidations") > 100);
}

fn huge_pages_need_few_translations(cluster: &Cluster) {
    let misses = || count(&cluster.counters(), "caches.translation.misses");
    let before = misses();
    cluster.sh("echo 32 >/proc/sys/vm/nr_hugepages; ./check-memory huge-pages; echo 0 >/proc/sys/vm/nr_hugepages");
    // With pages of 4 KiB the two MRs would miss 2,048 times.
    let grown = misses() - before;
    assert!(grown < 64, "{grown} misses");
}

/// The limits that need a large guest, and minutes.
pub fn slow_trials() -> Vec<Trial> {
    let exhaust = |kind| {
        let folder = guest_programs();
        let run = "run --sm none --memory 6G --timeout 40m --stats stats.json -- sh -ec";
        let script = format!(
            "./check-counts {kind}; rmmod vhca; ! dmesg | grep -E 'Call Trace|stopping the device'"
        );
        assert_eq!(succeeded(vhca(folder.path(), run).arg(script).output().unwrap()), "");
        let stats = std::fs::read(folder.path().join("stats.json")).unwrap();
        let counters = &serde_json::from_slice::<serde_json::Value>(&stats).unwrap()["hcas"][0];
        assert_eq!(count(counters, "objects.created"), count(counters, "objects.destroyed"));
    };
    ["qps", "cqs", "srqs", "mrs"]
        .map(|kind| {
            crate::trial(format!("slow::the_most_{kind}_can_be_made"), move || exhaust(kind))
                .with_ignored_flag(true)
        })
        .into()
}
