//! A change to a running fabric's fault rules, from the host's `vhca fault` or from a guest's.

use serde::{Deserialize, Serialize};
use serde_json::json;
use vhca_fabric::{Fabric, RuleStatus};
use vhca_faults::{Rule, RuleError};
use vhca_hca::Time;

use crate::{args::tools::FaultOptions, table::table};

/// A guest can add rules, and each costs the host memory and time.
const MAX_RULES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Change {
    clear: bool,
    remove: Vec<String>,
    add: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    removed: Vec<RuleStatus>,
    in_force: Vec<RuleStatus>,
}

impl From<&FaultOptions> for Change {
    fn from(options: &FaultOptions) -> Self {
        let texts = |rules: &[Rule]| rules.iter().map(|rule| rule.text.clone()).collect();
        Self { clear: options.clear, remove: texts(&options.remove), add: texts(&options.rules) }
    }
}

impl Change {
    /// Makes the whole change, or none of it.
    pub(crate) fn apply(&self, fabric: &mut Fabric, now: Time) -> Result<Outcome, RuleError> {
        let rules = self.add.iter().map(|text| text.parse()).collect::<Result<Vec<Rule>, _>>()?;
        for rule in &rules {
            fabric.check_rule(rule).and_then(|()| fabric.check_object(rule))?;
        }
        let mut kept = fabric.rules();
        let mut removed = if self.clear { std::mem::take(&mut kept) } else { Vec::new() };
        for text in &self.remove {
            let place = kept.iter().position(|rule| rule.rule == *text).ok_or_else(|| {
                RuleError::new(text, "no rule in force has this text; `vhca fault` lists them")
            })?;
            kept.remove(place);
        }
        if let Some(rule) = rules.get(MAX_RULES.saturating_sub(kept.len())) {
            let problem = format!("at most {MAX_RULES} rules can be in force; remove spent ones");
            return Err(RuleError::new(&rule.text, problem));
        }

        if self.clear {
            fabric.clear_rules();
        }
        removed.extend(self.remove.iter().filter_map(|text| fabric.remove_rule(text)));
        rules.into_iter().try_for_each(|rule| fabric.add_rule(now, rule))?;
        Ok(Outcome { removed, in_force: fabric.rules() })
    }
}

impl Outcome {
    /// Names the removed rules that never fired, since a test that counts on one has shown nothing.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let unfired = self.removed.iter().filter(|rule| rule.fired == 0);
        unfired.map(|rule| format!("the fault rule `{}` never fired", rule.rule))
    }

    /// What the command prints: the rules in force, if it is asked for JSON or for nothing else.
    pub(crate) fn output(&self, options: &FaultOptions) -> String {
        let FaultOptions { rules, remove, clear, wait, json } = options;
        if *json {
            return format!("{:#}\n", json!(self.in_force));
        }
        if *clear || *wait || !rules.is_empty() || !remove.is_empty() {
            return String::new();
        }
        if self.in_force.is_empty() {
            return "none\n".into();
        }
        let rows = self.in_force.iter().map(|it| [it.rule.clone(), it.fired.to_string()]);
        table(&[["rule", "strikes"].map(String::from)].into_iter().chain(rows).collect::<Vec<_>>())
    }
}
