//! The device stops under the driver, its process is stopped, or an administrator races its recovery.

use std::{fs, thread, time::Duration};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    cluster::{Cluster, Shape},
    faults::shape,
    host::{TOP, eventually, succeeded, vhca},
    recipes,
    recovery::{assert_works, await_probe, probes, sh},
    slow,
};

/// Sets `device` to the HCA's folder in sysfs, `function` to its PCI address, and `driver`.
const NAMES: &str = "function=$(lspci -D -d 1af4:10f7 | cut -d ' ' -f 1)
    export function device=/sys/bus/pci/devices/$function driver=/sys/bus/pci/drivers/vhca";

/// These trials come between the other trials of the same cluster.
pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        shape().trial("a_device_without_bus_mastering_hangs_no_poster_and_returns", |cluster| {
            // Under --strict, clearing bus mastering alone is a breach.
            disable(cluster, "0:6")
        }),
        shape().trial("an_unbind_during_recovery_holds_and_disables_the_function", |cluster| {
            unbind(cluster, 0)
        }),
        shape().trial("a_stopped_device_process_loses_no_device", stop),
    ];
    // The module is built against the stock kernel's headers.
    if std::env::var_os("VHCA_KERNEL").is_none() {
        trials.push(shape().trial("ib_drain_qp_drains_every_type_alive_or_dead", drain));
    }
    trials
}

pub fn slow_trials() -> Vec<Trial> {
    let races = Shape::new("races", "--nodes 2");
    let mut trials = vec![
        races.trial("a_device_without_memory_space_returns", |cluster| disable(cluster, "0:2")),
        races.trial("an_administrator_may_race_recovery_at_any_time", races_with_recovery),
        races.trial("a_device_whose_recovery_fails_can_be_bound_again", failed_recovery),
    ];
    for title in ["NFS", "NVMe over Fabrics", "SRP", "iSER"] {
        let name = title.split(' ').next().unwrap().to_lowercase();
        trials.push(
            Shape::new(&format!("clients_{name}"), "--nodes 2")
                .trial("neither_end_blocks_recovery", move |cluster| storage(cluster, title)),
        );
    }
    trials.push(Shape::new("kexec", "--nodes 2 --sm none").trial("the_old_kernel_resets", kexec));
    slow(trials).collect()
}

/// Clears bits of the PCI command register, sets memory space again, and floods the kernel's UAR.
fn disable(cluster: &Cluster, bits: &str) {
    let before = probes(cluster, "node0");
    sh(
        cluster,
        &format!(
            "await_subnet; {NAMES}; setpci -s $function COMMAND={bits}; setpci -s $function COMMAND=2:2
            ping -b -l 600 -c 600 -w 1 10.0.4.255 >/dev/null 2>&1 || true"
        ),
    );
    await_probe(cluster, "node0", &before);
    assert_works(cluster);
}

/// Fails node0's device, and runs `script` there `delay` milliseconds after programs have been told.
fn race(cluster: &Cluster, delay: u32, script: &str) {
    cluster.sh(&format!(
        "{NAMES}; rm -f said status
        (./check-races {delay} '{script}' && echo 0 >status || echo 1 >status) >said 2>&1 </dev/null &
        until test -s said; do sleep 0.05; done"
    ));
    cluster.vhca("fault --clear fatal,hca=node0");
    let said = cluster.sh("until test -s status; do sleep 0.05; done; cat said status");
    assert_eq!(said, "ready\n0\n", "{script}, after {delay} ms");
}

fn unbind(cluster: &Cluster, delay: u32) {
    race(cluster, delay, "echo $function >$driver/unbind; sleep 1");
    let left = cluster.sh(&format!(
        "{NAMES}; ls /sys/class/infiniband; cat $device/enable; setpci -s $function COMMAND
        echo $function >$driver/bind"
    ));
    let [enabled, command] = left.lines().collect::<Vec<_>>()[..] else { panic!("{left}") };
    assert_eq!((enabled, u16::from_str_radix(command, 16).unwrap() & 0b100), ("0", 0));
    assert_works(cluster);
}

/// Recovery begins after 200 ms, so the delays reach its wait, its teardown and its probe.
fn races_with_recovery(cluster: &Cluster) {
    // A second probe would give the device another index.
    let stays = "index() { rdma dev show vhca_0 | cut -d : -f 1; }; old=$(index); sleep 1; test $old = $(index)";
    for delay in [0, 210, 300, 450] {
        unbind(cluster, delay);
        for script in [
            "echo $function >$driver/unbind; echo $function >$driver/bind",
            "rmmod vhca; test ! -e /sys/class/infiniband/vhca_0; modprobe vhca",
            "echo 1 >$device/remove; sleep 0.5; test ! -e $device; echo 1 >/sys/bus/pci/rescan",
        ] {
            race(cluster, delay, &format!("{script}; {stays}"));
        }
        race(cluster, delay, "if echo $function 2>/dev/null >$driver/bind; then false; fi");
        assert_works(cluster);
    }
}

fn failed_recovery(cluster: &Cluster) {
    cluster.vhca("fault fail-command=QUERY_DEVICE,nth=1,hca=node0 fatal,hca=node0");
    cluster.sh(&format!(
        "{NAMES}; while test -e $device/driver; do sleep 0.1; done; echo $function >$driver/bind"
    ));
    assert_works(cluster);
}

/// The stop is longer than QEMU's default time-out and the driver's, and comes amid commands.
fn stop(cluster: &Cluster) {
    let before = probes(cluster, "node0");
    cluster.sh("rm -f enough status
        ask() { until test -e enough; do read -r _ </sys/class/infiniband/vhca_0/ports/1/state || return; done; }
        (ask; echo $? >status) >/dev/null 2>&1 </dev/null &");
    let id = cluster.device_process().file_name().unwrap().to_str().unwrap().parse().unwrap();
    let process = Pid::from_raw(id).unwrap();
    kill_process(process, Signal::STOP).unwrap();
    thread::sleep(Duration::from_secs(7));
    kill_process(process, Signal::CONT).unwrap();
    let status = "sleep 1.5; touch enough; until test -s status; do sleep 0.05; done; cat status";
    assert_eq!(cluster.sh(status), "0\n");
    assert_eq!(probes(cluster, "node0"), before);
    assert_works(cluster);
}

fn drain(cluster: &Cluster) {
    let folder = cluster.folder.path().join("drain");
    fs::create_dir_all(&folder).unwrap();
    for file in ["Kbuild", "drain.c"] {
        fs::copy(format!("{TOP}/tests/guest/drain/{file}"), folder.join(file)).unwrap();
    }
    let make = "make -C /usr/src/linux-headers-*-amd64 M=$PWD CONFIG_DEBUG_INFO_BTF_MODULES=";
    succeeded(vhca(&folder, "build -- sh -ec").arg(make).output().unwrap());
    let before = probes(cluster, "node0");
    cluster.sh("insmod drain/drain.ko");
    cluster.vhca("fault fatal,hca=node0");
    await_probe(cluster, "node0", &before);
    let said = cluster.sh("until (( $(dmesg | grep -c 'drain: added') == 2 )); do sleep 0.1; done
        rmmod drain; dmesg | grep -oE 'drain: (added|removed).*'");
    assert_eq!(said, "drain: added, 3 flushed\ndrain: removed, 6 flushed\n".repeat(2));
    assert_works(cluster);
}

/// The device of each end fails in turn while fio writes. NFS goes on, and the others may fail fio.
fn storage(cluster: &Cluster, title: &str) {
    let (_, blocks) = recipes::sections().find(|recipe| recipe.0 == title).unwrap();
    let [serve, connect, disconnect] = blocks[..] else { panic!("{blocks:?}") };
    let place = match title {
        "NFS" => "/mnt/file",
        "NVMe over Fabrics" => "/dev/nvme0n1",
        _ => "/dev/sda",
    };
    let connect = connect.replace("port=20049", "port=20049,timeo=100");
    sh(cluster, &format!("await_subnet; {serve}{connect}"));
    for node in ["node0", "node1"] {
        let before = probes(cluster, node);
        // A block device may have gone with the first failure.
        cluster.sh(&format!(
            "rm -f status; test {place} = /mnt/file || test -b {place} || exit 0
            (fio --name=check --filename={place} --size=4M --loops=20 --rw=randwrite --bs=64k --direct=1 \
                --ioengine=libaio --iodepth=8 --verify=crc32c --verify_state_save=0 && echo 0 >status || echo 1 >status) >fio.log 2>&1 </dev/null &
            until grep -qs Starting fio.log; do sleep 0.1; done; sleep 2"
        ));
        cluster.vhca(&format!("fault --clear fatal,hca={node}"));
        await_probe(cluster, node, &before);
        if title == "NFS" {
            let status = cluster.sh("until test -s status; do sleep 0.1; done; cat status fio.log");
            assert!(status.starts_with("0\n"), "{status}");
        }
        sh(cluster, "await_subnet");
    }
    // A block device's writes may wait for a reconnection. The controller may also have gone.
    cluster.sh(&format!("({disconnect}) || true; while pgrep -x fio; do sleep 0.2; done"));
    cluster.forgive_faults();
}

/// node1 starts another kernel while a process of its own has traffic in flight.
fn kexec(cluster: &Cluster) {
    let state = || {
        let device: Value =
            serde_json::from_str(&cluster.vhca("inspect --hca node1 --json")).unwrap();
        device["state"].as_str().unwrap().to_owned()
    };
    cluster.sh("ssh node1 'kexec -l /usr/lib/modules/*/vmlinuz.unsigned --reuse-cmdline'
        ssh node1 ./check-verbs outlive-device >said 2>&1 </dev/null &
        until test -s said; do sleep 0.1; done
        ssh node1 kexec -e >/dev/null 2>&1 </dev/null &");
    eventually("the old kernel lets go of the device", || state() != "RUNNING");
    assert_eq!(state(), "READY");
    eventually("the new kernel starts the device", || state() == "RUNNING");
    cluster.sh("pkill -x ssh || true
        until timeout 10 ssh node1 ./check-verbs channel; do sleep 1; done; ssh node1 dmesg --clear");
    cluster.reconnect_to_node1();
}
