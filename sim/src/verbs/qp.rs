//! Queue pairs: creating and connecting them, and posting.

use vhca_abi::{
    command::{ContextKind, CreateQp, ModifyQp, QueryQp, Status},
    ids::{Psn, QKey, QpNumber, SrqNumber, XrcDomain},
    limits::MAX_READS,
    memory::Access,
    qp::{QpAttributes, QpMask, QpState, Transport},
    queue::{PostError, QpCapacity, QpPlan, RecvQueue, SendQueue, WorkQueue},
    ring::DeviceGone,
    wqe::Sge,
};

use super::{Context, Cq, Srq, cq::Source};
use crate::{driver::Sim, machine::Memory};

/// A queue pair.
pub struct Qp {
    /// The QP's number.
    pub number: QpNumber,
    /// The QP's context.
    pub context: Context,
    /// The send queue. [`Sim::ring`] announces what is posted there.
    pub send: SendQueue<Memory>,
    /// The receive queue.
    pub recv: RecvQueue<Memory>,
    /// The memory of both queues.
    pub memory: Memory,
    /// The layout of that memory.
    pub plan: QpPlan,
    /// The cookies of the two queues.
    cookies: [u32; 2],
}

/// What commands need to know of a QP. An XRC target is nothing more.
#[derive(Clone, Copy, Debug)]
pub struct QpHandle {
    /// The QP's node.
    pub node: usize,
    /// The QP's number.
    pub number: QpNumber,
    /// The QP's transport.
    pub transport: Transport,
}

/// The queues that a new QP uses.
pub struct QpParts<'a> {
    /// The CQ of the send queue.
    pub cq: &'a mut Cq,
    /// The CQ of the receives, if that is another one.
    pub recv_cq: Option<&'a mut Cq>,
    /// The SRQ that takes the place of the receive queue.
    pub srq: Option<&'a Srq>,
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
            qkey: QKey(0x1234),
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

impl Settings {
    /// The default settings, with the largest MTU.
    pub fn largest_mtu() -> Self {
        Self(QpAttributes { mtu: vhca_wire::Mtu::MAX.code(), ..Self::default().0 })
    }
}

impl Qp {
    /// Tells both queues the state that [`Sim::modify`] has set. `cq` must be the CQ of both.
    ///
    /// Only [`WorkQueue::post_list`] checks the state. [`Sim::ring`] and [`Sim::post_recv`] do not,
    /// so that tests can show the device WQEs that the provider would refuse.
    pub fn enter(&mut self, state: QpState, cq: &mut Cq) {
        if state == QpState::RESET {
            self.cookies.iter().for_each(|&cookie| _ = cq.purge(cookie));
        }
        self.send.enter(state);
        self.recv.enter(state);
    }
}

impl From<&Qp> for QpHandle {
    fn from(qp: &Qp) -> Self {
        Self { node: qp.context.node, number: qp.number, transport: qp.plan.transport }
    }
}

impl Sim {
    /// Creates an RC QP whose two queues complete to `cq`.
    pub fn create_qp(
        &mut self,
        context: &Context,
        cq: &mut Cq,
        capacity: QpCapacity,
    ) -> Result<Qp, Status> {
        self.create_qp_of(Transport::RC, context, cq, capacity, None)
    }

    /// Creates any QP but an XRC target. With `srq`, its receives come from there.
    pub fn create_qp_of(
        &mut self,
        transport: Transport,
        context: &Context,
        cq: &mut Cq,
        capacity: QpCapacity,
        srq: Option<&Srq>,
    ) -> Result<Qp, Status> {
        self.create_qp_with(transport, context, capacity, QpParts { cq, recv_cq: None, srq })
    }

    /// Creates any QP but an XRC target, with any CQs.
    pub fn create_qp_with(
        &mut self,
        transport: Transport,
        context: &Context,
        capacity: QpCapacity,
        QpParts { cq, recv_cq, srq }: QpParts<'_>,
    ) -> Result<Qp, Status> {
        let plan = QpPlan::holding(transport, capacity).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(context.node).queue(plan.bytes());
        let receives = srq.map_or_else(|| Source::Qp(plan.recv_log(memory.clone())), Srq::source);
        let send_cq = cq.number;
        let send_cookie = cq.attach(Source::Qp(plan.send_log(memory.clone())));
        let cq = recv_cq.unwrap_or(cq);
        let cookies = [send_cookie, cq.attach(receives)];
        let number = QpNumber(self.new_number(context.node, ContextKind::QP)?);
        let command = CreateQp {
            pages,
            qp: number,
            pd: context.pd(),
            page: context.uar,
            send_cq,
            recv_cq: cq.number,
            send_tag: cookies[0],
            recv_tag: cookies[1],
            srq: srq.map_or(SrqNumber::NONE, |srq| srq.number),
            shape: plan.shape,
            transport,
            privileged: context.privileged.into(),
            ..Default::default()
        };
        self.command(context.node, &command)?;
        let send = SendQueue::new(memory.clone(), &plan, number);
        let recv = RecvQueue::new(memory.clone(), &plan, number);
        Ok(Qp { number, context: context.clone(), send, recv, memory, plan, cookies })
    }

    /// Creates an XRC target.
    pub fn create_xrc_target(
        &mut self,
        node: usize,
        xrc_domain: XrcDomain,
    ) -> Result<QpHandle, Status> {
        let number = QpNumber(self.new_number(node, ContextKind::QP)?);
        let transport = Transport::XRC_TARGET;
        self.command(node, &CreateQp { qp: number, transport, xrc_domain, ..Default::default() })?;
        Ok(QpHandle { node, number, transport })
    }

    /// Moves a QP to `state`, with the attributes that `mask` selects.
    pub fn modify(
        &mut self,
        qp: impl Into<QpHandle>,
        state: QpState,
        mask: QpMask,
        attributes: QpAttributes,
    ) -> Result<(), Status> {
        let QpHandle { node, number, .. } = qp.into();
        self.command(
            node,
            &ModifyQp { qp: number, mask, attributes: QpAttributes { state, ..attributes } },
        )
    }

    /// A QP's state and attributes.
    pub fn query(&mut self, qp: impl Into<QpHandle>) -> Result<QpAttributes, Status> {
        let QpHandle { node, number, .. } = qp.into();
        self.command(node, &QueryQp { qp: number, reserved: 0 })
    }

    /// Takes `qp` from RESET up to the state `until`. Unless it is UD, `peer` is at the other end.
    pub fn connect(
        &mut self,
        qp: impl Into<QpHandle>,
        peer: impl Into<QpHandle>,
        Settings(settings): Settings,
        until: QpState,
    ) -> Result<(), Status> {
        let peer = peer.into();
        let lid = self.lid(peer.node);
        let path = self.path_to(lid, settings.path);
        self.bring_up(qp, QpAttributes { path, remote_qp: peer.number, ..settings }, until)
    }

    /// Takes two QPs from RESET to RTS, each as the other's peer.
    pub fn connect_pair(&mut self, a: &Qp, b: &Qp, settings: Settings) -> Result<(), Status> {
        self.connect(a, b, settings, QpState::RTS)?;
        self.connect(b, a, settings, QpState::RTS)
    }

    /// Takes `qp` from RESET up to the state `until`, with attributes that name the peer.
    pub fn bring_up(
        &mut self,
        qp: impl Into<QpHandle>,
        attributes: QpAttributes,
        until: QpState,
    ) -> Result<(), Status> {
        use QpMask as M;
        let qp = qp.into();
        let steps = [
            (QpState::INIT, M::ACCESS | M::QKEY | M::PKEY_INDEX | M::PORT),
            (
                QpState::RTR,
                M::PATH | M::MTU | M::REMOTE_QP | M::RECV_PSN | M::RESPONDER_READS | M::RNR_TIMER,
            ),
            (QpState::RTS, M::SEND_PSN | M::TIMEOUT | M::RETRY | M::RNR_RETRY | M::REQUESTER_READS),
        ];
        for (state, mask) in steps.into_iter().filter(|step| step.0.0 <= until.0) {
            self.modify(qp, state, mask & qp.transport.attributes(), attributes)?;
        }
        Ok(())
    }

    /// Announces what has been posted to a send queue.
    pub fn ring(&mut self, qp: &mut Qp) -> Result<(), DeviceGone> {
        self.make_room(&qp.context);
        qp.send.announce(&qp.context)
    }

    /// Posts and announces a receive.
    pub fn post_recv(&mut self, qp: &mut Qp, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        qp.recv.post(id, scatter)?;
        self.make_room(&qp.context);
        qp.recv.announce(&qp.context).ok();
        Ok(())
    }
}
