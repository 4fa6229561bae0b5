//! The cluster that the checks share. It boots when a check first asks for it.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
    thread,
    time::{Duration, Instant},
};

use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    host::{self, TOP, processes_with, succeeded, text, vhca},
    shell::Shell,
};

pub const USUAL_CACHE: u32 = 4096;
pub const TINY_CACHE: u32 = 4;
pub const USUAL_MINUTES: u32 = 6;

/// What the checks on shared clusters need. The root cannot change under a guest.
pub const PACKAGES: &str =
    "mpi,storage,debug,fio,kexec-tools,libjson-c-dev,python3-pytest,virtiofsd";

/// Prints what the kernel has warned of since the last time.
const KERNEL_WARNINGS: &str = "dmesg --read-clear --level=emerg,alert,crit,err,warn";
/// These are no warnings of ours: the module's taint, a host that is slow to run the guest, and what
/// Linux's SCSI target lacks or does not log.
const HARMLESS: [&str; 6] = [
    "taints kernel",
    "tainting kernel",
    "hrtimer: interrupt took",
    "sched: DL replenish lagged",
    "MODE SENSE: unimplemented",
    "srpt_recv_done: ",
];

/// The kernel batches these counts on each CPU, so they must be gathered first.
pub const PINNED_PAGES: &str =
    "echo 1 >/proc/sys/vm/stat_refresh; mapfile -t counts </proc/vmstat; pins=0
    for count in \"${counts[@]}\"; do case $count in
        nr_foll_pin_acquired*) pins=$((pins + ${count#* })) ;;
        nr_foll_pin_released*) pins=$((pins - ${count#* })) ;;
    esac; done; echo $pins";
/// A process that a check has killed gets this long to give its objects back.
const TEARDOWN: Duration = Duration::from_secs(30);

static RUNNING: Mutex<Option<Cluster>> = Mutex::new(None);

/// The files of `tests/guest`, with its programs built.
static GUEST_PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    host::install(PACKAGES);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guest-programs");
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(&folder).unwrap();
    copy_files(&Path::new(TOP).join("tests/guest"), &folder);
    let build = "make -j $(nproc) CFLAGS='-g -O2 -Wall -Wextra -Werror' LDLIBS='-libverbs -lrdmacm' $(basename -s .c *.c)";
    succeeded(vhca(&folder, "build -- sh -ec").arg(build).output().unwrap());
    folder
});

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

    /// A trial on a cluster of this shape, which it must leave with no kernel warning and no leak.
    /// After a failure the next trial gets a new cluster.
    pub fn trial(&self, name: &str, check: impl FnOnce(&Cluster) + Send + 'static) -> Trial {
        let shape = self.clone();
        crate::trial(format!("{}::{name}", self.name), move || {
            let running = RUNNING.lock().unwrap().take().filter(|cluster| cluster.shape == shape);
            let cluster = running.unwrap_or_else(|| Cluster::boot(shape, guest_programs()));
            check(&cluster);
            cluster.assert_no_leaks();
            cluster.assert_no_warnings();
            *RUNNING.lock().unwrap() = Some(cluster);
        })
    }
}

pub struct Cluster {
    pub folder: TempDir,
    pub name: String,
    shape: Shape,
    /// The shells on node0 and node1.
    shells: RefCell<[Shell; 2]>,
    /// The objects that the kernels have on the first two HCAs when no process has any.
    kernel_objects: Cell<[u64; 2]>,
}

/// A trial on two nodes with caches of this size. With no subnet manager they can be quite idle.
pub fn trial(cache: u32, name: &str, check: impl FnOnce(&Cluster) + Send + 'static) -> Trial {
    let options = format!("--nodes 2 --cpus 2 --sm none --context-cache {cache}");
    Shape::new(&format!("cache_{cache}"), &options).trial(name, check)
}

/// A new folder with the files of `tests/guest`, and its programs.
pub fn guest_programs() -> TempDir {
    let folder = TempDir::new().unwrap();
    copy_files(&GUEST_PROGRAMS, folder.path());
    folder
}

fn copy_files(from: &Path, to: &Path) {
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if file.path().is_file() {
            fs::copy(file.path(), to.join(file.file_name())).unwrap();
        }
    }
}

/// The time after which something has hung. KASAN and lockdep make a guest several times slower.
fn patience(minutes: u32) -> Duration {
    Duration::from_secs(60)
        * minutes
        * if std::env::var_os("VHCA_KERNEL").is_some() { 4 } else { 1 }
}

pub fn shut_down() {
    RUNNING.lock().unwrap().take();
}

impl Cluster {
    pub fn boot(shape: Shape, folder: TempDir) -> Self {
        let name = format!("test-{}-{}", std::process::id(), shape.name.replace('_', "-"));
        let up = format!(
            "up --name {name} {} --memory 1G --timeout {} --stats stats.json",
            shape.options,
            patience(60).as_secs()
        );
        succeeded(vhca(folder.path(), &up).output().unwrap());
        let shells = ["node0", "node1"].map(|node| Shell::open(&name, node)).into();
        let cluster = Self { folder, name, shape, shells, kernel_objects: Cell::default() };
        cluster.kernel_objects.set(cluster.objects_of_both());
        // The boot has warnings about QEMU's machine, but none may be ours or have a backtrace.
        let boot = cluster.kernel_warnings().concat();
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
        let [file, output] = ["script", "output"].map(|name| self.folder.path().join(name));
        fs::write(file, format!("set -euo pipefail\n{script}\n")).unwrap();
        // A process that an earlier script has left behind may still write to the old file.
        fs::remove_file(&output).ok();
        let shell = &mut self.shells.borrow_mut()[0];
        shell.start("(. ./script) >output 2>&1 </dev/null");
        let outcome = shell.finish(patience(minutes));
        let printed = text(&fs::read(output).unwrap_or_default());
        outcome.unwrap_or_else(|problem| panic!("{problem}{script}\n{printed}"));
        printed
    }

    /// Takes note that node1 runs a new kernel.
    pub fn reconnect_to_node1(&self) {
        self.shells.borrow_mut()[1] = Shell::open(&self.name, "node1");
        self.kernel_objects.set(self.objects_of_both());
    }

    /// What a command prints on node0 and on node1.
    fn on_both(&self, command: &str) -> [String; 2] {
        let mut shells = self.shells.borrow_mut();
        shells.iter_mut().for_each(|shell| shell.start(command));
        shells.each_mut().map(|shell| shell.finish(patience(USUAL_MINUTES)).unwrap())
    }

    /// Runs a subcommand of vhca on this cluster. It must succeed.
    pub fn vhca(&self, words: &str) -> String {
        succeeded(vhca(self.folder.path(), words).env("VHCA_CLUSTER", &self.name).output().unwrap())
    }

    fn kernel_warnings(&self) -> [String; 2] {
        let is_harmless = |line: &str| {
            let is_rate_limit = line.contains("callbacks suppressed") || !line.contains("srpt_");
            is_rate_limit && HARMLESS.iter().any(|sign| line.contains(sign))
        };
        self.on_both(KERNEL_WARNINGS)
            .map(|log| log.split_inclusive('\n').filter(|line| !is_harmless(line)).collect())
    }

    /// Forgets the kernels' messages about injected failures, as long as none is a warning of a bug.
    pub fn forgive_faults(&self) {
        let log = self.on_both("dmesg --read-clear").concat();
        assert!(
            !["Call Trace", "WARNING", "BUG", "DMA-API"].iter().any(|sign| log.contains(sign)),
            "{log}"
        );
        // A reset has taken objects away without destroying them.
        self.assert_no_pins();
        self.kernel_objects.set(self.objects_of_both());
    }

    /// Forgets node1's one report with all of `signs`, of which it begins with the first.
    pub fn forgive_report(&self, signs: &[&str]) {
        let [own, log] = self.kernel_warnings();
        assert_eq!(own, "");
        let lines: Vec<_> = log.lines().collect();
        let [first, .., last] = lines[..] else { return assert_eq!(log, "") };
        let is_one = first.contains(signs[0]) && log.matches("WARNING:").count() == 1;
        let is_known = signs.iter().all(|sign| log.contains(sign));
        assert!(is_one && last.contains("end trace") && is_known, "{log}");
        // DMA debugging falls silent after its first report.
        self.sh("ssh node1 'echo 1 >/sys/kernel/debug/dma-api/num_errors'");
    }

    pub fn assert_no_warnings(&self) {
        assert_eq!(self.vhca("inspect breaches"), "none\n");
        assert_eq!(self.kernel_warnings().concat(), "");
    }

    /// Every counter.
    pub fn stats(&self) -> Value {
        serde_json::from_str(&self.vhca("inspect counters --json")).unwrap()
    }

    /// The counters of node0's HCA.
    pub fn counters(&self) -> Value {
        self.stats()["hcas"][0].take()
    }

    fn objects_of_both(&self) -> [u64; 2] {
        let stats = self.stats();
        [0, 1].map(|hca| &stats["hcas"][hca]).map(|counters| {
            count(counters, "objects.created") - count(counters, "objects.destroyed")
        })
    }

    fn assert_no_pins(&self) {
        assert_settles(|| self.on_both(PINNED_PAGES), ["0\n"; 2].map(String::from));
    }

    /// Checks that neither node has a pinned page. Without kernel clients, which make objects when
    /// they like, the devices must also have no objects but those of the boot.
    fn assert_no_leaks(&self) {
        self.assert_no_pins();
        if self.shape.options.contains("--sm none") {
            assert_settles(|| self.objects_of_both(), self.kernel_objects.get());
        }
    }

    /// Checks that nothing has leaked, and that the device still works.
    pub fn assert_nothing_is_left(&self) {
        self.assert_no_leaks();
        assert_eq!(self.sh("./check-verbs channel"), "");
    }

    /// The /proc folder of the process that hosts the device model.
    pub fn device_process(&self) -> PathBuf {
        processes_with(&format!("\0up\0--name\0{}\0", self.name)).pop().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        vhca(Path::new("/"), &format!("down --name {}", self.name)).output().unwrap();
    }
}

fn assert_settles<T: PartialEq + std::fmt::Debug>(read: impl Fn() -> T, expected: T) {
    let start = Instant::now();
    loop {
        let found = read();
        if found == expected {
            return;
        }
        assert!(start.elapsed() < TEARDOWN, "a leak: {found:?} are left, and not {expected:?}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// The counter at a path such as `trapped.writes`.
pub fn count(counters: &Value, path: &str) -> u64 {
    path.split('.').fold(counters, |value, name| &value[name]).as_u64().unwrap()
}
