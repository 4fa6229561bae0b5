//! A file that an option such as `--stats` or `--trace` names.
//!
//! The file is opened before any work is done, and its path is not used again, since a guest can change
//! the shared folder. A lock keeps other writers out, on other hosts too.

use std::{
    ffi::OsString,
    fs::{File, Metadata, TryLockError},
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, openat, openat2, renameat, statat, unlinkat},
    io::Errno,
};
use vhca_file_server::{Resolution, TEMPORARY_PREFIX};

use super::{Writer, identity, input_name, private_paths, protect, shared_folders};
use crate::{exit::BadOption, key, progress::say, signals, stream::write_timeout};

const ATTEMPTS: usize = 10;
const APPEND: OFlags = OFlags::WRONLY
    .union(OFlags::APPEND)
    .union(OFlags::NOFOLLOW)
    .union(OFlags::NONBLOCK)
    .union(OFlags::CLOEXEC);

/// An open output file, whose old contents stay until it is first written.
pub(crate) struct Output {
    path: PathBuf,
    file: File,
    /// The entry of a regular file. A name such as /dev/stdout has none, since it may lead to a log.
    entry: Option<Entry>,
    /// vhca has created the file and written nothing, so it must not leave it behind.
    is_unused: bool,
}

/// A name in a folder.
struct Entry {
    folder: OwnedFd,
    name: OsString,
}

impl Entry {
    fn leads_to(&self, file: &File) -> bool {
        let named = statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        named.is_ok_and(|named| {
            file.metadata().is_ok_and(|file| identity(&file) == (named.st_dev, named.st_ino))
        })
    }

    fn create(&self, name: &OsString) -> rustix::io::Result<File> {
        let flags = APPEND | OFlags::CREATE | OFlags::EXCL;
        openat(&self.folder, name, flags, Mode::from_raw_mode(0o666)).map(File::from)
    }

    /// Opens the file, and says whether it is new. For a FIFO this waits for a reader.
    fn open(&self, path: &Path) -> Result<(File, bool)> {
        match self.create(&self.name) {
            Err(Errno::EXIST) => {}
            created => return Ok((created?, true)),
        }
        let mut waiting_since = None;
        signals::wait_for(|| match openat(&self.folder, &self.name, APPEND, Mode::empty()) {
            Err(Errno::NXIO) if path.metadata()?.file_type().is_fifo() => {
                let since = waiting_since.get_or_insert_with(|| {
                    say(format_args!("waiting for a reader of {}", path.display()));
                    Instant::now()
                });
                ensure!(
                    since.elapsed() < write_timeout(),
                    "no process has opened the FIFO to read it"
                );
                Ok(None)
            }
            opened => Ok(Some((opened?.into(), false))),
        })
    }
}

impl Output {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::claim(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn claim(path: &Path) -> Result<Self> {
        let resolution = Resolution::of(path)?;
        check_links(path, &resolution)?;
        protect("/dev/stdin".as_ref());
        key::path().iter().for_each(|key| protect(key));
        // A name such as /dev/stdout leads through /proc.
        if resolution.links.iter().any(|link| link.starts_with("/proc")) {
            // A standard stream is shared, with its offset, so that no writer overwrites another.
            let file = standard_stream(&path.metadata()?).map_or_else(
                || File::options().append(true).open(path).map_err(Into::into).and_then(take),
                Ok,
            )?;
            return Ok(Self { path: path.into(), file, entry: None, is_unused: false });
        }
        // Another vhca may replace the file after this one has opened it, and unlock the old one.
        for _ in 0..ATTEMPTS {
            if let Some(output) = Self::lock(path, &resolution.target)? {
                return Ok(output);
            }
        }
        bail!("another process keeps replacing it")
    }

    fn lock(path: &Path, target: &Path) -> Result<Option<Self>> {
        let (Some(folder), Some(name)) = (target.parent(), target.file_name()) else {
            bail!(io::Error::from(Errno::ISDIR));
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let entry = Entry { folder, name: name.into() };
        let (file, is_unused) = entry.open(path)?;
        let metadata = file.metadata()?;
        let file = take(file)?;
        if !entry.leads_to(&file) {
            return Ok(None);
        }
        let entry = metadata.is_file().then_some(entry);
        Ok(Some(Self { path: path.into(), file, entry, is_unused }))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn is_replaceable(&self) -> bool {
        self.entry.is_some()
    }

    /// Whether someone has removed the file, or put another in its place.
    pub(crate) fn is_displaced(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.leads_to(&self.file))
    }

    /// Empties a regular file. The writer holds the lock too.
    pub(crate) fn begin(&mut self) -> io::Result<Writer> {
        self.is_unused = false;
        if self.is_replaceable() {
            self.file.set_len(0)?;
        }
        Writer::new(&self.file, self.is_replaceable())
    }

    /// Gives the file new contents. Where its folder allows, a reader sees the old or the new, whole.
    pub(crate) fn replace(
        &mut self,
        write: impl Fn(&mut Writer) -> io::Result<()>,
    ) -> io::Result<()> {
        let fill = |mut writer: Writer| write(&mut writer).and_then(|()| writer.flush());
        let temporary = OsString::from(format!("{TEMPORARY_PREFIX}{:016x}", fastrand::u64(..)));
        if let Some(entry) = &self.entry
            && let Ok(new) = entry.create(&temporary)
        {
            new.try_lock().ok();
            new.set_permissions(self.file.metadata()?.permissions()).ok();
            let filled = Writer::new(&new, true).and_then(fill);
            let Entry { folder, name } = entry;
            if filled.is_ok() && renameat(folder, &temporary, folder, name).is_ok() {
                self.file = new;
                self.is_unused = false;
                return Ok(());
            }
            unlinkat(folder, &temporary, AtFlags::empty()).ok();
            filled?;
        }
        fill(self.begin()?)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry
            && self.is_unused
            && entry.leads_to(&self.file)
        {
            unlinkat(&entry.folder, &entry.name, AtFlags::empty()).ok();
        }
    }
}

/// Locks a file that has been opened as an output, unless it has another use.
fn take(file: File) -> Result<File> {
    let metadata = file.metadata()?;
    if metadata.is_file() {
        if let Some(input) = input_name(&metadata) {
            bail!(BadOption(format!("it is the input {}; name another file", input.display())));
        }
        ensure!(
            standard_stream(&metadata).is_none(),
            "standard output or standard error goes there too; name another file"
        );
    }
    // /dev/null and terminals have many writers. A file system may have no locks at all.
    ensure!(
        metadata.file_type().is_char_device()
            || !matches!(file.try_lock(), Err(TryLockError::WouldBlock)),
        "another option or another vhca is writing to it; give each a file of its own"
    );
    Ok(file)
}

/// Standard output or standard error, if one of them goes to `file`.
fn standard_stream(file: &Metadata) -> Option<File> {
    let streams =
        [io::stdout().as_fd().try_clone_to_owned(), io::stderr().as_fd().try_clone_to_owned()];
    let mut streams = streams.into_iter().flatten().map(File::from);
    streams.find(|stream| stream.metadata().is_ok_and(|own| identity(&own) == identity(file)))
}

/// A guest of an earlier run may have made a symlink in a shared folder, or in any folder that
/// was one then. Such a link must not lead an output to where that guest could not write.
fn check_links(path: &Path, resolution: &Resolution) -> Result<()> {
    let target = &resolution.target;
    let is_private = private_paths()
        .iter()
        .any(|private| Resolution::of(private).is_ok_and(|it| target.starts_with(it.target)));
    let shared = shared_folders();
    for link in &resolution.links {
        let parent = link.parent().unwrap_or(link);
        let folder = match shared.iter().find(|folder| link.starts_with(folder)) {
            _ if parent == "/dev" || parent.starts_with("/proc") => continue,
            Some(folder) => folder,
            // The folders of an absolute path are often links, as to a scratch file system.
            None if path.is_absolute() && !path.is_symlink() => continue,
            None => parent,
        };
        ensure!(
            target.starts_with(folder) && !is_private,
            "the symlink {} leads out of its folder, and a guest could have made it; \
             if you mean {}, name that",
            link.display(),
            target.display()
        );
    }
    Ok(())
}
