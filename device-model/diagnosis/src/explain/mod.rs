//! Explanations that need more than one HCA knows: refused verbs, and QPs that wait.

mod refusals;
mod waits;

use std::sync::Arc;

use vhca_hca::{LogEntry, PeerQuery, StrictRule};

pub use self::waits::Wait;
pub(crate) use self::{
    refusals::Refusals,
    waits::{Stalls, list_waits},
};
use crate::guest::Process;

/// An error, or a breach of the hardware manual, with the process that it concerns.
pub struct Explanation {
    /// The index of the HCA.
    pub hca: usize,
    /// For a breach, the rule that was broken.
    pub rule: Option<StrictRule>,
    /// The process, unless that is the kernel or is not known.
    pub process: Option<Arc<Process>>,
    /// The object or the call that it is about.
    pub object: String,
    /// What happened, and why.
    pub text: String,
    /// If the cause lies with the responder or the network, what to ask for the end of the sentence.
    pub peer: Option<PeerQuery>,
}

impl Explanation {
    pub(crate) fn new(
        hca: usize,
        process: Option<Arc<Process>>,
        object: String,
        text: String,
    ) -> Self {
        Self { hca, rule: None, process, object, text, peer: None }
    }

    pub(crate) fn of(hca: usize, process: Option<Arc<Process>>, entry: LogEntry) -> Self {
        let LogEntry { rule, object, text, peer, .. } = entry;
        Self { hca, rule, process, object: object.to_string(), text, peer }
    }
}
