//! Ending the delays of `--adversarial`: send queues, payload and CQEs.
//!
//! The order that the specification promises stays. Payload lands before its ACK and its CQE, and
//! CQEs land in order, before any later asynchronous event and before any command runs.

use vhca_abi::ids::QpNumber;

use super::Device;
use crate::{
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    time::Time,
    transport::{Chip, Hold, Qp, QpContext},
};

impl Device {
    /// Ends the delays that have run out.
    #[cold]
    pub(super) fn end_delays(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        let Self { qps, chip, .. } = self;
        while let Some(number) = chip.transport.delays.next_expired(now).map(QpNumber) {
            if let Some(mut qp) = Qp::find(qps, chip, env, now, number)? {
                qp.hold(Hold::Adversary, false);
            }
        }
        if chip.queues.late_cqes.is_urgent {
            return land(qps, chip, env, now);
        }
        if chip.memory.late.due().is_some_and(|due| due <= now) {
            chip.memory.end_delay(env, now)?;
        }
        if chip.memory.late.is_stalling { Ok(()) } else { write_cqes(qps, chip, env, now, now) }
    }

    /// Writes all payload and CQEs that are being held back.
    pub(crate) fn land(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        if env.is_adversarial { land(&mut self.qps, &mut self.chip, env, now) } else { Ok(()) }
    }

    pub(super) fn next_delay_end(&self) -> Option<Time> {
        let Chip { transport, memory, queues } = &self.chip;
        let cqes = queues.late_cqes.due().filter(|_| !memory.late.is_stalling);
        transport.delays.next_alarm().into_iter().chain(memory.late.due()).chain(cqes).min()
    }
}

#[cold]
pub(super) fn land(
    qps: &mut IcmTable<QpContext>,
    chip: &mut Chip,
    env: &Env,
    now: Time,
) -> Result<(), Fatal> {
    chip.memory.end_delay(env, now)?;
    write_cqes(qps, chip, env, now, Time::NEVER)?;
    chip.queues.late_cqes.is_urgent = false;
    Ok(())
}

fn write_cqes(
    qps: &mut IcmTable<QpContext>,
    chip: &mut Chip,
    env: &Env,
    now: Time,
    until: Time,
) -> Result<(), Fatal> {
    while let Some((cq, cqe)) = chip.queues.late_cqes.pop(until) {
        chip.memory.land_payload(env)?;
        if !chip.queues.write_late_cqe(env, &mut chip.memory.mtt, now, cq, cqe)?
            && let Some(mut qp) = Qp::find(qps, chip, env, now, cqe.qp)?
        {
            qp.fail_by_overrun(cq)?;
        }
    }
    Ok(())
}
