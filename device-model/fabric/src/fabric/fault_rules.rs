//! A fabric's fault rules: adding them, and running those that fire at a set time.

use serde::Serialize;
use vhca_faults::{Action, Rule, RuleError, Schedule, TimedFault};
use vhca_hca::Time;

use super::Fabric;
use crate::topology::Addressing;

/// A rule that is in force.
#[derive(Clone, Debug, Serialize)]
pub struct RuleStatus {
    /// The rule as the user wrote it.
    pub rule: String,
    /// How often the rule has fired.
    #[serde(rename = "strikes")]
    pub fired: u64,
}

#[derive(Default)]
pub(crate) struct FaultRules {
    /// Each rule, with the number of times that it has fired if it is a timed one.
    rules: Vec<(Rule, u64)>,
    due_rules: Vec<DueRule>,
    /// When the first of `due_rules` is due.
    pub(crate) next_due: Option<Time>,
}

struct DueRule {
    due: Time,
    rule: usize,
    undoes: bool,
}

impl Fabric {
    /// Fails if a name in `rule` is not in this fabric.
    pub fn check_rule(&self, rule: &Rule) -> Result<(), RuleError> {
        match &rule.action {
            Action::Packet(fault, filter, trigger) => {
                self.network.packet_rule(&rule.text, *fault, filter, trigger.clone()).map(drop)
            }
            Action::Timed(TimedFault::Link { place, .. }, _) => {
                self.network.find_links(place).map(drop)
            }
            _ => self.hcas_of(rule).map(drop),
        }
    }

    /// Fails if `rule` would at once raise an event for an object that no HCA has.
    pub fn check_object(&self, rule: &Rule) -> Result<(), RuleError> {
        let Action::Timed(TimedFault::Event(kind, Some(object)), schedule) = &rule.action else {
            return Ok(());
        };
        let has_it =
            |hca: usize| self.network.hcas[hca].has_object(&self.envs[hca], *kind, *object);
        if !schedule.at.is_zero()
            || schedule.count > 1
            || self.hcas_of(rule)?.into_iter().any(has_it)
        {
            return Ok(());
        }
        Err(RuleError::new(&rule.text, "there is no object of that number now; `at=TIME` waits"))
    }

    /// Whether `rule` names what only another host can make fail.
    pub fn is_for_another_host(&self, rule: &Rule) -> bool {
        // The sender would have to know a LID that the subnet manager has assigned on another host.
        let names_receiver =
            matches!(&rule.action, Action::Packet(_, filter, _) if filter.to.is_some());
        let is_hopeless = names_receiver && self.network.addressing == Addressing::Managed;
        !is_hopeless && self.check_rule(rule).is_err_and(|error| error.is_elsewhere())
    }

    /// Puts a rule in force. A timed rule fires in the next pass at the earliest.
    pub fn add_rule(&mut self, now: Time, mut rule: Rule) -> Result<(), RuleError> {
        self.check_rule(&rule)?;
        let hcas = self.hcas_of(&rule)?;
        match &mut rule.action {
            Action::Packet(fault, filter, trigger) => {
                let own = self.network.packet_rule(&rule.text, *fault, filter, trigger.fork())?;
                self.network.packet_rules.push(own);
                self.network.update_fast_path();
            }
            Action::Device(fault, trigger) => {
                hcas.into_iter().for_each(|hca| {
                    self.envs[hca].add_fault_rule(rule.text.clone(), *fault, trigger.fork())
                });
            }
            Action::Timed(_, schedule) => {
                self.fault_rules.schedule(now + schedule.at, self.fault_rules.rules.len(), false)
            }
        }
        self.fault_rules.rules.push((rule, 0));
        Ok(())
    }

    /// Removes every rule, and drops the packets that the rules have delayed. Links that they took
    /// down come up, and HCAs that they removed return.
    pub fn clear_rules(&mut self) {
        self.fault_rules = FaultRules::default();
        self.network.packet_rules.clear();
        self.network.delayed = Default::default();
        self.network.update_fast_path();
        for (hca, env) in self.network.hcas.iter_mut().zip(&mut self.envs) {
            env.clear_fault_rules();
            hca.set_removed(false);
        }
        let mut cut: Vec<_> = self.network.cut.iter().copied().collect();
        cut.sort_by_key(|end| (end.node, end.port));
        cut.into_iter().for_each(|end| self.network.set_cut(end, false));
    }

    /// The rules in force, in the order in which they were added.
    pub fn rules(&self) -> Vec<RuleStatus> {
        let status = |(rule, fired): &(Rule, u64)| RuleStatus {
            rule: rule.text.clone(),
            fired: match &rule.action {
                Action::Packet(.., trigger) | Action::Device(_, trigger) => trigger.total(),
                Action::Timed(..) => *fired,
            },
        };
        self.fault_rules.rules.iter().map(status).collect()
    }

    /// Fires or undoes the timed rule that is due first.
    #[cold]
    pub(crate) fn run_due_rule(&mut self, now: Time) {
        let Some(DueRule { due, rule: index, undoes }) = self.fault_rules.take_next() else {
            return;
        };
        let (rule, fired) = &mut self.fault_rules.rules[index];
        *fired += u64::from(!undoes);
        let rule = rule.clone();
        let fired = *fired;
        let Action::Timed(fault, Schedule { every, count, lasts, .. }) = &rule.action else {
            return;
        };
        if !undoes {
            lasts.iter().for_each(|&lasts| self.fault_rules.schedule(now + lasts, index, true));
            if fired < *count {
                self.fault_rules.schedule(due.max(now) + *every, index, false);
            }
        }

        if let TimedFault::Link { place, up } = fault {
            let ends = self.network.find_links(place).unwrap_or_default();
            return ends.into_iter().for_each(|end| self.network.set_cut(end, !(*up || undoes)));
        }
        for index in self.hcas_of(&rule).unwrap_or_default() {
            let hca = &mut self.network.hcas[index];
            let env = &self.envs[index];
            match *fault {
                TimedFault::Event(kind, object) => hca.raise_by_rule(env, now, kind, object),
                TimedFault::Remove => {
                    hca.set_removed(!undoes);
                    let ends = self.network.ends_of(self.network.local[index]);
                    ends.into_iter().for_each(|end| self.network.set_cut(end, !undoes));
                }
                _ => hca.fail_by_rule(env),
            }
        }
    }

    fn hcas_of(&self, rule: &Rule) -> Result<Vec<usize>, RuleError> {
        rule.hca.as_ref().map_or_else(
            || Ok((0..self.envs.len()).collect()),
            |name| Ok(vec![self.network.find_hca(name)?]),
        )
    }
}

impl FaultRules {
    fn schedule(&mut self, due: Time, rule: usize, undoes: bool) {
        let place = self.due_rules.partition_point(|earlier| earlier.due <= due);
        self.due_rules.insert(place, DueRule { due, rule, undoes });
        self.next_due = Some(self.due_rules[0].due);
    }

    fn take_next(&mut self) -> Option<DueRule> {
        self.next_due = self.due_rules.get(1).map(|next| next.due);
        (!self.due_rules.is_empty()).then(|| self.due_rules.remove(0))
    }
}
