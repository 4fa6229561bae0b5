//! Whether this host allows sandboxes.
//!
//! vhca never changes a security setting. It only says what an administrator could do about one.

use std::{
    env, fs,
    io::ErrorKind,
    path::Path,
    process::{Command, Stdio},
    sync::OnceLock,
};

use anyhow::{Result, bail};

use super::{
    is_root,
    needs::{Missing, Task},
};

/// Why bubblewrap cannot be used, and what would help, if it cannot.
pub(crate) fn why_no_namespaces() -> Option<String> {
    /// A failure is not kept, since vhca may install bubblewrap afterwards.
    static WORKS: OnceLock<()> = OnceLock::new();
    if WORKS.get().is_some() {
        return None;
    }
    let mut trial = Command::new("bwrap");
    trial.args(["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]);
    trial.args(["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", ":"]);
    match trial.stdin(Stdio::null()).output() {
        Ok(trial) if trial.status.success() => {
            WORKS.get_or_init(|| ());
            None
        }
        Ok(trial) => Some(format!(
            "this machine forbids namespaces: {}\n{}",
            String::from_utf8_lossy(&trial.stderr).trim(),
            advice(|name| {
                let value = fs::read_to_string(Path::new("/proc/sys").join(name));
                value.ok().filter(|_| !is_root())?.trim().parse().ok()
            })
        )),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Some(Missing::find(Task::Install).advice())
        }
        Err(error) => Some(format!("bwrap does not start: {error}")),
    }
}

/// Fails if bubblewrap cannot be used.
pub(crate) fn require_namespaces() -> Result<()> {
    match why_no_namespaces() {
        Some(reason) => bail!(
            "installing packages, building a driver and debugging need a sandbox, and {reason}\n\
             Guests run without one, from a set-up that `vhca setup --import` has installed."
        ),
        None => Ok(()),
    }
}

/// Says how namespaces could be allowed. `setting` reads one of the kernel's settings, if it binds this
/// user.
fn advice(setting: impl Fn(&str) -> Option<u32>) -> String {
    if setting("kernel/apparmor_restrict_unprivileged_userns") == Some(1) {
        let program = env::current_exe().unwrap_or("/usr/local/bin/vhca".into());
        format!(
            "AppArmor lets only programs with a profile use them. An administrator can give one to vhca alone, \
             best at a path that only root can write. Put this in /etc/apparmor.d/vhca:\n  \
             abi <abi/4.0>,\n  profile vhca {program:?} flags=(unconfined) {{\n    userns,\n  }}\n\
             and run:\n  sudo apparmor_parser -r /etc/apparmor.d/vhca"
        )
    } else if let Some(name) = ["kernel/unprivileged_userns_clone", "user/max_user_namespaces"]
        .into_iter()
        .find(|name| setting(name) == Some(0))
    {
        format!("The setting {} is 0; ask the administrator.", name.replace('/', "."))
    } else {
        "A container allows them only if it is privileged.".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restriction_gets_advice_that_does_not_lift_it_for_all() {
        let apparmor = advice(|_| Some(1));
        assert!(apparmor.contains("userns,") && apparmor.contains("apparmor_parser"));
        assert!(!apparmor.contains("sysctl") && !advice(|_| Some(0)).contains("sysctl"));
    }
}
