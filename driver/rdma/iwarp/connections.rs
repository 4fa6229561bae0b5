// SPDX-License-Identifier: GPL-2.0

//! Passing an RNIC's connection events to `iw_cm`, in the only order that it takes.

use core::net::SocketAddr;

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Mutex},
};

use super::id::{CmId, Depths, Details, HeldId, PortReservation};
use crate::bindings as c;

/// A peer's request for a connection.
pub struct ConnectRequest<'a> {
    /// The number by which the driver will be told to accept or reject it.
    pub number: u32,
    /// This end.
    pub local: SocketAddr,
    /// The peer.
    pub remote: SocketAddr,
    /// The peer's depths.
    pub depths: Depths,
    /// The peer's private data, of up to 255 bytes.
    pub private_data: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Listener(u32),
    Connection(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Due {
    /// The id listens.
    Requests,
    /// The id's connect has succeeded, and it has had no event.
    Reply,
    /// The id has been told that it is established.
    Close,
    Nothing,
}

/// An id, which gets its last event when this is dropped. `iw_cm` may wait for that.
///
/// # Invariants
///
/// `due` says which events the id takes.
struct Entry {
    id: HeldId,
    due: Due,
    _port: Option<PortReservation>,
}

impl Entry {
    fn reply(&mut self, details: Details<'_>) {
        let next = details.error.map_or(Due::Close, |_| Due::Nothing);
        // SAFETY: A reply is due, by the invariant, and may have private data and an error.
        let report = || unsafe { self.id.report(c::IW_CM_EVENT_CONNECT_REPLY, details) };
        if self.due == Due::Reply && report().is_ok() {
            // INVARIANT: This is what follows the reply.
            self.due = next;
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.reply(Details {
            error: Some(ECONNABORTED),
            ..Default::default()
        });
        if self.due == Due::Close {
            // SAFETY: The event is due, by the invariant, and has no details.
            unsafe { self.id.report(c::IW_CM_EVENT_CLOSE, Details::default()) }.ok();
        }
    }
}

/// `rdma_cm` takes the depths in every event for the peer's.
fn mirror(Depths { ird, ord }: Depths) -> Depths {
    Depths { ird: ord, ord: ird }
}

/// The listeners and connections of one device, by the driver's numbers.
///
/// Every method may sleep, and waits for a running operation of [`IwarpOps`](crate::IwarpOps). So
/// an event cannot pass the operation that has returned its number. An event that is not due is dropped.
pub struct Connections(Pin<KBox<Mutex<RBTree<Key, Entry>>>>);

impl Connections {
    /// Returns an empty table.
    pub fn new() -> Result<Self> {
        KBox::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    /// Reports a request to a listener. If this fails, the driver should reject the request.
    pub fn request(&self, listener: u32, request: ConnectRequest<'_>) -> Result {
        let entries = self.0.lock();
        let entry = entries.get(&Key::Listener(listener)).ok_or(ENOENT)?;
        let details = Details {
            error: None,
            ends: Some([request.local, request.remote]),
            depths: request.depths,
            private_data: request.private_data,
            number: request.number,
        };
        // SAFETY: The id of a listener's entry takes requests, and this one has no error.
        unsafe { entry.id.report(c::IW_CM_EVENT_CONNECT_REQUEST, details) }
    }

    /// Reports that a connect has succeeded, with this end's depths.
    pub fn established(&self, connection: u32, depths: Depths, private_data: &[u8]) {
        let (mut entries, key) = (self.0.lock(), Key::Connection(connection));
        let Some(entry) = entries.get_mut(&key) else {
            return;
        };
        entry.reply(Details {
            depths: mirror(depths),
            private_data,
            ..Default::default()
        });
        if entry.due == Due::Reply {
            entries.remove(&key);
        }
    }

    /// Reports that a connect has failed: with `ECONNREFUSED` if it was rejected, and with
    /// `ETIMEDOUT` if the peer was unreachable.
    pub fn failed(&self, connection: u32, error: Error, private_data: &[u8]) {
        if let Some(mut entry) = self.0.lock().remove(&Key::Connection(connection)) {
            entry.reply(Details {
                error: Some(error),
                private_data,
                ..Default::default()
            });
        }
    }

    /// Reports that an established connection has ended.
    pub fn closed(&self, connection: u32) {
        self.0.lock().remove(&Key::Connection(connection));
    }

    /// Ends every connection and listener of a device that has died. Until then it cannot be unregistered.
    pub fn abandon(&self) {
        *self.0.lock() = RBTree::new();
    }

    /// Adds an id if `start` succeeds, which returns its key.
    ///
    /// # Safety
    ///
    /// The operation must return the result, and on success `id` must take the events that the
    /// result of `start` names.
    unsafe fn add<D>(
        &self,
        id: &CmId<'_, D>,
        _port: Option<PortReservation>,
        start: impl FnOnce(&HeldId) -> Result<(Key, Due)>,
    ) -> Result {
        let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
        let mut entries = self.0.lock();
        let id = id.hold();
        let (key, due) = start(&id)?;
        // INVARIANT: The caller guarantees it.
        entries.insert(node.into_node(key, Entry { id, due, _port }));
        Ok(())
    }

    /// # Safety
    ///
    /// `id` must be that of `iw_create_listen`, which must return the result.
    pub(super) unsafe fn listen<D>(
        &self,
        id: &CmId<'_, D>,
        port: PortReservation,
        listen: impl FnOnce() -> Result<u32>,
    ) -> Result {
        let start = |_: &HeldId| {
            let number = listen().inspect(|&number| id.set_number(number))?;
            Ok((Key::Listener(number), Due::Requests))
        };
        // SAFETY: After a successful listen the id takes requests.
        unsafe { self.add(id, Some(port), start) }
    }

    /// Ends a listener's requests. Its TCP port stays reserved until `unlisten` has run.
    pub(super) fn unlisten(&self, listener: u32, unlisten: impl FnOnce()) {
        let _entry = self.0.lock().remove(&Key::Listener(listener));
        unlisten();
    }

    /// # Safety
    ///
    /// `id` must be that of `iw_connect`, which must return the result.
    pub(super) unsafe fn connect<D>(
        &self,
        id: &CmId<'_, D>,
        port: PortReservation,
        connect: impl FnOnce() -> Result<u32>,
    ) -> Result {
        let start = |_: &HeldId| Ok((Key::Connection(connect()?), Due::Reply));
        // SAFETY: After a successful connect the id waits for its reply.
        unsafe { self.add(id, Some(port), start) }
    }

    /// # Safety
    ///
    /// `id` must be that of `iw_accept`, which must return the result.
    pub(super) unsafe fn accept<D>(
        &self,
        id: &CmId<'_, D>,
        accept: impl FnOnce() -> Result<Depths>,
    ) -> Result {
        let key = Key::Connection(id.number());
        let start = |held: &HeldId| {
            let details = Details {
                depths: mirror(accept()?),
                ..Default::default()
            };
            // SAFETY: An id that is being accepted waits for this event, which has no private data.
            unsafe { held.report(c::IW_CM_EVENT_ESTABLISHED, details) }?;
            Ok((key, Due::Close))
        };
        // SAFETY: `start` has told the id that it is established.
        unsafe { self.add(id, None, start) }
    }
}
