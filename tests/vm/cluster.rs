//! The cluster that the checks share. It boots when a check first asks for it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
    time::Duration,
};

use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;

use crate::host::{TOP, processes_with, succeeded, text, vhca};

pub const USUAL_CACHE: u32 = 4096;
pub const TINY_CACHE: u32 = 4;

/// Prints what the kernel has warned of since the last time. Its notes of the module's taint, of
/// a host that is slow to run it, and of what Linux's SCSI target lacks or does not log, are no warnings of ours.
const KERNEL_WARNINGS: &str = "dmesg --read-clear --level=emerg,alert,crit,err,warn \
    | grep -vE 'taints kernel|tainting kernel|hrtimer: interrupt took|sched: DL replenish lagged|MODE SENSE: unimplemented|srpt_recv_done: [0-9]+ callbacks suppressed' || true";

/// The kernel batches these counts on each CPU, so they must be gathered first.
pub const PINNED_PAGES: &str = "echo 1 >/proc/sys/vm/stat_refresh; awk '/^nr_foll_pin_acquired/ { n += $2 } /^nr_foll_pin_released/ { n -= $2 } END { print n }' /proc/vmstat";

static RUNNING: Mutex<Option<Cluster>> = Mutex::new(None);

/// What a check needs of its cluster.
#[derive(Clone, PartialEq)]
pub struct Shape {
    pub name: String,
    /// The options of `vhca up`. A topology file is one of `tests/guest`.
    pub options: String,
}

impl Shape {
    pub fn new(name: &str, options: &str) -> Self {
        Self { name: name.into(), options: options.into() }
    }

    /// A trial on a cluster of this shape. After a failure the next trial gets a new one.
    pub fn trial(&self, name: &str, check: impl FnOnce(&Cluster) + Send + 'static) -> Trial {
        let shape = self.clone();
        crate::trial(format!("{}::{name}", self.name), move || {
            let running = RUNNING.lock().unwrap().take().filter(|cluster| cluster.shape == shape);
            let cluster = running.unwrap_or_else(|| Cluster::boot(shape, guest_programs()));
            check(&cluster);
            cluster.assert_no_warnings();
            *RUNNING.lock().unwrap() = Some(cluster);
        })
    }
}

pub struct Cluster {
    pub folder: TempDir,
    pub name: String,
    shape: Shape,
    /// The objects that the kernel has on node0's device after the boot.
    kernel_objects: u64,
}

/// A trial on two nodes with caches of this size. With no subnet manager they can be quite idle.
pub fn trial(cache: u32, name: &str, check: impl FnOnce(&Cluster) + Send + 'static) -> Trial {
    let options = format!("--nodes 2 --cpus 2 --sm none --context-cache {cache}");
    Shape::new(&format!("cache_{cache}"), &options).trial(name, check)
}

/// A new folder with the files of `tests/guest`, and its programs built.
pub fn guest_programs() -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(format!("{TOP}/tests/guest")).unwrap().map(Result::unwrap) {
        if file.path().is_file() {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
    }
    let build =
        r#"for c in *.c; do gcc -O2 -Wall -Wextra -Werror -o "${c%.c}" "$c" -libverbs; done"#;
    succeeded(vhca(folder.path(), "build -- sh -ec").arg(build).output().unwrap());
    folder
}

pub const USUAL_MINUTES: u32 = 6;

/// The minutes after which something has hung. KASAN and lockdep make a guest several times slower.
fn patience(minutes: u32) -> u32 {
    if std::env::var_os("VHCA_KERNEL").is_some() { 4 * minutes } else { minutes }
}

pub fn shut_down() {
    RUNNING.lock().unwrap().take();
}

impl Cluster {
    pub fn boot(shape: Shape, folder: TempDir) -> Self {
        let name = format!("test-{}-{}", std::process::id(), shape.name.replace('_', "-"));
        let up = format!(
            "up --name {name} {} --memory 1G --timeout {}m --stats stats.json",
            shape.options,
            patience(60)
        );
        succeeded(vhca(folder.path(), &up).output().unwrap());
        let mut cluster = Self { folder, name, shape, kernel_objects: 0 };
        cluster.kernel_objects = cluster.objects();
        // The boot has warnings about QEMU's machine, but none may be ours or have a backtrace.
        let boot = cluster.sh(&format!("{KERNEL_WARNINGS}; ssh node1 \"{KERNEL_WARNINGS}\""));
        assert!(
            !["vhca", "infiniband", "Call Trace"].iter().any(|sign| boot.contains(sign)),
            "{boot}"
        );
        cluster
    }

    /// Runs a script on node0, in the shared folder. It must succeed.
    pub fn sh(&self, script: &str) -> String {
        self.sh_within(USUAL_MINUTES, script)
    }

    pub fn sh_within(&self, minutes: u32, script: &str) -> String {
        let file = self.folder.path().join("script");
        fs::write(file, format!("set -euo pipefail\n{script}\n")).unwrap();
        let mut ssh = vhca(self.folder.path(), &format!("ssh --name {} node0", self.name));
        // A process that is left behind must not keep ssh's streams open.
        let output = ssh
            .arg(format!("timeout -k 5 {}m bash script >output 2>&1", patience(minutes)))
            .output()
            .unwrap();
        let printed = text(&fs::read(self.folder.path().join("output")).unwrap_or_default());
        assert!(
            output.status.success(),
            "{}\n{script}\n{printed}{}",
            output.status,
            text(&output.stderr)
        );
        printed
    }

    /// Runs a subcommand of vhca on this cluster. It must succeed.
    pub fn vhca(&self, words: &str) -> String {
        succeeded(vhca(self.folder.path(), words).env("VHCA_CLUSTER", &self.name).output().unwrap())
    }

    /// Forgets the kernels' messages about faults, as long as none is a warning of a bug.
    pub fn forgive_faults(&self) {
        let log = self.sh("dmesg --read-clear; ssh node1 dmesg --read-clear");
        assert!(
            !["Call Trace", "WARNING", "BUG", "DMA-API"].iter().any(|sign| log.contains(sign)),
            "{log}"
        );
    }

    /// Forgets node1's one report with all of `signs`, of which it begins with the first.
    pub fn forgive_report(&self, signs: &[&str]) {
        let log = self.sh(&format!("ssh node1 \"{KERNEL_WARNINGS}\""));
        let lines: Vec<_> = log.lines().collect();
        let [first, .., last] = lines[..] else { return assert_eq!(log, "") };
        let is_one = first.contains(signs[0]) && log.matches("WARNING:").count() == 1;
        let is_known = signs.iter().all(|sign| log.contains(sign));
        assert!(is_one && last.contains("end trace") && is_known, "{log}");
        // DMA debugging falls silent after its first report.
        self.sh(
            "ssh node1 'mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug
            echo 1 >/sys/kernel/debug/dma-api/num_errors'",
        );
    }

    pub fn assert_no_warnings(&self) {
        assert_eq!(self.vhca("inspect breaches"), "none\n");
        assert_eq!(self.sh(&format!("{KERNEL_WARNINGS}; ssh node1 \"{KERNEL_WARNINGS}\"")), "");
    }

    /// Every counter, once the file has caught up.
    pub fn stats(&self) -> Value {
        thread::sleep(Duration::from_millis(2500));
        serde_json::from_slice(&fs::read(self.folder.path().join("stats.json")).unwrap()).unwrap()
    }

    /// The counters of node0's HCA.
    pub fn counters(&self) -> Value {
        self.stats()["hcas"][0].clone()
    }

    pub fn objects(&self) -> u64 {
        let counters = self.counters();
        count(&counters, "objects.created") - count(&counters, "objects.destroyed")
    }

    /// Checks that node0 has no pinned page, and no object on its device but the kernel's own.
    pub fn assert_nothing_is_left(&self) {
        assert_eq!(self.sh(PINNED_PAGES), "0\n");
        assert_eq!(self.objects(), self.kernel_objects);
        assert_eq!(self.sh("./check-verbs channel"), "");
    }

    /// The /proc folder of the process that hosts the device model.
    pub fn device_process(&self) -> PathBuf {
        processes_with(&format!("\0--name\0{}\0", self.name)).pop().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        vhca(Path::new("/"), &format!("down --name {}", self.name)).output().unwrap();
    }
}

/// The counter at a path such as `trapped.writes`.
pub fn count(counters: &Value, path: &str) -> u64 {
    path.split('.').fold(counters, |value, name| &value[name]).as_u64().unwrap()
}
