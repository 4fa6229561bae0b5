// SPDX-License-Identifier: GPL-2.0

//! The work queues of a kernel client's QP.

use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use rdma::{Operation, QpInit, QpToken, QpType, RecvWr};

use super::{
    cq::{Attachment, Source},
    memory::QueueMemory,
    wr::{flushed_datagram, request, with_sges, SendWr},
    KernelCq, KernelSrq,
};
use crate::{
    abi::{
        command::CreateQp,
        qp::{QpState, Transport},
        queue::{QpCapacity, QpPlan, RecvQueue, SendQueue, SendRequest, Uar, WorkQueue},
        wqe::SendFlags,
    },
    hw::{dead_device_error, Hca, KernelUar},
};

type Locked<Q> = Pin<KBox<SpinLockIrq<Q>>>;

pub(crate) struct KernelQpParents<'a> {
    pub(crate) send_cq: &'a Arc<KernelCq>,
    pub(crate) recv_cq: &'a Arc<KernelCq>,
    pub(crate) srq: Option<&'a KernelSrq>,
}

pub(crate) struct KernelQp {
    send: Locked<SendQueue<QueueMemory>>,
    /// A QP that uses an SRQ has no receive queue.
    recv: Option<Locked<RecvQueue<QueueMemory>>>,
    attachments: [Attachment; 2],
    signal_all: bool,
    is_datagram: bool,
    is_management: bool,
}

fn locked<Q>(queue: Q) -> Result<Locked<Q>> {
    KBox::pin_init(new_spinlock_irq!(queue), GFP_KERNEL)
}

impl KernelQp {
    /// Makes the work queues for the QP that `command` numbers, and adds them to the command.
    pub(crate) fn new(
        hca: &Hca<'_>,
        command: &mut CreateQp,
        parents: KernelQpParents<'_>,
        token: QpToken,
        init: &QpInit,
    ) -> Result<Self> {
        if init.capacity.max_inline_data > 0 {
            return Err(EINVAL);
        }
        let has_recv_queue = parents.srq.is_none();
        let of_recv_queue = |number| if has_recv_queue { number } else { 0 };
        let wanted = QpCapacity {
            send_wqes: init.capacity.max_send_wr,
            recv_wqes: of_recv_queue(init.capacity.max_recv_wr),
            send_sges: init.capacity.max_send_sge,
            recv_sges: of_recv_queue(init.capacity.max_recv_sge),
            inline: 0,
        };
        let number = command.qp;
        let plan = QpPlan::holding(command.transport, wanted).ok_or(EINVAL)?;
        let (memory, pages) = QueueMemory::new(hca.function, plan.bytes())?;
        let sends = Source::Qp(plan.send_log(memory.clone()));
        let receives = match parents.srq {
            Some(srq) => srq.source(),
            None => Source::Qp(plan.recv_log(memory.clone())),
        };
        let token = Arc::new(token, GFP_KERNEL)?;
        let send = Attachment::new(parents.send_cq, 2 * number.0, sends, token.clone())?;
        let recv = Attachment::new(parents.recv_cq, 2 * number.0 + 1, receives, token)?;
        *command = CreateQp {
            pages,
            page: hca.kernel_uar.index,
            send_tag: send.cookie,
            recv_tag: recv.cookie,
            shape: plan.shape,
            privileged: 1,
            ..*command
        };
        Ok(Self {
            send: locked(SendQueue::new(memory.clone(), &plan, number))?,
            recv: has_recv_queue
                .then(|| locked(RecvQueue::new(memory, &plan, number)))
                .transpose()?,
            attachments: [send, recv],
            signal_all: init.signal_all,
            is_datagram: command.transport == Transport::UD,
            is_management: matches!(init.kind, QpType::Smi | QpType::Gsi),
        })
    }

    pub(crate) fn post_send<'a, 'bound: 'a>(
        &self,
        uar: &KernelUar<'_>,
        mut wrs: impl Iterator<Item = Result<SendWr<'a, 'bound>>>,
    ) -> Result {
        self.send.lock().post_list(uar, |queue| {
            wrs.try_for_each(|wr| {
                let wr = wr?;
                if self.is_management {
                    check_mad(uar, &wr)?;
                }
                let request = match wr.operation {
                    Operation::RdmaWrite(_) if self.is_datagram && queue.will_flush(uar) => {
                        flushed_datagram()
                    }
                    _ => request(&wr)?,
                };
                let flags = request.flags
                    | SendFlags::SIGNALLED.when(wr.signaled || self.signal_all)
                    | SendFlags::SOLICITED.when(wr.solicited)
                    | SendFlags::FENCE.when(wr.fence);
                let request = SendRequest {
                    id: wr.wr_id,
                    flags,
                    immediate: wr.immediate.unwrap_or_default(),
                    ..request
                };
                with_sges(wr.sg_list, |sges| queue.post(&request, sges))
            })
        })
    }

    pub(crate) fn post_recv<'a>(
        &self,
        uar: &KernelUar<'_>,
        mut wrs: impl Iterator<Item = RecvWr<'a>>,
    ) -> Result {
        let recv = self.recv.as_ref().ok_or(EINVAL)?;
        recv.lock().post_list(uar, |queue| {
            wrs.try_for_each(|wr| with_sges(wr.sg_list, |sges| queue.post(wr.wr_id, sges)))
        })
    }

    /// Follows the QP into a state that the device has just put it in.
    pub(crate) fn enter(&self, state: QpState) {
        if state == QpState::RESET {
            self.attachments.iter().for_each(Attachment::purge);
        }
        self.send.lock().enter(state);
        if let Some(recv) = &self.recv {
            recv.lock().enter(state);
        }
    }
}

/// Fails the post of a MAD at once if the device is dead, except for the first MAD of an AH.
///
/// `ib_mad` waits for the response even to a flushed MAD, and retries it, and recovery waits for
/// `ib_mad`'s clients. So a dead device refuses MADs. But if the first post of a DREQ fails,
/// `ib_cm` never reports the disconnection, for which NFS/RDMA then waits for ever. `ib_cm` gives
/// each message an AH of its own, so that post succeeds. Its retry is refused, and `ib_cm` reports
/// a timeout.
fn check_mad(uar: &KernelUar<'_>, wr: &SendWr<'_, '_>) -> Result {
    let is_first = matches!(&wr.operation, Operation::Send(Some(peer)) if peer.ah.take_first_mad());
    if uar.is_dead() && !is_first {
        return Err(dead_device_error());
    }
    Ok(())
}
