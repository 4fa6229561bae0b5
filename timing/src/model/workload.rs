//! Programs that only post a fixed list of requests, again and again, as fast as they can.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use vhca_abi::{qp::Transport, wqe::SendOpcode};
use vhca_sim::PAGE_SHIFT;

use super::{Card, Measurement};
use crate::Error;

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
    /// The QP's doorbell register, unless it has one to itself.
    pub(crate) uar: Option<Uar>,
}

/// A doorbell register that several QPs have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Uar {
    context: usize,
    register: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct MrSpec {
    pub(crate) node: usize,
    pub(crate) bytes: u64,
    /// The MR's page size, or `None` if it is in device memory.
    pub(crate) page_shift: Option<u8>,
}

/// A core's program.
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
        Self { node, transport, depth, peer, mtu: None, reads: None, uar: None }
    }
}

impl Request {
    /// A signalled request that has a doorbell of its own, with no QP or MR chosen yet.
    pub(crate) fn single(opcode: SendOpcode, length: u32) -> Self {
        Self { opcode, length, is_signalled: true, ends_batch: true, ..Self::default() }
    }

    pub(super) fn needs_receive(&self) -> bool {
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

    /// Gives the QPs of one verbs context their doorbell registers, as the card's provider does.
    pub(crate) fn share_uars(&mut self, qps: &[usize]) {
        for (nth, &qp) in qps.iter().enumerate() {
            let uars = self.cards[self.qps[qp].node].profile.uars;
            let register = nth.checked_sub(uars.own as usize).map(|nth| nth % uars.shared as usize);
            self.qps[qp].uar = register.map(|register| Uar { context: qps[0], register });
        }
    }

    /// The threads that post to each QP.
    pub(crate) fn posters(&self) -> Vec<BTreeSet<usize>> {
        let mut posters = vec![BTreeSet::new(); self.qps.len()];
        for (index, thread) in self.threads.iter().enumerate() {
            thread.batches().for_each(|batch| _ = posters[batch[0].qp].insert(index));
        }
        posters
    }

    /// The QPs of each doorbell register that more than one QP and more than one thread use.
    pub(crate) fn contended_uars(&self) -> Vec<Vec<usize>> {
        let posters = self.posters();
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for (index, qp) in
            self.qps.iter().enumerate().filter(|&(index, _)| !posters[index].is_empty())
        {
            qp.uar.into_iter().for_each(|uar| users.entry(uar).or_default().push(index));
        }
        let is_contended = |qps: &Vec<usize>| {
            qps.iter().any(|&qp| {
                posters[qp] != posters[qps[0]] || (qps.len() > 1 && posters[qp].len() > 1)
            })
        };
        users.into_values().filter(is_contended).collect()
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
}
