//! One subnet on three hosts, and an uplink. Those with network namespaces need root.

use std::{
    fs,
    net::UdpSocket,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    process::{Child, Command, Stdio},
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{self, count},
    command_line::{first_line, run},
    host::{self, Stopping, TOP, assert_failed, eventually, signal, succeeded, vhca},
    recipes, slow, trials, without_vm,
};

const SCRIPT: &str = r#"mpirun ./check-mpi
    touch kill-it; until ! iblinkinfo 2>&1 | grep -q node2; do sleep 0.5; done
    vhca-pair node1 ib_write_bw -F -n 100 >/dev/null
    touch restart-it; until timeout 20 ssh node2 ping -c 1 -W 1 node0-ib >/dev/null 2>&1; do sleep 1; done
    mpirun ./check-mpi; exit 7"#;

pub fn trials() -> Vec<Trial> {
    let quick =
        trials!("hosts": only_a_host_with_the_key_joins, hosts_that_differ_refuse_each_other);
    let usual = trials!("hosts": two_hosts_carry_every_byte);
    let rare = trials!("hosts":
        three_hosts_on_loopback_run_mpi_and_one_returns,
        three_namespaces_run_mpi_and_one_returns,
        a_tap_device_joins_the_ethernet,
    );
    without_vm(quick).into_iter().chain(usual).chain(slow(rare)).collect()
}

/// A network namespace, which ends with the test.
struct Namespace(String);

impl Namespace {
    fn new(name: &str) -> Self {
        let namespace = Self(format!("vhca-test-{}-{name}", std::process::id()));
        succeeded(Command::new("ip").args(["netns", "add", &namespace.0]).output().unwrap());
        namespace
    }

    fn ip(&self, commands: &str) {
        for command in commands.split(';') {
            succeeded(
                Command::new("ip")
                    .args(["-n", &self.0])
                    .args(command.split_whitespace())
                    .output()
                    .unwrap(),
            );
        }
    }

    fn around(&self, inner: &Command) -> Command {
        let mut outer = Command::new("nsenter");
        outer
            .arg(format!("--net=/run/netns/{}", self.0))
            .arg(inner.get_program())
            .args(inner.get_args());
        outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        outer
            .current_dir(inner.get_current_dir().unwrap())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        outer
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        Command::new("ip").args(["netns", "del", &self.0]).status().ok();
    }
}

/// The shipped example, with these addresses for its hosts.
fn topology(addresses: &[String]) -> String {
    let example =
        fs::read_to_string(format!("{TOP}/qemu-config/topologies/three-hosts.toml")).unwrap();
    (1..).zip(addresses).fold(example, |text, (host, address)| {
        text.replace(&format!("127.0.0.1:480{host}"), address)
    })
}

fn free_addresses() -> [String; 3] {
    [(); 3]
        .map(|()| UdpSocket::bind("127.0.0.1:0").unwrap())
        .map(|socket| socket.local_addr().unwrap().to_string())
}

/// a and b share a home directory, in which neither finds a key. c has another.
fn only_a_host_with_the_key_joins() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("hosts.toml"), topology(&free_addresses())).unwrap();
    let name = |host| format!("test-{}-key-{host}", std::process::id());
    let command = |host, home| {
        let words = format!("serve --topology hosts.toml --host {host} --socket {host}.sock");
        let mut server = vhca(folder.path(), &words);
        server.args(["--name", &name(host)]).env_remove("VHCA_KEY_FILE");
        server.env("XDG_CONFIG_HOME", folder.path().join(home));
        server
    };
    let mut servers = [("a", "home"), ("b", "home"), ("c", "other")]
        .map(|(host, home)| Stopping(command(host, home).spawn().unwrap()));
    servers.iter_mut().for_each(|server| _ = first_line(server.0.stdout.as_mut().unwrap()));
    let counters = || -> Value {
        let mut inspect =
            vhca(folder.path(), &format!("inspect counters --json --name {}", name("a")));
        serde_json::from_str(&succeeded(inspect.output().unwrap())).unwrap()
    };
    eventually("b has joined, and c has tried", || {
        let counters = counters();
        counters["hosts"][0]["phase"] == "ready" && count(&counters, "dropped.unauthenticated") > 2
    });
    let stranger = counters()["hosts"][1].take();
    assert!(stranger["phase"].is_null() && stranger["hint"].to_string().contains("another key"));
    assert_failed(
        command("a", "home").env("VHCA_CACHE", folder.path()).output().unwrap(),
        125,
        &["in use"],
    );

    drop(servers);
    let key = folder.path().join("home/vhca/key");
    assert_eq!(key.metadata().unwrap().mode() & 0o777, 0o600);
    fs::set_permissions(key, fs::Permissions::from_mode(0o644)).unwrap();
    assert_failed(command("a", "home").output().unwrap(), 125, &["chmod 600"]);
}

fn hosts_that_differ_refuse_each_other() {
    let folder = TempDir::new().unwrap();
    let text = topology(&free_addresses());
    fs::write(folder.path().join("a.toml"), &text).unwrap();
    fs::write(folder.path().join("b.toml"), text.replace("ports = 4", "ports = 5")).unwrap();
    let start = |host| {
        vhca(
            folder.path(),
            &format!("run --topology {host}.toml --host {host} --memory 512M -- true"),
        )
        .spawn()
        .unwrap()
    };
    for (run, other) in [start("a"), start("b")].into_iter().zip(["b", "a"]) {
        let refusal = format!("cannot join the host {other} at 127.0.0.1:");
        assert_failed(
            run.wait_with_output().unwrap(),
            125,
            &[&refusal, "it has another topology file"],
        );
    }
}

fn two_hosts_carry_every_byte() {
    assert_eq!(on_two_hosts("--sm none", "vhca-pair node1 ./check-data"), "982 cases intact\n");
}

/// Runs a script on the first of two hosts, and returns what it prints.
pub fn on_two_hosts(options: &str, script: &str) -> String {
    cluster::shut_down();
    let folder = cluster::guest_programs();
    let [a, b, _] = free_addresses();
    let topology = format!(
        "version = 1
        host = [{{ name = 'a', address = '{a}' }}, {{ name = 'b', address = '{b}' }}]
        hca = [{{ name = 'x', node = 0, host = 'a' }}, {{ name = 'y', node = 1, host = 'b' }}]
        link = [{{ from = 'x', to = 'y' }}]"
    );
    fs::write(folder.path().join("hosts.toml"), topology).unwrap();
    let mut hosts = ["a", "b"].map(|host| {
        let options = format!("--topology hosts.toml --host {host} {options}");
        Stopping(run(folder.path(), &options, script).spawn().unwrap())
    });
    let [first, second] = hosts.each_mut().map(|host| succeeded(host.output()));
    assert_eq!(second, "");
    first
}

fn three_hosts_on_loopback_run_mpi_and_one_returns() {
    run_mpi(&free_addresses(), |host, mut run| {
        run.args(["--host", ["a", "b", "c"][host], "--", "bash", "-ec", SCRIPT]).spawn().unwrap()
    });
}

/// The last link has the usual MTU, so IP must cut its datagrams up.
fn three_namespaces_run_mpi_and_one_returns() {
    let middle = Namespace::new("middle");
    let hosts = ["a", "b", "c"].map(Namespace::new);
    middle.ip("link add bridge up type bridge");
    for (number, (host, mtu)) in (1..).zip(hosts.iter().zip([9000, 9000, 1500])) {
        middle.ip(&format!(
            "link add port{number} up mtu 9000 master bridge type veth peer eth0 mtu 9000 netns {}",
            host.0
        ));
        host.ip(&format!(
            "link set lo up; link set eth0 up; address add 192.0.2.{number}/24 dev eth0"
        ));
        host.ip(&format!(
            "route replace 192.0.2.0/24 dev eth0 mtu {mtu}; route add 192.0.2.3 dev eth0 mtu 1500"
        ));
    }
    let addresses = [1, 2, 3].map(|number| format!("192.0.2.{number}:4800"));
    run_mpi(&addresses, |host, run| {
        hosts[host].around(&run).args(["--", "bash", "-ec", SCRIPT]).spawn().unwrap()
    });
}

fn run_mpi(addresses: &[String], spawn: impl Fn(usize, Command) -> Child) {
    cluster::shut_down();
    host::install("mpi");
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    recipes::build_mpi_check(folder);
    fs::write(folder.join("hosts.toml"), topology(addresses)).unwrap();
    let start = |host| {
        let run = vhca(
            folder,
            &format!("run --topology hosts.toml --memory 1G --timeout 20m --stats {host}.json"),
        );
        Stopping(spawn(host, run))
    };
    let [mut a, b, mut c] = [0, 1, 2].map(start);
    let mut await_file = |name| {
        eventually(name, || {
            assert!(a.0.try_wait().unwrap().is_none(), "{:?}", a.output());
            folder.join(name).exists()
        })
    };
    await_file("kill-it");
    signal(&c.0, Signal::KILL);
    await_file("restart-it");
    c = start(2);

    let output = a.output();
    assert_eq!(
        host::text(&output.stdout),
        "3 ranks intact\n".repeat(2),
        "{}",
        host::text(&output.stderr)
    );
    assert_failed(output, 7, &["the host c is lost"]);
    [b, c].iter_mut().for_each(|follower| _ = succeeded(follower.output()));
    assert_carried_without_loss(folder);
}

fn assert_carried_without_loss(folder: &Path) {
    for host in 0..3 {
        let stats: Value =
            serde_json::from_slice(&fs::read(folder.join(format!("{host}.json"))).unwrap())
                .unwrap();
        let hca = &stats["hcas"][0];
        assert!(count(hca, "port.bytes_received") > 12 << 20, "{stats}");
        assert!(
            count(hca, "transport.naks_sent") == 0 && count(&stats, "dropped.damaged") == 0,
            "{stats}"
        );
    }
}

fn a_tap_device_joins_the_ethernet() {
    let namespace = Namespace::new("tap");
    let folder = TempDir::new().unwrap();
    namespace.ip("tuntap add uplink mode tap; link set uplink up mtu 4200; address add 10.0.4.1/24 dev uplink");
    let mut run = vhca(folder.path(), "run --uplink uplink --timeout 5m -- sh -ec");
    run.arg("ping -c 3 -i 0.2 -w 60 -s 4000 10.0.4.1; ssh node0 true; ! ssh -o BatchMode=yes node0-ib true");
    assert!(succeeded(namespace.around(&run).output().unwrap()).contains(" 3 received"));
}
