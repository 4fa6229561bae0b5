//! `vhca setup --import`.

use std::{
    collections::HashMap,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, ErrorKind, Read, Write},
    path::{Component, Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use tar::{Archive, Entries, EntryType};

use super::{
    Goal, Setup, Step,
    archive::{FOLDERS, LABEL, Label},
    debian::{self, EXTRAS_STAMP, Extras},
    stage::{self, Stage},
    toolchain,
};
use crate::{
    cache::Lock,
    credentials::redact,
    host::{
        needs::{self, Task},
        resources,
    },
    process::{self, Process},
    progress::{Progress, say},
    signals,
};

const ARCHIVE_VARIABLE: &str = "VHCA_ARCHIVE";
const MAX_LABEL_BYTES: u64 = 4096;
const URL_SCHEMES: [&str; 3] = ["http://", "https://", "file://"];

/// The archive that a set-up is taken from in place of a mirror: the one that the user names in the
/// environment, or else the one that a release was built with, unless the user has named a mirror.
pub(crate) fn default_archive(has_mirror: bool) -> Option<OsString> {
    let of_release =
        option_env!("VHCA_RELEASE_ARCHIVE").filter(|_| !has_mirror).map(OsString::from);
    env::var_os(ARCHIVE_VARIABLE).or(of_release).filter(|source| !source.is_empty())
}

/// Returns `source` if it is a URL, and not the name of a file.
pub(crate) fn as_url(source: &OsStr) -> Option<&str> {
    source.to_str().filter(|url| URL_SCHEMES.iter().any(|scheme| url.starts_with(scheme)))
}

impl Setup<'_> {
    /// Replaces the set-up with the one in `source`, a file or a URL.
    pub(crate) fn import(&self, source: &OsStr) -> Result<()> {
        let mirror = self.mirror()?;
        self.import_with(source, || self.cache.lock_all(|| true))?;
        mirror.remember(self.cache)
    }

    /// Imports `source`. `lock` takes the claims `ChangeRoot` and `SetUp`, or cancels the import.
    pub(super) fn import_with(
        &self,
        source: &OsStr,
        lock: impl FnOnce() -> Result<Option<[Lock; 2]>>,
    ) -> Result<()> {
        let name = redact(&source.to_string_lossy());
        let outcome = match as_url(source) {
            // A connection would not outlast the wait for running guests.
            Some(url) => lock()?.map_or(Ok(()), |locks| {
                download(url, |stream| self.install_archive(stream, &name, || Ok(Some(locks))))
            }),
            None => File::open(source)
                .map_err(Into::into)
                .and_then(|mut file| self.install_archive(&mut file, &name, lock)),
        };
        outcome.with_context(|| format!("cannot import {name}"))
    }

    fn install_archive(
        &self,
        stream: &mut dyn Read,
        name: &str,
        lock: impl FnOnce() -> Result<Option<[Lock; 2]>>,
    ) -> Result<()> {
        let mut archive = Archive::new(zstd::Decoder::new(stream)?);
        archive.set_preserve_permissions(true);
        let mut entries = archive.entries()?;
        let label = read_label(&mut entries)?;
        let Some(_locks) = lock()? else { return Ok(()) };
        let stage = Stage::begin(self.cache)?;
        resources::require_disk(self.cache.folder(), ByteSize(label.bytes))?;

        let mut progress = Progress::start(format_args!("importing {name}"));
        // The tools go with the old root, and the kernel's crates are of no use without them.
        stage::new_folder(&stage.cache, toolchain::FOLDER)?;
        [Step::Tools, Step::Kernel].iter().try_for_each(|step| stage.write(&step.stamp(), ""))?;
        stage.write(EXTRAS_STAMP, "")?;
        unpack(entries, &stage.folder(), label.bytes, &mut progress)?;
        // zstd compares the checksum when it reaches the end.
        let padding = io::copy(&mut archive.into_inner().take(1 << 20), &mut io::sink());
        ensure!(padding.map_err(damaged)? < 1 << 20, "it has data after its last file");

        let staged = self.on(&stage);
        let is_staged =
            |name| stage.folder().join(name).symlink_metadata().is_ok_and(|it| it.is_dir());
        ensure!(
            FOLDERS.into_iter().all(is_staged) && staged.pending(Goal::Run).is_empty(),
            "it lacks a part of the set-up that this vhca needs; export it again"
        );
        debian::close_root(&stage.cache.root())?;
        let lost = Extras::of(self.cache).missing_from(&stage.cache);
        self.forget_old_work()?;
        stage.commit()?;
        progress.finish();
        if !lost.is_empty() {
            say(format_args!(
                "the archive lacks packages of the old set-up; to add them, run `vhca setup --with {}`",
                lost.join(",")
            ));
        }
        Ok(())
    }
}

fn read_label(entries: &mut Entries<'_, impl Read>) -> Result<Label> {
    let mut text = String::new();
    let read = entries.next().transpose().and_then(|entry| match entry {
        Some(entry) if entry.path_bytes() == LABEL.as_bytes() => {
            entry.take(MAX_LABEL_BYTES).read_to_string(&mut text)
        }
        _ => Ok(0),
    });
    // An error with a number is the system's, and any other is about the content.
    if let Some(error) = read.err().filter(|error| error.raw_os_error().is_some()) {
        return Err(error.into());
    }
    let label: Label = toml::from_str(&text)
        .map_err(|_| anyhow!("it is not an archive that `vhca setup --export` has written"))?;
    let own = Label::own(0)?;
    ensure!(
        label.build == own.build,
        "it is for another vhca: version {} of build {}, and this is version {} of build {}",
        label.version.escape_debug(),
        label.build.escape_debug(),
        own.version,
        own.build
    );
    Ok(label)
}

/// Unpacks files of at most `room` bytes in all into `folder`. No entry can escape that folder.
fn unpack(
    entries: Entries<'_, impl Read>,
    folder: &Path,
    mut room: u64,
    progress: &mut Progress,
) -> Result<()> {
    // A path that leads through a link could name anything in the stage.
    let mut is_folder = HashMap::from(["", "built", "stamps"].map(|it| (PathBuf::from(it), true)));
    for entry in entries {
        signals::check()?;
        let mut entry = entry.map_err(damaged)?;
        let path = entry.path().map_err(damaged)?.into_owned();
        progress.update(|| path.display().to_string());
        let kind = entry.header().entry_type();
        let is_new_in_folder = path.parent().and_then(|parent| is_folder.get(parent))
            == Some(&true)
            && is_folder.insert(path.clone(), kind.is_dir()).is_none();
        ensure!(
            is_new_in_folder && is_allowed(&path, kind),
            "it is damaged: {path:?} is not part of a set-up"
        );
        room = room
            .checked_sub(entry.size())
            .context("it is damaged: it is larger than its label says")?;
        entry.unpack_in(folder).map_err(damaged)?;
    }
    Ok(())
}

fn is_allowed(path: &Path, kind: EntryType) -> bool {
    let is_in = |folder: &&str| path.starts_with(folder);
    let depth = path.components().count();
    path.components().all(|part| matches!(part, Component::Normal(_)))
        && match kind {
            EntryType::Directory => FOLDERS.iter().any(is_in),
            EntryType::Symlink => depth > 1 && FOLDERS.iter().any(is_in),
            EntryType::Regular => {
                depth > 1 && FOLDERS.iter().chain(&["stamps", "built"]).any(is_in)
            }
            _ => false,
        }
}

/// Blames the archive for `error`, unless the disk is the cause.
fn damaged(error: io::Error) -> anyhow::Error {
    use ErrorKind::{FileTooLarge, PermissionDenied, QuotaExceeded, StorageFull};
    if matches!(error.kind(), FileTooLarge | PermissionDenied | QuotaExceeded | StorageFull) {
        return error.into();
    }
    // tar's own sentences name the file's place in the stage, which is gone when the user reads them.
    anyhow!("it is damaged or incomplete: {}", anyhow!(error).root_cause())
}

/// Hands the body of `url` to `read`. curl knows the host's proxies and certificates.
pub(super) fn download(url: &str, read: impl FnOnce(&mut dyn Read) -> Result<()>) -> Result<()> {
    needs::supply(Task::Download)?;
    // Every user can read a process's arguments, and the URL may have a password.
    let (settings, mut to_curl) = io::pipe()?;
    ensure!(url.len() < 4000, "its URL is longer than 4,000 bytes");
    writeln!(to_curl, "url = {url:?}")?;
    drop(to_curl);
    let (mut body, stdout) = io::pipe()?;
    let log = tempfile::NamedTempFile::new()?;
    let mut curl = process::tethered("curl");
    curl.args(["--config", "-", "--fail", "--location", "--silent", "--show-error", "--globoff"]);
    curl.args(["--connect-timeout", "60", "--speed-time", "120", "--speed-limit", "1"]);
    let mut process = Process::detached(curl.stdin(settings).stdout(stdout).stderr(log.reopen()?))?;
    // The command holds the pipe open.
    curl.stdout(Stdio::null());
    let outcome = read(&mut body);
    // A download that has failed looks like a damaged archive.
    let complaint = redact(&process::tail(log.path(), 1));
    if outcome.is_err() && !complaint.is_empty() && signals::wait_for(|| process.ended()).is_ok() {
        bail!("{complaint}");
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_is_unpacked_through_a_link() {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0o755);
        for (path, kind) in [
            ("root", EntryType::Directory),
            ("root/up", EntryType::Symlink),
            ("root/up/work", EntryType::Symlink),
        ] {
            header.set_entry_type(kind);
            archive.append_link(&mut header, path, "..").unwrap();
        }
        let bytes = archive.into_inner().unwrap();
        let stage = tempfile::tempdir().unwrap();
        let mut archive = Archive::new(&bytes[..]);
        let outcome =
            unpack(archive.entries().unwrap(), stage.path(), 0, &mut Progress::unannounced(""));
        assert!(outcome.unwrap_err().to_string().contains("root/up/work"));
        assert!(!stage.path().join("work").is_symlink());
    }

    #[test]
    fn an_archive_can_replace_only_what_a_set_up_makes() {
        let allows = |path, kind| is_allowed(Path::new(path), kind);
        assert!(allows("root", EntryType::Directory) && allows("root/bin", EntryType::Symlink));
        assert!(allows("stamps/root", EntryType::Regular));
        for path in ["locks/root", "root/../locks/root", "/root/x", "root", "rooted/x"] {
            assert!(
                !allows(path, EntryType::Regular) && !allows(path, EntryType::Symlink),
                "{path}"
            );
        }
        assert!(!allows("stamps/root", EntryType::Symlink) && !allows("root/x", EntryType::Char));
        assert!(!allows("root/x", EntryType::Link));
    }
}
