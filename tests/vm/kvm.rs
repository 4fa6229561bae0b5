//! KVM: a real one inside a guest, whose emulated CPU has AMD-V, and one that fails.

use std::fs;

use libtest_mimic::Trial;

use crate::{
    archive::Machine,
    cluster::guest_programs,
    command_line::{folder, run},
    host::{assert_failed, succeeded, text, vhca, within},
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let usual = crate::on_one_core(trials!("kvm": one_that_fails_at_the_start_gives_way_to_tcg));
    usual.into_iter().chain(slow(trials!("kvm": every_byte_arrives_under_nested_kvm))).collect()
}

fn one_that_fails_at_the_start_gives_way_to_tcg() {
    let folder = folder();
    fs::write(folder.path().join("cpuinfo"), "flags\t: svm\n").unwrap();
    // This /dev/kvm opens, and takes no ioctl. Only a /proc that is whole allows a sandbox its own.
    let pretend = r#"mkdir -p dev proc; mount -t proc proc proc; mount --bind cpuinfo /proc/cpuinfo
        mount -t tmpfs dev dev; mkdir dev/pts dev/shm
        for name in null zero full random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
        touch dev/kvm; mount --bind /dev/null dev/kvm; mount --rbind dev /dev; exec "$@""#;
    let host = [
        "unshare",
        "--map-root-user",
        "--mount",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-ec",
        pretend,
        "sh",
    ];
    let call = |options| {
        let mut command = within(&host, &run(folder.path(), options, "ibv_devices"));
        command.env_remove("VHCA_ACCEL").output().unwrap()
    };
    assert_failed(call("--sm none --accel kvm"), 125, &["KVM has failed: ", "kvm version too old"]);
    let output = call("--sm none");
    let said = text(&output.stderr);
    assert!(succeeded(output).contains("vhca_0"));
    assert!(said.contains("kvm version too old") && said.contains("using TCG"), "{said}");
}

/// The inner user gets at /dev/kvm by the primary group alone, as after `newgrp kvm`.
fn every_byte_arrives_under_nested_kvm() {
    let machine = Machine::with_import(&[]);
    let programs = guest_programs();
    let folder = machine.folder.path();
    fs::copy(vhca(folder, "").get_program(), folder.join("vhca")).unwrap();
    fs::copy(programs.path().join("check-data"), folder.join("check-data")).unwrap();
    let script = r#"modprobe kvm_amd; chgrp 4242 /dev/kvm; chmod 660 /dev/kvm
        mkdir /tmp/work; cp vhca check-data /tmp/work; export VHCA_CACHE=$PWD/cache; cd /tmp/work
        exec setpriv --reuid 1000 --regid 4242 --clear-groups --inh-caps +dac_override --ambient-caps +dac_override \
            ./vhca run --accel kvm --sm none --memory 512M --strict -- sh -ec '
                dmesg | grep -o "Hypervisor detected: .*"; vhca-pair node0 ./check-data'"#;
    let mut outer =
        vhca(folder, "run --accel tcg --sm none --cpus 2 --memory 3G --timeout 35m -- sh -ec");
    let printed = succeeded(outer.arg(script).env_remove("VHCA_KERNEL").output().unwrap());
    assert_eq!(printed, "Hypervisor detected: KVM\n982 cases intact\n");
}
