//! Device contexts.

use std::{cell::RefCell, rc::Rc};

use vhca_abi::{
    command::{OpenPage, Status},
    doorbell::{Doorbell, PageState, STATE_WORD},
    ids::{PdNumber, UarIndex},
    limits::PAGE_BYTES,
    queue::{LatePosts, Uar},
    ring::{DeviceGone, DoorbellWriter, Words},
};

use crate::{
    driver::{Sim, WakeRegister},
    machine::Memory,
};

/// A device context: a UAR, with a PD of its own.
#[derive(Clone)]
pub struct Context {
    /// The node.
    pub node: usize,
    /// The UAR.
    pub uar: UarIndex,
    /// The UAR's status page.
    pub status: Memory,
    /// Whether this is a kernel client: its new QPs may register memory, and can be drained.
    pub privileged: bool,
    writer: Rc<RefCell<DoorbellWriter<Memory>>>,
    wake: WakeRegister,
}

impl Context {
    /// The context's PD.
    pub fn pd(&self) -> PdNumber {
        PdNumber(self.uar.0)
    }

    /// The UAR, if a doorbell has written the wake register since the last call.
    pub fn take_wake(&self) -> Option<UarIndex> {
        self.wake.take()
    }
}

impl Uar for Context {
    #[inline]
    fn is_dead(&self) -> bool {
        self.status.load(STATE_WORD) == PageState::DEAD.0
    }

    fn late_posts(&self) -> LatePosts {
        if self.privileged { LatePosts::Flush } else { LatePosts::Refuse }
    }

    #[inline]
    fn ring(&self, doorbell: Doorbell, blueflame: &[u64]) -> Result<(), DeviceGone> {
        self.writer.borrow_mut().push(doorbell, blueflame)
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        (self.node, self.uar) == (other.node, other.uar)
    }
}

impl Sim {
    /// Opens a context.
    pub fn open(&mut self, node: usize) -> Result<Context, Status> {
        let (uar, wake) = self.new_uar(node);
        let status = self.machine(node).contiguous(PAGE_BYTES);
        self.command(node, &OpenPage { status: status.address(), page: uar, reserved: 0 })?;
        let writer =
            DoorbellWriter::new(uar, self.machine(node).uar(uar), wake.0.clone(), status.clone());
        let writer = Rc::new(RefCell::new(writer));
        Ok(Context { node, uar, status, privileged: false, writer, wake })
    }

    /// Rings any doorbell.
    pub fn ring_doorbell(
        &mut self,
        context: &Context,
        doorbell: Doorbell,
    ) -> Result<(), DeviceGone> {
        self.make_room(context);
        context.ring(doorbell, &[])
    }

    /// Lets the device empty a full UAR. A writer would spin for ever, as the device has no thread.
    pub(crate) fn make_room(&mut self, context: &Context) {
        if !context.writer.borrow_mut().has_room() {
            self.step();
        }
    }
}
