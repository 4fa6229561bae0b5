//! The static command inside the root file systems of other distributions, as an ordinary user.

use std::{fs, process::Command};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    host::{bootstrap, cache, succeeded, text},
    shipping::RELEASE,
    slow, trial, trials,
};

pub fn trials() -> Vec<Trial> {
    let debian = ["bookworm", "trixie", "testing"].map(|suite| {
        trial(format!("distributions::{suite}_runs_the_demo"), move || runs_the_demo(suite))
    });
    let others = trials!("distributions":
        a_root_with_only_busybox_runs_the_demo,
        an_old_system_without_apt_sets_up_from_the_mirror,
    );
    slow(debian.into_iter().chain(others)).collect()
}

struct System(TempDir);

impl System {
    fn empty() -> Self {
        let folder = TempDir::with_prefix_in("system", env!("CARGO_TARGET_TMPDIR")).unwrap();
        for name in ["root/usr/bin", "root/work", "root/dev", "root/proc", "root/tmp"] {
            fs::create_dir_all(folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    fn debian(suite: &str, packages: &str) -> Self {
        let system = Self::empty();
        bootstrap(system.0.path(), suite, &[&format!("--include={packages}")]);
        let unpack = ["-xf", "root.tar", "-C", "root", "--no-same-owner", "--exclude=./dev/*"];
        succeeded(Command::new("tar").args(unpack).current_dir(system.0.path()).output().unwrap());
        system
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join("root").join(name)
    }

    /// Runs a script with no capability, as a user who has no account there.
    fn sh(&self, script: &str) -> std::process::Output {
        let mut command = Command::new("bwrap");
        command.args(["--unshare-user", "--uid", "4242", "--die-with-parent"]);
        command.args(["--cap-drop", "ALL", "--bind"]).arg(self.path("")).arg("/");
        // bubblewrap's own /proc has covered parts, and would allow no sandbox inside this one.
        command.args([
            "--bind", "/proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/work",
        ]);
        command.arg("--ro-bind").arg(RELEASE.as_path()).arg("/release");
        for file in ["/etc/resolv.conf", "/etc/hosts"] {
            command.args(["--ro-bind", file, file]);
        }
        command.args([
            "--setenv",
            "PATH",
            "/release:/usr/bin:/bin",
            "--setenv",
            "HOME",
            "/work/a home",
        ]);
        command.args([
            "--unsetenv",
            "VHCA_CACHE",
            "--unsetenv",
            "XDG_CACHE_HOME",
            "/bin/sh",
            "-ec",
            script,
        ]);
        command.output().unwrap()
    }

    fn assert_runs_the_demo(&self, sandbox: &str) {
        let printed = succeeded(
            self.sh("vhca setup --import /release/vhca-setup.tar.zst; vhca doctor; vhca demo"),
        );
        assert!(printed.contains(sandbox) && printed.contains("ib_read_bw"), "{printed}");
    }
}

fn runs_the_demo(suite: &str) {
    System::debian(suite, "bubblewrap").assert_runs_the_demo("sandbox      bubblewrap");
}

fn a_root_with_only_busybox_runs_the_demo() {
    let system = System::empty();
    fs::copy(cache().join("root/usr/bin/busybox"), system.path("usr/bin/sh")).unwrap();
    std::os::unix::fs::symlink("usr/bin", system.path("bin")).unwrap();
    system.assert_runs_the_demo("only QEMU's own");
}

/// Debian 11 has the bubblewrap of RHEL 9.0, a util-linux older than Ubuntu 22.04's, and a keyring
/// and a debootstrap from before Debian 13. Without its apt, it stands in for all of them.
fn an_old_system_without_apt_sets_up_from_the_mirror() {
    let system = System::debian("bullseye", "bubblewrap,debootstrap,binutils,xz-utils");
    fs::remove_file(system.path("etc/os-release")).unwrap();
    fs::write(system.path("etc/os-release"), "ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n")
        .unwrap();
    succeeded(system.sh("rm -r /usr/bin/apt* /usr/bin/dpkg* /usr/share/keyrings; mv /usr/bin/wget /usr/bin/wget.off"));
    let doctor = text(&system.sh("VHCA_ARCHIVE= vhca doctor").stdout);
    assert!(doctor.contains("sudo sh -c 'dnf install -y wget'"), "{doctor}");

    // This machine's own apt may be told to overlook a mirror's dates, and vhca follows it.
    let settings = Command::new("apt-config").args(["dump", "Acquire"]).output().unwrap();
    let settings = text(&settings.stdout)
        .lines()
        .filter(|line| line.contains("::Check-"))
        .collect::<Vec<_>>()
        .join("\n");
    crate::host::install_script(
        &system.path("usr/bin/apt-config"),
        &format!("[ $1 != dump ] || echo '{settings}'"),
    );
    let script = "mv /usr/bin/wget.off /usr/bin/wget; export VHCA_ARCHIVE=; vhca demo; vhca setup --export setup";
    assert!(succeeded(system.sh(script)).contains("ib_read_bw"));
    assert!(system.path("work/setup").metadata().unwrap().len() < 500 << 20);
}
