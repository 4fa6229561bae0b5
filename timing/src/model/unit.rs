//! A processing unit. One half takes WQEs and the other packets, and each does one thing at a time.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use vhca_abi::doorbell::{Doorbell, DoorbellKind};
use vhca_hca::{Role, Traffic};
use vhca_wire::{Operation, Service};

use super::{
    Resource, World,
    clock::Mailbox,
    cost::Cost,
    host::{Inbox, Notice},
    nic::{Input, Job, Nic, Packet, Step},
    resource::Server,
};
use crate::Error;

/// The link is lossless: UC and UD wait while the unit that they send to has this many packets. RC
/// is held back by its own window.
const CREDITS: usize = 128;
/// Packets on their way count too, so a long link has one more for each of this many nanoseconds.
const LATENCY_PER_CREDIT: usize = 16;

#[derive(Default)]
pub(super) struct Unit {
    pub(super) jobs: Mailbox<Job>,
    arrivals: Mailbox<Packet>,
    /// The senders that wait for a credit, which each gets through its mailbox.
    waiting: RefCell<VecDeque<Rc<Mailbox<()>>>>,
}

/// The task of one half.
pub(super) struct Worker {
    world: Rc<World>,
    nic: Rc<Nic>,
    unit: Rc<Unit>,
    server: Rc<Server>,
    /// When the worker's latest packet arrives. No later one may pass it.
    last_arrival: Cell<f64>,
    /// What the current step's results wait for, while the unit goes on to other work.
    ready_at: Cell<f64>,
}

impl Worker {
    pub(super) fn new(world: Rc<World>, nic: Rc<Nic>, unit: Rc<Unit>, half: Resource) -> Self {
        let server = world.server(&nic, half);
        Self { world, nic, unit, server, last_arrival: Cell::new(0.0), ready_at: Cell::new(0.0) }
    }

    pub(super) async fn send(self) -> Result<(), Error> {
        let send_ns = self.nic.card.profile.units.send_ns.into();
        loop {
            let job = self.unit.jobs.take(&self.world.clock).await;
            let qp = job.qp;
            self.ready_at.set(0.0);
            let mut input = match &job.doorbell {
                Some((doorbell, _)) if self.nic.has_lost(&job) => {
                    Input::Doorbell(Doorbell { kind: DoorbellKind::SEND, ..*doorbell }, &[])
                }
                Some((doorbell, blueflame)) => Input::Doorbell(*doorbell, blueflame),
                None => Input::Resume(Role::Requester),
            };
            // The reads of one batch are all asked for at once, so only the first is waited for.
            let mut has_fetched = false;
            loop {
                let Step { cost, packets, goes_on, has_faulted, .. } =
                    self.nic.step(&self.world, qp, input)?;
                self.stall(&cost, cost.has_fetched_wqes && !has_fetched).await;
                has_fetched |= cost.has_fetched_wqes;
                self.emit(packets, &cost, send_ns, None).await?;
                self.write(&cost, &self.nic.route(qp)?.sender, None).await;
                if has_faulted {
                    let notice = Notice { is_page_fault: true, ..Notice::default() };
                    let seen = self.now() + self.nic.card.round_trip() / 2.0;
                    self.nic.route(qp)?.sender.deliver(&self.world.clock, seen, notice);
                }
                if !goes_on {
                    break;
                }
                input = Input::Resume(Role::Requester);
            }
        }
    }

    pub(super) async fn receive(self) -> Result<(), Error> {
        loop {
            let packet = self.unit.arrivals.take(&self.world.clock).await;
            if let Some(credit) = self.unit.waiting.borrow_mut().pop_front() {
                credit.send(&self.world.clock, self.now(), ());
            }
            let qp = packet.headers.bth.destination;
            let operation = packet.headers.operation;
            let route = self.nic.route(qp)?;
            let mut step = self.nic.step(&self.world, qp, Input::Packet(&packet))?;
            self.ready_at.set(0.0);
            if let Operation::Atomic(atomic) = operation {
                self.lock(atomic.address, step.cost.payload_writes > 0, &route.atomics).await;
            }
            self.stall(&step.cost, step.cost.has_fetched_wqes).await;
            let search = step.compared_tags as f64 * f64::from(self.nic.card.compare_ns);
            let receive_ns = self.nic.card.profile.units.receive_ns.into();
            self.work(if is_further(&operation) { 0.0 } else { receive_ns } + search).await;
            let inbox = if operation.is_request() { &route.receiver } else { &route.sender };
            let written = match operation {
                Operation::Write { reth, last: true, .. } => {
                    Some(reth.map_or(0, |reth| reth.address))
                }
                _ => None,
            };
            self.write(&step.cost, inbox, written).await;
            self.count(&packet)?;
            // A response has no WQE to be read, and an ACK comes with taking the packet.
            let is_fetch = matches!(operation, Operation::ReadRequest(_) | Operation::Atomic(_));
            let response_ns =
                if is_fetch { f64::from(self.nic.card.profile.units.send_ns) / 2.0 } else { 0.0 };
            if step.unblocks {
                self.unit.jobs.send(&self.world.clock, self.now(), Job::resume(qp));
            }
            let window = matches!(operation, Operation::ReadRequest(_)).then_some(&*route.reads);
            loop {
                self.emit(step.packets, &step.cost, response_ns, window).await?;
                if !step.goes_on {
                    break;
                }
                step = self.nic.step(&self.world, qp, Input::Resume(Role::Responder))?;
                self.stall(&step.cost, false).await;
            }
        }
    }

    /// Counts the request that a packet finishes, for the node that made it.
    fn count(&self, Packet { headers, .. }: &Packet) -> Result<(), Error> {
        let requester = match headers.operation {
            Operation::Send { position, .. } if position.last => {
                self.world.nic_of(headers.lrh.source)?
            }
            Operation::Write { last: true, .. } => self.world.nic_of(headers.lrh.source)?,
            Operation::ReadResponse(position, _) if position.last => &self.nic,
            Operation::AtomicAcknowledge(..) => &self.nic,
            _ => return Ok(()),
        };
        requester.finished.set(requester.finished.get() + 1);
        Ok(())
    }

    /// Waits for an address's lock. On host memory it stays taken for the round trip, while the unit goes on.
    /// The response also waits for the earlier atomics of its `qp`.
    async fn lock(&self, address: u64, is_on_host: bool, qp: &Server) {
        let card = &self.nic.card;
        let atomics = self.nic.card.profile.atomics;
        let lock = self
            .nic
            .locks
            .borrow_mut()
            .entry(address % u64::from(atomics.locks))
            .or_insert_with(|| self.world.server(&self.nic, Resource::Lock))
            .clone();
        let held = card.cost(if is_on_host { card.round_trip() } else { atomics.work_ns.into() });
        self.world.clock.sleep_until(lock.occupy(self.now(), held) - held).await;
        self.ready_at.set(qp.occupy(self.now(), held) - held);
        self.work(atomics.work_ns.into()).await;
    }

    /// Waits for the contexts, MTT entries and WQEs that the step has read.
    async fn stall(&self, cost: &Cost, waits_for_wqes: bool) {
        if cost.blocking == Traffic::default() {
            return;
        }
        let card = &self.nic.card;
        let start = self.now();
        let round_trips = cost.mtt_reads + f64::from(u8::from(waits_for_wqes));
        let wait = round_trips * card.round_trip();
        let hidden = wait - wait / f64::from(card.profile.units.overlap);
        let latency = wait - hidden + cost.context_misses * f64::from(card.profile.caches.miss_ns);
        let transferred = self.transfer(cost.blocking, 1.0);
        // The time in PCIe's queue is not the unit's own.
        let own = cost.blocking.bytes_to_device as f64 * self.nic.to_device.ns_per_byte;
        self.world.clock.sleep_until(start.max(transferred - own)).await;
        self.work(own + latency).await;
        self.ready_at.set(self.ready_at.get().max(self.now() + card.cost(hidden)));
    }

    /// Makes packets, each of which takes its share of the reads of payload, and `message_ns` if it begins a message.
    /// Those of a READ's response go through its QP's `window`.
    async fn emit(
        &self,
        packets: Vec<Packet>,
        cost: &Cost,
        message_ns: f64,
        window: Option<&Server>,
    ) -> Result<(), Error> {
        let Self { world, nic, .. } = self;
        let share = 1.0 / packets.len() as f64;
        let profile = &nic.card.profile;
        let reads = cost.payload_reads.dma_reads as f64;
        let payload_wait = if reads > 0.0 { nic.card.round_trip() } else { 0.0 };
        for packet in packets {
            let peer = world.nic_of(packet.headers.lrh.destination)?;
            let unit = peer.route(packet.headers.bth.destination)?.unit;
            let is_unreliable = matches!(packet.headers.service, Service::Uc | Service::Ud(_));
            let credits = CREDITS + profile.link.latency_ns as usize / LATENCY_PER_CREDIT;
            if is_unreliable && unit.arrivals.len() >= credits {
                let credit = Rc::default();
                unit.waiting.borrow_mut().push_back(Rc::clone(&credit));
                credit.take(&world.clock).await;
            }
            let message_ns = if is_further(&packet.headers.operation) { 0.0 } else { message_ns };
            self.work(message_ns + reads * share * f64::from(profile.units.dma_ns)).await;
            let now = self.now();
            let mut fetched = self.transfer(cost.payload_reads, share);
            if let Some(window) = window.filter(|_| reads > 0.0) {
                let round_trips = packet.payload.len() as f64 / f64::from(profile.units.read_bytes);
                fetched =
                    fetched.max(window.occupy(now, nic.card.cost(round_trips * payload_wait)));
            }
            let mut sent = now;
            let mut latency = 0.0;
            if peer.node != nic.node {
                let bytes = nic.card.link_bytes(packet.headers.wire_bytes(packet.payload.len()));
                sent = nic.link_out.carry(now, bytes).max(peer.link_in.carry(now, bytes));
                latency = nic.card.link_latency();
            }
            let ready = fetched.max(sent).max(self.ready_at.get());
            let arrival = self.last_arrival.get().max(ready + payload_wait + latency);
            self.last_arrival.set(arrival);
            unit.arrivals.send(&world.clock, arrival, packet);
            self.keep_pace(fetched.max(sent)).await;
        }
        Ok(())
    }

    /// Writes the step's payload and CQEs, and tells software once it can see them.
    async fn write(&self, cost: &Cost, inbox: &Inbox, written: Option<u64>) {
        let card = &self.nic.card;
        let writes = cost.payload_writes + cost.completions;
        self.work(writes as f64 * f64::from(card.profile.units.dma_ns)).await;
        let done = self.transfer(cost.posted, 1.0);
        let notice = Notice { completions: cost.completions, written, is_page_fault: false };
        inbox.deliver(
            &self.world.clock,
            done.max(self.ready_at.get()) + card.round_trip() / 2.0,
            notice,
        );
        self.keep_pace(done).await;
    }

    /// Puts a share of `traffic` on PCIe. Returns the time at which it is through.
    fn transfer(&self, traffic: Traffic, share: f64) -> f64 {
        let to_host = self.nic.to_host.carry(self.now(), traffic.bytes_to_host as f64 * share);
        to_host.max(self.nic.to_device.carry(self.now(), traffic.bytes_to_device as f64 * share))
    }

    /// A card's buffers hold about a round trip's worth, so the unit gets no further ahead.
    async fn keep_pace(&self, done: f64) {
        self.world.clock.sleep_until(done - self.nic.card.round_trip()).await;
    }

    async fn work(&self, nanoseconds: f64) {
        let end = self.server.occupy(self.now(), self.nic.card.cost(nanoseconds));
        self.world.clock.sleep_until(end).await;
    }

    fn now(&self) -> f64 {
        self.world.clock.now()
    }
}

/// Whether a packet continues a message. It then needs no WQE, mkey or receive, and costs a unit only its DMA.
fn is_further(operation: &Operation) -> bool {
    match operation {
        Operation::Send { .. } | Operation::Write { .. } => !operation.begins_message(),
        Operation::ReadResponse(position, _) => !position.first,
        _ => false,
    }
}
