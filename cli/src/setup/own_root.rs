//! A root file system of the user's, such as a container image, that needs a provider of its own.

use std::{
    fs,
    os::fd::AsRawFd,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use object::{LittleEndian, Object, ObjectSection, read::elf::ElfFile64};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{
    job::Job,
    rdma_core::{self, Interface},
};

/// The cache's folder with that root's headers in `build`, and its libraries in `libraries`.
pub(super) const FOLDER: &str = "work/own-root";
/// Below a root, where a distribution's libibverbs reads which providers there are.
pub(crate) const USUAL_SETTINGS: &str = "etc/libibverbs.d";
const OLDEST_RDMA_CORE: u32 = 34;
/// Before this version, the thread functions that Rust's library uses were not in libc.
const OLDEST_GLIBC: &str = "2.34";
const LIBRARY_FOLDERS: [&str; 5] =
    ["usr/local/lib", "usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib64", "usr/lib"];
/// A root without development files has no script of this name for the linker.
const LIBC_SCRIPT: &str = "GROUP ( libc.so.6 libc_nonshared.a AS_NEEDED ( ld-linux-x86-64.so.2 ) )";

pub(crate) struct OwnRoot {
    folder: PathBuf,
    source: Option<PathBuf>,
    libibverbs: PathBuf,
    libc: PathBuf,
    /// The release of the root's rdma-core.
    release: u32,
}

impl OwnRoot {
    /// Checks that a provider can be built for `folder`. Without `source`, the root's apt must have
    /// rdma-core's.
    pub(crate) fn open(folder: &Path, source: Option<&Path>) -> Result<Self> {
        let find = |path: &Path| {
            path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
        };
        let folder = find(folder)?;
        let source = source.map(find).transpose()?;
        let name = folder.display();
        ensure!(folder.is_dir(), "{name} is not a folder; unpack the root file system first");
        let library = |file| {
            LIBRARY_FOLDERS.iter().find_map(|place| resolve(&folder, &format!("{place}/{file}")))
        };
        let libibverbs = library("libibverbs.so.1").with_context(|| {
            format!("{name} has no libibverbs.so.1 for x86-64; install rdma-core in it")
        })?;
        let release = release_of(&libibverbs).with_context(|| {
            format!("the name of {} does not tell its release of rdma-core", libibverbs.display())
        })?;
        ensure!(
            release >= OLDEST_RDMA_CORE,
            "{name} has rdma-core {release}, and vhca needs {OLDEST_RDMA_CORE} or later"
        );
        let libc = library("libc.so.6")
            .filter(|libc| defines_version(libc, &format!("GLIBC_{OLDEST_GLIBC}")).unwrap_or(false))
            .with_context(|| {
                format!("{name} lacks glibc {OLDEST_GLIBC} or later, which vhca needs")
            })?;
        ensure!(
            source.is_some() || resolve(&folder, "var/lib/dpkg/status").is_some(),
            "{name} has no apt to fetch the source of rdma-core {release} with; give that with --source"
        );
        Ok(Self { folder, source, libibverbs, libc, release })
    }

    /// The root's counterpart of [`USUAL_SETTINGS`], which depends on how its libibverbs was built.
    pub(crate) fn settings(&self) -> String {
        settings_of(&fs::read(&self.libibverbs).unwrap_or_default())
            .unwrap_or(USUAL_SETTINGS)
            .into()
    }

    /// Fills [`FOLDER`].
    pub(super) fn prepare(&self, job: &mut Job<'_>) -> Result<Interface> {
        let libraries = job.new_folder(FOLDER)?.join("libraries");
        let release = self.release;
        fs::create_dir(&libraries)?;
        fs::copy(&self.libibverbs, libraries.join("libibverbs.so"))?;
        fs::copy(&self.libc, libraries.join("libc.so.6"))?;
        fs::write(libraries.join("libc.so"), LIBC_SCRIPT)?;
        match &self.source {
            Some(source) => rdma_core::unpack_given(job, source, FOLDER)?,
            None => rdma_core::fetch(job, &self.folder, FOLDER).with_context(|| {
                format!("cannot fetch the source of rdma-core {release}; give it with --source")
            })?,
        }
        rdma_core::configure(job, FOLDER)?;
        let interface = Interface::read(job.cache, FOLDER)?;
        ensure!(
            interface.release == release,
            "{} has rdma-core {release}, and the source is that of {}",
            self.folder.display(),
            interface.release
        );
        Ok(interface)
    }
}

/// The regular file to which `path` leads for a program whose root is `root`.
fn resolve(root: &Path, path: &str) -> Option<PathBuf> {
    let root = fs::File::open(root).ok()?;
    let file = openat2(root, path, OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok().filter(|path| path.is_file())
}

/// The file is `libibverbs.so.1.N.RELEASE.PATCH`.
fn release_of(libibverbs: &Path) -> Option<u32> {
    libibverbs.file_name()?.to_str()?.split('.').nth(4)?.parse().ok()
}

/// libibverbs has the path of its settings as a string constant, and exports no symbol for it.
fn settings_of(libibverbs: &[u8]) -> Option<&str> {
    let library = ElfFile64::<LittleEndian>::parse(libibverbs).ok()?;
    let constants = library.section_by_name(".rodata")?.data().ok()?;
    let strings = constants.split(|&byte| byte == 0).filter_map(|bytes| str::from_utf8(bytes).ok());
    let mut paths = strings.filter_map(|string| string.strip_prefix('/'));
    let stays_below =
        |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    paths.find(|path| path.ends_with("/libibverbs.d") && stays_below(path))
}

/// Whether `library` defines the symbol version `name`.
fn defines_version(library: &Path, name: &str) -> Result<bool> {
    let data = &fs::read(library)?[..];
    let library = ElfFile64::<LittleEndian>::parse(data)?;
    let sections = library.elf_section_table();
    let Some((mut versions, link)) = sections.gnu_verdef(LittleEndian, data)? else {
        return Ok(false);
    };
    let strings = sections.strings(LittleEndian, data, link)?;
    while let Some((_, mut names)) = versions.next()? {
        if names.next()?.is_some_and(|own| own.name(LittleEndian, strings) == Ok(name.as_bytes())) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::symlink, process::Command};

    use super::*;

    /// A shared library that defines the symbol version `version`, and has the constant `string`.
    fn library(version: &str, string: &str) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.c"), format!("const char string[] = {string:?};")).unwrap();
        fs::write(folder.path().join("a.map"), format!("{version} {{ string; }};")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-nostdlib", "-Wl,--version-script=a.map", "a.c"]).current_dir(&folder);
        assert!(cc.status().unwrap().success());
        fs::read(folder.path().join("a.out")).unwrap()
    }

    fn problem(release: &str, libc: &[u8]) -> String {
        let root = tempfile::tempdir().unwrap();
        let libraries = root.path().join("usr/lib64");
        let file = format!("libibverbs.so.1.9.{release}");
        fs::create_dir_all(&libraries).unwrap();
        fs::write(libraries.join(&file), "").unwrap();
        fs::write(libraries.join("libc.so.6"), libc).unwrap();
        // Such a link must not lead to the host's library.
        symlink(format!("/usr/lib64/{file}"), libraries.join("libibverbs.so.1")).unwrap();
        OwnRoot::open(root.path(), None).err().unwrap().to_string()
    }

    #[test]
    fn the_setting_goes_where_the_library_reads_it() {
        let own = library("V1", "/usr/local/etc/libibverbs.d");
        assert_eq!(settings_of(&own), Some("usr/local/etc/libibverbs.d"));
        for other in ["", "/../libibverbs.d", "//host/libibverbs.d"] {
            assert_eq!(settings_of(&library("V1", other)), None);
        }
    }

    #[test]
    fn a_root_that_will_not_do_is_told_what_it_needs() {
        assert!(problem("28.0", b"").ends_with("has rdma-core 28, and vhca needs 34 or later"));
        for old in [library("GLIBC_2.28", "GLIBC_2.34"), b"GLIBC_2.34\0".into()] {
            assert!(problem("48.0", &old).contains("lacks glibc 2.34"));
        }
        assert!(problem("48.0", &library("GLIBC_2.34", "")).contains("source of rdma-core 48"));
        assert!(problem("so", b"").contains("does not tell its release"));
    }
}
