// SPDX-License-Identifier: GPL-2.0

//! Pairing each Ethernet port with the network interface that has its address.
//!
//! Another driver owns that interface. ib_core fills the port's GID table from it, and finds
//! neighbours through it.

use core::ptr::{self, NonNull};

use kernel::{bindings::net_device, error::to_result, prelude::*, types::Opaque};

use super::{bindings as c, object::Object};

struct Ports {
    device: *mut c::ib_device,
    /// By port, from 1.
    addresses: KVec<[u8; 6]>,
}

/// Pairs interfaces as they come and go, and parts them all when it is dropped.
///
/// # Invariants
///
/// The notifier is registered, and its device is allocated.
pub(super) struct Partners(Pin<KBox<Object<c::notifier_block, Ports>>>);

impl Partners {
    /// # Safety
    ///
    /// `device` must have a port for each address, and stay allocated until the result is dropped.
    pub(super) unsafe fn watch(
        device: *mut c::ib_device,
        addresses: KVec<[u8; 6]>,
    ) -> Result<Self> {
        let core = Opaque::new(c::notifier_block {
            notifier_call: Some(notify),
            ..Default::default()
        });
        let object = KBox::pin(
            Object {
                core,
                data: Ports { device, addresses },
            },
            GFP_KERNEL,
        )?;
        // SAFETY: The block does not move, and the result unregisters it before it is freed.
        to_result(unsafe { c::register_netdevice_notifier(object.core.get()) })?;
        // INVARIANT: It has just been registered, and the caller promises the rest.
        Ok(Self(object))
    }
}

impl Drop for Partners {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the invariant. The call reports each interface as gone.
        unsafe { c::unregister_netdevice_notifier(self.0.core.get()) };
    }
}

/// # Safety
///
/// `block` must be that of [`Partners`], and `info` that of an interface's event.
unsafe extern "C" fn notify(
    block: *mut c::notifier_block,
    event: c_ulong,
    info: *mut c_void,
) -> c_int {
    const DONE: c_int = 0;
    // SAFETY: The caller's promise. The interface lives for the call, and has room for an address.
    let (ports, interface, address) = unsafe {
        let interface = c::rdma_helper_notifier_netdev(info);
        let address = c::rdma_helper_netdev_permanent_address(interface);
        (
            Object::<_, Ports>::get(block),
            interface,
            address.cast::<[u8; 6]>().read(),
        )
    };
    let Some((port, _)) = (1..).zip(&ports.addresses).find(|port| *port.1 == address) else {
        return DONE;
    };
    // SAFETY: The device is allocated and has that port, by the invariant. Notifiers take turns.
    unsafe {
        let current = Partner::of(ports.device, port).map(|partner| partner.0.as_ptr());
        match event as u32 {
            c::NETDEV_REGISTER if current.is_none() => {
                c::ib_device_set_netdev(ports.device, interface, port)
            }
            c::NETDEV_UNREGISTER if current == Some(interface) => {
                c::ib_device_set_netdev(ports.device, ptr::null_mut(), port)
            }
            _ => 0,
        };
    }
    DONE
}

/// A port's interface.
///
/// # Invariants
///
/// It owns a reference to the interface.
pub(super) struct Partner(NonNull<net_device>);

impl Partner {
    /// # Safety
    ///
    /// `device` must be allocated.
    pub(super) unsafe fn of(device: *mut c::ib_device, port: u32) -> Option<Self> {
        // SAFETY: The caller's promise.
        // INVARIANT: The call takes a reference.
        NonNull::new(unsafe { c::ib_device_get_netdev(device, port) }).map(Self)
    }

    pub(super) fn is_up(&self) -> bool {
        // SAFETY: The invariant.
        unsafe { c::rdma_helper_netdev_state(self.0.as_ptr()) == c::IB_PORT_ACTIVE }
    }

    /// The code of the largest MTU whose packets fit its frames, or zero.
    pub(super) fn mtu(&self) -> c::ib_mtu {
        // SAFETY: The invariant.
        unsafe { c::rdma_helper_netdev_mtu(self.0.as_ptr()) }
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        // SAFETY: The invariant.
        unsafe { c::rdma_helper_netdev_put(self.0.as_ptr()) };
    }
}
