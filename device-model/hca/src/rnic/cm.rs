//! Connection management: what the driver's commands ask for, and the CM events that it takes.

use std::collections::VecDeque;

use vhca_abi::{
    command::{CmEvent, CmEventKind, Listen, ReadDepths, Status},
    event::EventKind,
    ids::{ConnectionNumber, ListenerNumber, QpNumber},
};
use vhca_iwarp::{Route, Tcp};

use super::{
    Host, Rnic,
    connection::{Connection, Phase},
    table::MAX_CONNECTIONS,
};
use crate::{fatal::CommandError, time::Time};

/// One end's part of an MPA request or reply.
pub(crate) struct Terms {
    pub(crate) depths: ReadDepths,
    pub(crate) private_data: Vec<u8>,
}

/// The CM events that wait for the driver, each with its private data.
#[derive(Default)]
pub(super) struct CmEvents(VecDeque<(CmEvent, Vec<u8>)>);

impl CmEvents {
    /// `private_data` must have at most 255 bytes.
    pub(super) fn push(&mut self, host: &mut Host<'_>, event: CmEvent, private_data: Vec<u8>) {
        if self.0.is_empty() {
            host.chip.queues.eqs.raise(EventKind::CM, 0);
        }
        // The flush that comes with the end of a connection must not pass its event.
        host.chip.queues.late_cqes.is_urgent = host.env.is_adversarial;
        let private_length = private_data.len() as u8;
        self.0.push_back((CmEvent { private_length, ..event }, private_data));
    }

    /// Takes back a request that the driver has not seen. Returns whether there was one.
    pub(super) fn withdraw(&mut self, number: ConnectionNumber) -> bool {
        let place = self.0.iter().position(|(event, _)| event.connection == number);
        place.and_then(|place| self.0.remove(place)).is_some()
    }
}

impl Rnic {
    pub(crate) fn listen(&mut self, command: &Listen) -> Result<ListenerNumber, Status> {
        self.listeners.add(command)
    }

    pub(crate) fn unlisten(&mut self, now: Time, listener: ListenerNumber) -> Result<(), Status> {
        self.listeners.remove(listener)?;
        let waiting = self.table.iter().filter(|it| it.listener() == Some(listener));
        for number in waiting.map(|it| it.number).collect::<Vec<_>>() {
            if let Some(connection) = self.table.wake_mut(number)
                && (self.events.withdraw(number)
                    || matches!(connection.phase, Phase::AwaitsRequest(_)))
            {
                connection.reset(now);
            }
        }
        Ok(())
    }

    pub(crate) fn connect(
        &mut self,
        host: &mut Host<'_>,
        qp: QpNumber,
        port: u8,
        route: Route,
        terms: Terms,
    ) -> Result<ConnectionNumber, CommandError> {
        self.require_unconnected(host, qp)?;
        let tcp = Tcp::connect(route, host.mtu(port), host.seed()).ok_or(Status::BAD_PARAMETER)?;
        let phase = Phase::connecting(qp, terms);
        let inserted =
            self.table.insert(|number| Connection::new(number, port, tcp, phase, host.now));
        let number = inserted.map_err(|status| {
            let cause = match status {
                Status::FULL => format!("the RNIC has its {MAX_CONNECTIONS} connections already"),
                _ => format!(
                    "a connection from {} to {} is open, or still delivers its last sends",
                    route.local, route.remote
                ),
            };
            CommandError::Explained(status, cause)
        })?;
        self.table.bind(qp, number);
        // The netdev would refuse the SYN, but drops what comes from its own address.
        if route.next_hop == route.own_mac
            && self.listeners.find(route.remote).is_none()
            && let Some(connection) = self.table.unbind(qp).and_then(|it| self.table.wake_mut(it))
        {
            self.events.push(host, connection.event(CmEventKind::REFUSED), Vec::new());
            connection.reset(host.now);
        }
        Ok(number)
    }

    pub(crate) fn accept(
        &mut self,
        host: &mut Host<'_>,
        number: ConnectionNumber,
        qp: QpNumber,
        terms: Terms,
    ) -> Result<ReadDepths, CommandError> {
        self.require_unconnected(host, qp)?;
        let connection = self.table.wake_mut(number);
        let depths = connection.map(|it| it.accept(host, qp, terms)).transpose()?.flatten();
        let cause = "the peer has given up its request, or it has been answered already";
        let depths = depths.ok_or(CommandError::Explained(Status::NO_SUCH_OBJECT, cause.into()))?;
        self.events.withdraw(number);
        self.table.bind(qp, number);
        Ok(depths)
    }

    /// A request that is gone needs no rejection, so that is no error.
    pub(crate) fn reject(&mut self, now: Time, number: ConnectionNumber, private_data: Vec<u8>) {
        if self.table.wake_mut(number).is_some_and(|it| it.reject(now, private_data)) {
            self.events.withdraw(number);
        }
    }

    pub(crate) fn take_event(&mut self) -> Option<(CmEvent, Vec<u8>)> {
        self.events.0.pop_front()
    }

    fn require_unconnected(&self, host: &mut Host<'_>, qp: QpNumber) -> Result<(), CommandError> {
        let is_idle = host.qp(qp)?.ok_or(Status::NO_SUCH_OBJECT)?.is_idle();
        if !is_idle || self.table.of_qp(qp).is_some() {
            let cause = "the QP has or has had a connection, and only RESET makes it new";
            return Err(CommandError::Explained(Status::BAD_TRANSITION, cause.into()));
        }
        // This bounds the events of a driver that takes none.
        let has_room = self.events.0.len() < 2 * MAX_CONNECTIONS as usize;
        Ok(has_room.then_some(()).ok_or(Status::FULL)?)
    }
}
