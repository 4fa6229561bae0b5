// SPDX-License-Identifier: GPL-2.0

//! The two queues of a kernel QP.

use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

use super::{
    cq::{Attachment, Source},
    entries, errno,
    memory::QueueMemory,
    KernelCq, KernelDoorbell, KernelSrq, List,
};
use crate::{
    abi::{
        command::CreateQp,
        ids::Mkey,
        qp::{Path, QpState, Transport},
        queue::{QpCapacity, QpPlan, RecvQueue, Segment, SendQueue, SendRequest},
        wqe::{AtomicOperands, Registration, SendFlags, SendOpcode},
    },
    commands::dead_device_error,
    hca::Hca,
    rdma::{Operation, QpInit, QpToken, QpType, RecvWr, Remote, SendWr},
};

/// A ring, and the state that its QP was last modified to.
type Queue<R> = Pin<KBox<SpinLockIrq<(R, QpState)>>>;

pub(crate) struct KernelQp {
    send: Queue<SendQueue<QueueMemory>>,
    /// A QP that uses an SRQ has none.
    recv: Option<Queue<RecvQueue<QueueMemory>>>,
    attachments: [Attachment; 2],
    signal_all: bool,
    is_datagram: bool,
    is_management: bool,
}

fn queue<R>(ring: R) -> Result<Queue<R>> {
    let closed = (ring, QpState::RESET);
    KBox::pin_init(new_spinlock_irq!(closed), GFP_KERNEL)
}

impl KernelQp {
    /// Makes the queues for the QP that `command` numbers, and adds them to it.
    pub(crate) fn new(
        hca: &Hca<'_>,
        command: &mut CreateQp,
        [send_cq, recv_cq]: [&Arc<KernelCq>; 2],
        srq: Option<&Arc<KernelSrq>>,
        token: QpToken,
        init: &QpInit,
    ) -> Result<Self> {
        if init.capacity.inline_data > 0 {
            return Err(EINVAL);
        }
        let of_own_queue = |number| if srq.is_none() { number } else { 0 };
        let wanted = QpCapacity {
            send_wqes: init.capacity.send_wr,
            recv_wqes: of_own_queue(init.capacity.recv_wr),
            send_sges: init.capacity.send_sge,
            recv_sges: of_own_queue(init.capacity.recv_sge),
            inline: 0,
        };
        let (number, plan) = (
            command.qp,
            QpPlan::holding(command.transport, wanted).ok_or(EINVAL)?,
        );
        let (memory, pages) = QueueMemory::new(hca.function, plan.bytes())?;
        let receives = srq.map_or_else(
            || Source::Log(plan.recv_log(memory.clone())),
            |srq| Source::Shared(srq.clone()),
        );
        let send = Attachment::new(
            send_cq,
            2 * number.0,
            token,
            Source::Log(plan.send_log(memory.clone())),
        )?;
        let recv = Attachment::new(recv_cq, 2 * number.0 + 1, token, receives)?;
        *command = CreateQp {
            pages,
            page: hca.doorbell.number,
            send_tag: send.tag,
            recv_tag: recv.tag,
            shape: plan.shape,
            privileged: 1,
            ..*command
        };
        Ok(Self {
            send: queue(SendQueue::new(memory.clone(), &plan, number))?,
            recv: srq
                .is_none()
                .then(|| queue(RecvQueue::new(memory, &plan, number)))
                .transpose()?,
            attachments: [send, recv],
            signal_all: init.signal_all,
            is_datagram: command.transport == Transport::UD,
            is_management: matches!(init.kind, QpType::Subnet | QpType::General),
        })
    }

    pub(crate) fn post_sends<'a, 'bound: 'a>(
        &self,
        doorbell: &KernelDoorbell<'_>,
        mut requests: impl Iterator<Item = Result<SendWr<'a, Hca<'bound>>>>,
    ) -> Result {
        let (ring, state) = &mut *self.send.lock();
        // The QPs of a dead device are in error, so they take requests, and polling flushes them.
        let is_dead = doorbell.is_dead();
        let will_flush = is_dead || *state == QpState::ERROR;
        if !will_flush && !matches!(*state, QpState::RTS | QpState::SQD) {
            return Err(EINVAL);
        }
        let outcome = requests.try_for_each(|wr| {
            let wr = wr?;
            if is_dead && self.is_management && !dead_device_takes(&wr.operation) {
                return Err(dead_device_error());
            }
            let request = match wr.operation {
                Operation::Write { .. } if self.is_datagram && will_flush => flushed_datagram(),
                operation => request(operation)?,
            };
            let flags = SendFlags::SIGNALLED.when(wr.signalled || self.signal_all)
                | SendFlags::SOLICITED.when(wr.solicited)
                | SendFlags::FENCE.when(wr.fence);
            ring.post(
                &SendRequest {
                    id: wr.id,
                    flags,
                    ..request
                },
                entries(wr.list, &mut List::default())?,
            )
            .map_err(errno)
        });
        if let Some((bell, pushed)) = ring.take_doorbell() {
            doorbell.with(|writer| writer.push(bell, pushed)).ok();
        }
        outcome
    }

    pub(crate) fn post_recvs<'a>(
        &self,
        doorbell: &KernelDoorbell<'_>,
        mut requests: impl Iterator<Item = RecvWr<'a>>,
    ) -> Result {
        let (ring, state) = &mut *self.recv.as_ref().ok_or(EINVAL)?.lock();
        if *state == QpState::RESET {
            return Err(EINVAL);
        }
        let outcome = requests.try_for_each(|wr| {
            ring.post(wr.id, entries(wr.list, &mut List::default())?)
                .map_err(errno)
        });
        if let Some(flush) = ring.publish() {
            doorbell.ring(flush).ok();
        }
        outcome
    }

    /// Follows the QP into a state that the device has just put it in.
    pub(crate) fn enter(&self, state: QpState) {
        let reset = state == QpState::RESET;
        if reset {
            self.attachments.iter().for_each(Attachment::purge);
        }
        {
            // The two locks are of one class, so they must not nest.
            let (ring, known) = &mut *self.send.lock();
            *known = state;
            if reset {
                ring.reset();
            }
        }
        if let Some(recv) = &self.recv {
            let (ring, known) = &mut *recv.lock();
            *known = state;
            if reset {
                ring.reset();
            }
        }
    }
}

/// Whether a management QP of a dead device takes this MAD, or fails its post at once.
///
/// ib_mad waits for the response even to a flushed MAD, and retries it, and recovery waits for
/// ib_mad's clients. So a dead device refuses MADs. But if the first post of a DREQ fails, ib_cm never
/// reports the disconnection, for which NFS/RDMA then waits for ever. ib_cm gives each message an AH of
/// its own, so this takes the first MAD of an AH. Its retry is refused, and ib_cm reports a timeout.
fn dead_device_takes(operation: &Operation<'_, Hca<'_>>) -> bool {
    matches!(operation, Operation::Send { to: Some(peer), .. } if peer.is_first_use)
}

/// What a UD QP in the error state gets in place of a request that UD does not have. `ib_drain_sq`
/// posts an RDMA WRITE whatever the QP's type, and needs only its flush.
fn flushed_datagram() -> SendRequest {
    SendRequest {
        opcode: SendOpcode::SEND,
        segment: Segment::Datagram(Path::default()),
        ..Default::default()
    }
}

fn request(operation: Operation<'_, Hca<'_>>) -> Result<SendRequest> {
    let to = |opcode, Remote { address, key }| SendRequest {
        opcode,
        remote_key: Mkey(key),
        remote_address: address,
        ..Default::default()
    };
    let keyed = |opcode, key| to(opcode, Remote { address: 0, key });
    let atomic = |opcode, at, swap_or_add, compare| SendRequest {
        segment: Segment::Atomic(AtomicOperands {
            swap_or_add,
            compare,
        }),
        ..to(opcode, at)
    };
    let with = |request, immediate: Option<_>, opcode| {
        immediate.map_or(request, |immediate| SendRequest {
            opcode,
            immediate,
            ..request
        })
    };
    Ok(match operation {
        Operation::Send {
            to: None,
            immediate,
        } => with(
            keyed(SendOpcode::SEND, 0),
            immediate,
            SendOpcode::SEND_IMMEDIATE,
        ),
        Operation::Send {
            to: Some(peer),
            immediate,
        } => {
            let request = to(
                SendOpcode::SEND,
                Remote {
                    address: peer.pkey_index.into(),
                    key: peer.qkey,
                },
            );
            let request = SendRequest {
                target: peer.qp & 0xff_ffff,
                segment: Segment::Datagram(peer.path.into()),
                ..request
            };
            with(request, immediate, SendOpcode::SEND_IMMEDIATE)
        }
        Operation::SendInvalidate(key) => keyed(SendOpcode::SEND_INVALIDATE, key),
        Operation::Write {
            to: target,
            immediate,
        } => with(
            to(SendOpcode::WRITE, target),
            immediate,
            SendOpcode::WRITE_IMMEDIATE,
        ),
        Operation::Read(source) => to(SendOpcode::READ, source),
        Operation::CompareSwap { at, compare, swap } => {
            atomic(SendOpcode::COMPARE_SWAP, at, swap, compare)
        }
        Operation::FetchAdd { at, add } => atomic(SendOpcode::FETCH_ADD, at, add, 0),
        Operation::Invalidate(key) => keyed(SendOpcode::INVALIDATE, key),
        Operation::Register(fast) => {
            let pages = fast.region.translation(fast.iova, fast.page_size)?;
            let region = Registration {
                pages,
                length: fast.length,
                access: fast.access.into(),
                reserved: [0; 7],
            };
            SendRequest {
                segment: Segment::Register(region),
                ..to(
                    SendOpcode::REGISTER,
                    Remote {
                        address: fast.iova,
                        key: fast.key,
                    },
                )
            }
        }
    })
}
