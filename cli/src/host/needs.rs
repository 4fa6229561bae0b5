//! The host packages and rights that vhca needs, and the one command that supplies them.
//!
//! vhca never changes a security setting. It only says what an administrator could do about one.

use std::{
    env, fs,
    io::{self, IsTerminal, Write},
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Context, Result, bail, ensure};

use super::is_root;
use crate::{progress::say, sandbox, signals};

/// Debian's signing keys, which Ubuntu does not install by default.
pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SUBORDINATE_IDS: u64 = 65536;

/// The user has passed `--yes`.
static HAS_CONSENT: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_consent(has_consent: bool) {
    HAS_CONSENT.store(has_consent, Ordering::Relaxed);
}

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

/// Supplies what the host lacks, as root or with the user's consent, and otherwise says how to.
pub(crate) fn supply(to_make_root: bool) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "vhca's guests need an x86-64 host");
    let missing = Missing::find(to_make_root);
    if !missing.is_empty() {
        let can_install = missing.packages.is_empty() || is_installed("apt-get");
        ensure!(can_install && (is_root() || is_installed("sudo")), missing.advice());
        let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
        if !is_root() && !HAS_CONSENT.load(Ordering::Relaxed) {
            ensure!(has_terminal, "{}\nWith --yes, vhca runs that itself.", missing.advice());
            if !ask(&missing)? {
                bail!("nothing has been installed, and the set-up cannot go on without it");
            }
        }
        say(format_args!(
            "this machine lacks {}; running as root: {}",
            missing.summary(),
            missing.remedy()
        ));
        let mut shell = Command::new(if is_root() { "env" } else { "sudo" });
        // Without a terminal nobody could type a password.
        shell.args((!is_root() && !has_terminal).then_some("-n"));
        shell.args(["env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", &missing.remedy()]);
        shell.stdin(Stdio::null()).stdout(io::stderr()).status()?;
        signals::check()?;
        let still_missing = Missing::find(to_make_root);
        ensure!(still_missing.is_empty(), still_missing.advice());
    }
    check_namespaces()
}

fn ask(missing: &Missing) -> Result<bool> {
    write!(io::stderr(), "vhca: {}\nShall vhca run that now? [y/N] ", missing.advice())?;
    // Ctrl-C does not end a read, so the read has a thread of its own.
    let answer = signals::join(thread::spawn(|| io::stdin().lines().next()))?;
    let answer = answer.transpose()?.unwrap_or_default();
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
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
        "cannot make namespaces: {}\n{}",
        String::from_utf8_lossy(&trial.stderr).trim(),
        namespace_advice(|name| {
            let value = fs::read_to_string(Path::new("/proc/sys/kernel").join(name));
            value.ok().filter(|_| !is_root())?.trim().parse().ok()
        })
    );
    Ok(())
}

/// `setting` reads one of the kernel's settings, if it binds this user.
fn namespace_advice(setting: impl Fn(&str) -> Option<u32>) -> String {
    if setting("apparmor_restrict_unprivileged_userns") == Some(1) {
        let program = env::current_exe().unwrap_or("/usr/local/bin/vhca".into());
        format!(
            "AppArmor lets only programs with a profile use them. An administrator can give one to vhca alone, \
             best at a path that only root can write. Put this in /etc/apparmor.d/vhca:\n  \
             abi <abi/4.0>,\n  profile vhca {program:?} flags=(unconfined) {{\n    userns,\n  }}\n\
             and run:\n  sudo apparmor_parser -r /etc/apparmor.d/vhca"
        )
    } else if setting("unprivileged_userns_clone") == Some(0) {
        "This machine forbids them to ordinary users (kernel.unprivileged_userns_clone); ask its administrator, or run vhca as root.".into()
    } else {
        "A container must be privileged, and an ordinary user needs util-linux 2.38 or later."
            .into()
    }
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
    fn a_restriction_gets_advice_that_does_not_lift_it_for_all() {
        let apparmor = namespace_advice(|_| Some(1));
        assert!(apparmor.contains("userns,") && apparmor.contains("apparmor_parser"));
        assert!(!apparmor.contains("sysctl") && !namespace_advice(|_| Some(0)).contains("sysctl"));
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
