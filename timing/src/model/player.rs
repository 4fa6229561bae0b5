//! The programs that play a workload.

use std::{collections::BTreeMap, rc::Rc};

use vhca_abi::{
    ids::{Lid, Mkey},
    limits::MAX_INLINE,
    qp::{Path, Transport},
    queue::{Segment, SendRequest},
    wqe::{AtomicOperands, SendFlags, SendOpcode, Sge},
};
use vhca_sim::{QpHandle, Settings};

use super::{
    host::{Core, Data, Receiver, Sender},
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
    /// The send queues, by their QP's index.
    pub(super) queues: BTreeMap<usize, Queue>,
    pub(super) signalled: u32,
}

pub(super) struct Queue {
    sender: Sender,
    depth: u32,
    longest_batch: u32,
    in_progress: u32,
    unsignalled: u32,
}

impl Queue {
    pub(super) fn new(sender: Sender, depth: u32, longest_batch: u32) -> Self {
        Self { sender, depth, longest_batch, in_progress: 0, unsignalled: 0 }
    }
}

impl Runner {
    pub(super) async fn run(&mut self, quota: u64) -> Result<(), Error> {
        let thread = self.thread.clone();
        let mut posted = 0;
        for batch in thread.batches().cycle() {
            if posted >= quota {
                break;
            }
            self.make_room(batch).await?;
            self.post(batch).await?;
            posted += batch.len() as u64;
        }
        Ok(())
    }

    async fn make_room(&mut self, batch: &[Request]) -> Result<(), Error> {
        let signals = batch.iter().filter(|request| request.is_signalled).count().max(1) as u32;
        let mut most_signalled = self.thread.window.saturating_sub(signals);
        if self.thread.waits_for_all && self.signalled > most_signalled {
            most_signalled = 0;
        }
        let is_full = |queue: &Queue| queue.in_progress + batch.len() as u32 > queue.depth;
        while self.signalled > most_signalled || self.queues.get(&batch[0].qp).is_some_and(is_full)
        {
            for _ in 0..self.core.notice().await.completions {
                let id = self.core.completion()?.id;
                self.queues.get_mut(&((id >> 32) as usize)).ok_or(Error::Lost)?.in_progress -=
                    id as u32;
                self.signalled -= 1;
            }
        }
        Ok(())
    }

    async fn post(&mut self, batch: &[Request]) -> Result<(), Error> {
        let queue = self.queues.get_mut(&batch[0].qp).ok_or(Error::Lost)?;
        for request in batch {
            let at = |Place { mr, offset }| {
                let start: Sge = self.mrs[mr];
                Sge { address: start.address + offset, length: request.length, ..start }
            };
            queue.in_progress += 1;
            queue.unsignalled += 1;
            // A queue that is full of unsignalled requests would never have room again.
            let must_signal =
                request.ends_batch && queue.unsignalled + queue.longest_batch > queue.depth;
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
            // The id says which queue has room again, and for how many requests.
            wr.id = ((request.qp as u64) << 32) | u64::from(queue.unsignalled);
            wr.flags = SendFlags::SIGNALLED.when(is_signalled);
            let data = match ZEROES.get(..request.length as usize) {
                Some(bytes) if request.is_inline => Data::Inline(bytes),
                _ => Data::At(at(request.local)),
            };
            self.core.post(&mut queue.sender, &wr, data)?;
            if is_signalled {
                queue.unsignalled = 0;
                self.signalled += 1;
            }
        }
        self.core.ring(&mut queue.sender).await
    }
}
