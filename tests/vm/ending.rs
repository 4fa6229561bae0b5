//! How a run ends, and what the host can do to it.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{
    cluster::guest_programs,
    command_line::{first_line, folder, run},
    host::{
        Stopping, assert_failed, descendants, eventually, named, signal, succeeded, text, vhca,
        within,
    },
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let usual = trials!("ending": the_end_keeps_slow_output_and_mapped_pages);
    let light = trials!("ending":
        a_timeout_gives_a_signal_the_console_and_the_terminal_back,
        a_panic_shows_the_console,
        a_failed_boot_says_which_process_ended,
        ctrl_c_reaches_the_command_and_leaves_nothing_behind,
        sigkill_leaves_nothing_behind,
    );
    let rare = trials!("ending":
        a_command_that_ignores_sigterm_is_ended_with_an_unread_trace,
        a_filter_that_never_ends_is_named,
        a_killed_ssh_is_not_taken_for_the_command,
        a_boot_that_hangs_is_given_up,
        a_stop_and_a_slow_reader_do_not_time_a_command_out,
        a_run_in_the_background_of_a_terminal_is_not_stopped,
        a_node_that_cannot_write_back_fails_the_run,
        down_ends_a_cluster_whose_trace_is_not_read,
    );
    usual.into_iter().chain(crate::on_one_core(light)).chain(slow(rare)).collect()
}

fn kill_descendant(child: &Stopping, name: &str) {
    eventually(name, || descendants(child.0.id()).iter().any(named(name)));
    let process = descendants(child.0.id()).into_iter().find(named(name)).unwrap();
    kill_process(Pid::from_raw(process.cast_signed()).unwrap(), Signal::KILL).unwrap();
}

fn the_end_keeps_slow_output_and_mapped_pages() {
    let folder = guest_programs();
    let script = r#"read -r < <(./check-files map mapped0 2>&1); read -r < <(ssh node1 ./check-files map mapped1)
        ssh node1 'setsid sh -c "trap \"echo bye >farewell; exit\" TERM; while :; do sleep 1 & wait; done" &>/dev/null &'
        echo late > >(exec >filtered 2>&1; sleep 1; cat)
        exec > >(sleep 3; exec tee log); seq 100000; echo passed"#;
    let options = "--nodes 2 --sm none --fault drop,qp=999";
    let mut child = Stopping(run(folder.path(), options, script).spawn().unwrap());
    let mut stdout = child.0.stdout.take().unwrap();
    let mut printed = Vec::new();
    while stdout.by_ref().take(16384).read_to_end(&mut printed).unwrap() > 0 {
        thread::sleep(Duration::from_millis(50));
    }
    let said = std::io::read_to_string(child.0.stderr.take().unwrap()).unwrap();
    assert!(child.0.wait().unwrap().success(), "{said}");
    assert!(said.ends_with("vhca: the fault rule `drop,qp=999` never fired\n"), "{said}");
    assert!(
        text(&printed).ends_with("100000\npassed\n") && text(&printed).lines().count() == 100_001
    );
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert!(read("log") == printed);
    assert!(read("mapped0") == [b'x'; 8192] && read("mapped1") == [b'x'; 8192]);
    assert_eq!([read("farewell"), read("filtered")], [&b"bye\n"[..], b"late\n"]);
}

fn a_timeout_gives_a_signal_the_console_and_the_terminal_back() {
    let folder = folder();
    let session = r#"stty -g >before
        "$VHCA" run --sm none --memory 512M --timeout 6 --stats stats.json -- sh -c 'tty >tty; echo last words >/dev/console
            trap "sleep 1; echo report | tee report; exit" TERM; sleep 1000 & wait'
        echo status $?; stty -g >after"#;
    let mut script = Command::new("script");
    script.args(["-qc", session, "/dev/null"]).current_dir(folder.path()).env("SHELL", "/bin/sh");
    script.env("VHCA", vhca(folder.path(), "").get_program());
    let shown = succeeded(script.output().unwrap());
    for words in ["report", "timed out after 6s", "last words", "status 124"] {
        assert!(shown.contains(words), "no `{words}` in {shown}");
    }
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(read("tty").starts_with("/dev/pts/") && read("stats.json").contains("\"doorbells\""));
    assert_eq!([read("report"), read("after")], ["report\n".into(), read("before")]);
}

fn a_panic_shows_the_console() {
    let crash = run(folder().path(), "--sm none", "echo c >/proc/sysrq-trigger").output().unwrap();
    assert_failed(crash, 125, &["node0 had a kernel panic", "sysrq triggered crash"]);
}

fn a_failed_boot_says_which_process_ended() {
    let folder = folder();
    for (name, said) in [
        ("qemu", "failed to boot: signal 9 killed its QEMU"),
        ("vhca-files", "signal 9 killed the server of its"),
    ] {
        let mut child = Stopping(run(folder.path(), "", "true").spawn().unwrap());
        kill_descendant(&child, name);
        assert_failed(child.output(), 125, &["node0 ", said]);
    }
}

/// Starts a run, and ends it by `end`. Returns its exit status and the rest of its output.
fn interrupt(end: impl Fn(&Stopping)) -> (Option<i32>, String) {
    let is_alive = |process: &u32| {
        fs::read(format!("/proc/{process}/cmdline")).is_ok_and(|line| !line.is_empty())
    };
    let [folder, temporary] = [folder(), folder()];
    let script = "trap 'sleep 1; echo report; exit' INT; echo running; sleep 1000";
    let mut command = run(folder.path(), "--sm none", script);
    let mut child =
        Stopping(command.env("TMPDIR", temporary.path()).process_group(0).spawn().unwrap());
    let mut stdout = BufReader::new(child.0.stdout.take().unwrap());
    assert_eq!(stdout.by_ref().lines().next().unwrap().unwrap(), "running");
    let processes = descendants(child.0.id());
    let is_empty = || fs::read_dir(temporary.path()).unwrap().count() == 0;
    assert!(processes.len() > 5 && !is_empty());
    end(&child);
    let status = child.0.wait().unwrap().code();
    eventually("all is gone", || !processes.iter().any(is_alive) && is_empty());
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains("quoted"));
    (status, std::io::read_to_string(stdout).unwrap())
}

fn ctrl_c_reaches_the_command_and_leaves_nothing_behind() {
    let outcome =
        interrupt(|child| kill_process_group(Pid::from_child(&child.0), Signal::INT).unwrap());
    assert_eq!(outcome, (Some(130), "report\n".into()));
}

fn sigkill_leaves_nothing_behind() {
    assert_eq!(interrupt(|child| signal(&child.0, Signal::KILL)), (None, String::new()));
}

fn a_command_that_ignores_sigterm_is_ended_with_an_unread_trace() {
    let folder = folder();
    let fifo = folder.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let _reader = File::options().read(true).write(true).open(fifo).unwrap();
    let mut command =
        vhca(folder.path(), "run --sm none --memory 512M --timeout 8 --trace fifo -- sh -c");
    let output =
        command.arg("trap '' TERM; vhca-pair node0 ib_write_bw -D 1000 >/dev/null 2>&1; yes");
    let mut child = Stopping(output.spawn().unwrap());
    eventually("it ends", || child.0.try_wait().unwrap().is_some());
    assert_failed(
        child.output(),
        124,
        &["timed out", "cannot write fifo: its reader took nothing"],
    );
}

fn a_filter_that_never_ends_is_named() {
    let output = run(folder().path(), "--sm none", "true | sleep 1000 &").output().unwrap();
    assert_failed(output, 0, &["so they were killed: sleep"]);
}

fn a_killed_ssh_is_not_taken_for_the_command() {
    let folder = folder();
    let mut child =
        Stopping(run(folder.path(), "--sm none", "echo running; sleep 1000").spawn().unwrap());
    assert_eq!(first_line(child.0.stdout.as_mut().unwrap()), "running");
    kill_descendant(&child, "ssh");
    assert_failed(child.output(), 125, &["node0 lost the command's ssh session"]);
}

fn a_boot_that_hangs_is_given_up() {
    let folder = folder();
    let mut child = Stopping(run(folder.path(), "--sm none", "true").spawn().unwrap());
    eventually("QEMU runs", || descendants(child.0.id()).iter().any(named("qemu")));
    let qemu = descendants(child.0.id()).into_iter().find(named("qemu")).unwrap();
    kill_process(Pid::from_raw(qemu.cast_signed()).unwrap(), Signal::STOP).unwrap();
    assert_failed(child.output(), 125, &["node0 has made no progress with its boot for 12"]);
}

fn a_stop_and_a_slow_reader_do_not_time_a_command_out() {
    let folder = folder();
    let mut command = vhca(folder.path(), "run --sm none --memory 512M --timeout 10 -- sh -c");
    command.arg("touch started; until test -e go; do sleep 0.1; done; seq 100000");
    let mut child = Stopping(command.spawn().unwrap());
    eventually("it runs", || folder.path().join("started").exists());
    signal(&child.0, Signal::STOP);
    thread::sleep(Duration::from_secs(11));
    signal(&child.0, Signal::CONT);
    fs::write(folder.path().join("go"), "").unwrap();
    let stdout = child.0.stdout.as_mut().unwrap();
    let mut printed = Vec::new();
    while stdout.take(4096).read_to_end(&mut printed).unwrap() > 0 {
        thread::sleep(Duration::from_millis(200));
    }
    succeeded(child.output());
    assert_eq!(text(&printed).lines().count(), 100_000);
}

/// `timeout` puts its child into a process group that is not the terminal's.
fn a_run_in_the_background_of_a_terminal_is_not_stopped() {
    let folder = folder();
    let run = r#"timeout -s KILL 300 "$VHCA" run --sm none --memory 512M -- echo"#;
    let mut script = Command::new("script");
    script.args(["-qec", &format!("{run} first >log && {run} second && cat log"), "/dev/null"]);
    script.current_dir(folder.path()).env("SHELL", "/bin/sh");
    script.env("VHCA", vhca(folder.path(), "").get_program());
    let shown = succeeded(script.output().unwrap());
    assert!(shown.contains("first") && shown.contains("second"), "{shown}");
}

fn a_node_that_cannot_write_back_fails_the_run() {
    let folder = folder();
    let script = "ssh node1 stty -F /dev/ttyS1 -cread";
    let output = run(folder.path(), "--nodes 2 --sm none", script).output().unwrap();
    assert_failed(output, 125, &["node1 does not answer"]);
}

fn down_ends_a_cluster_whose_trace_is_not_read() {
    let folder = folder();
    let fifo = folder.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let name = format!("--name test-{}-unread", std::process::id());
    let mut reader = Command::new("cat");
    let reader = Stopping(reader.arg(fifo).stdout(Stdio::null()).spawn().unwrap());
    let up =
        format!("up {name} --sm none --memory 512M --timeout 10m --trace fifo --stats /dev/stdout");
    let counters = File::create(folder.path().join("counters")).unwrap();
    succeeded(vhca(folder.path(), &up).stdout(counters).output().unwrap());
    signal(&reader.0, Signal::STOP);
    let traffic = format!("ssh {name} 0 vhca-pair node0 ib_write_bw -D 1000");
    let _traffic = Stopping(vhca(folder.path(), &traffic).spawn().unwrap());
    eventually("the fabric waits", || {
        let inspect = vhca(folder.path(), &format!("inspect {name}"));
        within(&["timeout", "2"], &inspect).output().unwrap().status.code() == Some(124)
    });
    let down = vhca(folder.path(), &format!("down {name}"));
    assert_failed(within(&["timeout", "120"], &down).output().unwrap(), 125, &["took nothing"]);
    assert!(fs::read_to_string(folder.path().join("counters")).unwrap().contains("doorbells"));
}
