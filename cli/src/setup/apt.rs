//! How apt reaches a mirror: the host's settings, and the passwords of proxies and mirrors.
//!
//! Every user can read a process's arguments, and guests can read the root. So a password travels
//! in the environment to a shell, which writes it to a tmpfs that only that one command can see.

use std::{env, path::Path, process::Command};

use anyhow::{Result, ensure};
use percent_encoding::percent_decode_str;

use crate::{
    credentials::{self, Login},
    sandbox::{self, Sandbox},
};

/// The variable that names a mirror. It is the only place where a mirror's password is kept.
pub(crate) const MIRROR_VARIABLE: &str = "VHCA_MIRROR";
/// The host's settings that decide whether a mirror can be reached and believed.
const HOST_SETTINGS: [&str; 4] = [
    "Acquire::Check-Valid-Until",
    "Acquire::Check-Date",
    "Acquire::http::Proxy",
    "Acquire::https::Proxy",
];
/// The cache may be in a folder that apt's own user cannot enter, hence the first.
const OWN_SETTINGS: [&str; 3] =
    ["APT::Sandbox::User \"root\";", "Acquire::Retries \"3\";", "Acquire::Languages \"none\";"];
/// The shell has `printf` built in, so it starts no process with these arguments.
const WRITE_AND_RUN: &str = r#"printf %s "$VHCA_APT_CONF" >"$VHCA_APT/apt.conf"; printf %s "$VHCA_APT_AUTH" >"$VHCA_APT/auth.conf"; unset VHCA_APT_CONF VHCA_APT_AUTH; exec "$@""#;
/// Has mmdebstrap's apt read the settings, through a file that does not stay in the root.
const INCLUDE_HOOK: &str =
    r#"--setup-hook=printf '#include "%s/apt.conf";\n' "$VHCA_APT" >>"$MMDEBSTRAP_APT_CONFIG""#;

pub(super) struct Access {
    /// Lines of apt.conf.
    settings: Vec<String>,
    /// The mirror's entry for auth.conf, or nothing.
    login: String,
}

impl Access {
    /// The host's present settings, and the mirror's password if there is one.
    pub(super) fn of_host() -> Result<Self> {
        let mirror = env::var(MIRROR_VARIABLE).unwrap_or_default();
        let login = Login::of(&mirror).map(auth_entry).transpose()?.unwrap_or_default();
        Ok(Self { login, ..Self::without_mirror() })
    }

    /// For sources that are not the set-up's.
    pub(super) fn without_mirror() -> Self {
        // A host without apt has no settings.
        let dump = Command::new("apt-config").arg("dump").args(HOST_SETTINGS).output();
        let dump = dump.map(|dump| dump.stdout).unwrap_or_default();
        let dump = String::from_utf8_lossy(&dump);
        let settings = dump.lines().chain(OWN_SETTINGS).map(String::from).collect();
        Self { settings, login: String::new() }
    }

    /// Runs `program` in `sandbox`, with the network. Its apt must be given `-c /run/apt.conf`.
    pub(super) fn run(&self, sandbox: Sandbox, program: &str) -> Command {
        let mut shell = sandbox.with_network().run("sh");
        shell.envs(self.variables(Path::new("/run"))).args(["-ec", WRITE_AND_RUN, "sh", program]);
        shell
    }

    /// The host's mmdebstrap. The settings without a password stay in the root that it makes.
    pub(super) fn mmdebstrap(&self, mount_point: &Path) -> Command {
        let script = format!(r#"mount -n -t tmpfs -o mode=700 apt "$VHCA_APT"; {WRITE_AND_RUN}"#);
        let mut shell = sandbox::as_confined_root("sh");
        shell.envs(self.variables(mount_point));
        shell.args(["-ec", &script, "sh", "mmdebstrap", INCLUDE_HOOK]);
        let public = self.settings.iter().filter(|setting| !is_secret(setting));
        shell.args(public.map(|setting| format!("--aptopt={setting}")));
        shell
    }

    fn variables(&self, folder: &Path) -> [(&str, String); 3] {
        let mut settings = self.settings.join("\n") + "\n";
        if !self.login.is_empty() {
            settings += &format!("Dir::Etc::netrc \"{}/auth.conf\";\n", folder.display());
        }
        [
            ("VHCA_APT", folder.display().to_string()),
            ("VHCA_APT_CONF", settings),
            ("VHCA_APT_AUTH", self.login.clone()),
        ]
    }
}

fn is_secret(setting: &str) -> bool {
    credentials::redact(setting) != setting
}

fn auth_entry(login: Login<'_>) -> Result<String> {
    let mut entry = format!("machine {}", login.site);
    for (name, value) in [("login", login.user), ("password", login.password)] {
        let value = percent_decode_str(value).decode_utf8_lossy();
        ensure!(
            !value.contains(char::is_whitespace),
            "the {name} for {} has white space, which apt's auth.conf cannot hold",
            login.site
        );
        if !value.is_empty() {
            entry += &format!(" {name} {value}");
        }
    }
    Ok(entry + "\n")
}
