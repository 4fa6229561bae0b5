//! The program that the native benchmark plays: its objects, and how it posts and polls.

use vhca_abi::{
    cqe::CqeStatus,
    limits::PAGE_BYTES,
    memory::{Access, PageRights},
    pci::Register,
    queue::{PollError, QpCapacity, SendRequest, Uar, WorkQueue},
    wqe::{SendFlags, SendOpcode},
};
use vhca_server::Engine;

use crate::{
    driver::Sim,
    error::Error,
    verbs::{Context, Cq, Mr, Qp, Settings},
};

/// The WRs that one doorbell announces, as with perftest's `-l 16`.
pub(super) const BATCH: usize = 16;
/// The WRs that a send queue holds, which is perftest's default.
pub(super) const DEPTH: usize = 128;

/// What the requester's HCA holds. Each QP has a peer on the other HCA.
#[derive(Clone, Copy)]
pub struct Population {
    /// The QPs that are used.
    pub active_qps: usize,
    /// The QPs that are not used, in the same context.
    pub idle_qps: usize,
    /// Further contexts, each with a CQ and a QP that is not used.
    pub idle_contexts: usize,
    /// The size of the MR at each end.
    pub buffer_bytes: usize,
    /// Whether the MRs use ODP, with every page present.
    pub is_odp: bool,
}

impl Default for Population {
    /// A lone QP, and MRs of more than one page, so that they need an MTT.
    fn default() -> Self {
        Self {
            active_qps: 1,
            idle_qps: 0,
            idle_contexts: 0,
            buffer_bytes: 2 * PAGE_BYTES,
            is_odp: false,
        }
    }
}

pub(super) struct Client {
    pub(super) context: Context,
    cq: Cq,
    /// The active QPs.
    pub(super) qps: Vec<Qp>,
    local: Mr,
    remote: Mr,
    pub(super) buffer_bytes: usize,
}

impl Client {
    pub(super) fn new(sim: &mut Sim, population: Population) -> Result<Self, Error> {
        Self::between(sim, [0, 1], DEPTH, population)
    }

    /// A client on the first of two nodes, whose send queues hold `depth` WRs.
    pub(super) fn between(
        sim: &mut Sim,
        [node, peer]: [usize; 2],
        depth: usize,
        population: Population,
    ) -> Result<Self, Error> {
        let Population { active_qps, idle_qps, idle_contexts, buffer_bytes, is_odp } = population;
        let context = sim.open(node)?;
        let peer = sim.open(peer)?;
        let mut cq = sim.create_cq(&context, DEPTH as u32)?;
        let mut peer_cq = sim.create_cq(&peer, 1)?;
        let mut connect = |sim: &mut Sim, context: &Context, cq: &mut Cq| {
            let capacity = QpCapacity { send_wqes: depth as u32, ..QpCapacity::default() };
            let qp = sim.create_qp(context, cq, capacity)?;
            let other = sim.create_qp(&peer, &mut peer_cq, capacity)?;
            sim.connect_pair(&qp, &other, Settings::largest_mtu())?;
            Ok::<_, Error>(qp)
        };
        let qps = (0..active_qps).map(|_| connect(sim, &context, &mut cq));
        let qps = qps.collect::<Result<_, _>>()?;
        for _ in 0..idle_qps {
            connect(sim, &context, &mut cq)?;
        }
        for _ in 0..idle_contexts {
            let context = sim.open(node)?;
            let mut cq = sim.create_cq(&context, 1)?;
            connect(sim, &context, &mut cq)?;
        }
        let [local, remote] = [&context, &peer].map(|context| {
            let mr = if is_odp {
                let odp = sim.register_odp(context, buffer_bytes, 0, Access::ALL)?;
                odp.map(0..odp.pages(), PageRights::ALL);
                odp.mr
            } else {
                sim.register(context, buffer_bytes, 0, Access::ALL)?
            };
            // Pages that have never been written are all one page of the host's.
            mr.memory.write(0, &vec![1; buffer_bytes]);
            Ok::<_, Error>(mr)
        });
        Ok(Self { context, cq, qps, local: local?, remote: remote?, buffer_bytes })
    }

    /// Posts `count` WRs with one doorbell. Only the last is signalled.
    #[inline]
    pub(super) fn post(
        &mut self,
        qp: usize,
        opcode: SendOpcode,
        bytes: usize,
        count: usize,
    ) -> Result<(), Error> {
        let ring = &mut self.qps[qp].send;
        let mut offset = 0;
        for index in 0..count {
            let target = self.remote.sge(offset, bytes);
            let request = SendRequest {
                id: qp as u64,
                flags: SendFlags::SIGNALLED.when(index + 1 == count),
                ..SendRequest::new(opcode, target.key, target.address)
            };
            ring.post(&request, &[self.local.sge(offset, bytes)])?;
            offset = if offset + 2 * bytes > self.buffer_bytes { 0 } else { offset + bytes };
        }
        Ok(ring.announce(&self.context)?)
    }

    /// Stands in for the wake register's trap, if the client's UAR is parked.
    #[inline]
    pub(super) fn wake(&self, engine: &Engine) {
        if let Some(uar) = self.context.take_wake() {
            engine.update(|fabric, now| {
                let (hca, env) = fabric.slot(self.context.node);
                hca.write_register(env, now, Register::WAKE.0, &uar.0.to_le_bytes());
            });
        }
    }

    /// The QP of the next completion, if there is one.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<Option<usize>, Error> {
        match self.cq.try_poll() {
            Ok(done) if done.cqe.status == CqeStatus::SUCCESS => Ok(Some(done.id as usize)),
            Ok(done) if self.context.is_dead() && done.cqe.status == CqeStatus::FLUSHED => {
                Err(Error::Stopped)
            }
            Ok(done) => Err(Error::Completion(done.cqe.status)),
            Err(PollError::DeviceDead) => Err(Error::Stopped),
            Err(PollError::Empty) => Ok(None),
        }
    }

    /// Spins until [`Client::poll`] has a completion.
    #[inline]
    pub(super) fn wait(&mut self) -> Result<usize, Error> {
        loop {
            if let Some(qp) = self.poll()? {
                return Ok(qp);
            }
        }
    }
}
