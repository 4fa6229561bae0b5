//! The effects of the fault rules that fire at a set time.

use vhca_abi::{event::EventKind, ids::QpNumber};
use vhca_faults::{EventObject, event_object};

use super::Hca;
use crate::{device::Device, env::Env, fatal::Fatal, time::Time};

impl Hca {
    /// Stops the HCA with a fatal error, if it is running.
    pub fn fail_by_rule(&mut self, env: &Env) {
        self.run(env, |_| Err::<(), _>(Fatal::Injected));
    }

    /// Pulls the HCA out of its slot, or puts it back. A removed HCA reads as all ones, and does
    /// nothing.
    pub fn set_removed(&mut self, is_removed: bool) {
        if self.is_removed != is_removed {
            // Linux does not enable again a function that it has never seen go.
            let config_space = self.config_space.clone();
            self.reset();
            self.is_removed = is_removed;
            self.config_space = config_space;
        }
    }

    /// Returns whether the HCA has the `object` that an asynchronous event of `kind` would be
    /// about.
    pub fn has_object(&self, env: &Env, kind: EventKind, object: u32) -> bool {
        let contexts = self.contexts();
        match event_object(kind) {
            EventObject::Qp => contexts.is_some_and(|all| all.qps.peek(env, object).is_some()),
            EventObject::Cq => contexts.is_some_and(|all| all.cqs.peek(env, object).is_some()),
            EventObject::Srq => contexts.is_some_and(|all| all.srqs.peek(env, object).is_some()),
            EventObject::Port => object <= self.node().port_count().into(),
            EventObject::Device => true,
        }
    }

    /// Raises an event for `object`, or for each that it fits among processes' QPs and their queues.
    pub fn raise_by_rule(&mut self, env: &Env, now: Time, kind: EventKind, object: Option<u32>) {
        self.run(env, |device| {
            let objects = object
                .map_or_else(|| device.objects_of_processes(env, kind), |object| vec![object]);
            objects.into_iter().try_for_each(|object| device.raise_by_rule(env, now, kind, object))
        });
    }
}

impl Device {
    fn objects_of_processes(&self, env: &Env, kind: EventKind) -> Vec<u32> {
        let mut objects = Vec::new();
        for (number, qp) in self.qps.peek_all(env).filter(|(_, qp)| !qp.wq.is_privileged()) {
            let uses = qp.wq.dependencies();
            match event_object(kind) {
                EventObject::Cq => objects.extend(uses.cqs.into_iter().flatten().map(|cq| cq.0)),
                EventObject::Srq => objects.extend(uses.srq.map(|srq| srq.0)),
                _ => objects.push(number),
            }
        }
        objects.sort_unstable();
        objects.dedup();
        objects
    }

    fn raise_by_rule(
        &mut self,
        env: &Env,
        now: Time,
        kind: EventKind,
        object: u32,
    ) -> Result<(), Fatal> {
        if let EventKind::QP_FATAL | EventKind::QP_INVALID_REQUEST | EventKind::QP_ACCESS_ERROR =
            kind
        {
            return self
                .qp(env, now, QpNumber(object))?
                .map_or(Ok(()), |mut qp| qp.fail_by_rule(kind));
        }
        self.chip.queues.eqs.raise(kind, object);
        Ok(())
    }
}
