//! A running device: what it holds between `START` and reset, and which QP each input goes to.

mod doorbells;
mod ingress;
mod late;

use std::sync::Arc;

use vhca_abi::{
    command::{Identity, LinkLayer},
    event::EventKind,
    ids::{DmaAddress, QpNumber},
};
use vhca_management::Node;

use crate::{
    config::Config,
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    link::Quantum,
    observe::Event,
    pci::{Annotations, Uars},
    queues::Queues,
    rnic::{Host, Rnic},
    time::Time,
    transport::{Chip, Qp, QpContext},
};

pub(crate) struct Device {
    pub(crate) command_queue: DmaAddress,
    pub(crate) commands_run: u32,
    /// Whether a fault rule has hung a command, so that no more are run.
    pub(crate) is_hung: bool,
    pub(crate) identity: Identity,
    pub(crate) uars: Uars,
    pub(crate) annotations: Annotations,
    pub(crate) qps: IcmTable<QpContext>,
    pub(crate) chip: Chip,
    /// On iWARP, the connections. They take the QPs from the scheduler, and no quanta are given.
    pub(crate) rnic: Option<Box<Rnic>>,
}

impl Device {
    pub(crate) fn new(mut node: Node, config: &Config, command_queue: DmaAddress) -> Self {
        // A driver begins by querying the ports, so it needs no event for what came before.
        node.take_events(|_, _| {});
        Self {
            command_queue,
            commands_run: 0,
            is_hung: false,
            uars: Uars::new(),
            annotations: Annotations::default(),
            identity: config.identity,
            qps: IcmTable::new(config.caches.qps),
            chip: Chip::new(node, config),
            rnic: (config.link_layer == LinkLayer::IWARP).then(Box::default),
        }
    }

    /// Returns the QP with this number, for a command or a fault rule.
    pub(crate) fn qp<'a, 'm>(
        &'a mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Qp<'a, 'm>>, Fatal> {
        Qp::find(&mut self.qps, &mut self.chip, env, now, number)
    }

    /// On iWARP, returns the connections and the rest of the device.
    pub(crate) fn rnic<'a>(
        &'a mut self,
        env: &'a Env,
        now: Time,
    ) -> Option<(&'a mut Rnic, Host<'a>)> {
        let Self { rnic, qps, chip, .. } = self;
        Some((rnic.as_deref_mut()?, Host { qps, chip, env, now }))
    }

    /// Gives a quantum to the QP `number`, which `fill` uses.
    #[inline(always)]
    pub(crate) fn transmit<'m>(
        &mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
        quantum: &mut Quantum<'m>,
        fill: impl FnOnce(&mut Qp<'_, 'm>, &mut Quantum<'m>) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        env.emit(Event::Scheduled(number));
        if let Some(mut qp) = begin_work(&mut self.qps, &mut self.chip, env, now, number)? {
            quantum.port = qp.context.attributes.port;
            quantum.qp = number;
            quantum.ram = env.bus.memory.ram().map(Arc::as_ref);
            fill(&mut qp, quantum)?;
            env.emit(Event::Sent(quantum));
            env.emit(Event::QpDone);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn expire_timers(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        while let Some(number) = self.chip.transport.timers.next_expired(now).map(QpNumber) {
            env.emit(Event::TimerExpired(number));
            if let Some(mut qp) = begin_work(&mut self.qps, &mut self.chip, env, now, number)? {
                qp.expire()?;
                env.emit(Event::QpDone);
            }
        }
        Ok(())
    }

    /// Writes the waiting EQEs. Returns the MSI-X vectors to raise.
    #[inline]
    pub(crate) fn finish_pass(&mut self, env: &Env, now: Time) -> Result<u32, Fatal> {
        if env.is_adversarial {
            self.end_delays(env, now)?;
        }
        let Queues { cqs, eqs, .. } = &mut self.chip.queues;
        self.chip.transport.node.take_events(|kind, port| eqs.raise(kind, port));
        while let Some(number) = eqs.moderation.next_expired(now) {
            if let Some(cq) = cqs.get_mut(env, number)? {
                cq.release_event(eqs);
            }
        }
        eqs.deliver(env, now)
    }

    /// Tells the processes and the driver of a fatal error. Returns the MSI-X vectors to raise.
    pub(crate) fn announce_failure(&mut self, env: &Env) -> u32 {
        self.uars.announce_failure(env);
        self.chip.queues.eqs.raise(EventKind::DEVICE_FATAL, 0);
        self.chip.queues.eqs.deliver(env, Time::default()).unwrap_or(0)
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let Chip { transport, queues, .. } = &self.chip;
        let deadlines = [
            transport.timers.next_alarm(),
            queues.eqs.next_deadline(),
            self.next_delay_end(),
            self.rnic.as_deref().and_then(Rnic::next_deadline),
        ];
        deadlines.into_iter().flatten().min()
    }
}

/// Finds a QP, and tells the observers that all until [`Event::QpDone`] is work for it.
#[inline(always)]
fn begin_work<'a, 'm>(
    qps: &'a mut IcmTable<QpContext>,
    chip: &'a mut Chip,
    env: &'m Env,
    now: Time,
    number: QpNumber,
) -> Result<Option<Qp<'a, 'm>>, Fatal> {
    env.emit(Event::QpLookup);
    let qp = Qp::find(qps, chip, env, now, number)?;
    if qp.is_some() {
        env.emit(Event::QpFound(number));
    }
    Ok(qp)
}
