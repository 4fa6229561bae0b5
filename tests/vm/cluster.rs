//! The two-node cluster that the checks share. It boots when a check first asks for it.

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

/// Prints what the kernel has warned of since the last time. Its notes of the module's taint, and
/// of a host that is slow to run it, are no warnings of ours.
const KERNEL_WARNINGS: &str = "dmesg --read-clear --level=emerg,alert,crit,err,warn \
    | grep -vE 'taints kernel|tainting kernel|hrtimer: interrupt took|sched: DL replenish lagged' || true";

static RUNNING: Mutex<Option<Cluster>> = Mutex::new(None);

pub struct Cluster {
    folder: TempDir,
    name: String,
    cache: u32,
}

/// A trial on a cluster with caches of this size. After a failure the next trial gets a new one.
pub fn trial(cache: u32, name: &str, check: impl FnOnce(&Cluster) + Send + 'static) -> Trial {
    crate::trial(format!("cache_{cache}::{name}"), move || {
        let running = RUNNING.lock().unwrap().take().filter(|cluster| cluster.cache == cache);
        let cluster = running.unwrap_or_else(|| Cluster::boot(cache));
        check(&cluster);
        cluster.assert_no_warnings();
        *RUNNING.lock().unwrap() = Some(cluster);
    })
}

pub fn shut_down() {
    RUNNING.lock().unwrap().take();
}

impl Cluster {
    fn boot(cache: u32) -> Self {
        let folder = TempDir::new().unwrap();
        for file in fs::read_dir(format!("{TOP}/tests/guest")).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        for program in ["check-data", "check-verbs"] {
            let build = format!(
                "build -- gcc -O2 -Wall -Wextra -Werror -o {program} {program}.c -libverbs"
            );
            succeeded(vhca(folder.path(), &build).output().unwrap());
        }
        let name = format!("test-{}-{cache}", std::process::id());
        let up = format!(
            "up --name {name} --nodes 2 --cpus 2 --memory 1G --timeout 40m --stats stats.json --context-cache {cache}"
        );
        succeeded(vhca(folder.path(), &up).output().unwrap());
        let cluster = Self { folder, name, cache };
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
        let file = self.folder.path().join("script");
        fs::write(file, format!("set -euo pipefail\n{script}\n")).unwrap();
        let mut ssh = vhca(self.folder.path(), &format!("ssh --name {} node0", self.name));
        // A process that is left behind must not keep ssh's streams open.
        let output = ssh.arg("timeout -k 5 240 bash script >output 2>&1").output().unwrap();
        let printed = text(&fs::read(self.folder.path().join("output")).unwrap_or_default());
        assert!(
            output.status.success(),
            "{}\n{script}\n{printed}{}",
            output.status,
            text(&output.stderr)
        );
        printed
    }

    fn assert_no_warnings(&self) {
        assert_eq!(self.sh(&format!("{KERNEL_WARNINGS}; ssh node1 \"{KERNEL_WARNINGS}\"")), "");
    }

    /// The counters of node0's HCA, once the file has caught up.
    pub fn counters(&self) -> Value {
        thread::sleep(Duration::from_millis(2500));
        let stats: Value =
            serde_json::from_slice(&fs::read(self.folder.path().join("stats.json")).unwrap())
                .unwrap();
        stats["hcas"][0].clone()
    }

    /// The /proc folder of the process that hosts the device model.
    pub fn device_process(&self) -> PathBuf {
        processes_with(&format!("\0{}\0--nodes", self.name)).pop().unwrap()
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
