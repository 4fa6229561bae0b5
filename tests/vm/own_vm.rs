//! Machines that vhca has not made: a plain Debian VM, and a container image.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    command_line::first_line,
    host::{
        Stopping, TOP, assert_failed, bootstrap, cache, eventually, install, signal, succeeded,
        text, vhca,
    },
    slow, trials,
};

const PERFTEST: &str = "ib_write_bw -n 100 >/dev/null &
    until grep -q ':4853 [0:]* 0A' /proc/net/tcp*; do sleep 0.2; done; ib_write_bw -n 100 127.0.0.1 && wait $!";

pub fn trials() -> Vec<Trial> {
    let usual = crate::without_vm(trials!("own_vm": the_bundle_says_what_a_kernel_lacks));
    let rare = trials!("own_vm":
        a_debian_vm_keeps_its_hca_through_reboots_and_takes_another,
        the_bundle_builds_the_driver,
        the_libvirt_example_boots,
        a_container_with_another_rdma_core_runs_perftest,
    );
    usual.into_iter().chain(slow(rare)).collect()
}

/// A folder with the bundle in `bundle`, and the release of its kernel.
fn with_bundle() -> (TempDir, String) {
    let folder = TempDir::with_prefix_in("own vm ", env!("CARGO_TARGET_TMPDIR")).unwrap();
    let release = write_bundle(folder.path());
    (folder, release)
}

fn write_bundle(folder: &Path) -> String {
    succeeded(vhca(folder, "bundle bundle").output().unwrap());
    let mut modules = fs::read_dir(folder.join("bundle/modules")).unwrap();
    modules.next().unwrap().unwrap().file_name().into_string().unwrap()
}

fn the_bundle_says_what_a_kernel_lacks() {
    let (folder, release) = with_bundle();
    for (config, release, cause) in [
        ("CONFIG_64BIT=y", &*release, "has no Rust support; vhca needs Linux"),
        ("CONFIG_RUST=y", "6.12.1", "6.12.1 is too old; vhca needs Linux"),
        ("", &release, "there are no headers"),
    ] {
        let headers = TempDir::new().unwrap();
        if !config.is_empty() {
            fs::write(headers.path().join(".config"), config).unwrap();
        }
        let mut build = Command::new(folder.path().join("bundle/build-driver"));
        assert_failed(
            build.arg(release).env("KDIR", headers.path()).output().unwrap(),
            1,
            &[cause],
        );
    }
    let series = fs::read_to_string(folder.path().join("bundle/driver/kernel-series")).unwrap();
    let other = format!("{}.999", series.trim());
    let config = format!("# Linux/x86 {other} Kernel Configuration\nCONFIG_RUST=y\n");
    fs::write(folder.path().join(".config"), config).unwrap();
    let build = format!("build -- env KDIR=. TMPDIR=/tmp bundle/build-driver {other}");
    let cause = format!("is Linux {other}, and linux-source");
    assert_failed(vhca(folder.path(), &build).output().unwrap(), 1, &[&cause]);
    assert_failed(vhca(folder.path(), "bundle bundle").output().unwrap(), 125, &["is not empty"]);
    let help = Command::new(folder.path().join("bundle/build-driver")).arg("--help").output();
    assert_failed(help.unwrap(), 2, &["usage: build-driver"]);
    assert_failed(vhca(folder.path(), "provider .").output().unwrap(), 125, &["no libibverbs"]);
}

fn the_bundle_builds_the_driver() {
    let (folder, release) = with_bundle();
    fs::remove_dir_all(folder.path().join("bundle/modules")).unwrap();
    let build = format!("build -- env TMPDIR=/tmp bundle/build-driver {release}");
    succeeded(vhca(folder.path(), &build).output().unwrap());
    let load = format!("rmmod vhca; insmod bundle/modules/{release}/vhca.ko; ibv_devices");
    let mut run = vhca(folder.path(), "run --sm none --timeout 2m -- sh -ec");
    assert!(
        succeeded(run.arg(load).env_remove("VHCA_KERNEL").output().unwrap()).contains("vhca_0")
    );
}

/// The example changes only in its paths, its accelerator, and in booting a kernel directly.
fn the_libvirt_example_boots() {
    install(
        "libvirt-daemon,libvirt-daemon-driver-qemu,libvirt-daemon-log,libvirt-clients,libxml2-utils,qemu-utils",
    );
    // The paths of libvirt's sockets must be short.
    let folder = TempDir::new().unwrap();
    let folder = folder.path();
    let here = folder.display();
    let release = write_bundle(folder);
    let example = fs::read_to_string(format!("{TOP}/qemu-config/examples/libvirt.xml")).unwrap();
    let boot = format!(
        "<kernel>/usr/lib/modules/{release}/vmlinuz.unsigned</kernel><initrd>{here}/initrd</initrd>\
         <cmdline>console=ttyS0 panic=-1 quiet</cmdline></os><on_reboot>destroy</on_reboot>"
    );
    let domain = example
        .replace("type='kvm'", "type='qemu'")
        .replace("/path/to", &here.to_string())
        .replace("/run/user/1000/vhca", &here.to_string())
        .replace("</os>", &boot)
        .replace(
            "<console type='pty'/>",
            &format!("<console type='file'><source path='{here}/console'/></console>"),
        );
    fs::write(folder.join("domain.xml"), domain).unwrap();
    fs::write(folder.join("example.xml"), example).unwrap();
    fs::copy(format!("{TOP}/tests/guest/libvirt/boot"), folder.join("boot")).unwrap();

    let mut server = Stopping(vhca(folder, "serve --socket hca0").spawn().unwrap());
    first_line(server.0.stdout.as_mut().unwrap());
    // libvirt needs /sys, which `vhca build` lacks, and a session needs a user other than root.
    let mut libvirt = Command::new("bwrap");
    libvirt.args([
        "--unshare-all",
        "--die-with-parent",
        "--uid",
        "1000",
        "--gid",
        "1000",
        "--ro-bind",
    ]);
    libvirt.arg(cache().join("root")).args(["/", "--ro-bind", "/sys", "/sys", "--proc", "/proc"]);
    libvirt.args(["--dev", "/dev", "--tmpfs", "/tmp", "--bind"]).args([folder, folder]);
    libvirt.args(["timeout", "10m", "./boot", &release]).current_dir(folder).env_clear();
    succeeded(libvirt.envs([("PATH", "/usr/sbin:/usr/bin"), ("HOME", "/tmp")]).output().unwrap());
    let console = text(&fs::read(folder.join("console")).unwrap());
    assert!(console.contains("10 iters in") && !console.contains("Call Trace"), "{console}");
}

fn a_container_with_another_rdma_core_runs_perftest() {
    let (folder, _) = with_bundle();
    let folder = folder.path();
    bootstrap(folder, "testing", &["--include=perftest,ibverbs-utils,ibverbs-providers"]);
    fs::create_dir(folder.join("image")).unwrap();
    let unpack = ["-xf", "root.tar", "-C", "image", "--no-same-owner", "--exclude=./dev/*"];
    succeeded(Command::new("tar").args(unpack).current_dir(folder).output().unwrap());
    succeeded(vhca(folder, "provider image").output().unwrap());
    let release = |top: &str| {
        fs::read_to_string(folder.join(top).join("usr/local/lib/vhca/rdma-core-release")).unwrap()
    };
    assert_ne!(release("image"), release("bundle/files"));

    let script = r#"mkdir /tmp/image; mount --bind image /tmp/image; cd /tmp/image
        for shared in dev sys; do mount --rbind /$shared $shared; done
        unshare --pid --fork --root=. --mount-proc sh -ec "$0"
        cp -L /usr/lib/x86_64-linux-gnu/libibverbs.so.1 /tmp/libibverbs.so.1.14.44.0
        ln -s libibverbs.so.1.14.44.0 /tmp/libibverbs.so.1; LD_LIBRARY_PATH=/tmp ibv_devices"#;
    let mut run = vhca(folder, "run --sm none --cpus 2 --timeout 5m -- unshare --mount sh -ec");
    let output = run.args([script, PERFTEST]).output().unwrap();
    let said = text(&output.stderr);
    assert!(succeeded(output).contains("BW average"));
    assert!(said.contains("and libibverbs is from 44; `vhca provider` builds one"), "{said}");
}

/// A running VM, with a root shell on its second serial port.
struct Vm {
    qemu: Stopping,
    shell: BufReader<UnixStream>,
    monitor: BufReader<UnixStream>,
}

impl Vm {
    /// `qemu` is the start of a shell command that runs QEMU with an HCA.
    fn start(folder: &Path, qemu: &str) -> Self {
        let line = format!(
            "exec {qemu} -display none -nic none -kernel vmlinuz -initrd initrd \
             -append 'root=/dev/vda rw console=ttyS0 systemd.debug_shell=ttyS1 mitigations=off' \
             -drive file=disk,format=raw,if=virtio,cache=unsafe -serial file:console \
             -serial unix:shell,server,nowait -qmp unix:monitor,server,nowait"
        );
        let mut command = vhca(folder, "build -- sh -c");
        let qemu = Stopping(command.arg(line).stderr(Stdio::inherit()).spawn().unwrap());
        // The folder's path may be too long for a socket's address.
        let short = TempDir::new().unwrap();
        std::os::unix::fs::symlink(folder, short.path().join("vm")).unwrap();
        let [shell, monitor] = ["vm/shell", "vm/monitor"].map(|name| {
            let mut stream = None;
            eventually(name, || {
                stream = UnixStream::connect(short.path().join(name)).ok();
                stream.is_some()
            });
            stream.unwrap()
        });
        let mut vm = Self { qemu, shell: BufReader::new(shell), monitor: BufReader::new(monitor) };
        vm.tell_qemu("qmp_capabilities", json!({})).unwrap();
        vm.wait_for_boot();
        vm
    }

    fn tell_qemu(&mut self, command: &str, arguments: Value) -> Result<(), String> {
        writeln!(self.monitor.get_mut(), "{}", json!({"execute": command, "arguments": arguments}))
            .unwrap();
        let mut lines = self.monitor.by_ref().lines().map(Result::unwrap);
        let answer = lines
            .find(|line| line.starts_with(r#"{"return""#) || line.starts_with(r#"{"error""#))
            .unwrap();
        if answer.starts_with(r#"{"return""#) { Ok(()) } else { Err(answer) }
    }

    fn wait_for_boot(&mut self) {
        self.shell.get_ref().set_read_timeout(Some(Duration::from_secs(600))).unwrap();
        self.shell.skip_until(b'#').unwrap();
        writeln!(self.shell.get_mut(), "PS1= PS2=; stty -echo").unwrap();
        self.run("systemctl is-system-running --wait || true");
    }

    /// What `script` prints. It must succeed.
    fn run(&mut self, script: &str) -> String {
        writeln!(self.shell.get_mut(), "(set -e; {script}); echo \"ended:\"$?").unwrap();
        let mut printed = Vec::new();
        loop {
            assert_ne!(self.shell.read_until(b'\n', &mut printed).unwrap(), 0, "QEMU has ended");
            if let Some((printed, status)) =
                text(&printed).split_once("ended:").filter(|end| !end.1.starts_with('"'))
            {
                assert_eq!(status.trim(), "0", "{script}\n{printed}");
                return printed.into();
            }
        }
    }

    fn check_hca(&mut self) {
        self.run("timeout 120 sh -c 'until ibv_devinfo | grep -q PORT_ACTIVE; do sleep 1; done' 2>/dev/null; udevadm settle");
        assert!(self.run(PERFTEST).contains("BW average"));
        self.run("test -c /dev/infiniband/rdma_cm; test -d /sys/module/ib_ipoib");
        let log = self.run("dmesg");
        assert!(!log.contains("Call Trace"), "{log}");
    }
}

fn a_debian_vm_keeps_its_hca_through_reboots_and_takes_another() {
    install("e2fsprogs");
    let (folder, release) = with_bundle();
    let folder = folder.path();
    fs::copy(vhca(folder, "").get_program(), folder.join("vhca")).unwrap();
    for example in ["qemu.sh", "vhca.service"] {
        fs::copy(format!("{TOP}/qemu-config/examples/{example}"), folder.join(example)).unwrap();
    }
    let backports = r#"sed -n 's/ trixie main/ trixie-backports main/p' "$1"/etc/apt/sources.list >"$1"/etc/apt/sources.list.d/backports.list"#;
    bootstrap(
        folder,
        "trixie",
        &[
            "--include=systemd-sysv,udev,initramfs-tools,zstd,rdma-core,ibverbs-utils,perftest",
            &format!("--setup-hook={backports}"),
            &format!(
                r#"--customize-hook=chroot "$1" apt-get install -y -t trixie-backports linux-image-{release}"#
            ),
            &format!("--customize-hook=download /boot/vmlinuz-{release} vmlinuz"),
            &format!("--customize-hook=download /boot/initrd.img-{release} initrd"),
            "--customize-hook=copy-in bundle /root",
            r#"--customize-hook=mkdir -p "$1"/root/.cargo/bin"#,
            "--customize-hook=copy-in vhca /root/.cargo/bin",
            "--customize-hook=copy-in vhca.service /etc/systemd/system",
        ],
    );
    succeeded(vhca(folder, "build -- mke2fs -q -t ext4 -d root.tar disk 3G").output().unwrap());

    let mut server =
        Stopping(vhca(folder, "serve --memory 1G --socket hca second").spawn().unwrap());
    let mut printed = String::new();
    BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut printed).unwrap();
    let mut vm = Vm::start(
        folder,
        &format!(
            "qemu-system-x86_64 -accel tcg -smp 2 {} -device pcie-root-port,id=spare,mem-reserve=16M",
            printed.trim()
        ),
    );
    vm.run("/root/bundle/install");
    vm.check_hca();
    vm.run("systemctl start vhca; test -S /run/vhca/hca0; systemctl stop vhca; ! systemctl is-failed vhca");

    // QEMU must refuse this, since it would abort.
    assert!(vm.tell_qemu("device_del", json!({"id": "vhca0"})).unwrap_err().contains("hotplug"));
    vm.run("echo 1 | tee /sys/class/infiniband/*/device/remove; test -z \"$(ls /sys/class/infiniband)\"");
    vm.run("echo 1 >/sys/bus/pci/rescan");
    vm.check_hca();

    let socket = json!({"type": "unix", "path": "second"});
    vm.tell_qemu(
        "device_add",
        json!({"driver": "vfio-user-pci", "bus": "spare", "socket": socket}),
    )
    .unwrap();
    vm.run("timeout 120 sh -c 'until [ $(ibv_devinfo | grep -c PORT_ACTIVE) = 2 ]; do sleep 1; done'; udevadm settle");
    let between = PERFTEST.replace("100 >", "100 -d $1 >").replace("100 127", "100 -d $2 127");
    assert!(
        vm.run(&format!("set -- $(ls /sys/class/infiniband); {between}")).contains("BW average")
    );

    writeln!(vm.shell.get_mut(), "reboot").unwrap();
    vm.wait_for_boot();
    vm.check_hca();

    writeln!(vm.shell.get_mut(), "poweroff").unwrap();
    eventually("QEMU has ended", || vm.qemu.0.try_wait().unwrap().is_some());
    Vm::start(folder, "./qemu.sh hca").check_hca();
    signal(&server.0, Signal::TERM);
    succeeded(server.output());
}
