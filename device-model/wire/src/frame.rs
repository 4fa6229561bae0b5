//! RoCE: a packet within Ethernet. Version 2 has IP and UDP where version 1 has a GRH.

use alloc::vec::Vec;
use core::net::Ipv4Addr;

use vhca_abi::{
    ids::Mac,
    limits::{GRH_BYTES, NO_VLAN},
};

use crate::{
    DecodeError, Ethernet, Gid, Grh, Headers, Lrh,
    checksums::{self, ICRC_BYTES},
    decode::Reader,
    nickname,
};

const ETHERNET_BYTES: usize = 14;
const TAG_BYTES: usize = 4;
pub(crate) const IPV4_BYTES: usize = 20;
pub(crate) const UDP_BYTES: usize = 8;

const TYPE_VLAN: u16 = 0x8100;
const TYPE_IPV4: u16 = 0x0800;
const TYPE_IPV6: u16 = 0x86dd;
const TYPE_ROCE_V1: u16 = 0x8915;
/// Version 4, with no options.
const PLAIN_IPV4: u8 = 0x45;
const DO_NOT_FRAGMENT: u16 = 0x4000;
pub(crate) const PROTOCOL_UDP: u8 = 17;
const ROCE_PORT: u16 = 4791;
const FIRST_SOURCE_PORT: u16 = 0xc000;

impl Grh {
    #[inline]
    pub(crate) fn has_udp(&self) -> bool {
        self.ethernet.is_some_and(|ethernet| !ethernet.is_v1)
    }

    #[inline]
    pub(crate) fn is_ipv4(&self) -> bool {
        self.has_udp() && self.destination.ip().is_ipv4()
    }

    /// On Ethernet, the bytes before the BTH.
    #[inline]
    pub(crate) fn frame_bytes(&self) -> Option<usize> {
        let tag = if self.ethernet?.vlan < NO_VLAN { TAG_BYTES } else { 0 };
        Some(ETHERNET_BYTES + tag + self.ip_bytes() + usize::from(self.has_udp()) * UDP_BYTES)
    }

    #[inline]
    pub(crate) fn ip_bytes(&self) -> usize {
        if self.is_ipv4() { IPV4_BYTES } else { GRH_BYTES as usize }
    }

    pub(crate) fn ipv4_header(&self, payload_length: u16) -> [u8; IPV4_BYTES] {
        let mut bytes = [0; IPV4_BYTES];
        bytes[..2].copy_from_slice(&[PLAIN_IPV4, self.traffic_class]);
        bytes[2..4].copy_from_slice(&(IPV4_BYTES as u16 + payload_length).to_be_bytes());
        bytes[6..8].copy_from_slice(&DO_NOT_FRAGMENT.to_be_bytes());
        bytes[8..10].copy_from_slice(&[self.hop_limit, PROTOCOL_UDP]);
        bytes[12..16].copy_from_slice(&self.source.0[12..]);
        bytes[16..].copy_from_slice(&self.destination.0[12..]);
        let checksum = checksums::internet(&bytes);
        bytes[10..12].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }
}

/// What a frame says of itself, up to its UDP ports. Nothing has been checked.
struct Envelope<'a> {
    ethernet: Ethernet,
    priority: u8,
    is_ipv4: bool,
    /// From the IP header on.
    datagram: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// `None` for any frame that has neither RoCEv1's type nor RoCEv2's port.
    fn of(frame: &'a [u8]) -> Option<Self> {
        let mut rest = Reader(frame);
        let (destination, source) = (Mac(rest.bytes().ok()?), Mac(rest.bytes().ok()?));
        let mut kind = rest.half().ok()?;
        let mut tag = 0;
        if kind == TYPE_VLAN {
            (tag, kind) = (rest.half().ok()?, rest.half().ok()?);
        }
        let datagram = rest.0;
        let is_to_roce_port = |protocol, udp: usize| {
            protocol == PROTOCOL_UDP
                && datagram.get(udp + 2..udp + 4) == Some(&ROCE_PORT.to_be_bytes())
        };
        let is_roce = match (kind, datagram) {
            // A fragment after the first has no ports.
            (TYPE_IPV4, &[PLAIN_IPV4, _, _, _, _, _, high, 0, _, protocol, ..]) => {
                high % 32 == 0 && is_to_roce_port(protocol, IPV4_BYTES)
            }
            (TYPE_IPV6, _) => is_to_roce_port(*datagram.get(6)?, GRH_BYTES as usize),
            _ => kind == TYPE_ROCE_V1,
        };
        // A tag with the id 0 has only a priority.
        let vlan = Some(tag & NO_VLAN).filter(|&id| id != 0).unwrap_or(NO_VLAN);
        is_roce.then_some(Self {
            ethernet: Ethernet { destination, source, vlan, is_v1: kind == TYPE_ROCE_V1 },
            priority: (tag >> 13) as u8,
            is_ipv4: kind == TYPE_IPV4,
            datagram,
        })
    }
}

/// Whether a frame is for an RDMA device, rather than for the network interface beside it.
pub fn is_roce(frame: &[u8]) -> bool {
    Envelope::of(frame).is_some()
}

impl Headers {
    /// Appends what comes before the BTH. Returns where the IP header begins.
    pub(crate) fn put_frame_start(
        &self,
        bytes: &mut Vec<u8>,
        grh: &Grh,
        ethernet: Ethernet,
        payload: usize,
    ) -> usize {
        bytes.extend([ethernet.destination.0, ethernet.source.0].as_flattened());
        if ethernet.vlan < NO_VLAN {
            let tag = (u16::from(self.lrh.service_level % 8) << 13) | ethernet.vlan;
            bytes.extend([TYPE_VLAN, tag].map(u16::to_be_bytes).as_flattened());
        }
        let ip = if grh.is_ipv4() { TYPE_IPV4 } else { TYPE_IPV6 };
        bytes.extend(if ethernet.is_v1 { TYPE_ROCE_V1 } else { ip }.to_be_bytes());
        let start = bytes.len();
        let length = self.transport_bytes(payload) as u16;
        bytes.extend(&grh.encode(length)[GRH_BYTES as usize - grh.ip_bytes()..]);
        if ethernet.is_v1 {
            return start;
        }
        // Routers spread flows by the source port. The ICRC stands in for UDP's checksum.
        let flow = if grh.flow_label == 0 { self.bth.destination.0 } else { grh.flow_label };
        let source_port = FIRST_SOURCE_PORT | (flow ^ (flow >> 14)) as u16;
        bytes.extend(
            [source_port, ROCE_PORT, length + UDP_BYTES as u16, 0]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        start
    }

    /// The headers and the payload of an Ethernet frame.
    pub fn decode_frame(frame: &[u8]) -> Result<(Self, &[u8]), DecodeError> {
        let Envelope { ethernet, priority, is_ipv4, datagram } =
            Envelope::of(frame).ok_or(DecodeError::Value)?;
        let mut rest = Reader(datagram);
        let (grh, length) = if is_ipv4 { read_ipv4(&mut rest)? } else { rest.grh()? };
        let grh = Grh { ethernet: Some(ethernet), ..grh };
        let ip_bytes = datagram.len() - rest.0.len();
        // A short frame is padded.
        let whole = datagram.get(..ip_bytes + usize::from(length)).ok_or(DecodeError::Length)?;
        let (body, &icrc) = whole.split_last_chunk::<ICRC_BYTES>().ok_or(DecodeError::Length)?;
        let has_udp = grh.has_udp();
        let transport =
            body.get(ip_bytes + usize::from(has_udp) * UDP_BYTES..).ok_or(DecodeError::Length)?;
        if has_udp && rest.bytes::<UDP_BYTES>()?[4..6] != length.to_be_bytes() {
            return Err(DecodeError::Length);
        }
        if icrc != checksums::invariant_on_ethernet(body, &grh) {
            return Err(DecodeError::Checksum);
        }
        if has_udp && [grh.source, grh.destination].iter().any(|gid| gid.ip().is_ipv4() != is_ipv4)
        {
            return Err(DecodeError::Value);
        }
        let lrh = Lrh {
            destination: nickname(ethernet.destination),
            source: nickname(ethernet.source),
            service_level: priority,
        };
        Reader(transport).transport(lrh, Some(grh))
    }
}

/// Returns the length of what follows it, too.
fn read_ipv4(rest: &mut Reader<'_>) -> Result<(Grh, u16), DecodeError> {
    let header: [u8; IPV4_BYTES] = rest.bytes()?;
    if checksums::internet(&header) != 0 {
        return Err(DecodeError::Checksum);
    }
    let mut fields = Reader(&header);
    let [_, traffic_class] = fields.bytes()?;
    let length = fields.half()?;
    let _ = fields.word()?;
    let [hop_limit, ..] = fields.bytes::<4>()?;
    let mut address =
        || fields.bytes::<4>().map(|ip| Gid(Ipv4Addr::from(ip).to_ipv6_mapped().octets()));
    let grh = Grh {
        source: address()?,
        destination: address()?,
        flow_label: 0,
        traffic_class,
        hop_limit,
        ethernet: None,
    };
    Ok((grh, length.checked_sub(IPV4_BYTES as u16).ok_or(DecodeError::Length)?))
}
