//! The device on several threads, and with fewer cores than it and its guests want.

use libtest_mimic::Trial;

use crate::{
    cluster::guest_programs,
    host::{succeeded, vhca},
    roce::INTACT,
    trials,
};

pub fn trials() -> Vec<Trial> {
    trials!("threads": every_byte_crosses_between_threads, ping_pong_goes_on_by_kicks)
}

fn every_byte_crosses_between_threads() {
    let folder = guest_programs();
    let mut command = vhca(folder.path(), "run --nodes 2 --sm none --threads each --log debug");
    // `--strict` watches every DMA, so with it no packet has a lease.
    command.env_remove("VHCA_STRICT").args(["--", "vhca-pair", "node1", "./check-data"]);
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(log.contains("the HCAs now run on the threads [0, 1]"), "{log}");
    assert_eq!(succeeded(output), INTACT);
}

/// Two spinning vCPUs leave the device no core of a small host. If kicks were lost, each of its naps
/// would last for milliseconds, and these messages would need an hour.
fn ping_pong_goes_on_by_kicks() {
    let folder = tempfile::TempDir::new().unwrap();
    let script = "grep -A 1 ':01:00.1$' /proc/iomem | grep -c vhca
        vhca-pair node0 ib_write_lat -s 8 -n 200000";
    let mut command = vhca(folder.path(), "run --cpus 2 --link roce --timeout 5m -- sh -ec");
    let printed = succeeded(command.arg(script).output().unwrap());
    assert!(printed.starts_with("1\n") && printed.contains(" 200000 "), "{printed}");
}
