//! The QP state machine, as `MODIFY_QP` drives it.

use std::ops::RangeInclusive;

use vhca_abi::{
    command::Status,
    ids::Psn,
    limits::PKEYS,
    memory::Access,
    qp::{Migration, QpAttributes, QpMask, QpState, Transport},
};
use vhca_wire::Mtu;

use super::{
    context::{Flag, QpContext},
    qp::{Qp, TransportUnit},
};
use crate::{
    fatal::{CommandError, Fatal},
    link::TxClass,
    names::bit_names,
    observe::Event,
    wq::WorkQueues,
};

/// Returns the attributes that a transition requires, and the others that it allows. The caller
/// removes those that the QP's transport lacks.
fn transition(from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use {QpMask as M, QpState as S};
    let rights = M::ACCESS | M::QKEY;
    let binding = rights | M::PKEY_INDEX | M::PORT;
    let retries = M::TIMEOUT | M::RETRY | M::RNR_RETRY | M::REQUESTER_READS;
    let responder = M::RESPONDER_READS | M::RNR_TIMER;
    let migration = M::ALTERNATE | M::MIGRATION;
    Some(match (from, to) {
        (S::RESET, S::ERROR) => return None,
        (_, S::RESET | S::ERROR) => (M::NONE, M::NONE),
        (S::RESET, S::INIT) => (binding, M::NONE),
        (S::INIT, S::INIT) => (M::NONE, binding),
        (S::INIT, S::RTR) => (
            M::PATH | M::MTU | M::REMOTE_QP | M::RECV_PSN | responder,
            rights | M::PKEY_INDEX | M::ALTERNATE,
        ),
        (S::RTR, S::RTS) => (M::SEND_PSN | retries, rights | M::RNR_TIMER | migration),
        (S::RTS | S::SQD | S::SQE, S::RTS) => (M::NONE, rights | M::RNR_TIMER | migration),
        (S::RTS, S::SQD) => (M::NONE, M::DRAIN_EVENT),
        (S::SQD, S::SQD) => (M::NONE, binding | retries | responder | M::PATH | migration),
        _ => return None,
    })
}

/// Returns the first attribute that `mask` selects and that is out of range.
fn out_of_range(
    mask: QpMask,
    new: &QpAttributes,
    ports: RangeInclusive<u8>,
    unit: &TransportUnit,
) -> Option<QpMask> {
    let TransportUnit { link_layer: link, limits, .. } = *unit;
    [
        (QpMask::ACCESS, Access::ALL.contains(new.access)),
        (QpMask::PKEY_INDEX, usize::from(new.pkey_index) < PKEYS),
        (QpMask::PORT, ports.contains(&new.port)),
        (QpMask::PATH, new.path.is_valid(link)),
        (
            QpMask::ALTERNATE,
            new.alternate_path.is_valid(link) && ports.contains(&new.alternate_port),
        ),
        (
            QpMask::ALTERNATE,
            usize::from(new.alternate_pkey_index) < PKEYS && new.alternate_timeout < 32,
        ),
        (QpMask::MIGRATION, new.migration.name().is_some()),
        (QpMask::MTU, Mtu::from_code(new.mtu).is_some()),
        (QpMask::REMOTE_QP, new.remote_qp.0 < 1 << 24),
        (QpMask::RECV_PSN, new.recv_psn.0 <= Psn::MAX),
        (QpMask::SEND_PSN, new.send_psn.0 <= Psn::MAX),
        (QpMask::RESPONDER_READS, new.responder_reads <= limits.reads),
        (QpMask::REQUESTER_READS, new.requester_reads <= limits.requested_reads()),
        (QpMask::RNR_TIMER, new.rnr_timer < 32),
        (QpMask::TIMEOUT, new.timeout < 32),
        (QpMask::RETRY, new.retry < 8),
        (QpMask::RNR_RETRY, new.rnr_retry < 8),
    ]
    .into_iter()
    .find_map(|(attribute, valid)| (!valid && mask.contains(attribute)).then_some(attribute))
}

impl QpContext {
    /// `ports` are those that the QP may use.
    fn check_change(
        &self,
        mask: QpMask,
        new: &QpAttributes,
        ports: RangeInclusive<u8>,
        unit: &TransportUnit,
    ) -> Result<(), CommandError> {
        let [from, to] = [self.attributes.state, new.state];
        let refuse = |status, cause: &str| {
            let [from, to] = [from, to].map(|state| state.name().unwrap_or("no known state"));
            Err(CommandError::Explained(status, format!("from {from} to {to}, {cause}")))
        };
        let names = |mask: QpMask| bit_names(QpMask::CODES, mask.0);
        let Some((required, optional)) = transition(from, to) else {
            return refuse(Status::BAD_TRANSITION, "there is no such transition");
        };
        let own = self.wq.transport.attributes();
        let required = required & own;
        let optional = optional & own;
        // The path and the retry rules cannot change under a message.
        let too_early = new.state == QpState::SQD && self.flags.has(Flag::Draining);
        let arms = mask.contains(QpMask::MIGRATION) && new.migration != Migration::MIGRATED;
        let lacks_path =
            arms && !mask.contains(QpMask::ALTERNATE) && self.attributes.alternate_port == 0;
        let cause = if too_early {
            "the send queue has not drained yet".into()
        } else if lacks_path {
            "the QP has no alternate path to arm".into()
        } else if !mask.contains(required) {
            format!("the mask lacks {}", names(QpMask(required.0 & !mask.0)))
        } else if !(required | optional).contains(mask) {
            format!("the mask may have only {}", names(required | optional))
        } else if let Some(attribute) = out_of_range(mask, new, ports, unit) {
            return refuse(Status::BAD_PARAMETER, &format!("{} is out of range", names(attribute)));
        } else {
            return Ok(());
        };
        refuse(Status::BAD_TRANSITION, &cause)
    }

    fn set_attributes(&mut self, mask: QpMask, new: &QpAttributes) {
        macro_rules! copy {
            ($($bit:ident => $field:ident,)+) => {$(
                if mask.contains(QpMask::$bit) {
                    self.attributes.$field = new.$field;
                }
            )+};
        }
        copy! {
            ACCESS => access,
            PKEY_INDEX => pkey_index,
            PORT => port,
            QKEY => qkey,
            PATH => path,
            MTU => mtu,
            REMOTE_QP => remote_qp,
            RECV_PSN => recv_psn,
            SEND_PSN => send_psn,
            RESPONDER_READS => responder_reads,
            REQUESTER_READS => requester_reads,
            RNR_TIMER => rnr_timer,
            TIMEOUT => timeout,
            RETRY => retry,
            RNR_RETRY => rnr_retry,
            MIGRATION => migration,
            ALTERNATE => alternate_path,
            ALTERNATE => alternate_port,
            ALTERNATE => alternate_pkey_index,
            ALTERNATE => alternate_timeout,
        }
        if mask.contains(QpMask::RECV_PSN) {
            self.responder.expected_psn = new.recv_psn;
        }
        if mask.contains(QpMask::SEND_PSN) {
            self.restart_at(new.send_psn);
        }
    }
}

impl Qp<'_, '_> {
    /// Gives up what the QP has on chip, before it is reset or destroyed.
    pub(crate) fn release(&mut self) {
        let number = self.number;
        self.env.emit(Event::QpRenewed(number));
        self.set_timer(None);
        self.unit_mut().delays.set(number.0, None);
        self.env.adversary.forget(number);
        self.unit_mut().held_packets.release(number);
        self.placement().abandon();
    }

    /// Checks a `MODIFY_QP`, which must change everything or nothing.
    pub(crate) fn check_modify(
        &self,
        mask: QpMask,
        new: &QpAttributes,
    ) -> Result<(), CommandError> {
        if self.transport() == Transport::IWARP {
            return self.check_iwarp_change(mask, new);
        }
        let unit = self.unit();
        let ports = self.number.special_port().map_or(1..=unit.node.port_count(), |own| own..=own);
        self.context.check_change(mask, new, ports, unit)
    }

    /// A ConnectX keeps the logarithm of each depth. So a requester may have one READ even with 0.
    fn round_read_depths(&mut self, mask: QpMask) {
        let most = self.unit().limits.reads;
        let QpAttributes { requester_reads, responder_reads, .. } = &mut self.context.attributes;
        if mask.contains(QpMask::REQUESTER_READS) {
            *requester_reads = requester_reads.next_power_of_two().min(most);
        }
        if mask.contains(QpMask::RESPONDER_READS) && *responder_reads > 0 {
            *responder_reads = responder_reads.next_power_of_two().min(most);
        }
    }

    /// Makes a change that [`Qp::check_modify`] has passed.
    pub(crate) fn modify(&mut self, mask: QpMask, new: &QpAttributes) -> Result<(), Fatal> {
        // An RNIC ignores InfiniBand's attributes. It has no SQD either: rdma_cm disconnects by that.
        let (mask, new) = match (self.transport(), new.state) {
            (Transport::IWARP, QpState::SQD) => {
                (QpMask::NONE, &QpAttributes { state: QpState::ERROR, ..*new })
            }
            (Transport::IWARP, _) => (mask & Transport::IWARP.attributes(), new),
            _ => (mask, new),
        };
        let was_armed = self.context.attributes.migration == Migration::ARMED;
        self.context.set_attributes(mask, new);
        if self.is_connectx() {
            self.round_read_depths(mask);
        }
        if was_armed && self.context.attributes.migration == Migration::MIGRATED {
            self.migrate();
        }
        match (std::mem::replace(&mut self.context.attributes.state, new.state), new.state) {
            (_, QpState::RESET) => {
                self.release();
                let WorkQueues { context, mtt, .. } = self.queues();
                context.reset(mtt);
                self.context.reset_transport();
            }
            (QpState::ERROR, QpState::ERROR) => self.flush()?,
            (_, QpState::ERROR) => self.enter_error()?,
            (QpState::INIT, QpState::RTR) => {
                self.context.flags.replace(Flag::PlacesLate, self.env.is_adversarial);
            }
            (QpState::SQE, QpState::RTS) => {
                self.env.emit(Event::QpRenewed(self.number));
                // The flush has moved the cursors past PSNs that were never used.
                self.context.restart_at(self.context.requester.frontier_psn);
            }
            (QpState::RTS, QpState::SQD) => {
                self.context.flags.replace(Flag::Draining, true);
                self.context.flags.replace(Flag::DrainEvent, mask.contains(QpMask::DRAIN_EVENT));
                self.check_drained();
            }
            (QpState::SQD, QpState::RTS) => {
                self.context.flags.replace(Flag::Draining, false);
                self.schedule(TxClass::Latency);
            }
            _ => {}
        }
        Ok(())
    }
}
