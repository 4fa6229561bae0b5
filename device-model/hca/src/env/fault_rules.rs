//! The fault rules of one HCA.

use std::collections::HashMap;

use vhca_abi::{
    command::{CreateKey, CreateQp, Opcode, Status},
    cqe::CqeStatus,
    ids::QpNumber,
    memory::Translation,
    pci::VECTORS,
};
use vhca_faults::{Commands, DeviceFault, Purpose, Trigger};
use zerocopy::FromBytes;

use crate::{bus::Bus, observe::trace::Step};

/// A WQE: its queue's buffer, and its first line.
type Place = (u64, u32);

#[derive(Default)]
pub(crate) struct Injection {
    rules: Vec<(String, DeviceFault, Trigger)>,
    /// The last request that each QP has tried to begin. It may try again, but is judged once.
    judged: HashMap<QpNumber, (Place, Option<(String, CqeStatus)>)>,
}

impl Injection {
    pub(crate) fn forget_qps(&mut self) {
        self.judged.clear();
    }

    pub(crate) fn watches_dma(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.1, DeviceFault::FailDma(_)))
    }

    pub(crate) fn watches_requests(&self) -> bool {
        self.rules.iter().any(|rule| matches!(rule.1, DeviceFault::FailRequest(..)))
    }

    pub(crate) fn fails_dma(&mut self, purpose: Purpose) -> Option<String> {
        let applies = |fault| matches!(fault, DeviceFault::FailDma(only) if only.is_none_or(|only| only == purpose));
        self.strike(|fault| applies(fault).then_some(())).map(|strike| strike.0)
    }

    pub(crate) fn fails_command(
        &mut self,
        opcode: Opcode,
        body: &[u8],
    ) -> Option<(String, Status)> {
        let applies = |commands| match (commands, opcode) {
            (Commands::All, _) => true,
            (Commands::Only(only), _) => only == opcode,
            (Commands::Registrations, Opcode::CREATE_KEY | Opcode::REPLACE_KEY) => {
                CreateKey::read_from_prefix(body)
                    .is_ok_and(|(key, _)| key.pages != Translation::IDENTITY)
            }
            (Commands::QpCreations, Opcode::CREATE_QP) => {
                CreateQp::read_from_prefix(body).is_ok_and(|(qp, _)| qp.privileged == 0)
            }
            _ => false,
        };
        self.strike(|fault| match fault {
            DeviceFault::Command(commands, status) if applies(commands) => Some(status),
            _ => None,
        })
    }

    pub(crate) fn fails_request(
        &mut self,
        qp: QpNumber,
        is_privileged: bool,
        place: Place,
    ) -> Option<(String, CqeStatus)> {
        if let Some((_, verdict)) = self.judged.get(&qp).filter(|last| last.0 == place) {
            return verdict.clone();
        }
        let verdict = self.strike(|fault| match fault {
            DeviceFault::FailRequest(only, status)
                if only.map_or(!is_privileged, |only| only == qp) =>
            {
                Some(status)
            }
            _ => None,
        });
        self.judged.insert(qp, (place, verdict.clone()));
        verdict
    }

    /// Shows an occasion to every rule that `applies` to it. The first that strikes decides.
    fn strike<T>(&mut self, applies: impl Fn(DeviceFault) -> Option<T>) -> Option<(String, T)> {
        let mut first = None;
        for (text, fault, trigger) in &mut self.rules {
            if let Some(outcome) = applies(*fault)
                && trigger.fires()
            {
                first = first.or_else(|| Some((text.clone(), outcome)));
            }
        }
        first
    }
}

impl Bus {
    /// Adds a fault rule, which was written as `text`.
    pub fn add_fault(&mut self, text: String, fault: DeviceFault, trigger: Trigger) {
        self.injection.get_mut().rules.push((text, fault, trigger));
        self.choose_ways();
    }

    /// Removes every fault rule.
    pub fn clear_faults(&mut self) {
        self.injection.take();
        self.choose_ways();
    }

    /// Counts the interrupts that are due, and returns those that no rule loses.
    #[inline(never)]
    pub(crate) fn pass_interrupts(&self, mut vectors: u32) -> u32 {
        for vector in (0..VECTORS).filter(move |vector| vectors & (1 << vector) != 0) {
            let applies = |fault| matches!(fault, DeviceFault::LoseInterrupt(only) if only.is_none_or(|only| only == vector));
            if let Some((rule, ())) =
                self.injection.borrow_mut().strike(|fault| applies(fault).then_some(()))
            {
                self.trace(|| {
                    Step::Note(format!("the rule `{rule}` lost an interrupt on vector {vector}"))
                });
                vectors &= !(1 << vector);
            } else {
                self.counters.interrupts.count();
                self.trace(|| Step::Interrupt(vector));
            }
        }
        vectors
    }
}
