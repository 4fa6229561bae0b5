//! A core of a host, on which a program posts and polls through the real queue layer.

use std::{cell::Cell, rc::Rc};

use vhca_abi::{
    command::DestroyKey,
    cqe::CqeStatus,
    ids::{Mkey, QpNumber},
    limits::{LINE_BYTES, PAGE_BYTES},
    memory::{Access, MTT_ENTRIES, PageRights},
    queue::{RecvQueue, SendQueue, SendRequest, WorkQueue},
    tags::TagOperation,
    wqe::Sge,
};
use vhca_hca::Activity;
use vhca_sim::{Completion, Cq, Memory, OdpMr, PAGE_SHIFT, Sim, TagList};

use super::{
    World,
    clock::{Clock, Mailbox},
    nic::{Job, Nic, Ring},
    resource::Server,
};
use crate::Error;

/// To pin a page, the kernel reads its entry in the page table, counts a reference, and writes its
/// address into the MTT.
const LINES_TO_PIN: usize = 3;

/// What the card has written, and a core can now see.
#[derive(Clone, Copy, Default)]
pub(crate) struct Notice {
    pub(crate) completions: u64,
    /// A peer's WRITE has landed: at this address if it has one packet, and otherwise this is zero.
    pub(crate) written: Option<u64>,
    /// A send queue has an ODP page fault.
    pub(crate) is_page_fault: bool,
}

/// How a core takes part.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Duty {
    /// The core polls its CQ.
    Polls,
    /// The core also polls the memory that peers write to.
    Watches,
    /// The core is no part of what is measured: it sees each CQE at once, and takes no time.
    Unseen,
}

pub(super) struct Inbox {
    duty: Duty,
    notices: Mailbox<Notice>,
    /// When the latest notice becomes visible. The CQ is in order, so no later one may pass it.
    last: Cell<f64>,
}

impl Inbox {
    pub(super) fn new(duty: Duty) -> Rc<Self> {
        Rc::new(Self { duty, notices: Mailbox::default(), last: Cell::new(0.0) })
    }

    /// Ends the core's wait, with nothing for it to poll.
    pub(super) fn wake(&self, clock: &Clock) {
        self.notices.send(clock, clock.now(), Notice::default());
    }

    pub(super) fn deliver(&self, clock: &Clock, time: f64, notice: Notice) {
        if notice.completions > 0
            || notice.is_page_fault
            || (self.duty == Duty::Watches && notice.written.is_some())
        {
            self.last.set(if self.duty == Duty::Unseen {
                clock.now()
            } else {
                time.max(self.last.get())
            });
            self.notices.send(clock, self.last.get(), notice);
        }
    }
}

/// A QP's send queue.
pub(crate) type Sender = SendQueue<Memory>;
/// A QP's receive queue.
pub(crate) type Receiver = RecvQueue<Memory>;

/// Where a request's data is.
#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    Inline(&'a [u8]),
    At(Sge),
}

pub(super) fn take_doorbell(sender: &mut Sender) -> Option<Ring> {
    sender.take_doorbell().map(|(doorbell, blueflame)| (doorbell, blueflame.to_vec()))
}

/// A core with a CQ. What it does adds to a debt of time, which it pays whenever it waits.
pub(crate) struct Core {
    pub(super) id: usize,
    pub(super) world: Rc<World>,
    pub(super) nic: Rc<Nic>,
    pub(super) cq: Cq,
    pub(super) inbox: Rc<Inbox>,
    pub(super) server: Rc<Server>,
    pub(super) debt: f64,
}

impl Core {
    /// Uses lines of memory that are not in this core's own cache.
    pub(crate) fn touch(&mut self, lines: usize) {
        self.debt += lines as f64 * f64::from(self.nic.card.profile.cpu.touch_ns);
    }

    /// Writes a WQE.
    pub(crate) fn post(
        &mut self,
        sender: &mut Sender,
        request: &SendRequest,
        data: Data<'_>,
    ) -> Result<(), Error> {
        self.debt += f64::from(self.nic.card.profile.cpu.wqe_ns);
        Ok(match data {
            Data::Inline([]) | Data::At(Sge { length: 0, .. }) => sender.post(request, &[]),
            Data::Inline(bytes) => sender.post_inline(request, [bytes].into_iter()),
            Data::At(sge) => sender.post(request, &[sge]),
        }?)
    }

    /// Announces the WQEs that have been written: one by MMIO, or several by a doorbell.
    pub(crate) async fn ring(&mut self, sender: &mut Sender) -> Result<(), Error> {
        self.write_doorbell(take_doorbell(sender)).await
    }

    pub(super) async fn write_doorbell(&mut self, doorbell: Option<Ring>) -> Result<(), Error> {
        let Some((doorbell, blueflame)) = doorbell else { return Ok(()) };
        let qp = QpNumber(doorbell.queue);
        let route = self.nic.route(qp)?;
        let card = self.nic.card;
        let lines = size_of_val(&blueflame[..]).div_ceil(LINE_BYTES) as u64;
        let traffic = card.config().pcie.mmio((lines == 0).into(), lines);
        let cpu = card.profile.cpu;
        self.debt += f64::from(cpu.post_ns);
        if let Some(uar) = &route.uar {
            uar.acquire(self).await;
        }
        self.debt += traffic.mmio_writes as f64 * f64::from(cpu.mmio_ns);
        match &route.uar {
            Some(uar) => uar.release(self).await,
            None => self.pay().await,
        }
        let clock = &self.world.clock;
        let done = self.nic.to_device.carry(clock.now(), traffic.bytes_to_device as f64);
        let job = Job { qp, doorbell: Some((doorbell, blueflame)), pushed: self.nic.pushed.get() };
        self.nic.pushed.set(job.pushed + lines);
        route.unit.jobs.send(clock, done + card.round_trip() / 2.0, job);
        clock.sleep_until(done - card.round_trip()).await;
        Ok(())
    }

    pub(crate) fn post_recv(
        &mut self,
        receiver: &mut Receiver,
        id: u64,
        room: Sge,
    ) -> Result<(), Error> {
        receiver.post(id, &[room])?;
        Ok(receiver.announce(&self.nic.context)?)
    }

    /// Waits for the card to write something.
    pub(crate) async fn notice(&mut self) -> Notice {
        self.pay().await;
        self.inbox.notices.take(&self.world.clock).await
    }

    /// What the card has written by now, if anything.
    pub(crate) fn try_notice(&mut self) -> Option<Notice> {
        self.inbox.notices.try_take(&self.world.clock)
    }

    /// Takes a completion that a notice has told of.
    pub(crate) fn completion(&mut self) -> Result<Completion, Error> {
        self.touch(1);
        let completion = self.cq.poll().ok_or(Error::Lost)?;
        match completion.cqe.status {
            CqeStatus::SUCCESS => Ok(completion),
            status => Err(status.into()),
        }
    }

    /// Pins `bytes` and registers them as an MR. Returns an SGE for all of them.
    pub(crate) async fn register(&mut self, bytes: u32) -> Result<Sge, Error> {
        self.touch(LINES_TO_PIN * (bytes as usize).div_ceil(PAGE_BYTES));
        let context = self.nic.context.clone();
        let start =
            self.command(|sim| sim.register_scratch(&context, bytes.into(), PAGE_SHIFT)).await?;
        Ok(Sge { length: bytes, ..start })
    }

    /// Registers `bytes` as an ODP MR, which pins nothing.
    pub(crate) async fn register_odp(&mut self, bytes: u32) -> Result<OdpMr, Error> {
        let context = self.nic.context.clone();
        Ok(self.command(|sim| sim.register_odp(&context, bytes as usize, 0, Access::ALL)).await?)
    }

    /// Maps all of an ODP MR, which takes no command.
    pub(crate) fn prefetch(&mut self, odp: &OdpMr) {
        self.touch(LINES_TO_PIN * odp.pages());
        odp.map(0..odp.pages(), PageRights::ALL);
    }

    /// Does what the driver does for a page fault, starting `wake_ns` after the interrupt. One
    /// page fault fills one MTT page at most.
    pub(crate) async fn serve_page_fault(
        &mut self,
        odp: &OdpMr,
        wake_ns: f64,
    ) -> Result<(), Error> {
        let node = self.nic.node;
        self.debt += wake_ns;
        let mut fault = self.command(|sim| sim.take_page_fault(node)).await?.ok_or(Error::Lost)?;
        fault.pages = fault.pages.min((MTT_ENTRIES - fault.page as usize % MTT_ENTRIES) as u32);
        self.touch(LINES_TO_PIN * fault.pages as usize);
        odp.serve(&fault);
        self.command(|sim| sim.resolve_page_fault(node, &fault, false)).await?;
        let job = Job::resume(fault.qp);
        self.nic.route(fault.qp)?.unit.jobs.send(&self.world.clock, self.now(), job);
        Ok(())
    }

    /// Adds a tag. The card takes it in at once, so this is for what is done ahead of the messages.
    pub(crate) fn add_tag(
        &mut self,
        tags: &mut TagList,
        operation: TagOperation,
    ) -> Result<(), Error> {
        let cpu = self.nic.card.profile.cpu;
        self.debt += f64::from(cpu.wqe_ns + cpu.post_ns + cpu.mmio_ns);
        tags.post(operation)?;
        self.nic.poll_uar(&mut self.world.sim.borrow_mut());
        Ok(())
    }

    pub(crate) async fn deregister(&mut self, mkey: Mkey) -> Result<(), Error> {
        let node = self.nic.node;
        Ok(self.command(|sim| sim.command(node, &DestroyKey { key: mkey, reserved: 0 })).await?)
    }

    /// Waits for a command: for its doorbell and its answer, and for each read that it makes.
    async fn command<T>(&mut self, run: impl FnOnce(&mut Sim) -> T) -> T {
        let gain = Activity::default();
        let outcome = {
            let mut sim = self.world.sim.borrow_mut();
            let before = sim.counters(self.nic.node).activity();
            let outcome = run(&mut sim);
            gain.add_gain(sim.counters(self.nic.node), &before);
            outcome
        };
        let reads = self.nic.card.config().pcie.of_activity(&gain).dma_reads;
        self.debt += (reads + 1) as f64 * self.nic.card.round_trip();
        self.pay().await;
        outcome
    }

    /// Lets the time pass that this core has used.
    pub(crate) async fn pay(&mut self) {
        let debt = std::mem::take(&mut self.debt);
        let debt = if self.inbox.duty == Duty::Unseen { 0.0 } else { self.nic.card.cost(debt) };
        self.world.clock.sleep_until(self.server.occupy(self.world.clock.now(), debt)).await;
    }

    pub(crate) fn now(&self) -> f64 {
        self.world.clock.now()
    }
}
