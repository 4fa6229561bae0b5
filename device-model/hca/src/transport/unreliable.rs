//! UC and UD. Nothing is acknowledged, so a message that cannot be taken is dropped, counted and explained.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode},
    ids::QpNumber,
    limits::{GRH_BYTES, NO_VLAN},
};
use vhca_wire::{Deth, Headers, Operation, Position};

use super::{
    context::Flag,
    qp::Qp,
    responder::{InvalidRequest, RequestError, recv_cqe, valid_if},
};
use crate::{bus::Payload, observe::DropCause, wq::QpError};

impl Qp<'_, '_> {
    /// Completes the WQEs whose packets have been delivered. They could not complete in the quantum
    /// that sent them, while those packets still referred to their memory.
    #[inline]
    pub(super) fn complete_delivered(&mut self) -> Result<(), QpError> {
        self.acknowledge(self.context.requester.next.psn).map(drop)
    }

    /// Takes a UC packet. A first packet may have any PSN, and a gap loses the whole message.
    #[inline(never)]
    pub(super) fn take_uc_packet(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        if headers.operation.begins_message() {
            self.abandon_message();
            self.context.responder.expected_psn = headers.bth.psn;
        } else if headers.bth.psn != self.context.responder.expected_psn
            || self.context.is_between_messages()
        {
            self.drop_packets(DropCause::OutOfSequence, 1);
            // The rest of a message that has been dropped already needs no explanation.
            if !self.context.is_between_messages() {
                self.explain_drop(headers, "gap", |_| "one of its packets is missing".into());
            }
            self.abandon_message();
            return Ok(());
        }
        match headers.operation {
            Operation::Send { invalidate: None, .. } | Operation::Write { .. } => {
                self.execute(headers, payload)
            }
            _ => Err(RequestError::Invalid(InvalidRequest::Opcode)),
        }
        .or_else(|error| self.drop_message(error, headers, payload))
    }

    #[inline(never)]
    pub(super) fn take_datagram(
        &mut self,
        headers: &Headers,
        deth: Deth,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        // The SMI QP has no Q_Key (IBTA 9.6.1.4.1). That is safe, since only another SMI QP can reach it.
        let is_smi = self.number.on_wire() == QpNumber(0);
        if !is_smi && deth.qkey != self.context.attributes.qkey {
            self.drop_packets(DropCause::WrongQkey, 1);
            self.explain_drop(headers, "qkey", |qp| {
                let own = qp.context.attributes.qkey;
                format!("its Q_Key is {:#x}, and the QP's is {:#x}", deth.qkey.0, own.0)
            });
            let port = self.context.attributes.port;
            let violations = &mut self.unit_mut().node.port_mut(port).qkey_violations;
            *violations = violations.saturating_add(1);
            return Ok(());
        }
        self.execute_datagram(headers, deth, payload)
            .or_else(|error| self.drop_message(error, headers, payload))
    }

    #[inline]
    fn execute_datagram(
        &mut self,
        headers: &Headers,
        deth: Deth,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        let Operation::Send { position: Position::ONLY, immediate, invalidate: None } =
            headers.operation
        else {
            return Err(RequestError::Invalid(InvalidRequest::Opcode));
        };
        valid_if(
            payload.len() <= self.context.mtu().bytes() as usize,
            InvalidRequest::PayloadSize,
        )?;
        let grh = headers.grh.map(|grh| grh.encode(headers.transport_bytes(payload.len()) as u16));
        self.placement().place_datagram(grh.as_ref().map(|bytes| bytes.as_slice()), payload)?;

        let length = GRH_BYTES + payload.len() as u32;
        let cqe = recv_cqe(headers, deth.source, CqeOpcode::RECV, length, immediate);
        let vlan = headers.ethernet().map(|ethernet| ethernet.vlan).filter(|&vlan| vlan < NO_VLAN);
        let cqe = Cqe {
            flags: cqe.flags
                | CqeFlags::GRH.when(grh.is_some())
                | CqeFlags::VLAN.when(vlan.is_some()),
            path_bits: self.port().path_bits(headers.lrh.destination),
            pkey_index: self.pkey_index_of(headers).unwrap_or(0),
            vlan: vlan.unwrap_or(0),
            ..cqe
        };
        Ok(self.queues().complete_recv(cqe)?)
    }

    /// Drops a message that has failed. Only an error of the receive WQE itself stops the QP.
    #[cold]
    fn drop_message(
        &mut self,
        mut error: RequestError,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        if let RequestError::Recv(_) = error {
            self.note_rejection(&error, headers.operation, payload.len() as u32);
        } else if let RequestError::Qp(QpError::PageFault) = error {
            error = self.responder_page_fault(headers.operation);
            if let RequestError::NotReady = error {
                self.hold_packet(headers, payload);
                return Ok(());
            }
        }
        match error {
            RequestError::Qp(error) => return Err(error),
            RequestError::Recv(status) => return Err(QpError::Recv(status)),
            RequestError::NotReady => self.drop_packets(DropCause::NoReceive, 1),
            _ => self.drop_packets(DropCause::InvalidRequest, 1),
        }
        self.explain_failed(&error, headers, payload.len() as u32);
        self.abandon_message();
        Ok(())
    }

    /// Forgets the message in progress. Its receive WQE stays posted, for the next message.
    #[inline]
    fn abandon_message(&mut self) {
        self.context.flags.replace(Flag::InSend, false);
        self.context.flags.replace(Flag::InWrite, false);
    }
}
