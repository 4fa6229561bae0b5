//! Nodes that resume from one saved kernel must differ as if each had booted.

use std::{fs, time::UNIX_EPOCH};

use libtest_mimic::Trial;

use crate::{
    archive::Machine,
    command_line::{folder, run},
    host::succeeded,
    on_one_core, slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let usual = trials!("checkpoint": nodes_have_their_own_random_numbers_and_the_right_time);
    let light = on_one_core(trials!("checkpoint": a_node_with_an_iommu_boots_in_full));
    let rare = trials!("checkpoint": a_damaged_one_is_dropped);
    usual.into_iter().chain(light).chain(slow(rare)).collect()
}

const WAS_RESUMED: &str = "dmesg | grep -c 'crng reseeded due to virtual machine fork' || true";

fn nodes_have_their_own_random_numbers_and_the_right_time() {
    let script = format!("for node in node0 node1; do
        ssh $node \"{WAS_RESUMED}; cat /proc/sys/kernel/random/boot_id /sys/class/net/eth1/address\"; done; date +%s");
    let folder = folder();
    let start = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let mut command = run(folder.path(), "--nodes 2 --sm none --accel tcg", &script);
    command.env_remove("VHCA_KERNEL").env_remove("VHCA_IOMMU");
    let printed = succeeded(command.output().unwrap());
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(
        [lines[0], lines[2], lines[3], lines[5]],
        ["1", "52:54:00:76:68:00", "1", "52:54:00:76:68:01"]
    );
    assert_ne!(lines[1], lines[4]);
    let time: u64 = lines[6].parse().unwrap();
    assert!((start - 1..=UNIX_EPOCH.elapsed().unwrap().as_secs() + 1).contains(&time), "{time}");
}

fn a_node_with_an_iommu_boots_in_full() {
    let script = format!("{WAS_RESUMED}; ls /sys/class/iommu; cat /sys/class/net/ib0/carrier");
    assert_eq!(
        succeeded(run(folder().path(), "--iommu", &script).output().unwrap()),
        "0\ndmar0\n1\n"
    );
}

fn a_damaged_one_is_dropped() {
    let machine = Machine::with_import(&[]);
    let boot = || machine.vhca("run --accel tcg --sm none -- true").output().unwrap();
    succeeded(boot());
    for file in fs::read_dir(machine.cache().join("checkpoints")).unwrap() {
        fs::write(file.unwrap().path(), "damaged").unwrap();
    }
    succeeded(boot());
    assert_eq!(fs::read_dir(machine.cache().join("checkpoints")).unwrap().count(), 0);
}
