//! What a checker, and whoever else reads annotations, can have an HCA do.

use vhca_abi::ids::{CqNumber, Mkey, QpNumber, UarIndex};

use super::Hca;
use crate::{env::Env, observe::Detail, time::Time, transport::Hold};

impl Hca {
    /// Tells the process of `uar` that its first `count` annotations have been acted on.
    pub fn acknowledge(&mut self, env: &Env, uar: UarIndex, count: u32) {
        self.run(env, |device| device.uars.acknowledge(env, uar, count));
    }

    /// Keeps a QP from beginning send WQEs, or lets it go on.
    pub fn hold_sends(&mut self, env: &Env, now: Time, qp: QpNumber, is_held: bool) {
        self.run(env, |device| {
            Ok(device.qp(env, now, qp)?.map(|mut qp| qp.hold(Hold::Checker, is_held)))
        });
    }

    /// Gives the MR with this rkey an lkey that differs from it.
    pub fn separate_lkey(&mut self, env: &Env, rkey: Mkey) {
        self.run(env, |device| {
            let mr = device.chip.memory.mkeys.get_mut(env, rkey.index())?;
            Ok(mr.filter(|mr| mr.mkey == rkey && mr.is_plain_mr()).map(|mr| mr.separate_lkey()))
        });
    }

    /// Lets a process's CQ overrun at `entries`, until it is resized. This needs an adversary.
    pub fn limit_cq(&mut self, env: &Env, cq: CqNumber, entries: u32) {
        self.run(env, |device| {
            let queues = &mut device.chip.queues;
            Ok(queues.cqs.peek(env, cq.0).map(|_| queues.late_cqes.limit(cq, Some(entries))))
        });
    }

    /// Looks for doorbells that the device can never take, if an observer may want to know.
    pub fn audit_doorbells(&mut self, env: &Env, now: Time) {
        if env.wants(Detail::Coarse) {
            self.run(env, |device| {
                device.uars.audit(env, now);
                Ok(())
            });
        }
    }
}
