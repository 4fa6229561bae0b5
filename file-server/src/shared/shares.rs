//! The further folders that a guest gets, and which folders it may only read.

use std::{collections::HashMap, ffi::OsStr, io, os::fd::OwnedFd, path::Path};

use rustix::fs::{Mode, OFlags, open};

use super::{TEMPORARY_PREFIX, inodes::BY_PATH};
use crate::attributes::{Identity, status};

/// Returns the name under which a guest finds the share with this index, in the top folder. No
/// listing has the name, and no file can take it. One server thus has all of a node's locks.
pub fn share_name(index: usize) -> String {
    format!("{TEMPORARY_PREFIX}share{index}")
}

/// Folders of the host, each with the rights that hold in it and below it.
#[derive(Default)]
pub struct Shares {
    folders: Vec<OwnedFd>,
    is_read_only: HashMap<Identity, bool>,
}

impl Shares {
    /// Adds the share with the next index. It may lie within another, or be the top folder.
    pub fn add(&mut self, folder: &Path, is_read_only: bool) -> io::Result<()> {
        let folder = open(folder, BY_PATH | OFlags::DIRECTORY, Mode::empty())?;
        self.is_read_only.insert(Identity::of(&status(&folder, "")?), is_read_only);
        self.folders.push(folder);
        Ok(())
    }

    pub(super) fn find(&self, name: &OsStr) -> Option<&OwnedFd> {
        let index = (0..self.folders.len()).find(|&index| name == share_name(index).as_str())?;
        self.folders.get(index)
    }

    /// Returns whether `file` is a read-only share or a writable one, if it is a share.
    pub(super) fn is_read_only(&self, file: Identity) -> Option<bool> {
        self.is_read_only.get(&file).copied()
    }
}
