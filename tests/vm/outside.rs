//! Other projects' own RDMA tests, unpatched. `Documentation/support.md` has their counts.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster,
    host::{self, path_with_vhca, succeeded, vhca},
    slow, trials,
};

const MANUAL: &str = include_str!("../../Documentation/support.md");

pub fn trials() -> Vec<Trial> {
    slow(trials!("outside": fabtests, sideway, valkey)).collect()
}

/// Checks the manual's row for `project`, which has its version and how many of its tests pass.
fn assert_documented(project: &str, version: &str, passed: usize) {
    let row = MANUAL.lines().find(|row| row.starts_with(&format!("| {project} "))).unwrap();
    assert!(row.contains(&format!("| {version} | {passed} |")), "{passed} pass, unlike in {row}");
}

fn new_folder() -> TempDir {
    cluster::shut_down();
    TempDir::with_prefix("outside").unwrap()
}

fn sh(folder: &Path, script: &str) -> String {
    let mut shell = Command::new("timeout");
    shell.args(["30m", "sh", "-ec", script]).current_dir(folder).env("PATH", path_with_vhca());
    succeeded(shell.env("VHCA_STRICT", "1").env_remove("CARGO_TARGET_DIR").output().unwrap())
}

/// Unpacks the upstream archive of a Debian source package, from the set-up's mirror.
fn fetch(folder: &Path, path: &str, sha256: &str) -> PathBuf {
    host::require("curl", "curl");
    let sources = sh(folder, "vhca run --sm none --timeout 2m -- cat /etc/apt/sources.list");
    let mirror = sources.split_whitespace().find(|word| word.contains("://")).unwrap();
    sh(
        folder,
        &format!(
            "curl --fail --location --output archive {mirror}/pool/main/{path}
        echo '{sha256}  archive' | sha256sum --check
        mkdir source; tar -xf archive -C source --strip-components=1"
        ),
    );
    folder.join("source")
}

fn fabtests() {
    let folder = new_folder();
    host::install("autoconf,automake,libfabric-dev,libtool");
    let sha256 = "1a66369772d5bb151737214af1c478993e969cf298e8f9ed369e7a2ab8d8c6df";
    let source = fetch(folder.path(), "libf/libfabric/libfabric_2.1.0.orig.tar.xz", sha256);
    let source = source.join("fabtests");
    sh(
        &source,
        "vhca build -- sh -c './autogen.sh && ./configure --prefix=$PWD/built --disable-efa && make -j4 install'",
    );

    // The runner gives a server one second to start, which under TCG is too close.
    let script = r#"sleep() { command sleep $(($1 * 3)); }; export -f sleep
        built/bin/fi_cq_test -p verbs -L 2000 >&2
        run() { bash scripts/runfabtests.sh -v -p "$PWD/built/bin" -g 10.0.4.100 -s node1-ib -c node0-ib "$@" node1 node0; }
        run -t unit,functional,short -f test_configs/verbs/verbs.exclude -e cq_test,msg_sockets verbs
        run -t functional -f test_configs/ofi_rxm/ofi_rxm.exclude -e msg 'verbs;ofi_rxm'"#;
    let words =
        "run --nodes 2 --memory 4G --timeout 45m --env FI_PROVIDER=verbs,ofi_rxm -- bash -ec";
    let printed = succeeded(vhca(&source, words).arg(script).output().unwrap());
    assert_documented("libfabric's fabtests", "2.1.0", 1 + printed.matches("result: Pass").count());
}

/// The crate is built on the host, and loads the host's libibverbs.
fn sideway() {
    const VERSION: &str = "0.4.3";
    let folder = new_folder();
    host::require_libibverbs();
    sh(folder.path(), "apt-get install -y cmake libclang-dev librdmacm-dev");
    let printed = sh(folder.path(), &format!(
        "cargo init --lib --vcs none --name fetcher; cargo add sideway@={VERSION}; cargo vendor >/dev/null
        mv vendor/sideway .; rm Cargo.toml; cd sideway
        export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='vhca run --root / --link roce --timeout 5m --'
        cargo test --locked --lib --test 'test_*'"
    ));
    assert_documented(
        "sideway",
        VERSION,
        printed.lines().filter(|it| it.ends_with("... ok")).count(),
    );
}

/// The runner looks for a device with a netdev, and ends with 0 whatever happens.
fn valkey() {
    let folder = new_folder();
    host::install("python3-netifaces");
    let sha256 = "d9bbd82eecb82f359e649a0007ad3dc1b47cc15afa626348ca86b73c4ae2c7ee";
    let source = fetch(folder.path(), "v/valkey/valkey_8.1.1+dfsg1.orig.tar.xz", sha256);
    let printed = sh(&source,
        "vhca build -- sh -c 'make -j4 BUILD_RDMA=yes MALLOC=libc valkey-server && make -C tests/rdma' >&2
        vhca run --link roce --cpus 2 --timeout 10m --env PYTHONUNBUFFERED=1 -- sh runtest-rdma");
    assert!(!printed.contains("[FAILED]"), "{printed}");
    assert_documented("Valkey", "8.1.1", printed.matches("test over 10.0.4.100 [OK]").count());
}
