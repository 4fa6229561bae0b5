//! Per-QP counters.
//!
//! The device works for one QP at a time, so a QP is charged with all that the HCA's counters gain
//! between the lookup of its context and the end of that work. No access has to know its QP.

use std::collections::BTreeMap;

use vhca_abi::ids::QpNumber;

use super::{
    Observer, View,
    counters::Activity,
    event::{Detail, Event},
};

/// An observer that keeps counters for each QP number that has had a doorbell, a packet or a timer.
#[derive(Default)]
pub struct QpCounters {
    /// The counters by QP number. They outlive their QP, and go on if its number is used again.
    pub by_qp: BTreeMap<u32, Activity>,
    current: Option<QpNumber>,
    at_lookup: Activity,
}

impl Observer for QpCounters {
    fn detail(&self) -> Detail {
        Detail::Coarse
    }

    fn observe(&mut self, event: Event<'_>, view: &View<'_>) {
        if let Event::QpLookup | Event::QpDone | Event::DeviceFailed = event
            && let Some(qp) = self.current.take()
        {
            self.by_qp.entry(qp.0).or_default().add_gain(view.counters, &self.at_lookup);
        }
        match event {
            Event::QpLookup => self.at_lookup = view.counters.activity(),
            Event::QpFound(qp) => self.current = Some(qp),
            _ => {}
        }
    }
}
