//! Changing the root with no privilege and no subordinate ids.
//!
//! On the host every file of the root belongs to the user. dpkg runs under fakeroot, and the owners
//! that it has asked for are kept in a list, from which the file server shows them to the guests.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};

use crate::{cache::STAGE, sandbox::Sandbox, setup::job::Job};

/// Below the root, a line `UID:GID PATH` for each file that does not belong to root.
pub(crate) const OWNERS: &str = "var/lib/vhca/owners";

/// Copies the root `$1` to the empty folder `$2`. dpkg replaces its own files below /usr by
/// renaming, and never writes to them, so the two roots can share those. Those files are nearly all of
/// a root.
const COPY_ROOT: &str = r#"cd "$1"; export LC_ALL=C
find . -mindepth 1 -maxdepth 1 ! -name usr -exec cp -a --reflink=auto -t "$2" {} +
cp -a --link usr "$2"
cat var/lib/dpkg/info/*.list | sed 's|^/||' | sort -u >"$2/owned"
find usr -type f | sort | comm -23 - "$2/owned" |
    xargs -r -d '\n' cp -a --reflink=auto --remove-destination --parents -t "$2"
rm "$2/owned""#;

/// A sandbox that can change the staged root, which is a copy of the old one unless it is new.
pub(super) fn staged(job: &mut Job<'_>) -> Result<Sandbox> {
    let old = job.cache.root();
    if !old.starts_with(job.cache.folder().join(STAGE)) {
        let new = job.new_folder("root")?;
        job.run(Sandbox::of_host()?.run("sh").args(["-ec", COPY_ROOT, "sh"]).args([old, new]))?;
    }
    let sandbox = Sandbox::writable(&job.cache.root())?.unprivileged();
    Ok(sandbox.env("DEBIAN_FRONTEND", "noninteractive").env("FAKEROOTDONTTRYCHOWN", "1"))
}

/// The arguments with which `fakeroot-sysv` runs `script`. Any further ones are the script's.
pub(super) fn as_fake_root(script: &str) -> [String; 4] {
    // No host key stays, since each cluster has its own and a set-up may be published.
    let script = format!(
        r#"while read -r owner path; do chown -h "$owner" "$path"; done </{OWNERS}
{script}
rm -f /etc/ssh/ssh_host_*
find / -xdev \( ! -uid 0 -o ! -gid 0 \) ! -path '*
*' -printf '%U:%G %p\n' >/{OWNERS}"#
    );
    ["sh".into(), "-ec".into(), script, "sh".into()]
}

/// Keeps other users out of `root`, whose set-uid programs would give them this user's rights.
pub(crate) fn close(root: &Path) -> Result<()> {
    fs::set_permissions(root, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot make {} private", root.display()))
}
