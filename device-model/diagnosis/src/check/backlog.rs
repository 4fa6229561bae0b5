//! What a new WR has ahead of it in its send queue, whether or not those posts were sampled.

use vhca_abi::{
    qp::QpState,
    wqe::{SendOpcode, Sge},
};
use vhca_hca::QpContext;

use super::posts::overlap;
use crate::hcas::Hcas;

/// Nothing is concluded about a WR that is behind more WQEs than this, or behind more sinks.
const MAX_WQES: usize = 1024;
const MAX_SINKS: usize = 256;

pub(super) struct Backlog {
    /// The buffers that outstanding READs and atomics fill, unless there are too many.
    sinks: Option<Vec<Sge>>,
    /// How many more receives the queue can use before it gets an RNR NAK. With `None`, the queue
    /// goes on only after some further call of a program.
    spare_receives: Option<u32>,
}

impl Backlog {
    pub(super) fn of(hcas: &Hcas<'_>, hca: usize, qp: &QpContext) -> Self {
        let mut backlog =
            Self { sinks: Some(Vec::new()), spare_receives: spare_receives(hcas, hca, qp) };
        let mut wqes = qp.wq.peek_send_wqes(&hcas.envs[hca], qp.wq.sq.head);
        for (_, wqe) in wqes.by_ref().take(MAX_WQES) {
            backlog.push(wqe.header.opcode);
            if let Some(sinks) = backlog.sinks.as_mut().filter(|_| wqe.header.opcode.is_rd_atomic())
            {
                sinks.extend(wqe.sges());
            }
            backlog.sinks.take_if(|sinks| sinks.len() > MAX_SINKS);
        }
        if wqes.next().is_some() { Self { sinks: None, spare_receives: None } } else { backlog }
    }

    /// Adds a WR. Returns whether the device could begin it with no further call of a program. A
    /// program can order any other WR by the time of that call.
    pub(super) fn push(&mut self, opcode: SendOpcode) -> bool {
        use SendOpcode as Op;
        let is_free = self.spare_receives.is_some();
        if matches!(
            opcode,
            Op::SEND | Op::SEND_IMMEDIATE | Op::SEND_INVALIDATE | Op::WRITE_IMMEDIATE
        ) {
            self.spare_receives = self.spare_receives.and_then(|spare| spare.checked_sub(1));
        }
        is_free
    }

    /// Returns whether the device itself may yet change these buffers.
    pub(super) fn may_fill(&self, buffers: &[Sge]) -> bool {
        let is_shared = |sink| buffers.iter().any(|buffer| overlap(sink, buffer).is_some());
        self.sinks.as_ref().is_none_or(|sinks| sinks.iter().any(is_shared))
    }
}

fn spare_receives(hcas: &Hcas<'_>, hca: usize, qp: &QpContext) -> Option<u32> {
    let peer = hcas.peer(hca, qp).and_then(|id| Some((id.hca, hcas.qp(id)?)));
    match peer {
        _ if qp.attributes.state != QpState::RTS => None,
        _ if !qp.wq.transport.is_reliable() => Some(u32::MAX),
        Some((_, peer)) if matches!(peer.attributes.state, QpState::RESET | QpState::INIT) => None,
        Some((hca, peer)) => Some(hcas.posted_receives(hca, &peer).unwrap_or_default()),
        None => Some(0),
    }
}
