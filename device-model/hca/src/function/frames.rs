//! An RNIC's way to the link: Ethernet frames, in place of packet batches.

use vhca_abi::ids::QpNumber;
use vhca_iwarp::{Frames, TcpFrame};

use super::Hca;
use crate::{env::Env, rnic::FrameSource, time::Time};

impl Hca {
    /// Does a bounded amount of an RNIC's work, and fills `frames` with what it sends.
    pub fn transmit_frames(&mut self, env: &Env, now: Time, frames: &mut Frames<FrameSource>) {
        frames.clear();
        self.run(env, |device| {
            device.rnic(env, now).map_or(Ok(()), |(rnic, mut host)| rnic.run(&mut host, frames))
        });
    }

    /// Returns whether a frame on `port` is for the RNIC and not for the netdev, and for which QP.
    /// That is QP 0 while its connection has none.
    pub fn claims(&self, port: u8, frame: &TcpFrame<'_>) -> Option<QpNumber> {
        self.device()?.rnic.as_ref()?.claims(port, frame)
    }

    /// Takes a frame that the RNIC [claims](Hca::claims).
    pub fn receive_frame(&mut self, env: &Env, now: Time, port: u8, frame: &TcpFrame<'_>) {
        self.run(env, |device| {
            Ok(device.rnic(env, now).map(|(rnic, host)| rnic.receive(&host, port, frame)))
        });
    }
}
