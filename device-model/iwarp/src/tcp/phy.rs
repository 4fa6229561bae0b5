//! The network device that smoltcp sees during one call.
//!
//! It takes and gives IP packets, so smoltcp does no ARP: that is the guest's, which has the netdev.

use smoltcp::{
    phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken},
    time::Instant,
    wire::TcpSeqNumber,
};

use super::frame::{Frames, TcpFrame};

/// What one connection has sent so far.
pub(super) struct Egress {
    pub(super) header: Vec<u8>,
    pub(super) mtu: usize,
    /// The sequence number after all that has been sent.
    pub(super) frontier: Option<TcpSeqNumber>,
    /// The segments that began before the frontier.
    pub(super) resent: usize,
}

pub(super) struct Phy<'a, L> {
    pub(super) input: Option<&'a [u8]>,
    pub(super) egress: &'a mut Egress,
    pub(super) output: &'a mut Frames<L>,
    pub(super) label: L,
}

pub(super) struct Input<'a>(&'a [u8]);
pub(super) struct Output<'a, 'p, L>(&'a mut Phy<'p, L>);

impl<'p, L: Copy> Device for Phy<'p, L> {
    type RxToken<'a>
        = Input<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Output<'a, 'p, L>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Input<'_>, Output<'_, 'p, L>)> {
        Some((Input(self.input.take()?), Output(self)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Output<'_, 'p, L>> {
        Some(Output(self))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.egress.mtu;
        capabilities
    }
}

impl RxToken for Input<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(self.0)
    }
}

impl<L: Copy> TxToken for Output<'_, '_, L> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let Phy { egress, output, label, .. } = self.0;
        let frame = output.push(egress.header.len() + length, *label);
        let (header, packet) = frame.split_at_mut(egress.header.len());
        header.copy_from_slice(&egress.header);
        let result = fill(packet);
        let tcp = TcpFrame::parse(frame).map(|frame| frame.tcp());
        if let Some(tcp) = tcp.filter(|tcp| tcp.segment_len() > 0) {
            let (start, end) = (tcp.seq_number(), tcp.seq_number() + tcp.segment_len());
            let frontier = egress.frontier.unwrap_or(start);
            egress.resent += usize::from(start < frontier);
            egress.frontier = Some(frontier.max(end));
        }
        result
    }
}
