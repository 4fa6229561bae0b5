//! The host packages and rights that vhca needs, and the one command that supplies them.

use std::{
    env, fs, io,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use super::is_root;
use crate::{progress::say, sandbox};

/// Debian's signing keys, which Ubuntu does not install by default.
pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SUBORDINATE_IDS: u64 = 65536;
/// Kernel settings that keep ordinary users from making namespaces: the path, and the bad and
/// good values.
const NAMESPACE_LIMITS: [(&str, &str, &str); 2] = [
    ("kernel/apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel/unprivileged_userns_clone", "0", "1"),
];

/// What the host lacks.
#[derive(Default)]
pub(crate) struct Missing {
    packages: Vec<&'static str>,
    /// A description of each right, and the command that grants it.
    rights: Vec<(String, String)>,
}

impl Missing {
    /// Looks at the host. Making the root takes more than using it does.
    pub(crate) fn find(to_make_root: bool) -> Self {
        let mut missing = Self::default();
        let programs = [
            ("bwrap", "bubblewrap", true),
            ("unshare", "util-linux", true),
            ("newuidmap", "uidmap", !is_root()),
            ("mmdebstrap", "mmdebstrap", to_make_root),
        ];
        let absent =
            programs.into_iter().filter(|&(program, _, needed)| needed && !is_installed(program));
        missing.packages.extend(absent.map(|(_, package, _)| package));
        if to_make_root && !Path::new(KEYRING).exists() {
            missing.packages.push("debian-archive-keyring");
        }
        if !is_root() {
            missing.find_rights();
        }
        missing
    }

    fn find_rights(&mut self) {
        let uid = rustix::process::geteuid().as_raw().to_string();
        let user = Command::new("id")
            .arg("-un")
            .output()
            .map(|id| String::from_utf8_lossy(&id.stdout).trim().to_owned());
        let user = user.unwrap_or_else(|_| uid.clone());
        for (file, option) in [("/etc/subuid", "--add-subuids"), ("/etc/subgid", "--add-subgids")] {
            if let Some(first) =
                range_to_add(&fs::read_to_string(file).unwrap_or_default(), &[&user, &uid])
            {
                let command = format!(
                    "touch {file} && usermod {option} {first}-{} \"{user}\"",
                    first + SUBORDINATE_IDS - 1
                );
                self.rights.push((format!("a range of ids in {file}"), command));
            }
        }
        for (path, bad, good) in NAMESPACE_LIMITS {
            if fs::read_to_string(Path::new("/proc/sys").join(path))
                .is_ok_and(|value| value.trim() == bad)
            {
                let name = path.replace('/', ".");
                self.rights.push((
                    format!("user namespaces, which {name} limits"),
                    format!("sysctl -w {name}={good}"),
                ));
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.packages.is_empty() && self.rights.is_empty()
    }

    /// Says what is missing, and how to supply it.
    pub(crate) fn advice(&self) -> String {
        let sudo = if is_root() { "" } else { "sudo " };
        format!("this machine lacks {}. Run:\n  {sudo}sh -c '{}'", self.summary(), self.remedy())
    }

    fn summary(&self) -> String {
        let packages = self.packages.iter().map(|package| format!("the package {package}"));
        packages
            .chain(self.rights.iter().map(|right| right.0.clone()))
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn remedy(&self) -> String {
        // A broken source that has nothing to do with these packages must not stop the install.
        let install = format!(
            "apt-get update; apt-get install -y --no-install-recommends {}",
            self.packages.join(" ")
        );
        let install = (!self.packages.is_empty()).then_some(install);
        install
            .into_iter()
            .chain(self.rights.iter().map(|right| right.1.clone()))
            .collect::<Vec<_>>()
            .join(" && ")
    }
}

/// Supplies what the host lacks if that needs no password, and otherwise says how to.
pub(crate) fn supply(to_make_root: bool) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "vhca's guests need an x86-64 host");
    let missing = Missing::find(to_make_root);
    if !missing.is_empty() {
        let sudo_works = || {
            Command::new("sudo")
                .args(["-n", "true"])
                .output()
                .is_ok_and(|sudo| sudo.status.success())
        };
        if !is_installed("apt-get") || !(is_root() || sudo_works()) {
            bail!(missing.advice());
        }
        say(format_args!(
            "this machine lacks {}; running as root: {}",
            missing.summary(),
            missing.remedy()
        ));
        let mut shell = Command::new(if is_root() { "env" } else { "sudo" });
        shell.args(["env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", &missing.remedy()]);
        shell.stdin(Stdio::null()).stdout(io::stderr()).status()?;
        let still_missing = Missing::find(to_make_root);
        ensure!(still_missing.is_empty(), still_missing.advice());
    }
    check_namespaces()
}

/// Tries what every sandbox does. Containers often forbid it.
pub(crate) fn check_namespaces() -> Result<()> {
    let mut trial = sandbox::as_root("bwrap");
    trial.args([
        "--unshare-pid",
        "--unshare-net",
        "--ro-bind",
        "/",
        "/",
        "--proc",
        "/proc",
        "true",
    ]);
    let trial = trial.stdin(Stdio::null()).output().context("cannot run bwrap")?;
    ensure!(
        trial.status.success(),
        "cannot make namespaces: {}\nA container must be privileged, and an ordinary user needs util-linux 2.38 or later.",
        String::from_utf8_lossy(&trial.stderr).trim()
    );
    Ok(())
}

fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).is_file())
}

/// The first id of a free range in a subuid file, unless one of `names` has a range already.
fn range_to_add(file: &str, names: &[&str]) -> Option<u64> {
    let mut first_free = 100_000;
    for line in file.lines() {
        if let [name, first, count] = line.trim().split(':').collect::<Vec<_>>()[..]
            && let (Ok(first), Ok(count)) = (first.parse::<u64>(), count.parse::<u64>())
        {
            if names.contains(&name) && count >= SUBORDINATE_IDS {
                return None;
            }
            first_free = first_free.max(first.saturating_add(count));
        }
    }
    Some(first_free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_range_comes_after_all_others() {
        assert_eq!(range_to_add("", &["ann"]), Some(100_000));
        assert_eq!(
            range_to_add("bob:100000:65536\n# note\nann:200000:10\n", &["ann"]),
            Some(200_010)
        );
        assert_eq!(range_to_add("1000:100000:65536\n", &["ann", "1000"]), None);
    }

    #[test]
    fn one_command_supplies_packages_and_rights() {
        let missing =
            Missing { packages: vec!["a", "b"], rights: vec![("a right".into(), "grant".into())] };
        assert_eq!(
            missing.remedy(),
            "apt-get update; apt-get install -y --no-install-recommends a b && grant"
        );
        assert_eq!(missing.summary(), "the package a, the package b, a right");
    }
}
