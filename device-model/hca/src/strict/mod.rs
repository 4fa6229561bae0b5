//! `--strict`: an observer that holds a driver to the hardware manual.
//!
//! A breach goes to the error log, and changes nothing in the device.

mod objects;
mod shadow;

use vhca_abi::command::{Opcode, Status};

use self::{
    objects::{Objects, destroys_object, parse},
    shadow::ShadowIcm,
};
use crate::observe::{Detail, Event, Observer, View};

/// The checks, and what they remember from `START` until the driver lets go of the device.
#[derive(Default)]
pub struct Strict {
    objects: Objects,
    shadow: ShadowIcm,
    /// Whether a fault rule has kept the driver from destroying its objects.
    is_excused: bool,
}

impl Observer for Strict {
    fn detail(&self) -> Detail {
        Detail::Coarse
    }

    fn observe(&mut self, event: Event<'_>, view: &View<'_>) {
        match event {
            Event::Breach { rule, object, text } => view.log.add_breach(rule, object, text.into()),
            Event::CommandDone { opcode, body, status, is_injected: true } => {
                self.is_excused |= status == Status::PENDING || destroys_object(opcode, body);
            }
            Event::CommandDone { opcode, body, status, is_injected: false } => {
                self.objects.follow_command(view, opcode, body, status);
                match (opcode, status) {
                    (Opcode::LEND_CHUNK, Status::OK) => self.shadow.map(view, parse(body)),
                    (Opcode::RECLAIM_CHUNK, Status::OK) => self.shadow.unmap(view, parse(body)),
                    _ => {}
                }
            }
            Event::IcmRead { address, bytes } => self.shadow.check(view, address, bytes),
            Event::IcmWrite { address, context } => self.shadow.write(view, address, context),
            Event::Audit => self.audit(view),
            Event::Teardown(how) => self.check_teardown(view, how),
            Event::Started | Event::DriverGone => *self = Self::default(),
            _ => {}
        }
    }
}

impl Strict {
    /// Looks for breaches that no access of the device has met yet.
    fn audit(&mut self, view: &View<'_>) {
        self.shadow.check_all(view);
        self.objects.check_mtts(view);
    }

    fn check_teardown(&mut self, view: &View<'_>, how: &str) {
        self.audit(view);
        if !self.is_excused {
            self.objects.report_left(view, how);
        }
        *self = Self::default();
    }
}
