//! The fault rules of one HCA. Each query returns the text of the first rule that fires.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::{
    command::{CreateKey, CreateQp, Opcode, Status},
    cqe::CqeStatus,
    ids::QpNumber,
    memory::Translation,
};
use vhca_faults::{Commands, DeviceFault, Purpose, Trigger};
use zerocopy::FromBytes;

/// A send WQE, by the id of its queue and the running index of its first line.
type WqeId = (u64, u32);

#[derive(Default)]
pub(crate) struct FaultRules {
    /// By id, which is by age.
    rules: BTreeMap<u64, (String, DeviceFault, Trigger)>,
    /// The verdict on the last WQE that each QP has tried to begin. A QP may try a WQE many times,
    /// and the rules must see it once.
    verdicts: HashMap<QpNumber, (WqeId, Option<(String, CqeStatus)>)>,
}

impl FaultRules {
    pub(super) fn add(&mut self, id: u64, text: String, fault: DeviceFault, trigger: Trigger) {
        self.rules.insert(id, (text, fault, trigger));
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.rules.remove(&id);
        if !self.watches_wqes() {
            self.verdicts.clear();
        }
    }

    /// Forgets the verdicts, since a restarted device uses the same queue ids again.
    pub(crate) fn forget_qps(&mut self) {
        self.verdicts.clear();
    }

    pub(super) fn watches_dma(&self) -> bool {
        self.rules.values().any(|rule| matches!(rule.1, DeviceFault::FailDma(_)))
    }

    pub(super) fn watches_wqes(&self) -> bool {
        self.rules.values().any(|rule| matches!(rule.1, DeviceFault::FailRequest(..)))
    }

    pub(super) fn fails_dma(&mut self, purpose: Purpose) -> Option<String> {
        let applies = |fault| match fault {
            DeviceFault::FailDma(only) => only.is_none_or(|only| only == purpose).then_some(()),
            _ => None,
        };
        self.fire(applies).map(|(rule, ())| rule)
    }

    pub(super) fn loses_interrupt(&mut self, vector: u32) -> Option<String> {
        let applies = |fault| match fault {
            DeviceFault::LoseInterrupt(only) => {
                only.is_none_or(|only| only == vector).then_some(())
            }
            _ => None,
        };
        self.fire(applies).map(|(rule, ())| rule)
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
                    .is_ok_and(|(mr, _)| mr.pages != Translation::IDENTITY)
            }
            (Commands::QpCreations, Opcode::CREATE_QP) => {
                CreateQp::read_from_prefix(body).is_ok_and(|(qp, _)| qp.privileged == 0)
            }
            _ => false,
        };
        self.fire(|fault| match fault {
            DeviceFault::Command(commands, status) if applies(commands) => Some(status),
            _ => None,
        })
    }

    pub(crate) fn fails_wqe(
        &mut self,
        qp: QpNumber,
        is_privileged: bool,
        wqe: WqeId,
    ) -> Option<(String, CqeStatus)> {
        if let Some((_, verdict)) = self.verdicts.get(&qp).filter(|last| last.0 == wqe) {
            return verdict.clone();
        }
        let verdict = self.fire(|fault| match fault {
            DeviceFault::FailRequest(only, status) => {
                only.map_or(!is_privileged, |only| only == qp).then_some(status)
            }
            _ => None,
        });
        self.verdicts.insert(qp, (wqe, verdict.clone()));
        verdict
    }

    /// Advances the trigger of every rule that `applies`. The first rule that fires decides.
    fn fire<T>(&mut self, applies: impl Fn(DeviceFault) -> Option<T>) -> Option<(String, T)> {
        let mut first = None;
        for (text, fault, trigger) in self.rules.values_mut() {
            if let Some(outcome) = applies(*fault)
                && trigger.fires()
            {
                first = first.or_else(|| Some((text.clone(), outcome)));
            }
        }
        first
    }
}
