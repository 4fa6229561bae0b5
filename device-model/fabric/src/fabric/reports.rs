//! The HCAs' error logs, collected, and completed with what only the fabric knows.

use std::{collections::VecDeque, fmt};

use serde::Serialize;
use serde_json::Value;
use vhca_abi::{annotation::ObjectKind, ids::QpNumber};
use vhca_diagnosis::{Explanation, Hcas, Process};
use vhca_hca::{Event, Object, Time};

use super::Fabric;
use crate::observe::inspect::{Query, inspect};

/// Of errors the latest are kept, and of breaches the first, which tend to cause the others.
const KEPT: usize = 1000;
/// A driver that is badly wrong must not fill the terminal.
const LOGGED_BREACHES: u64 = 20;

/// An error, or a breach of the hardware manual. The field names are those of `vhca inspect`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The time, by the device's clock.
    pub seconds: f64,
    /// The HCA's name.
    pub hca: String,
    /// For a breach, its rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'static str>,
    /// The process that it concerns, unless that is the kernel or is not known.
    #[serde(flatten)]
    pub process: Option<Process>,
    /// The object or the call that the report is about.
    pub object: String,
    /// What happened, and why.
    pub text: String,
}

/// The errors and breaches of a fabric.
#[derive(Default)]
pub struct Reports {
    /// The latest errors.
    pub errors: VecDeque<Report>,
    /// The first breaches.
    pub breaches: Vec<Report>,
    /// The breaches in all.
    pub breach_count: u64,
}

impl Fabric {
    /// Returns the errors and breaches up to the last pass.
    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    /// Looks for breaches that no access has met yet, and reports all that has been kept back.
    pub fn audit(&mut self, now: Time) {
        self.network.hcas.iter().zip(&self.envs).for_each(|(hca, env)| hca.audit(env));
        self.collect_error_logs(now);
        self.diagnosis.flush();
        self.collect_error_logs(now);
    }

    /// Answers a query about the HCA of this name, or the first. A failure comes with its cause.
    pub fn inspect(&self, name: Option<&str>, query: Query) -> Result<Value, String> {
        let index = name
            .map_or(Ok(0), |name| self.network.find_hca(name))
            .map_err(|error| error.to_string())?;
        let hca = self.network.hcas.get(index).ok_or("this process runs no HCA")?;
        let name = &hca.node().name;
        let mut answer = inspect(hca, &self.envs[index], query)
            .map_err(|problem| format!("{name}: {problem}"))?;
        self.add_owners(index, query, &mut answer);
        let has_failed = answer.get("failed") == Some(&true.into())
            || answer.get("state").is_some_and(|state| state == "ERROR" || state == "SQE");
        if let Some(qp) = answer.get("qp").and_then(Value::as_u64).filter(|_| has_failed) {
            let object = Object::Qp(qp as u32).to_string();
            let report = self
                .reports
                .errors
                .iter()
                .rfind(|report| (&report.hca, &report.object) == (name, &object))
                .filter(|_| self.envs[index].error_log().has_failed(QpNumber(qp as u32)));
            answer["cause"] = report
                .map_or(
                    "software moved the QP to the error state, or it failed long ago",
                    |report| &report.text,
                )
                .into();
        }
        Ok(answer)
    }

    #[cold]
    pub(crate) fn collect_error_logs(&mut self, now: Time) {
        self.report_losses();
        self.diagnosis.collect(&mut Hcas { hcas: &mut self.network.hcas, envs: &self.envs, now });
        for explanation in self.diagnosis.take_explanations() {
            let index = explanation.hca;
            let report = self.complete(now, explanation);
            self.reports.breach_count += u64::from(report.rule.is_some());
            let is_fatal = report.object == Object::Device.to_string();
            match report.rule {
                Some(_) if self.reports.breach_count > LOGGED_BREACHES => {}
                rule if rule.is_some() || is_fatal => tracing::error!("{}: {report}", report.hca),
                _ => tracing::info!("{}: {report}", report.hca),
            }
            self.envs[index].emit(Event::Note(&report.to_string()));
            self.reports.keep(report);
        }
    }

    /// Ends an explanation's sentence with what the responder and the network know.
    pub(super) fn complete(&mut self, now: Time, explanation: Explanation) -> Report {
        let Explanation { hca, rule, process, object, mut text, peer } = explanation;
        if let Some(question) = peer {
            text = format!("{text}: {}", self.blame(hca, &question));
            if let Some(responder) =
                self.responder_of(hca, &question).filter(|_| question.was_refused)
            {
                let hcas = Hcas { hcas: &mut self.network.hcas, envs: &self.envs, now };
                self.diagnosis.add_key_history(&hcas, responder, question.to.1, &mut text);
            }
        }
        Report {
            seconds: now.since(Time::default()).as_micros() as f64 / 1e6,
            hca: self.network.hcas[hca].node().name.clone(),
            rule: rule.map(|rule| rule.name()),
            process: process.as_deref().cloned(),
            object,
            text,
        }
    }

    /// Adds the process and its pid to each object in the answer to `query`.
    fn add_owners(&self, hca: usize, query: Query, answer: &mut Value) {
        let objects = match answer {
            Value::Array(objects) => objects.as_mut_slice(),
            object => std::slice::from_mut(object),
        };
        for object in objects {
            let owner = |kind, number| self.diagnosis.owner(hca, kind, number);
            let numbered = |kind, field| owner(kind, object[field].as_u64()? as u32);
            let process = match query {
                Query::Qp(_) => numbered(ObjectKind::QP, "qp"),
                Query::Cq(_) => numbered(ObjectKind::CQ, "cq"),
                Query::Srq(_) => numbered(ObjectKind::SRQ, "srq"),
                Query::Key(_) => {
                    let digits = object["key"].as_str().and_then(|key| key.strip_prefix("0x"));
                    digits.and_then(|it| u32::from_str_radix(it, 16).ok()).and_then(|key| {
                        owner(ObjectKind::MR, key).or(owner(ObjectKind::MW, key & !0xff))
                    })
                }
                _ => return,
            };
            object["process"] = process.map(|process| process.name.as_str()).into();
            object["pid"] = process.map(|process| process.pid).into();
        }
    }
}

/// The line that `--explain` prints after the HCA's name.
impl fmt::Display for Report {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rule.iter().try_for_each(|rule| write!(to, "strict rule {rule}: "))?;
        self.process.iter().try_for_each(|process| write!(to, "{process}: "))?;
        write!(to, "{}: {}", self.object, self.text)
    }
}

impl Reports {
    fn keep(&mut self, report: Report) {
        if report.rule.is_none() {
            self.errors.drain(..self.errors.len().saturating_sub(KEPT - 1));
            self.errors.push_back(report);
        } else if self.breaches.len() < KEPT {
            self.breaches.push(report);
        }
    }
}
