//! The sockets to the other hosts. Datagrams of one size cross the kernel together, both ways.
//!
//! Each peer has a connected socket on this host's one port. An ordinary user's buffers are small,
//! and so no peer or stranger can fill the buffer that another has been promised.

use std::{
    collections::HashMap,
    io::{self, IoSlice, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    sync::Arc,
    thread,
};

use nix::{
    errno::Errno,
    sys::socket::{
        AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, SockFlag,
        SockType, SockaddrStorage, bind, getsockopt, recvmsg, sendmmsg, sendmsg, setsockopt,
        socket, sockopt,
    },
};
use ring::rand::{self, SystemRandom};
use vhca_fabric::{Datagrams, Key, Uplink};

use crate::{Engine, Server};

/// Linux gives an ordinary user no more than `net.core.rmem_max` and `wmem_max`.
const WANTED_BUFFER_BYTES: usize = 16 << 20;
/// What Linux takes in one send with segmentation offload.
const MOST_SEGMENTS: usize = 64;
const MOST_SEGMENTED_BYTES: usize = 65_000;
/// The reads whose datagrams the fabric gets at once.
const READS: usize = 4;
const READ_BYTES: usize = 1 << 16;
const NO_WAIT: MsgFlags = MsgFlags::MSG_DONTWAIT;

impl Server {
    /// Speaks to the topology's other hosts through `listener`, which has this host's address.
    pub fn join_hosts(&self, listener: UdpSocket, key: Key) -> io::Result<()> {
        // The listener was bound without this option, so a second vhca still finds the address in use.
        setsockopt(&listener, sockopt::ReusePort, &true)?;
        let mut peers = HashMap::new();
        let mut buffer_bytes = usize::MAX;
        for host in self.inspect(|fabric| fabric.hosts()) {
            let socket = open_beside(&listener)?;
            buffer_bytes = buffer_bytes.min(enlarge_buffers(&socket)?);
            // There may be no route yet. The listener then takes this peer's datagrams.
            let socket =
                if socket.connect(host.address).is_ok() { socket } else { listener.try_clone()? };
            peers.insert(host.address, Peer { socket: Arc::new(socket), too_long: usize::MAX });
        }
        enlarge_buffers(&listener)?;
        // What has come since the listener was bound is out of date.
        while receive(&listener, &mut [0; 1], NO_WAIT).is_ok() {}

        let mut sockets = vec![Arc::new(listener)];
        sockets.extend(peers.values().map(|peer| Arc::clone(&peer.socket)));
        let run = rand::generate(&SystemRandom::new())
            .map_err(|_| io::Error::other("the system gives no random numbers"))?
            .expose();
        let send = Box::new(move |to, batch: Datagrams<'_>| {
            peers.get_mut(&to).into_iter().for_each(|peer| peer.send(to, batch));
        });
        self.update(|fabric, _| fabric.join_hosts(Uplink { key, run, buffer_bytes, send }));
        for socket in sockets {
            let engine = Arc::clone(&self.engine);
            thread::Builder::new()
                .name("vhca-hosts".into())
                .spawn(move || read(&engine, &socket))?;
        }
        Ok(())
    }
}

/// Another socket with the address of `listener`.
fn open_beside(listener: &UdpSocket) -> io::Result<UdpSocket> {
    let address = listener.local_addr()?;
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let new = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&new, sockopt::ReusePort, &true)?;
    bind(new.as_raw_fd(), &SockaddrStorage::from(address))?;
    Ok(new.into())
}

/// Returns the bytes that the smaller buffer holds, by Linux's count.
fn enlarge_buffers(socket: &UdpSocket) -> nix::Result<usize> {
    setsockopt(socket, sockopt::RcvBufForce, &WANTED_BUFFER_BYTES)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &WANTED_BUFFER_BYTES))?;
    setsockopt(socket, sockopt::SndBufForce, &WANTED_BUFFER_BYTES)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &WANTED_BUFFER_BYTES))?;
    // Without this option the datagrams only come one by one.
    setsockopt(socket, sockopt::UdpGroSegment, &true).ok();
    Ok(getsockopt(socket, sockopt::RcvBuf)?.min(getsockopt(socket, sockopt::SndBuf)?))
}

/// Datagrams from one sender, all but the last of one size.
struct Arrival {
    sender: SocketAddr,
    bytes: usize,
    each: usize,
}

fn read(engine: &Engine, socket: &UdpSocket) {
    let (mut buffers, mut arrivals) = (vec![0; READS * READ_BYTES], Vec::new());
    loop {
        for buffer in buffers.chunks_mut(READ_BYTES) {
            let flags = if arrivals.is_empty() { MsgFlags::empty() } else { NO_WAIT };
            match receive(socket, buffer, flags) {
                Ok(arrival) => arrivals.push(arrival),
                Err(_) => break,
            }
        }
        engine.feed(|fabric, now| {
            for (Arrival { sender, bytes, each }, buffer) in
                arrivals.drain(..).zip(buffers.chunks_mut(READ_BYTES))
            {
                let datagrams = buffer[..bytes]
                    .chunks_mut(each.max(1))
                    .chain((bytes == 0).then_some(&mut [][..]));
                datagrams.for_each(|datagram| fabric.take_datagram(now, sender, datagram));
            }
        });
    }
}

fn receive(socket: &UdpSocket, buffer: &mut [u8], flags: MsgFlags) -> nix::Result<Arrival> {
    let (mut buffers, mut control) = ([IoSliceMut::new(buffer)], [0; 64]);
    let message =
        recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let each = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::UdpGroSegments(size) => usize::try_from(size).ok(),
        _ => None,
    });
    let sender = message.address.and_then(|address| {
        address
            .as_sockaddr_in()
            .map(|&four| four.into())
            .or(address.as_sockaddr_in6().map(|&six| six.into()))
    });
    Ok(Arrival {
        sender: sender.ok_or(Errno::EAFNOSUPPORT)?,
        bytes: message.bytes,
        each: each.unwrap_or(message.bytes),
    })
}

struct Peer {
    socket: Arc<UdpSocket>,
    /// The shortest datagram that could not be offloaded, since IP must cut it up.
    too_long: usize,
}

impl Peer {
    /// What the kernel refuses is lost, as it might be further on.
    fn send(&mut self, to: SocketAddr, Datagrams { mut bytes, mut lengths }: Datagrams<'_>) {
        while let Some(&each) = lengths.first() {
            let most = MOST_SEGMENTS.min(MOST_SEGMENTED_BYTES / each.max(1)).max(1);
            let alike = lengths.iter().take(most).take_while(|&&length| length == each).count();
            let count = alike
                + usize::from(alike < most && lengths.get(alike).is_some_and(|&last| last < each));
            let (own, run);
            (own, lengths) = lengths.split_at(count);
            (run, bytes) = bytes.split_at(own.iter().sum());
            let may_offload = count > 1 && each < self.too_long;
            match may_offload.then(|| self.send_segmented(&to.into(), run, each as u16)) {
                Some(Err(Errno::EINVAL | Errno::EMSGSIZE | Errno::EIO)) => self.too_long = each,
                Some(_) => continue,
                None => {}
            }
            self.send_each(to, Datagrams { bytes: run, lengths: own }).ok();
        }
    }

    fn send_segmented(&self, to: &SockaddrStorage, bytes: &[u8], each: u16) -> nix::Result<usize> {
        let control = [ControlMessage::UdpGsoSegments(&each)];
        sendmsg(self.socket.as_raw_fd(), &[IoSlice::new(bytes)], &control, NO_WAIT, Some(to))
    }

    fn send_each(&self, to: SocketAddr, batch: Datagrams<'_>) -> nix::Result<()> {
        let datagrams: Vec<_> = batch.iter().map(|datagram| [IoSlice::new(datagram)]).collect();
        let addresses = vec![Some(SockaddrStorage::from(to)); datagrams.len()];
        let mut headers = MultiHeaders::preallocate(datagrams.len(), None);
        sendmmsg(self.socket.as_raw_fd(), &mut headers, &datagrams, addresses, [], NO_WAIT)
            .map(drop)
    }
}
