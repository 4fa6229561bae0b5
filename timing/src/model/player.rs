//! The programs that play a workload.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use vhca_abi::{
    ids::{Lid, Mkey},
    limits::MAX_INLINE,
    qp::{Path, Transport},
    queue::{Segment, SendRequest},
    wqe::{AtomicOperands, SendFlags, SendOpcode, Sge},
};
use vhca_sim::{QpHandle, Settings};

use super::{
    host::{Core, Data, Inbox, Receiver, Sender, take_doorbell},
    spin_lock::SpinLock,
    workload::{Place, Request, Thread},
};
use crate::Error;

/// The receives that a QP has posted. Each is posted again as soon as it has completed.
pub(super) const RECEIVES: u32 = 256;
/// The operands of every modelled atomic.
pub(crate) const ADD_ONE: Segment = Segment::Atomic(AtomicOperands { swap_or_add: 1, compare: 0 });
static ZEROES: [u8; MAX_INLINE as usize] = [0; _];

/// Addresses a datagram to a QP of the model.
pub(crate) fn datagram_to(peer: QpHandle, opcode: SendOpcode) -> SendRequest {
    SendRequest {
        segment: Segment::Datagram(Path { lid: Lid(peer.node as u16 + 1), ..Path::default() }),
        target: peer.number.0,
        ..SendRequest::new(opcode, Mkey(Settings::default().0.qkey.0), 0)
    }
}

/// Keeps a node's receives posted.
pub(super) struct Sink {
    pub(super) core: Core,
    pub(super) receivers: Vec<Receiver>,
    pub(super) room: Sge,
}

impl Sink {
    pub(super) async fn run(mut self) -> Result<(), Error> {
        for (id, receiver) in (0..).zip(&mut self.receivers) {
            (0..RECEIVES).try_for_each(|_| self.core.post_recv(receiver, id, self.room))?;
        }
        loop {
            for _ in 0..self.core.notice().await.completions {
                let id = self.core.completion()?.id;
                self.core.post_recv(&mut self.receivers[id as usize], id, self.room)?;
            }
        }
    }
}

/// Plays one thread.
pub(super) struct Runner {
    pub(super) core: Core,
    pub(super) thread: Rc<Thread>,
    pub(super) mrs: Rc<[Sge]>,
    pub(super) handles: Rc<[QpHandle]>,
    pub(super) index: usize,
    pub(super) progress: Rc<Progress>,
}

/// What the completions change.
#[derive(Default)]
pub(super) struct Progress {
    /// The send queues, by their QP's index.
    pub(super) queues: BTreeMap<usize, Queue>,
    /// For each thread, the signalled requests in progress and its core's inbox.
    pub(super) threads: Vec<(Cell<u32>, Rc<Inbox>)>,
}

pub(super) struct Queue {
    sender: RefCell<Sender>,
    depth: u32,
    longest_batch: u32,
    in_progress: Cell<u32>,
    unsignalled: Cell<u32>,
    /// The lock of a QP that several threads post to.
    lock: Option<Rc<SpinLock>>,
    /// Those of its threads that wait for room.
    waiting: RefCell<BTreeSet<usize>>,
}

impl Queue {
    pub(super) fn new(
        sender: Sender,
        depth: u32,
        longest_batch: u32,
        lock: Option<Rc<SpinLock>>,
    ) -> Self {
        Self {
            sender: sender.into(),
            depth,
            longest_batch,
            in_progress: Cell::new(0),
            unsignalled: Cell::new(0),
            lock,
            waiting: RefCell::default(),
        }
    }
}

/// What a WR's id says: which thread has posted it, and which queue then has room for how many requests.
struct Id {
    thread: usize,
    qp: usize,
    requests: u32,
}

impl Id {
    const BITS: u32 = 21;

    fn pack(self) -> u64 {
        [self.thread as u64, self.qp as u64, self.requests.into()]
            .into_iter()
            .fold(0, |id, part| (id << Self::BITS) | part)
    }

    fn unpack(id: u64) -> Self {
        let part = |nth: u32| (id >> (nth * Self::BITS)) as u32 % (1 << Self::BITS);
        Self { thread: part(2) as usize, qp: part(1) as usize, requests: part(0) }
    }
}

impl Progress {
    /// Has `core` take a completion, and wakes the threads of a shared QP that wait for it.
    fn complete(&self, core: &mut Core) -> Result<(), Error> {
        let Id { thread, qp, requests } = Id::unpack(core.completion()?.id);
        let queue = self.queues.get(&qp).ok_or(Error::Lost)?;
        queue.in_progress.update(|count| count - requests);
        self.threads[thread].0.update(|count| count - 1);
        if queue.lock.is_some() {
            let mut waiting = queue.waiting.take();
            waiting.insert(thread);
            for thread in waiting {
                self.threads[thread].1.wake(&core.world.clock);
            }
        }
        Ok(())
    }

    /// Polls the CQ of a shared QP, in place of whichever of its threads would.
    pub(super) async fn poll(self: Rc<Self>, mut core: Core) -> Result<(), Error> {
        loop {
            for _ in 0..core.notice().await.completions {
                self.complete(&mut core)?;
            }
        }
    }
}

impl Runner {
    pub(super) async fn run(&mut self, quota: u64) -> Result<(), Error> {
        let (thread, progress) = (self.thread.clone(), self.progress.clone());
        let mut posted = 0;
        for batch in thread.batches().cycle() {
            if posted >= quota {
                break;
            }
            let queue = progress.queues.get(&batch[0].qp).ok_or(Error::Lost)?;
            self.make_room(queue, batch).await?;
            if let Some(lock) = &queue.lock {
                lock.acquire(&mut self.core).await;
            }
            batch.iter().try_for_each(|request| self.post(queue, request))?;
            let doorbell = take_doorbell(&mut queue.sender.borrow_mut());
            self.core.write_doorbell(doorbell).await?;
            if let Some(lock) = &queue.lock {
                lock.release(&mut self.core).await;
            }
            posted += batch.len() as u64;
        }
        Ok(())
    }

    async fn make_room(&mut self, queue: &Queue, batch: &[Request]) -> Result<(), Error> {
        let signalled = &self.progress.threads[self.index].0;
        let signals = batch.iter().filter(|request| request.is_signalled).count().max(1) as u32;
        let mut most_signalled = self.thread.window.saturating_sub(signals);
        if self.thread.waits_for_all && signalled.get() > most_signalled {
            most_signalled = 0;
        }
        let wanted = || queue.in_progress.get() + batch.len() as u32;
        while signalled.get() > most_signalled || wanted() > queue.depth {
            if queue.lock.is_some() && wanted() > queue.depth {
                queue.waiting.borrow_mut().insert(self.index);
            }
            for _ in 0..self.core.notice().await.completions {
                self.progress.complete(&mut self.core)?;
            }
        }
        queue.in_progress.set(wanted());
        Ok(())
    }

    fn post(&mut self, queue: &Queue, request: &Request) -> Result<(), Error> {
        let at = |Place { mr, offset }| {
            let start: Sge = self.mrs[mr];
            Sge { address: start.address + offset, length: request.length, ..start }
        };
        let requests = queue.unsignalled.get() + 1;
        // A queue that is full of unsignalled requests would never have room again.
        let must_signal = request.ends_batch && requests + queue.longest_batch > queue.depth;
        let is_signalled = request.is_signalled || must_signal;
        let peer = self.handles[request.peer];
        let remote = at(request.remote);
        let mut wr = match peer.transport {
            Transport::UD => datagram_to(peer, request.opcode),
            _ => SendRequest::new(request.opcode, remote.key, remote.address),
        };
        if request.opcode.is_atomic() {
            wr.segment = ADD_ONE;
        }
        wr.id = Id { thread: self.index, qp: request.qp, requests }.pack();
        wr.flags = SendFlags::SIGNALLED.when(is_signalled);
        let data = match ZEROES.get(..request.length as usize) {
            Some(bytes) if request.is_inline => Data::Inline(bytes),
            _ => Data::At(at(request.local)),
        };
        queue.unsignalled.set(if is_signalled { 0 } else { requests });
        self.progress.threads[self.index].0.update(|count| count + u32::from(is_signalled));
        self.core.post(&mut queue.sender.borrow_mut(), &wr, data)
    }
}
