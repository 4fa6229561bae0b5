//! The pages that a reader follows block by block: `getting-started.md` and `tutorial.md`.

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster,
    host::{TOP, path_with_vhca, succeeded, text},
    slow, trials,
};

struct Page {
    text: &'static str,
    diffs: usize,
}

const GETTING_STARTED: Page =
    Page { text: include_str!("../../Documentation/getting-started.md"), diffs: 1 };
const TUTORIAL: Page = Page { text: include_str!("../../Documentation/tutorial.md"), diffs: 5 };

pub fn trials() -> Vec<Trial> {
    crate::without_vm(trials!("tutorial": its_changes_apply))
        .into_iter()
        .chain(trials!("getting_started": the_bug_is_found_and_fixed))
        .chain(slow(trials!("tutorial": it_goes_as_it_says)))
        .collect()
}

fn its_changes_apply() {
    follow(&TUTORIAL, |_, _| String::new(), |_, _| {});
}

fn the_bug_is_found_and_fixed() {
    follow_in_guests(&GETTING_STARTED);
}

fn it_goes_as_it_says() {
    follow_in_guests(&TUTORIAL);
}

/// The name of a cluster, which ends with the test.
struct Kept(String);

impl Drop for Kept {
    fn drop(&mut self) {
        crate::host::vhca(Path::new("/"), "down --name").arg(&self.0).output().unwrap();
    }
}

fn follow_in_guests(page: &Page) {
    cluster::shut_down();
    let name = Kept(format!("test-{}-tutorial", std::process::id()));
    let run = |top: &Path, script: &str| {
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("exec 2>&1\n{script}")]).current_dir(top).stdin(Stdio::null());
        shell
            .env("VHCA_CLUSTER", &name.0)
            .env("PATH", path_with_vhca())
            .env("CARGO_TARGET_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/tutorial"));
        succeeded(shell.output().unwrap())
    };
    // Three dots stand for what differs from run to run.
    follow(page, run, |printed, shown| {
        let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        for part in shown.lines().flat_map(|line| line.split("...")) {
            assert!(words(printed).contains(&words(part)), "no `{part}` in:\n{printed}");
        }
    });
}

/// In a copy of the source, applies each diff, hands each script to `run`, and hands its output and
/// the text after it to `compare`.
fn follow(page: &Page, run: impl Fn(&Path, &str) -> String, compare: impl Fn(&str, &str)) {
    let copy = TempDir::new().unwrap();
    let tracked = fs::read_dir(TOP)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| !path.ends_with("target") && !path.ends_with(".git"));
    assert!(
        Command::new("cp").arg("-r").args(tracked).arg(copy.path()).status().unwrap().success()
    );
    let mut printed = String::new();
    let mut diffs = 0;
    for (kind, block) in
        page.text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    {
        match kind {
            "sh" => printed = run(copy.path(), block),
            "text" => compare(&printed, block),
            _ => {
                let mut git = Command::new("git");
                git.args(["apply", "--unidiff-zero", "-p0"])
                    .current_dir(copy.path())
                    .stdin(Stdio::piped())
                    .stderr(Stdio::piped());
                let git = git.spawn().unwrap();
                git.stdin.as_ref().unwrap().write_all(block.as_bytes()).unwrap();
                let output = git.wait_with_output().unwrap();
                assert!(output.status.success(), "{block}{}", text(&output.stderr));
                diffs += 1;
            }
        }
    }
    assert_eq!(diffs, page.diffs);
}
