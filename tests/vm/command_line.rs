//! What `vhca` promises to the scripts that call it.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt, net::UnixStream},
    path::Path,
    process::{Command, Stdio},
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::host::{Stopping, assert_failed, eventually, signal, succeeded, text, vhca};

pub fn trials() -> Vec<Trial> {
    let quick = crate::trials!("command_line":
        bad_input_is_named,
        a_full_disk_is_named,
        build_runs_against_the_guests_libraries,
        serve_outlives_bad_clients_and_names_unshared_ram,
        serve_takes_and_removes_only_its_own_sockets,
        serve_prints_a_path_that_fits_an_address,
    );
    let light = crate::trials!("command_line":
        run_passes_arguments_streams_and_status_through,
        a_kept_cluster_goes_up_and_down,
    );
    let usual = crate::trials!("command_line": nodes_share_the_folder_and_nothing_else, demo_prints_a_table);
    let rare = crate::trials!("command_line": two_runs_at_once_do_not_collide);
    let groups = [crate::without_vm(quick), crate::on_one_core(light), usual];
    groups.into_iter().flatten().chain(crate::slow(rare)).collect()
}

pub fn folder() -> TempDir {
    TempDir::with_prefix("a folder, 'quoted' ").unwrap()
}

pub fn run(folder: &Path, options: &str, script: &str) -> Command {
    let mut command =
        vhca(folder, &format!("run --memory 512M --timeout 5m {options} -- bash -ec"));
    command.arg(script);
    command
}

pub fn first_line(stream: impl std::io::Read) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

fn run_passes_arguments_streams_and_status_through() {
    let folder = folder();
    let arguments: [&[u8]; 6] =
        [b"", b"two words", b"$HOME `id` *", b"line\nbreak 'q\"", b"--nodes", b"\xff\xfe"];
    let script = r#"printf '%s\0' "$@"; cat; echo warning >&2; sleep 1000 2>&1 >/dev/null & sleep 1000 & exit 42"#;
    let mut command = run(folder.path(), "", script);
    // With a kernel of the user's, vhca also says that it builds the driver.
    command.env_remove("VHCA_KERNEL");
    let mut child = command
        .arg("bash")
        .args(arguments.map(OsStr::from_bytes))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let input: Vec<u8> = (0..=255).chain(*b"\n~.\r\n").collect();
    child.stdin.take().unwrap().write_all(&input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(42), "warning\n".into()));
    assert_eq!(output.stdout, [arguments.join(&0), vec![0], input].concat());
}

fn nodes_share_the_folder_and_nothing_else() {
    let folder = folder();
    let script = "id -un; pwd; echo 0 >shared; ssh node2 'hostname >>shared; touch /tmp/own'; cat shared; test ! -e /tmp/own
        ssh node1 ping -qc1 node2 >/dev/null; ping -qc1 node2-ib >/dev/null; test -z \"$(ip route show default)\"
        vhca-pair node2 ibv_rc_pingpong -n 10 | grep -c iters; kill -KILL $$";
    let output = run(folder.path(), "--user --nodes 3", script).output().unwrap();
    let path = folder.path().canonicalize().unwrap();
    assert_eq!(
        text(&output.stdout),
        format!("user\n{}\n0\nnode2\n1\n", path.display()),
        "{}",
        text(&output.stderr)
    );
    assert_eq!(output.status.code(), Some(128 + 9));
    assert_eq!(path.join("shared").metadata().unwrap().uid(), path.metadata().unwrap().uid());
}

fn two_runs_at_once_do_not_collide() {
    let folder = folder();
    let children = [("a", "b"), ("b", "a")].map(|(own, other)| {
        let script = format!("touch {own}; until test -e {other}; do sleep 0.1; done; vhca-pair node0 ibv_rc_pingpong -e -n 50");
        run(folder.path(), "", &script).spawn().unwrap()
    });
    for child in children {
        assert!(succeeded(child.wait_with_output().unwrap()).contains("50 iters"));
    }
}

fn a_kept_cluster_goes_up_and_down() {
    let folder = folder();
    let call = |words| {
        vhca(folder.path(), words)
            .env("VHCA_CLUSTER", format!("kept-{}", std::process::id()))
            .output()
            .unwrap()
    };
    assert_failed(call("ssh node0 true"), 125, &["is not up"]);
    succeeded(call("up --memory 512M --timeout 5m --fault drop,qp=999 --"));
    assert_failed(call("up"), 125, &["already up"]);
    assert_failed(call("clean"), 125, &["guests are running"]);
    assert_failed(call("ssh node1 true"), 125, &["has no node1"]);
    assert_eq!(succeeded(call("ssh 0 uname -n")), "node0\n");
    assert_eq!(call("ssh node0 -- exit 3").status.code(), Some(3));
    assert_eq!(succeeded(call("ssh -- uname -n")), "node0\n");
    assert_eq!(succeeded(call("ssh -- node0 uname -n")), "node0\n");
    let mut full =
        vhca(folder.path(), &format!("ssh --name kept-{} 0 echo lost", std::process::id()));
    let output = full.stdout(fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert_failed(output, 125, &["cannot write the command's output: No space left"]);
    assert_failed(call("down"), 0, &["the fault rule `drop,qp=999` never fired"]);
    assert_failed(call("ssh node0 true"), 125, &["is not up"]);
}

fn bad_input_is_named() {
    let folder = folder();
    for (words, status, cause) in [
        ("run --nodes 0 -- true", 2, "--nodes"),
        ("run --memory 64M -- true", 2, "at least 256M"),
        ("run --timeout soon -- true", 2, "such as 90s"),
        ("run --context-cache 3 -- true", 2, "power of two"),
        ("run --adversarial keys -- true", 2, "write --adversarial=keys"),
        ("run --check-ignore races -- true", 2, "the rules are buffer-reused, "),
        ("run --accel xen -- true", 2, "kvm, tcg"),
        ("run --sm mine -- true", 2, "opensm, none, manual"),
        ("run --nodes 3 --topology pair -- true", 2, "and only 2 qualify"),
        ("run --nodes node7 -- true", 2, "--nodes takes a number, or with --topology"),
        (
            "run --nodes host99 --topology cluster -- true",
            2,
            "there is no HCA `host99`; there are host00,",
        ),
        ("run --pace 2 -- true", 2, "expected a factor from 1e-9 to 1"),
        (
            "run --pace 1/1000 --link roce -- true",
            2,
            "--pace is for an InfiniBand fabric on one host",
        ),
        ("run --topology two-subnets --link roce -- true", 2, "routers are for InfiniBand"),
        ("run --topology two-subnets --nodes 1 -- true", 125, "the subnet of `node1` has no node"),
        ("run --partitions absent -- true", 125, "cannot read absent"),
        ("run --sm none --opensm-conf absent -- true", 2, "are for opensm"),
        ("run --topology torus -- true", 125, "cannot read the topology torus"),
        ("run --topology /etc/passwd -- true", 125, "/etc/passwd: this is neither TOML"),
        ("serve --topology pair --socket one", 2, "2 HCAs"),
        ("setup --mirror my.mirror/debian", 125, "`my.mirror/debian` is not an http or https URL"),
        ("setup --import /etc/passwd", 125, "cannot import /etc/passwd: it is not an archive"),
        ("setup --export /dev/null", 125, "cannot write /dev/null: it is not a regular file"),
        ("ssh uname -- -n", 2, "`uname`: nodes are called node0"),
        ("setup --with gcc-", 2, "name of a Debian package"),
        ("setup --with no-such-package", 125, "--with no-such-package: Debian has no such"),
        ("run --no-such-option -- true", 2, "--no-such-option"),
        ("run --memory 900T -- true", 125, "too little memory"),
        ("run --stats no/such/folder -- true", 125, "no/such/folder"),
        ("serve --socket no/such/folder", 125, "no/such/folder"),
        ("run --fault drop=2 -- true", 2, "`drop=2`: expected a share"),
        ("run --fault fatal,hca=node1 -- true", 2, "`node1`: no node has an HCA of this name"),
        ("run --capture no/such/file -- true", 125, "cannot write no/such/file"),
        ("run --driver . -- true", 125, "has no Kbuild or Makefile"),
        ("run --kernel . -- true", 125, "has no .config"),
        ("run --rxe-nodes 1 -- true", 2, "there is no node1"),
        ("run --rxe-nodes 0,x -- true", 2, "such as 1 or 1,2"),
        ("run --siw-nodes 1 -- true", 2, "there is no node1"),
        ("run --siw-nodes 0 --link roce -- true", 2, "--siw-nodes is for --link iwarp"),
        ("run --link iwarp --max-ack-timeout 10ms -- true", 2, "iWARP"),
        ("run --rxe-nodes 0 --link ib -- true", 2, "--rxe-nodes is for --link roce"),
        ("run --link roce --sm opensm -- true", 2, "RoCE has no subnet manager"),
        ("run --uplink no-such-tap -- true", 125, "cannot open the TAP device no-such-tap"),
        ("run --topology three-hosts -- true", 2, "choose with --host among a at"),
        ("run --topology three-hosts --host d -- true", 2, "the topology's hosts are a at"),
        ("run --topology pair --host a -- true", 2, "has no hosts"),
        ("run --profile cx9 -- true", 125, "cannot read the profile cx9"),
        ("run --fault dorp=2% -- true", 2, "a rule begins with one of drop,"),
        ("run --fault drop=200% -- true", 2, "`drop=200%`: expected a share"),
        ("run --server a --strict -- true", 2, "cannot be used with '--strict'"),
        ("run --server a --explain -- true", 2, "cannot be used with '--explain'"),
        ("doctor --explain", 2, "unexpected argument '--explain'"),
        ("top --name nobody", 125, "is not up"),
        ("serve --socket twice twice", 2, "twice is named twice"),
        ("build -- no-such-program", 127, "no-such-program"),
    ] {
        let output = vhca(folder.path(), words).env_remove("VHCA_STRICT").output().unwrap();
        assert_failed(output, status, &[cause]);
    }
    assert_failed(
        vhca(Path::new("/usr"), "run -- true").output().unwrap(),
        125,
        &["cannot share /usr"],
    );
    fs::create_dir(folder.path().join("kernel")).unwrap();
    let mut misplaced = vhca(folder.path(), "setup");
    assert_failed(
        misplaced.env("VHCA_CACHE", ".").output().unwrap(),
        125,
        &["`kernel` that is not vhca's"],
    );
    let without_tools = |words| {
        vhca(folder.path(), words)
            .env("PATH", "/nowhere")
            .env("VHCA_CACHE", "new")
            .output()
            .unwrap()
    };
    assert_failed(without_tools("run -- true"), 125, &["lacks bwrap", "install -y"]);
    let doctor = without_tools("doctor");
    assert!(doctor.status.code() == Some(1) && text(&doctor.stdout).contains("bubblewrap"));
    assert!(succeeded(vhca(folder.path(), "doctor").output().unwrap()).contains("accelerator"));
}

fn a_full_disk_is_named() {
    let folder = folder();
    let fill = r#"mount -t tmpfs -o size=4k full "$PWD" && cd "$PWD" && echo >filler && exec "$@""#;
    for (variable, words, cause) in [
        ("VHCA_CACHE", "setup", "too little disk space"),
        ("TMPDIR", "run -- true", "No space left"),
        ("NOTHING", "bundle here", "No space left"),
    ] {
        let command = vhca(folder.path(), words);
        let mut full = Command::new("unshare");
        full.arg("--mount")
            .args((!rustix::process::getuid().is_root()).then_some("--map-root-user"));
        full.args(["sh", "-c", fill, "sh"]).arg(command.get_program()).args(command.get_args());
        full.current_dir(folder.path()).env(variable, folder.path());
        assert_failed(full.output().unwrap(), 125, &[cause]);
    }
}

fn build_runs_against_the_guests_libraries() {
    let folder = folder();
    let script = "pwd; . /etc/os-release; echo $VERSION_CODENAME; test -e /usr/include/infiniband/verbs.h; touch made; ! touch /usr/made";
    let output = succeeded(vhca(folder.path(), "build -- sh -ec").arg(script).output().unwrap());
    assert_eq!(output, format!("{}\ntrixie\n", folder.path().canonicalize().unwrap().display()));
    assert!(folder.path().join("made").exists());
}

fn serve_outlives_bad_clients_and_names_unshared_ram() {
    let folder = folder();
    let socket = folder.path().join("hca");
    let log = folder.path().join("log");
    let mut server = Stopping(
        vhca(folder.path(), "serve --socket hca")
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap(),
    );
    let has_said = |words| fs::read_to_string(&log).unwrap().contains(words);
    eventually("it serves", || has_said("LID 1"));
    assert_eq!(socket.metadata().unwrap().mode() & 0o077, 0);
    let printed = first_line(server.0.stdout.as_mut().unwrap());
    let words = Command::new("sh").arg("-c").arg(format!("printf '%s\\n' {printed}")).output();
    let device = succeeded(words.unwrap()).lines().last().unwrap().parse::<serde_json::Value>();
    assert_eq!(device.unwrap()["socket"]["path"].as_str(), socket.canonicalize().unwrap().to_str());

    let version_without_end = [&[0, 0, 1, 0, 21][..], &[0; 15], b"x"].concat();
    UnixStream::connect(&socket).unwrap().write_all(&version_without_end).unwrap();
    let mut qemu = vhca(
        folder.path(),
        "build -- qemu-system-x86_64 -accel tcg -nodefaults -display none -m 256 -device",
    );
    let _qemu = Stopping(
        qemu.arg(r#"{"driver":"vfio-user-pci","socket":{"type":"unix","path":"hca"}}"#)
            .spawn()
            .unwrap(),
    );
    eventually("it names the cause", || has_said("RAM is not shared"));

    signal(&server.0, Signal::TERM);
    assert!(server.0.wait().unwrap().success() && !socket.exists());
}

/// A server that has made its sockets, and the first line of its arguments for QEMU.
pub fn serve(folder: &Path, sockets: &str) -> (Stopping, String) {
    let mut server = Stopping(vhca(folder, &format!("serve --socket {sockets}")).spawn().unwrap());
    let printed = first_line(server.0.stdout.as_mut().unwrap());
    (server, printed)
}

fn serve_takes_and_removes_only_its_own_sockets() {
    let folder = folder();
    let [kept, taken, replaced] = ["a", "b", "c"].map(|name| folder.path().join(name));
    let (mut first, _) = serve(folder.path(), "a b c");
    assert_failed(vhca(folder.path(), "serve --socket a").output().unwrap(), 125, &["in use"]);
    assert!(kept.exists());

    fs::remove_file(&taken).unwrap();
    let _second = serve(folder.path(), "b");
    fs::remove_file(&replaced).unwrap();
    fs::create_dir_all(replaced.join("notes")).unwrap();
    signal(&first.0, Signal::TERM);
    assert!(first.0.wait().unwrap().success());
    assert_eq!(
        [kept, taken, replaced.join("notes")].map(|path| path.exists()),
        [false, true, true]
    );
}

fn serve_prints_a_path_that_fits_an_address() {
    let folder = TempDir::with_prefix("deep".repeat(27)).unwrap();
    let (_server, printed) = serve(folder.path(), "hca");
    assert!(printed.contains(r#""path":"hca""#), "{printed}");
}

fn demo_prints_a_table() {
    let table = succeeded(vhca(folder().path(), "demo").output().unwrap());
    let figure = |row: &str| row.split_whitespace().rev().nth(1).unwrap().parse::<f64>().unwrap();
    assert_eq!(
        table.lines().filter(|row| row.starts_with("ib_") && figure(row) > 0.0).count(),
        8,
        "{table}"
    );
}
