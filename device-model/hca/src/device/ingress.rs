//! From a packet batch on a port to its QP, or to the QPs of its multicast group.

use vhca_abi::ids::{Lid, QpNumber};

use super::{Device, begin_work};
use crate::{
    env::Env,
    fatal::Fatal,
    link::PacketBatch,
    observe::{DropCause, Event},
    time::Time,
    transport::{is_new_drop, report_drop},
};

impl Device {
    #[inline]
    pub(crate) fn receive(
        &mut self,
        env: &Env,
        now: Time,
        port: u8,
        batch: &PacketBatch<'_>,
    ) -> Result<(), Fatal> {
        let headers = batch.first();
        let lid = headers.lrh.destination;
        let number = match headers.bth.destination {
            QpNumber::MULTICAST if lid.is_multicast() => {
                return self.receive_multicast(env, now, port, batch);
            }
            QpNumber(smi_or_gsi @ 0..=1) => Some(QpNumber::special(port, smi_or_gsi)),
            number => number.special_port().is_none().then_some(number),
        };
        let own = self.chip.transport.node.port(port);
        let is_directed = lid == Lid::PERMISSIVE && headers.bth.destination == QpNumber(0);
        if !(own.has_lid(lid) || is_directed)
            || headers.grh.as_ref().is_some_and(|grh| !own.has_gid(grh))
        {
            drop_unclaimed(env, DropCause::Misaddressed, batch);
            return Ok(());
        }
        if headers.ethernet().is_some() && !own.carries(batch.longest_payload()) {
            return self.receive_what_fits(env, now, port, batch);
        }
        let qp = match number {
            Some(number) => begin_work(&mut self.qps, &mut self.chip, env, now, number)?,
            None => None,
        };
        match qp {
            Some(mut qp) => qp.receive(port, batch)?,
            None => drop_unclaimed(env, DropCause::NoQp, batch),
        }
        env.emit(Event::QpDone);
        Ok(())
    }

    /// Discards the packets that the netdev's state or MTU keeps out, and takes the others.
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
            let own = self.chip.transport.node.port_mut(port);
            if own.carries(packet.longest_payload()) {
                self.receive(env, now, port, &packet)?;
            } else {
                own.counters.discards += 1;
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
            let own = self.chip.transport.node.port(port);
            if !own.is_on_vlan(ethernet.vlan) {
                env.emit(Event::Dropped(DropCause::Misaddressed, batch.count()));
                return Ok(());
            }
            if !own.carries(batch.longest_payload()) {
                return self.receive_what_fits(env, now, port, batch);
            }
        }
        let lid = headers.lrh.destination;
        let mut members = 0;
        while let Some(grh) = headers.grh
            && let Some(number) = self.chip.queues.multicast.member(grh.destination.0, lid, members)
        {
            if let Some(mut qp) = begin_work(&mut self.qps, &mut self.chip, env, now, number)?
                && qp.context.attributes.port == port
            {
                qp.receive(port, batch)?;
            }
            env.emit(Event::QpDone);
            members += 1;
        }
        if members == 0 {
            env.emit(Event::Dropped(DropCause::NoGroup, batch.count()));
        }
        Ok(())
    }
}

/// Drops packets that reach no QP.
#[cold]
fn drop_unclaimed(env: &Env, cause: DropCause, batch: &PacketBatch<'_>) {
    env.emit(Event::Dropped(cause, batch.count()));
    let headers = batch.first();
    let qp = headers.bth.destination;
    let text = match cause {
        DropCause::NoQp => "there is no such QP",
        _ => "its destination LID or GID is not one of this port's",
    };
    if qp.special_port().is_none() && is_new_drop(env, qp, &headers, text) {
        report_drop(env, qp, &headers, None, text);
    }
}
