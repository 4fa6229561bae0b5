//! What happened in runs: the devices' counters and the simulation's own, by name.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;
use vhca_abi::{cqe::Cqe, qp::Transport, wqe::SendOpcode};
use vhca_hca::Counters;
use zerocopy::IntoBytes;

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    counts: BTreeMap<String, u64>,
    /// A hash of every CQE, with its timestamp.
    history: u64,
}

pub fn work_name(transport: Transport, opcode: SendOpcode) -> String {
    format!("{} {}", transport.name().unwrap(), opcode.name().unwrap())
}

impl Tally {
    pub fn get(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    pub fn add(&mut self, name: &str, amount: u64) {
        *self.counts.entry(name.into()).or_default() += amount;
    }

    pub fn add_counters(&mut self, counters: &Counters) {
        self.add_tree("", &serde_json::to_value(counters).unwrap());
    }

    pub fn record(&mut self, cqe: &Cqe) {
        let mut hasher = DefaultHasher::new();
        (self.history, cqe.as_bytes()).hash(&mut hasher);
        self.history = hasher.finish();
    }

    pub fn merge(&mut self, other: Self) {
        other.counts.iter().for_each(|(name, &count)| self.add(name, count));
        self.history ^= other.history;
    }

    fn add_tree(&mut self, path: &str, tree: &Value) {
        match tree.as_object() {
            Some(fields) => fields
                .iter()
                .for_each(|(name, tree)| self.add_tree(&format!("{path}.{name}"), tree)),
            None => self.add(&path[1..], tree.as_u64().unwrap()),
        }
    }
}
