//! The RNIC: iWARP's connections, from their TCP segments to their QPs.
//!
//! A frame, a doorbell, a command or a timer only marks its connection as ready. [`Rnic::run`] then
//! does all that the connection needs. Connections are on chip, and not in ICM.

mod cm;
mod connection;
mod listeners;
mod stream;
mod table;

use std::time::Duration;

use vhca_abi::{
    command::CmEventKind,
    ids::{ConnectionNumber, QpNumber},
};
use vhca_iwarp::{Frames, Tcp, TcpFrame};

pub(crate) use self::cm::Terms;
use self::{
    cm::CmEvents,
    connection::{Connection, Phase},
    listeners::Listeners,
    table::Table,
};
use crate::{
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    link::TxClass,
    observe::{DropCause, Event},
    time::Time,
    transport::{Chip, Qp, QpContext},
};

/// A run serves no further connection once it has made this many bytes of frames.
const BYTES_PER_RUN: usize = 128 << 10;
/// The largest MTU in use, so that a frame passes the switch and the tunnels between hosts.
const LARGEST_MTU: u16 = 9000;

/// Where a frame comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameSource {
    /// The port.
    pub port: u8,
    /// The connection's QP, or QP 0 while it has none.
    pub qp: QpNumber,
}

/// The rest of the device, for one call.
pub(crate) struct Host<'a> {
    pub(crate) qps: &'a mut IcmTable<QpContext>,
    pub(crate) chip: &'a mut Chip,
    pub(crate) env: &'a Env,
    pub(crate) now: Time,
}

impl<'a> Host<'a> {
    fn qp(&mut self, number: QpNumber) -> Result<Option<Qp<'_, 'a>>, Fatal> {
        Qp::find(self.qps, self.chip, self.env, self.now, number)
    }

    fn tcp_time(&self) -> Duration {
        self.now.since(Time::default())
    }

    fn mtu(&self, port: u8) -> u16 {
        self.chip.transport.node.port(port).netdev().ip_mtu.min(LARGEST_MTU)
    }

    /// Returns a seed for a connection's first sequence number.
    fn seed(&self) -> u64 {
        self.chip.transport.node.guid ^ self.now.nanoseconds()
    }
}

#[derive(Default)]
pub(crate) struct Rnic {
    listeners: Listeners,
    table: Table,
    events: CmEvents,
    outbox: Frames<FrameSource>,
}

impl Rnic {
    pub(crate) fn has_work(&self) -> bool {
        self.table.has_ready() || self.outbox.bytes() > 0
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        self.table.next_deadline()
    }

    /// Serves ready connections, and exchanges the empty `frames` for what they have sent.
    pub(crate) fn run(
        &mut self,
        host: &mut Host<'_>,
        frames: &mut Frames<FrameSource>,
    ) -> Result<(), Fatal> {
        if host.chip.memory.late.is_stalling {
            return Ok(());
        }
        let scheduler = &mut host.chip.transport.scheduler;
        for class in [TxClass::Ack, TxClass::Latency, TxClass::Bulk] {
            while let Some(qp) = scheduler.has(class).then(|| scheduler.next(class)).flatten() {
                self.table.of_qp(qp).into_iter().for_each(|number| self.table.wake(number));
            }
        }
        for _ in 0..self.table.wake_expired(host.now) {
            let has_room = self.outbox.bytes() < BYTES_PER_RUN;
            let Some(connection) = has_room.then(|| self.table.next_ready()).flatten() else {
                break;
            };
            let (number, qp) = (connection.number, connection.qp());
            let deadline = connection.serve(host, &mut self.events, &mut self.outbox)?;
            self.table.file(number, qp, deadline);
        }
        std::mem::swap(&mut self.outbox, frames);
        frames.iter().for_each(|(frame, _)| host.env.emit(Event::FrameSent(frame.len())));
        Ok(())
    }

    pub(crate) fn claims(&self, port: u8, frame: &TcpFrame<'_>) -> Option<QpNumber> {
        match self.table.on_route(port, &frame.route) {
            Some(connection) => Some(connection.qp().unwrap_or_default()),
            None if frame.is_opening() => {
                self.listeners.find(frame.route.local).map(|_| QpNumber(0))
            }
            None => None,
        }
    }

    pub(crate) fn receive(&mut self, host: &Host<'_>, port: u8, frame: &TcpFrame<'_>) {
        host.env.emit(Event::FrameReceived(frame.bytes.len()));
        let known = self.table.on_route(port, &frame.route);
        // A peer may use a port again while this end is still closing.
        let known = known.filter(|known| !(frame.is_opening() && known.is_closing()));
        let number = known.map(|known| known.number).or_else(|| self.open(host, port, frame));
        let Some(connection) = number.and_then(|number| self.table.wake_mut(number)) else {
            return host.env.emit(Event::Dropped(DropCause::NoQp, 1));
        };
        let source = connection.source();
        connection.tcp.take(host.tcp_time(), frame, &mut self.outbox, source);
    }

    /// Makes the passive end of a connection, if the SYN's listener has room.
    fn open(&mut self, host: &Host<'_>, port: u8, syn: &TcpFrame<'_>) -> Option<ConnectionNumber> {
        let (listener, backlog) = self.listeners.find(syn.route.local)?;
        let waiting = self.table.iter().filter(|it| it.listener() == Some(listener)).count();
        (waiting < backlog).then_some(())?;
        let tcp = Tcp::accept(syn.route, host.mtu(port), host.seed())?;
        let phase = Phase::AwaitsRequest(listener);
        self.table.insert(|number| Connection::new(number, port, tcp, phase, host.now)).ok()
    }

    /// Ends the connection that `qp` has, or has asked for.
    pub(crate) fn disconnect(&mut self, host: &mut Host<'_>, qp: QpNumber) {
        if let Some(connection) = self.table.unbind(qp).and_then(|it| self.table.wake_mut(it)) {
            let is_open = matches!(connection.phase, Phase::Streams(_));
            let kind = if is_open { CmEventKind::CLOSED } else { CmEventKind::FAILED };
            self.events.push(host, connection.event(kind), Vec::new());
            connection.close(host.now);
        }
    }
}
