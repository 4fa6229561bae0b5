//! A root file system of the user's, such as a container image, that needs a provider of its own.

mod image;
mod provider;

use std::{
    env, fs,
    io::{self, Read},
    os::fd::AsRawFd,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use object::{LittleEndian, Object, ObjectSection, elf, read::elf::ElfFile64};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use self::image::Image;
pub(crate) use self::provider::OwnProvider;
use super::{
    Setup, import,
    job::Job,
    rdma_core::{self, Interface, OF_OWN_ROOT},
    stage,
};
use crate::{args::RootSource, cache::path_variable, credentials::redact};

/// Below a root, where a distribution's libibverbs reads which providers there are.
pub(crate) const USUAL_SETTINGS: &str = "etc/libibverbs.d";
const OLDEST_RDMA_CORE: u32 = 34;
/// Before this version, the thread functions that Rust's library uses were not in libc.
const OLDEST_GLIBC: &str = "2.34";
const LIBRARY_FOLDERS: [&str; 5] =
    ["usr/local/lib", "usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu", "usr/lib64", "usr/lib"];
/// The variable that names the source of a root's rdma-core, and where that is without it or apt.
const SOURCE_VARIABLE: &str = "VHCA_RDMA_CORE";
const RELEASES: &str = "https://github.com/linux-rdma/rdma-core/releases/download/v{version}/rdma-core-{version}.tar.gz";
/// The folders of any root that a node has of its own.
const NODES_OWN: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/tmp"];
/// The folders of the host's own root that hold its users' files, and not its system.
const PERSONAL: [&str; 5] = ["/home", "/media", "/mnt", "/root", "/var/tmp"];
/// A root without development files has no script of this name for the linker.
const LIBC_SCRIPT: &str = "GROUP ( libc.so.6 libc_nonshared.a AS_NEEDED ( ld-linux-x86-64.so.2 ) )";

pub(crate) struct OwnRoot {
    pub(crate) folder: PathBuf,
    /// What the user has called the root.
    name: String,
    /// The source of its rdma-core, if the user has named one.
    source: Option<PathBuf>,
    libibverbs: PathBuf,
    libc: PathBuf,
    /// The release of the root's rdma-core.
    release: u32,
    /// The unpacked archive or image that `folder` is a part of.
    image: Option<Image>,
}

impl Setup<'_> {
    /// Opens the root of `--root`, and first fetches or unpacks it if need be.
    pub(crate) fn open_root(&self, source: &RootSource) -> Result<OwnRoot> {
        let (image, name) = match source {
            RootSource::Registry(reference) => (self.pull(reference)?, reference.clone()),
            RootSource::Path(path) if find(path)?.is_dir() => return OwnRoot::open(path, None),
            RootSource::Path(path) => (self.unpack(path)?, path.display().to_string()),
        };
        let root = OwnRoot::inspect(find(&image.root())?, name, None)?;
        Ok(OwnRoot { image: Some(image), ..root })
    }
}

impl OwnRoot {
    /// Checks that a provider can be built for `folder`.
    pub(crate) fn open(folder: &Path, source: Option<&Path>) -> Result<Self> {
        let folder = find(folder)?;
        let name = folder.display().to_string();
        ensure!(folder.is_dir(), "{name} is not a folder; unpack the root file system first");
        Self::inspect(folder, name, source.map(find).transpose()?)
    }

    fn inspect(folder: PathBuf, name: String, source: Option<PathBuf>) -> Result<Self> {
        if let Some(other) = resolve(&folder, "bin/sh").and_then(|it| other_architecture(&it)) {
            bail!("{name} is for {other}, and vhca's nodes are x86-64");
        }
        let library = |file| {
            LIBRARY_FOLDERS.iter().find_map(|place| resolve(&folder, &format!("{place}/{file}")))
        };
        let libibverbs = library("libibverbs.so.1").with_context(|| {
            let advice = match folder.join("usr").exists() {
                true => "install rdma-core in it",
                false => "it has no /usr either, so it is not the top of a root file system",
            };
            format!("{name} has no libibverbs.so.1 for x86-64; {advice}")
        })?;
        let release = version_of(&libibverbs).and_then(|it| it.split('.').next()?.parse().ok());
        let release = release.with_context(|| {
            format!("the name of {} does not tell its release of rdma-core", libibverbs.display())
        })?;
        ensure!(
            release >= OLDEST_RDMA_CORE,
            "{name} has rdma-core {release}, and vhca needs {OLDEST_RDMA_CORE} or later"
        );
        let oldest = format!("GLIBC_{OLDEST_GLIBC}");
        let libc = library("libc.so.6")
            .filter(|libc| defined_versions(libc).is_ok_and(|all| all.contains(&oldest)))
            .with_context(|| {
                format!("{name} lacks glibc {OLDEST_GLIBC} or later, which vhca needs")
            })?;
        Ok(Self { folder, name, source, libibverbs, libc, release, image: None })
    }

    /// Fails unless commands can be started in the root.
    pub(crate) fn require_shell(&self) -> Result<()> {
        ensure!(self.has("bin/sh"), "{} has no /bin/sh, which starts each command", self.name);
        Ok(())
    }

    fn has(&self, file: &str) -> bool {
        resolve(&self.folder, file).is_some()
    }

    /// The variables that the root's image sets.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.image.iter().flat_map(Image::variables)
    }

    pub(crate) fn is_hosts(&self) -> bool {
        self.folder == Path::new("/")
    }

    /// The folders that must appear empty, by their paths on the host.
    pub(crate) fn hidden_folders(&self) -> Vec<PathBuf> {
        let nodes_own = NODES_OWN.iter().map(|place| self.folder.join(&place[1..]));
        let personal = PERSONAL.iter().map(PathBuf::from).chain(env::home_dir());
        let personal = personal.filter_map(|folder| folder.canonicalize().ok());
        // A system account may have `/` or `/bin` for its home.
        let is_system = |folder: &PathBuf| Path::new("/usr/bin").starts_with(folder);
        nodes_own.chain(personal.filter(|it| self.is_hosts() && !is_system(it))).collect()
    }

    /// The root's counterpart of [`USUAL_SETTINGS`], which depends on how its libibverbs was built.
    pub(crate) fn settings(&self) -> String {
        settings_of(&fs::read(&self.libibverbs).unwrap_or_default())
            .unwrap_or(USUAL_SETTINGS)
            .into()
    }

    /// Fills [`OF_OWN_ROOT`].
    pub(super) fn prepare(&self, job: &mut Job<'_>) -> Result<Interface> {
        let libraries = job.new_folder(OF_OWN_ROOT)?.join("libraries");
        let release = self.release;
        fs::create_dir(&libraries)?;
        fs::copy(&self.libibverbs, libraries.join("libibverbs.so"))?;
        fs::copy(&self.libc, libraries.join("libc.so.6"))?;
        fs::write(libraries.join("libc.so"), LIBC_SCRIPT)?;
        let named = self.source.clone().or(path_variable(SOURCE_VARIABLE));
        if named.is_none() && rdma_core::is_like_stock(job.cache, release)? {
            rdma_core::derive_from_stock(job, release, OF_OWN_ROOT)?;
        } else {
            self.fetch_source(job, named).with_context(|| {
                format!(
                    "cannot get the source of rdma-core {release}, which the provider is built from; \
                     name an archive, a folder or a URL in {SOURCE_VARIABLE}"
                )
            })?;
            rdma_core::configure(job, OF_OWN_ROOT)?;
        }
        let interface = Interface::read(job.cache, OF_OWN_ROOT)?;
        ensure!(
            interface.release == release,
            "{} has rdma-core {release}, and the source is that of {}",
            self.name,
            interface.release
        );
        Ok(interface)
    }

    /// A distribution may have patched its rdma-core, so its own source is better than the release's.
    fn fetch_source(&self, job: &mut Job<'_>, named: Option<PathBuf>) -> Result<()> {
        let is_packaged = !self.libibverbs.starts_with(self.folder.join("usr/local"));
        if named.is_none() && is_packaged && self.has("var/lib/dpkg/status") {
            return rdma_core::fetch(job, &self.folder, OF_OWN_ROOT);
        }
        let place = named.unwrap_or(RELEASES.into());
        let Some(url) = import::as_url(place.as_os_str()) else {
            return rdma_core::unpack_given(job, &find(&place)?, OF_OWN_ROOT);
        };
        let url = url.replace("{version}", version_of(&self.libibverbs).unwrap_or_default());
        let archive = stage::temporary_folder(job.cache, "download")?.join("source");
        // curl's complaint is reported only if the reading fails.
        import::download(&url, |body| {
            ensure!(io::copy(body, &mut fs::File::create(&archive)?)? > 0, "it is empty");
            Ok(())
        })
        .with_context(|| format!("cannot download {}", redact(&url)))?;
        rdma_core::unpack_given(job, &archive, OF_OWN_ROOT)
    }
}

/// The regular file to which `path` leads for a program whose root is `root`.
fn resolve(root: &Path, path: &str) -> Option<PathBuf> {
    let root = fs::File::open(root).ok()?;
    let file = openat2(root, path, OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok().filter(|path| path.is_file())
}

fn find(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
}

/// The version of rdma-core, such as 48.0. The file is `libibverbs.so.1.N.VERSION`.
fn version_of(libibverbs: &Path) -> Option<&str> {
    let version = libibverbs.file_name()?.to_str()?.splitn(5, '.').nth(4)?;
    version.chars().all(|letter| letter.is_ascii_digit() || letter == '.').then_some(version)
}

/// The architecture of `program`, if that is an ELF file and not for x86-64.
fn other_architecture(program: &Path) -> Option<String> {
    let mut header = Vec::new();
    fs::File::open(program).ok()?.take(20).read_to_end(&mut header).ok()?;
    let [0x7f, b'E', b'L', b'F', _, order, .., first, second] = header[..] else { return None };
    let decode = if order == 2 { u16::from_be_bytes } else { u16::from_le_bytes };
    let machine = decode([first, second]);
    let names = [
        (elf::EM_386, "i386"),
        (elf::EM_AARCH64, "arm64"),
        (elf::EM_ARM, "32-bit Arm"),
        (elf::EM_PPC64, "ppc64"),
        (elf::EM_RISCV, "RISC-V"),
        (elf::EM_S390, "s390x"),
    ];
    let name = names.iter().find(|name| name.0.0 == machine).map(|name| name.1.into());
    (machine != elf::EM_X86_64.0).then(|| name.unwrap_or(format!("the ELF machine {machine}")))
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

/// The symbol versions that `library` defines.
fn defined_versions(library: &Path) -> Result<Vec<String>> {
    let data = &fs::read(library)?[..];
    let library = ElfFile64::<LittleEndian>::parse(data)?;
    let sections = library.elf_section_table();
    let mut defined = Vec::new();
    if let Some((mut versions, link)) = sections.gnu_verdef(LittleEndian, data)? {
        let strings = sections.strings(LittleEndian, data, link)?;
        while let Some((_, mut names)) = versions.next()? {
            let name = names.next()?.map(|own| own.name(LittleEndian, strings)).transpose()?;
            defined.extend(name.map(|name| String::from_utf8_lossy(name).into()));
        }
    }
    Ok(defined)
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
        assert!(problem("so", b"").contains("does not tell its release"));
    }
}
