//! Turning on the diagnosis of a fabric's processes, and asking it.

use vhca_diagnosis::{Findings, Hcas, Rule};
use vhca_hca::{Adversary, Awkwardness, Time};

use super::{Fabric, reports::Report};

/// What a fabric does beside explaining errors in its processes' terms.
#[derive(Clone, Default)]
pub struct Diagnostics {
    /// If the checker runs, the rules that it ignores.
    pub check: Option<Vec<Rule>>,
    /// The ways in which the HCAs are awkward.
    pub adversary: Adversary,
}

impl Fabric {
    /// Makes the HCAs take annotations. This must come before any driver starts.
    pub fn diagnose(&mut self, Diagnostics { check, adversary }: &Diagnostics) {
        for (index, env) in self.envs.iter_mut().enumerate() {
            env.diagnose(check.is_some(), adversary.for_hca(index));
        }
        if let Some(ignored) = check {
            self.diagnosis.check(ignored);
        }
        self.has_urgent_annotations = check.is_some() || adversary.is_on();
        self.arbiter.interleaves = adversary.has(Awkwardness::Interleave);
    }

    /// Returns what the checker has found, if it runs.
    pub fn findings(&self) -> Option<&Findings> {
        self.diagnosis.findings()
    }

    /// Looks for QPs and doorbells that are stuck. The owner calls this a few times a second.
    pub fn watch(&mut self, now: Time) {
        for (hca, env) in self.network.hcas.iter_mut().zip(&self.envs) {
            hca.audit_doorbells(env, now);
        }
        self.diagnosis.watch(&Hcas { hcas: &mut self.network.hcas, envs: &self.envs, now });
        self.collect_error_logs(now);
    }

    /// Says what each QP of each process waits for, and which CQs hold CQEs.
    pub fn waits(&mut self, now: Time) -> Vec<Report> {
        let hcas = Hcas { hcas: &mut self.network.hcas, envs: &self.envs, now };
        self.diagnosis.waits(&hcas).into_iter().map(|wait| self.complete(now, wait)).collect()
    }

    #[cold]
    pub(super) fn collect_if_due(&mut self, now: Time) {
        let has_entries = self.envs.iter().any(|env| env.error_log().has_entries());
        if has_entries || self.diagnosis.next_deadline().is_some_and(|due| due <= now) {
            self.collect_error_logs(now);
        }
    }
}
