//! `--root`: folders, archives, images and the host's own system.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
    sync::LazyLock,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster,
    command_line::folder,
    host::{
        self, Stopping, TOP, assert_failed, bootstrap, cache, eventually, succeeded, text, vhca,
    },
    slow, trials,
};

const AWKWARD: &str = "a b 'c' \"d\" $e:f=g\nh";
const SMALL: &str = "--sm none --memory 512M --timeout 10m";

pub fn trials() -> Vec<Trial> {
    let quick = trials!("roots": a_root_that_will_not_do_is_named, an_archive_stays_in_its_folder);
    let light = trials!("roots": commands_and_logins_run_in_the_root_and_never_change_it);
    let long = trials!("roots":
        a_program_of_the_hosts_runs_in_its_system_and_sees_no_secret,
        debian_12_runs_perftest_from_a_folder_archives_and_a_registry,
        a_root_with_odd_links_boots_and_is_safe_in_the_shared_folder,
        debian_12_passes_its_own_tests_of_the_builders,
        a_newer_rdma_core_gets_a_provider_from_its_source,
    );
    [crate::without_vm(quick), crate::on_one_core(light)]
        .into_iter()
        .flatten()
        .chain(slow(long))
        .collect()
}

fn sh(folder: &Path, script: &str) -> String {
    succeeded(Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap())
}

fn a_root_that_will_not_do_is_named() {
    let folder = folder();
    sh(
        folder.path(),
        "mkdir -p empty arm/bin; seq 100000 | tee text >empty/file; tar -czf whole empty; head -c 9000 whole >cut",
    );
    fs::write(
        folder.path().join("arm/bin/sh"),
        [&b"\x7fELF\x02\x01"[..], &[0; 12], &[183, 0]].concat(),
    )
    .unwrap();
    for (root, cause) in [
        ("missing", "cannot find missing"),
        ("/dev/null", "neither a folder nor an archive"),
        ("empty", "has no libibverbs"),
        ("whole", "whole has no libibverbs"),
        ("arm", "is for arm64"),
        ("text", "does not look like a tar archive"),
        ("cut", "unexpected end of file"),
    ] {
        for command in ["run", "build"] {
            let output = vhca(folder.path(), &format!("{command} --root {root} -- true")).output();
            assert_failed(output.unwrap(), 125, &[cause]);
        }
    }
}

fn an_archive_stays_in_its_folder() {
    let [folder, outside] = [folder(), folder()];
    symlink(outside.path(), folder.path().join("link")).unwrap();
    let outside_path = outside.path().display();
    let climb = "../".repeat(20);
    sh(
        folder.path(),
        &format!(
            "echo evil >file; tar -cPf up --transform 's|^|{climb}{outside_path}/|' file
        tar -cPf absolute --transform 's|^|{outside_path}/|' file
        tar -cf through link; tar -rf through --transform 's,^,link/,' file"
        ),
    );
    for archive in ["up", "absolute", "through"] {
        let output = vhca(folder.path(), &format!("run --root {archive} -- true")).output();
        assert_failed(output.unwrap(), 125, &[archive]);
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0, "{archive}");
    }
}

/// The set-up's own root needs no new provider.
fn commands_and_logins_run_in_the_root_and_never_change_it() {
    let (folder, root) = (folder(), cache().join("root"));
    let script = r#"printf %s "$1|$WORDS|$LD_LIBRARY_PATH|" >file; ibv_devices | grep -c vhca_0
        echo mark >/home/user/mark; test ! -e /opt/vhca/system/home/user/mark
        ssh node0 'cat /home/user/mark file; printf %s "$WORDS"'; vhca fault --json; exit 7"#;
    let mut run =
        vhca(folder.path(), &format!("run {SMALL} --user --env LD_LIBRARY_PATH=/x --root"));
    run.arg(&root).arg(format!("--env=WORDS={AWKWARD}"));
    let output = run.args(["--", "sh", "-ec", script, "sh", AWKWARD]).output().unwrap();
    assert_eq!(
        text(&output.stdout),
        format!("1\nmark\n{AWKWARD}|{AWKWARD}|/x|{AWKWARD}[]\n"),
        "{output:?}"
    );
    assert_eq!(output.status.code(), Some(7));
    assert!(!root.join("home/user/mark").exists());
}

fn a_program_of_the_hosts_runs_in_its_system_and_sees_no_secret() {
    cluster::shut_down();
    host::require_libibverbs();
    let [folder, neighbour] = [folder(), folder()];
    sh(folder.path(), &format!("cc -o transfer {TOP}/examples/project/transfer.c -libverbs"));
    let script = r#"./transfer; cat /etc/os-release
        for path in "$@"; do ! head -c1 "/opt/vhca/image$path" "$path" 2>/dev/null | grep -qa . || exit; done"#;
    let home = tempfile::NamedTempFile::new_in(std::env::home_dir().unwrap()).unwrap();
    let secrets =
        [home.path().into(), neighbour.path().join("file"), cache().join("root/etc/passwd")];
    secrets[..2].iter().for_each(|file| fs::write(file, "secret").unwrap());
    let mut run = vhca(folder.path(), &format!("run {SMALL} --root / -- sh -ec"));
    let output = run.args([script, "sh", "/etc/shadow"]).args(secrets).output().unwrap();
    let system = fs::read_to_string("/etc/os-release").unwrap();
    assert_eq!(succeeded(output), format!("the copy is intact\n{system}"));
}

/// A folder with Debian 12 in `root.tar`, and unpacked in `root`.
static DEBIAN_12: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("debian 12");
    fs::remove_dir_all(&folder).ok();
    fs::create_dir_all(folder.join("root")).unwrap();
    bootstrap(&folder, "bookworm", &["--include=perftest,python3-pyverbs,ibverbs-providers"]);
    sh(&folder, "tar -xf root.tar -C root --no-same-owner --exclude='./dev/*'");
    folder
});

/// Checks that both nodes are in the root, and that perftest passes between them.
fn assert_runs_perftest(root: &str, on_each_node: &str, expected: &str) {
    let script = format!("{on_each_node}; ssh node1 '{on_each_node}'; vhca-pair node1 ib_write_bw");
    let mut run = vhca(&DEBIAN_12, &format!("run --nodes 2 {SMALL} --root {root} -- sh -ec"));
    let printed = succeeded(run.arg(script).output().unwrap());
    assert!(
        printed.starts_with(&expected.repeat(2)) && printed.contains("BW average"),
        "{printed}"
    );
}

fn debian_12_runs_perftest_from_a_folder_archives_and_a_registry() {
    cluster::shut_down();
    host::install("images,docker-registry");
    let version = "cut -d. -f1 /etc/debian_version";
    assert_runs_perftest("root", version, "12\n");
    assert_runs_perftest("root.tar", version, "12\n");
    assert_runs_perftest("root --identity cx5", "ls /sys/class/infiniband", "mlx5_0\n");

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let settings =
        format!("{{version: 0.1, storage: {{inmemory: }}, http: {{addr: '127.0.0.1:{port}'}}}}");
    fs::write(DEBIAN_12.join("registry.yml"), settings).unwrap();
    let mut registry =
        vhca(&DEBIAN_12, "build --host-network -- docker-registry serve registry.yml");
    let registry = Stopping(registry.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    eventually("the registry listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());

    // The second layer deletes a file of the first.
    let reference = format!("docker://127.0.0.1:{port}/project:latest");
    let build = |script: &str| {
        let copy = r#"copy() { skopeo --insecure-policy --tmpdir . copy --dest-tls-verify=false oci:layout:a "$@"; }"#;
        let mut build = vhca(&DEBIAN_12, "build --host-network -- sh -ec");
        succeeded(build.args([&format!("{copy}\n{script}"), &reference]).output().unwrap())
    };
    build(
        r#"umoci init --layout layout; umoci new --image layout:a; umoci raw add-layer --image layout:a root.tar
        umoci insert --rootless --image layout:a --whiteout /etc/issue; umoci config --image layout:a --config.env 'MARK=a b'
        copy oci-archive:oci.tar; copy docker-archive:docker.tar; copy --dest-compress-format zstd "$0""#,
    );
    let marked = r#"test ! -e /etc/issue; echo "$MARK""#;
    assert_runs_perftest("oci.tar", marked, "a b\n");
    assert_runs_perftest(&reference, marked, "a b\n");

    let mark = |options: &str| {
        vhca(&DEBIAN_12, &format!("build {options} -- sh -ec")).arg(marked).output().unwrap()
    };
    assert_eq!(succeeded(mark("--root docker.tar")), "a b\n");
    assert_eq!(succeeded(mark("--root oci.tar --env MARK=own")), "own\n");
    build(r#"umoci config --image layout:a --config.env MARK=newer; copy "$0""#);
    assert_eq!(succeeded(mark(&format!("--root {reference}"))), "newer\n");
    assert_failed(mark(&format!("--root {reference}-not")), 125, &["manifest unknown"]);
    drop(registry);
    let offline = mark(&format!("--root {reference}"));
    assert!(text(&offline.stderr).contains("as it was last fetched"));
    assert_eq!(succeeded(offline), "newer\n");
}

fn a_root_with_odd_links_boots_and_is_safe_in_the_shared_folder() {
    cluster::shut_down();
    let folder = TempDir::new_in(&*DEBIAN_12).unwrap();
    sh(
        folder.path(),
        "cp -a ../root .; cd root; rm -r opt home root usr/local; mkdir -p var/opt
        ln -s /var/opt opt; ln -s var/home home; ln -s nowhere root; ln -s /nowhere usr/local
        printf 'root:x:0:0::/root:/bin/sh\\nother:x:1000:1000::/:/bin/sh' >etc/passwd",
    );
    // The host's own command comes first in the PATH.
    let own = vhca(folder.path(), "").get_program().to_owned();
    fs::copy(own, folder.path().join("vhca")).unwrap();
    let script = r#"id -un; id -gn; vhca fault; ! touch root/mark
        echo copied >/home/user/file
        /opt/vhca/outside scp node0:/home/user/file /tmp/copy; cat /tmp/copy"#;
    let words = format!("run {SMALL} --user --root root --env PATH=.:/usr/bin -- sh -ec");
    let output = vhca(folder.path(), &words).arg(script).output().unwrap();
    assert_eq!(succeeded(output), "user\nuser\nnone\ncopied\n");
    assert!(!folder.path().join("root/mark").exists());
}

/// The layout of an extended QP is what differs between that release's headers and the set-up's.
fn debian_12_passes_its_own_tests_of_the_builders() {
    cluster::shut_down();
    let script = "cp -r /usr/share/doc/rdma-core/tests /tmp; cd /tmp; gunzip -r tests
        python3 -W ignore tests/run_tests.py test_qpex test_cqex test_device 2>&1";
    let mut run = vhca(&DEBIAN_12, "run --sm none --timeout 15m --root root -- sh -ec");
    let printed = succeeded(run.arg(script).output().unwrap());
    let count = |before: &str| {
        let digits = printed
            .rsplit_once(before)
            .map_or("0", |(_, rest)| rest.split([' ', ')']).next().unwrap());
        digits.parse::<u32>().unwrap()
    };
    assert!(count("Ran ") >= count("skipped=") + 40, "{printed}");
}

fn a_newer_rdma_core_gets_a_provider_from_its_source() {
    cluster::shut_down();
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    bootstrap(folder.path(), "testing", &["--include=perftest"]);
    let mut provider = vhca(folder.path(), "provider root files");
    sh(folder.path(), "mkdir root; tar -xf root.tar -C root --no-same-owner --exclude='./dev/*'");
    let missing = format!("file://{}/rdma-core-{{version}}.tar.gz", folder.path().display());
    let output = provider.env("VHCA_RDMA_CORE", missing).output().unwrap();
    assert!(!text(&output.stderr).contains("{version}"));
    assert_failed(output, 125, &["cannot download", "VHCA_RDMA_CORE"]);

    let words = format!("run --nodes 2 {SMALL} --root root -- vhca-pair node1 ib_write_bw");
    assert!(succeeded(vhca(folder.path(), &words).output().unwrap()).contains("BW average"));
}
