//! Holding a driver to the hardware manual. A breach is reported, and changes nothing.

mod objects;
mod shadow;

use std::cell::RefCell;

use self::{objects::Objects, shadow::Shadow};
use crate::{
    bus::{Bus, aside},
    observe::error_log::{LogEntry, Object},
};

/// A rule of the hardware manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrictRule {
    /// A reserved field is not zero.
    ReservedBits,
    /// A register is accessed with the wrong offset, size or value, or at the wrong time.
    BadRegister,
    /// A doorbell is of no known kind, or is for another page's queue.
    BadDoorbell,
    /// A doorbell or a count of receives is past its queue's room.
    DoorbellOverrun,
    /// An object is destroyed while others use it.
    DestroyedInUse,
    /// The device is left to use memory that is not, or is no longer, mapped for it.
    StaleDma,
    /// A translation table changes while its object exists.
    TableChanged,
    /// Software writes to context memory that it has lent.
    ContextWritten,
    /// The driver lets go of a device that still has objects.
    ObjectsLeft,
}

impl StrictRule {
    /// What reports call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ReservedBits => "reserved-bits",
            Self::BadRegister => "bad-register",
            Self::BadDoorbell => "bad-doorbell",
            Self::DoorbellOverrun => "doorbell-overrun",
            Self::DestroyedInUse => "destroyed-in-use",
            Self::StaleDma => "stale-dma",
            Self::TableChanged => "table-changed",
            Self::ContextWritten => "context-written",
            Self::ObjectsLeft => "objects-left",
        }
    }
}

/// What the checks remember, from `START` to a reset.
#[derive(Default)]
pub(crate) struct Strict {
    pub(crate) objects: Objects,
    pub(crate) shadow: Shadow,
    /// A fault rule has kept the driver from cleaning up.
    pub(crate) is_excused: bool,
}

impl Bus {
    /// Checks the driver from its next start on.
    pub fn make_strict(&mut self) {
        self.strict = Some(Box::new(RefCell::default()));
    }

    pub(crate) fn with_strict(&self, check: impl FnOnce(&mut Strict)) {
        if let Some(strict) = &self.strict {
            aside(|| check(&mut strict.borrow_mut()));
        }
    }

    /// Reports a breach, if the driver is being checked.
    #[cold]
    pub(crate) fn breach(&self, rule: StrictRule, object: Object, text: impl FnOnce() -> String) {
        if self.strict.is_some() {
            self.journal.add(LogEntry { rule: Some(rule), object, text: text(), question: None });
        }
    }

    /// Looks for breaches that no access has met yet.
    pub(crate) fn audit(&self) {
        self.with_strict(|strict| {
            strict.shadow.check_all(self);
            strict.objects.check_tables(self);
        });
    }

    /// The driver is gone, with no chance to clean up.
    pub(crate) fn forget_driver(&self) {
        self.with_strict(|strict| *strict = Strict::default());
    }

    /// The driver is letting go of a running device, in the way that `how` says.
    pub(crate) fn check_teardown(&self, how: &str) {
        self.audit();
        self.with_strict(|strict| {
            let strict = std::mem::take(strict);
            if !strict.is_excused {
                strict.objects.report_left(self, how);
            }
        });
    }
}
