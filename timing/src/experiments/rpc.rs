//! Remote procedure calls: requests as UC WRITEs or as immediates, and answers as UD SENDs.
//!
//! The server is a real card, and the clients are ideal. Each client keeps to one of the server's
//! sending QPs, so its answers come in the order of its requests.

use std::collections::VecDeque;

use vhca_abi::{
    cqe::CqeOpcode,
    limits::{GRH_BYTES, LINE_BYTES},
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_profile::Profile;
use vhca_sim::{Mr, Qp, QpHandle};

use super::{Outcome, REQUESTS, Setting, Settings};
use crate::{
    Error,
    model::{Card, Core, Data, Duty, Model, Notice, datagram_to},
};

pub(super) const BATCH: Setting =
    Setting::new("batch", "the most answers for each doorbell, where they are batched", 1..=256);
pub(super) const USUAL_BATCH: u32 = 64;
pub(super) const CLIENTS: usize = 48;
const SERVER: usize = 0;
const CLIENT: usize = 1;
/// The requests that a client has in progress.
const WINDOW: usize = 64;
/// The room for a request.
const SLOT: usize = LINE_BYTES;
const LONGEST_ANSWER: u32 = 32;
const ANSWER_ROOM: usize = 2 * LINE_BYTES;
/// One send in this many is signalled.
const SIGNAL_INTERVAL: u32 = 32;
/// A server begins a batch only while three quarters of its send WQEs are free.
const SEND_WQES: u32 = 512;

/// How the server uses its card.
#[derive(Clone, Copy)]
pub(super) struct Design {
    pub(super) variant: &'static str,
    pub(super) batch: usize,
    pub(super) qps: usize,
    /// Requests and answers are only the immediate of a UD SEND.
    pub(super) is_header_only: bool,
}

/// The server's part of an application, on one core.
pub(super) trait Service: 'static {
    /// Begins a batch of answers.
    fn begin(&mut self, _: &mut Core) {}

    fn answer(&mut self, core: &mut Core, request: &[u8]) -> Vec<u8>;
}

/// A client's part.
pub(super) trait Caller: 'static {
    fn request(&mut self) -> Vec<u8>;

    /// Checks the answer to the oldest request.
    fn check(&mut self, answer: &[u8]) -> Result<(), Error>;
}

/// A send queue that signals now and then.
struct Outbox {
    qp: Qp,
    in_progress: u32,
    unsignalled: u32,
}

impl Outbox {
    fn new(qp: Qp) -> Self {
        Self { qp, in_progress: 0, unsignalled: 0 }
    }

    /// Writes an inline WQE, and signals one in `SIGNAL_INTERVAL`.
    fn post(&mut self, core: &mut Core, request: SendRequest, bytes: &[u8]) -> Result<(), Error> {
        self.in_progress += 1;
        self.unsignalled = (self.unsignalled + 1) % SIGNAL_INTERVAL;
        let flags = SendFlags::SIGNALLED.when(self.unsignalled == 0);
        core.post(&mut self.qp.send, &SendRequest { flags, ..request }, Data::Inline(bytes))
    }
}

/// A datagram with `bytes` as its payload, or as its immediate. Returns the payload too.
fn datagram(to: QpHandle, bytes: &[u8], is_header_only: bool) -> (SendRequest, &[u8]) {
    let mut request = datagram_to(to, SendOpcode::SEND_IMMEDIATE);
    if !is_header_only {
        return (request, bytes);
    }
    request.immediate = bytes.first_chunk().copied().unwrap_or_default();
    (request, &[])
}

/// One of a server core's UD QPs, with the requests that wait for it.
struct Lane {
    outbox: Outbox,
    /// A client's number, and its request's place in the slots.
    ready: VecDeque<(usize, usize)>,
}

struct Server<S> {
    core: Core,
    service: S,
    design: Design,
    lanes: Vec<Lane>,
    slots: Mr,
    /// The UD QP of every client, in the order of their numbers.
    clients: Vec<QpHandle>,
    /// The lanes of all cores.
    all_lanes: usize,
}

impl<S: Service> Server<S> {
    async fn run(mut self) -> Result<(), Error> {
        let mut next = 0;
        loop {
            while let Some(notice) = self.core.try_notice() {
                self.absorb(notice)?;
            }
            let can_serve =
                |lane: &Lane| !lane.ready.is_empty() && lane.outbox.in_progress < SEND_WQES / 4;
            let mut order = (next..next + self.lanes.len()).map(|lane| lane % self.lanes.len());
            if let Some(lane) = order.find(|&lane| can_serve(&self.lanes[lane])) {
                self.serve(lane).await?;
                next = lane + 1;
            } else {
                let notice = self.core.notice().await;
                self.absorb(notice)?;
            }
        }
    }

    fn absorb(&mut self, Notice { completions, written, .. }: Notice) -> Result<(), Error> {
        if let Some(address) = written {
            let offset = (address - self.slots.address) as usize;
            let client = offset / (WINDOW * SLOT);
            self.lanes[client % self.all_lanes % self.design.qps].ready.push_back((client, offset));
        }
        for _ in 0..completions {
            let done = self.core.completion()?;
            let lane = &mut self.lanes[done.id as usize];
            if done.cqe.opcode == CqeOpcode::RECV {
                let client = self
                    .clients
                    .binary_search_by_key(&done.cqe.source_qp.0, |client| client.number.0);
                lane.ready.push_back((client.map_err(|_| Error::Lost)?, 0));
                self.core.post_recv(&mut lane.outbox.qp.recv, done.id, self.slots.sge(0, SLOT))?;
            } else {
                lane.outbox.in_progress -= SIGNAL_INTERVAL;
            }
        }
        Ok(())
    }

    async fn serve(&mut self, index: usize) -> Result<(), Error> {
        let Self { core, service, design, lanes, slots, clients, .. } = self;
        let Lane { outbox, ready } = &mut lanes[index];
        service.begin(core);
        for (client, offset) in ready.drain(..design.batch.min(ready.len())) {
            let mut request = Vec::new();
            if !design.is_header_only {
                core.touch(1);
                request = slots.memory.read(offset, SLOT);
            }
            let answer = service.answer(core, &request);
            let (request, payload) = datagram(clients[client], &answer, design.is_header_only);
            outbox.post(core, SendRequest { id: index as u64, ..request }, payload)?;
        }
        core.ring(&mut outbox.qp.send).await
    }
}

struct Client<C> {
    core: Core,
    caller: C,
    /// The UD QP, at which the answers come.
    datagrams: Outbox,
    /// The UC QP and the client's slots, unless the client sends datagrams to `lane`.
    writes: Option<(Outbox, Sge)>,
    lane: QpHandle,
    answers: Mr,
}

impl<C: Caller> Client<C> {
    async fn run(mut self) -> Result<(), Error> {
        for slot in 0..WINDOW {
            self.call(slot).await?;
        }
        loop {
            for _ in 0..self.core.notice().await.completions {
                let done = self.core.completion()?;
                if done.cqe.opcode == CqeOpcode::RECV {
                    let start = done.id as usize * ANSWER_ROOM + GRH_BYTES as usize;
                    let payload =
                        self.answers.memory.read(start, (done.cqe.length - GRH_BYTES) as usize);
                    self.caller.check(if self.writes.is_some() {
                        &payload
                    } else {
                        &done.cqe.immediate
                    })?;
                    self.call(done.id as usize).await?;
                }
            }
        }
    }

    async fn call(&mut self, slot: usize) -> Result<(), Error> {
        let room = self.answers.sge(slot * ANSWER_ROOM, ANSWER_ROOM);
        self.core.post_recv(&mut self.datagrams.qp.recv, slot as u64, room)?;
        let bytes = self.caller.request();
        let (outbox, (request, payload)) = match &mut self.writes {
            Some((outbox, slots)) => {
                let address = slots.address + (slot * SLOT) as u64;
                (outbox, (SendRequest::new(SendOpcode::WRITE, slots.key, address), &bytes[..]))
            }
            None => (&mut self.datagrams, datagram(self.lane, &bytes, true)),
        };
        outbox.post(&mut self.core, request, payload)?;
        self.core.ring(&mut outbox.qp.send).await
    }
}

/// Measures the answers a second. `caller` is given its client's number.
pub(super) fn measure<S: Service, C: Caller>(
    profile: &Profile,
    design: Design,
    settings: &Settings,
    mut service: impl FnMut() -> S,
    mut caller: impl FnMut(usize) -> C,
) -> Result<Outcome, Error> {
    if profile.limits.inline_bytes < LONGEST_ANSWER {
        return Err(Error::Lacks("room for answers of 32 inline bytes"));
    }
    let mut model = Model::new(&[Card::real(profile), Card::ideal(profile)])?;
    let cores = settings.get("cores") as usize;
    let all_lanes = cores * design.qps;
    let count = CLIENTS.max(all_lanes);
    let slots = model.mr(SERVER, count * WINDOW * SLOT)?;
    let receives =
        if design.is_header_only { (count.div_ceil(all_lanes) * WINDOW) as u32 } else { 0 };
    let capacity = |recv_wqes| QpCapacity {
        send_wqes: SEND_WQES,
        recv_wqes,
        inline: SLOT as u32,
        ..Default::default()
    };

    let mut servers = Vec::new();
    for _ in 0..cores {
        let entries = design.qps as u32 * (receives + SEND_WQES / SIGNAL_INTERVAL);
        let mut core = model.core(SERVER, entries, Duty::Watches)?;
        let mut lanes = Vec::new();
        for lane in 0..design.qps as u64 {
            let mut qp = model.qp(Transport::UD, capacity(receives), &mut core)?;
            model.connect(&qp, &qp)?;
            (0..receives)
                .try_for_each(|_| core.post_recv(&mut qp.recv, lane, slots.sge(0, SLOT)))?;
            lanes.push(Lane { outbox: Outbox::new(qp), ready: VecDeque::new() });
        }
        servers.push(Server {
            core,
            service: service(),
            design,
            lanes,
            slots: slots.clone(),
            clients: Vec::new(),
            all_lanes,
        });
    }

    let mut handles = Vec::new();
    for number in 0..count {
        let server = &mut servers[number % all_lanes / design.qps];
        let mut core = model.core(CLIENT, 2 * WINDOW as u32, Duty::Polls)?;
        let qp = model.qp(Transport::UD, capacity(WINDOW as u32), &mut core)?;
        model.connect(&qp, &qp)?;
        handles.push(QpHandle::from(&qp));
        let mut writes = None;
        if !design.is_header_only {
            let near = model.qp(Transport::UC, capacity(0), &mut core)?;
            let far = model.qp(Transport::UC, QpCapacity::default(), &mut server.core)?;
            model.pair(&near, &far)?;
            writes = Some((Outbox::new(near), slots.sge(number * WINDOW * SLOT, 0)));
        }
        let lane = QpHandle::from(&server.lanes[number % all_lanes % design.qps].outbox.qp);
        let answers = model.mr(CLIENT, WINDOW * ANSWER_ROOM)?;
        let datagrams = Outbox::new(qp);
        model
            .spawn(Client { core, caller: caller(number), datagrams, writes, lane, answers }.run());
    }
    for server in servers {
        model.spawn(Server { clients: handles.clone(), ..server }.run());
    }
    let measurement = model.steady(SERVER, REQUESTS.max((4 * count * WINDOW) as u64))?;
    Ok(Outcome::rate(profile, &measurement, &[SERVER]).named(design.variant))
}
