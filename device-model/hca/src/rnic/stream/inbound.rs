//! Placing the peer's DDP segments, and refusing those that break a rule.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    event::EventKind,
    ids::Mkey,
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    wqe::{SendFlags, Sge},
};
use vhca_iwarp::{Cause, Message, ReadRequest, Receiver, Segment, TaggedBuffer, Tcp};

use super::{Breakdown, InFlight, Stream, outbound::FirstSend};
use crate::{
    memory::KeyCheck,
    observe::{Event, Request},
    placement::PlacementError,
    transport::Qp,
    wq::QpError,
};

impl Stream {
    pub(super) fn receive(
        &mut self,
        qp: &mut Qp<'_, '_>,
        tcp: &mut Tcp,
        receiver: &mut Receiver,
    ) -> Result<(), Breakdown> {
        let mut take = |bytes: &mut &[u8]| -> Result<(), Breakdown> {
            while let Some(segment) =
                receiver.segment(bytes).map_err(|cause| malformed(qp, cause))?
            {
                self.take_segment(qp, &segment)?;
            }
            Ok(())
        };
        std::iter::from_fn(|| tcp.read(&mut take)).collect()
    }

    fn take_segment(
        &mut self,
        qp: &mut Qp<'_, '_>,
        segment: &Segment<'_>,
    ) -> Result<(), Breakdown> {
        qp.allow_fpdus();
        self.first_send = FirstSend::Waits;
        match segment.message {
            Message::Send { is_solicited, invalidate } => {
                take_send(qp, segment, is_solicited, invalidate.map(Mkey))
            }
            Message::Write(sink) => take_write(qp, segment, sink),
            Message::ReadRequest(request) => self.take_read_request(qp, request),
            Message::ReadResponse(sink) => self.take_read_response(qp, segment, sink),
            Message::Terminate(cause) => {
                qp.env.emit(Event::TerminateReceived);
                let text = match cause.as_meant() {
                    Cause::RDMAP_LOCAL => {
                        "the peer has sent a Terminate, since its own QP has failed".into()
                    }
                    cause => format!(
                        "the peer has sent a Terminate, since {cause}; on iWARP a SEND or a WRITE completes even if the peer then refuses it"
                    ),
                };
                qp.queues().note_cause(&text);
                Err(Breakdown(QpError::Async(EventKind::QP_FATAL), None))
            }
        }
    }

    fn take_read_request(
        &mut self,
        qp: &mut Qp<'_, '_>,
        request: ReadRequest,
    ) -> Result<(), Breakdown> {
        let ReadRequest { source, length, .. } = request;
        let is_answering = self.outgoing.as_ref().is_some_and(|outgoing| !outgoing.is_wqe());
        if self.peer_reads.len() + usize::from(is_answering) >= self.depths.ird.into() {
            let ird = self.depths.ird;
            let text =
                format!("the peer has sent one more READ than responder_resources, which is {ird}");
            return Err(refuse(qp, EventKind::QP_INVALID_REQUEST, Cause::NO_BUFFER, &text));
        }
        let buffer = Sge { address: source.offset, length, key: Mkey(source.stag) };
        let checked = qp.placement().check_rkey_for_read(buffer);
        checked.map_err(|error| refuse_access(qp, error, buffer, Access::REMOTE_READ))?;
        qp.env.emit(Event::Executed(Request::Read));
        self.peer_reads.push_back(request);
        Ok(())
    }

    /// A response may write only the next bytes of the oldest READ's sink, whatever else its STag allows.
    fn take_read_response(
        &mut self,
        qp: &mut Qp<'_, '_>,
        segment: &Segment<'_>,
        at: TaggedBuffer,
    ) -> Result<(), Breakdown> {
        let Some(&InFlight { header, sink: Some(sink) }) = self.in_flight.front() else {
            let text = "the peer has answered a READ that was never sent";
            return Err(refuse(qp, EventKind::QP_INVALID_REQUEST, Cause::UNEXPECTED_OPCODE, text));
        };
        let (offset, left) = (self.response_bytes, sink.length - self.response_bytes);
        let length = segment.payload.len() as u32;
        let due =
            TaggedBuffer { stag: sink.key.0, offset: sink.address.wrapping_add(offset.into()) };
        if (length > 0 && at != due) || length > left || (segment.is_last && length != left) {
            let text = format!(
                "the READ response has {length} bytes for {:#x} of STag {:#x}, and {left} are due at {:#x} of {:#x}",
                at.offset, at.stag, due.offset, due.stag
            );
            let error = qp.queues().send_error(CqeStatus::BAD_RESPONSE, &text);
            return Err(Breakdown(error, Some(Cause::SINK_OUT_OF_BOUNDS)));
        }
        qp.placement().place_response(&[sink], offset, segment.payload.into(), segment.is_last)?;
        self.response_bytes += length;
        if segment.is_last {
            if header.flags.contains(SendFlags::INVALIDATE_SINK) {
                qp.placement().invalidate_sink(sink.key)?;
            }
            self.in_flight.pop_front();
            self.reads -= 1;
            self.response_bytes = 0;
            qp.complete_wqe(&header)?;
            self.complete(qp)?;
        }
        Ok(())
    }
}

fn take_send(
    qp: &mut Qp<'_, '_>,
    &Segment { offset, is_last, payload, .. }: &Segment<'_>,
    is_solicited: bool,
    invalidate: Option<Mkey>,
) -> Result<(), Breakdown> {
    let length = offset.saturating_add(payload.len() as u32);
    if length > MAX_MESSAGE_BYTES {
        return Err(malformed(qp, Cause::TOO_LONG));
    }
    let invalidate = invalidate.filter(|_| is_last);
    let mut placement = qp.placement();
    let placed = placement.place_send(offset, payload.into(), is_last);
    match placed
        .and_then(|()| invalidate.map_or(Ok(()), |rkey| placement.invalidate_for_peer(rkey)))
    {
        Ok(()) if is_last => {}
        Ok(()) => return Ok(()),
        Err(error) => return Err(refuse_send(qp, error, length)),
    }
    let flags =
        CqeFlags::SOLICITED.when(is_solicited) | CqeFlags::INVALIDATED.when(invalidate.is_some());
    let immediate = invalidate.unwrap_or_default().0.to_le_bytes();
    let cqe = Cqe { opcode: CqeOpcode::RECV, length, flags, immediate, ..Cqe::default() };
    Ok(qp.queues().complete_recv(cqe)?)
}

/// A tagged segment does not say how long its WRITE is, so each is checked by itself.
fn take_write(
    qp: &mut Qp<'_, '_>,
    segment: &Segment<'_>,
    at: TaggedBuffer,
) -> Result<(), Breakdown> {
    let buffer =
        Sge { address: at.offset, length: segment.payload.len() as u32, key: Mkey(at.stag) };
    let placed = qp.placement().rdma_write(buffer, 0, segment.payload.into(), segment.is_last);
    placed.map_err(|error| refuse_access(qp, error, buffer, Access::REMOTE_WRITE))?;
    if segment.is_last {
        qp.env.emit(Event::Executed(Request::Write));
    }
    Ok(())
}

fn refuse(qp: &mut Qp<'_, '_>, event: EventKind, cause: Cause, text: &str) -> Breakdown {
    qp.queues().note_cause(text);
    Breakdown(QpError::Async(event), Some(cause))
}

fn malformed(qp: &mut Qp<'_, '_>, cause: Cause) -> Breakdown {
    refuse(qp, EventKind::QP_INVALID_REQUEST, cause, &format!("in the peer's stream, {cause}"))
}

/// Refuses a SEND that has failed within its first `length` bytes.
fn refuse_send(qp: &mut Qp<'_, '_>, error: PlacementError, length: u32) -> Breakdown {
    match error {
        PlacementError::Qp(error) => error.into(),
        PlacementError::Recv(status @ CqeStatus::REMOTE_INVALID_REQUEST) => {
            Breakdown(QpError::Recv(status), Some(Cause::CANNOT_INVALIDATE))
        }
        PlacementError::Recv(status) => {
            let text = qp.placement().explain_recv(status, length);
            qp.queues().note_cause(&text);
            let is_short = status == CqeStatus::LOCAL_LENGTH;
            Breakdown(
                QpError::Recv(status),
                Some(if is_short { Cause::TOO_LONG } else { Cause::DDP_LOCAL }),
            )
        }
        _ => {
            qp.env.emit(Event::OutOfBuffer);
            let text = "a SEND found no receive posted; InfiniBand would retry after an RNR NAK, but iWARP ends the connection";
            refuse(qp, EventKind::QP_FATAL, Cause::NO_BUFFER, text)
        }
    }
}

/// Refuses the peer's WRITE to `buffer`, or its READ of it.
pub(super) fn refuse_access(
    qp: &mut Qp<'_, '_>,
    error: PlacementError,
    buffer: Sge,
    right: Access,
) -> Breakdown {
    if let PlacementError::Qp(error) = error {
        return error.into();
    }
    // DDP checks a WRITE's sink, and RDMAP all rights and a READ's source (RFC 5040, section 4.8).
    let is_write = right == Access::REMOTE_WRITE;
    let cause = match (qp.placement().failed_check(buffer, right), is_write) {
        (Some(KeyCheck::Rights), _) => Cause::ACCESS_RIGHTS,
        (Some(KeyCheck::Bounds), true) => Cause::SINK_OUT_OF_BOUNDS,
        (Some(KeyCheck::Bounds), false) => Cause::OUT_OF_BOUNDS,
        (Some(KeyCheck::Pd | KeyCheck::Mw), true) => Cause::SINK_FOREIGN_STAG,
        (Some(KeyCheck::Pd | KeyCheck::Mw), false) => Cause::FOREIGN_STAG,
        (_, true) => Cause::SINK_INVALID_STAG,
        (_, false) => Cause::INVALID_STAG,
    };
    let request = if is_write { "WRITE" } else { "READ" };
    let text = format!("in the peer's {request}, {}", qp.placement().explain(&[buffer], right));
    refuse(qp, EventKind::QP_ACCESS_ERROR, cause, &text)
}
