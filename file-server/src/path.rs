//! Resolving a path step by step, to learn which entries decide where it leads.

use std::{
    fs, io,
    path::{self, Component, Path, PathBuf},
};

use rustix::io::Errno;

/// Linux follows no more symlinks in one path.
const MAX_LINKS: usize = 40;

/// The entries through which a path leads. Unlike for `canonicalize`, its end need not exist.
#[derive(Default)]
pub struct Resolution {
    /// Every entry on the way, in order. No folder in these paths is a symlink.
    pub entries: Vec<PathBuf>,
    /// The entries that are symlinks.
    pub links: Vec<PathBuf>,
    /// Where the path ends.
    pub target: PathBuf,
}

impl Resolution {
    /// Resolves `path`.
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut resolution = Self::default();
        resolution.follow(&path::absolute(path)?)?;
        Ok(resolution)
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::Normal(name) => self.enter(self.target.join(name))?,
                Component::ParentDir => _ = self.target.pop(),
                Component::RootDir => self.target = "/".into(),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(())
    }

    fn enter(&mut self, entry: PathBuf) -> io::Result<()> {
        self.entries.push(entry.clone());
        let Ok(destination) = fs::read_link(&entry) else {
            self.target = entry;
            return Ok(());
        };
        self.links.push(entry);
        if self.links.len() > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        self.follow(&destination)
    }
}
