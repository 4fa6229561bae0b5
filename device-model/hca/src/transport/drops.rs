//! Saying why a UC or UD message is dropped, of which no CQE and no NAK tells.

use vhca_abi::{ids::QpNumber, limits::GRH_BYTES, qp::Transport};
use vhca_wire::{Headers, Service, peer_name};

use super::{
    qp::Qp,
    responder::{InvalidRequest, RequestError},
};
use crate::{
    env::Env,
    observe::{DropCause, Event},
    wq::total_length,
};

/// Returns whether a dropped packet is a UC or UD one, and the first for `qp` with this `kind` of cause.
#[cold]
pub(crate) fn is_new_drop(env: &Env, qp: QpNumber, headers: &Headers, kind: &str) -> bool {
    matches!(headers.service, Service::Ud(_) | Service::Uc) && env.error_log().is_new(qp, kind)
}

/// Explains a UC or UD packet for `qp` that is dropped. A UC packet does not name its sender, which
/// is `peer`.
#[cold]
pub(crate) fn report_drop(
    env: &Env,
    qp: QpNumber,
    headers: &Headers,
    peer: Option<QpNumber>,
    cause: &str,
) {
    let (what, source) = match headers.service {
        Service::Ud(deth) => ("datagram", Some(deth.source)),
        _ => ("UC message", peer),
    };
    let port = match headers.grh.filter(|grh| grh.ethernet.is_some()) {
        Some(grh) => grh.source.ip().to_string(),
        None => format!("LID {}", headers.lrh.source.0),
    };
    let from = source.map_or(port.clone(), |source| format!("QP {} at {port}", source.0));
    let text = format!("a {what} from {from} was dropped: {cause}");
    let sender = source.map(|source| (headers.lrh.source, source));
    env.emit(Event::SilentDrop { qp, text: &text, sender: sender.as_ref() });
}

impl Qp<'_, '_> {
    /// Explains a packet that the QP drops. Kernel clients expect to lose datagrams.
    #[cold]
    pub(super) fn explain_drop(
        &mut self,
        headers: &Headers,
        kind: &str,
        cause: impl FnOnce(&mut Self) -> String,
    ) {
        if !self.context.wq.is_privileged() && is_new_drop(self.env, self.number, headers, kind) {
            let peer = Some(self.context.attributes.remote_qp).filter(|peer| peer.0 != 0);
            report_drop(self.env, self.number, headers, peer, &cause(self));
        }
    }

    /// Explains packets that [`Qp::receive`] has not admitted on `port`.
    #[cold]
    #[inline(never)]
    pub(super) fn explain_refusal(&mut self, cause: DropCause, port: u8, headers: &Headers) {
        let attributes = self.context.attributes;
        let text = match cause {
            _ if !matches!(headers.service, Service::Ud(_) | Service::Uc) => return,
            DropCause::NoQp => format!("the QP is in {}", self.state().name().unwrap_or_default()),
            DropCause::WrongTransport => {
                format!("the QP is {}", self.transport().name().unwrap_or_default())
            }
            DropCause::WrongPkey => format!(
                "its P_Key does not match the QP's {:#x}",
                self.port().pkey(attributes.pkey_index)
            ),
            _ if port != attributes.port => {
                format!("it came to port {port}, and the QP is on port {}", attributes.port)
            }
            _ => format!("the QP is connected to {}", peer_name(&attributes.path)),
        };
        self.explain_drop(headers, &text, |_| text.clone());
    }

    /// Explains a message of which a packet with `length` bytes has failed.
    #[cold]
    pub(super) fn explain_failed(&mut self, error: &RequestError, headers: &Headers, length: u32) {
        match error {
            RequestError::NotReady => {
                self.explain_drop(headers, "receive", |_| "no receive is posted".into());
            }
            RequestError::Invalid(InvalidRequest::TooLong) if self.transport() == Transport::UD => {
                self.explain_drop(headers, "room", |qp| {
                    let room = total_length(&qp.queues().peek_next_recv());
                    format!(
                        "its {length} bytes and the {GRH_BYTES} bytes that every UD receive keeps for a GRH need {}, and the receive has room for {room}",
                        length + GRH_BYTES
                    )
                });
            }
            _ => {
                let kind = if let RequestError::Rkey = error { "rkey" } else { "invalid" };
                self.explain_drop(headers, kind, |qp| {
                    let cause = qp.describe_rejection(error, headers.operation, length);
                    cause.unwrap_or("the request is not valid".into())
                });
            }
        }
    }
}
