//! A fabric's fault rules: adding and removing them, and beginning and ending each at its time.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use vhca_faults::{Action, PacketFault, PacketKind, Rule, RuleError, TimedFault, Trigger};
use vhca_hca::{Agenda, Time};

use super::{Fabric, node_faults::Outage};
use crate::{
    hooks::{PacketRule, Packets},
    topology::{Addressing, End},
};

/// The symbol errors of an idle link are counted this often.
const TICK: Duration = Duration::from_millis(50);

/// A rule that is in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStatus {
    /// The rule as the user wrote it.
    pub rule: String,
    /// How often the rule has fired.
    #[serde(rename = "strikes")]
    pub fired: u64,
}

#[derive(Default)]
pub(crate) struct FaultRules {
    /// By id, which is by age.
    rules: BTreeMap<u64, Entry>,
    next_id: u64,
    /// With the id of each step's rule.
    steps: Agenda<Time, (u64, Step)>,
}

struct Entry {
    rule: Rule,
    /// How often a timed rule has fired.
    fired: u64,
    /// Whether a timed rule has fired, and has not been undone.
    is_in_effect: bool,
    /// Whether a [`Step::Tick`] is scheduled.
    is_ticking: bool,
}

#[derive(Clone, Copy)]
enum Step {
    /// The rule's `at=` has come.
    Begin,
    /// A timed rule has its effect.
    Fire,
    /// The rule's `for=` is over.
    End,
    /// A bad cable has had time to spoil symbols.
    Tick,
}

impl Fabric {
    /// Fails if a name in `rule` is not in this fabric.
    pub fn check_rule(&self, rule: &Rule) -> Result<(), RuleError> {
        match &rule.action {
            Action::Packet(_, filter, _)
                if self.network.is_iwarp()
                    && filter.kind.is_some_and(|it| it != PacketKind::Ack) =>
            {
                let cause = "on iWARP a rule sees TCP segments, so the only kind is `ack`";
                Err(RuleError::new(&rule.text, cause))
            }
            Action::Packet(_, filter, _) => self.network.find_packets(filter).map(drop),
            Action::Timed(
                TimedFault::Link { place, .. }
                | TimedFault::SymbolErrors { place, .. }
                | TimedFault::TrainDown { place, .. },
            ) => self.network.find_links(place).map(drop),
            Action::Timed(TimedFault::Traffic(traffic)) => {
                self.network.plan_traffic(traffic).map(drop)
            }
            Action::Timed(TimedFault::Node(node, fault)) => self.check_node_fault(*node, *fault),
            _ => self.hcas_of(rule).map(drop),
        }
    }

    /// Fails if `rule` would at once raise an event for an object that no HCA has.
    pub fn check_object(&self, rule: &Rule) -> Result<(), RuleError> {
        let Action::Timed(TimedFault::Event(kind, Some(object))) = &rule.action else {
            return Ok(());
        };
        let has_it =
            |hca: usize| self.network.hcas[hca].has_object(&self.envs[hca], *kind, *object);
        let schedule = &rule.schedule;
        let waits = !schedule.at.is_zero() || schedule.after.is_some() || schedule.count > 1;
        if waits || self.hcas_of(rule)?.into_iter().any(has_it) {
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
    pub fn add_rule(&mut self, now: Time, rule: Rule) -> Result<(), RuleError> {
        self.check_rule(&rule)?;
        let (id, at) = (self.fault_rules.next_id, rule.schedule.at);
        self.fault_rules.next_id += 1;
        self.fault_rules
            .rules
            .insert(id, Entry { rule, fired: 0, is_in_effect: false, is_ticking: false });
        if at.is_zero() {
            self.begin_rule(now, id);
        } else {
            self.fault_rules.schedule(now + at, id, Step::Begin);
        }
        Ok(())
    }

    /// Removes the newest rule with this text, and repairs what no other rule keeps broken. The
    /// packets that the rule has delayed still arrive.
    pub fn remove_rule(&mut self, text: &str) -> Option<RuleStatus> {
        let (&id, entry) = self.fault_rules.rules.iter().rfind(|it| it.1.rule.text == text)?;
        let status = entry.status();
        self.forget_rule(id);
        Some(status)
    }

    /// Removes every rule, and drops the packets that the rules have delayed. Links that they took
    /// down come up, and the HCAs and nodes that they stopped return.
    pub fn clear_rules(&mut self) {
        while let Some((&id, _)) = self.fault_rules.rules.first_key_value() {
            self.forget_rule(id);
        }
        self.network.delayed = Default::default();
        self.network.delayed_segments = Default::default();
        // The end of a `link-up` leaves its link down.
        let mut cut: Vec<_> = self.network.cut.iter().copied().collect();
        cut.sort_by_key(|end| (end.node, end.port));
        cut.into_iter().for_each(|end| self.network.set_cut(end, false));
    }

    /// The rules in force, in the order in which they were added.
    pub fn rules(&self) -> Vec<RuleStatus> {
        self.fault_rules.rules.values().map(Entry::status).collect()
    }

    #[inline]
    pub(crate) fn run_due_rules(&mut self, now: Time) {
        while let Some((id, step)) = self.fault_rules.steps.pop_due(now) {
            self.run_step(now, id, step);
        }
    }

    #[cold]
    fn run_step(&mut self, now: Time, id: u64, step: Step) {
        match step {
            Step::Begin => self.begin_rule(now, id),
            Step::Fire => self.fire_rule(now, id),
            Step::End => self.end_rule(now, id),
            Step::Tick => self.tick_rule(now, id),
        }
    }

    fn tick_rule(&mut self, now: Time, id: u64) {
        let Some(entry) = self.fault_rules.rules.get_mut(&id) else { return };
        entry.is_ticking = entry.is_in_effect;
        if entry.is_ticking {
            self.fault_rules.schedule(now + TICK, id, Step::Tick);
        }
        self.network.count_symbol_errors(now);
    }

    /// Has the next pass fire the timed rules whose packets have passed.
    #[cold]
    pub(crate) fn schedule_counted_rules(&mut self, now: Time) {
        for id in self.network.counted_rules.drain(..) {
            self.fault_rules.schedule(now, id, Step::Fire);
        }
    }

    fn begin_rule(&mut self, now: Time, id: u64) {
        let Some(mut rule) = self.fault_rules.rule(id) else { return };
        let (text, hcas) = (rule.text.clone(), self.hcas_of(&rule).unwrap_or_default());
        match (&mut rule.action, rule.schedule.after) {
            (Action::Packet(fault, filter, trigger), _) => {
                self.network.add_packet_rule(PacketRule {
                    id,
                    text,
                    fault: Some(*fault),
                    begins_timed_rule: false,
                    trigger: trigger.fork(),
                    packets: self.network.find_packets(filter).unwrap_or_default(),
                });
            }
            (Action::Device(fault, trigger), _) => hcas.into_iter().for_each(|hca| {
                self.envs[hca].add_fault_rule(id, text.clone(), *fault, trigger.fork());
            }),
            (Action::Timed(fault), Some(packets)) => {
                return self.network.add_packet_rule(PacketRule {
                    id,
                    text,
                    // The fault comes only between two passes, and no more packets may get through.
                    fault: fault.cuts_links().then_some(PacketFault::Drop),
                    begins_timed_rule: true,
                    trigger: Trigger::after(packets),
                    packets: self.packets_of_target(fault, hcas),
                });
            }
            (Action::Timed(_), None) => return self.fault_rules.schedule(now, id, Step::Fire),
        }
        if let Some(lasts) = rule.schedule.lasts {
            self.fault_rules.schedule(now + lasts, id, Step::End);
        }
    }

    /// The packets that the `after=` of a timed rule counts.
    fn packets_of_target(&self, fault: &TimedFault, hcas: Vec<usize>) -> Packets {
        let nodes = match fault {
            TimedFault::Link { up: true, .. } | TimedFault::Traffic(_) => {
                return Packets::default();
            }
            _ if fault.place().is_some() => {
                return Packets { links: Some(self.links_of(fault)), ..Packets::default() };
            }
            TimedFault::Node(node, _) => self.network.find_guest(*node).unwrap_or_default(),
            _ => hcas.into_iter().map(|hca| self.network.local[hca]).collect(),
        };
        Packets { from: Some(nodes), either_way: true, ..Packets::default() }
    }

    fn fire_rule(&mut self, now: Time, id: u64) {
        let Some(entry) = self.fault_rules.rules.get_mut(&id) else { return };
        entry.fired += 1;
        entry.is_in_effect = true;
        let (rule, fired) = (entry.rule.clone(), entry.fired);
        let is_noise = matches!(rule.action, Action::Timed(TimedFault::SymbolErrors { .. }));
        if is_noise && !std::mem::replace(&mut entry.is_ticking, true) {
            self.fault_rules.schedule(now + TICK, id, Step::Tick);
        }
        if let Some(lasts) = rule.schedule.lasts {
            self.fault_rules.schedule(now + lasts, id, Step::End);
        }
        if fired < rule.schedule.count {
            self.fault_rules.schedule(now + rule.schedule.every, id, Step::Fire);
        }
        self.network.remove_packet_rule(id);
        self.set_timed_fault(now, &rule, true);
        self.network.count_symbol_errors(now);
    }

    fn end_rule(&mut self, now: Time, id: u64) {
        self.disarm_rule(id);
        let Some(entry) = self.fault_rules.rules.get_mut(&id) else { return };
        entry.is_in_effect = false;
        let rule = entry.rule.clone();
        self.network.count_symbol_errors(now);
        self.set_timed_fault(now, &rule, false);
    }

    fn disarm_rule(&mut self, id: u64) {
        self.network.remove_packet_rule(id);
        self.envs.iter_mut().for_each(|env| env.remove_fault_rule(id));
    }

    fn forget_rule(&mut self, id: u64) {
        self.disarm_rule(id);
        self.fault_rules.steps.retain(|step| step.0 != id);
        let Some(entry) = self.fault_rules.rules.remove(&id) else { return };
        let Some(damage) = entry.damage() else { return };
        // Another rule with this damage takes over, with its own `for=`.
        let heir = self.fault_rules.rules.values().rfind(|other| other.damage() == Some(damage));
        let (rule, is_on) = (heir.unwrap_or(&entry).rule.clone(), heir.is_some());
        // Only an event needs the time.
        self.set_timed_fault(Time::default(), &rule, is_on);
    }

    /// Gives a timed rule its effect, or undoes that.
    fn set_timed_fault(&mut self, now: Time, rule: &Rule, is_on: bool) {
        let Action::Timed(fault) = &rule.action else { return };
        let hcas = self.hcas_of(rule).unwrap_or_default().into_iter();
        let ends = self.links_of(fault).into_iter();
        match *fault {
            TimedFault::Link { up, .. } => {
                ends.for_each(|end| self.network.set_cut(end, is_on != up))
            }
            TimedFault::SymbolErrors { rate, seed, .. } => {
                ends.for_each(|end| self.network.set_noise(end, rate, seed, is_on))
            }
            TimedFault::TrainDown { best, .. } => {
                ends.for_each(|end| self.network.set_link_limit(end, best, is_on))
            }
            TimedFault::Traffic(ref traffic) => self.network.set_traffic(now, traffic, is_on),
            TimedFault::Node(node, fault) => {
                let outage = rule.schedule.lasts.map_or(Outage::UntilRemoved, |_| Outage::ForATime);
                self.set_node_fault(node, fault, if is_on { outage } else { Outage::None });
            }
            TimedFault::Remove => hcas.for_each(|hca| {
                self.network.hcas[hca].set_removed(is_on);
                let ends = self.network.ends_of(self.network.local[hca]);
                ends.into_iter().for_each(|end| self.network.set_cut(end, is_on));
            }),
            TimedFault::Event(kind, object) => hcas.for_each(|hca| {
                self.network.hcas[hca].raise_by_rule(&self.envs[hca], now, kind, object);
            }),
            TimedFault::Fatal => {
                hcas.for_each(|hca| self.network.hcas[hca].fail_by_rule(&self.envs[hca]));
            }
        }
    }

    fn links_of(&self, fault: &TimedFault) -> Vec<End> {
        fault.place().and_then(|place| self.network.find_links(place).ok()).unwrap_or_default()
    }

    fn hcas_of(&self, rule: &Rule) -> Result<Vec<usize>, RuleError> {
        rule.hca.as_ref().map_or_else(
            || Ok((0..self.envs.len()).collect()),
            |name| Ok(vec![self.network.find_hca(name)?]),
        )
    }
}

impl Entry {
    fn status(&self) -> RuleStatus {
        let fired = match &self.rule.action {
            Action::Packet(.., trigger) | Action::Device(_, trigger) => trigger.total(),
            Action::Timed(_) => self.fired,
        };
        RuleStatus { rule: self.rule.text.clone(), fired }
    }

    /// What the rule keeps broken now, and on which HCA.
    fn damage(&self) -> Option<(&TimedFault, Option<&str>)> {
        match &self.rule.action {
            Action::Timed(TimedFault::Link { up: true, .. }) => None,
            Action::Timed(fault) if self.is_in_effect && fault.lasts() => {
                Some((fault, self.rule.hca.as_deref()))
            }
            _ => None,
        }
    }
}

impl FaultRules {
    pub(crate) fn next_due(&self) -> Option<Time> {
        self.steps.next_due()
    }

    fn rule(&self, id: u64) -> Option<Rule> {
        self.rules.get(&id).map(|entry| entry.rule.clone())
    }

    fn schedule(&mut self, due: Time, id: u64, step: Step) {
        self.steps.push(due, (id, step));
    }
}
