//! Turning send WQEs and READ responses into FPDUs, as far as TCP has room.

use std::{ops::Range, time::Duration};

use vhca_abi::{
    cqe::CqeStatus,
    ids::Mkey,
    memory::Access,
    wqe::{SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_iwarp::{Message, ReadRequest, TaggedBuffer, Tcp};
use vhca_wire::Span;

use super::{Breakdown, InFlight, Stream, inbound::refuse_access};
use crate::{
    memory::RecentPage,
    time::Time,
    transport::Qp,
    wq::{QpError, SendWqe},
};

/// The most FPDUs and local WQEs in one serving, so that no other connection waits long.
const STEPS: usize = 256;
/// TCP's buffer keeps this much free beyond an MSS, for a Terminate and for the FPDUs of a tiny MSS.
const RESERVE: usize = 256;
/// How long the passive side's first send waits for the active side's.
const GRACE: Duration = Duration::from_millis(200);

/// The passive side's first send. RFC 5044 forbids it before an FPDU has come, but stock programs
/// such as `ib_write_lat` post it, and siw sends it. So it is explained, and goes late.
pub(super) enum FirstSend {
    NotPosted,
    WaitsUntil(Time),
    /// The peer has promised an RTR message, or the adversary holds the program to the rule.
    Waits,
}

pub(super) struct Outgoing {
    message: Message,
    unsent: Range<u32>,
    source: Source,
}

enum Source {
    Wqe(Box<SendWqe>),
    /// The buffer that the peer's READ names.
    Read(Sge),
}

impl Outgoing {
    pub(super) fn is_wqe(&self) -> bool {
        matches!(self.source, Source::Wqe(_))
    }

    fn of_response(ReadRequest { sink, source, length }: ReadRequest) -> Self {
        let source = Source::Read(Sge { address: source.offset, length, key: Mkey(source.stag) });
        Self { message: Message::ReadResponse(sink), unsent: 0..length, source }
    }

    fn of_wqe(wqe: Box<SendWqe>) -> Self {
        let SendHeader { opcode, flags, remote_key, remote_address, length, .. } = wqe.header;
        let remote = TaggedBuffer { stag: remote_key.0, offset: remote_address };
        let (message, unsent) = match opcode {
            SendOpcode::WRITE => (Message::Write(remote), 0..length),
            SendOpcode::READ => {
                let Sge { address, key, .. } = sink_of(&wqe);
                let sink = TaggedBuffer { stag: key.0, offset: address };
                (Message::ReadRequest(ReadRequest { sink, source: remote, length }), 0..0)
            }
            _ => {
                let invalidate = (opcode == SendOpcode::SEND_INVALIDATE).then_some(remote_key.0);
                let is_solicited = flags.contains(SendFlags::SOLICITED);
                (Message::Send { is_solicited, invalidate }, 0..length)
            }
        };
        Self { message, unsent, source: Source::Wqe(wqe) }
    }
}

fn sink_of(read: &SendWqe) -> Sge {
    read.sges().first().copied().unwrap_or_default()
}

impl Stream {
    pub(super) fn transmit(&mut self, qp: &mut Qp<'_, '_>, tcp: &mut Tcp) -> Result<(), Breakdown> {
        self.has_more = true;
        for _ in 0..STEPS {
            let has_room = tcp.room() >= usize::from(tcp.mss()) + RESERVE;
            match has_room.then(|| self.step(qp, tcp)) {
                Some(Ok(true)) => {}
                // Completions come in order, so a bad WQE waits until it is the oldest.
                Some(Err(Breakdown(QpError::Send(status), _))) => self.failure = Some(status),
                Some(Err(breakdown)) => return Err(breakdown),
                Some(Ok(false)) | None => {
                    self.has_more = false;
                    break;
                }
            }
        }
        match self.failure {
            Some(status) if self.in_flight.is_empty() => Err(QpError::Send(status).into()),
            _ => Ok(()),
        }
    }

    /// Makes one FPDU, or begins a message. Returns false if there is nothing to do.
    fn step(&mut self, qp: &mut Qp<'_, '_>, tcp: &mut Tcp) -> Result<bool, Breakdown> {
        if let Some(outgoing) = self.outgoing.take() {
            return self.send_fpdu(qp, tcp, outgoing).map(|()| true);
        }
        // After a failure nothing is begun, since the peer may have had only a part of that message.
        if self.failure.is_some() {
            return Ok(false);
        }
        let is_responses_turn = self.is_responses_turn && !self.peer_reads.is_empty();
        self.is_responses_turn = !is_responses_turn;
        if !is_responses_turn && self.begin_wqe(qp)? {
            return Ok(true);
        }
        self.outgoing = self.peer_reads.pop_front().map(Outgoing::of_response);
        Ok(self.outgoing.is_some())
    }

    /// Returns false if there is no new WQE, or if it must wait.
    fn begin_wqe(&mut self, qp: &mut Qp<'_, '_>) -> Result<bool, QpError> {
        if !qp.has_new_wqe() {
            return Ok(false);
        }
        let wqe = qp.read_new_wqe()?;
        let header = wqe.header;
        let is_read = header.opcode == SendOpcode::READ;
        // An earlier READ may still need the MR that is about to be invalidated.
        let is_fenced =
            header.flags.contains(SendFlags::FENCE) || header.opcode == SendOpcode::INVALIDATE;
        let is_at_ord = is_read && self.reads >= self.depths.ord.into();
        if (self.reads > 0 && (is_fenced || is_at_ord))
            || !(header.opcode.is_local() || self.may_send(qp))
        {
            return Ok(false);
        }
        if is_read {
            self.check_read(qp, &wqe)?;
        }
        qp.begin_wqe(&header)?;
        if header.opcode.is_local() {
            qp.placement().run_local_wqe(&wqe)?;
            self.in_flight.push_back(InFlight { header, sink: None });
            self.complete(qp)?;
        } else {
            self.outgoing = Some(Outgoing::of_wqe(wqe));
        }
        Ok(true)
    }

    fn may_send(&mut self, qp: &mut Qp<'_, '_>) -> bool {
        match self.first_send {
            _ if qp.may_send_fpdus() => {}
            FirstSend::NotPosted => self.first_send = FirstSend::WaitsUntil(qp.now + GRACE),
            FirstSend::WaitsUntil(deadline) if qp.now >= deadline => {
                let text = "the passive side sends first, which InfiniBand allows; on iWARP the active side must, and an RNIC may hold this send for ever";
                qp.env.report_loss(self.qp, text);
                self.first_send = FirstSend::Waits;
                if !qp.env.is_adversarial || qp.context.wq.is_privileged() {
                    qp.allow_fpdus();
                }
            }
            _ => {}
        }
        qp.may_send_fpdus()
    }

    fn check_read(&self, qp: &mut Qp<'_, '_>, wqe: &SendWqe) -> Result<(), QpError> {
        let cause = match wqe.sges() {
            _ if self.depths.ord == 0 => {
                "the connection allows no READ, since initiator_depth or the peer's responder_resources is 0".into()
            }
            [sink] if sink.length > 0 => return qp.placement().check_sink(*sink),
            [] | [_] => return Ok(()),
            sges => format!("the READ has {} SGEs, and on iWARP max_sge_rd is 1", sges.len()),
        };
        Err(qp.queues().send_error(CqeStatus::LOCAL_QP_OPERATION, &cause))
    }

    fn send_fpdu(
        &mut self,
        qp: &mut Qp<'_, '_>,
        tcp: &mut Tcp,
        mut outgoing: Outgoing,
    ) -> Result<(), Breakdown> {
        let Outgoing { message, unsent, source } = &mut outgoing;
        let mut gathered = Ok(());
        self.fpdu.clear();
        let is_last = self.sender.append(message, unsent, &mut self.fpdu, |offset, room| {
            gathered = gather(qp, source, offset, room);
        });
        gathered?;
        tcp.write(&self.fpdu);
        match &outgoing.source {
            _ if !is_last => self.outgoing = Some(outgoing),
            Source::Wqe(wqe) => {
                let sink = (wqe.header.opcode == SendOpcode::READ).then(|| sink_of(wqe));
                self.reads += usize::from(sink.is_some());
                self.in_flight.push_back(InFlight { header: wqe.header, sink });
                self.complete(qp)?;
            }
            Source::Read(_) => {}
        }
        Ok(())
    }
}

/// Fills `room` with a message's payload from `offset` on.
fn gather(
    qp: &mut Qp<'_, '_>,
    source: &Source,
    offset: u32,
    mut room: &mut [u8],
) -> Result<(), Breakdown> {
    let span = Span { offset, length: room.len() as u32 };
    match source {
        Source::Wqe(wqe) if wqe.header.flags.contains(SendFlags::INLINE) => {
            room.iter_mut().zip(wqe.inline(span)).for_each(|(to, byte)| *to = *byte);
            Ok(())
        }
        Source::Wqe(wqe) => {
            Ok(qp.placement().gather(wqe.sges(), span, &mut RecentPage::default(), &mut room)?)
        }
        &Source::Read(buffer) => {
            let pd = qp.context.wq.pd;
            let outcome = qp.placement().rdma_read(buffer, pd, span, &mut room);
            outcome.map_err(|error| refuse_access(qp, error, buffer, Access::REMOTE_READ))
        }
    }
}
