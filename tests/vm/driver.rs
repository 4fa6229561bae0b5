//! The driver's life cycle, its limits, its absence from the data path, and the crate that it is built on.

use std::{fs, process::Command, thread, time::Duration};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster::{self, Cluster, PINNED_PAGES, USUAL_CACHE, count, trial},
    host::{TOP, assert_failed, status_field, succeeded, vhca},
    trials,
};

/// Starts a process with traffic in flight, and waits until it says so.
const START_TRAFFIC: &str =
    "coproc BUSY { exec ./check-verbs outlive-device; }; busy=$!; read -r -u \"${BUSY[0]}\"";

type Check = fn(&Cluster);

pub fn trials() -> Vec<Trial> {
    let checks: [(&str, Check); 10] = [
        ("devinfo_tells_the_truth", devinfo_tells_the_truth),
        ("limits_hold", |cluster| assert_eq!(cluster.sh("./check-verbs limits"), "")),
        ("the_locked_memory_limit_holds", |cluster| {
            assert_eq!(cluster.sh("./check-verbs locked-memory"), "")
        }),
        ("system_calls_do_not_grow_with_messages", system_calls_do_not_grow_with_messages),
        ("trapped_accesses_do_not_grow_with_messages", trapped_accesses_do_not_grow_with_messages),
        ("uars_are_write_combining", uars_are_write_combining),
        ("a_killed_process_leaks_nothing", a_killed_process_leaks_nothing),
        (
            "an_unbind_under_traffic_leaks_and_hangs_nothing",
            an_unbind_under_traffic_leaks_and_hangs_nothing,
        ),
        ("the_module_loads_and_unloads_20_times", the_module_loads_and_unloads_20_times),
        ("an_idle_device_sleeps_in_little_memory", an_idle_device_sleeps_in_little_memory),
    ];
    checks
        .into_iter()
        .map(|(name, check)| trial(USUAL_CACHE, &format!("driver::{name}"), check))
        .chain(trials!("driver": the_sample_registers_and_unsound_uses_do_not_compile))
        .collect()
}

/// Sound uses of the crate `rdma`, which compile.
const SOUND_USES: &str = include_str!("rdma_uses.rs");

/// An edit that makes [`SOUND_USES`] unsound, and the error with which it must then fail.
struct Misuse {
    sound: &'static str,
    unsound: &'static str,
    error: &'static str,
}

const MISUSES: [Misuse; 5] = [
    Misuse {
        sound: "type Cq = ();",
        unsound: "type Cq = (); fn number(&self) -> u32 { 7 }",
        error: "error[E0407]",
    },
    Misuse { sound: "Umem<'bound>", unsound: "Umem<'static>", error: "error[E0310]" },
    Misuse {
        sound: "Result<AddressSpace<'bound,",
        unsound: "Result<AddressSpace<'static,",
        error: "error[E0310]",
    },
    Misuse { sound: "Owner(bound)", unsound: "Owner(&_local)", error: "error[E0597]" },
    Misuse { sound: "(token, None)", unsound: "(token, Some(token))", error: "error[E0382]" },
];

/// One test does both, so that the crate is built only once.
fn the_sample_registers_and_unsound_uses_do_not_compile() {
    cluster::shut_down();
    let top = TempDir::new().unwrap();
    let folder = top.path().join("sample");
    for source in ["samples", "rdma"] {
        let mut copy = Command::new("cp");
        copy.arg("-r").arg(format!("{TOP}/driver/{source}")).arg(&folder);
        assert!(copy.status().unwrap().success());
    }
    let rules = fs::read_to_string(folder.join("Kbuild")).unwrap();
    let rules = rules.replace("rdma-users :=", "always-y += uses.o\nrdma-users := uses.o");
    fs::write(folder.join("Kbuild"), rules).unwrap();
    let run = |uses: &str, script: &str| {
        fs::write(folder.join("uses.rs"), uses).unwrap();
        let words = "run --nodes 1 --memory 512M --timeout 10m --driver sample -- sh -ec";
        vhca(top.path(), words).arg(script).output().unwrap()
    };

    let script = "rdma dev; rdma link; cat /sys/class/infiniband_verbs/*/ibdev
        rmmod rust_rdma; echo unloaded; rdma dev
        dmesg | grep -E 'WARNING|BUG|Oops|Call Trace' || true";
    let printed = succeeded(run(SOUND_USES, script));
    let (loaded, unloaded) = printed.split_once("unloaded\n").unwrap();
    for fact in [
        "sample0: node_type ca",
        "node_guid 0200:0000:0000:0001",
        "link sample0/1 subnet_prefix fe80:0000:0000:0000",
        "state DOWN physical_state DISABLED",
        "\nsample0\n",
    ] {
        assert!(loaded.contains(fact), "no `{fact}` in {loaded}");
    }
    assert_eq!(unloaded, "");

    for Misuse { sound, unsound, error } in MISUSES {
        assert_eq!(SOUND_USES.matches(sound).count(), 1, "{sound}");
        assert_failed(run(&SOUND_USES.replace(sound, unsound), "true"), 125, &[error, "uses.rs"]);
    }
}

/// The PAT lists the kernel's mapping of the BAR, and each of a process, with the type that it got.
fn uars_are_write_combining(cluster: &Cluster) {
    let script = "ibv_rc_pingpong >/dev/null & until ss -ltn | grep -q :18515; do sleep 0.1; done
        start=$(sed -n '3s/ .*//p' /sys/class/infiniband/vhca_0/device/resource)
        grep \"\\[mem ${start%?????}\" /sys/kernel/debug/x86/pat_memtype_list; kill $!; wait $! || true";
    let mappings = cluster.sh(script);
    assert!(mappings.lines().count() >= 2, "{mappings}");
    assert!(mappings.lines().all(|line| line.ends_with("write-combining")), "{mappings}");
}

fn devinfo_tells_the_truth(cluster: &Cluster) {
    let words = |script| cluster.sh(script).split_whitespace().collect::<Vec<_>>().join(" ");
    let (own, other) = (words("ibv_devinfo -v"), words("ssh node1 ibv_devinfo -v"));
    let facts = [
        "hca_id: vhca_0 transport: InfiniBand (0) fw_ver: 1.0.0 node_guid: 7668:6361:0000:0001",
        "vendor_id: 0x1af4 vendor_part_id: 4343",
        "max_qp: 65536 max_qp_wr: 32768 device_cap_flags: 0x01323c16",
        "max_sge: 16 max_sge_rd: 16 max_cq: 65536 max_cqe: 4194304 max_mr: 1048576",
        "atomic_cap: ATOMIC_HCA",
        "max_mw: 1048576",
        "max_mcast_grp: 1024 max_mcast_qp_attach: 256",
        "max_srq: 65536 max_srq_wr: 32768 max_srq_sge: 16",
        "completion timestamp_mask: 0xffffffffffffffff hca_core_clock: 1000000kHZ",
        "max_cq_count: 65535 max_cq_period: 65535 us",
        "state: PORT_ACTIVE (4) max_mtu: 4096 (5) active_mtu: 4096 (5) sm_lid: 0 port_lid: 1 ",
        "link_layer: InfiniBand max_msg_sz: 0x40000000",
        "GID[ 0]: fe80:0000:0000:0000:7668:6361:0000:0001",
    ];
    facts.iter().for_each(|fact| assert!(own.contains(fact), "no `{fact}` in {own}"));
    assert!(
        other.contains("port_lid: 2 ") && other.contains("node_guid: 7668:6361:0000:0002"),
        "{other}"
    );
    assert!(cluster.sh("lspci -n -k -d 1af4:10f7").contains("0207: 1af4:10f7"));
}

fn system_calls_do_not_grow_with_messages(cluster: &Cluster) {
    for program in ["ib_send_bw", "ib_read_lat"] {
        let calls = |messages: u32| -> i64 {
            let run = format!(
                "vhca-pair node1 strace -f -c -U calls -o /tmp/calls {program} -F -s 8 -n {messages} >/dev/null 2>&1"
            );
            cluster
                .sh(&format!("{run}; awk '/total/ {{ print $1 }}' /tmp/calls"))
                .trim()
                .parse()
                .unwrap()
        };
        // Larger arrays of timestamps take a few more calls to allocate.
        let (few, many) = (calls(1000), calls(10_000));
        assert!(few > 0 && many - few < 20, "{program}: {few} calls, and then {many}");
    }
}

fn trapped_accesses_do_not_grow_with_messages(cluster: &Cluster) {
    let mut before = cluster.counters();
    let [few, many] = [1000, 200_000].map(|messages| {
        cluster.sh(&format!("vhca-pair node1 ib_write_bw -F -s 8 -N -n {messages}"));
        let after = cluster.counters();
        let growth = |path| count(&after, path) - count(&before, path);
        assert!(growth("doorbells.push") >= messages);
        let trapped = growth("trapped.reads") + growth("trapped.writes");
        before = after;
        trapped
    });
    // Each stall of the host that lets the page park costs a wake.
    assert!(many < few + 20, "{few} trapped accesses, and then {many}");
}

fn a_killed_process_leaks_nothing(cluster: &Cluster) {
    cluster.sh(&format!("for _ in 1 2 3 4 5; do {START_TRAFFIC}; (( $({PINNED_PAGES}) > 0 )); kill -KILL $busy; wait $busy || true; done"));
    cluster.assert_nothing_is_left();
}

fn an_unbind_under_traffic_leaks_and_hangs_nothing(cluster: &Cluster) {
    cluster.sh(&format!(
        "function=$(basename \"$(readlink /sys/class/infiniband/vhca_0/device)\")
        for _ in 1 2 3 4 5; do
            {START_TRAFFIC}
            echo $function >/sys/bus/pci/drivers/vhca/unbind
            wait $busy
            echo $function >/sys/bus/pci/drivers/vhca/bind
        done"
    ));
    cluster.assert_nothing_is_left();
}

fn the_module_loads_and_unloads_20_times(cluster: &Cluster) {
    cluster.sh("for _ in $(seq 20); do rmmod vhca; test ! -e /sys/class/infiniband/vhca_0; modprobe vhca; ibv_devinfo -d vhca_0; done");
    cluster.assert_nothing_is_left();
}

fn an_idle_device_sleeps_in_little_memory(cluster: &Cluster) {
    let process = cluster.device_process();
    let mut threads =
        fs::read_dir(process.join("task")).unwrap().map(|thread| thread.unwrap().path());
    let engine = threads
        .find(|thread| fs::read_to_string(thread.join("comm")).unwrap() == "vhca-engine\n")
        .unwrap();
    // A process with a connection open, after some traffic, is idle too.
    cluster.sh("setsid ./check-verbs outlive-device >said & echo $! >busy
        until test -s said; do sleep 0.1; done; kill -STOP $!");
    // The last ACK timer, of about a second, must ring first.
    thread::sleep(Duration::from_secs(4));
    let activity = || {
        fs::read_to_string(engine.join("schedstat")).unwrap_or_default()
            + &status_field(&engine, "voluntary_ctxt_switches").to_string()
    };
    let before = activity();
    thread::sleep(Duration::from_secs(2));
    assert_eq!(activity(), before);
    assert!(fs::read_to_string(engine.join("status")).unwrap().contains("(sleeping)"));
    let kib = status_field(&process, "RssAnon");
    assert!(kib < 32 * 1024, "the idle device has {kib} KiB");
    cluster.sh("kill -KILL $(<busy)");
}
