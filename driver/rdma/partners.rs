// SPDX-License-Identifier: GPL-2.0

//! Pairing each Ethernet port with the network interface that has its address.
//!
//! Another driver owns that interface. ib_core fills the port's GID table from it, and finds
//! neighbours through it. The device is told of every change to its state, MTU and MAC address.

use core::ptr::{self, NonNull};

use kernel::{bindings::net_device, error::to_result, prelude::*, types::Opaque};

use super::{bindings as c, object::Object, registration::Shared, Device, NetdevAttr};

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
    /// `device` must have a port for each address, and stay allocated with a `Shared<D>` behind it
    /// until the result is dropped.
    pub(super) unsafe fn watch<D: Device>(
        device: *mut c::ib_device,
        addresses: KVec<[u8; 6]>,
    ) -> Result<Self> {
        // SAFETY: The caller's promise.
        let shared = unsafe { Object::<_, Shared<D>>::get(device) };
        // A port whose netdev does not exist gets no event.
        for (port, _) in (1..).zip(&addresses) {
            shared.device.set_netdev(port, None);
        }
        let core = Opaque::new(c::notifier_block {
            notifier_call: Some(notify::<D>),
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
/// `block` must be that of [`Partners`] for `D`, and `info` that of an interface's event.
unsafe extern "C" fn notify<D: Device>(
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
    // SAFETY: The device is allocated, by the invariant.
    let current = unsafe { Partner::of(ports.device, port) };
    let current = current.map(|partner| partner.0.as_ptr());
    let partner = match event as u32 {
        c::NETDEV_REGISTER if current.is_none() => interface,
        _ if current != Some(interface) => return DONE,
        c::NETDEV_UNREGISTER => ptr::null_mut(),
        c::NETDEV_UP
        | c::NETDEV_DOWN
        | c::NETDEV_CHANGE
        | c::NETDEV_CHANGEMTU
        | c::NETDEV_CHANGEADDR => interface,
        _ => return DONE,
    };
    // SAFETY: The device is allocated and has that port, by the invariant. The interface lives for the call.
    unsafe { c::ib_device_set_netdev(ports.device, partner, port) };
    // SAFETY: The device is allocated, by the invariant.
    let attributes = unsafe { Partner::of(ports.device, port) }.map(|partner| partner.attributes());
    // SAFETY: The promise to `Partners::watch`.
    let shared = unsafe { Object::<_, Shared<D>>::get(ports.device) };
    shared.device.set_netdev(port, attributes);
    DONE
}

/// A port's interface.
///
/// # Invariants
///
/// It owns a reference to the interface.
struct Partner(NonNull<net_device>);

impl Partner {
    /// # Safety
    ///
    /// `device` must be allocated.
    unsafe fn of(device: *mut c::ib_device, port: u32) -> Option<Self> {
        // SAFETY: The caller's promise.
        // INVARIANT: The call takes a reference.
        NonNull::new(unsafe { c::ib_device_get_netdev(device, port) }).map(Self)
    }

    fn attributes(&self) -> NetdevAttr {
        let netdev = self.0.as_ptr();
        // SAFETY: The interface is alive, by the invariant.
        let state = unsafe { c::rdma_helper_netdev_state(netdev) };
        // SAFETY: The interface is alive, by the invariant.
        let mtu = unsafe { c::rdma_helper_netdev_mtu(netdev) };
        // SAFETY: The interface is alive, and every interface has room for an Ethernet address.
        let mac = unsafe {
            c::rdma_helper_netdev_address(netdev)
                .cast::<[u8; 6]>()
                .read()
        };
        NetdevAttr {
            is_up: state == c::IB_PORT_ACTIVE,
            mac,
            mtu: mtu.max(c::IB_MTU_256) as u8,
        }
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        // SAFETY: The invariant.
        unsafe { c::rdma_helper_netdev_put(self.0.as_ptr()) };
    }
}
