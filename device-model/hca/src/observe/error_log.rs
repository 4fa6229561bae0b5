//! What has gone wrong on an HCA, each in a sentence.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    fmt,
};

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Lid, Psn, QpNumber},
};

use crate::strict::StrictRule;

/// The most incidents that wait to be collected. More are lost, if nobody collects them.
const MAX_NEWS: usize = 1 << 16;

/// What an incident is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each is an object of the hardware manual, with its number")]
pub enum Object {
    Device,
    Register(usize),
    Command(&'static str),
    Page(u32),
    Chunk(&'static str, u32),
    Key(u32),
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

impl fmt::Display for Object {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Device => write!(to, "the device"),
            Self::Register(offset) => write!(to, "register {offset:#x}"),
            Self::Command(name) => write!(to, "command {name}"),
            Self::Page(number) => write!(to, "doorbell page {number}"),
            Self::Chunk(table, number) => write!(to, "{table} chunk {number}"),
            Self::Key(index) => write!(to, "key {index:#x}xx"),
            Self::Cq(number) => write!(to, "CQ {number}"),
            Self::Srq(number) => write!(to, "SRQ {number}"),
            Self::Qp(number) => write!(to, "QP {number}"),
        }
    }
}

/// An error, or a breach of the hardware manual.
#[derive(Clone, Debug)]
pub struct LogEntry {
    /// For a breach, its rule.
    pub rule: Option<StrictRule>,
    /// What it is about.
    pub object: Object,
    /// What happened, and why.
    pub text: String,
    /// If the cause lies with the peer, whom to ask for the end of the sentence.
    pub question: Option<PeerQuery>,
}

/// What a requester would like to know from its responder.
#[derive(Clone, Copy, Debug)]
pub struct PeerQuery {
    /// The requester's port and QP.
    pub from: (Lid, QpNumber),
    /// The responder's.
    pub to: (Lid, QpNumber),
    /// The requester's port, by its number.
    pub port: u8,
    /// The oldest packet with no response.
    pub psn: Psn,
    /// The payload bytes of the longest packet of the request, or of its response.
    pub longest_payload: u32,
    /// The responder sent a NAK, rather than nothing.
    pub was_refused: bool,
}

/// An HCA's incidents, until its fabric collects them.
#[derive(Default)]
pub struct ErrorLog {
    has_news: Cell<bool>,
    news: RefCell<Vec<LogEntry>>,
    /// Why a QP is about to fail, with the status of the send that is to blame, if one is.
    causes: RefCell<HashMap<QpNumber, (Option<CqeStatus>, String)>>,
    /// The QPs that have had an error since their last reset. Their numbers are used again.
    failed: RefCell<HashSet<QpNumber>>,
    /// The last DMA that failed, and whether a fault rule made it.
    failed_dma: Cell<Option<(String, bool)>>,
}

impl ErrorLog {
    /// Whether there is anything to collect.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.get()
    }

    /// The incidents since the last call.
    pub fn take_news(&self) -> Vec<LogEntry> {
        self.has_news.set(false);
        self.news.take()
    }

    /// Whether the latest error of this QP number is one of the QP that has it now.
    pub fn has_failed(&self, qp: QpNumber) -> bool {
        self.failed.borrow().contains(&qp)
    }

    pub(crate) fn add(&self, incident: LogEntry) {
        if let (None, Object::Qp(qp)) = (incident.rule, incident.object) {
            self.failed.borrow_mut().insert(QpNumber(qp));
        }
        let mut news = self.news.borrow_mut();
        if news.len() < MAX_NEWS {
            news.push(incident);
        }
        self.has_news.set(true);
    }

    pub(crate) fn error(&self, object: Object, text: String) {
        self.add(LogEntry { rule: None, object, text, question: None });
    }

    pub(crate) fn note_cause(&self, qp: QpNumber, status: Option<CqeStatus>, cause: String) {
        self.causes.borrow_mut().insert(qp, (status, cause));
    }

    pub(crate) fn cause(&self, qp: QpNumber, status: Option<CqeStatus>) -> Option<String> {
        self.causes.borrow().get(&qp).filter(|cause| cause.0 == status).map(|cause| cause.1.clone())
    }

    pub(crate) fn forget_cause(&self, qp: QpNumber) {
        self.causes.borrow_mut().remove(&qp);
        self.failed.borrow_mut().remove(&qp);
    }

    pub(crate) fn note_failed_dma(&self, cause: String, is_injected: bool) {
        self.failed_dma.set(Some((cause, is_injected)));
    }

    pub(crate) fn take_failed_dma(&self) -> Option<(String, bool)> {
        self.failed_dma.take()
    }
}
