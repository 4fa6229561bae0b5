//! How the host's distribution installs a program.

use std::fs;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Distribution {
    /// Debian, and derivatives such as Ubuntu.
    Debian,
    Fedora,
    /// RHEL, and its rebuilds.
    RedHat,
    Suse,
    Arch,
    Unknown,
}

impl Distribution {
    pub(crate) fn of_host() -> Self {
        Self::parse(&os_release())
    }

    fn parse(os_release: &str) -> Self {
        let names = ["ID", "ID_LIKE"].into_iter().filter_map(|name| field(os_release, name));
        let family = names.flat_map(str::split_whitespace).find_map(|name| match name {
            "debian" | "ubuntu" => Some(Self::Debian),
            "fedora" => Some(Self::Fedora),
            "rhel" | "centos" => Some(Self::RedHat),
            "suse" | "opensuse" => Some(Self::Suse),
            "arch" => Some(Self::Arch),
            _ => None,
        });
        family.unwrap_or(Self::Unknown)
    }

    /// The line of shell with which root installs `programs`.
    pub(super) fn install_command(self, programs: &[&str]) -> Option<String> {
        let install = match self {
            // A broken source that has nothing to do with these packages must not stop the install.
            Self::Debian => "apt-get update; apt-get install -y --no-install-recommends",
            Self::Fedora | Self::RedHat => "dnf install -y",
            Self::Suse => "zypper --non-interactive install",
            Self::Arch => "pacman -S --needed --noconfirm",
            Self::Unknown => return None,
        };
        let packages: Vec<_> = programs.iter().map(|program| self.package_of(program)).collect();
        Some(format!("{install} {}", packages.join(" ")))
    }

    fn package_of(self, program: &str) -> &str {
        match (program, self) {
            ("bwrap", _) => "bubblewrap",
            // The package that has gpgv differs between releases, and dnf finds one by a file.
            ("gpgv", Self::Fedora | Self::RedHat) => "/usr/bin/gpgv",
            ("gpgv", Self::Suse) => "gpg2",
            ("gpgv", Self::Arch) => "gnupg",
            _ => program,
        }
    }

    /// A sentence about what the command needs first, or nothing.
    pub(super) fn note(self, programs: &[&str]) -> &'static str {
        let needs_epel = self == Self::RedHat && programs.contains(&"debootstrap");
        if needs_epel { "debootstrap is in EPEL, which must be enabled. " } else { "" }
    }
}

/// The name and the release of the host's distribution.
pub(crate) fn name() -> String {
    field(&os_release(), "PRETTY_NAME").unwrap_or("an unknown Linux").into()
}

fn os_release() -> String {
    let mut files = ["/etc/os-release", "/usr/lib/os-release"].into_iter();
    files.find_map(|file| fs::read_to_string(file).ok()).unwrap_or_default()
}

fn field<'a>(os_release: &'a str, name: &str) -> Option<&'a str> {
    let value = os_release.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim_matches(['"', '\'']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distribution_is_known_by_its_own_name_or_by_its_parents() {
        for (os_release, distribution) in [
            ("ID=ubuntu\nID_LIKE=debian", Distribution::Debian),
            ("VERSION_ID=42\nID=fedora", Distribution::Fedora),
            ("ID_LIKE=\"fedora\"\nID=\"rhel\"", Distribution::RedHat),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"", Distribution::RedHat),
            ("ID=alpine", Distribution::Unknown),
        ] {
            assert_eq!(Distribution::parse(os_release), distribution);
        }
    }
}
