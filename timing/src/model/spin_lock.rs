//! A lock of the provider's, for which cores spin.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use super::{Core, Resource, clock::Mailbox, resource::Server};

pub(super) struct SpinLock {
    server: Rc<Server>,
    /// When the lock was taken, while a core has it.
    taken_at: Cell<Option<f64>>,
    /// The core in whose cache the lock's line is.
    home: Cell<Option<usize>>,
    spinners: RefCell<VecDeque<Rc<Mailbox<()>>>>,
}

impl SpinLock {
    pub(super) fn new(server: Rc<Server>) -> Rc<Self> {
        Rc::new(Self {
            server,
            taken_at: Cell::new(None),
            home: Cell::new(None),
            spinners: RefCell::default(),
        })
    }

    /// Takes the lock. The spinning cores compete for its line, so a move takes longer the more they are.
    pub(super) async fn acquire(&self, core: &mut Core) {
        core.pay().await;
        if self.taken_at.get().is_some() {
            let turn = Rc::default();
            self.spinners.borrow_mut().push_back(Rc::clone(&turn));
            turn.take(&core.world.clock).await;
        }
        self.taken_at.set(Some(core.now()));
        if self.home.replace(Some(core.id)).is_some_and(|home| home != core.id) {
            // A QP has its producer index in the lock's line, so its holder must win that twice.
            let moves = if self.server.resource == Resource::QpLock { 2.0 } else { 1.0 };
            let doublings = (2.0 + self.spinners.borrow().len() as f64).log2();
            core.debt += moves * doublings * f64::from(core.nic.card.profile.cpu.handoff_ns);
        }
    }

    pub(super) async fn release(&self, core: &mut Core) {
        core.pay().await;
        let held = self.taken_at.get().map_or(0.0, |since| core.now() - since);
        self.server.busy.set(self.server.busy.get() + held);
        match self.spinners.borrow_mut().pop_front() {
            Some(turn) => turn.send(&core.world.clock, core.now(), ()),
            None => self.taken_at.set(None),
        }
    }
}
