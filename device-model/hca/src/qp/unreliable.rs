//! UC and UD. Nothing is acknowledged, so a message that cannot be taken is dropped and counted.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode},
    ids::QpNumber,
    limits::{GRH_BYTES, NO_VLAN},
};
use vhca_wire::{Deth, Headers, Operation, Position};
use zerocopy::FromZeros;

use super::{
    Qp,
    context::Flag,
    failure::QpError,
    recv_queue::ScatterList,
    responder::{InvalidRequest, RequestError, message_cqe, valid_if},
};
use crate::{
    link::payload::Payload,
    observe::{counters::DropCause, event::Event},
};

impl Qp<'_, '_> {
    /// Completes the WQEs whose packets have left. They could not complete in the turn that sent
    /// them, while those packets still referred to their memory.
    #[inline]
    pub(super) fn complete_delivered(&mut self) -> Result<(), QpError> {
        self.acknowledge(self.context.requester.next.psn).map(drop)
    }

    /// Takes a UC packet. A first packet is taken with any PSN, and a gap loses the whole message.
    #[inline(never)]
    pub(super) fn take_unreliable(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        if headers.operation.begins_message() {
            self.abandon_message();
            self.context.responder.expected_psn = headers.bth.psn;
        } else if headers.bth.psn != self.context.responder.expected_psn
            || self.is_between_messages()
        {
            self.env.emit(Event::Dropped(DropCause::OutOfSequence, 1));
            self.abandon_message();
            return Ok(());
        }
        match headers.operation {
            Operation::Send { invalidate: None, .. } | Operation::Write { .. } => {
                self.execute(headers, payload)
            }
            _ => Err(RequestError::Invalid(InvalidRequest::Opcode)),
        }
        .or_else(|rejection| self.drop_message(rejection, headers, payload))
    }

    #[inline(never)]
    pub(super) fn take_datagram(
        &mut self,
        headers: &Headers,
        deth: Deth,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        // QP0 has no Q_Key. It is safe because only another QP0 can reach it.
        let is_subnet = self.number.on_wire() == QpNumber(0);
        if !is_subnet && deth.qkey != self.context.attributes.qkey {
            self.env.emit(Event::Dropped(DropCause::WrongQkey, 1));
            let violations =
                &mut self.units.node.port_mut(self.context.attributes.port).qkey_violations;
            *violations = violations.saturating_add(1);
            return Ok(());
        }
        self.execute_datagram(headers, deth, payload)
            .or_else(|rejection| self.drop_message(rejection, headers, payload))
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
        let length = GRH_BYTES + payload.len() as u32;
        let mut list = ScatterList::new_zeroed();
        let ranges = self.take_recv(&mut list, length)?;
        if let Some(grh) = headers.grh {
            let bytes = grh.encode(headers.transport_bytes(payload.len()) as u16);
            self.fill_recv(ranges, 0, bytes.as_slice().into(), false)?;
        }
        self.fill_recv(ranges, GRH_BYTES, payload, true)?;
        let cqe = message_cqe(headers, CqeOpcode::RECV, length, immediate);
        let vlan = headers.ethernet().map(|ethernet| ethernet.vlan).filter(|&vlan| vlan < NO_VLAN);
        let flags = cqe.flags
            | CqeFlags::GRH.when(headers.grh.is_some())
            | CqeFlags::VLAN.when(vlan.is_some());
        let (path_bits, pkey_index) = (
            self.port().path_bits(headers.lrh.destination),
            self.pkey_index_of(headers).unwrap_or(0),
        );
        Ok(self.complete_recv(Cqe {
            source_qp: deth.source,
            flags,
            path_bits,
            pkey_index,
            vlan: vlan.unwrap_or(0),
            ..cqe
        })?)
    }

    /// Only a fault of the receive itself stops the QP.
    #[cold]
    fn drop_message(
        &mut self,
        rejection: RequestError,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        if let RequestError::Recv(_) = rejection {
            self.explain_rejection(&rejection, headers.operation, payload.len() as u32);
        }
        let rejection = match rejection {
            RequestError::QpError(QpError::Absent) => {
                match self.await_responder_page(headers.operation) {
                    RequestError::NotReady => {
                        self.hold_packet(headers, payload);
                        return Ok(());
                    }
                    refused => refused,
                }
            }
            other => other,
        };
        match rejection {
            RequestError::QpError(stop) => return Err(stop),
            RequestError::Recv(status) => return Err(QpError::Recv(status)),
            RequestError::NotReady => self.env.emit(Event::Dropped(DropCause::NoReceive, 1)),
            RequestError::Invalid(_) | RequestError::Access | RequestError::Flush => {
                self.env.emit(Event::Dropped(DropCause::InvalidRequest, 1))
            }
        }
        self.abandon_message();
        Ok(())
    }

    /// The receive of a SEND in progress stays, for the next message.
    #[inline]
    fn abandon_message(&mut self) {
        self.context.flags.replace(Flag::InSend, false);
        self.context.flags.replace(Flag::InWrite, false);
    }
}
