//! The files and streams that vhca writes to, and signals where it waits. None of this needs a VM.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
};

use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::Value;

use crate::{
    command_line::{first_line, folder, serve},
    host::{Stopping, assert_failed, eventually, signal, succeeded, vhca, within},
    without_vm,
};

const TOPOLOGY: &str = "version = 1\nhca = [{ name = 'a', node = 0 }]\n";

pub fn trials() -> Vec<Trial> {
    without_vm(crate::trials!("outputs":
        a_file_has_one_writer,
        an_output_that_is_deleted_or_changed_fails_the_run,
        no_output_replaces_an_input,
        a_symlink_of_the_shared_folder_leads_no_output_out_of_it,
        a_closed_or_unread_stderr_stops_nothing,
        a_signal_ends_every_wait,
        a_resource_limit_is_named,
        a_rule_that_never_fired_is_named,
    ))
}

fn refusal(folder: &Path, options: &str) -> std::process::Output {
    vhca(folder, &format!("serve --socket refused {options}")).output().unwrap()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn a_file_has_one_writer() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    let (mut first, _) = serve(folder.path(), "a --capture wire --trace steps.json --stats stats");
    // The lock must pass to the file that replaces the first.
    eventually("the counters are written", || {
        fs::read(path("stats")).is_ok_and(|it| !it.is_empty())
    });
    symlink("wire", path("link")).unwrap();
    for options in [
        "--capture wire",
        "--stats link",
        "--trace steps.json",
        "--stats stats",
        "--trace ./stats",
        "--capture one --trace one",
        "--trace two --trace two",
    ] {
        assert_failed(refusal(folder.path(), options), 125, &["is writing to it"]);
    }
    assert!(!path("one").exists() && !path("two").exists());
    signal(&first.0, Signal::TERM);
    succeeded(first.output());
    assert!(read_json(&path("steps.json")).is_array() && read_json(&path("stats"))["version"] == 1);

    let mut redirected = vhca(folder.path(), "serve --socket a --stats log");
    let output = redirected.stdout(File::create(path("log")).unwrap()).output().unwrap();
    assert_failed(output, 125, &["standard output or standard error goes there too"]);
    serve(folder.path(), "b --capture /dev/null --trace /dev/null --stats /dev/stdout");
    let twice = vhca(folder.path(), "serve --socket a --capture /dev/fd/3 --stats /dev/fd/3");
    let output = within(&["sh", "-c", r#"exec "$@" 3>mixed"#, "sh"], &twice).output().unwrap();
    assert_failed(output, 125, &["is writing to it"]);
}

fn an_output_that_is_deleted_or_changed_fails_the_run() {
    let folder = folder();
    let [(mut deleted, _), (mut changed, _)] =
        ["a --trace steps", "b --capture wire"].map(|words| serve(folder.path(), words));
    fs::remove_file(folder.path().join("steps")).unwrap();
    fs::write(folder.path().join("wire"), "text").unwrap();
    for (server, cause) in [(&mut deleted, "has deleted it"), (&mut changed, "has changed it")] {
        signal(&server.0, Signal::TERM);
        assert_failed(server.output(), 125, &[cause]);
    }
}

fn no_output_replaces_an_input() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    fs::write(path("fabric"), TOPOLOGY).unwrap();
    fs::write(path("card"), "version = 1\n").unwrap();
    fs::hard_link(path("fabric"), path("alias")).unwrap();
    for options in [
        "--topology fabric --stats fabric",
        "--topology fabric --trace alias",
        "--profile card --capture card",
    ] {
        assert_failed(refusal(folder.path(), options), 2, &["it is the input"]);
    }
    let mut run = vhca(folder.path(), "run --stats card -- ./card");
    assert_failed(run.output().unwrap(), 2, &["it is the input ./card"]);
    let mut run = vhca(folder.path(), "run --trace card -- cat");
    run.stdin(File::open(path("card")).unwrap());
    assert_failed(run.output().unwrap(), 2, &["it is the input /dev/stdin"]);
    let mut server = vhca(folder.path(), "serve --socket a --stats card");
    assert_failed(server.env("VHCA_KEY_FILE", path("card")).output().unwrap(), 2, &["the input"]);
    let plot = vhca(folder.path(), "experiment atomics --profile card --plot card").output();
    assert_failed(plot.unwrap(), 2, &["it is the input card"]);
    assert_eq!(fs::read_to_string(path("fabric")).unwrap(), TOPOLOGY);
    assert_eq!(fs::read_to_string(path("card")).unwrap(), "version = 1\n");
}

fn a_symlink_of_the_shared_folder_leads_no_output_out_of_it() {
    let [shared, outside] = [folder(), folder()];
    fs::write(outside.path().join("file"), "precious").unwrap();
    fs::create_dir(shared.path().join("cache")).unwrap();
    symlink(outside.path().join("file"), shared.path().join("file")).unwrap();
    symlink(outside.path(), shared.path().join("folder")).unwrap();
    symlink("cache", shared.path().join("private")).unwrap();
    for options in ["--stats file", "--trace folder/new", "--capture private/new"] {
        let mut server = vhca(shared.path(), &format!("serve --socket a {options}"));
        let output = server.env("VHCA_CACHE", shared.path().join("cache")).output().unwrap();
        assert_failed(output, 125, &["leads out of its folder"]);
    }
    let absolute = shared.path().join("file");
    for name in ["../file".as_ref(), "../folder/new".as_ref(), absolute.as_path()] {
        let mut server = vhca(&shared.path().join("cache"), "serve --socket a --stats");
        assert_failed(server.arg(name).output().unwrap(), 125, &["leads out of its folder"]);
    }
    assert_eq!(fs::read_to_string(outside.path().join("file")).unwrap(), "precious");
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
}

fn a_closed_or_unread_stderr_stops_nothing() {
    for is_closed in [true, false] {
        let folder = folder();
        let (reader, writer) = std::io::pipe().unwrap();
        let _reader = (!is_closed).then_some(reader);
        let name = format!("test-{}-stderr", std::process::id());
        let words = format!("serve --socket a --name {name} --stats stats --fault fatal");
        let mut server = vhca(folder.path(), &words);
        let mut server = Stopping(server.stderr(writer.try_clone().unwrap()).spawn().unwrap());
        first_line(server.0.stdout.as_mut().unwrap());
        // `yes` fills the pipe, and the rule that never fires gives the server something to say.
        let _filler = Stopping(Command::new("yes").stdout(writer).spawn().unwrap());
        succeeded(vhca(folder.path(), &format!("fault --name {name} drop")).output().unwrap());
        signal(&server.0, Signal::TERM);
        eventually("it ends", || server.0.try_wait().unwrap().is_some());
        assert!(server.0.wait().unwrap().success());
        assert_eq!(read_json(&folder.path().join("stats"))["version"], 1);
    }
}

fn a_signal_ends_every_wait() {
    let folder = folder();
    let name = format!("test-{}-stopped", std::process::id());
    let (server, _) = serve(folder.path(), &format!("a --name {name}"));
    signal(&server.0, Signal::STOP);
    let mut fifos = Command::new("mkfifo");
    succeeded(fifos.args(["unread", "unwritten"]).current_dir(folder.path()).output().unwrap());
    let waits = [
        "inspect",
        "top",
        "fault",
        "down",
        "serve --socket b --capture unread",
        "serve --socket c --topology unwritten",
    ];
    let children = waits.map(|words| {
        let mut command = vhca(folder.path(), words);
        command.env("VHCA_CLUSTER", &name);
        let timeout = ["timeout", "--preserve-status", "--signal=INT", "--kill-after=60", "1"];
        within(&timeout, &command).spawn().unwrap()
    });
    for (words, child) in waits.iter().zip(children) {
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130), "{words}");
    }
}

fn a_resource_limit_is_named() {
    let folder = folder();
    for (limit, words, cause) in [
        ("-n 40", "run -- true", "(ulimit -n) is 40"),
        ("-f 100000", "run -- true", "(ulimit -f)"),
        ("-v 2000000", "run -- true", "(ulimit -v)"),
        ("-f 1", "experiment atomics --set counters=1 --plot plot.svg", "plot.svg: File too large"),
    ] {
        let limited = format!("ulimit {limit}; exec \"$@\"");
        let mut command = within(&["sh", "-c", &limited, "sh"], &vhca(folder.path(), words));
        assert_failed(command.stdout(Stdio::null()).output().unwrap(), 125, &[cause]);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn a_rule_that_never_fired_is_named() {
    let folder = folder();
    let name = format!("test-{}-unfired", std::process::id());
    let (mut server, _) = serve(folder.path(), &format!("a --name {name} --fault drop,qp=7"));
    let change = format!("fault --name {name} --clear link-down=node0 fail-qp");
    let said = vhca(folder.path(), &change).output().unwrap().stderr;
    assert_eq!(said, b"vhca: the fault rule `drop,qp=7` never fired\n");
    signal(&server.0, Signal::TERM);
    let said = crate::host::text(&server.output().stderr);
    assert!(said.contains("`fail-qp` never fired") && !said.contains("link-down"), "{said}");
}
