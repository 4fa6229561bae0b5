//! Running the `vhca` command, and looking at the host's processes.

use std::{
    fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

pub const TOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The command, built and set up once. `VHCA` names another build, such as an installed one.
static VHCA: LazyLock<PathBuf> = LazyLock::new(|| {
    let named = std::env::var_os("VHCA").map(PathBuf::from);
    let mut command = named.as_ref().map_or_else(|| script("vhca"), Command::new);
    assert!(command.args(["setup", "--with", "driver"]).status().unwrap().success());
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    named.unwrap_or(Path::new(TOP).join(target).join("release/vhca"))
});

/// One of `scripts/`. The variables that describe this crate are removed, since `ring` is built
/// again whenever they change.
pub fn script(name: &str) -> Command {
    let mut command = Command::new(format!("{TOP}/scripts/{name}"));
    for (name, _) in std::env::vars_os() {
        let is_of_crate = |start| name.to_string_lossy().starts_with(start);
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].into_iter().any(is_of_crate) {
            command.env_remove(name);
        }
    }
    command
}

/// `vhca` with these words as arguments, to be run in `folder`. Every device is strict.
pub fn vhca(folder: &Path, words: &str) -> Command {
    let mut command = Command::new(&*VHCA);
    command.args(words.split_whitespace()).current_dir(folder).env("VHCA_STRICT", "1");
    // A test may have left a release's command there, which would fetch its set-up.
    command.env("VHCA_ARCHIVE", "");
    command.env("VHCA_KEY_FILE", concat!(env!("CARGO_TARGET_TMPDIR"), "/key"));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A `PATH` in which a script finds the command as `vhca`.
pub fn path_with_vhca() -> String {
    format!("{}:{}", VHCA.parent().unwrap().display(), std::env::var("PATH").unwrap())
}

/// `inner`, started by the program and arguments of `wrapper`.
pub fn within(wrapper: &[&str], inner: &Command) -> Command {
    let mut outer = Command::new(wrapper[0]);
    outer.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
    outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer.current_dir(inner.get_current_dir().unwrap());
    outer.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    outer
}

/// The folder of the set-up.
pub fn cache() -> PathBuf {
    let facts = succeeded(vhca(Path::new("/"), "doctor").output().unwrap());
    let cache = facts.lines().find_map(|line| line.strip_prefix("cache")).unwrap();
    cache.trim().rsplit_once(", with ").unwrap().0.into()
}

/// Adds packages to the root. If any is new, no guest may be running.
pub fn install(groups: &str) {
    succeeded(vhca(Path::new("/"), &format!("setup --with {groups}")).output().unwrap());
}

/// Installs a package on this machine, unless it has `program`. That takes root, and apt.
pub fn require(program: &str, package: &str) {
    let script = r#"command -v "$0" || { apt-get update; apt-get install -y "$1"; }"#;
    succeeded(Command::new("sh").args(["-c", script, program, package]).output().unwrap());
}

/// Lets programs be built on this machine, and run with `--root /`.
pub fn require_libibverbs() {
    let script = "test -e /usr/include/infiniband/verbs.h || { apt-get update; apt-get install -y libibverbs-dev; }";
    succeeded(Command::new("sh").args(["-c", script]).output().unwrap());
}

/// Makes `root.tar` with the host's mmdebstrap, which takes the host's settings for apt along.
pub fn bootstrap(folder: &Path, suite: &str, arguments: &[&str]) {
    require("mmdebstrap", "mmdebstrap");
    let mut command = Command::new("mmdebstrap");
    command.args(["--variant=apt", "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg"]);
    let dump =
        ["dump", "Acquire::Check-Valid-Until", "Acquire::Check-Date", "Acquire::http::Proxy"];
    let settings = succeeded(Command::new("apt-config").args(dump).output().unwrap());
    command.args(settings.lines().map(|setting| format!("--aptopt={setting}")));
    command.args(["--dpkgopt=force-unsafe-io", suite, "root.tar"]).args(arguments);
    succeeded(command.current_dir(folder).output().unwrap());
}

pub fn install_script(path: &Path, script: &str) {
    fs::write(path, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// A child that ends with its test.
pub struct Stopping(pub Child);

impl Stopping {
    /// Waits for its end. It must print less than a pipe holds to its standard error.
    pub fn output(&mut self) -> Output {
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        self.0.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        self.0.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status: self.0.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Stopping {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The standard output of a command that must have succeeded.
pub fn succeeded(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}\n{}{}",
        output.status,
        text(&output.stdout),
        text(&output.stderr)
    );
    text(&output.stdout)
}

/// Checks that a command ended with `status`, and said each of `words` on its standard error.
pub fn assert_failed(output: Output, status: i32, words: &[&str]) {
    let said = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(words.iter().all(|words| said.contains(words)), "expected {words:?} in:\n{said}");
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Waits for `condition`, for far longer than it should need.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// The /proc folders of the live processes whose command lines contain `mark`.
pub fn processes_with(mark: &str) -> Vec<PathBuf> {
    let folders = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
    folders
        .filter(|folder| {
            fs::read(folder.join("cmdline")).is_ok_and(|line| text(&line).contains(mark))
        })
        .collect()
}

/// The processes below `parent`, at any depth.
pub fn descendants(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("children")).ok());
    let children: Vec<u32> = lists
        .collect::<Vec<_>>()
        .join(" ")
        .split_whitespace()
        .map(|id| id.parse().unwrap())
        .collect();
    children.iter().flat_map(|&child| descendants(child)).chain(children.clone()).collect()
}

/// Tells whether a process's name begins with `name`. The QEMU that saves a checkpoint does not count.
pub fn named(name: &str) -> impl Fn(&u32) -> bool {
    move |process| {
        let read = |file| text(&fs::read(format!("/proc/{process}/{file}")).unwrap_or_default());
        read("comm").starts_with(name) && !read("cmdline").contains("checkpoint.console")
    }
}

/// A number from a /proc `status` file.
pub fn status_field(folder: &Path, name: &str) -> u64 {
    let status = fs::read_to_string(folder.join("status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}
