//! From a doorbell on a UAR to its QP, CQ or SRQ. A queue takes doorbells only from its own UAR.

use vhca_abi::{
    annotation::Diagnostics,
    doorbell::{Doorbell, DoorbellKind},
    ids::{QpNumber, SrqNumber, UarIndex},
};

use super::{Device, begin_work, late::land};
use crate::{
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    observe::{Detail, Event, Object, StrictRule},
    queues::Queues,
    time::Time,
    transport::QpContext,
};

impl Device {
    /// Takes the doorbells that have rung. Returns whether there were any.
    #[inline]
    pub(crate) fn poll_doorbells(&mut self, env: &Env, now: Time) -> Result<bool, Fatal> {
        let Self { uars, annotations, qps, chip, .. } = self;
        if !uars.is_polling() {
            return Ok(false);
        }
        uars.poll(env, now, |uar, doorbell, blueflame| {
            let is_accepted = if doorbell.kind.0 >= DoorbellKind::ARM.0 {
                match doorbell.kind {
                    DoorbellKind::ANNOTATE | DoorbellKind::ANNOTATE_END
                        if env.diagnostics.contains(Diagnostics::ANNOTATIONS) =>
                    {
                        annotations.take(env, uar, doorbell);
                        return Ok(());
                    }
                    // The CQE of a tag operation must not pass that of an earlier match.
                    DoorbellKind::TAGS if env.is_adversarial => land(qps, chip, env, now)?,
                    _ => {}
                }
                env.emit(Event::Doorbell { uar, doorbell });
                chip.queues.take_doorbell(env, &mut chip.memory.mtt, now, uar, doorbell)?
            } else {
                env.emit(Event::Doorbell { uar, doorbell });
                match begin_work(qps, chip, env, now, QpNumber(doorbell.queue))? {
                    Some(mut qp) if qp.context.wq.uar == uar => {
                        qp.take_doorbell(doorbell, &blueflame)?
                    }
                    _ => false,
                }
            };
            if !is_accepted {
                report_ignored(qps, &chip.queues, env, uar, doorbell);
            }
            env.emit(Event::QpDone);
            Ok(())
        })
    }
}

/// A doorbell for a queue that is gone or not ready may only be late, and so is no breach.
#[cold]
fn report_ignored(
    qps: &IcmTable<QpContext>,
    queues: &Queues,
    env: &Env,
    uar: UarIndex,
    Doorbell { kind, queue, .. }: Doorbell,
) {
    env.emit(Event::DoorbellIgnored);
    let (object, own_uar) = match kind {
        _ if !env.wants(Detail::Coarse) => return,
        DoorbellKind::ARM | DoorbellKind::ARM_SOLICITED => {
            (Object::Cq(queue), queues.cqs.peek(env, queue).map(|cq| cq.uar))
        }
        DoorbellKind::TAGS => {
            (Object::Srq(queue), queues.tag_lists.get(SrqNumber(queue)).map(|list| list.uar))
        }
        DoorbellKind::SEND | DoorbellKind::PUSH | DoorbellKind::FLUSH => {
            (Object::Qp(queue), qps.peek(env, queue).map(|qp| qp.wq.uar))
        }
        _ => {
            let text = format!("there is no kind of doorbell {}", kind.0);
            return env.breach(StrictRule::BadDoorbell, Object::Uar(uar.0), &text);
        }
    };
    if own_uar.is_some_and(|own| own != uar) {
        let text = format!("UAR {} rang for this queue, which was created with another", uar.0);
        env.breach(StrictRule::BadDoorbell, object, &text);
    }
}
