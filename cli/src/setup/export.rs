//! `vhca setup --export`.

use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tar::{Builder, Header};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use super::{
    Goal, Setup, Step,
    archive::{FOLDERS, LABEL, Label, STEPS},
    debian::{self, EXTRAS_STAMP},
    job::Job,
    stage::Stage,
};
use crate::{
    cache::{Cache, Claim},
    host::resources,
    process::CleanupGuard,
    progress::{Progress, say},
    signals,
};

/// Higher levels save a tenth of the size, and take minutes.
const COMPRESSION_LEVEL: i32 = 9;
/// The files at or below these paths are exported empty. CMake describes the host there, and packages
/// write logs, random identities and private keys.
const EMPTIED: [&str; 8] = [
    "rdma-core/build/CMakeFiles",
    "root/etc/iscsi/initiatorname.iscsi",
    "root/etc/machine-id",
    "root/etc/munge",
    "root/etc/ssl/private",
    "root/var/cache/ldconfig",
    "root/var/lib/dbus/machine-id",
    "root/var/log",
];

/// A new file that takes the place of the user's once it is whole.
pub(crate) struct Destination {
    path: PathBuf,
    new: NamedTempFile,
    _cleanup: CleanupGuard,
}

impl Destination {
    /// Fails now if the archive could not be written after a long set-up.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let path = path.canonicalize().or_else(|_| path::absolute(path))?;
            ensure!(!path.exists() || path.is_file(), "it is not a regular file");
            let mut builder = tempfile::Builder::new();
            builder.prefix(".vhca-export-");
            // The error of `tempfile_in` would name the temporary file, which means nothing to the user.
            let new =
                builder.make_in(path.parent().unwrap_or(&path), |new| File::create_new(new))?;
            Ok(Self { _cleanup: CleanupGuard::of_file(new.path())?, path, new })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A file, folder or link of the cache.
struct Entry {
    name: PathBuf,
    source: PathBuf,
    metadata: Metadata,
}

impl Setup<'_> {
    /// Writes all that a run needs to `destination`. Guests may be running meanwhile.
    pub(crate) fn export(&self, destination: Destination) -> Result<()> {
        let _in_use = self.reach(Goal::Run)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        // The tools are removed from a copy of the root, on a stage that is never committed.
        let stage = Stage::begin(self.cache)?;
        let mut job = Job::start(&stage.cache, "export", "choosing the files to export")?;
        debian::remove_tools(&mut job, &self.versions()?)?;
        let stamps = STEPS.map(Step::stamp);
        let products =
            [Step::Driver, Step::Provider, Step::Siw].map(|step| self.product_name(step));
        let products: Vec<_> = products.into_iter().chain(self.own_providers()).collect();
        let mut entries = Vec::new();
        let extras = Some(EXTRAS_STAMP).filter(|name| stage.cache.path(name).exists());
        for name in stamps.iter().chain(&products).map(String::as_str).chain(FOLDERS).chain(extras)
        {
            collect(&stage.cache, name, &mut entries).context("cannot read the set-up")?;
        }
        drop(job);

        let Destination { path, new, _cleanup } = destination;
        let bytes = write(new.as_file(), &entries)
            .and_then(|()| Ok(new.persist(&path)?.metadata()?.len()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        say(format_args!("exported the set-up to {} ({})", path.display(), ByteSize(bytes)));
        Ok(())
    }
}

/// Adds the cache's `name` and all below it, in the order of their names.
fn collect(cache: &Cache, name: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let top = cache.path(name);
    for entry in WalkDir::new(&top).follow_root_links(false).sort_by_file_name() {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_dir() || metadata.is_file() || metadata.is_symlink() {
            let name = Path::new(name).iter().chain(entry.path().strip_prefix(&top)?).collect();
            entries.push(Entry { name, source: entry.into_path(), metadata });
        }
    }
    Ok(())
}

fn write(file: &File, entries: &[Entry]) -> Result<()> {
    let mut progress = Progress::start("compressing the set-up");
    let mut encoder = zstd::Encoder::new(file, COMPRESSION_LEVEL)?;
    encoder.include_checksum(true)?;
    encoder.multithread(resources::cores().min(8) as u32)?;
    let mut archive = Builder::new(encoder);

    let bytes = entries.iter().map(|entry| entry.metadata.len().next_multiple_of(4096)).sum();
    let label = toml::to_string(&Label::own(bytes)?)?;
    archive.append_data(&mut header(label.len() as u64, 0o644, 0), LABEL, label.as_bytes())?;
    for entry in entries {
        signals::check()?;
        progress.update(|| entry.name.display().to_string());
        append(&mut archive, entry).with_context(|| format!("at {}", entry.source.display()))?;
    }
    Ok(archive.into_inner()?.finish()?.sync_all()?)
}

fn append(archive: &mut Builder<impl Write>, entry: &Entry) -> io::Result<()> {
    let Entry { name, source, metadata } = entry;
    // Python checks its compiled files by the times of their sources, so the times are kept.
    let mut header = header(0, metadata.mode() & 0o7777, metadata.mtime().cast_unsigned());
    if metadata.is_symlink() {
        header.set_entry_type(tar::EntryType::Symlink);
        archive.append_link(&mut header, name, fs::read_link(source)?)
    } else if metadata.is_dir() {
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, name, io::empty())
    } else if EMPTIED.iter().any(|path| name.starts_with(path)) {
        archive.append_data(&mut header, name, io::empty())
    } else {
        header.set_size(metadata.len());
        archive.append_data(&mut header, name, File::open(source)?)
    }
}

/// The header of a regular file, which says nothing of who has exported it.
fn header(size: u64, mode: u32, time: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(mode);
    header.set_mtime(time);
    header.set_uid(0);
    header.set_gid(0);
    header
}
