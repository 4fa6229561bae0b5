//! A router between two RNICs, at which a test can split, lose or change TCP segments.

use smoltcp::wire::{Ipv4Packet, TcpPacket};
use vhca_abi::ids::{Lid, Mac};
use vhca_fabric::{Lan, Plug};

use crate::driver::Sim;

const ETHERNET_BYTES: usize = 14;
/// An RNIC sends no IP options.
const IP_BYTES: usize = 20;

/// A foreign device on the Ethernet switch. It forwards nothing by itself.
#[derive(Clone, Copy)]
pub struct Relay(Plug);

/// An IPv4 packet with a TCP segment, whose lengths and checksums [`Relay::forward`] makes right.
#[derive(Clone)]
pub struct TcpSegment {
    /// The IP and TCP headers.
    pub headers: Vec<u8>,
    /// The data.
    pub payload: Vec<u8>,
}

impl TcpSegment {
    fn parse(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(ETHERNET_BYTES..)?;
        let length = Ipv4Packet::new_checked(packet).ok()?.total_len();
        let tcp = TcpPacket::new_checked(packet.get(IP_BYTES..length.into())?).ok()?;
        let headers = packet[..IP_BYTES + usize::from(tcp.header_len())].into();
        Some(Self { headers, payload: tcp.payload().into() })
    }

    fn tcp(&self) -> TcpPacket<&[u8]> {
        TcpPacket::new_unchecked(&self.headers[IP_BYTES..])
    }

    /// The nickname of the port that the segment is for.
    pub fn receiver(&self) -> Lid {
        let [_, _, high, low] = Ipv4Packet::new_unchecked(&self.headers).dst_addr().octets();
        Lid(u16::from_be_bytes([high, low]))
    }

    /// The sequence number.
    pub fn sequence(&self) -> u32 {
        self.tcp().seq_number().0.cast_unsigned()
    }

    /// Whether the segment has a SYN.
    pub fn has_syn(&self) -> bool {
        self.tcp().syn()
    }

    /// Whether the segment has a FIN.
    pub fn has_fin(&self) -> bool {
        self.tcp().fin()
    }

    /// Returns the data from `offset` on as a segment of its own.
    pub fn split_off(&mut self, offset: usize) -> Self {
        let mut rest =
            Self { headers: self.headers.clone(), payload: self.payload.split_off(offset) };
        let sequence = self.tcp().seq_number() + offset;
        TcpPacket::new_unchecked(&mut rest.headers[IP_BYTES..]).set_seq_number(sequence);
        rest
    }
}

impl Relay {
    /// The next hop for a connection that the relay carries.
    pub const MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

    /// Plugs the relay in.
    pub fn new(sim: &mut Sim) -> Self {
        Self(sim.fabric.plug(Lan::Data, Box::new(|| {})))
    }

    /// Takes the segments that have come.
    pub fn take(self, sim: &mut Sim) -> Vec<TcpSegment> {
        let (mut segments, now) = (Vec::new(), sim.now());
        sim.fabric.give_frames(now, self.0, |frames| {
            segments.extend(frames.iter().filter_map(TcpSegment::parse));
        });
        segments
    }

    /// Sends a segment on to its receiver.
    pub fn forward(self, sim: &mut Sim, segment: &TcpSegment) {
        let mut packet = [&segment.headers[..], &segment.payload].concat();
        let length = packet.len() as u16;
        let mut ip = Ipv4Packet::new_unchecked(&mut packet);
        ip.set_total_len(length);
        if ip.check_len().is_ok() {
            ip.fill_checksum();
        }
        let [from, to] = [ip.src_addr(), ip.dst_addr()].map(Into::into);
        TcpPacket::new_unchecked(&mut packet[IP_BYTES..]).fill_checksum(&from, &to);
        let receiver = vhca_wire::mac_of(segment.receiver());
        let frame = [&receiver.0[..], &Self::MAC.0, &[8, 0], &packet].concat();
        let now = sim.now();
        sim.fabric.take_frame(now, self.0, &frame);
    }

    /// Forwards every segment, until the fabric has nothing to do but wait.
    pub fn settle(self, sim: &mut Sim) {
        self.settle_with(sim, |_| true);
    }

    /// Does the same, with each segment for which `edit` returns true.
    pub fn settle_with(self, sim: &mut Sim, mut edit: impl FnMut(&mut TcpSegment) -> bool) {
        loop {
            sim.settle();
            let mut segments = self.take(sim);
            if segments.is_empty() {
                return;
            }
            segments.retain_mut(&mut edit);
            segments.iter().for_each(|segment| self.forward(sim, segment));
        }
    }
}
