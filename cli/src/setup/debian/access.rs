//! How a download reaches a mirror: the host's settings, and the passwords of proxies and mirrors.
//!
//! Every user can read a process's arguments, and guests can read the root. So a password travels
//! in the environment to a shell, which writes it to a tmpfs that only that one command can see.

use std::{env, path::Path, process::Command};

use anyhow::{Result, ensure};
use percent_encoding::percent_decode_str;

use crate::{
    credentials::{Login, MIRROR_VARIABLE},
    sandbox::Sandbox,
};

/// The variable that names another service for snapshots than Debian's.
pub(super) const SNAPSHOTS_VARIABLE: &str = "VHCA_SNAPSHOTS";
/// The host's settings that decide whether a mirror can be reached and believed.
const HOST_SETTINGS: [&str; 4] = [
    "Acquire::Check-Valid-Until",
    "Acquire::Check-Date",
    "Acquire::http::Proxy",
    "Acquire::https::Proxy",
];
/// apt downloads as root, since a sandbox has only one user.
const OWN_SETTINGS: &str = r#"APT::Sandbox::User "root";
Acquire::Retries "3";
Acquire::Languages "none";
Acquire::https::CAInfo "/run/ca-certificates.crt";
Dir::Etc::netrc "/run/.netrc";
"#;
/// The shell has `printf` built in, so it starts no process with these arguments.
const WRITE_AND_RUN: &str = r#"printf %s "$VHCA_APT_CONF" >"$0/apt.conf"
printf %s "$VHCA_NETRC" >"$0/.netrc"
unset VHCA_APT_CONF VHCA_NETRC
exec "$@""#;

pub(crate) struct Access {
    /// Lines of apt.conf, from the host's.
    host_settings: String,
    logins: Vec<Account>,
}

struct Account {
    /// The scheme, the host and the port.
    site: String,
    /// The rest of an entry for a netrc file.
    secret: String,
}

impl Access {
    /// The host's present settings, and the mirror's password if there is one.
    pub(super) fn of_host() -> Result<Self> {
        let urls =
            [MIRROR_VARIABLE, SNAPSHOTS_VARIABLE].map(|name| env::var(name).unwrap_or_default());
        let logins = urls.iter().filter_map(|url| Login::of(url)).map(Account::new);
        Ok(Self { logins: logins.collect::<Result<_>>()?, ..Self::without_mirror() })
    }

    /// The host's settings alone, for sources that are not the set-up's.
    pub(crate) fn without_mirror() -> Self {
        // A host without apt has no settings.
        let dump = Command::new("apt-config").arg("dump").args(HOST_SETTINGS).output();
        let dump = dump.map(|dump| dump.stdout).unwrap_or_default();
        Self { host_settings: String::from_utf8_lossy(&dump).into(), logins: Vec::new() }
    }

    /// Runs `program` in `sandbox`, with the network. Its apt has `settings` too.
    pub(crate) fn run(&self, sandbox: Sandbox, settings: &str, program: &str) -> Command {
        let mut shell = sandbox.with_network().env("APT_CONFIG", "/run/apt.conf").run("sh");
        shell.env("VHCA_APT_CONF", [&self.host_settings, OWN_SETTINGS, settings].concat());
        shell.env("VHCA_NETRC", self.netrc(|site| site));
        shell.args(["-ec", WRITE_AND_RUN, "/run", program]);
        shell
    }

    /// Runs the host's `program`, which downloads with wget. `sandbox` must have its own /tmp.
    pub(super) fn run_on_host(&self, sandbox: Sandbox, program: &Path) -> Command {
        let mut shell = sandbox.run("sh");
        if !self.logins.is_empty() {
            shell.env("HOME", "/tmp").env("VHCA_NETRC", self.netrc(host_name));
        }
        for scheme in ["http", "https"] {
            let setting = format!("Acquire::{scheme}::Proxy \"");
            let mut lines = self.host_settings.lines();
            let proxy = lines.find_map(|line| line.strip_prefix(&setting)?.strip_suffix("\";"));
            let proxy = proxy.filter(|proxy| proxy.contains("://"));
            shell.envs(proxy.map(|proxy| (format!("{scheme}_proxy"), proxy)));
        }
        shell.args(["-ec", WRITE_AND_RUN, "/tmp"]).arg(program);
        shell
    }

    fn netrc(&self, machine: fn(&str) -> &str) -> String {
        let entry = |login: &Account| format!("machine {}{}\n", machine(&login.site), login.secret);
        self.logins.iter().map(entry).collect()
    }
}

impl Account {
    fn new(login: Login<'_>) -> Result<Self> {
        let mut secret = String::new();
        for (name, value) in [("login", login.user), ("password", login.password)] {
            let value = percent_decode_str(value).decode_utf8_lossy();
            ensure!(
                !value.contains(char::is_whitespace),
                "the {name} for {} has white space, which apt's auth.conf cannot hold",
                login.site
            );
            if !value.is_empty() {
                secret += &format!(" {name} {value}");
            }
        }
        Ok(Self { site: login.site, secret })
    }
}

/// wget knows a machine by its name alone.
fn host_name(site: &str) -> &str {
    let authority = site.rsplit('/').next().unwrap_or(site);
    authority.split(':').next().unwrap_or(authority)
}
