// SPDX-License-Identifier: GPL-2.0

//! Ethernet ports, each of which is paired with the netdev that has its permanent MAC address.
//!
//! Another driver owns that netdev. `ib_core` takes the port's addresses from it, and finds
//! neighbours through it.

use core::ptr;

use kernel::{bindings::net_device, error::to_result, prelude::*, types::Opaque};

use crate::{bindings as c, object::Object, registration::Shared, Device, Ops, Protocol};

/// The state of a port's netdev.
pub struct NetdevAttr {
    /// The netdev is running, and has a carrier.
    pub is_up: bool,
    /// The current MAC address.
    pub mac: [u8; 6],
    /// InfiniBand's code for the largest MTU whose packets fit a frame, or else for the smallest.
    pub mtu: u8,
    /// The longest IP packet.
    pub ip_mtu: u32,
}

impl NetdevAttr {
    /// # Safety
    ///
    /// `netdev` must be alive.
    unsafe fn of(netdev: *mut net_device) -> Self {
        // SAFETY: The netdev is alive.
        let ip_mtu = unsafe { c::rdma_helper_netdev_mtu(netdev) };
        Self {
            // SAFETY: The netdev is alive.
            is_up: unsafe { c::ib_get_curr_port_state(netdev) } == c::IB_PORT_ACTIVE,
            // SAFETY: The netdev is alive, and every netdev has room for an Ethernet address.
            mac: unsafe { *c::rdma_helper_netdev_mac(netdev, false).cast() },
            // SAFETY: The function only computes.
            mtu: unsafe { c::iboe_get_mtu(ip_mtu as c_int) }.max(c::IB_MTU_256) as u8,
            ip_mtu,
        }
    }
}

/// The operations of a device whose ports are on Ethernet.
pub trait NetdevOps: Device {
    /// Returns the permanent address of the port's netdev.
    fn permanent_mac(&self, port: u32) -> Result<[u8; 6]>;

    /// Tells the driver of each change to a port's netdev, under the RTNL lock. The driver raises
    /// the port's events, since only it knows whether the port has a link too.
    fn set_netdev(&self, port: u32, netdev: Option<NetdevAttr>);

    /// Tells an RNIC's driver, under the RTNL lock, that a port's netdev is being unregistered.
    /// `ib_core` holds that netdev for as long as the device is registered, so that must end soon.
    fn lose_netdev(&self, _port: u32) {}
}

/// [`Ops::watch`] for some driver.
pub(crate) type WatchNetdevs = unsafe fn(*mut c::ib_device) -> Result<NetdevNotifier>;

struct Ports {
    device: *mut c::ib_device,
    /// The permanent address of each port, beginning with port 1.
    macs: KVec<[u8; 6]>,
}

/// Pairs ports with netdevs as those come and go, and unpairs them all when it is dropped.
///
/// # Invariants
///
/// The notifier is registered, and its device is allocated.
pub(crate) struct NetdevNotifier(Pin<KBox<Object<c::notifier_block, Ports>>>);

impl Drop for NetdevNotifier {
    fn drop(&mut self) {
        // SAFETY: The notifier is registered, by the invariant.
        unsafe { c::unregister_netdevice_notifier(self.0.core.get()) };
    }
}

impl<D: NetdevOps> Ops<D> {
    pub(crate) fn netdevs(&mut self) -> &mut Self {
        self.table.report_port_event = Some(Self::report_port_event);
        self.watch_netdevs = Some(Self::watch);
        self
    }

    /// Without this, `ib_core` reports a port as active whenever its netdev comes up.
    extern "C" fn report_port_event(_: *mut c::ib_device, _: *mut net_device, _event: c_ulong) {}

    /// # Safety
    ///
    /// `device` must be a device of `D` until the result has been dropped.
    unsafe fn watch(device: *mut c::ib_device) -> Result<NetdevNotifier> {
        // SAFETY: `device` is a device of `D`.
        let shared = unsafe { Shared::<D>::of(device) };
        let mut macs = KVec::new();
        for port in 1..=shared.attr.phys_port_cnt.into() {
            macs.push(shared.device.permanent_mac(port)?, GFP_KERNEL)?;
            // A port whose netdev does not exist gets no notification.
            shared.device.set_netdev(port, None);
        }
        let core = Opaque::new(c::notifier_block {
            notifier_call: Some(Self::notify),
            ..Default::default()
        });
        let data = Ports { device, macs };
        let object = KBox::pin(Object { core, data }, GFP_KERNEL)?;
        // SAFETY: The block is pinned, and the result unregisters it before it is freed.
        to_result(unsafe { c::register_netdevice_notifier(object.core.get()) })?;
        // INVARIANT: The block has just been registered, and the caller keeps the device.
        Ok(NetdevNotifier(object))
    }

    /// # Safety
    ///
    /// `block` must be one that [`Ops::watch`] has registered, and `info` that of a netdev's event.
    unsafe extern "C" fn notify(
        block: *mut c::notifier_block,
        event: c_ulong,
        info: *mut c_void,
    ) -> c_int {
        const DONE: c_int = 0;
        // SAFETY: `watch` has put `Ports` behind the block, and they stay until it is unregistered.
        let Ports { device, macs } = unsafe { Object::get(block) };
        // SAFETY: `info` is that of a netdev's event.
        let netdev = unsafe { c::netdev_notifier_info_to_dev(info.cast()) };
        // SAFETY: The netdev is alive during its event, and has room for an Ethernet address.
        let mac: [u8; 6] = unsafe { *c::rdma_helper_netdev_mac(netdev, true).cast() };
        let Some((port, _)) = (1..).zip(macs).find(|(_, known)| **known == mac) else {
            return DONE;
        };
        // SAFETY: The device is allocated, by the invariant of `NetdevNotifier`.
        let current = unsafe { c::ib_device_get_netdev(*device, port) };
        // SAFETY: The call has returned null or a reference. Only the address is used from here.
        unsafe { c::dev_put(current) };
        let next = match event as u32 {
            c::NETDEV_REGISTER if current.is_null() => netdev,
            _ if current != netdev => return DONE,
            c::NETDEV_UNREGISTER => ptr::null_mut(),
            c::NETDEV_UP
            | c::NETDEV_DOWN
            | c::NETDEV_CHANGE
            | c::NETDEV_CHANGEMTU
            | c::NETDEV_CHANGEADDR => netdev,
            _ => return DONE,
        };
        // SAFETY: The device is allocated and has this port, and `next` is null or alive.
        let is_set = unsafe { c::ib_device_set_netdev(*device, next, port) } == 0;
        // SAFETY: The netdev is alive during its event.
        let attr = (is_set && next == netdev).then(|| unsafe { NetdevAttr::of(netdev) });
        // SAFETY: The caller of `watch` keeps this a device of `D` while the block is registered.
        let shared = unsafe { Shared::<D>::of(*device) };
        shared.device.set_netdev(port, attr);
        // SAFETY: The netdev is alive during its event.
        let is_leaving = next.is_null() && unsafe { c::rdma_helper_netdev_is_leaving(netdev) };
        if is_leaving && shared.attr.protocol == Protocol::Iwarp {
            shared.device.lose_netdev(port);
        }
        DONE
    }
}
