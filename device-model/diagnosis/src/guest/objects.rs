//! Verbs objects, as their processes name them.

use std::{fmt, ops::Range};

use vhca_abi::annotation::{Annotation, ObjectKind};
use vhca_hca::Time;

use super::stack::Stack;

/// The most objects that a sentence names.
const NAMED: usize = 8;

/// A kind of object, and its number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ObjectId {
    kind: u8,
    pub(crate) number: u32,
}

impl ObjectId {
    pub(crate) fn new(kind: ObjectKind, number: u32) -> Self {
        Self { kind: kind.0, number }
    }

    pub(crate) fn of(annotation: &Annotation) -> Self {
        Self::new(annotation.object, annotation.number)
    }

    pub(crate) fn kind(self) -> ObjectKind {
        ObjectKind(self.kind)
    }

    /// Returns whether the number is the device's. The others are handles of one context.
    pub(super) fn is_device_wide(self) -> bool {
        use ObjectKind as K;
        matches!(self.kind(), K::MR | K::MW | K::CQ | K::QP | K::SRQ)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind().name().unwrap_or("object");
        match self.kind() {
            ObjectKind::MR | ObjectKind::MW => write!(to, "{kind} {:#x}", self.number),
            _ => write!(to, "{kind} {}", self.number),
        }
    }
}

/// What a process has said about an object that it has created.
pub(crate) struct Origin {
    pub(crate) stack: Stack,
    /// The object's PD, its two CQs and its SRQ.
    pub(super) parents: [u32; 4],
    /// For an MR, the addresses whose pages the process has given up, each with the time of that.
    pub(crate) unmapped: Vec<(Range<u64>, Time)>,
}

impl Origin {
    pub(super) fn uses(&self, parent: ObjectId) -> bool {
        let [pd, send_cq, recv_cq, srq] = self.parents;
        match parent.kind() {
            ObjectKind::PD => pd == parent.number,
            ObjectKind::CQ => [send_cq, recv_cq].contains(&parent.number),
            ObjectKind::SRQ => srq == parent.number,
            _ => false,
        }
    }
}

/// Names the first few of `objects`, and counts the rest.
pub(crate) fn list_objects(objects: &[ObjectId]) -> String {
    let mut names: Vec<_> = objects.iter().take(NAMED).map(ObjectId::to_string).collect();
    names.extend((objects.len() > NAMED).then(|| format!("{} more", objects.len() - NAMED)));
    match names.split_last() {
        Some((last, first)) if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => names.concat(),
    }
}
