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
    bus::{Bus, aside},
    config::Config,
    fatal::Fatal,
    icm::table::IcmTable,
    link::{batch::PacketBatch, quantum::Quantum, scheduler::TxClass},
    observe::{error_log::Object, qp_counters::QpCounters, trace::Step},
    pci::uar::{BlueFlameSlot, Uars},
    qp::{Qp, context::QpContext, requester::window_on},
    strict::StrictRule,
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
    pub(crate) fn poll_doorbells(&mut self, bus: &Bus, now: Time) -> Result<bool, Fatal> {
        if !self.pages.is_polling() {
            return Ok(false);
        }
        self.pages.poll(bus, now, |page, doorbell, slot| {
            bus.trace(move || Step::Doorbell(page, doorbell));
            let taken = self.qps.take_doorbell(bus, now, page, doorbell, &slot)?;
            if !taken {
                self.qps.ignore_doorbell(bus, page, doorbell);
            }
            bus.close_account();
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn transmit<'m>(
        &mut self,
        bus: &'m Bus,
        now: Time,
        class: TxClass,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), Fatal> {
        match self.qps.units.scheduler.next(class) {
            Some(number) => self.transmit_by(
                bus,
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
        bus: &'m Bus,
        now: Time,
        number: QpNumber,
        quantum: &mut Quantum<'m>,
        fill: impl FnOnce(&mut Qp<'_, 'm>, &mut Quantum<'m>) -> Result<(), Fatal>,
    ) -> Result<(), Fatal> {
        bus.trace(move || Step::Turn(number));
        if let Some(mut qp) = self.qps.work_for(bus, now, number)? {
            (quantum.port, quantum.qp) = (qp.port_number(), number);
            fill(&mut qp, quantum)?;
            if bus.tracer.is_some() {
                aside(|| quantum.batches().for_each(|batch| bus.trace_packets(&batch, Step::Sent)));
            }
            bus.counters.port.packets_sent.add(quantum.len());
            bus.counters.port.bytes_sent.add(quantum.wire_bytes());
            bus.close_account();
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        bus: &Bus,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        let headers = batch.first();
        let (own, lid, dropped) =
            (self.qps.units.node.port(port), headers.lrh.destination, &bus.counters.dropped);
        let number = match headers.bth.destination {
            QpNumber::MULTICAST if lid.is_multicast() => {
                return self.receive_multicast(bus, now, port, batch);
            }
            QpNumber(special @ 0..=1) => Some(QpNumber::special(port, special)),
            number => number.special_port().is_none().then_some(number),
        };
        let is_directed = lid == Lid::PERMISSIVE && headers.bth.destination == QpNumber(0);
        if !(own.has_lid(lid) || is_directed) {
            dropped.misaddressed.add(batch.count());
            return Ok(());
        }
        if let Some(grh) = &headers.grh {
            if !own.has_gid(grh) {
                dropped.misaddressed.add(batch.count());
                return Ok(());
            }
            if grh.ethernet.is_some() && !own.carries(batch.longest_payload()) {
                return self.receive_what_fits(bus, now, port, batch);
            }
        }
        match number.map_or(Ok(None), |number| self.qps.work_for(bus, now, number))? {
            Some(mut qp) => qp.receive(port, batch)?,
            None => dropped.no_qp.add(batch.count()),
        }
        bus.close_account();
        Ok(())
    }

    /// Discards the packets that an Ethernet port's state or MTU keeps out, and takes the others.
    #[cold]
    #[inline(never)]
    fn receive_what_fits(
        &mut self,
        bus: &Bus,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        for packet in batch.split() {
            let own = self.qps.units.node.port_mut(port);
            if !own.carries(packet.longest_payload()) {
                own.counters.discards += 1;
            } else {
                self.receive(bus, now, port, &packet)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn receive_multicast(
        &mut self,
        bus: &Bus,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        let headers = batch.first();
        if let Some(ethernet) = headers.ethernet() {
            let own = self.qps.units.node.port(port);
            if !own.is_on_vlan(ethernet.vlan) {
                bus.counters.dropped.misaddressed.add(batch.count());
                return Ok(());
            }
            if !own.carries(batch.longest_payload()) {
                return self.receive_what_fits(bus, now, port, batch);
            }
        }
        let mut place = 0;
        while let Some(grh) = headers.grh
            && let Some(number) =
                self.qps.units.groups.member(grh.destination.0, headers.lrh.destination, place)
        {
            if let Some(mut qp) = self.qps.work_for(bus, now, number)?
                && qp.port_number() == port
            {
                qp.receive(port, batch)?;
            }
            bus.close_account();
            place += 1;
        }
        bus.counters.dropped.no_group.add(if place == 0 { batch.count() } else { 0 });
        Ok(())
    }

    /// Returns the vectors to raise.
    #[inline]
    pub(crate) fn finish_pass(&mut self, bus: &Bus, now: Time) -> Result<u32, Fatal> {
        while let Some(number) = self.qps.units.timers.next_expired(now) {
            bus.trace(move || Step::Timer(QpNumber(number)));
            if let Some(mut qp) = self.qps.work_for(bus, now, QpNumber(number))? {
                qp.expire()?;
                bus.close_account();
            }
        }
        let Units { cqs, events, node, .. } = &mut self.qps.units;
        node.take_events(|kind, port| events.raise(kind, port));
        while let Some(number) = events.held.next_expired(now) {
            if let Some(cq) = cqs.get_mut(bus, number)? {
                cq.release_event(events);
            }
        }
        events.deliver(bus, now)
    }

    /// The device's last words. Returns the vectors to raise.
    pub(crate) fn announce_failure(&mut self, bus: &Bus) -> u32 {
        self.pages.announce_failure(bus);
        let events = &mut self.qps.units.events;
        events.raise(EventKind::DEVICE_FATAL, 0);
        events.deliver(bus, Time::default()).unwrap_or(0)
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
        bus: &'m Bus,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Qp<'a, 'm>>, Fatal> {
        let Some(context) = self.table.get_mut(bus, number.0)? else {
            return Ok(None);
        };
        Ok(Some(Qp { number, context, units: &mut self.units, bus, now }))
    }

    /// Like [`Qps::get`], and charges the QP with all that happens until [`Bus::close_account`].
    #[inline(always)]
    fn work_for<'a, 'm>(
        &'a mut self,
        bus: &'m Bus,
        now: Time,
        number: QpNumber,
    ) -> Result<Option<Qp<'a, 'm>>, Fatal> {
        bus.with_ledger(QpCounters::open);
        let qp = self.get(bus, now, number)?;
        if qp.is_some() {
            bus.with_ledger(|ledger, _| ledger.assign(number));
        }
        Ok(qp)
    }

    /// A doorbell for a queue that is gone or not ready may only be late, and so is no breach.
    #[cold]
    fn ignore_doorbell(&self, bus: &Bus, page: UarIndex, Doorbell { kind, queue, .. }: Doorbell) {
        bus.counters.doorbells.ignored.count();
        let (object, owner) = match kind {
            _ if bus.strict.is_none() => return,
            DoorbellKind::ARM | DoorbellKind::ARM_SOLICITED => {
                (Object::Cq(queue), self.units.cqs.peek(bus, queue).map(|cq| cq.page))
            }
            DoorbellKind::TAGS => (Object::Srq(queue), self.units.tags.page(SrqNumber(queue))),
            _ if kind.name().is_some() => {
                (Object::Qp(queue), self.table.peek(bus, queue).map(|qp| qp.page))
            }
            _ => {
                return bus.breach(StrictRule::BadDoorbell, Object::Page(page.0), || {
                    format!("there is no kind of doorbell {}", kind.0)
                });
            }
        };
        if owner.is_some_and(|owner| owner != page) {
            bus.breach(StrictRule::BadDoorbell, object, || {
                format!("page {} rang for it, and it was created with another", page.0)
            });
        }
    }

    /// Returns false for a doorbell that is ignored.
    #[inline]
    fn take_doorbell(
        &mut self,
        bus: &Bus,
        now: Time,
        page: UarIndex,
        doorbell: Doorbell,
        slot: &BlueFlameSlot<'_>,
    ) -> Result<bool, Fatal> {
        if doorbell.kind.0 >= DoorbellKind::ARM.0 {
            return self.units.take_doorbell(bus, now, page, doorbell);
        }
        match self.work_for(bus, now, QpNumber(doorbell.queue))? {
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
        bus: &Bus,
        now: Time,
        page: UarIndex,
        doorbell: Doorbell,
    ) -> Result<bool, Fatal> {
        let solicited_only = match doorbell.kind {
            DoorbellKind::ARM => false,
            DoorbellKind::ARM_SOLICITED => true,
            DoorbellKind::TAGS => return self.run_tag_operations(bus, now, page, doorbell),
            _ => return Ok(false),
        };
        let Some(cq) = self.cqs.get_mut(bus, doorbell.queue)?.filter(|cq| cq.page == page) else {
            return Ok(false);
        };
        bus.counters.doorbells.arm.count();
        cq.arm(&mut self.events, now, doorbell.index, solicited_only);
        Ok(true)
    }
}
