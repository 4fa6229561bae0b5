//! The TCP endpoints at which the RNIC takes connections.

use std::net::{IpAddr, SocketAddr};

use vhca_abi::{
    command::{Listen, Status},
    ids::ListenerNumber,
};

const MAX_LISTENERS: usize = 1024;

struct Listener {
    number: ListenerNumber,
    local: SocketAddr,
    is_v6_only: bool,
    backlog: usize,
}

impl Listener {
    fn covers(&self, local: SocketAddr) -> bool {
        self.local.port() == local.port()
            && match self.local.ip() {
                own if !own.is_unspecified() => own == local.ip(),
                IpAddr::V4(_) => local.is_ipv4(),
                IpAddr::V6(_) => local.is_ipv6() || !self.is_v6_only,
            }
    }
}

#[derive(Default)]
pub(super) struct Listeners {
    list: Vec<Listener>,
    last_number: u32,
}

impl Listeners {
    pub(super) fn add(&mut self, command: &Listen) -> Result<ListenerNumber, Status> {
        let new = Listener {
            number: ListenerNumber(self.last_number.wrapping_add(1)),
            local: command.local.into(),
            is_v6_only: command.is_v6_only != 0,
            backlog: command.backlog.into(),
        };
        if self.list.iter().any(|old| old.covers(new.local) || new.covers(old.local)) {
            return Err(Status::EXISTS);
        }
        if self.list.len() == MAX_LISTENERS {
            return Err(Status::FULL);
        }
        self.last_number = new.number.0;
        self.list.push(new);
        Ok(ListenerNumber(self.last_number))
    }

    pub(super) fn remove(&mut self, number: ListenerNumber) -> Result<(), Status> {
        let place = self.list.iter().position(|listener| listener.number == number);
        place.map(|place| _ = self.list.swap_remove(place)).ok_or(Status::NO_SUCH_OBJECT)
    }

    /// Returns the listener for an endpoint, and its backlog.
    pub(super) fn find(&self, local: SocketAddr) -> Option<(ListenerNumber, usize)> {
        let listener = self.list.iter().find(|listener| listener.covers(local))?;
        Some((listener.number, listener.backlog))
    }
}
