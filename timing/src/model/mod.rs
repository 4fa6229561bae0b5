//! A timing model of real cards, over the real HCA code.
//!
//! Programs post through the real queue layer. Each doorbell and each packet makes the HCA take one step,
//! in no time. What its counters gain in that step then occupies the card's resources, in virtual
//! time: a processing unit, PCIe, the link, a lock.

mod card;
mod clock;
mod cost;
mod host;
mod nic;
mod player;
mod resource;
mod spin_lock;
mod staging;
pub(crate) mod transfer;
mod unit;
pub(crate) mod workload;

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::HashMap,
    pin::Pin,
    rc::Rc,
    task::{self, Poll, Waker},
};

use vhca_abi::{
    ids::Lid,
    memory::Access,
    qp::{QpAttributes, QpState, Transport},
    queue::QpCapacity,
    tags::{RENDEZVOUS_WQES, TagShape},
    wqe::Sge,
};
use vhca_hca::{Activity, CacheSize};
use vhca_sim::{Mr, PAGE_SHIFT, Qp, QpParts, Settings, Sim, Srq, TagList};
use vhca_wire::Mtu;

pub use self::resource::Resource;
pub(crate) use self::{
    card::Card,
    host::{Core, Data, Duty, Notice},
    player::{ADD_ONE, datagram_to},
};
use self::{
    clock::Clock,
    host::Inbox,
    nic::{Nic, Route},
    resource::{Pipe, Server},
    unit::{Unit, Worker},
};
use crate::Error;

/// A resource limits the rate if it is busy for this share of the time.
const SATURATED: f64 = 0.8;

/// What all tasks share.
struct World {
    clock: Clock,
    sim: RefCell<Sim>,
    nics: Vec<Rc<Nic>>,
    servers: RefCell<Vec<Rc<Server>>>,
}

impl World {
    fn nic_of(&self, lid: Lid) -> Result<&Rc<Nic>, Error> {
        self.nics.get(usize::from(lid.0).wrapping_sub(1)).ok_or(Error::Lost)
    }

    fn server(&self, nic: &Nic, resource: Resource) -> Rc<Server> {
        let server = Server::new(resource);
        self.servers.borrow_mut().extend((!nic.card.is_ideal).then(|| server.clone()));
        server
    }
}

type Task = Pin<Box<dyn Future<Output = Result<(), Error>>>>;

/// Nodes on one switch, and the programs that run on them.
pub(crate) struct Model {
    world: Rc<World>,
    tasks: Vec<Option<Task>>,
    /// The processing units, by node and number.
    units: HashMap<(usize, u32), Rc<Unit>>,
    cores: usize,
}

/// What has happened in a stretch of virtual time.
pub(crate) struct Measurement {
    pub(crate) nanoseconds: f64,
    /// The requests of each node that have taken effect.
    pub(crate) requests: Vec<u64>,
    /// What the HCAs that are not ideal have done, together.
    pub(crate) activity: Activity,
    /// The busiest resource, and its share of the time.
    pub(crate) limit: (Resource, f64),
}

impl Model {
    pub(crate) fn new(cards: &[Card]) -> Result<Self, Error> {
        let least = CacheSize::new(1).map_err(vhca_sim::Error::host)?;
        let mut sim = Sim::new(cards.len(), least)?;
        let mut nics = Vec::new();
        let mut servers = Vec::new();
        for (node, &card) in cards.iter().enumerate() {
            sim.fabric.slot(node).0.configure(card.config());
            sim.probe(node)?;
            let mut pipe = |resource, bytes_per_ns: f64| {
                let server = Server::new(resource);
                servers.push(server.clone());
                Pipe { server, ns_per_byte: card.cost(1.0 / bytes_per_ns) }
            };
            let pcie = card.profile.pcie.bytes_per_ns();
            let link = card.profile.link.bytes_per_ns(card.is_roce);
            nics.push(Rc::new(Nic {
                node,
                card,
                context: sim.open(node)?,
                to_device: pipe(Resource::PcieToDevice, pcie),
                to_host: pipe(Resource::PcieToHost, pcie),
                link_out: pipe(Resource::Link, link),
                link_in: pipe(Resource::Link, link),
                locks: RefCell::default(),
                routes: RefCell::default(),
                finished: Cell::new(0),
                pushed: Cell::new(0),
            }));
        }
        let world =
            World { clock: Clock::default(), sim: sim.into(), nics, servers: servers.into() };
        Ok(Self { world: Rc::new(world), tasks: Vec::new(), units: HashMap::new(), cores: 0 })
    }

    /// A core, with a CQ of `entries`.
    pub(crate) fn core(&mut self, node: usize, entries: u32, duty: Duty) -> Result<Core, Error> {
        let world = self.world.clone();
        let nic = self.world.nics[node].clone();
        let cq = self.sim().create_cq(&nic.context, entries)?;
        let server = world.server(&nic, Resource::Core);
        self.cores += 1;
        Ok(Core { id: self.cores, world, nic, cq, inbox: Inbox::new(duty), server, debt: 0.0 })
    }

    /// A QP that completes to `core`.
    pub(crate) fn qp(
        &mut self,
        transport: Transport,
        capacity: QpCapacity,
        core: &mut Core,
    ) -> Result<Qp, Error> {
        self.qp_with(transport, capacity, core, None, None)
    }

    /// An RC QP whose SRQ matches tags. Everything completes to `core`.
    pub(crate) fn matching_qp(
        &mut self,
        shape: TagShape,
        core: &mut Core,
    ) -> Result<(Qp, TagList), Error> {
        let (srq, tags) =
            self.sim().create_matching_srq(&core.nic.context, 1, 1, shape, &mut core.cq)?;
        let capacity = QpCapacity { send_wqes: RENDEZVOUS_WQES, ..QpCapacity::default() };
        Ok((self.qp_with(Transport::RC, capacity, core, None, Some(&srq))?, tags))
    }

    /// A QP whose receives complete to `receiving`, if that is given. QPs get the units in turn.
    fn qp_with(
        &mut self,
        transport: Transport,
        capacity: QpCapacity,
        core: &mut Core,
        receiving: Option<&mut Core>,
        srq: Option<&Srq>,
    ) -> Result<Qp, Error> {
        let nic = core.nic.clone();
        let receiver = receiving.as_ref().map_or(&core.inbox, |other| &other.inbox).clone();
        let parts =
            QpParts { cq: &mut core.cq, recv_cq: receiving.map(|other| &mut other.cq), srq };
        let qp = self.sim().create_qp_with(transport, &nic.context, capacity, parts)?;
        let units = if nic.card.is_ideal { u32::MAX } else { nic.card.profile.units.count };
        let unit = self.unit(&nic, qp.number.0 % units);
        let mut routes = nic.routes.borrow_mut();
        routes.resize(qp.number.0 as usize, None);
        let [atomics, reads] =
            [Resource::Lock, Resource::ReadWindow].map(|it| self.world.server(&nic, it));
        routes.push(Some(Route {
            unit,
            sender: core.inbox.clone(),
            receiver,
            uar: None,
            atomics,
            reads,
        }));
        Ok(qp)
    }

    fn unit(&mut self, nic: &Rc<Nic>, number: u32) -> Rc<Unit> {
        if let Some(unit) = self.units.get(&(nic.node, number)) {
            return unit.clone();
        }
        let unit = Rc::<Unit>::default();
        let [sending, receiving] = [Resource::SendUnit, Resource::ReceiveUnit]
            .map(|half| Worker::new(self.world.clone(), nic.clone(), unit.clone(), half));
        self.spawn(sending.send());
        self.spawn(receiving.receive());
        self.units.insert((nic.node, number), unit.clone());
        unit
    }

    /// The settings of a connection that uses all that a node's card allows.
    fn settings(&self, node: usize) -> Settings {
        let requester_reads = self.world.nics[node].card.profile.limits.reads as u8;
        Settings(QpAttributes { requester_reads, timeout: 0, ..Settings::largest_mtu().0 })
    }

    /// Makes `qp` ready. A UD QP is its own peer.
    pub(crate) fn connect(&mut self, qp: &Qp, peer: &Qp) -> Result<(), Error> {
        self.connect_with(qp, peer, Mtu::MAX)
    }

    pub(crate) fn connect_with(&mut self, qp: &Qp, peer: &Qp, mtu: Mtu) -> Result<(), Error> {
        let settings =
            Settings(QpAttributes { mtu: mtu.code(), ..self.settings(qp.context.node).0 });
        Ok(self.sim().connect(qp, peer, settings, QpState::RTS)?)
    }

    /// Makes two QPs ready, each as the other's peer.
    pub(crate) fn pair(&mut self, a: &Qp, b: &Qp) -> Result<(), Error> {
        self.connect(a, b)?;
        self.connect(b, a)
    }

    /// An MR that holds real data.
    pub(crate) fn mr(&mut self, node: usize, bytes: usize) -> Result<Mr, Error> {
        Ok(self.sim().register(&self.world.nics[node].context, bytes, 0, Access::ALL)?)
    }

    /// An SGE for the whole of a new MR, whose contents do not matter.
    pub(crate) fn scratch(&mut self, node: usize, length: u32) -> Result<Sge, Error> {
        let context = &self.world.nics[node].context;
        Ok(Sge { length, ..self.sim().register_scratch(context, length.into(), PAGE_SHIFT)? })
    }

    pub(crate) fn spawn(&mut self, task: impl Future<Output = Result<(), Error>> + 'static) {
        self.tasks.push(Some(Box::pin(task)));
        self.world.clock.add_task();
    }

    /// Runs a task, and all that follows from it, to the end.
    pub(crate) fn finish<T: 'static>(
        &mut self,
        task: impl Future<Output = Result<T, Error>> + 'static,
    ) -> Result<T, Error> {
        let result = Rc::new(Cell::new(None));
        let place = result.clone();
        self.spawn(async move { task.await.map(|value| place.set(Some(value))) });
        self.measure(None)?;
        result.take().ok_or(Error::Lost)
    }

    /// The steady state: measures `requests` requests of `node`, after half as many.
    pub(crate) fn steady(&mut self, node: usize, requests: u64) -> Result<Measurement, Error> {
        self.measure(Some((node, requests / 2)))?;
        self.measure(Some((node, requests)))
    }

    /// Runs until a node has finished so many more requests, or else until nothing is left to do.
    pub(crate) fn measure(&mut self, goal: Option<(usize, u64)>) -> Result<Measurement, Error> {
        let world = self.world.clone();
        let finished = || world.nics.iter().map(|nic| nic.finished.get());
        let start = world.clock.now();
        let earlier = finished().collect::<Vec<_>>();
        let before: Vec<_> =
            (0..world.nics.len()).map(|node| self.sim().counters(node).activity()).collect();
        world.servers.borrow().iter().for_each(|server| server.busy.set(0.0));

        while goal.is_none_or(|(node, more)| world.nics[node].finished.get() < earlier[node] + more)
        {
            match world.clock.advance() {
                Some(task) => self.poll(task)?,
                None if goal.is_none() => break,
                None => return Err(Error::Lost),
            }
        }

        let nanoseconds = world.clock.now() - start;
        let activity = Activity::default();
        for (nic, before) in world.nics.iter().zip(&before) {
            let mut sim = self.sim();
            let counters = sim.counters(nic.node);
            if counters.dropped.no_receive.get() + counters.transport.rnr_naks_sent.get() > 0 {
                return Err(Error::Lost);
            }
            if !nic.card.is_ideal {
                activity.add_gain(counters, before);
            }
        }
        let requests = finished().zip(earlier).map(|(now, earlier)| now - earlier).collect();
        Ok(Measurement { nanoseconds, requests, activity, limit: self.limit(nanoseconds) })
    }

    fn poll(&mut self, task: usize) -> Result<(), Error> {
        let context = &mut task::Context::from_waker(Waker::noop());
        if let Some(Poll::Ready(outcome)) =
            self.tasks[task].as_mut().map(|task| task.as_mut().poll(context))
        {
            self.tasks[task] = None;
            return outcome;
        }
        Ok(())
    }

    fn limit(&self, nanoseconds: f64) -> (Resource, f64) {
        let servers = self.world.servers.borrow();
        let shares = servers
            .iter()
            .map(|server| (server.resource, (server.busy.get() / nanoseconds).min(1.0)));
        match shares.max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some(limit) if limit.1 >= SATURATED => limit,
            other => (Resource::Latency, other.map_or(0.0, |busiest| busiest.1)),
        }
    }

    fn sim(&self) -> RefMut<'_, Sim> {
        self.world.sim.borrow_mut()
    }
}
