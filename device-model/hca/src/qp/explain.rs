//! Saying why a QP fails: which check, on which side, with what values.
//!
//! The data path only reports that a check has failed. The values are looked up here, afterwards.

use std::time::Duration;

use vhca_abi::{
    cqe::CqeStatus,
    event::EventKind,
    limits::{GRH_BYTES, MAX_MESSAGE_BYTES},
    memory::Access,
    qp::Transport,
    wqe::Sge,
};
use vhca_faults::{event_name, status_name};
use vhca_wire::{AtomicEth, Operation, Reth, peer_lid, peer_name};

use super::{
    Qp,
    completer::TIMEOUT_UNIT,
    context::{Flag, QpContext, ResponderResource},
    failure::QpError,
    responder::{InvalidRequest, RequestError},
    send_wqe::{SendWqe, WqeError},
};
use crate::{
    env::Env,
    function::Hca,
    memory::mkey::{SgList, access_names},
    observe::{
        error_log::{Object, PeerQuery, StrictRule},
        event::Event,
    },
};

/// Software may rewrite a WQE or replace a key after the device has taken its copy.
const CHANGED: &str = "what failed has changed since";

impl Qp<'_, '_> {
    /// Notes why the QP is about to fail, with no send to blame.
    pub(super) fn note_cause(&self, cause: String) {
        self.env.emit(Event::QpCause { qp: self.number, status: None, text: &cause });
    }

    /// The failure of a send, for a cause that cannot be looked up afterwards.
    #[cold]
    pub(super) fn blame_send(&self, status: CqeStatus, cause: String) -> QpError {
        self.env.emit(Event::QpCause { qp: self.number, status: Some(status), text: &cause });
        QpError::Send(status)
    }

    #[cold]
    pub(super) fn refuse_data(
        &self,
        (is_atomic, last): (bool, bool),
        got: usize,
        due: u32,
    ) -> QpError {
        let kind = if is_atomic {
            "an atomic's response"
        } else if last {
            "a READ's last response"
        } else {
            "a READ's response"
        };
        self.blame_send(
            CqeStatus::BAD_RESPONSE,
            format!("{kind} of {got} bytes does not fit it, with {due} bytes due"),
        )
    }

    #[cold]
    pub(super) fn refuse_doorbell(&self, added: u32) -> QpError {
        let (requester, room) = (&self.context.requester, self.context.shape.send_lines());
        let busy = requester.producer.wrapping_sub(requester.unacknowledged.line);
        self.refuse_index(format!(
            "a doorbell adds {added} lines to the {busy} in use, and the send queue has {room}"
        ))
    }

    #[cold]
    pub(super) fn refuse_recv_count(&self, count: u32) -> QpError {
        let (taken, room) = (self.context.responder.recv_consumer, self.context.shape.recv_wqes());
        self.refuse_index(format!("its count of receives is {count} when {taken} have been taken, and the queue holds {room}"))
    }

    fn refuse_index(&self, cause: String) -> QpError {
        self.env.emit(Event::BadIndex);
        self.env.breach(StrictRule::DoorbellOverrun, Object::Qp(self.number.0), &cause);
        self.note_cause(cause);
        QpError::Event(EventKind::QP_FATAL)
    }

    /// Reports the failure that the QP is about to act on.
    pub(super) fn explain_failure(&self, stop: QpError) {
        let noted = || {
            self.env
                .error_log()
                .cause(self.number, None)
                .unwrap_or("its peer answered a request that it had not made".into())
        };
        let (text, question) = match stop {
            QpError::Send(status) => self.explain_send(status),
            QpError::Recv(status) => {
                (format!("a receive failed with {}: {}", status_name(status), noted()), None)
            }
            QpError::Event(kind) => {
                (format!("it failed with {}: {}", event_name(kind), noted()), None)
            }
            QpError::CqOverrun | QpError::Absent | QpError::Fatal(_) => {
                ("it failed, since a CQ of its had overrun".into(), None)
            }
        };
        self.env.emit(Event::Error {
            object: Object::Qp(self.number.0),
            text: &text,
            peer: question.as_ref(),
        });
    }

    fn explain_send(&self, status: CqeStatus) -> (String, Option<PeerQuery>) {
        let (requester, attributes) = (&self.context.requester, &self.context.attributes);
        let oldest = self.context.peek_send_wqes(self.env, requester.unacknowledged.line).next();
        let (_, announced, wqe) = oldest.unwrap_or((0, 0, SendWqe::empty()));
        let ask = |was_refused| {
            Some(PeerQuery {
                from: (self.port().lid_with(attributes.path.source_bits), self.number),
                to: (peer_lid(&attributes.path), attributes.remote_qp),
                port: self.port_number(),
                psn: requester.unacknowledged.psn,
                longest_payload: wqe.header.length.min(self.context.mtu().bytes()),
                was_refused,
            })
        };
        let peer = format!(
            "the responder, QP {} at {},",
            attributes.remote_qp.0,
            peer_name(&attributes.path)
        );
        let (cause, question) = match (
            self.env.error_log().cause(self.number, Some(status)),
            status,
        ) {
            (Some(cause), _) => (format!("on the requester's side, {cause}"), None),
            (
                _,
                CqeStatus::REMOTE_INVALID_REQUEST
                | CqeStatus::REMOTE_ACCESS
                | CqeStatus::REMOTE_OPERATION,
            ) => (format!("{peer} refused it"), ask(true)),
            (_, CqeStatus::RNR_RETRY_EXCEEDED) => (
                format!(
                    "{peer} had no receive posted or no page mapped, and rnr_retry is {}",
                    attributes.rnr_retry
                ),
                None,
            ),
            (_, CqeStatus::RETRY_EXCEEDED) => {
                let timeout = Duration::from_nanos(TIMEOUT_UNIT << (attributes.timeout % 32));
                let (psn, retries) = (requester.unacknowledged.psn.0, attributes.retry);
                (
                    format!(
                        "{peer} did not acknowledge PSN {psn} in {retries} retries with a timeout of {timeout:.1?}"
                    ),
                    ask(false),
                )
            }
            _ => (format!("on the requester's side, {}", self.explain_wqe(&wqe, announced)), None),
        };
        let (opcode, length) =
            (wqe.header.opcode.name().unwrap_or("no known opcode"), wqe.extent());
        (
            format!(
                "request {} ({opcode}, {length} bytes) failed with {}: {cause}",
                requester.completed_wqes,
                status_name(status)
            ),
            question,
        )
    }

    fn explain_wqe(&self, wqe: &SendWqe, announced: u32) -> String {
        let transport = self.context.transport;
        let Err(flaw) = wqe.check(transport, announced) else {
            return self.explain_keys(
                self.ranges(wqe.list(), Access::LOCAL_WRITE.when(wqe.header.opcode.is_rd_atomic())),
                u32::MAX,
            );
        };
        let cause = wqe.explain(flaw, transport, announced);
        if flaw == WqeError::Reserved {
            let index = self.context.requester.completed_wqes;
            self.env.breach(
                StrictRule::ReservedBits,
                Object::Qp(self.number.0),
                &format!("in request {index}, {cause}"),
            );
        }
        cause
    }

    fn explain_keys(&self, ranges: SgList<'_>, length: u32) -> String {
        self.units.memory.explain(self.env, ranges, length).unwrap_or(CHANGED.into())
    }

    /// Notes why a packet with `length` bytes of payload is refused.
    pub(super) fn explain_rejection(
        &self,
        rejection: &RequestError,
        request: Operation,
        length: u32,
    ) {
        let responder = &self.context.responder;
        let range = |Reth { address, key, length }| Sge { address, length, key };
        let (target, right) = match request {
            Operation::ReadRequest(reth) => (range(reth), Access::REMOTE_READ),
            Operation::Atomic(AtomicEth { address, key, .. }) => {
                (Sge { address, length: 8, key }, Access::REMOTE_ATOMIC)
            }
            Operation::Flush(_, reth) => (range(reth), Access::FLUSH),
            Operation::Write { reth: Some(reth), .. } | Operation::AtomicWrite(reth) => {
                (range(reth), Access::REMOTE_WRITE)
            }
            _ => (
                Sge {
                    address: responder.write_address,
                    length: responder.write_length,
                    key: responder.write_key,
                },
                Access::REMOTE_WRITE,
            ),
        };
        let before = match self.context.transport {
            Transport::UD => GRH_BYTES,
            _ if request.begins_message() => 0,
            _ => responder.received,
        };
        let end = before.saturating_add(length);
        self.note_cause(match *rejection {
            // The first needs no cause, and the others have noted theirs.
            RequestError::NotReady
            | RequestError::QpError(_)
            | RequestError::Flush
            | RequestError::Recv(CqeStatus::REMOTE_INVALID_REQUEST) => return,
            RequestError::Access => self.explain_keys(self.ranges(&[target], right), u32::MAX),
            RequestError::Recv(status) => self.explain_recv(status, end),
            RequestError::Invalid(rule) => {
                let attributes = &self.context.attributes;
                match rule {
                    InvalidRequest::Opcode => {
                        format!("`{request}` with {length} bytes of payload is no request")
                    }
                    InvalidRequest::Order if self.is_between_messages() => {
                        format!("`{request}` came when no message had begun")
                    }
                    InvalidRequest::Order => {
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
                        "`{request}` brings the WRITE to {end} bytes, and it was to have {}",
                        target.length
                    ),
                    InvalidRequest::Rights => format!(
                        "the responder's QP lacks {}; it has {}",
                        access_names(right),
                        access_names(attributes.access)
                    ),
                    InvalidRequest::TooManyFetches => format!(
                        "it is one more READ or atomic than max_dest_rd_atomic, which is {}",
                        attributes.responder_reads
                    ),
                    InvalidRequest::NoAtomics => "the responder's card has no atomics".into(),
                    InvalidRequest::Misaligned => format!(
                        "the address {:#x} of an atomic is not a multiple of 8",
                        target.address
                    ),
                    InvalidRequest::Srq => format!(
                        "it names an SRQ that is not in XRC domain {}, or not that of its message",
                        self.context.xrc_domain.0
                    ),
                }
            }
        });
    }

    /// Notes why a READ that was taken cannot be answered.
    pub(super) fn explain_lost_key(&self, fetch: &ResponderResource) {
        let source =
            [Sge { address: fetch.address_or_result, length: fetch.length, key: fetch.key }];
        let ranges = SgList { pd: fetch.pd, ..self.ranges(&source, Access::REMOTE_READ) };
        self.note_cause(format!(
            "while the READ was being answered, {}",
            self.explain_keys(ranges, u32::MAX)
        ));
    }

    /// Why the oldest receive cannot take the first `length` bytes of a message.
    fn explain_recv(&self, status: CqeStatus, length: u32) -> String {
        let context = &*self.context;
        let (list, pd) = if context.flags.has(Flag::HoldsShared) {
            let pd = self.units.srqs.peek(self.env, context.srq.0).map(|srq| srq.pd);
            (context.responder.shared.list().to_vec(), pd.unwrap_or_default())
        } else {
            (
                context
                    .peek_recv_wqe(self.env, context.responder.recv_consumer)
                    .unwrap_or_default(),
                context.pd,
            )
        };
        if status == CqeStatus::LOCAL_LENGTH {
            let room: u64 = list.iter().map(|sge| u64::from(sge.length)).sum();
            return format!(
                "the message has at least {length} bytes, and the receive has room for {room}"
            );
        }
        let ranges = SgList { pd, may_overhang: true, ..self.ranges(&list, Access::LOCAL_WRITE) };
        format!("in the receive, {}", self.explain_keys(ranges, length))
    }
}

impl QpContext {
    /// Why it might not have answered.
    fn explain_silence(&self, question: &PeerQuery) -> Option<String> {
        let (attributes, (lid, qp)) = (&self.attributes, question.from);
        let (path, peer, expected) =
            (&attributes.path, attributes.remote_qp, self.responder.expected_psn);
        Some(if !self.is_connected() {
            format!("that QP is in {}", attributes.state.name().unwrap_or_default())
        } else if !self.transport.is_reliable() {
            format!("that QP is {}", self.transport.name().unwrap_or_default())
        } else if (peer_lid(path), peer) != (lid, qp) {
            let own = path.mac().map_or_else(|| format!(" at LID {}", lid.0), |_| String::new());
            format!(
                "that QP is connected to QP {} at {}, and this is QP {}{own}",
                peer.0,
                peer_name(path),
                qp.0
            )
        } else if expected.is_before(question.psn)
            || (expected == attributes.recv_psn && expected != question.psn)
        {
            format!("that QP expects PSN {}", expected.0)
        } else {
            return None;
        })
    }
}

impl Hca {
    /// This side's part of why a peer's request has failed, if it knows of one.
    pub fn answer(&self, env: &Env, question: &PeerQuery) -> Option<String> {
        let qp = question.to.1;
        if question.was_refused {
            return env.error_log().cause(qp, None);
        }
        match self.device().map(|device| device.qps.table.peek(env, qp.0)) {
            None => Some("its device is not running".into()),
            Some(None) => Some("there is no such QP".into()),
            Some(Some(context)) => context.explain_silence(question),
        }
    }
}
