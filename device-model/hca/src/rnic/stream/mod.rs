//! An RDMAP stream: a connected QP's messages, in both directions.
//!
//! A SEND or a WRITE completes once TCP has a copy of its last byte, as with siw. Waiting for the
//! ACK would let a peer's delayed ACK hold it up for 40 ms. The peer may still refuse the message,
//! and then says so in a Terminate, for which no WQE is blamed.

mod inbound;
mod outbound;

use std::collections::VecDeque;

use vhca_abi::{
    command::ReadDepths,
    cqe::CqeStatus,
    event::EventKind,
    ids::QpNumber,
    wqe::{SendHeader, Sge},
};
use vhca_iwarp::{Cause, Message, ReadRequest, Receiver, Sender, Tcp, TcpEnd};

use self::outbound::{FirstSend, Outgoing};
use crate::{env::Env, fatal::Fatal, observe::Event, time::Time, transport::Qp, wq::QpError};

/// What ends a stream, with the cause for the Terminate that the peer is owed, if it is owed one.
struct Breakdown(QpError, Option<Cause>);

impl<E: Into<QpError>> From<E> for Breakdown {
    fn from(error: E) -> Self {
        Self(error.into(), Some(Cause::RDMAP_LOCAL))
    }
}

/// A WQE that TCP has been given all of, and that has not completed.
struct InFlight {
    header: SendHeader,
    /// For a READ, what its response must fill. Any other WQE only waits for the READs before it.
    sink: Option<Sge>,
}

pub(super) struct Stream {
    pub(super) qp: QpNumber,
    /// Whether the last serving stopped with work left that TCP has room for.
    pub(super) has_more: bool,
    depths: ReadDepths,
    sender: Sender,
    first_send: FirstSend,
    /// The message whose FPDUs are being made. Messages are never interleaved.
    outgoing: Option<Outgoing>,
    /// The FPDU that is being made.
    fpdu: Vec<u8>,
    in_flight: VecDeque<InFlight>,
    /// How many of those are READs.
    reads: usize,
    /// The bytes of the oldest READ's response that have been placed.
    response_bytes: u32,
    /// The status of the WQE after those in flight, which fails once it is the oldest.
    failure: Option<CqeStatus>,
    /// The peer's READs whose response has not been begun.
    peer_reads: VecDeque<ReadRequest>,
    /// Responses and WQEs take turns.
    is_responses_turn: bool,
}

impl Stream {
    pub(super) fn new(qp: QpNumber, mss: u16, depths: ReadDepths, has_rtr: bool) -> Self {
        Self {
            qp,
            has_more: false,
            depths,
            sender: Sender::new(mss),
            first_send: if has_rtr { FirstSend::Waits } else { FirstSend::NotPosted },
            outgoing: None,
            fpdu: Vec::new(),
            in_flight: VecDeque::new(),
            reads: 0,
            response_bytes: 0,
            failure: None,
            peer_reads: VecDeque::new(),
            is_responses_turn: true,
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        if let FirstSend::WaitsUntil(deadline) = self.first_send { Some(deadline) } else { None }
    }

    /// Does all that the QP, which is in RTS, can do now. The stream is over if the QP has left RTS.
    pub(super) fn serve(
        &mut self,
        qp: &mut Qp<'_, '_>,
        tcp: &mut Tcp,
        receiver: &mut Receiver,
    ) -> Result<(), Fatal> {
        let outcome = self.receive(qp, tcp, receiver).and_then(|()| match tcp.end() {
            None => self.transmit(qp, tcp),
            Some(end) => self.end(qp, tcp, end),
        });
        tcp.expect_data(self.reads > 0);
        let Err(Breakdown(error, cause)) = outcome else { return Ok(()) };
        cause.into_iter().for_each(|cause| terminate(qp.env, tcp, cause));
        qp.settle(Err(error))
    }

    /// Completes the WQEs before the oldest READ.
    fn complete(&mut self, qp: &mut Qp<'_, '_>) -> Result<(), QpError> {
        while let Some(&InFlight { header, sink: None }) = self.in_flight.front() {
            self.in_flight.pop_front();
            qp.complete_wqe(&header)?;
        }
        Ok(())
    }

    /// A FIN is how a peer disconnects, so it is no error, whatever it flushes.
    fn end(&mut self, qp: &mut Qp<'_, '_>, tcp: &Tcp, end: TcpEnd) -> Result<(), Breakdown> {
        let remote = tcp.route().remote;
        let has_sends =
            !self.in_flight.is_empty() || self.outgoing.as_ref().is_some_and(Outgoing::is_wqe);
        let text = match end {
            TcpEnd::TimedOut => format!("the peer at {remote} has not answered TCP for 15 s"),
            TcpEnd::Reset if has_sends => {
                format!("the peer at {remote} has reset the TCP connection")
            }
            _ => return Ok(qp.enter_error()?),
        };
        if end == TcpEnd::TimedOut && has_sends {
            return Err(Breakdown(qp.queues().send_error(CqeStatus::RETRY_EXCEEDED, &text), None));
        }
        qp.queues().note_cause(&text);
        Err(Breakdown(QpError::Async(EventKind::QP_FATAL), None))
    }
}

/// Sends the one Terminate message of a stream, which has its own DDP queue.
pub(super) fn terminate(env: &Env, tcp: &mut Tcp, cause: Cause) {
    let mut fpdu = Vec::new();
    Sender::new(tcp.mss()).append(&Message::Terminate(cause), &mut (0..0), &mut fpdu, |_, _| {});
    if tcp.write(&fpdu) {
        env.emit(Event::TerminateSent(cause));
    }
}
