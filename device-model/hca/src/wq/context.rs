//! The work queues' part of a QP context, and reading their WQEs for an observer.

use vhca_abi::{
    command::CreateQp,
    ids::{CqNumber, PdNumber, SrqNumber, UarIndex, XrcDomain},
    memory::{PAGE_SHIFTS, Translation},
    qp::Transport,
    wqe::{QpShape, Sge},
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{
    rendezvous::RENDEZVOUS_LINES,
    send_wqe::{SendWqe, lines_of},
};
use crate::{
    env::Env,
    memory::{Buffer, Mtt},
    queues::SrqWqe,
};

/// The UAR of a QP to which software cannot post sends.
const NO_UAR: UarIndex = UarIndex(u32::MAX);

/// The state of a QP's two work queues, as it lies in ICM.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct WqContext {
    /// The memory of both queues.
    pub buffer: Buffer,
    /// The protection domain. An XRC target takes that of the SRQ of its latest request.
    pub pd: PdNumber,
    /// The SRQ, or zero. An XRC target takes that of its latest request.
    pub srq: SrqNumber,
    pub(crate) xrc_domain: XrcDomain,
    pub(crate) uar: UarIndex,
    pub(super) send_cq: CqNumber,
    pub(super) recv_cq: CqNumber,
    /// What the CQEs of each queue carry in their `tag` field.
    pub(super) send_cookie: u32,
    pub(super) recv_cookie: u32,
    /// The sizes of the queues.
    pub shape: QpShape,
    /// The transport service, which decides the WQEs that are valid.
    pub transport: Transport,
    privileged: u8,
    /// Not zero from when the QP takes `srq_wqe` out of an SRQ until it completes that WQE.
    pub(super) holds_srq_wqe: u8,
    reserved: u8,
    /// The indices of the send queue.
    pub sq: SqIndices,
    /// The count of receive WQEs that have completed.
    pub rq_consumer: u32,
    /// Software's count of receive WQEs when the device last read it.
    pub(super) rq_producer: u32,
    pub(crate) srq_wqe: SrqWqe,
}

/// The running indices of a send queue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SqIndices {
    /// The first line of the oldest WQE that has not completed.
    pub head: u32,
    /// The line after the last that a doorbell has announced.
    pub producer: u32,
    /// The lines before this one have been in the WQE cache.
    pub(super) prefetched: u32,
    /// The count of WQEs that have completed.
    pub completed: u32,
}

/// The objects that must outlive a QP.
#[derive(Clone, Copy, Default)]
pub struct Dependencies {
    /// The UAR that rings for the QP.
    pub uar: Option<UarIndex>,
    /// The send CQ and the receive CQ.
    pub cqs: [Option<CqNumber>; 2],
    /// The SRQ that the QP was created with.
    pub srq: Option<SrqNumber>,
}

impl WqContext {
    /// Returns the queues that `command` asks for, unless a value in the command is wrong.
    pub(crate) fn new(command: &CreateQp, mtt: &mut Mtt) -> Option<Self> {
        let &CreateQp { qp, pd, srq, xrc_domain, shape, transport, privileged, .. } = command;
        let context = Self {
            pd,
            srq,
            xrc_domain,
            uar: command.page,
            send_cq: command.send_cq,
            recv_cq: command.recv_cq,
            send_cookie: command.send_tag,
            recv_cookie: command.recv_tag,
            shape,
            transport,
            privileged,
            ..Self::new_zeroed()
        };
        if transport == Transport::XRC_TARGET {
            // An XRC target has no queues, so nothing ever reads this buffer.
            let pages = Translation { page_shift: *PAGE_SHIFTS.start(), ..Default::default() };
            let context = Self { buffer: mtt.new_buffer(pages), uar: NO_UAR, ..context };
            let bare = CreateQp { qp, transport, xrc_domain, ..Default::default() };
            return (*command == bare && xrc_domain != XrcDomain::NONE).then_some(context);
        }
        let context = Self { buffer: mtt.new_buffer(command.pages), ..context };
        let valid = transport.name().is_some()
            && privileged <= 1
            && xrc_domain == XrcDomain::NONE
            && (transport != Transport::XRC_INITIATOR || srq == SrqNumber::NONE);
        valid.then_some(context)
    }

    /// Hands the send queue to the device, for the rendezvous of a tag-matching SRQ in `pd`.
    /// Returns false if the QP cannot serve such an SRQ.
    pub(crate) fn enable_tag_matching(&mut self, pd: PdNumber) -> bool {
        self.uar = NO_UAR;
        self.transport == Transport::RC
            && self.pd == pd
            && self.shape.send_lines() >= RENDEZVOUS_LINES
    }

    /// Empties both queues. The buffer's new id disowns the WQEs that are still cached.
    pub(crate) fn reset(&mut self, mtt: &mut Mtt) {
        self.buffer = mtt.new_buffer(self.buffer.pages);
        self.sq.zero();
        self.srq_wqe.zero();
        (self.rq_consumer, self.rq_producer, self.holds_srq_wqe) = (0, 0, 0);
    }

    /// Returns whether the sizes and indices are in range. See `IcmContext::is_sane`.
    pub(crate) fn is_sane(&self) -> bool {
        self.shape.is_valid()
            && self.buffer.holds_queue(self.shape.bytes())
            && self.lines_from(self.sq.head) <= self.shape.send_lines()
            && self.rq_producer.wrapping_sub(self.rq_consumer) <= self.shape.recv_wqes()
    }

    /// Returns the objects that the QP uses.
    pub fn dependencies(&self) -> Dependencies {
        if self.transport == Transport::XRC_TARGET {
            return Dependencies::default();
        }
        let receives = self.transport != Transport::XRC_INITIATOR;
        Dependencies {
            uar: (!self.matches_tags()).then_some(self.uar),
            cqs: [Some(self.send_cq), receives.then_some(self.recv_cq)],
            srq: self.uses_srq().then_some(self.srq),
        }
    }

    #[inline]
    pub(crate) fn uses_srq(&self) -> bool {
        self.srq != SrqNumber::NONE || self.transport == Transport::XRC_TARGET
    }

    /// Returns whether the QP's SRQ matches tags.
    #[inline]
    pub(crate) fn matches_tags(&self) -> bool {
        self.uar == NO_UAR && self.transport == Transport::RC
    }

    #[inline]
    pub(crate) fn holds_srq_wqe(&self) -> bool {
        self.holds_srq_wqe != 0
    }

    /// Returns whether the QP is a kernel client's, and so may register memory by bus address.
    pub fn is_privileged(&self) -> bool {
        self.privileged != 0
    }

    /// Returns whether the QP has a receive queue of its own.
    pub fn has_recv_queue(&self) -> bool {
        !self.uses_srq() && self.transport != Transport::XRC_INITIATOR
    }

    /// Returns how many announced lines of the send queue there are from `line` on.
    #[inline]
    pub fn lines_from(&self, line: u32) -> u32 {
        self.sq.producer.wrapping_sub(line)
    }

    /// Reads the unchecked send WQE at the line `first`, which may have up to `most` lines.
    pub fn peek_send_wqe(&self, env: &Env, first: u32, most: u32) -> Option<SendWqe> {
        let line =
            |ahead| self.buffer.peek(env, self.shape.send_line_offset(first.wrapping_add(ahead)));
        let mut wqe = SendWqe::starting_with(&line(0)?);
        for ahead in 1..lines_of(&wqe.header, most) {
            wqe.set_line(ahead, &line(ahead)?);
        }
        Some(wqe)
    }

    /// Reads the announced send WQEs from the line `first` on, each with its first line.
    pub fn peek_send_wqes(
        &self,
        env: &Env,
        mut first: u32,
    ) -> impl Iterator<Item = (u32, SendWqe)> {
        std::iter::from_fn(move || {
            let line = first;
            let left = self.lines_from(line);
            let wqe = (left > 0).then(|| self.peek_send_wqe(env, line, left))??;
            first = line.wrapping_add(lines_of(&wqe.header, left));
            Some((line, wqe))
        })
    }

    /// Reads the SGEs of the receive WQE with this running index.
    pub fn peek_recv_wqe(&self, env: &Env, index: u32) -> Option<Vec<Sge>> {
        self.buffer.peek_sges(env, self.shape.recv_wqe_offset(index), self.shape.recv_sges())
    }
}
