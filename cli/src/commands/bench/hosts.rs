//! A tunnel between two hosts beside iperf3. Both run over this machine's loopback interface.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, UdpSocket},
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    MIB,
    guest::RUNS,
    measure_in, plain_cluster,
    report::{Report, Runs},
};
use crate::{
    args::{DeviceAndAccel, FabricOptions},
    cache::Cache,
    cluster::Cluster,
    commands::perftest::{self, Figure::Bandwidth},
    key,
    process::{Process, tail},
    progress::Progress,
    sandbox::Sandbox,
    setup::Setup,
    signals,
};

const WRITES: &str = "ib_write_bw -s 1048576 -n 2000";
/// The size of the datagram that carries a middle packet of a WRITE on InfiniBand.
const DATAGRAM_BYTES: usize = 4196;

pub(super) fn measure(report: &mut Report, cache: &Cache, machine: &DeviceAndAccel) -> Result<()> {
    Setup::new(cache, None).add_packages(&["iperf3".into()])?;
    let root = cache.root();
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("hosts.toml");
    fs::write(&path, topology()?)?;
    key::create(&folder.path().join("key"))?;
    let host = |name: &str| {
        let mut options = plain_cluster(machine.clone());
        options.fabric = FabricOptions {
            topology: Some(path.clone()),
            host: Some(name.into()),
            key_file: Some(folder.path().join("key")),
            ..FabricOptions::default()
        };
        options
    };
    let mut work = |cluster: &mut Cluster| {
        let mut progress = Progress::start("measuring a link over UDP, and iperf3");
        cluster.await_boot(&mut progress, true)?;
        report.accelerator = Some(cluster.accel().name());
        let mut ours = Runs::default();
        let mut theirs = Runs::default();
        for _ in 0..RUNS {
            ours.push(perftest::measure(cluster, "node1", WRITES, Bandwidth)?.value, None);
            theirs.push(iperf3(&root, &folder.path().join("iperf3"))?, None);
        }
        report.add("hosts.write_bandwidth", "ib_write_bw, 1 MiB, over UDP", Bandwidth, &ours);
        report.add("hosts.iperf3", "iperf3 over UDP, beside it", Bandwidth, &theirs);
        let ratio = ours.median() / theirs.median();
        report.ratio("hosts.write_bandwidth", "ib_write_bw, 1 MiB, over UDP / iperf3", ratio);
        Ok(())
    };
    measure_in(cache, host("b"), |_| measure_in(cache, host("a"), &mut work))
}

fn topology() -> Result<String> {
    let sockets =
        [UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?, UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?];
    Ok(format!(
        "version = 1
        host = [{{ name = 'a', address = '{}' }}, {{ name = 'b', address = '{}' }}]
        hca = [{{ name = 'node0', node = 0, host = 'a' }}, {{ name = 'node1', node = 1, host = 'b' }}]
        link = [{{ from = 'node0', to = 'node1' }}]",
        sockets[0].local_addr()?,
        sockets[1].local_addr()?
    ))
}

/// Returns the rate at the receiver, in MiB/s. The sandbox has a loopback interface of its own.
fn iperf3(root: &Path, log: &Path) -> Result<f64> {
    let script = format!(
        "iperf3 --server --one-off --bind 127.0.0.1 >/dev/null &
        until ss -ltn | grep -q :5201; do kill -0 $! || exit; done
        iperf3 --client 127.0.0.1 --udp --bitrate 0 --length {DATAGRAM_BYTES} --time 2 --json"
    );
    let mut shell = Sandbox::read_only(root)?.run("sh");
    let mut run = Process::background(shell.args(["-c", &script]), &File::create(log)?)?;
    signals::wait_for(|| run.ended())?;
    let results: Value = serde_json::from_slice(&fs::read(log)?).unwrap_or_default();
    let bits = results["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.with_context(|| format!("iperf3 gave no figure:\n{}", tail(log, 20)))?
        / 8.0
        / MIB as f64)
}
