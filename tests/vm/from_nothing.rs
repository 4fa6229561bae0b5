//! What a new user goes through.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::host::{TOP, eventually, processes_with, succeeded, text};

pub fn trials() -> Vec<Trial> {
    crate::slow(crate::trials!("slow": an_installed_command_sets_up_despite_interruptions))
        .collect()
}

/// This installs the last commit, not the working tree.
fn an_installed_command_sets_up_despite_interruptions() {
    let folder = TempDir::with_prefix_in("new user ", env!("CARGO_TARGET_TMPDIR")).unwrap();
    let url = format!("file://{}", Path::new(TOP).canonicalize().unwrap().display());
    succeeded(
        Command::new("cargo")
            .args(["install", "--locked", "--git", &url, "vhca", "--root"])
            .arg(folder.path())
            .output()
            .unwrap(),
    );
    let cache = folder.path().join("cache");
    let installed = |word| {
        let mut command = Command::new(folder.path().join("bin/vhca"));
        command
            .arg(word)
            .current_dir(folder.path())
            .env("VHCA_CACHE", &cache)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    };

    for (step, sign) in [
        ("root", "Retrieving libc6"),
        ("root", "Setting up"),
        ("packages", "Unpacking gcc"),
        ("tools", "Setting up"),
        ("kernel", "unpacking"),
    ] {
        let mut setup = installed("setup").spawn().unwrap();
        let log = cache.join(format!("logs/{step}.log"));
        eventually(sign, || {
            fs::read(&log).is_ok_and(|log| text(&log).contains(sign))
                || setup.try_wait().unwrap().is_some()
        });
        thread::sleep(Duration::from_millis(200));
        setup.kill().unwrap();
        let output = setup.wait_with_output().unwrap();
        assert_eq!(output.status.code(), None, "{}", text(&output.stderr));
        eventually("its processes are gone", || processes_with(cache.to_str().unwrap()).is_empty());
        fs::remove_file(log).unwrap();
    }
    let [first, second] = ["demo", "setup"]
        .map(|word| installed(word).spawn().unwrap())
        .map(|child| child.wait_with_output().unwrap());
    let said = text(&first.stderr) + &text(&second.stderr);
    assert!(succeeded(first).contains("ib_read_bw") && second.status.success(), "{said}");
    assert!(said.contains("waiting for another") && !said.contains("[1/9]"), "{said}");
    assert_eq!(said.matches("building the driver ...").count(), 1, "{said}");

    succeeded(installed("clean").output().unwrap());
    assert!(!cache.join("root").exists());
}
