//! The guests' kick register, which is the doorbell of QEMU's ivshmem device.
//!
//! A write to an HCA's own registers waits for the server's reply, since QEMU posts no write to a
//! vfio-user device that has a mappable BAR. A write to an ivshmem doorbell only signals an eventfd.
//! This is the server's side of QEMU's `docs/specs/ivshmem-spec.rst`, with the engine as the one peer.

use std::{
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    sync::Arc,
    thread,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::retry_on_intr,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
};
use vhca_abi::limits::PAGE_BYTES;

use crate::Server;

const PROTOCOL_VERSION: i64 = 0;
/// A kick is a store of zero, which names this peer and its first vector.
const ENGINE_ID: i64 = 0;
const GUEST_ID: i64 = 1;
const SHARED_MEMORY: i64 = -1;

impl Server {
    /// Lets each `ivshmem-doorbell` device that connects to `listener` end the engine's naps.
    pub fn serve_kicks(&self, listener: UnixListener) -> io::Result<()> {
        let engine = Arc::clone(&self.engine);
        let accept = move || {
            for stream in listener.incoming() {
                match stream.map(|stream| greet(&stream, engine.alarm().as_fd())) {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => tracing::debug!("a kick register's QEMU has gone: {error}"),
                    Err(error) => {
                        return tracing::error!("no more kick registers are served: {error}");
                    }
                }
            }
        };
        thread::Builder::new().name("vhca-kicks".into()).spawn(accept).map(drop)
    }
}

fn greet(stream: &UnixStream, alarm: BorrowedFd<'_>) -> io::Result<()> {
    // The device must have memory. Each gets its own, so that guests share none.
    let memory = File::from(memfd_create("vhca-kicks", MemfdFlags::CLOEXEC)?);
    memory.set_len(PAGE_BYTES as u64)?;
    send(stream, PROTOCOL_VERSION, None)?;
    send(stream, GUEST_ID, None)?;
    // QEMU starts once it has the memory, so the peer comes first.
    send(stream, ENGINE_ID, Some(alarm))?;
    send(stream, SHARED_MEMORY, Some(memory.as_fd()))
}

fn send(stream: &UnixStream, message: i64, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = message.to_le_bytes();
    retry_on_intr(|| sendmsg(stream, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}
