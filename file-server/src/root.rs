//! A node's root file system, which is read-only.
//!
//! vhca does not change the tree while a guest runs. So the guest may cache all of it, and the server
//! can know each inode by its path and keep no descriptor.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use fuse_abi::linux::{fuse_opcode::*, *};
use rustix::{
    fs::{FileType, Mode, OFlags, Statx, open, readlinkat},
    io::{Errno, Result},
};

use crate::{
    attributes::{Identity, InodeNumbers, file_type, status},
    foreign::ForeignTree,
    fuse::{self, FileSystem, Reply, Request, reply},
};

/// The seconds for which the guest may cache a name or attributes.
const FOR_EVER: u64 = u32::MAX as u64;

struct Inode {
    /// The path in the guest.
    place: PathBuf,
    /// The path on the host.
    source: PathBuf,
    file_type: FileType,
    device: u64,
}

/// A read-only tree that is put together from folders of the host.
pub struct Root {
    mounts: HashMap<PathBuf, PathBuf>,
    /// A node id is one more than its index. The guest can make no more than the tree has files.
    inodes: Vec<Inode>,
    ids: HashMap<PathBuf, u64>,
    numbers: InodeNumbers,
    /// The user and the group of each file that does not belong to root, by its path in the guest.
    owners: HashMap<PathBuf, (u32, u32)>,
    /// A tree of the user's, and its path in the guest.
    foreign: Option<(PathBuf, ForeignTree)>,
}

impl Root {
    /// `mounts` has the host's folder for `/`, and for any other path of the guest. Whoever
    /// owns a file on the host, it belongs to root unless `owners` has a line `UID:GID PATH` for it.
    pub fn new(
        mounts: impl IntoIterator<Item = (PathBuf, PathBuf)>,
        owners: &[u8],
    ) -> io::Result<Self> {
        let resolve = |(place, source): (PathBuf, PathBuf)| Ok((place, source.canonicalize()?));
        let mut root = Self {
            mounts: mounts.into_iter().map(resolve).collect::<io::Result<_>>()?,
            inodes: Vec::new(),
            ids: HashMap::new(),
            numbers: InodeNumbers::default(),
            owners: owners.split(|&byte| byte == b'\n').filter_map(parse_owner).collect(),
            foreign: None,
        };
        root.enter("/".into(), Path::new(""))?;
        Ok(root)
    }

    /// Shows `tree` at the guest's path `place`.
    pub fn mount_foreign(&mut self, place: PathBuf, tree: ForeignTree) {
        self.mounts.insert(place.clone(), tree.folder.clone());
        self.foreign = Some((place, tree));
    }

    fn tree_at(&self, place: &Path) -> Option<&ForeignTree> {
        self.foreign.as_ref().filter(|(top, _)| place.starts_with(top)).map(|(_, tree)| tree)
    }

    /// Opens the guest's `place`, which is the host's `source`, only to learn what it is.
    fn find(&self, place: &Path, source: &Path) -> Result<OwnedFd> {
        match self.tree_at(place) {
            Some(tree) => tree.find(source),
            None => open(source, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()),
        }
    }

    fn look_up(&mut self, folder: u64, name: &OsStr) -> Result<fuse_entry_out> {
        let Inode { place, source, .. } = self.inode(folder, Some(FileType::Directory))?;
        // A folder that is closed to the guest seems empty, so that the guest can mount within it.
        self.tree_at(place).map_or(Ok(()), |tree| tree.search(source).or(Err(Errno::NOENT)))?;
        let (place, source) = (place.join(name), source.join(name));
        // The guest opens files without asking, and would take a refused read for an I/O error.
        if let Some(tree) = self.tree_at(&place) {
            tree.check_file(&source)?;
        }
        self.enter(place, &source)
    }

    /// The inode `id`, which must be of this type. The host would follow a symlink.
    fn inode(&self, id: u64, file_type: Option<FileType>) -> Result<&Inode> {
        let inode = self.inodes.get(id.wrapping_sub(FUSE_ROOT_ID) as usize).ok_or(Errno::STALE)?;
        let fits = file_type.is_none_or(|wanted| wanted == inode.file_type);
        fits.then_some(inode).ok_or(Errno::INVAL)
    }

    fn open(&self, id: u64, file_type: FileType) -> Result<OwnedFd> {
        let Inode { place, source, .. } = self.inode(id, Some(file_type))?;
        match self.tree_at(place) {
            Some(tree) => tree.read(source, file_type),
            None => {
                open(source, OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
            }
        }
    }

    fn attributes(&mut self, id: u64, status: &Statx) -> Result<fuse_attr> {
        let (uid, gid) = self.owners.get(&self.inode(id, None)?.place).copied().unwrap_or_default();
        Ok(fuse_attr { uid, gid, ..self.numbers.attributes(status) })
    }

    fn enter(&mut self, place: PathBuf, source: &Path) -> Result<fuse_entry_out> {
        let source = self.mounts.get(&place).map_or(source, PathBuf::as_path);
        let status = status(self.find(&place, source)?, "")?;
        let next = FUSE_ROOT_ID + self.inodes.len() as u64;
        let nodeid = *self.ids.entry(place.clone()).or_insert(next);
        if nodeid == next {
            let device = Identity::of(&status).device;
            self.inodes.push(Inode {
                place,
                source: source.into(),
                file_type: file_type(&status),
                device,
            });
        }
        Ok(fuse_entry_out {
            nodeid,
            entry_valid: FOR_EVER,
            attr_valid: FOR_EVER,
            attr: self.attributes(nodeid, &status)?,
            ..Default::default()
        })
    }
}

fn parse_owner(line: &[u8]) -> Option<(PathBuf, (u32, u32))> {
    let mut fields = line.splitn(2, |&byte| byte == b' ');
    let (user, group) = str::from_utf8(fields.next()?).ok()?.split_once(':')?;
    Some((OsStr::from_bytes(fields.next()?).into(), (user.parse().ok()?, group.parse().ok()?)))
}

impl FileSystem for Root {
    fn execute(&mut self, mut request: Request<'_>) -> Reply {
        let id = request.header.nodeid;
        match request.opcode()? {
            FUSE_INIT => fuse::init(request.take()?, FUSE_CACHE_SYMLINKS, 0),
            FUSE_LOOKUP => {
                match self.look_up(id, request.take_name()?) {
                    // An entry with no node id lets the guest cache that the name is missing.
                    Err(Errno::NOENT) => {
                        reply(fuse_entry_out { entry_valid: FOR_EVER, ..Default::default() })
                    }
                    entry => reply(entry?),
                }
            }
            FUSE_GETATTR => {
                let Inode { place, source, .. } = self.inode(id, None)?;
                let status = status(self.find(place, source)?, "")?;
                let attr = self.attributes(id, &status)?;
                reply(fuse_attr_out { attr_valid: FOR_EVER, attr, ..Default::default() })
            }
            FUSE_READLINK => {
                let Inode { place, source, .. } = self.inode(id, Some(FileType::Symlink))?;
                Ok(readlinkat(self.find(place, source)?, "", Vec::new())?.into_bytes())
            }
            FUSE_READ => fuse::read(self.open(id, FileType::RegularFile)?, request.take()?),
            FUSE_READDIR => {
                let device = self.inode(id, None)?.device;
                let folder = match self.open(id, FileType::Directory) {
                    Err(Errno::ACCESS) => return Ok(Vec::new()),
                    folder => folder?,
                };
                fuse::read_folder(folder, request.take()?, |_, inode| {
                    Some(self.numbers.number(Identity { device, inode }))
                })
            }
            FUSE_STATFS => fuse::statfs(self.open(FUSE_ROOT_ID, FileType::Directory)?),
            FUSE_SETATTR | FUSE_SYMLINK | FUSE_MKNOD | FUSE_MKDIR | FUSE_UNLINK | FUSE_RMDIR
            | FUSE_RENAME | FUSE_RENAME2 | FUSE_LINK | FUSE_WRITE | FUSE_CREATE => Err(Errno::ROFS),
            // After this answer to OPEN or OPENDIR, the guest opens files without asking.
            _ => Err(Errno::NOSYS),
        }
    }
}
