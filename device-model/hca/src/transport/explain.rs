//! Saying why a QP fails: which check, on which side, and with what values.
//!
//! The data path reports only that a check has failed. The values are looked up here, afterwards.

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Lid, QpNumber},
    limits::{GRH_BYTES, LINE_BYTES, MAX_MESSAGE_BYTES},
    memory::Access,
    qp::{QpAttributes, Transport},
    wqe::Sge,
};
use vhca_faults::{event_name, status_name};
use vhca_wire::{AtomicEth, Operation, peer_gid, peer_lid, peer_name};

use super::{
    context::QpContext,
    qp::Qp,
    responder::{InvalidRequest, RequestError},
};
use crate::{
    names::access_names,
    observe::{Event, Object, PeerQuery, StrictRule, WrIndex},
    wq::{QpError, SendWqe, WqeError, describe_wr_id},
};

impl Qp<'_, '_> {
    /// Adds the failure that the QP is about to act on to the error log.
    pub(super) fn log_failure(&mut self, error: QpError) {
        let cause = self.env.error_log().cause(self.number, None);
        let cause = cause.unwrap_or("the peer answered a request that was never sent".into());
        let mut peer = None;
        let mut request = None;
        let text = match error {
            QpError::Send(status) => {
                request = Some(WrIndex::Send(self.context.wq.sq.completed));
                self.explain_send(status, &mut peer)
            }
            QpError::Recv(status) => {
                let wq = &self.context.wq;
                request = Some(WrIndex::Recv(wq.recv_index()));
                let id = wq.oldest_recv_id(self.env).map(|id| format!(" ({})", describe_wr_id(id)));
                let id = id.unwrap_or_default();
                format!("a receive{id} failed with {}: {cause}", status_name(status))
            }
            QpError::Async(kind) => {
                format!("the QP entered the error state with {}: {cause}", event_name(kind))
            }
            QpError::CqOverrun(cq) => {
                format!(
                    "the QP entered the error state because {}",
                    self.queues().explain_overrun(cq)
                )
            }
            QpError::PageFault | QpError::Fatal(_) => return,
        };
        let object = Object::Qp(self.number.0);
        self.env.emit(Event::Error { object, text: &text, peer: peer.as_ref(), request });
    }

    /// Says why the oldest send WQE fails. If the responder knows more, this sets `query`.
    fn explain_send(&mut self, status: CqeStatus, query: &mut Option<PeerQuery>) -> String {
        let QpContext { wq, attributes, requester, .. } = *self.context;
        let oldest = wq.peek_send_wqes(self.env, wq.sq.head).next();
        let wqe = oldest.map_or_else(|| SendWqe::starting_with(&[0; LINE_BYTES]), |(_, wqe)| wqe);
        let from = (self.port().lid_with(attributes.path.source_bits), self.number);
        let was_refused = status != CqeStatus::RETRY_EXCEEDED;
        let question = PeerQuery { was_refused, ..self.context.ask_peer(from, &wqe) };
        let peer = format!(
            "the responder, QP {} at {},",
            attributes.remote_qp.0,
            peer_name(&attributes.path)
        );
        let cause = match (self.env.error_log().cause(self.number, Some(status)), status) {
            (Some(cause), _) => format!("on the requester's side, {cause}"),
            (_, CqeStatus::REMOTE_INVALID_REQUEST)
            | (_, CqeStatus::REMOTE_ACCESS | CqeStatus::REMOTE_OPERATION) => {
                *query = Some(question);
                format!("{peer} refused it")
            }
            (_, CqeStatus::RNR_RETRY_EXCEEDED) => format!(
                "{peer} had no receive posted or no page mapped, and rnr_retry is {}",
                attributes.rnr_retry
            ),
            (_, CqeStatus::RETRY_EXCEEDED) => {
                *query = Some(question);
                format!(
                    "{peer} did not acknowledge PSN {} in {} retries with a timeout of {:.1?}",
                    requester.unacked_psn.0,
                    attributes.retry,
                    self.ack_timeout()
                )
            }
            _ => format!("on the requester's side, {}", self.explain_wqe(&wqe)),
        };
        let request = wq.describe_send(self.env, wq.sq.completed, &wqe);
        format!("{request} failed with {}: {cause}", status_name(status))
    }

    /// Says what is wrong with the oldest send WQE, or else with its lkeys.
    fn explain_wqe(&mut self, wqe: &SendWqe) -> String {
        let wq = &self.context.wq;
        let announced = wq.lines_from(wq.sq.head);
        let Err(error) = wqe.check(wq.transport, announced) else {
            let access = Access::LOCAL_WRITE.when(wqe.header.opcode.is_rd_atomic());
            return self.placement().explain(wqe.sges(), access);
        };
        let cause = wqe.explain(error, wq.transport, announced);
        if error == WqeError::Reserved {
            let text = format!("in request {}, {cause}", wq.sq.completed);
            self.env.breach(StrictRule::ReservedBits, Object::Qp(self.number.0), &text);
        }
        cause
    }

    /// Notes why a request with `length` bytes of payload is rejected.
    pub(super) fn note_rejection(&mut self, error: &RequestError, request: Operation, length: u32) {
        if let Some(cause) = self.describe_rejection(error, request, length) {
            self.queues().note_cause(&cause);
        }
    }

    pub(super) fn describe_rejection(
        &mut self,
        error: &RequestError,
        request: Operation,
        length: u32,
    ) -> Option<String> {
        let (target, right) = match request {
            Operation::ReadRequest(reth) => (reth.into(), Access::REMOTE_READ),
            Operation::Atomic(AtomicEth { address, rkey, .. }) => {
                (Sge { address, length: 8, key: rkey }, Access::REMOTE_ATOMIC)
            }
            Operation::Flush(_, reth) => (reth.into(), Access::FLUSH),
            Operation::Write { reth: Some(reth), .. } | Operation::AtomicWrite(reth) => {
                (reth.into(), Access::REMOTE_WRITE)
            }
            _ => (self.context.responder.write_target, Access::REMOTE_WRITE),
        };
        let before = match self.transport() {
            Transport::UD => GRH_BYTES,
            _ if request.begins_message() => 0,
            _ => self.context.responder.received,
        };
        let end = before.saturating_add(length);
        let QpContext { attributes, wq, .. } = &*self.context;
        Some(match *error {
            // An RNR NAK needs no cause, and the causes of the others have been noted already.
            RequestError::NotReady
            | RequestError::Qp(_)
            | RequestError::Flush
            | RequestError::Recv(CqeStatus::REMOTE_INVALID_REQUEST) => return None,
            RequestError::Rkey => self.placement().explain(&[target], right),
            RequestError::Recv(status) => self.placement().explain_recv(status, end),
            RequestError::Invalid(rule) => match rule {
                InvalidRequest::Opcode => {
                    format!("`{request}` with {length} bytes of payload is no valid request")
                }
                InvalidRequest::OpcodeSequence if self.context.is_between_messages() => {
                    format!("`{request}` came when no message had begun")
                }
                InvalidRequest::OpcodeSequence => {
                    format!("`{request}` came in the middle of another message")
                }
                InvalidRequest::PayloadSize => format!(
                    "`{request}` has {length} bytes, and the responder's MTU is {}",
                    self.context.mtu().bytes()
                ),
                InvalidRequest::TooLong => {
                    format!("the message is longer than {MAX_MESSAGE_BYTES} bytes")
                }
                InvalidRequest::WriteLength => format!(
                    "`{request}` brings the WRITE to {end} bytes, and its RETH says {}",
                    target.length
                ),
                InvalidRequest::QpRights => format!(
                    "the responder's QP lacks {}; it has {}",
                    access_names(right),
                    access_names(attributes.access)
                ),
                InvalidRequest::NoResponderResource => format!(
                    "the request is one more READ or atomic than max_dest_rd_atomic, which is {}",
                    attributes.responder_reads
                ),
                InvalidRequest::NoAtomics => "the responder's card has no atomics".into(),
                InvalidRequest::Misaligned => {
                    format!("the address {:#x} of an atomic is not a multiple of 8", target.address)
                }
                InvalidRequest::XrcSrq => format!(
                    "the request names an SRQ that is not in XRC domain {}, or is not that of its message",
                    wq.xrc_domain.0
                ),
            },
        })
    }
}

impl QpContext {
    /// Returns the question why the oldest send WQE, `wqe`, has had no response. `from` is this QP.
    pub fn ask_peer(&self, from: (Lid, QpNumber), wqe: &SendWqe) -> PeerQuery {
        let QpAttributes { path, remote_qp, port, .. } = self.attributes;
        PeerQuery {
            from,
            to: (peer_lid(&path), remote_qp),
            gid: peer_gid(&path),
            mac: path.mac(),
            port,
            psn: self.requester.unacked_psn,
            longest_payload: wqe.header.length.min(self.mtu().bytes()),
            was_refused: false,
        }
    }

    /// Says why this QP, as a responder, may have left a request unanswered.
    pub(crate) fn explain_silence(&self, query: &PeerQuery) -> Option<String> {
        let QpAttributes { path, remote_qp, state, recv_psn: first_psn, .. } = self.attributes;
        let (lid, qp) = query.from;
        let expected = self.responder.expected_psn;
        // The LIDs of a path between subnets are those of routers.
        let is_routed =
            peer_gid(&path).zip(query.gid).is_some_and(|(a, b)| a.prefix() != b.prefix());
        Some(if !self.is_connected() {
            format!("that QP is in {}", state.name().unwrap_or_default())
        } else if !self.wq.transport.is_reliable() {
            format!("that QP is {}", self.wq.transport.name().unwrap_or_default())
        } else if remote_qp != qp || (peer_lid(&path) != lid && !is_routed) {
            let own = path.mac().map_or_else(|| format!(" at LID {}", lid.0), |_| String::new());
            let peer = peer_name(&path);
            format!(
                "that QP is connected to QP {} at {peer}, and this is QP {}{own}",
                remote_qp.0, qp.0
            )
        } else if expected.is_before(query.psn) || (expected == first_psn && expected != query.psn)
        {
            format!("that QP expects PSN {}", expected.0)
        } else {
            return None;
        })
    }
}
