//! The time of one transfer between two real cards that have nothing else to do.

use vhca_abi::{
    cqe::CqeOpcode,
    limits::LINE_BYTES,
    qp::Transport,
    queue::{QpCapacity, Segment, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_sim::Qp;
use vhca_wire::Mtu;

use super::{ADD_ONE, Card, Core, Data, Duty, Model};
use crate::Error;

/// What the sender of a rendezvous tells the receiver: an address, a length and an rkey.
const OFFER_BYTES: u32 = size_of::<Sge>() as u32;

/// How a message gets from one buffer to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Write,
    Read,
    Send,
    Atomic,
    /// A SEND between buffers that both ends copy through.
    Copy,
    /// A READ between buffers that both ends register for it.
    Register,
    /// A READ between buffers that are registered already, after a SEND that offers it.
    Cached,
}

struct Side {
    core: Core,
    qp: Qp,
    /// The buffer, which is registered before the transfers.
    buffer: Sge,
    /// The most bytes that a WQE carries inline.
    inline: u32,
}

/// The microseconds of a transfer, once the caches are warm. Up to `inline` bytes go in the WQE.
pub(crate) fn time(card: Card, way: Way, length: u32, mtu: Mtu, inline: u32) -> Result<f64, Error> {
    let mut model = Model::new(&[card; 2])?;
    let inline = inline.min(card.profile.limits.inline_bytes);
    let mut side = |node| {
        let mut core =
            model.core(node, 8, if way == Way::Write { Duty::Watches } else { Duty::Polls })?;
        let capacity = QpCapacity { send_wqes: 4, recv_wqes: 4, inline, ..QpCapacity::default() };
        let qp = model.qp(Transport::RC, capacity, &mut core)?;
        let start = model.scratch(node, length.max(OFFER_BYTES))?;
        Ok::<_, Error>(Side { core, qp, buffer: Sge { length, ..start }, inline })
    };
    let mut from = side(0)?;
    let mut to = side(1)?;
    model.connect_with(&from.qp, &to.qp, mtu)?;
    model.connect_with(&to.qp, &from.qp, mtu)?;
    // The two sides take turns, so one task can play both.
    model.finish(async move {
        let mut start = 0.0;
        for _ in 0..3 {
            start = from.core.now();
            transfer(&mut from, &mut to, way).await?;
        }
        Ok((from.core.now() - start) / 1e3)
    })
}

async fn transfer(from: &mut Side, to: &mut Side, way: Way) -> Result<(), Error> {
    let length = from.buffer.length;
    let lines = (from.buffer.length as usize).div_ceil(LINE_BYTES);
    match way {
        Way::Write => {
            from.post(SendOpcode::WRITE, from.buffer, to.buffer).await?;
            while to.core.notice().await.written.is_none() {}
            to.core.touch(1);
        }
        Way::Read => to.read(to.buffer, from.buffer).await?,
        Way::Send => from.send(to, length).await?,
        Way::Atomic => {
            to.post(SendOpcode::FETCH_ADD, to.buffer, from.buffer).await?;
            to.wait_for(CqeOpcode::FETCH_ADD).await?;
        }
        Way::Copy => {
            from.core.touch(lines);
            from.send(to, length).await?;
            to.core.touch(lines);
        }
        Way::Cached => {
            from.send(to, OFFER_BYTES).await?;
            to.read(to.buffer, from.buffer).await?;
        }
        Way::Register => {
            let source = from.core.register(length).await?;
            from.send(to, OFFER_BYTES).await?;
            let target = to.core.register(length).await?;
            to.read(target, source).await?;
            to.core.deregister(target.key).await?;
            from.core.deregister(source.key).await?;
        }
    }
    to.core.pay().await;
    Ok(())
}

impl Side {
    async fn post(&mut self, opcode: SendOpcode, local: Sge, remote: Sge) -> Result<(), Error> {
        let flags = SendFlags::SIGNALLED.when(opcode.is_rd_atomic());
        let segment = if opcode.is_atomic() { ADD_ONE } else { Segment::None };
        let request =
            SendRequest { flags, segment, ..SendRequest::new(opcode, remote.key, remote.address) };
        let is_inline = !opcode.is_rd_atomic() && local.length <= self.inline;
        let bytes = is_inline.then(|| vec![0; local.length as usize]);
        let data = bytes.as_deref().map_or(Data::At(local), Data::Inline);
        self.core.post(&mut self.qp.send, &request, data)?;
        self.core.ring(&mut self.qp.send).await
    }

    async fn send(&mut self, to: &mut Self, length: u32) -> Result<(), Error> {
        to.core.post_recv(&mut to.qp.recv, 0, Sge { length, ..to.buffer })?;
        self.post(SendOpcode::SEND, Sge { length, ..self.buffer }, Sge::default()).await?;
        to.wait_for(CqeOpcode::RECV).await
    }

    async fn read(&mut self, local: Sge, remote: Sge) -> Result<(), Error> {
        self.post(SendOpcode::READ, local, remote).await?;
        self.wait_for(CqeOpcode::READ).await
    }

    async fn wait_for(&mut self, opcode: CqeOpcode) -> Result<(), Error> {
        self.core.notice().await;
        let is_expected = self.core.completion()?.cqe.opcode == opcode;
        self.core.pay().await;
        is_expected.then_some(()).ok_or(Error::Lost)
    }
}
