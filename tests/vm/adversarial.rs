//! `--adversarial`: it provokes the bugs that no device can see, and correct programs pass under it.

use libtest_mimic::Trial;

use crate::{
    cluster::{self, Shape, guest_programs},
    host::{succeeded, vhca},
    rdma_core, trials,
};

const BUGS: &str =
    "read-before-completion rounded-up-room last-byte-as-proof lkey-as-rkey no-poll-after-arming";

pub fn trials() -> Vec<Trial> {
    let shape = Shape::new("adversarial", "--nodes 2 --adversarial --seed 1");
    let provoked = shape.trial("five_bugs_fail_and_their_fixes_pass", |cluster| {
        assert_eq!(cluster.sh(&each_bug("buggy")), "fails\n".repeat(5));
        assert_eq!(cluster.sh(&each_bug("mended")), "passes\n".repeat(5));
    });
    let every_byte = shape.trial("every_byte", |cluster| {
        assert_eq!(cluster.sh("vhca-pair node1 ./check-data"), "982 cases intact\n");
    });
    let suite = shape.trial(rdma_core::NAME, rdma_core::run_on_infiniband);
    let slow =
        [suite].into_iter().chain(trials!("adversarial": each_bug_fails_in_nine_seeds_of_ten));
    [provoked, every_byte].into_iter().chain(crate::slow(slow)).collect()
}

fn each_bug(version: &str) -> String {
    format!("for bug in {BUGS}; do ./check-provoked $bug {version}; done")
}

fn each_bug_fails_in_nine_seeds_of_ten() {
    cluster::shut_down();
    let folder = guest_programs();
    let mut failures = [0; 5];
    for seed in 1..=10 {
        let run =
            format!("run --sm none --memory 1G --timeout 5m --adversarial --seed {seed} -- sh -c");
        let output = succeeded(vhca(folder.path(), &run).arg(each_bug("buggy")).output().unwrap());
        for (count, line) in failures.iter_mut().zip(output.lines()) {
            *count += u32::from(line == "fails");
        }
    }
    print!("{failures:?} ");
    assert!(failures.iter().all(|&count| count >= 9));
}
