//! A user's project in the guests: `--share`, `--env`, `--forward`, and `exec`, `list` and `logs`.

use std::{
    ffi::OsStr,
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::Path,
    process::{Command, Stdio},
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    command_line::{first_line, folder},
    host::{Stopping, assert_failed, eventually, signal, succeeded, text, vhca},
    trials,
};

const AWKWARD: &str = "a b 'c' \"d\" $e:f=g\nh";

pub fn trials() -> Vec<Trial> {
    let quick = trials!("project": bad_options_are_named, build_gets_folders_and_variables);
    let light = trials!("project": the_innermost_share_decides_and_the_host_enforces_it);
    let usual = trials!("project": a_kept_cluster_takes_commands_variables_and_connections);
    [crate::without_vm(quick), crate::on_one_core(light), usual].into_iter().flatten().collect()
}

fn bad_options_are_named() {
    let [folder, shared] = [folder(), tempfile::tempdir().unwrap()];
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    symlink(folder.path(), shared.path().join("link")).unwrap();
    let shared = shared.path().display();
    for (words, status, cause) in [
        ("run --share missing:ro", 125, "cannot share `missing`: No such file"),
        ("build --share /etc/passwd", 125, "it is not a folder"),
        ("run --share /usr", 125, "it would hide their own"),
        ("run --share .:ro --share .", 2, "both with :ro and without"),
        (&format!("run --share {shared} --stats {shared}/link/s"), 125, "a guest could have made"),
        ("run --env 1A=b", 2, "begins with no digit"),
        ("run --env =b", 2, "begins with no digit"),
        ("run --env UID", 2, "lets nobody set UID"),
        ("run --forward 80", 2, "such as 8080:node0:80"),
        ("run --forward 2222:node0:22", 2, "asks for no password"),
        ("run --forward 8080:node1:80", 2, "there is no node1"),
        (&format!("run --forward {port}:node0:80"), 125, "Address already in use"),
        ("exec --node each", 2, "`all` stands for each"),
        ("exec --name never-started", 125, "is not up"),
    ] {
        let output = vhca(folder.path(), words).args(["--", "true"]).output().unwrap();
        assert_failed(output, status, &[cause]);
    }
}

/// Runs `script` in `source/build`, where only `source` and a folder apart, `$APART`, are read-only.
fn with_shares(words: &str, script: &str) {
    let [top, other] = [folder(), folder()];
    let (source, apart) = (top.path().join("source"), other.path().join(AWKWARD));
    for folder in [&source, &source.join("build"), &source.join("build/kept"), &apart] {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("file"), "old").unwrap();
    }
    let read_only = |folder: &Path| format!("--share={}:ro", folder.display());
    let mut command = vhca(&source.join("build"), words);
    command.args([read_only(&source), read_only(&apart), read_only("kept".as_ref())]);
    command.args(["--env", "APART", "--env", "UNSET", "--env", &format!("status={AWKWARD}")]);
    let script = format!(
        r#"printf %s "$status${{UNSET-}}"; cat "$APART/file" ../file kept/file; echo new >file; {script}
        for folder in "$APART" .. kept; do
            if echo new >"$folder/file" || touch "$folder/new" || rm "$folder/file"; then exit 1; fi
        done"#
    );
    let output =
        command.env("APART", &apart).args(["--", "bash", "-ec", &script]).output().unwrap();
    assert_eq!(succeeded(output), format!("{AWKWARD}oldoldold"));
    assert_eq!(fs::read_to_string(source.join("build/file")).unwrap(), "new\n");
}

fn build_gets_folders_and_variables() {
    with_shares("build", ":");
}

fn the_innermost_share_decides_and_the_host_enforces_it() {
    let script = r#"test ! -w .. -a ! -w kept -a ! -w "$APART"
        umount kept; mount -o remount,bind,rw ..; mount -o remount,bind,rw "$APART"
        if mv kept moved; then exit 1; fi"#;
    with_shares("run --sm none --memory 512M --timeout 5m", script);
}

/// Shuts its cluster down even if a check fails.
pub struct Kept<'a>(pub &'a Path, pub String);

impl Kept<'_> {
    pub fn vhca(&self, words: &str) -> Command {
        let mut command = vhca(self.0, words);
        command.env("VHCA_CLUSTER", &self.1);
        command
    }

    pub fn exec(&self, node: &str, script: &str) -> Command {
        let mut command = self.vhca(&format!("exec --node {node} -- bash -ec"));
        command.arg(script);
        command
    }

    fn listed(&self) -> Option<Value> {
        let all = succeeded(self.vhca("list --json").output().unwrap());
        serde_json::from_str::<Vec<Value>>(&all)
            .unwrap()
            .into_iter()
            .find(|it| it["name"] == self.1)
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        self.vhca("down").output().ok();
    }
}

fn a_kept_cluster_takes_commands_variables_and_connections() {
    crate::cluster::shut_down();
    let folder = folder();
    let kept = Kept(folder.path(), format!("project-{}", std::process::id()));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let up = format!("up --nodes 2 --sm none --memory 512M --timeout 10m --forward {port}:node1:7");
    succeeded(kept.vhca(&up).arg(format!("--env=WORDS={AWKWARD}")).output().unwrap());

    let listed = kept.listed().unwrap();
    assert_eq!([&listed["state"], &listed["nodes"]], [&json!("up"), &json!(["node0", "node1"])]);
    assert_eq!(listed["directory"].as_str(), folder.path().to_str());
    let both = kept.exec("0", r#"printf %s "$WORDS"; ssh node1 'printf %s "$WORDS"'"#).output();
    assert_eq!(succeeded(both.unwrap()), AWKWARD.repeat(2));

    let view = succeeded(kept.vhca("top --json --count 1 --interval 10ms").output().unwrap());
    let view: Value = serde_json::from_str(&view).unwrap();
    assert_eq!(
        [&view["ports"][0]["name"], &view["errors"][1]["timeouts"]],
        [&json!("node0:1"), &json!(0)]
    );
    let host = succeeded(kept.vhca("doctor --json").output().unwrap());
    let host: Value = serde_json::from_str(&host).unwrap();
    assert_eq!([&host["is_set_up"], &host["cache"]], [&json!(true), &json!(crate::host::cache())]);

    passes_everything_through(&kept);
    passes_signals_on(&kept);
    relays_both_ways(&kept, port);

    succeeded(kept.exec("1", r"printf 'a\033[2Jmark\n' >/dev/console").output().unwrap());
    eventually("the console has the mark", || {
        succeeded(kept.vhca("logs node1").output().unwrap()).contains("vhca: ready\na[2Jmark\n")
    });
    assert_failed(kept.vhca("logs node2").output().unwrap(), 125, &["has no node2"]);
    let mut follower = Stopping(kept.vhca("logs --follow").spawn().unwrap());
    assert_failed(
        kept.exec("0", "kill -KILL $(ps -o ppid= -p $PPID); sleep 5").output().unwrap(),
        125,
        &["node0 was lost"],
    );
    succeeded(kept.exec("0", "true").output().unwrap());
    succeeded(kept.vhca("down").output().unwrap());
    assert!(succeeded(follower.output()).contains("vhca: ready"));
    assert_eq!(kept.listed(), None);
}

fn passes_everything_through(kept: &Kept<'_>) {
    let arguments: [&[u8]; 5] = [b"", AWKWARD.as_bytes(), b"`id` * \\ !", b"--node", b"\xff\xfe"];
    let mut command = kept.exec("node1", r#"printf '%s\0' "$@"; cat; uname -n >&2; exit 255"#);
    command.arg("name").args(arguments.map(OsStr::from_bytes)).stdin(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, [&arguments.join(&0)[..], b"\0input"].concat());
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(255), "node1\n".into()));

    let output = kept
        .exec("all", r"printf 'one\ntwo'; echo err >&2; exit ${HOSTNAME#node}")
        .output()
        .unwrap();
    let mut lines: Vec<_> = text(&output.stdout).lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["node0: one", "node0: two", "node1: one", "node1: two"]);
    assert_failed(output, 1, &["node0: err\n", "node1: err\n", "status 1 on node1"]);
    assert_failed(kept.vhca("exec no-such-program").output().unwrap(), 127, &["not found"]);
    assert_failed(kept.exec("node2", "true").output().unwrap(), 125, &["has no node2"]);
}

fn passes_signals_on(kept: &Kept<'_>) {
    let script = "trap 'echo caught >&2; exit 9' TERM; echo ready; while :; do sleep 0.1; done";
    let mut child = Stopping(kept.exec("1", script).spawn().unwrap());
    assert_eq!(first_line(child.0.stdout.as_mut().unwrap()), "ready");
    signal(&child.0, Signal::TERM);
    assert_failed(child.output(), 9, &["caught"]);
}

/// The server answers only when the client has closed its half.
fn relays_both_ways(kept: &Kept<'_>, port: u16) {
    let server = "import socket; s = socket.create_server(('', 7)); print('ready', flush=True)
c = s.accept()[0]; c.sendall(c.makefile('rb').read()[::-1]); c.close()";
    let mut child = Stopping(kept.vhca("exec --node 1 python3 -c").arg(server).spawn().unwrap());
    assert_eq!(first_line(child.0.stdout.as_mut().unwrap()), "ready");
    let sent: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    let client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    (&client).write_all(&sent).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut answer = Vec::new();
    (&client).read_to_end(&mut answer).unwrap();
    assert!(answer.iter().eq(sent.iter().rev()));
    succeeded(child.output());
}
