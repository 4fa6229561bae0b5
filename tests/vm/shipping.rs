//! What people take away: the files of a release, and the example of a project.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::{
    host::{TOP, assert_failed, require, script, succeeded, vhca},
    slow, trials,
};

pub fn trials() -> Vec<Trial> {
    let usual =
        crate::without_vm(trials!("shipping": the_scripts_refuse_a_bad_folder_before_they_build));
    let rare = trials!("shipping": the_packages_are_whole_and_fetch_their_set_up,
        the_example_project_passes_its_tests, the_example_jobs_fetch_a_release_and_pass);
    usual.into_iter().chain(slow(rare)).collect()
}

fn the_scripts_refuse_a_bad_folder_before_they_build() {
    let folder = TempDir::new().unwrap();
    for (name, more) in [("install", None), ("package", None), ("release", Some("url"))] {
        for (place, status, cause) in
            [("--help", 2, "usage:"), ("/dev/null/below", 1, "Not a directory")]
        {
            let mut command = script(name);
            command.arg(place).args(more).current_dir(folder.path()).env("LC_ALL", "C");
            assert_failed(command.output().unwrap(), status, &[cause]);
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

/// The folder with the files of a release, whose command looks for its set-up there.
pub static RELEASE: LazyLock<PathBuf> = LazyLock::new(|| {
    require("rpmbuild", "rpm");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("a release");
    fs::remove_dir_all(&folder).ok();
    let url = format!("file://{}", folder.display()).replace(' ', "%20");
    succeeded(script("release").arg(&folder).arg(url).output().unwrap());
    folder
});

fn the_packages_are_whole_and_fetch_their_set_up() {
    let folder = TempDir::with_prefix_in("new user ", env!("CARGO_TARGET_TMPDIR")).unwrap();
    let run =
        |command: &mut Command| succeeded(command.current_dir(folder.path()).output().unwrap());
    let sums = succeeded(
        Command::new("sha256sum")
            .args(["-c", "SHA256SUMS"])
            .current_dir(&*RELEASE)
            .output()
            .unwrap(),
    );
    let find = |ending| {
        let name = sums
            .lines()
            .filter_map(|line| line.strip_suffix(": OK"))
            .find(|name| name.ends_with(ending));
        RELEASE.join(name.unwrap()).into_os_string().into_string().unwrap()
    };
    let [package, bundle, rpm] = &[".deb", ".tar.gz", ".rpm"].map(find);
    let listing =
        run(Command::new("rpm").args(["--query", "--list", "--requires", "--package", rpm]));
    assert!(listing.contains("/usr/bin/vhca\n") && !listing.contains("libc.so"), "{listing}");
    let listing = run(Command::new("tar").args(["-tf", bundle]));
    assert!(["/install\n", "/vhca.ko\n", "/GPL-2.0\n"].iter().all(|file| listing.contains(file)));
    let fields = run(Command::new("dpkg-deb").args(["--field", package, "Depends", "Recommends"]));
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
    let mut demo = Command::new(usr.join("bin/vhca"));
    assert!(run(demo.arg("demo").env("VHCA_CACHE", "cache")).contains("ib_read_bw"));
    assert_eq!(fs::read_dir(folder.path().join("cache/kernel")).unwrap().count(), 0);
}

/// Runs the commands of the example's two jobs, each on a machine with no set-up.
fn the_example_jobs_fetch_a_release_and_pass() {
    for (job, last) in [
        (".gitlab-ci.yml", ""),
        (".github/actions/vhca/action.yml", "PATH=$(cat path):$PATH make test"),
    ] {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for file in ["Makefile", "transfer.c"] {
            fs::copy(format!("{TOP}/examples/project/{file}"), folder.path().join(file)).unwrap();
        }
        let text = fs::read_to_string(format!("{TOP}/examples/project/{job}")).unwrap();
        let indent = |line: &str| line.len() - line.trim_start().len();
        let blocks = text
            .split(" |\n")
            .skip(1)
            .flat_map(|block| block.lines().take_while(move |line| indent(line) >= indent(block)));
        let script = blocks.chain([last]).collect::<Vec<_>>().join("\n");
        let mut bash = Command::new("timeout");
        bash.args(["15m", "bash", "-ec", &script]).current_dir(&folder).env("HOME", folder.path());
        bash.env("VHCA_RELEASE", format!("file://{}", RELEASE.display()).replace(' ', "%20"))
            .env("GITHUB_PATH", "path");
        let printed =
            succeeded(bash.env("VHCA_CACHE", folder.path().join("cache")).output().unwrap());
        assert_eq!(printed.matches("the copy is intact").count(), 2, "{printed}");
    }
}

fn the_example_project_passes_its_tests() {
    let folder = TempDir::new().unwrap();
    for file in ["Makefile", "transfer.c"] {
        fs::copy(format!("{TOP}/examples/project/{file}"), folder.path().join(file)).unwrap();
    }
    let command = vhca(folder.path(), "");
    let own = Path::new(command.get_program()).parent().unwrap();
    let path = format!("{}:{}", own.display(), env::var("PATH").unwrap());
    let mut make = Command::new("make");
    let printed =
        succeeded(make.arg("test").current_dir(folder.path()).env("PATH", path).output().unwrap());
    assert_eq!(printed.matches("the copy is intact").count(), 2, "{printed}");
    assert!(printed.contains("cannot register the memory: Cannot allocate memory"), "{printed}");
}
