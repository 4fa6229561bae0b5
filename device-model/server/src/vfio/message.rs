//! The framing of vfio-user. A command is read whole before it is looked at, so one that is
//! refused leaves the stream in step.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The most bytes of one access to a VFIO region, which is the protocol's default.
pub(super) const MAX_DATA_BYTES: usize = 1 << 20;
/// The most files that come with one command: an eventfd for each vector.
pub(super) const MAX_FILES: usize = vhca_abi::pci::VECTORS as usize;
const MAX_BODY_BYTES: usize = MAX_DATA_BYTES + 4096;

const TYPE_MASK: u32 = 0xf;
const TYPE_COMMAND: u32 = 0;
const TYPE_REPLY: u32 = 1;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    id: u16,
    pub(super) command: u16,
    /// The message's size, with its header.
    size: u32,
    flags: u32,
    errno: u32,
}

/// What follows a command's header.
#[derive(Default)]
pub(super) struct Request {
    pub(super) body: Vec<u8>,
    pub(super) files: Vec<File>,
}

#[derive(Default)]
pub(super) struct Reply<'a> {
    pub(super) body: Vec<u8>,
    pub(super) file: Option<BorrowedFd<'a>>,
}

/// Reads the next command. The inner error refuses that command, and the outer one ends the
/// connection.
pub(super) fn receive(stream: &UnixStream) -> io::Result<(Header, Result<Request, Errno>)> {
    let mut reader = Reader { stream, files: Vec::new(), has_lost_files: false };
    let mut header = Header::new_zeroed();
    reader.fill(header.as_mut_bytes())?;
    let length = (header.size as usize).checked_sub(size_of::<Header>());
    let (Some(mut length), TYPE_COMMAND) = (length, header.flags & TYPE_MASK) else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let is_too_long = length > MAX_BODY_BYTES;
    let mut body = vec![0; length.min(MAX_BODY_BYTES)];
    while length > 0 {
        let piece = length.min(body.len());
        reader.fill(&mut body[..piece])?;
        length -= piece;
    }
    let request = if is_too_long {
        Err(Errno::MSGSIZE)
    } else if reader.has_lost_files {
        Err(Errno::MFILE)
    } else {
        Ok(Request { body, files: reader.files })
    };
    Ok((header, request))
}

/// Answers the command that had `header`, unless the client has asked for no reply.
pub(super) fn send(
    stream: &UnixStream,
    header: Header,
    outcome: Result<Reply<'_>, Errno>,
) -> io::Result<()> {
    if header.flags & NO_REPLY != 0 {
        return Ok(());
    }
    let (flags, errno, reply) = match outcome {
        Ok(reply) => (TYPE_REPLY, 0, reply),
        Err(errno) => (TYPE_REPLY | ERROR, errno.raw_os_error() as u32, Reply::default()),
    };
    let size = (size_of::<Header>() + reply.body.len()) as u32;
    let bytes = [Header { size, flags, errno, ..header }.as_bytes(), &reply.body].concat();

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if reply.file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(reply.file.as_slice()));
    }
    let mut sent = 0;
    while sent < bytes.len() {
        let rest = [IoSlice::new(&bytes[sent..])];
        sent += retry_on_intr(|| sendmsg(stream, &rest, &mut control, SendFlags::NOSIGNAL))?;
        control.clear();
    }
    Ok(())
}

/// Collects the files that come with the pieces of one command.
struct Reader<'a> {
    stream: &'a UnixStream,
    files: Vec<File>,
    /// The client sent too many, or this process has no descriptor left.
    has_lost_files: bool,
}

impl Reader<'_> {
    fn fill(&mut self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let received = retry_on_intr(|| {
                let buffers = &mut [IoSliceMut::new(bytes)];
                recvmsg(self.stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
            })?;
            if received.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    self.files.extend(files.map(File::from));
                }
            }
            self.has_lost_files |=
                received.flags.contains(ReturnFlags::CTRUNC) || self.files.len() > MAX_FILES;
            self.files.truncate(MAX_FILES);
            bytes = &mut bytes[received.bytes..];
        }
        Ok(())
    }
}
