//! FUSE requests and replies, as bytes.

use std::{
    ffi::{CStr, OsStr},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::ffi::OsStrExt},
};

use fuse_abi::linux::*;
use rustix::{
    fs::{FileType, RawDir, SeekFrom, fstatvfs, seek},
    io::{Errno, Result, pread},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most data in one READ or WRITE.
pub(crate) const MAX_DATA_BYTES: u32 = 1 << 20;
const PAGE_BYTES: u32 = 4096;

/// The body of a reply, or its error.
pub(crate) type Reply = Result<Vec<u8>>;

/// What a server exports.
pub trait FileSystem: Send + Sync + 'static {
    /// Carries a request out. A SETLKW that fails with `EAGAIN` is made again later.
    fn execute(&mut self, request: Request<'_>) -> Result<Vec<u8>>;

    /// Notes that such a SETLKW will not be made again.
    fn abandon(&mut self, _request: Request<'_>) {}
}

/// A request, whose arguments are taken in order.
pub struct Request<'a> {
    pub(crate) header: fuse_in_header,
    arguments: &'a [u8],
}

impl<'a> Request<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, arguments) = fuse_in_header::read_from_prefix(bytes).ok()?;
        Some(Self { header, arguments })
    }

    pub(crate) fn opcode(&self) -> Result<fuse_opcode> {
        self.header.opcode.try_into().map_err(|_| Errno::NOSYS)
    }

    pub(crate) fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.arguments).map_err(|_| Errno::INVAL)?;
        self.arguments = rest;
        Ok(value)
    }

    pub(crate) fn take_bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.arguments.split_off(..length).ok_or(Errno::INVAL)
    }

    pub(crate) fn take_string(&mut self) -> Result<&'a OsStr> {
        let string = CStr::from_bytes_until_nul(self.arguments).map_err(|_| Errno::INVAL)?;
        self.take_bytes(string.count_bytes() + 1)?;
        Ok(OsStr::from_bytes(string.to_bytes()))
    }

    /// Takes the name of an entry. Anything that could lead out of its folder is refused.
    pub(crate) fn take_name(&mut self) -> Result<&'a OsStr> {
        let name = self.take_string()?;
        match name.as_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            _ => Ok(name),
        }
    }
}

pub(crate) fn reply(value: impl IntoBytes + Immutable) -> Reply {
    Ok(value.as_bytes().into())
}

pub(crate) fn empty(outcome: Result<()>) -> Reply {
    outcome.map(|()| Vec::new())
}

/// Answers INIT, and turns on those of the features `flags` and `flags2` that the guest has.
pub(crate) fn init(offer: fuse_init_in, flags: u32, flags2: u64) -> Reply {
    let common = FUSE_ASYNC_READ | FUSE_MAX_PAGES | FUSE_PARALLEL_DIROPS | FUSE_INIT_EXT;
    reply(fuse_init_out {
        major: FUSE_KERNEL_VERSION,
        minor: FUSE_KERNEL_MINOR_VERSION,
        max_readahead: offer.max_readahead,
        flags: offer.flags & (common | flags),
        flags2: offer.flags2 & (flags2 >> 32) as u32,
        max_background: u16::MAX,
        congestion_threshold: u16::MAX,
        max_write: MAX_DATA_BYTES,
        max_pages: (MAX_DATA_BYTES / PAGE_BYTES) as u16,
        time_gran: 1,
        ..Default::default()
    })
}

pub(crate) fn read(file: impl AsFd, range: fuse_read_in) -> Reply {
    let mut data = vec![0; range.size.min(MAX_DATA_BYTES) as usize];
    let mut length = 0;
    // The guest takes a short reply for the end of the file.
    while length < data.len() {
        match pread(&file, &mut data[length..], range.offset.saturating_add(length as u64))? {
            0 => break,
            count => length += count,
        }
    }
    data.truncate(length);
    Ok(data)
}

/// Answers READDIR. `number` gives the guest's inode number of an entry, or `None` to leave it out.
pub(crate) fn read_folder(
    folder: impl AsFd,
    range: fuse_read_in,
    mut number: impl FnMut(&OsStr, u64) -> Option<u64>,
) -> Reply {
    seek(&folder, SeekFrom::Start(range.offset))?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(folder, &mut buffer);
    let mut listing = Vec::new();
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name().to_bytes();
        let Some(inode) = number(OsStr::from_bytes(name), entry.ino()) else { continue };
        let end = (listing.len() + size_of::<fuse_dirent>() + name.len()).next_multiple_of(8);
        if end > range.size.min(MAX_DATA_BYTES) as usize {
            break;
        }
        let kind = match entry.file_type() {
            FileType::Unknown => 0,
            known => known.as_raw_mode() >> 12,
        };
        // These are the fields of `fuse_dirent`, which has no fixed size.
        listing.extend([inode, entry.next_entry_cookie()].as_bytes());
        listing.extend([name.len() as u32, kind].as_bytes());
        listing.extend(name);
        listing.resize(end, 0);
    }
    Ok(listing)
}

pub(crate) fn statfs(file: impl AsFd) -> Reply {
    let space = fstatvfs(file)?;
    reply(fuse_kstatfs {
        blocks: space.f_blocks,
        bfree: space.f_bfree,
        bavail: space.f_bavail,
        files: space.f_files,
        ffree: space.f_ffree,
        bsize: space.f_bsize as u32,
        namelen: space.f_namemax as u32,
        frsize: space.f_frsize as u32,
        ..Default::default()
    })
}
