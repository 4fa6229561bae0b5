//! Someone else's driver, a reload, and the debugger.

use std::{fs, process::Command};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster::{self, Cluster},
    faults::shape,
    host::{self, Stopping, TOP, assert_failed, eventually, succeeded, vhca},
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let rare = trials!("edit_loop": gdb_stops_in_the_driver_with_symbols, a_driver_in_rust_is_loaded, a_driver_of_another_abi_is_refused);
    let reload = shape().trial("a_reload_brings_the_subnet_back", reload);
    let usual = crate::on_one_core(
        trials!("edit_loop": a_driver_in_c_is_loaded_reloaded_and_held_to_the_manual),
    );
    slow([reload]).chain(usual).chain(slow(rare)).collect()
}

fn reload(cluster: &Cluster) {
    let probes = || cluster.sh("cat /sys/class/net/ib0/ifindex");
    let before = probes();
    cluster.vhca(&format!("reload --source {TOP}"));
    assert_ne!(probes(), before);
    cluster.sh("sminfo; ping -c 1 -w 30 node1-ib; vhca-pair node1 ib_write_bw -F -n 320");
    cluster.forgive_faults();
}

fn copy_of(paths: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(paths)
            .arg(folder.path())
            .current_dir(TOP)
            .status()
            .unwrap()
            .success()
    );
    folder
}

fn a_driver_in_c_is_loaded_reloaded_and_held_to_the_manual() {
    cluster::shut_down();
    let folder = copy_of(&["tests/guest/own-driver"]);
    let folder = folder.path();
    let name = format!("test-{}-own", std::process::id());
    let mut run = vhca(
        folder,
        &format!("run --name {name} --memory 512M --timeout 10m --driver own-driver -- sh -ec"),
    );
    let run = run
        .arg("touch up; until test -e reloaded; do sleep 0.1; done; dmesg | grep -o 'generation.*'")
        .spawn()
        .unwrap();
    eventually("it is up", || folder.join("up").exists());

    let source = folder.join("own-driver/leaky.c");
    let reload = |new: &str| {
        fs::write(&source, fs::read_to_string(&source).unwrap().replace("GENERATION = ", new))
            .unwrap();
        vhca(folder, &format!("reload --name {name}")).output().unwrap()
    };
    succeeded(reload("GENERATION = 1 + "));
    assert_failed(reload("GENERATION = misspelt + "), 125, &["leaky.c", "misspelt"]);
    fs::write(folder.join("reloaded"), "").unwrap();

    let output = run.wait_with_output().unwrap();
    assert_eq!(
        host::text(&output.stdout),
        "generation 1 got the status 1\ngeneration 2 got the status 1\n"
    );
    let report = "node0: strict rule objects-left: UAR 7: the driver reset the device without destroying UAR 7";
    assert_failed(output, 123, &[report, "--strict has made 1 report"]);
}

fn a_driver_in_rust_is_loaded() {
    let folder = copy_of(&["driver"]);
    let main = folder.path().join("driver/verbs/device.rs");
    fs::write(&main, fs::read_to_string(&main).unwrap().replace("vhca_%d", "mine_%d")).unwrap();
    let devices =
        vhca(folder.path(), "run --timeout 5m --driver driver --sm opensm -- ibv_devices")
            .output()
            .unwrap();
    assert!(succeeded(devices).contains("mine_0"));
}

fn a_driver_of_another_abi_is_refused() {
    for (file, version, cause) in [
        ("pci", 1, "the device has ABI 1, and this driver needs 2"),
        ("user", 2, "does not support the kernel ABI of 3"),
    ] {
        let folder = copy_of(&["driver", "abi"]);
        let path = folder.path().join(format!("abi/src/{file}.rs"));
        let source = fs::read_to_string(&path).unwrap();
        let [old, new] = [version, version + 1].map(|it| format!("ABI_VERSION: u32 = {it}"));
        fs::write(path, source.replace(&old, &new)).unwrap();
        let mut run = vhca(folder.path(), "run --timeout 5m --driver driver -- sh -c");
        let printed = succeeded(run.arg("! ibv_devinfo 2>&1 && dmesg").output().unwrap());
        assert!(printed.contains(cause), "{printed}");
    }
}

fn gdb_stops_in_the_driver_with_symbols() {
    let folder = TempDir::new().unwrap();
    let name = format!("test-{}-gdb", std::process::id());
    let mut run = Stopping(
        vhca(
            folder.path(),
            &format!("run --name {name} --gdb --sm none --timeout 5m -- ibv_devinfo"),
        )
        .spawn()
        .unwrap(),
    );
    eventually("it is up", || {
        vhca(folder.path(), &format!("inspect --name {name}")).output().unwrap().status.success()
    });
    let session = succeeded(
        vhca(
            folder.path(),
            &format!("gdb --name {name} -- -batch -ex backtrace -ex list -ex detach"),
        )
        .output()
        .unwrap(),
    );
    for fact in ["Temporary breakpoint 1", "commands.rs:", "Commands::run<", "try_write32"] {
        assert!(session.contains(fact), "no `{fact}` in {session}");
    }
    assert!(run.0.wait().unwrap().success());
}
