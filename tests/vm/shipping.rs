//! What people take away: the Debian package, and the example of a project.

use std::{env, fs, process::Command};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    host::{TOP, assert_failed, succeeded, vhca},
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let usual =
        crate::without_vm(trials!("shipping": the_scripts_refuse_a_bad_folder_before_they_build));
    let rare = trials!("shipping": the_package_runs_the_demo, the_example_project_passes_its_tests);
    usual.into_iter().chain(slow(rare)).collect()
}

fn the_scripts_refuse_a_bad_folder_before_they_build() {
    let folder = TempDir::new().unwrap();
    for script in ["install", "package"] {
        for (place, status, cause) in
            [("--help", 2, "usage:"), ("/dev/null/below", 1, "Not a directory")]
        {
            let mut command = crate::host::script(script);
            command.arg(place).current_dir(folder.path()).env("LC_ALL", "C");
            assert_failed(command.output().unwrap(), status, &[cause]);
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn the_package_runs_the_demo() {
    let folder = TempDir::with_prefix("new user ").unwrap();
    let run =
        |command: &mut Command| succeeded(command.current_dir(folder.path()).output().unwrap());
    let paths = run(crate::host::script("package").arg("built here"));
    let (package, bundle) = paths.trim_end().split_once('\n').unwrap();
    let listing = run(Command::new("tar").args(["-tf", bundle]));
    assert!(["/install\n", "/vhca.ko\n", "/GPL-2.0\n"].iter().all(|file| listing.contains(file)));
    let fields = run(Command::new("dpkg-deb").args(["--field", package, "Depends"]));
    assert!(fields.contains("bubblewrap") && fields.contains("libc6 (>= 2."), "{fields}");
    run(Command::new("dpkg-deb").args(["--extract", package, "root"]));
    let usr = folder.path().join("root/usr");
    for file in [
        "share/man/man1/vhca-run.1.gz",
        "share/zsh/vendor-completions/_vhca",
        "share/doc/vhca/Documentation/commands.md",
        "include/vhca.h",
        "lib/libvhca.so",
    ] {
        assert!(fs::metadata(usr.join(file)).unwrap().len() > 0, "{file}");
    }
    let complete = "source root/usr/share/bash-completion/completions/vhca
        COMP_WORDS=(vhca run --topo) COMP_CWORD=2; _vhca vhca --topo run; echo ${COMPREPLY[@]}";
    assert_eq!(run(Command::new("bash").args(["-c", complete])), "--topology\n");
    assert!(run(Command::new(usr.join("bin/vhca")).arg("demo")).contains("ib_read_bw"));
}

fn the_example_project_passes_its_tests() {
    let folder = TempDir::new().unwrap();
    for file in ["Makefile", "transfer.c"] {
        fs::copy(format!("{TOP}/examples/project/{file}"), folder.path().join(file)).unwrap();
    }
    let command = vhca(folder.path(), "");
    let own = std::path::Path::new(command.get_program()).parent().unwrap();
    let path = format!("{}:{}", own.display(), env::var("PATH").unwrap());
    let mut make = Command::new("make");
    let printed =
        succeeded(make.arg("test").current_dir(folder.path()).env("PATH", path).output().unwrap());
    assert_eq!(printed.matches("the copy is intact").count(), 2, "{printed}");
    assert!(printed.contains("cannot register the memory: Cannot allocate memory"), "{printed}");
}
