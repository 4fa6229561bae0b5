//! Doorbell pages.

use std::{cell::RefCell, rc::Rc};

use vhca_abi::{
    command::{OpenPage, Status},
    doorbell::Doorbell,
    ids::{PdNumber, UarIndex},
    limits::PAGE_BYTES,
    ring::{DeviceGone, DoorbellWriter},
};

use crate::{Memory, Sim, driver::WakeRegister};

/// A doorbell page, with a protection domain of its own.
#[derive(Clone)]
pub struct Context {
    /// Its node.
    pub node: usize,
    /// Its page.
    pub uar: UarIndex,
    /// Its status page.
    pub status: Memory,
    /// Whether its new QPs may register memory, as a kernel client's do.
    pub privileged: bool,
    pub(crate) writer: Rc<RefCell<DoorbellWriter<Memory>>>,
    pub(crate) wake: WakeRegister,
}

impl Context {
    /// Its protection domain.
    pub fn pd(&self) -> PdNumber {
        PdNumber(self.uar.0)
    }

    /// Rings `doorbell`, after writing any `blueflame` words. The UAR must have room.
    pub fn ring(&self, doorbell: Doorbell, blueflame: &[u64]) -> Result<(), DeviceGone> {
        self.writer.borrow_mut().push(doorbell, blueflame)
    }

    /// The UAR, if a doorbell has written the wake register since the last call.
    pub fn take_wake(&self) -> Option<UarIndex> {
        self.wake.take()
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        (self.node, self.uar) == (other.node, other.uar)
    }
}

impl Sim {
    /// Opens a doorbell page.
    pub fn open(&mut self, node: usize) -> Result<Context, Status> {
        let (page, wake) = self.new_page(node);
        let status = self.machine(node).contiguous(PAGE_BYTES);
        self.command(node, &OpenPage { status: status.address(), page, reserved: 0 })?;
        let writer =
            DoorbellWriter::new(page, self.machine(node).uar(page), wake.0.clone(), status.clone());
        let writer = Rc::new(RefCell::new(writer));
        Ok(Context { node, uar: page, status, privileged: false, writer, wake })
    }

    /// Rings any doorbell.
    pub fn ring_doorbell(
        &mut self,
        context: &Context,
        doorbell: Doorbell,
    ) -> Result<(), DeviceGone> {
        self.make_room(context);
        context.writer.borrow_mut().ring(doorbell)
    }

    /// A writer would spin on a full ring, and here the device has no thread of its own.
    pub(crate) fn make_room(&mut self, context: &Context) {
        if !context.writer.borrow_mut().has_room() {
            self.step();
        }
    }
}
