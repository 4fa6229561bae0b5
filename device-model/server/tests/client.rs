//! The vfio-user server, from a client's side of its socket.

#![cfg(test)]

use std::{
    fs::File,
    io::{IoSlice, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, memfd_create},
    io::Errno,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
};
use tempfile::TempDir;
use vhca_abi::pci::{REGISTER_BAR, Register, VENDOR_ID};
use vhca_fabric::{Addressing, Topology};
use vhca_server::Server;
use zerocopy::IntoBytes;

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_FEATURE: u16 = 16;
const CONFIG_SPACE: u32 = 7;
const MIB: u64 = 1 << 20;

fn serve() -> TempDir {
    let folder = TempDir::new().unwrap();
    let listeners = vec![UnixListener::bind(folder.path().join("socket")).unwrap()];
    Server::start(
        &Topology::star(1).unwrap(),
        Addressing::Preset,
        listeners,
        Default::default(),
        Default::default(),
    )
    .unwrap();
    folder
}

struct Client {
    stream: UnixStream,
    id: u16,
}

impl Client {
    fn connect(folder: &TempDir) -> Self {
        let stream = UnixStream::connect(folder.path().join("socket")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut client = Self { stream, id: 0 };
        client.call(VERSION, b"\0\0\0\0{\"capabilities\":{}}\0", None).unwrap();
        client
    }

    /// The reply's body, its errno, or `PIPE` if the server has hung up.
    fn call(
        &mut self,
        command: u16,
        body: &[u8],
        file: Option<BorrowedFd<'_>>,
    ) -> Result<Vec<u8>, Errno> {
        self.id += 1;
        let name = u32::from(self.id) | u32::from(command) << 16;
        let mut header = [name, 16 + body.len() as u32, 0, 0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        let parts = [header.as_bytes(), body].map(IoSlice::new);
        sendmsg(&self.stream, &parts, &mut control, SendFlags::NOSIGNAL)?;

        self.stream.read_exact(header.as_mut_bytes()).map_err(|_| Errno::PIPE)?;
        let [echo, size, flags, errno] = header;
        assert_eq!((echo, flags), (name, if errno == 0 { 0x01 } else { 0x21 }));
        let mut body = vec![0; size as usize - 16];
        self.stream.read_exact(&mut body).unwrap();
        if errno == 0 { Ok(body) } else { Err(Errno::from_raw_os_error(errno as i32)) }
    }

    fn map(&mut self, file: &File, offset: u64, size: u64) -> Result<(), Errno> {
        let body = [32 | 3 << 32, offset, offset, size];
        self.call(DMA_MAP, body.as_bytes(), Some(file.as_fd())).map(drop)
    }

    fn write(&mut self, region: u32, offset: usize, value: u32) -> Result<(), Errno> {
        self.call(REGION_WRITE, [offset as u32, 0, region, 4, value].as_bytes(), None).map(drop)
    }

    fn assert_in_step(&mut self) {
        let reply = self.call(REGION_READ, [0, 0, CONFIG_SPACE, 2].as_bytes(), None).unwrap();
        assert_eq!(reply[16..], VENDOR_ID.to_le_bytes());
    }
}

fn ram(flags: MemfdFlags) -> Option<File> {
    let file = File::from(memfd_create("ram", flags).ok()?);
    file.set_len(64 * MIB).unwrap();
    Some(file)
}

#[test]
fn a_refused_command_gets_one_reply_with_an_errno() {
    let mut client = Client::connect(&serve());
    for (command, body, errno) in [
        (DEVICE_FEATURE, &[16, 1 << 16 | 1, 0, 0][..], Errno::NOTSUP),
        (6, &[16, 0, 0, 0], Errno::NOTSUP),
        (u16::MAX, &[7; 999], Errno::NOTSUP),
        (VERSION, &[1], Errno::NOTSUP),
        (VERSION, &[], Errno::INVAL),
        (DMA_MAP, &[32], Errno::INVAL),
        (REGION_READ, &[0, 0, CONFIG_SPACE, u32::MAX], Errno::INVAL),
        (REGION_READ, &[u32::MAX, u32::MAX, CONFIG_SPACE, 4], Errno::INVAL),
        (REGION_WRITE, &[0, 0, 99, 4, 0], Errno::INVAL),
        (REGION_WRITE, &[0, 0, CONFIG_SPACE, 8, 0], Errno::INVAL),
        (REGION_WRITE, &vec![0; 1 << 20], Errno::MSGSIZE),
        (SET_IRQS, &[20, 0x24, 2, u32::MAX, u32::MAX], Errno::INVAL),
    ] {
        assert_eq!(client.call(command, body.as_bytes(), None), Err(errno), "command {command}");
        client.assert_in_step();
    }
}

#[test]
fn only_an_eventfd_can_take_interrupts_since_a_pipe_could_block_the_engine() {
    let mut client = Client::connect(&serve());
    let first_vector = [20u32, 0x24, 2, 0, 1];
    let mut set = |file| client.call(SET_IRQS, first_vector.as_bytes(), Some(file)).map(drop);
    let (pipe, event) = (std::io::pipe().unwrap(), eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    assert_eq!(set(pipe.1.as_fd()), Err(Errno::INVAL));
    assert_eq!(set(event.as_fd()), Ok(()));
}

#[test]
fn huge_pages_are_mapped_from_any_offset() {
    // A kernel without hugetlbfs has nothing to test.
    let Some(file) = ram(MemfdFlags::HUGETLB) else { return };
    let mut client = Client::connect(&serve());
    for (offset, size) in [(MIB, 63 * MIB), (MIB, 40 * MIB + 4096), (0xc_0000, 4096)] {
        assert_eq!(client.map(&file, offset, size), Ok(()));
    }
}

#[test]
fn a_client_that_shrinks_its_ram_is_dropped_and_the_next_is_served() {
    let folder = serve();
    let files = [MemfdFlags::CLOEXEC, MemfdFlags::HUGETLB].into_iter().filter_map(ram);
    for (file, size) in files.flat_map(|file| [(file.try_clone().unwrap(), MIB), (file, 64 * MIB)])
    {
        let mut client = Client::connect(&folder);
        file.set_len(64 * MIB).unwrap();
        client.map(&file, 0, size).unwrap();
        file.set_len(0).unwrap();
        client.write(CONFIG_SPACE, 4, 0b110).unwrap();
        let outcome = client
            .write(REGISTER_BAR, Register::START.0, 1)
            .and_then(|()| client.write(REGISTER_BAR, Register::COMMAND_DOORBELL.0, 1));
        assert_eq!(outcome, Err(Errno::PIPE));
    }
    Client::connect(&folder).assert_in_step();
}

#[test]
fn files_that_are_no_longer_mapped_are_closed() {
    let mut client = Client::connect(&serve());
    for _ in 0..1000 {
        assert_eq!(client.map(&ram(MemfdFlags::CLOEXEC).unwrap(), 0, 4096), Ok(()));
    }
}
