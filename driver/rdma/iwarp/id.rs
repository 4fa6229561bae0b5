// SPDX-License-Identifier: GPL-2.0

//! An `iw_cm_id`: its addresses, its TCP port, and its events.

use core::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ptr::{self, NonNull},
};

use kernel::{error::to_result, prelude::*};

use crate::{bindings as c, callback::Arg, registration::Shared};

/// How many READs may be in progress on a connection, as one end sees it.
#[derive(Clone, Copy, Default)]
pub struct Depths {
    /// The READs that this end serves at once.
    pub ird: u8,
    /// The READs that this end asks for at once.
    pub ord: u8,
}

/// The way from a port to a peer.
pub struct Route {
    /// This end. Its TCP port is not the program's if the kernel's own TCP has that.
    pub local: SocketAddr,
    /// The peer.
    pub remote: SocketAddr,
    /// The device's port, from 1.
    pub port: u32,
    /// The VLAN id, or `0xffff` without one.
    pub vlan: u16,
    /// The MAC address of the peer, or of the router that leads there.
    pub next_hop: [u8; 6],
}

/// Keeps the kernel's own TCP from a port.
///
/// # Invariants
///
/// The value owns the socket.
pub(super) struct PortReservation(*mut c_void);

// SAFETY: Any task may release a socket.
unsafe impl Send for PortReservation {}

impl Drop for PortReservation {
    fn drop(&mut self) {
        // SAFETY: This value owns the socket, by the invariant.
        unsafe { c::rdma_helper_release_port(self.0) };
    }
}

/// The id of an operation.
///
/// # Invariants
///
/// `raw` is an id of the device `ib`, and `iw_cm` runs no other operation on it during `'a`.
pub(super) struct CmId<'a, D> {
    raw: NonNull<c::iw_cm_id>,
    pub(super) ib: &'a Shared<D>,
}

/// The pointer must be to the id of a running operation, on a device of `D`.
impl<D> Arg for CmId<'_, D> {
    type Raw = *mut c::iw_cm_id;

    unsafe fn from_raw(raw: Self::Raw) -> Self {
        // SAFETY: The id is valid, and so not null, and its device is one of `D`.
        // INVARIANT: The caller guarantees it.
        unsafe {
            Self {
                raw: NonNull::new_unchecked(raw),
                ib: Shared::of((*raw).device),
            }
        }
    }
}

impl<D> CmId<'_, D> {
    pub(super) fn local(&self) -> SocketAddr {
        self.endpoint(false)
    }

    fn endpoint(&self, is_remote: bool) -> SocketAddr {
        // SAFETY: The id is valid, by the invariant.
        let raw = unsafe { c::rdma_helper_cm_endpoint(self.raw.as_ptr(), is_remote) };
        SocketAddr::new(Ipv6Addr::from(raw.address).to_canonical(), raw.port)
    }

    pub(super) fn is_v6_only(&self) -> bool {
        // SAFETY: The id is valid, by the invariant.
        unsafe { c::rdma_helper_cm_is_v6_only(self.raw.as_ptr()) }
    }

    /// Returns the driver's number for the id's listener, or for its request.
    pub(super) fn number(&self) -> u32 {
        // SAFETY: The id is valid, and only its own operations use this field, by the invariant.
        unsafe { (*self.raw.as_ptr()).provider_data.addr() as u32 }
    }

    pub(super) fn set_number(&self, number: u32) {
        // SAFETY: The id is valid, and only its own operations use this field, by the invariant.
        unsafe {
            (*self.raw.as_ptr()).provider_data = ptr::without_provenance_mut(number as usize)
        };
    }

    /// Reserves `port` at the id's local address, or any port for 0. Returns the one that it has got.
    pub(super) fn reserve_port(&self, port: u16) -> Result<(PortReservation, u16)> {
        let mut socket = ptr::null_mut();
        // SAFETY: The id is valid by the invariant, and `socket` is writable.
        let port = unsafe { c::rdma_helper_reserve_port(self.raw.as_ptr(), port, &mut socket) };
        to_result(port)?;
        // INVARIANT: The call has succeeded, and so has made the socket.
        Ok((PortReservation(socket), port as u16))
    }

    /// Finds the way from the TCP port `port` to the id's peer.
    pub(super) fn route(&self, port: u16) -> Result<Route> {
        let mut hop = c::rdma_helper_next_hop::default();
        // SAFETY: The id is valid by the invariant, and `hop` is writable.
        to_result(unsafe { c::rdma_helper_resolve(self.raw.as_ptr(), &mut hop) })?;
        Ok(Route {
            local: SocketAddr::new(self.local().ip(), port),
            remote: self.endpoint(true),
            port: hop.port,
            vlan: hop.vlan,
            next_hop: hop.mac,
        })
    }

    /// Returns a reference that outlasts the operation.
    pub(super) fn hold(&self) -> HeldId {
        let raw = self.raw.as_ptr();
        // SAFETY: The id is valid by the invariant, and the function is its own.
        unsafe { (*raw).add_ref.inspect(|add_ref| add_ref(raw)) };
        // INVARIANT: The reference has just been taken.
        HeldId {
            raw: self.raw,
            ends: [self.local(), self.endpoint(true)],
        }
    }
}

/// What an event says, apart from its kind.
#[derive(Default)]
pub(super) struct Details<'a> {
    pub(super) error: Option<Error>,
    /// These replace the id's own local and remote endpoints.
    pub(super) ends: Option<[SocketAddr; 2]>,
    /// The peer's depths.
    pub(super) depths: Depths,
    pub(super) private_data: &'a [u8],
    /// The driver's number for a request.
    pub(super) number: u32,
}

/// An id that can get events.
///
/// # Invariants
///
/// The value owns a reference to the id.
pub(super) struct HeldId {
    raw: NonNull<c::iw_cm_id>,
    ends: [SocketAddr; 2],
}

// SAFETY: Any task may report an event, and may drop the reference.
unsafe impl Send for HeldId {}

impl HeldId {
    /// Queues an event for the id's owner.
    ///
    /// # Safety
    ///
    /// `kind` must be due in the state that the id has after the earlier events, since `iw_cm` calls
    /// `BUG` otherwise. Only a request and a reply may have private data, and only a reply an error.
    pub(super) unsafe fn report(&self, kind: c::iw_cm_event_type, details: Details<'_>) -> Result {
        let mut event = c::iw_cm_event {
            event: kind,
            status: details.error.map_or(0, Error::to_errno),
            private_data: details.private_data.as_ptr().cast_mut().cast(),
            private_data_len: details.private_data.len().try_into()?,
            provider_data: ptr::without_provenance_mut(details.number as usize),
            ird: details.depths.ird,
            ord: details.depths.ord,
            ..Default::default()
        };
        if details.private_data.is_empty() {
            event.private_data = ptr::null_mut();
        }
        let ends = details.ends.unwrap_or(self.ends);
        for (to, from) in [&mut event.local_addr, &mut event.remote_addr]
            .into_iter()
            .zip(ends)
        {
            let address = match from.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            let from = c::rdma_helper_endpoint {
                address: address.octets(),
                port: from.port(),
            };
            // SAFETY: Both pointers are to local values.
            unsafe { c::rdma_helper_to_sockaddr(to, &from) };
        }
        let raw = self.raw.as_ptr();
        // SAFETY: The id is valid by the invariant, and the caller says that the event is due. The
        // handler copies the event and its private data.
        to_result(unsafe {
            (*raw)
                .event_handler
                .map_or(0, |handle| handle(raw, &mut event))
        })
    }
}

impl Drop for HeldId {
    fn drop(&mut self) {
        let raw = self.raw.as_ptr();
        // SAFETY: This value owns a reference, by the invariant, and the function is the id's own.
        unsafe { (*raw).rem_ref.inspect(|rem_ref| rem_ref(raw)) };
    }
}
