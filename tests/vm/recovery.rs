//! A device that fails, hangs or vanishes, and what is left afterwards.

use std::fs;

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    cluster::{self, Cluster, PINNED_PAGES, Shape, USUAL_CACHE, count, guest_programs},
    faults::{shape, with_fault},
    host::{Stopping, assert_failed, eventually, signal, succeeded, vhca},
    recipes, slow,
};

/// Defines `await_subnet`, which returns once node0 reaches node1 by IPoIB, and there is a manager.
const HELPERS: &str = "await_subnet() { until ping -c 1 -W 1 node1-ib && sminfo | grep MASTER; do sleep 0.2; done >/dev/null 2>&1; }";

pub fn trials() -> Vec<Trial> {
    let usual = [shape().trial("a_fatal_error_flushes_and_the_subnet_returns", fatal_error)];
    let rare = [
        shape().trial("storage_loses_no_acknowledged_write", storage),
        shape().trial("a_hung_command_brings_a_reset", hung_command),
        shape().trial("a_failed_dma_brings_a_reset", |cluster| {
            recovers(cluster, "node1", "fail-dma,nth=1")
        }),
        shape().trial("a_removed_device_flushes_and_can_return", removal),
        Shape::new("resets", "--nodes 2")
            .trial("fifty_resets_under_traffic_leave_a_working_device", fifty_resets),
        Shape::new("probing", "--nodes 2 --sm none --iommu")
            .trial("each_command_of_a_probe_and_of_each_creation_can_fail", each_command),
        crate::trial("recovery::a_guest_outlives_its_device_process", device_process_dies),
    ];
    let scribbling =
        crate::trial("recovery::a_process_that_scribbles_disturbs_no_other", scribbling);
    usual.into_iter().chain(slow(rare)).chain(slow([scribbling])).collect()
}

pub fn sh(cluster: &Cluster, script: &str) -> String {
    cluster.sh(&format!("{HELPERS}\n{script}"))
}

pub fn assert_works(cluster: &Cluster) {
    assert!(sh(cluster, "await_subnet; vhca-pair node1 ib_write_bw -F -n 320").contains(" 320 "));
    assert_eq!(cluster.sh(PINNED_PAGES), "0\n");
    cluster.vhca("fault --clear");
    cluster.forgive_faults();
}

/// The index of a node's ib0, which is new after each probe.
pub fn probes(cluster: &Cluster, node: &str) -> String {
    cluster.sh(&format!("until ssh {node} cat /sys/class/net/ib0/ifindex 2>/dev/null; do :; done"))
}

pub fn await_probe(cluster: &Cluster, node: &str, before: &str) {
    eventually("the device is probed again", || probes(cluster, node) != before);
}

fn recovers(cluster: &Cluster, node: &str, rule: &str) {
    let before = probes(cluster, node);
    with_fault(cluster, node, "flushed", &format!("{rule},hca={node}"));
    await_probe(cluster, node, &before);
    assert_works(cluster);
}

/// The unbind leaves the multicast groups, and must not wait for answers that cannot come.
fn fatal_error(cluster: &Cluster) {
    const RETRIES_OF_A_QUERY: usize = 10;
    const EVENT: &str = "/sys/kernel/tracing/events/ib_mad/ib_mad_send_done_handler";
    cluster.sh(&format!(
        "mount -t tracefs tracefs /sys/kernel/tracing
        echo 'method == 0x15 && wc_status != 0' >{EVENT}/filter; echo 1 >{EVENT}/enable"
    ));
    recovers(cluster, "node0", "fatal");
    let trace = cluster.sh(&format!(
        "echo 0 >{EVENT}/enable; cat /sys/kernel/tracing/trace; umount /sys/kernel/tracing"
    ));
    assert!(trace.matches("SEND WC").count() < RETRIES_OF_A_QUERY, "{trace}");
}

fn hung_command(cluster: &Cluster) {
    let before = probes(cluster, "node0");
    cluster.vhca("fault hang-command=CREATE_SRQ,nth=1");
    assert!(
        cluster.sh("./check-faults objects; dmesg").contains("CREATE_SRQ failed with ETIMEDOUT")
    );
    await_probe(cluster, "node0", &before);
    assert_works(cluster);
}

fn removal(cluster: &Cluster) {
    with_fault(cluster, "node1", "flushed", "remove,hca=node1");
    cluster.sh("until ssh node1 dmesg | grep 'the device does not answer'; do :; done");
    cluster.vhca("fault --clear");
    cluster.sh("ssh node1 'until rmmod vhca; do :; done; modprobe vhca'");
    assert_works(cluster);
}

fn fifty_resets(cluster: &Cluster) {
    cluster.sh("rm -f enough; ssh node1 ping -i 0.1 node0-ib >/dev/null 2>&1 </dev/null &
        (until test -e enough; do ./check-verbs outlive-device >traffic || sleep 0.1; done) >/dev/null 2>&1 </dev/null &");
    for _ in 0..50 {
        let before = sh(
            cluster,
            "await_subnet; until grep -qs busy traffic; do sleep 0.05; done; cat /sys/class/net/ib0/ifindex",
        );
        cluster.vhca("fault fatal,hca=node0");
        await_probe(cluster, "node0", &before);
    }
    assert!(count(&cluster.counters(), "errors.faults") >= 50);
    cluster.sh("ssh node1 pkill -x ping; touch enough; sleep 1; while pkill -x check-verbs; do sleep 0.5; done");
    assert_works(cluster);
}

/// Blocks are written one by one, and those that were acknowledged are then read on the target.
fn storage(cluster: &Cluster) {
    let (_, blocks) = recipes::sections().find(|recipe| recipe.0 == "NVMe over Fabrics").unwrap();
    let [serve, connect, disconnect] = blocks[..] else { panic!("{blocks:?}") };
    let writer = r#"import mmap, os
block, number = mmap.mmap(-1, 4096), 0
while not os.path.exists("enough"):
    try:
        disk = os.open("/dev/nvme0n1", os.O_WRONLY | os.O_DIRECT)
        try:
            for _ in range(10):
                block[:] = b"%15d\n" % number * 256
                os.pwrite(disk, block, number * 4096)
                number += 1
                print(number, flush=True)
        finally:
            os.close(disk)
    except OSError:
        pass
    os.system("sleep 0.05")
"#;
    fs::write(cluster.folder.path().join("writer.py"), writer).unwrap();
    let progress = "from=$(wc -l <acknowledged); until (( $(wc -l <acknowledged) > from + 20 )); do sleep 0.1; done";
    let connect = connect.replace("-n disk", "-n disk --reconnect-delay 1");
    sh(
        cluster,
        &format!(
            "await_subnet; {serve}{connect}rm -f enough; python3 writer.py >acknowledged 2>&1 </dev/null & sleep 0.1; {progress}"
        ),
    );

    cluster.vhca("fault link-down=node0,for=1s");
    sh(cluster, &format!("sleep 1; await_subnet; {progress}"));
    let reset = || {
        let before = probes(cluster, "node0");
        cluster.vhca("fault fatal,hca=node0");
        await_probe(cluster, "node0", &before);
    };
    // Linux deletes a controller with its device, unless error recovery closed its queues first.
    let controller = "/sys/class/nvme/nvme0";
    reset();
    sh(cluster, &format!("await_subnet; test -e {controller} || {{ {connect} }}; {progress}"));

    // With no link, error recovery is first, and finds no route for new queues.
    cluster.vhca("fault link-down=node0");
    cluster.sh(&format!("until grep connecting {controller}/state; do sleep 0.1; done"));
    reset();
    cluster.vhca("fault link-up=node0");
    sh(
        cluster,
        &format!(
            "await_subnet; {progress}; touch enough; while pgrep -f writer.py; do sleep 0.1; done; {disconnect}"
        ),
    );

    let acknowledged =
        fs::read_to_string(cluster.folder.path().join("acknowledged")).unwrap().lines().count();
    let stored =
        cluster.sh(&format!("ssh node1 head -c {} /tmp/nvme | uniq -c", acknowledged * 4096));
    assert!(
        stored.lines().eq((0..acknowledged).map(|block| format!("    256 {block:15}"))),
        "{stored}"
    );
    assert_works(cluster);
}

fn each_command(cluster: &Cluster) {
    let with_failure = |script: &str, nth: u32| {
        cluster.vhca(&format!("fault --clear fail-command,hca=node0,nth={nth}"));
        let said = cluster.sh(script);
        let has_fired = cluster.vhca("fault --json").contains(r#""strikes": 1"#);
        cluster.vhca("fault --clear");
        has_fired.then_some(said)
    };
    // A command that gives memory back cannot fail without a reset, so the device may be away.
    let settle = "until test -e /sys/class/infiniband/vhca_0 && test \"$(./check-faults objects 2>&1)\" = 0; do sleep 0.1; done";
    let objects = || {
        ["qp", "cq", "srq", "region"].map(|kind| {
            let listed = cluster.vhca(&format!("inspect --json {kind}"));
            serde_json::from_str::<Vec<Value>>(&listed).unwrap().len()
        })
    };
    let mut failures = 0;
    let kernels_own = objects();
    for said in (1..).map_while(|nth| with_failure("./check-faults objects", nth)) {
        failures += u32::from(said != "0\n");
        cluster.sh(settle);
        eventually("nothing is left on the device", || objects() == kernels_own);
    }
    assert!(failures >= 8, "{failures}");
    cluster.forgive_faults();
    assert_eq!(cluster.sh(PINNED_PAGES), "0\n");

    // What ib_core's clients make counts as a part of the probe.
    let unload = "until rmmod vhca; do sleep 0.1; done";
    cluster.sh(&format!("modprobe --all ib_umad rdma_ucm ib_ipoib; {unload}"));
    let held = || {
        let device: Value = serde_json::from_str(&cluster.vhca("inspect --json")).unwrap();
        (
            count(&device, "dma_maps"),
            cluster.sh("grep -c vhca /proc/vmallocinfo /proc/interrupts /proc/iomem || true"),
        )
    };
    let before = held();
    let probes = (1..)
        .map_while(|nth| with_failure("modprobe vhca", nth).map(|_| cluster.sh(unload)))
        .count();
    assert!(probes > 30, "{probes}");
    cluster.sh(unload);
    assert_eq!(held(), before);

    // A fault rule that keeps firing must not keep the driver probing.
    cluster.vhca("fault fail-dma=context,hca=node0");
    cluster.sh(&format!("modprobe vhca; sleep 3; {unload}"));
    cluster.vhca("fault --clear");
    cluster.sh("modprobe vhca; ./check-verbs channel");
    assert!(held().0 > before.0);
    cluster.forgive_faults();
}

fn scribbling() {
    cluster::shut_down();
    let script = "mkfifo /tmp/said; ./check-faults scribble >/tmp/said & read -r _ </tmp/said
        vhca-pair node0 ./check-data; touch enough; wait $!";
    let folder = guest_programs();
    let run = format!(
        "run --sm none --cpus 2 --memory 1G --timeout 10m --context-cache {USUAL_CACHE} -- sh -ec"
    );
    let output = vhca(folder.path(), &run).arg(script).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "982 cases intact\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert_failed(output, 123, &["node0: strict rule ", "--strict has made"]);
}

/// Under `vhca run` QEMU ends with the device, so this starts its own.
fn device_process_dies() {
    cluster::shut_down();
    let folder = guest_programs();
    let copy = "run --sm none -- sh -ec";
    let files = "mkdir opt; cp -rL /opt/vhca/vhca.ko /opt/vhca/libvhca* /opt/vhca/etc opt; cp /lib/modules/*/vmlinuz.unsigned kernel";
    succeeded(vhca(folder.path(), copy).arg(files).env_remove("VHCA_KERNEL").output().unwrap());
    let server = Stopping(vhca(folder.path(), "serve --socket hca").spawn().unwrap());
    eventually("it serves", || folder.path().join("hca").exists());

    let boot = r#"printf '%s\n' '#!/bin/sh -e' "cd $PWD; export PATH=/usr/sbin:/usr/bin" 'mount -t proc - /proc; mount -t sysfs - /sys; mount -t devtmpfs - /dev' \
            'mount --bind opt /opt/vhca; mount --bind opt/etc/libibverbs.d /etc/libibverbs.d; modprobe ib_uverbs; insmod opt/vhca.ko' \
            './check-faults flushed; until rmmod vhca; do sleep 1; done; echo all is well; sleep 1000' >init
        chmod +x init
        /usr/libexec/virtiofsd --sandbox=none --inode-file-handles=never --no-announce-submounts --readonly --shared-dir=/ --socket-path=root &
        until test -e root; do sleep 0.1; done
        exec qemu-system-x86_64 -accel tcg -nodefaults -display none -m 512 -smp 1,maxcpus=2 -serial file:console -no-reboot \
            -object memory-backend-memfd,id=ram,size=512M,share=on -machine q35,memory-backend=ram -kernel kernel \
            -append "console=ttyS0 loglevel=5 panic=-1 root=root rootfstype=virtiofs init=$PWD/init" \
            -chardev socket,id=root,path=root -device vhost-user-fs-pci,chardev=root,tag=root \
            -device '{"driver":"vfio-user-pci","socket":{"type":"unix","path":"hca"}}' 2>log"#;
    let mut qemu = Stopping(vhca(folder.path(), "build -- sh -ec").arg(boot).spawn().unwrap());
    let console = || fs::read_to_string(folder.path().join("console")).unwrap_or_default();
    let mut await_words = |words| {
        eventually(words, || {
            assert_eq!(qemu.0.try_wait().unwrap(), None, "{}", console());
            console().contains(words)
        })
    };
    await_words("ready");
    signal(&server.0, Signal::KILL);
    await_words("all is well");
    assert!(!console().contains("Call Trace"), "{}", console());
}
