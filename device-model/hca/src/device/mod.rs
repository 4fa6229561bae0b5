//! A running HCA: what it holds between `START` and reset, and which QP each input goes to.

pub(crate) mod units;

use vhca_abi::{
    doorbell::{Doorbell, DoorbellKind},
    event::EventKind,
    ids::{DmaAddress, Lid, QpNumber, SrqNumber, UarIndex},
};
use vhca_management::Node;

use self::units::Units;
use crate::{
    config::Config,
    env::Env,
    fatal::Fatal,
    icm::table::IcmTable,
    link::{batch::PacketBatch, quantum::Quantum, scheduler::TxClass},
    observe::{
        counters::DropCause,
        error_log::{Object, StrictRule},
        event::{Detail, Event},
    },
    pci::uar::{BlueFlameSlot, Uars},
    qp::{Qp, context::QpContext, requester::window_on},
    time::Time,
};

pub(crate) struct Device {
    pub(crate) command_queue: DmaAddress,
    pub(crate) commands_run: u32,
    /// A fault rule has hung a command, so no more are run.
    pub(crate) is_hung: bool,
    pub(crate) pages: Uars,
    pub(crate) qps: Qps,
}

/// The QPs, apart from the doorbell pages so that a page can be read while a QP is at work.
pub(crate) struct Qps {
    pub(crate) table: IcmTable<QpContext>,
    pub(crate) units: Units,
}

impl Device {
    pub(crate) fn new(mut node: Node, config: &Config, command_queue: DmaAddress) -> Self {
        // A driver begins by asking for the ports' states, so what came before is no news.
        node.take_events(|_, _| {});
        let units = Units::new(node, config, window_on(config.link_layer));
        let qps = Qps { table: IcmTable::new(config.caches.qps), units };
        Self { command_queue, commands_run: 0, is_hung: false, pages: Uars::new(), qps }
    }

    #[inline]
    pub(crate) fn poll_doorbells(&mut self, env: &Env, now: Time) -> Result<bool, Fatal> {
        if !self.pages.is_polling() {
            return Ok(false);
        }
        self.pages.poll(env, now, |page, doorbell, slot| {
            env.emit(Event::Doorbell { uar: page, doorbell });
            let taken = self.qps.take_doorbell(env, now, page, doorbell, &slot)?;
            if !taken {
                self.qps.ignore_doorbell(env, page, doorbell);
            }
            env.emit(Event::QpDone);
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn transmit<'m>(
        &mut self,
        env: &'m Env,
        now: Time,
        class: TxClass,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), Fatal> {
        match self.qps.units.scheduler.next(class) {
            Some(number) => self.transmit_by(
                env,
                now,
                number,
                quantum,
                #[inline(always)]
                |qp, quantum| qp.transmit(class, quantum),
            ),
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub(crate) fn transmit_by<'m>(
        &mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
        quantum: &mut Quantum<'m>,
        fill: impl FnOnce(&mut Qp<'_, 'm>, &mut Quantum<'m>) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        env.emit(Event::Scheduled(number));
        if let Some(mut qp) = self.qps.work_for(env, now, number)? {
            (quantum.port, quantum.qp) = (qp.port_number(), number);
            fill(&mut qp, quantum)?;
            env.emit(Event::Sent(quantum));
            env.emit(Event::QpDone);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        env: &Env,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        let headers = batch.first();
        let own = self.qps.units.node.port(port);
        let lid = headers.lrh.destination;
        let number = match headers.bth.destination {
            QpNumber::MULTICAST if lid.is_multicast() => {
                return self.receive_multicast(env, now, port, batch);
            }
            QpNumber(special @ 0..=1) => Some(QpNumber::special(port, special)),
            number => number.special_port().is_none().then_some(number),
        };
        let is_directed = lid == Lid::PERMISSIVE && headers.bth.destination == QpNumber(0);
        if !(own.has_lid(lid) || is_directed) {
            env.emit(Event::Dropped(DropCause::Misaddressed, batch.count()));
            return Ok(());
        }
        if let Some(grh) = &headers.grh {
            if !own.has_gid(grh) {
                env.emit(Event::Dropped(DropCause::Misaddressed, batch.count()));
                return Ok(());
            }
            if grh.ethernet.is_some() && !own.carries(batch.longest_payload()) {
                return self.receive_what_fits(env, now, port, batch);
            }
        }
        match number.map_or(Ok(None), |number| self.qps.work_for(env, now, number))? {
            Some(mut qp) => qp.receive(port, batch)?,
            None => env.emit(Event::Dropped(DropCause::NoQp, batch.count())),
        }
        env.emit(Event::QpDone);
        Ok(())
    }

    /// Discards the packets that an Ethernet port's state or MTU keeps out, and takes the others.
    #[cold]
    #[inline(never)]
    fn receive_what_fits(
        &mut self,
        env: &Env,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        for packet in batch.split() {
            let own = self.qps.units.node.port_mut(port);
            if !own.carries(packet.longest_payload()) {
                own.counters.discards += 1;
            } else {
                self.receive(env, now, port, &packet)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn receive_multicast(
        &mut self,
        env: &Env,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        let headers = batch.first();
        if let Some(ethernet) = headers.ethernet() {
            let own = self.qps.units.node.port(port);
            if !own.is_on_vlan(ethernet.vlan) {
                env.emit(Event::Dropped(DropCause::Misaddressed, batch.count()));
                return Ok(());
            }
            if !own.carries(batch.longest_payload()) {
                return self.receive_what_fits(env, now, port, batch);
            }
        }
        let mut place = 0;
        while let Some(grh) = headers.grh
            && let Some(number) =
                self.qps.units.groups.member(grh.destination.0, headers.lrh.destination, place)
        {
            if let Some(mut qp) = self.qps.work_for(env, now, number)?
                && qp.port_number() == port
            {
                qp.receive(port, batch)?;
            }
            env.emit(Event::QpDone);
            place += 1;
        }
        if place == 0 {
            env.emit(Event::Dropped(DropCause::NoGroup, batch.count()));
        }
        Ok(())
    }

    /// Returns the vectors to raise.
    #[inline]
    pub(crate) fn finish_pass(&mut self, env: &Env, now: Time) -> Result<u32, Fatal> {
        while let Some(number) = self.qps.units.timers.next_expired(now) {
            env.emit(Event::TimerExpired(QpNumber(number)));
            if let Some(mut qp) = self.qps.work_for(env, now, QpNumber(number))? {
                qp.expire()?;
                env.emit(Event::QpDone);
            }
        }
        let Units { cqs, events, node, .. } = &mut self.qps.units;
        node.take_events(|kind, port| events.raise(kind, port));
        while let Some(number) = events.held.next_expired(now) {
            if let Some(cq) = cqs.get_mut(env, number)? {
                cq.release_event(events);
            }
        }
        events.deliver(env, now)
    }

    /// The device's last words. Returns the vectors to raise.
    pub(crate) fn announce_failure(&mut self, env: &Env) -> u32 {
        self.pages.announce_failure(env);
        let events = &mut self.qps.units.events;
        events.raise(EventKind::DEVICE_FATAL, 0);
        events.deliver(env, Time::default()).unwrap_or(0)
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.qps.units.scheduler.has_turns()
    }

    #[inline]
    pub(crate) fn is_polling(&self) -> bool {
        self.pages.is_polling()
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let units = &self.qps.units;
        units.timers.next_alarm().into_iter().chain(units.events.next_deadline()).min()
    }
}

impl Qps {
    #[inline(always)]
    pub(crate) fn get<'a, 'm>(
        &'a mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Qp<'a, 'm>>, Fatal> {
        let Some(context) = self.table.get_mut(env, number.0)? else {
            return Ok(None);
        };
        Ok(Some(Qp { number, context, units: &mut self.units, env, now }))
    }

    /// Like [`Qps::get`], and charges the QP with all that happens until [`Env::close_account`].
    #[inline(always)]
    fn work_for<'a, 'm>(
        &'a mut self,
        env: &'m Env,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Qp<'a, 'm>>, Fatal> {
        env.emit(Event::QpLookup);
        let qp = self.get(env, now, number)?;
        if qp.is_some() {
            env.emit(Event::QpFound(number));
        }
        Ok(qp)
    }

    /// A doorbell for a queue that is gone or not ready may only be late, and so is no breach.
    #[cold]
    fn ignore_doorbell(&self, env: &Env, page: UarIndex, Doorbell { kind, queue, .. }: Doorbell) {
        env.emit(Event::DoorbellIgnored);
        let (object, owner) = match kind {
            _ if !env.wants(Detail::Coarse) => return,
            DoorbellKind::ARM | DoorbellKind::ARM_SOLICITED => {
                (Object::Cq(queue), self.units.cqs.peek(env, queue).map(|cq| cq.page))
            }
            DoorbellKind::TAGS => (Object::Srq(queue), self.units.tags.page(SrqNumber(queue))),
            _ if kind.name().is_some() => {
                (Object::Qp(queue), self.table.peek(env, queue).map(|qp| qp.page))
            }
            _ => {
                return env.breach(
                    StrictRule::BadDoorbell,
                    Object::Uar(page.0),
                    &format!("there is no kind of doorbell {}", kind.0),
                );
            }
        };
        if owner.is_some_and(|owner| owner != page) {
            env.breach(
                StrictRule::BadDoorbell,
                object,
                &format!("page {} rang for it, and it was created with another", page.0),
            );
        }
    }

    /// Returns false for a doorbell that is ignored.
    #[inline]
    fn take_doorbell(
        &mut self,
        env: &Env,
        now: Time,
        page: UarIndex,
        doorbell: Doorbell,
        slot: &BlueFlameSlot<'_>,
    ) -> Result<bool, Fatal> {
        if doorbell.kind.0 >= DoorbellKind::ARM.0 {
            return self.units.take_doorbell(env, now, page, doorbell);
        }
        match self.work_for(env, now, QpNumber(doorbell.queue))? {
            Some(mut qp) if qp.context.page == page => qp.take_doorbell(doorbell, slot),
            _ => Ok(false),
        }
    }
}

impl Units {
    /// Takes a doorbell that is for no QP. Returns false if it is ignored.
    #[inline(never)]
    fn take_doorbell(
        &mut self,
        env: &Env,
        now: Time,
        page: UarIndex,
        doorbell: Doorbell,
    ) -> Result<bool, Fatal> {
        let solicited_only = match doorbell.kind {
            DoorbellKind::ARM => false,
            DoorbellKind::ARM_SOLICITED => true,
            DoorbellKind::TAGS => return self.run_tag_operations(env, now, page, doorbell),
            _ => return Ok(false),
        };
        let Some(cq) = self.cqs.get_mut(env, doorbell.queue)?.filter(|cq| cq.page == page) else {
            return Ok(false);
        };
        env.emit(Event::DoorbellAccepted(doorbell.kind));
        cq.arm(&mut self.events, now, doorbell.index, solicited_only);
        Ok(true)
    }
}
