//! Programs that only post a fixed list of requests, again and again, as fast as they can.

use std::{cell::RefCell, rc::Rc};

use vhca_abi::{
    limits::GRH_BYTES,
    memory::Access,
    qp::{QpState, Transport},
    queue::QpCapacity,
    wqe::{SendOpcode, Sge},
};
use vhca_sim::{PAGE_SHIFT, QpHandle};

use super::{
    Card, Duty, Measurement, Model,
    player::{Queue, RECEIVES, Runner, Sink},
};
use crate::Error;

/// The device reads software's count each time that it has gone round a CQ.
const LEAST_CQ_ENTRIES: u32 = 256;

#[derive(Clone, Default)]
pub(crate) struct Workload {
    pub(crate) cards: Vec<Card>,
    pub(crate) qps: Vec<QpSpec>,
    pub(crate) mrs: Vec<MrSpec>,
    pub(crate) threads: Vec<Thread>,
}

#[derive(Clone, Copy)]
pub(crate) struct QpSpec {
    pub(crate) node: usize,
    pub(crate) transport: Transport,
    /// The requests that the send queue holds. The queue grows to hold the largest batch.
    pub(crate) depth: u32,
    /// The index of the peer. A UD QP is its own peer.
    pub(crate) peer: usize,
    /// The MTU's code, if that is not the largest.
    pub(crate) mtu: Option<u8>,
    /// The READs in progress, if they are not the most.
    pub(crate) reads: Option<u8>,
}

#[derive(Clone, Copy)]
pub(crate) struct MrSpec {
    pub(crate) node: usize,
    pub(crate) bytes: u64,
    /// The MR's page size, or `None` if it is in device memory.
    pub(crate) page_shift: Option<u8>,
}

/// A core's program. No other thread may use its QPs.
#[derive(Clone)]
pub(crate) struct Thread {
    pub(crate) node: usize,
    /// The requests, of which the last ends a batch.
    pub(crate) requests: Vec<Request>,
    /// The most signalled requests in progress.
    pub(crate) window: u32,
    /// With a full window the thread waits for all its requests, and not just for room.
    pub(crate) waits_for_all: bool,
    /// The thread's share of [`Workload::finish`], in requests.
    pub(crate) quota: u64,
}

/// A send WR. All the requests of a batch have the same QP.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request {
    pub(crate) qp: usize,
    pub(crate) peer: usize,
    pub(crate) opcode: SendOpcode,
    pub(crate) length: u32,
    pub(crate) is_signalled: bool,
    pub(crate) is_inline: bool,
    pub(crate) local: Place,
    pub(crate) remote: Place,
    pub(crate) ends_batch: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub(crate) mr: usize,
    pub(crate) offset: u64,
}

impl QpSpec {
    pub(crate) fn new(node: usize, transport: Transport, depth: u32, peer: usize) -> Self {
        Self { node, transport, depth, peer, mtu: None, reads: None }
    }
}

impl MrSpec {
    /// Registers the MR, and returns an SGE for its start.
    fn register(&self, model: &Model) -> Result<Sge, Error> {
        let context = &model.world.nics[self.node].context;
        let mut sim = model.sim();
        Ok(match self.page_shift {
            Some(page_shift) => sim.register_scratch(context, self.bytes, page_shift)?,
            None => sim.register_on_device(context, 0, self.bytes as usize, Access::ALL)?.sge(0, 0),
        })
    }
}

impl Request {
    /// A signalled request that has a doorbell of its own, with no QP or MR chosen yet.
    pub(crate) fn single(opcode: SendOpcode, length: u32) -> Self {
        Self { opcode, length, is_signalled: true, ends_batch: true, ..Self::default() }
    }

    fn needs_receive(&self) -> bool {
        self.opcode != SendOpcode::WRITE && !self.opcode.is_rd_atomic()
    }
}

impl Thread {
    pub(crate) fn new(node: usize, requests: Vec<Request>, window: u32) -> Self {
        Self { node, requests, window, waits_for_all: false, quota: 0 }
    }

    pub(crate) fn batches(&self) -> impl Iterator<Item = &[Request]> + Clone {
        self.requests.split_inclusive(|request| request.ends_batch)
    }
}

impl Workload {
    pub(crate) fn between(cards: [Card; 2]) -> Self {
        Self { cards: cards.into(), ..Self::default() }
    }

    /// Adds a QP on each of the first two nodes, as each other's peers. Returns their indices.
    pub(crate) fn add_pair(&mut self, transport: Transport, depth: u32) -> [usize; 2] {
        let pair = [self.qps.len(), self.qps.len() + 1];
        for node in [0, 1] {
            let peer = if transport == Transport::UD { pair[node] } else { pair[1 - node] };
            self.qps.push(QpSpec::new(node, transport, depth, peer));
        }
        pair
    }

    /// Adds an MR of small pages, and returns its start.
    pub(crate) fn add_mr(&mut self, node: usize, bytes: u64) -> Place {
        self.mrs.push(MrSpec { node, bytes, page_shift: Some(PAGE_SHIFT) });
        Place { mr: self.mrs.len() - 1, offset: 0 }
    }

    /// Lets the threads run for ever, and measures `requests` of those from `node`.
    pub(crate) fn steady(&self, node: usize, requests: u64) -> Result<Measurement, Error> {
        let (mut model, runners) = self.build()?;
        for mut runner in runners {
            model.spawn(async move { runner.run(u64::MAX).await });
        }
        model.steady(node, requests)
    }

    /// Measures the time that all threads take for their quotas, once the caches are warm.
    pub(crate) fn finish(&self) -> Result<Measurement, Error> {
        let (mut model, runners) = self.build()?;
        let resting = Rc::new(RefCell::new(runners));
        let mut pass = || {
            let runners = resting.take();
            let count = runners.len();
            for mut runner in runners {
                let resting = resting.clone();
                model.spawn(async move {
                    runner.run(runner.thread.quota).await?;
                    resting.borrow_mut().push(runner);
                    Ok(())
                });
            }
            let measurement = model.measure(None)?;
            if resting.borrow().len() == count { Ok(measurement) } else { Err(Error::Lost) }
        };
        pass().and_then(|_| pass())
    }

    fn build(&self) -> Result<(Model, Vec<Runner>), Error> {
        let mut model = Model::new(&self.cards)?;
        let needs = self.needs();
        let mrs: Rc<[_]> =
            self.mrs.iter().map(|mr| mr.register(&model)).collect::<Result<_, _>>()?;
        let mut sinks = Vec::new();
        for node in 0..self.cards.len() {
            let own = needs.iter().zip(&self.qps).filter(|(_, qp)| qp.node == node);
            let room =
                GRH_BYTES + own.filter_map(|(need, _)| need.longest_receive).max().unwrap_or(0);
            let room = model.scratch(node, room)?;
            let core = model.core(node, 4 * RECEIVES, Duty::Unseen)?;
            sinks.push(Sink { core, receivers: Vec::new(), room });
        }
        let mut runners = Vec::new();
        for thread in &self.threads {
            let longest = thread.batches().map(<[_]>::len).max().unwrap_or(0) as u32;
            let entries = thread.window.max(longest + 1).max(LEAST_CQ_ENTRIES);
            runners.push(Runner {
                core: model.core(thread.node, entries, Duty::Polls)?,
                thread: Rc::new(thread.clone()),
                mrs: mrs.clone(),
                handles: Rc::new([]),
                queues: Default::default(),
                signalled: 0,
            });
        }

        let mut handles = Vec::new();
        for (index, (qp, need)) in self.qps.iter().zip(&needs).enumerate() {
            let sink = &mut sinks[qp.node];
            let depth = qp.depth.max(need.longest_batch);
            let capacity = QpCapacity {
                send_wqes: if need.thread.is_some() { depth } else { 1 },
                recv_wqes: need.longest_receive.map_or(1, |_| RECEIVES),
                inline: need.inline,
                ..QpCapacity::default()
            };
            let (core, receiving) = match need.thread {
                Some(thread) => (&mut runners[thread].core, Some(&mut sink.core)),
                None => (&mut sink.core, None),
            };
            let end = model.qp_with(qp.transport, capacity, core, receiving, None)?;
            handles.push(QpHandle::from(&end));
            if let Some(thread) = need.thread {
                runners[thread]
                    .queues
                    .insert(index, Queue::new(end.send, depth, need.longest_batch));
            }
            sink.receivers.extend(need.longest_receive.map(|_| end.recv));
        }
        for (qp, &handle) in self.qps.iter().zip(&handles) {
            let mut settings = model.settings(qp.node);
            settings.0.mtu = qp.mtu.unwrap_or(settings.0.mtu);
            settings.0.requester_reads =
                qp.reads.unwrap_or(u8::MAX).clamp(1, settings.0.requester_reads);
            model.sim().connect(handle, handles[qp.peer], settings, QpState::RTS)?;
        }
        let handles: Rc<[_]> = handles.into();
        runners.iter_mut().for_each(|runner| runner.handles = handles.clone());
        sinks.into_iter().for_each(|sink| model.spawn(sink.run()));
        Ok((model, runners))
    }

    /// What the threads ask of each QP.
    fn needs(&self) -> Vec<Need> {
        let mut needs = vec![Need::default(); self.qps.len()];
        for (index, thread) in self.threads.iter().enumerate() {
            for (request, batch) in
                thread.batches().flat_map(|batch| batch.iter().zip(std::iter::repeat(batch.len())))
            {
                let need = &mut needs[request.qp];
                need.thread = Some(index);
                need.longest_batch = need.longest_batch.max(batch as u32);
                need.inline = need.inline.max(if request.is_inline { request.length } else { 0 });
                let longest = &mut needs[request.peer].longest_receive;
                *longest = (*longest).max(request.needs_receive().then_some(request.length));
            }
        }
        needs
    }
}

#[derive(Clone, Copy, Default)]
struct Need {
    thread: Option<usize>,
    longest_batch: u32,
    inline: u32,
    longest_receive: Option<u32>,
}
