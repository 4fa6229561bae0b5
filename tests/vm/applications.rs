//! Every block of `Documentation/applications.md`: test runners, a debugger and memory checkers.

use std::{fs, process::Command};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    cluster,
    host::{self, TOP, path_with_vhca, succeeded},
    trial,
};

const PAGE: &str = include_str!("../../Documentation/applications.md");

pub fn trials() -> Vec<Trial> {
    let sections = PAGE.split("\n## ").filter(|section| section.contains("```"));
    let recipes = sections.map(|section| {
        let title = section.lines().next().unwrap();
        trial(format!("applications::{title}"), move || follow(title, section))
            .with_ignored_flag(title != "pytest")
    });
    recipes.collect()
}

fn follow(title: &str, section: &str) {
    cluster::shut_down();
    let folder = TempDir::with_prefix("a project ").unwrap();
    let write = |name: &str, text: &str| {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    };
    for (name, file) in [("peer.c", "peer.c"), ("transfer.c", "project/transfer.c")] {
        write(name, &fs::read_to_string(format!("{TOP}/examples/{file}")).unwrap());
    }
    let (expected, times) = match title {
        "cargo" => {
            host::require_libibverbs();
            write("Cargo.toml", "[package]\nname = 'project'\nedition = '2021'\n");
            ("there_is_a_device ... ok", 1)
        }
        "CTest" => ("0 tests failed out of 1", 1),
        "pytest" => ("2 passed", 1),
        "A debugger" => ("$1 = ", 1),
        "Core dumps" => ("in serve () at peer.c", 1),
        "valgrind and the sanitizers" => ("the copy is intact", 2),
        _ => panic!("nothing is expected of {title}"),
    };
    let mut script = String::new();
    for block in section.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => script += commands,
            (_, file) => write(file.split_whitespace().nth(1).unwrap(), file),
        }
    }
    let mut bash = Command::new("timeout");
    bash.args(["20m", "bash", "-exc", &script]).current_dir(&folder).env_remove("CARGO_TARGET_DIR");
    let printed =
        succeeded(bash.env("PATH", path_with_vhca()).env("VHCA_STRICT", "1").output().unwrap());
    assert_eq!(printed.matches(expected).count(), times, "{printed}");
}
