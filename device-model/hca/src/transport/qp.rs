//! A QP while the device works for it, and the parts of the chip that it may use.

use std::time::Duration;

use vhca_abi::{
    event::EventKind,
    ids::QpNumber,
    qp::{LinkLayer, QpState, Transport},
};
use vhca_management::{Node, Port};

use super::{context::QpContext, page_faults::HeldPackets};
use crate::{
    config::{Config, Limits},
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    link::{Scheduler, TxClass},
    memory::Memory,
    observe::{DropCause, Event},
    placement::Placement,
    queues::Queues,
    time::Time,
    timers::Timers,
    wq::WorkQueues,
};

/// No packet is sent this many PSNs ahead of the oldest unacknowledged one. With the longest READ
/// on top, what is in flight stays within half of the PSN space.
pub(super) const PSN_WINDOW: u32 = 1024;
/// The PSN window on Ethernet. Soft-RoCE queues all that arrives, and after a loss it would need
/// longer than all the retries to work through a larger one.
const ROCE_PSN_WINDOW: u32 = 128;

/// The on-chip state of a running device, apart from its UARs and QP contexts.
pub(crate) struct Chip {
    pub(crate) queues: Queues,
    pub(crate) memory: Memory,
    pub(crate) transport: TransportUnit,
}

/// The on-chip state that belongs to the transport.
pub(crate) struct TransportUnit {
    /// The ports.
    pub(crate) node: Node,
    pub(crate) limits: Limits,
    pub(crate) link_layer: LinkLayer,
    pub(crate) scheduler: Scheduler,
    /// Each QP's RNR wait or ACK timeout.
    pub(crate) timers: Timers,
    /// The end of the adversary's hold on each QP.
    pub(crate) delays: Timers,
    pub(super) psn_window: u32,
    /// The nanoseconds that each value of a QP's `timeout` attribute stands for.
    pub(super) ack_timeouts: [u64; 32],
    pub(super) held_packets: HeldPackets,
}

impl Chip {
    pub(crate) fn new(node: Node, config: &Config) -> Self {
        let is_roce = config.link_layer == LinkLayer::ETHERNET;
        let transport = TransportUnit {
            node,
            limits: config.limits.on(config.link_layer),
            link_layer: config.link_layer,
            scheduler: Scheduler::default(),
            timers: Timers::default(),
            delays: Timers::default(),
            psn_window: if is_roce { ROCE_PSN_WINDOW } else { PSN_WINDOW },
            ack_timeouts: std::array::from_fn(|exponent| {
                let time = Duration::from_nanos(4096 << exponent).max(config.min_ack_timeout);
                time.min(config.max_ack_timeout.unwrap_or(time))
                    .as_nanos()
                    .try_into()
                    .unwrap_or(u64::MAX)
            }),
            held_packets: HeldPackets::default(),
        };
        Self { queues: Queues::new(&config.caches), memory: Memory::new(&config.caches), transport }
    }
}

/// A QP whose context is in the cache. Packets that it sends borrow guest memory for `'m`.
pub(crate) struct Qp<'a, 'm> {
    pub(super) number: QpNumber,
    pub(crate) context: &'a mut QpContext,
    /// This is private to this file, so the transport gets no more of the chip than the methods below give.
    chip: &'a mut Chip,
    pub(crate) env: &'m Env,
    pub(crate) now: Time,
}

impl<'a, 'm> Qp<'a, 'm> {
    /// Returns the QP with this number, if it exists.
    #[inline(always)]
    pub(crate) fn find(
        qps: &'a mut IcmTable<QpContext>,
        chip: &'a mut Chip,
        env: &'m Env,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Self>, Fatal> {
        Ok(qps.get_mut(env, number.0)?.map(|context| Self { number, context, chip, env, now }))
    }

    #[inline(always)]
    pub(crate) fn queues(&mut self) -> WorkQueues<'_> {
        let Self { number: qp, env, now, .. } = *self;
        let Chip { queues: shared, memory, .. } = self.chip;
        WorkQueues { qp, context: &mut self.context.wq, shared, mtt: &mut memory.mtt, env, now }
    }

    #[inline(always)]
    pub(crate) fn placement(&mut self) -> Placement<'_, 'm> {
        let Self { number: qp, env, now, .. } = *self;
        let Chip { queues, memory, .. } = self.chip;
        Placement { qp, context: &mut self.context.wq, queues, memory, env, now }
    }

    #[inline(always)]
    pub(super) fn unit(&self) -> &TransportUnit {
        &self.chip.transport
    }

    #[inline(always)]
    pub(super) fn unit_mut(&mut self) -> &mut TransportUnit {
        &mut self.chip.transport
    }

    #[inline]
    pub(super) fn port(&self) -> &Port {
        self.unit().node.port(self.context.attributes.port)
    }

    /// Asks the scheduler for a quantum.
    #[inline]
    pub(super) fn schedule(&mut self, class: TxClass) {
        self.chip.transport.scheduler.request(self.number, class);
    }

    /// Starts, moves or stops the QP's one timer.
    #[inline]
    pub(super) fn set_timer(&mut self, deadline: Option<Time>) {
        self.chip.transport.timers.set(self.number.0, deadline);
    }

    /// Raises an asynchronous event for the QP.
    pub(super) fn raise(&mut self, kind: EventKind) {
        self.queues().raise(kind);
    }

    #[inline]
    pub(super) fn drop_packets(&self, cause: DropCause, packets: usize) {
        self.env.emit(Event::Dropped(cause, packets));
    }

    #[inline]
    pub(super) fn transport(&self) -> Transport {
        self.context.wq.transport
    }

    #[inline]
    pub(crate) fn state(&self) -> QpState {
        self.context.attributes.state
    }
}
