//! The error log: one sentence for each thing that has gone wrong on an HCA.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    fmt,
};

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Lid, Mac, Mkey, Psn, QpNumber},
};
use vhca_wire::Gid;

use super::{event::Event, process_event::ProcessEvent};

/// The most entries that wait to be collected. Further ones are lost.
const MAX_ENTRIES: usize = 1 << 16;
/// The most causes of silent drops that are explained for one QP number.
const MAX_DROP_CAUSES: usize = 16;

/// What an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each is an object of the hardware manual, with its number")]
pub enum Object {
    Device,
    Register(usize),
    Command(&'static str),
    Uar(u32),
    IcmChunk(&'static str, u32),
    Mkey(u32),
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
            Self::Uar(index) => write!(to, "UAR {index}"),
            Self::IcmChunk(table, number) => write!(to, "{table} ICM chunk {number}"),
            Self::Mkey(index) => write!(to, "mkey {index:#x}xx"),
            Self::Cq(number) => write!(to, "CQ {number}"),
            Self::Srq(number) => write!(to, "SRQ {number}"),
            Self::Qp(number) => write!(to, "QP {number}"),
        }
    }
}

/// A rule of the hardware manual that `--strict` holds a driver to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrictRule {
    /// A reserved field is not zero.
    ReservedBits,
    /// A register is accessed with the wrong offset, size or value, or at the wrong time.
    BadRegister,
    /// A doorbell is of no known kind, has the wrong count, or is for a queue of another UAR.
    BadDoorbell,
    /// A doorbell has rung on a parked UAR, and no write to `WAKE` has followed.
    MissedWake,
    /// A producer index is past the size of its queue.
    DoorbellOverrun,
    /// An object is destroyed while others use it.
    DestroyedInUse,
    /// The device is left to use memory that is not, or is no longer, mapped for DMA.
    StaleDma,
    /// An MTT changes while its object exists.
    TableChanged,
    /// Software writes to ICM.
    ContextWritten,
    /// The driver lets go of a device that still has objects.
    ObjectsLeft,
}

impl StrictRule {
    /// Returns the name that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReservedBits => "reserved-bits",
            Self::BadRegister => "bad-register",
            Self::BadDoorbell => "bad-doorbell",
            Self::MissedWake => "missed-wake",
            Self::DoorbellOverrun => "doorbell-overrun",
            Self::DestroyedInUse => "destroyed-in-use",
            Self::StaleDma => "stale-dma",
            Self::TableChanged => "table-changed",
            Self::ContextWritten => "context-written",
            Self::ObjectsLeft => "objects-left",
        }
    }
}

/// An error, or a breach of the hardware manual.
#[derive(Clone, Debug)]
pub struct LogEntry {
    /// For a breach, the rule that was broken.
    pub rule: Option<StrictRule>,
    /// What the entry is about.
    pub object: Object,
    /// What happened, and why.
    pub text: String,
    /// If the cause lies with the responder, what to ask it for the end of the sentence.
    pub peer: Option<PeerQuery>,
    /// The WR that has failed.
    pub request: Option<WrIndex>,
    /// For a packet that was dropped, the LID and QP that had sent it.
    pub sender: Option<(Lid, QpNumber)>,
}

impl LogEntry {
    /// Returns an error of which nothing more is known.
    pub fn new(object: Object, text: String) -> Self {
        Self { rule: None, object, text, peer: None, request: None, sender: None }
    }
}

/// A WR of a QP, by its running index in its queue.
#[derive(Clone, Copy, Debug)]
pub enum WrIndex {
    /// A WR of the send queue.
    Send(u32),
    /// A WR of the receive queue or the SRQ.
    Recv(u32),
}

/// What waits in an [`ErrorLog`]. The two kinds share a queue, since their order matters.
#[derive(Debug)]
pub enum LogItem {
    /// An error or a breach.
    Entry(LogEntry),
    /// What helps to explain errors.
    Process(ProcessEvent),
}

/// A failed request, described so that its responder can say why it failed. No NAK carries that.
#[derive(Clone, Copy, Debug)]
pub struct PeerQuery {
    /// The requester's LID and QP.
    pub from: (Lid, QpNumber),
    /// The responder's LID and QP.
    pub to: (Lid, QpNumber),
    /// On InfiniBand, the responder's GID if the requests have a GRH.
    pub gid: Option<Gid>,
    /// On Ethernet, the address to which the requester sends.
    pub mac: Option<Mac>,
    /// The number of the requester's port.
    pub port: u8,
    /// The oldest PSN with no response.
    pub psn: Psn,
    /// The payload bytes of the longest packet of the request, or of its response.
    pub longest_payload: u32,
    /// Whether the responder sent a NAK. If not, it sent nothing.
    pub was_refused: bool,
}

/// The entries of one HCA until its fabric collects them, and the causes that explain them.
#[derive(Default)]
pub struct ErrorLog {
    has_entries: Cell<bool>,
    entries: RefCell<Vec<LogItem>>,
    /// The latest [`Event::QpCause`] of each QP.
    causes: RefCell<HashMap<QpNumber, (Option<CqeStatus>, String)>>,
    /// The QPs that have had an error since they were last renewed.
    failed: RefCell<HashSet<QpNumber>>,
    /// The latest [`Event::MkeyMissing`] of each QP.
    missing_mkeys: RefCell<HashMap<QpNumber, Mkey>>,
    /// The causes of silent drops that have been explained for each QP since it was last renewed.
    drop_causes: RefCell<HashMap<QpNumber, Vec<String>>>,
    /// The latest [`Event::DmaFailed`].
    failed_dma: Cell<Option<(String, bool)>>,
}

impl ErrorLog {
    /// Returns whether there is anything to collect.
    #[inline]
    pub fn has_entries(&self) -> bool {
        self.has_entries.get()
    }

    /// Takes the entries that have been added since the last call.
    pub fn take_entries(&self) -> Vec<LogItem> {
        self.has_entries.set(false);
        self.entries.take()
    }

    /// Returns whether the latest error of this QP number belongs to the QP that has it now.
    pub fn has_failed(&self, qp: QpNumber) -> bool {
        self.failed.borrow().contains(&qp)
    }

    /// Adds a breach of the hardware manual.
    pub fn add_breach(&self, rule: StrictRule, object: Object, text: String) {
        self.add(LogItem::Entry(LogEntry { rule: Some(rule), ..LogEntry::new(object, text) }));
    }

    /// Returns the lkey or rkey that a QP has last used in vain, since the device did not have it.
    pub fn missing_mkey(&self, qp: QpNumber) -> Option<Mkey> {
        self.missing_mkeys.borrow().get(&qp).copied()
    }

    /// Returns whether a silent drop with this cause has yet to be explained for a QP, once.
    pub(crate) fn is_new(&self, qp: QpNumber, cause: &str) -> bool {
        let mut by_qp = self.drop_causes.borrow_mut();
        // A peer can name any of 2^24 QPs that do not exist.
        if by_qp.len() >= 2 * MAX_ENTRIES && !by_qp.contains_key(&qp) {
            return false;
        }
        let causes = by_qp.entry(qp).or_default();
        let is_new = causes.len() < MAX_DROP_CAUSES && !causes.iter().any(|known| known == cause);
        causes.extend(is_new.then(|| cause.into()));
        is_new
    }

    #[inline(always)]
    pub(super) fn record(&self, event: &Event<'_>) {
        match *event {
            Event::Error { object, text, peer, request } => {
                if let Object::Qp(qp) = object {
                    self.failed.borrow_mut().insert(QpNumber(qp));
                }
                let entry = LogEntry::new(object, text.into());
                self.add(LogItem::Entry(LogEntry { peer: peer.copied(), request, ..entry }));
            }
            Event::SilentDrop { qp, text, sender } => {
                let entry = LogEntry::new(Object::Qp(qp.0), text.into());
                self.add(LogItem::Entry(LogEntry { sender: sender.copied(), ..entry }));
            }
            Event::MkeyMissing { qp, mkey } => _ = self.missing_mkeys.borrow_mut().insert(qp, mkey),
            Event::Process(event) => self.add(LogItem::Process(event.clone())),
            Event::QpCause { qp, status, text } => {
                self.causes.borrow_mut().insert(qp, (status, text.into()));
            }
            Event::QpRenewed(qp) => {
                self.causes.borrow_mut().remove(&qp);
                self.failed.borrow_mut().remove(&qp);
                self.missing_mkeys.borrow_mut().remove(&qp);
                self.drop_causes.borrow_mut().remove(&qp);
            }
            Event::DmaFailed { text, is_injected } => {
                self.failed_dma.set(Some((text.into(), is_injected)));
            }
            _ => {}
        }
    }

    /// Returns the cause that was noted for a QP, if it was noted with this `status`.
    pub(crate) fn cause(&self, qp: QpNumber, status: Option<CqeStatus>) -> Option<String> {
        self.causes.borrow().get(&qp).filter(|cause| cause.0 == status).map(|cause| cause.1.clone())
    }

    /// Takes the description of the latest DMA that failed, and whether a fault rule failed it.
    pub(crate) fn take_failed_dma(&self) -> Option<(String, bool)> {
        self.failed_dma.take()
    }

    fn add(&self, entry: LogItem) {
        let mut entries = self.entries.borrow_mut();
        if entries.len() < MAX_ENTRIES {
            entries.push(entry);
        }
        self.has_entries.set(true);
    }
}
