//! Which mirror the packages come from, and the keys that must have signed them.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use super::Config;
use crate::{
    assets,
    cache::{Cache, path_variable},
    credentials,
};

/// The variable that names further keys, for a mirror that is signed anew.
const KEYRING_VARIABLE: &str = "VHCA_KEYRING";
/// In the cache, the URL of the last mirror that the user has named and that has worked.
const REMEMBERED: &str = "apt/mirror";
/// Below the root, apt's own example, which names Debian's mirror and its security archive.
const DEFAULT_SOURCES: &str = "usr/share/doc/apt/examples/debian.sources";

/// A mirror's URL without its password, or none for Debian's own.
#[derive(PartialEq)]
pub(crate) struct Mirror(pub(super) Option<String>);

impl Mirror {
    pub(crate) const DEBIAN: Self = Self(None);

    /// The mirror that the user names now, or else the one named last. An empty name is Debian's.
    pub(crate) fn choose(cache: &Cache, named: Option<&str>) -> Result<Self> {
        let remembered = fs::read_to_string(cache.folder().join(REMEMBERED)).unwrap_or_default();
        let url = credentials::strip(named.unwrap_or(&remembered).trim());
        let is_url = ["http://", "https://"].iter().any(|scheme| url.starts_with(scheme))
            && !url.contains(char::is_whitespace);
        ensure!(url.is_empty() || is_url, "the mirror `{url}` is not an http or https URL");
        Ok(Self(Some(url).filter(|url| !url.is_empty())))
    }

    pub(crate) fn remember(&self, cache: &Cache) -> Result<()> {
        let path = cache.folder().join(REMEMBERED);
        assets::install(&path, self.0.as_deref().unwrap_or_default().as_bytes())
    }

    /// The mirror's entries for sources.list, each with these options.
    pub(crate) fn sources(&self, cache: &Cache, options: &str) -> Result<String> {
        let config = Config::load()?;
        if let Some(url) = &self.0 {
            return Ok(entries(&config, url, options));
        }
        let example = fs::read_to_string(cache.root().join(DEFAULT_SOURCES)).unwrap_or_default();
        let mut urls = example.lines().filter_map(|line| line.strip_prefix("URIs: "));
        let (main, security) = urls.next().zip(urls.next()).context(
            "the root's apt has no example that names Debian's mirror; name one with --mirror",
        )?;
        Ok(format!(
            "{}deb [{options}] {security} {}-security main\n",
            entries(&config, main, options),
            config.suite
        ))
    }
}

/// The entries of sources.list for the mirror or the snapshot at `url`.
pub(super) fn entries(config: &Config, url: &str, options: &str) -> String {
    // A snapshot's Release file expires a week after it was taken.
    let expiry = if is_snapshot(url) { " check-valid-until=no" } else { "" };
    let suite = &config.suite;
    let backports = config.backports_suite();
    [("deb", suite), ("deb-src", suite), ("deb", &backports)]
        .map(|(kind, suite)| format!("{kind} [{options}{expiry}] {url} {suite} main\n"))
        .concat()
}

/// Whether a part of `url` is a time such as 20261230T000000Z.
fn is_snapshot(url: &str) -> bool {
    url.split('/').any(|part| part.replace(|c: char| c.is_ascii_digit(), "0") == "00000000T000000Z")
}

/// Writes Debian's keys and the user's to one file, and returns its path. A host may have no
/// keyring of Debian's, or one that is older than the suite.
pub(super) fn write_keyring(cache: &Cache) -> Result<PathBuf> {
    let mut keys = assets::bytes("qemu-config/debian-keys.gpg")?.to_vec();
    if let Some(path) = path_variable(KEYRING_VARIABLE) {
        let own = fs::read(&path)
            .with_context(|| format!("cannot read {KEYRING_VARIABLE}, {}", path.display()))?;
        // Every OpenPGP packet begins with its top bit set.
        ensure!(
            own.first().is_some_and(|byte| byte & 0x80 != 0),
            "{KEYRING_VARIABLE}, {}, is not a binary OpenPGP keyring; `gpg --dearmor` makes one",
            path.display()
        );
        keys.extend(own);
    }
    let path = cache.file_in("apt", "keyring.gpg")?;
    assets::install(&path, &keys)?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_snapshot_may_be_past_its_date() {
        let config = Config::load().unwrap();
        let may_expire = |url| entries(&config, url, "x").contains("check-valid-until=no");
        assert!(may_expire("http://host/archive/debian/20261230T000000Z/"));
        assert!(!may_expire("http://host/debian-20261230"));
    }
}
