//! What a provider does: contexts, regions, CQs and QPs. Objects last as long as the [`Sim`],
//! unless a command destroys them.

use std::{cell::RefCell, rc::Rc};

use vhca_abi::{
    command::{ContextKind, CreateCq, CreateKey, CreateQp, ModifyQp, OpenPage, QueryQp, Status},
    cqe::{CqShape, Cqe},
    doorbell::Doorbell,
    ids::{CqNumber, Key, PageNumber, PdNumber, Psn, QpNumber},
    limits::{MAX_READS, PAGE_BYTES},
    memory::Access,
    qp::{Path, QpAttributes, QpMask, QpState, Transport},
    ring::{
        CompletionRing, DeviceGone, DoorbellWriter, PostError, QpCapacity, QpPlan, RecvRing,
        SendRing, WorkLog,
    },
    wqe::Sge,
};

use crate::{Memory, Sim, driver::COMPLETION_QUEUE};

/// Where a region's first page seems to be.
const REGION_BASE: u64 = 0x7f00_0000_0000;

/// A doorbell page, with a protection domain of its own.
#[derive(Clone)]
pub struct Context {
    /// Its node.
    pub node: usize,
    /// Its page.
    pub page: PageNumber,
    /// Its status page.
    pub status: Memory,
    writer: Rc<RefCell<DoorbellWriter<Memory>>>,
}

/// Registered memory.
#[derive(Clone)]
pub struct Region {
    /// Its bytes.
    pub memory: Memory,
    /// Its address under the key.
    pub address: u64,
    /// Its key.
    pub key: Key,
}

/// A completion queue.
pub struct Cq {
    /// Its number.
    pub number: CqNumber,
    /// Its ring.
    pub ring: CompletionRing<Memory>,
    logs: Vec<WorkLog<Memory>>,
}

/// A CQE, with the id of its request.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// The id.
    pub id: u64,
    /// The entry.
    pub cqe: Cqe,
}

/// A queue pair.
pub struct Qp {
    /// Its number.
    pub number: QpNumber,
    /// Its context.
    pub context: Context,
    /// Its send queue. [`Sim::ring`] announces what is posted there.
    pub send: SendRing<Memory>,
    /// Its receive queue.
    pub recv: RecvRing<Memory>,
    /// The memory of both.
    pub memory: Memory,
    /// The layout of that memory.
    pub plan: QpPlan,
}

/// The attributes of a connection. [`Sim::connect`] fills in the peer.
#[derive(Clone, Copy)]
pub struct Settings(pub QpAttributes);

impl Default for Settings {
    /// Every right, the usual retries, and PSNs that wrap within the first few packets.
    fn default() -> Self {
        Self(QpAttributes {
            access: Access::ALL,
            port: 1,
            mtu: 3,
            send_psn: Psn(Psn::MAX - 2),
            recv_psn: Psn(Psn::MAX - 2),
            responder_reads: MAX_READS,
            requester_reads: MAX_READS,
            rnr_timer: 12,
            timeout: 14,
            retry: 7,
            rnr_retry: 7,
            ..QpAttributes::default()
        })
    }
}

impl Region {
    /// A list entry for a part of it.
    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        Sge { address: self.address + offset as u64, length: length as u32, key: self.key }
    }
}

impl Cq {
    /// Takes every completion.
    pub fn drain(&mut self) -> Vec<Completion> {
        let completions = std::iter::from_fn(|| self.ring.pop());
        completions
            .filter_map(|cqe| {
                Some(Completion {
                    id: self.logs.get(cqe.tag as usize)?.complete(cqe.wqe_index),
                    cqe,
                })
            })
            .collect()
    }
}

impl Sim {
    /// Opens a doorbell page.
    pub fn open(&mut self, node: usize) -> Result<Context, Status> {
        let (page, wake) = self.new_page(node);
        let status = self.machine(node).contiguous(PAGE_BYTES);
        self.command(node, &OpenPage { status: status.address(), page, reserved: 0 })?;
        let writer =
            DoorbellWriter::new(page, self.machine(node).doorbell_page(page), wake, status.clone());
        Ok(Context { node, page, status, writer: Rc::new(RefCell::new(writer)) })
    }

    /// Registers `length` new bytes that begin at `offset` in a page.
    pub fn register(
        &mut self,
        context: &Context,
        length: usize,
        offset: usize,
        access: Access,
    ) -> Result<Region, Status> {
        let machine = self.machine(context.node);
        let memory = machine.scattered(length, offset);
        let (pages, address) = (machine.translate(&memory), REGION_BASE + offset as u64);
        let key = Key::new(self.new_number(context.node, ContextKind::KEY)?, 0x5a);
        let (length, pd) = (length as u64, PdNumber(context.page.0));
        self.command(
            context.node,
            &CreateKey { pages, address, length, key, pd, access, ..Default::default() },
        )?;
        Ok(Region { memory, address, key })
    }

    /// Creates a CQ of at least `entries` entries.
    pub fn create_cq(&mut self, context: &Context, entries: u32) -> Result<Cq, Status> {
        let shape = CqShape::holding(entries).ok_or(Status::BAD_PARAMETER)?;
        let machine = self.machine(context.node);
        let memory = machine.scattered(shape.bytes(), 0);
        let pages = machine.translate(&memory);
        let cq = CqNumber(self.new_number(context.node, ContextKind::CQ)?);
        let command = CreateCq {
            pages,
            cq,
            page: context.page,
            shape,
            event_queue: COMPLETION_QUEUE,
            ..Default::default()
        };
        self.command(context.node, &command)?;
        Ok(Cq { number: cq, ring: CompletionRing::new(memory, shape, cq), logs: Vec::new() })
    }

    /// Creates an RC QP whose two queues complete to `cq`.
    pub fn create_qp(
        &mut self,
        context: &Context,
        cq: &mut Cq,
        capacity: QpCapacity,
    ) -> Result<Qp, Status> {
        let plan = QpPlan::holding(capacity).ok_or(Status::BAD_PARAMETER)?;
        let machine = self.machine(context.node);
        let memory = machine.scattered(plan.bytes(), 0);
        let command = CreateQp {
            pages: machine.translate(&memory),
            qp: QpNumber(self.new_number(context.node, ContextKind::QP)?),
            pd: PdNumber(context.page.0),
            page: context.page,
            send_cq: cq.number,
            recv_cq: cq.number,
            send_tag: cq.logs.len() as u32,
            recv_tag: cq.logs.len() as u32 + 1,
            shape: plan.shape,
            transport: Transport::RC,
            ..Default::default()
        };
        self.command(context.node, &command)?;
        cq.logs.extend([plan.send_log(memory.clone()), plan.recv_log(memory.clone())]);
        let (send, recv) = (
            SendRing::new(memory.clone(), &plan, command.qp),
            RecvRing::new(memory.clone(), &plan, command.qp),
        );
        Ok(Qp { number: command.qp, context: context.clone(), send, recv, memory, plan })
    }

    /// Moves a QP to `state`, with the attributes that `mask` selects.
    pub fn modify(
        &mut self,
        qp: &Qp,
        state: QpState,
        mask: QpMask,
        attributes: QpAttributes,
    ) -> Result<(), Status> {
        self.command(
            qp.context.node,
            &ModifyQp { qp: qp.number, mask, attributes: QpAttributes { state, ..attributes } },
        )
    }

    /// A QP's state and attributes.
    pub fn query(&mut self, qp: &Qp) -> Result<QpAttributes, Status> {
        self.command(qp.context.node, &QueryQp { qp: qp.number, reserved: 0 })
    }

    /// Takes `qp` from RESET up to the state `until`, with `peer` at the other end.
    pub fn connect(
        &mut self,
        qp: &Qp,
        peer: &Qp,
        Settings(settings): Settings,
        until: QpState,
    ) -> Result<(), Status> {
        use QpMask as M;
        let path = Path { lid: self.lid(peer.context.node), ..settings.path };
        let steps = [
            (QpState::INIT, M::ACCESS | M::PKEY_INDEX | M::PORT),
            (
                QpState::RTR,
                M::PATH | M::MTU | M::REMOTE_QP | M::RECV_PSN | M::RESPONDER_READS | M::RNR_TIMER,
            ),
            (QpState::RTS, M::SEND_PSN | M::TIMEOUT | M::RETRY | M::RNR_RETRY | M::REQUESTER_READS),
        ];
        for (state, mask) in steps.into_iter().filter(|step| step.0.0 <= until.0) {
            self.modify(
                qp,
                state,
                mask,
                QpAttributes { path, remote_qp: peer.number, ..settings },
            )?;
        }
        Ok(())
    }

    /// Announces what has been posted to a send queue.
    pub fn ring(&mut self, qp: &mut Qp) -> Result<(), DeviceGone> {
        self.make_room(&qp.context);
        qp.send.ring(&mut qp.context.writer.borrow_mut())
    }

    /// Rings any doorbell.
    pub fn ring_doorbell(
        &mut self,
        context: &Context,
        doorbell: Doorbell,
    ) -> Result<(), DeviceGone> {
        self.make_room(context);
        context.writer.borrow_mut().ring(doorbell)
    }

    /// Posts and publishes a receive.
    pub fn post_recv(&mut self, qp: &mut Qp, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        qp.recv.post(id, scatter)?;
        if let Some(flush) = qp.recv.publish() {
            self.ring_doorbell(&qp.context, flush).ok();
        }
        Ok(())
    }

    /// A writer would spin on a full ring, and here the device has no thread of its own.
    fn make_room(&mut self, context: &Context) {
        if !context.writer.borrow_mut().has_room() {
            self.step();
        }
    }
}
