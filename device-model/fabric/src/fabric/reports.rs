//! The HCAs' error logs, collected, and completed with what only the fabric knows.

use std::collections::VecDeque;

use serde::Serialize;
use serde_json::Value;
use vhca_abi::{command::PortState, ids::QpNumber};
use vhca_hca::{Event, LogEntry, Object, PeerQuery, Time};

use super::Fabric;
use crate::{
    observe::inspect::{Query, inspect},
    topology::End,
};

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
    /// The object that the report is about.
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

    /// Looks for breaches that no access has met yet.
    pub fn audit(&mut self, now: Time) {
        self.network.hcas.iter().zip(&self.envs).for_each(|(hca, env)| hca.audit(env));
        self.collect_error_logs(now);
    }

    /// Answers a query about the HCA of this name, or the first. A failure comes with its cause.
    pub fn inspect(&self, name: Option<&str>, query: Query) -> Result<Value, String> {
        let index = name
            .map_or(Ok(0), |name| self.network.find_hca(name))
            .map_err(|error| error.to_string())?;
        let hca = self.network.hcas.get(index).ok_or("this process runs no HCA")?;
        let name = &hca.node().description;
        let mut answer = inspect(hca, &self.envs[index], query)
            .map_err(|problem| format!("{name}: {problem}"))?;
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
        for index in 0..self.envs.len() {
            for LogEntry { rule, object, mut text, peer } in
                self.envs[index].error_log().take_entries()
            {
                if let Some(question) = peer {
                    text = format!("{text}: {}", self.answer(index, &question));
                }
                let hca = self.network.hcas[index].node().description.clone();
                let line = format!(
                    "{}{object}: {text}",
                    rule.map(|rule| format!("strict rule {}: ", rule.name())).unwrap_or_default()
                );
                self.reports.breach_count += u64::from(rule.is_some());
                match (rule, object) {
                    (Some(_), _) if self.reports.breach_count > LOGGED_BREACHES => {}
                    (Some(_), _) | (_, Object::Device) => tracing::error!("{hca}: {line}"),
                    _ => tracing::info!("{hca}: {line}"),
                }
                self.envs[index].emit(Event::Note(&line));
                let seconds = now.since(Time::default()).as_micros() as f64 / 1e6;
                self.reports.keep(Report {
                    seconds,
                    hca,
                    rule: rule.map(|rule| rule.name()),
                    object: object.to_string(),
                    text,
                });
            }
        }
    }

    /// Names the netdev, at either end, that keeps a request or its answer from passing.
    fn blame_netdev(&self, from: End, question: &PeerQuery) -> Option<String> {
        let network = &self.network;
        let to = network
            .by_nickname
            .iter()
            .copied()
            .find(|&end| network.port(end).has_lid(question.to.0));
        [Some(from), to].into_iter().flatten().filter(|_| !question.was_refused).find_map(|end| {
            let netdev = network.port(end).netdev();
            let name = network.name_of(end);
            if !netdev.is_up {
                return Some(format!("the netdev of {name} is down, or missing"));
            }
            (netdev.mtu.bytes() < question.longest_payload).then(|| {
                format!(
                    "its packets have up to {} bytes of payload, and the active MTU of {name} is {}",
                    question.longest_payload,
                    netdev.mtu.bytes()
                )
            })
        })
    }

    /// Says why a request of HCA `index` was refused, or not answered.
    fn answer(&self, index: usize, question: &PeerQuery) -> String {
        let network = &self.network;
        let lid = question.to.0;
        let from = End { node: network.local[index], port: question.port };
        let mut ends = network.path(from, lid).flatten();
        let down = ends.find(|&end| network.port(end).state != PortState::ACTIVE);
        if let Some(cause) = self.blame_netdev(from, question) {
            return cause;
        }
        let is_closed = !network.is_ethernet() && self.hosts().is_empty();
        match (self.owner_of(lid), down.filter(|_| !question.was_refused)) {
            (None, _) if is_closed => "no HCA of a node has that LID".into(),
            (_, Some(end)) => format!("the link at {} is not active", network.name_of(end)),
            (None, _) => {
                "its side is not known, since it is another device, or on another host".into()
            }
            (Some(peer), _) => network.hcas[peer]
                .explain_to_peer(&self.envs[peer], question)
                .unwrap_or_else(|| {
                    if question.was_refused {
                        "it has since been reset"
                    } else {
                        "the packets or their answers were lost on the way"
                    }
                    .into()
                }),
        }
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
