//! The connections, by their number, their addresses and their QP, and which of them need serving.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::SocketAddr,
};

use vhca_abi::{
    command::Status,
    ids::{ConnectionNumber, QpNumber},
};
use vhca_iwarp::Route;

use super::connection::Connection;
use crate::{time::Time, timers::Timers};

/// Each connection has 256 KiB of TCP buffers on the host. A number is its slot, plus a multiple of this.
pub(super) const MAX_CONNECTIONS: u32 = 4096;

/// The port, the VLAN, and the local and remote endpoints.
type Key = (u8, Option<u16>, SocketAddr, SocketAddr);

fn key(port: u8, route: &Route) -> Key {
    (port, route.vlan, route.local, route.remote)
}

struct Entry {
    connection: Connection,
    is_ready: bool,
}

#[derive(Default)]
pub(super) struct Table {
    by_slot: BTreeMap<u32, Box<Entry>>,
    by_route: HashMap<Key, ConnectionNumber>,
    by_qp: BTreeMap<u32, ConnectionNumber>,
    ready: VecDeque<ConnectionNumber>,
    timers: Timers,
    last_number: u32,
}

fn slot(number: ConnectionNumber) -> u32 {
    number.0 % MAX_CONNECTIONS
}

impl Table {
    /// Adds the connection that `new` makes for a free number.
    ///
    /// It replaces a closing one on its route, unless that still has data to deliver.
    pub(super) fn insert(
        &mut self,
        new: impl FnOnce(ConnectionNumber) -> Connection,
    ) -> Result<ConnectionNumber, Status> {
        let mut numbers = (1..=MAX_CONNECTIONS)
            .map(|ahead| ConnectionNumber(self.last_number.wrapping_add(ahead)));
        let number =
            numbers.find(|&it| !self.by_slot.contains_key(&slot(it))).ok_or(Status::FULL)?;
        let connection = new(number);
        let (port, route) = (connection.port, *connection.tcp.route());
        match self.on_route(port, &route) {
            Some(old) if old.is_closing() && !old.tcp.has_unacknowledged() => {
                self.remove(old.number)
            }
            Some(_) => return Err(Status::EXISTS),
            None => {}
        }
        self.last_number = number.0;
        self.by_route.insert(key(port, &route), number);
        self.by_slot.insert(slot(number), Box::new(Entry { connection, is_ready: false }));
        self.wake(number);
        Ok(number)
    }

    fn remove(&mut self, number: ConnectionNumber) {
        if let Some(Entry { connection, .. }) = self.by_slot.remove(&slot(number)).as_deref() {
            self.by_route.remove(&key(connection.port, connection.tcp.route()));
            self.timers.set(slot(number), None);
            self.ready.retain(|&ready| ready != number);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.by_slot.values().map(|entry| &entry.connection)
    }

    pub(super) fn on_route(&self, port: u8, route: &Route) -> Option<&Connection> {
        Some(&self.by_slot.get(&slot(*self.by_route.get(&key(port, route))?))?.connection)
    }

    pub(super) fn of_qp(&self, qp: QpNumber) -> Option<ConnectionNumber> {
        self.by_qp.get(&qp.0).copied()
    }

    pub(super) fn bind(&mut self, qp: QpNumber, number: ConnectionNumber) {
        self.by_qp.insert(qp.0, number);
    }

    pub(super) fn unbind(&mut self, qp: QpNumber) -> Option<ConnectionNumber> {
        self.by_qp.remove(&qp.0)
    }

    /// Marks a connection as ready.
    pub(super) fn wake(&mut self, number: ConnectionNumber) {
        self.wake_mut(number);
    }

    /// Returns a connection for a change, after which it needs serving.
    pub(super) fn wake_mut(&mut self, number: ConnectionNumber) -> Option<&mut Connection> {
        let entry =
            self.by_slot.get_mut(&slot(number)).filter(|it| it.connection.number == number)?;
        if !std::mem::replace(&mut entry.is_ready, true) {
            self.ready.push_back(number);
        }
        Some(&mut entry.connection)
    }

    /// Marks the connections whose deadline has come. Returns how many are ready in all.
    pub(super) fn wake_expired(&mut self, now: Time) -> usize {
        while let Some(slot) = self.timers.next_expired(now) {
            let number = self.by_slot.get(&slot).map(|entry| entry.connection.number);
            number.into_iter().for_each(|number| self.wake(number));
        }
        self.ready.len()
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn next_ready(&mut self) -> Option<&mut Connection> {
        let entry = self.by_slot.get_mut(&slot(self.ready.pop_front()?))?;
        entry.is_ready = false;
        Some(&mut entry.connection)
    }

    /// Notes what serving a connection has changed. `old_qp` is the QP that it had before.
    pub(super) fn file(
        &mut self,
        number: ConnectionNumber,
        old_qp: Option<QpNumber>,
        deadline: Option<Time>,
    ) {
        let Some(Entry { connection, .. }) = self.by_slot.get(&slot(number)).map(Box::as_ref)
        else {
            return;
        };
        let is_over = connection.is_closing() && connection.tcp.is_over();
        let has_more = connection.has_more();
        if let Some(qp) = old_qp.filter(|_| connection.qp().is_none()) {
            self.unbind(qp);
        }
        self.timers.set(slot(number), deadline);
        if is_over {
            self.remove(number);
        } else if has_more {
            self.wake(number);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Time> {
        self.timers.next_alarm()
    }
}
