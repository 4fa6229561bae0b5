//! The checker's rules, and its reports.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use vhca_hca::describe_wr_id;

use crate::guest::{Frame, Process, Stack, program_frames};

/// The most different findings that are kept.
const MAX_FINDINGS: usize = 1000;

/// A kind of bug that `--check` reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// A send buffer changes before its request has completed.
    BufferReused,
    /// An MR is deregistered while a posted request needs it.
    MrInUse,
    /// An MR is used after its process has unmapped or replaced its pages.
    MrStale,
    /// A request sends from a buffer that an earlier READ or atomic has yet to fill.
    MissingFence,
    /// Two QPs WRITE different data to the same bytes, in no order.
    WriteRace,
    /// A process closes the device or exits with objects left.
    Leak,
    /// A verb breaks a rule of the specification, which a ConnectX does not enforce.
    NonPortable,
}

impl Rule {
    /// Every rule.
    pub const ALL: [Self; 7] = [
        Self::BufferReused,
        Self::MrInUse,
        Self::MrStale,
        Self::MissingFence,
        Self::WriteRace,
        Self::Leak,
        Self::NonPortable,
    ];

    /// Returns the name that reports and `--check-ignore` use.
    pub fn name(self) -> &'static str {
        match self {
            Self::BufferReused => "buffer-reused",
            Self::MrInUse => "mr-in-use",
            Self::MrStale => "mr-stale",
            Self::MissingFence => "missing-fence",
            Self::WriteRace => "write-race",
            Self::Leak => "leak",
            Self::NonPortable => "non-portable",
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(self.name())
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|rule| rule.name() == name);
        known.ok_or_else(|| format!("the rules are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// A bug, as it was first seen. The field names are those of `--check-json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// The rule that is broken.
    pub rule: Rule,
    /// What happened.
    pub text: String,
    /// How often it has been seen with the same stacks.
    pub count: u64,
    /// The calls that are involved.
    pub calls: Vec<Call>,
}

/// A verb that has a part in a finding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// What the call did.
    pub role: String,
    /// The HCA's name.
    pub hca: String,
    /// The caller.
    #[serde(flatten)]
    pub process: Process,
    /// For a post, its QP.
    pub qp: Option<u32>,
    /// For a post, the request's `wr_id`.
    pub wr_id: Option<u64>,
    /// The call's stack, innermost first.
    pub stack: Vec<Frame>,
}

impl Call {
    /// Returns the frames that are the program's own, and not a verb, innermost first.
    pub fn program_frames(&self) -> impl Iterator<Item = &Frame> {
        program_frames(&self.stack)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{}: {}", self.rule, self.text)?;
        for Call { role, hca, process, qp, wr_id, stack } in &self.calls {
            let qp = qp.map(|qp| format!(" to QP {qp}")).unwrap_or_default();
            let id = wr_id.map(|id| format!(", with {}", describe_wr_id(id))).unwrap_or_default();
            write!(to, "\n  {hca}: {process} {role}{qp}{id}")?;
            for (depth, frame) in stack.iter().enumerate() {
                write!(to, "\n    #{depth} {frame}")?;
            }
        }
        Ok(())
    }
}

/// A [`Call`] that shares its stack, since most are repeats that are only counted.
pub(super) struct Part {
    pub(super) role: String,
    pub(super) hca: String,
    pub(super) process: Arc<Process>,
    pub(super) qp: Option<u32>,
    pub(super) wr_id: Option<u64>,
    pub(super) stack: Stack,
}

/// What the checker has found.
#[derive(Default)]
pub struct Findings {
    /// The findings, oldest first.
    pub list: Vec<Finding>,
    /// How many were seen after `list` was full, and differ from all in it.
    pub left_out: u64,
    ignored: Vec<Rule>,
    places: BTreeMap<(Rule, Vec<(String, Stack)>), usize>,
}

impl Findings {
    pub(super) fn ignoring(ignored: &[Rule]) -> Self {
        Self { ignored: ignored.into(), ..Self::default() }
    }

    pub(super) fn wants(&self, rule: Rule) -> bool {
        !self.ignored.contains(&rule)
    }

    /// Adds a finding, or counts it if one of this rule has the same `culprits`, in any order. A
    /// `witness` is shown too, but may differ between equal findings.
    pub(super) fn add(
        &mut self,
        rule: Rule,
        text: String,
        culprits: Vec<Part>,
        witness: Option<Part>,
    ) {
        if !self.wants(rule) {
            return;
        }
        let site = |part: &Part| (part.process.name.clone(), Arc::clone(&part.stack));
        let mut sites: Vec<_> = culprits.iter().map(site).collect();
        sites.sort();
        let key = (rule, sites);
        if let Some(&place) = self.places.get(&key) {
            self.list[place].count += 1;
        } else if self.list.len() == MAX_FINDINGS {
            self.left_out += 1;
        } else {
            let calls = culprits.into_iter().chain(witness).map(Call::from).collect();
            self.places.insert(key, self.list.len());
            self.list.push(Finding { rule, text, count: 1, calls });
        }
    }
}

impl From<Part> for Call {
    fn from(Part { role, hca, process, qp, wr_id, stack }: Part) -> Self {
        Self { role, hca, process: Process::clone(&process), qp, wr_id, stack: stack.to_vec() }
    }
}
