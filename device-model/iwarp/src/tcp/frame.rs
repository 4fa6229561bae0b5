//! The Ethernet frames that carry TCP segments.

use std::net::{IpAddr, SocketAddr};

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

const TYPE_IPV4: u16 = 0x0800;
const TYPE_IPV6: u16 = 0x86dd;
const TYPE_VLAN: u16 = 0x8100;
const VLAN_ID_MASK: u16 = 0xfff;

/// The addresses of a connection, as one end sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// This end.
    pub local: SocketAddr,
    /// The other end.
    pub remote: SocketAddr,
    /// The MAC address of this end's port.
    pub own_mac: [u8; 6],
    /// The MAC address of the other end, or of the router that leads there.
    pub next_hop: [u8; 6],
    /// The id in the frames' VLAN tag, if they have one.
    pub vlan: Option<u16>,
}

impl Route {
    /// Whether both ends are ports of single hosts, with the same version of IP.
    pub fn is_valid(&self) -> bool {
        let is_unicast = |ip: IpAddr| {
            let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
            !(ip.is_unspecified() || ip.is_multicast() || is_broadcast)
        };
        self.local.is_ipv4() == self.remote.is_ipv4()
            && self.next_hop[0] & 1 == 0
            && [self.local, self.remote].iter().all(|end| {
                end.port() != 0 && is_unicast(end.ip()) && end.ip() == end.ip().to_canonical()
            })
    }

    /// Returns the Ethernet header of this end's frames.
    pub(super) fn header(&self) -> Vec<u8> {
        let tag = self.vlan.into_iter().flat_map(|id| [TYPE_VLAN, id]);
        let kind = if self.local.is_ipv4() { TYPE_IPV4 } else { TYPE_IPV6 };
        let words = tag.chain([kind]).flat_map(u16::to_be_bytes);
        self.next_hop.into_iter().chain(self.own_mac).chain(words).collect()
    }
}

/// A frame with a whole TCP segment. Its checksums have not been checked.
#[derive(Clone, Copy, Debug)]
pub struct TcpFrame<'a> {
    /// The connection, as the frame's receiver sees it.
    pub route: Route,
    /// The whole frame.
    pub bytes: &'a [u8],
    /// The IP packet, without the frame's padding.
    pub(super) packet: &'a [u8],
    /// The TCP header and its data, which end the packet.
    pub(super) segment: &'a [u8],
}

impl<'a> TcpFrame<'a> {
    /// Returns `None` for any other frame, such as one with an IP fragment or an extension header.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&own_mac, rest) = bytes.split_first_chunk()?;
        let (&next_hop, mut rest) = rest.split_first_chunk()?;
        let mut word = || Some(u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?));
        let (vlan, kind) = match word()? {
            TYPE_VLAN => (Some(word()? & VLAN_ID_MASK).filter(|&id| id != 0), word()?),
            kind => (None, kind),
        };
        let (from, to, length, segment): (IpAddr, IpAddr, _, _) = match kind {
            TYPE_IPV4 => {
                let ip = Ipv4Packet::new_checked(rest).ok()?;
                let is_whole = !ip.more_frags() && ip.frag_offset() == 0;
                (ip.version() == 4 && is_whole && ip.next_header() == IpProtocol::Tcp)
                    .then_some(())?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.total_len().into(), ip.payload())
            }
            TYPE_IPV6 => {
                let ip = Ipv6Packet::new_checked(rest).ok()?;
                (ip.version() == 6 && ip.next_header() == IpProtocol::Tcp).then_some(())?;
                (ip.src_addr().into(), ip.dst_addr().into(), ip.total_len(), ip.payload())
            }
            _ => return None,
        };
        let tcp = TcpPacket::new_checked(segment).ok()?;
        let (local, remote) = ((to, tcp.dst_port()).into(), (from, tcp.src_port()).into());
        let route = Route { local, remote, own_mac, next_hop, vlan };
        Some(Self { route, bytes, packet: rest.get(..length)?, segment })
    }

    /// Whether the segment asks for a new connection.
    pub fn is_opening(&self) -> bool {
        let tcp = self.tcp();
        tcp.syn() && !tcp.ack() && !tcp.rst()
    }

    /// The segment's data.
    pub fn payload(&self) -> &'a [u8] {
        self.tcp().payload()
    }

    /// Returns the frame with one bit of the segment's data flipped, or else one of its header.
    /// With `is_silent` the TCP checksum is made to fit.
    pub fn with_flipped_bit(&self, bit: usize, is_silent: bool) -> Vec<u8> {
        let end = self.packet.as_ptr_range().end.addr() - self.bytes.as_ptr().addr();
        let mut bytes = self.bytes.to_vec();
        bytes[end - 1 - bit / 8 % self.payload().len().max(1)] ^= 1 << (bit % 8);
        if is_silent {
            let [from, to] = [self.route.remote, self.route.local].map(|end| end.ip().into());
            TcpPacket::new_unchecked(&mut bytes[end - self.segment.len()..end])
                .fill_checksum(&from, &to);
        }
        bytes
    }

    pub(super) fn tcp(&self) -> TcpPacket<&'a [u8]> {
        TcpPacket::new_unchecked(self.segment)
    }
}

/// Frames that wait to be sent, each with the label that its sender has given it.
#[derive(Debug, Default)]
pub struct Frames<L> {
    /// The frames, and then room that need not be zeroed again.
    bytes: Vec<u8>,
    ends: Vec<(usize, L)>,
}

impl<L: Copy> Frames<L> {
    /// Returns the frames, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], L)> {
        let mut start = 0;
        let frame =
            move |&(end, label)| (&self.bytes[std::mem::replace(&mut start, end)..end], label);
        self.ends.iter().map(frame)
    }

    /// The bytes of all the frames.
    pub fn bytes(&self) -> usize {
        self.ends.last().map_or(0, |last| last.0)
    }

    /// Forgets the frames.
    pub fn clear(&mut self) {
        self.ends.clear();
    }

    /// Adds a frame of `length` bytes, and returns it for filling.
    pub(super) fn push(&mut self, length: usize, label: L) -> &mut [u8] {
        let start = self.bytes();
        let end = start + length;
        self.bytes.resize(self.bytes.len().max(end), 0);
        self.ends.push((end, label));
        &mut self.bytes[start..end]
    }
}
