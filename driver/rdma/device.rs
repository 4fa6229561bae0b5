// SPDX-License-Identifier: GPL-2.0

//! The operations on a device and its ports.

use core::marker::PhantomData;

use kernel::{error::VTABLE_DEFAULT_ERROR, module::this_module, prelude::*, str::CString};

use crate::{
    bindings as c,
    callback::{Callback, In, Out},
    netdev::WatchNetdevs,
    registration::{Dev, Shared},
    CounterName, DeviceAttr, PortAttr, Protocol, Udata,
};

/// The size of a management datagram.
pub const MAD_BYTES: usize = 256;

/// A channel adapter. Ports are numbered from 1.
#[vtable]
pub trait Device: Send + Sync + Sized {
    /// The device's name. It may end in `%d`, which `ib_core` replaces with a number.
    const NAME: &'static CStr;
    /// The version of the interface between the driver and its provider.
    const UVERBS_ABI_VERSION: u32 = 0;
    /// The counters that `rdma statistic` shows for each port.
    const COUNTERS: &'static [CounterName] = &[];

    /// Adds the groups of verbs that the driver implements.
    fn add_ops(_ops: &mut Ops<Self>) {}

    /// Returns the name of this device, for a driver whose devices differ from [`Device::NAME`].
    fn name(&self) -> &CStr {
        Self::NAME
    }

    /// Returns the device's attributes. It is called once, at the registration.
    fn attributes(&self) -> DeviceAttr;

    /// Exchanges the driver's own part of an extended device query with a process.
    fn query_device(&self, udata: &Udata<'_, Self>) -> Result {
        crate::no_udata_io(Some(udata))
    }

    /// Returns the state of a port.
    fn query_port(&self, port: u32) -> Result<PortAttr>;

    /// Returns an entry of the GID table of an InfiniBand or iWARP port.
    fn query_gid(&self, _port: u32, _index: u16) -> Result<[u8; 16]> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Returns an entry of a port's P_Key table.
    fn query_pkey(&self, _port: u32, _index: u16) -> Result<u16> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Sets and clears bits of a port's capability mask.
    fn modify_port(&self, _port: u32, _set: u32, _clear: u32) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Replaces a request for the port's SMA or PMA with the response, or else returns false.
    fn process_mad(&self, _port: u32, _mad: &mut [u8; MAD_BYTES]) -> Result<bool> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Fills in a value for each of [`Device::COUNTERS`].
    fn get_hw_stats(&self, _port: u32, _values: &mut [u64]) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// The `struct ib_device_ops` of a driver. Each group of verbs has a method that adds it.
///
/// # Invariants
///
/// Each function in `table` is one for `D`, and each create verb comes with its object's size.
pub struct Ops<D> {
    pub(crate) table: c::ib_device_ops,
    pub(crate) watch_netdevs: Option<WatchNetdevs>,
    _device: PhantomData<*mut D>,
}

impl<D: Device> Ops<D> {
    pub(crate) fn new() -> Self {
        let mut table = c::ib_device_ops {
            owner: this_module::<<D as Device>::OwnerModule>().as_ptr(),
            driver_id: c::RDMA_DRIVER_UNKNOWN,
            uverbs_abi_ver: D::UVERBS_ABI_VERSION,
            ..Default::default()
        };
        // Without a driver id, libibverbs finds the provider by the modalias or by the name.
        table.set_uverbs_no_driver_id_binding(1);
        // SAFETY: `ib_core` passes these the device that has the table, inputs and outputs of its
        // caller's, and a `udata` only for a process.
        unsafe {
            table.query_device = Self::query_device.to_c();
            table.get_port_immutable = Self::get_port_immutable.to_c();
            table.get_link_layer = Self::get_link_layer.to_c();
            table.query_port = Self::query_port.to_c();
            table.query_gid = Self::query_gid.to_c_if(D::HAS_QUERY_GID);
            table.query_pkey = Self::query_pkey.to_c_if(D::HAS_QUERY_PKEY);
            table.modify_port = Self::modify_port.to_c_if(D::HAS_MODIFY_PORT);
            table.alloc_hw_port_stats = Self::alloc_hw_port_stats.to_c_if(D::HAS_GET_HW_STATS);
        }
        table.get_dev_fw_str = Some(Self::get_dev_fw_str);
        table.process_mad = D::HAS_PROCESS_MAD.then_some(Self::process_mad);
        table.get_hw_stats = D::HAS_GET_HW_STATS.then_some(Self::get_hw_stats);
        let mut ops = Self {
            table,
            watch_netdevs: None,
            _device: PhantomData,
        };
        D::add_ops(&mut ops);
        ops
    }

    fn query_device(
        Dev(ib): Dev<'_, D>,
        attr: Out<'_, c::ib_device_attr>,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        attr.write(ib.attr.to_c());
        udata.map_or(Ok(()), |udata| ib.device.query_device(&udata))
    }

    fn get_port_immutable(
        Dev(ib): Dev<'_, D>,
        _: u32,
        out: Out<'_, c::ib_port_immutable>,
    ) -> c_int {
        out.write(ib.attr.port_immutable());
        0
    }

    fn get_link_layer(Dev(ib): Dev<'_, D>, _port: u32) -> c::rdma_link_layer {
        match ib.attr.protocol {
            Protocol::InfiniBand => c::IB_LINK_LAYER_INFINIBAND,
            _ => c::IB_LINK_LAYER_ETHERNET,
        }
    }

    fn query_port(Dev(ib): Dev<'_, D>, port: u32, out: Out<'_, c::ib_port_attr>) -> Result {
        out.write(ib.device.query_port(port)?.to_c(&ib.attr));
        Ok(())
    }

    fn query_gid(Dev(ib): Dev<'_, D>, port: u32, index: c_int, out: Out<'_, c::ib_gid>) -> Result {
        let raw = ib.device.query_gid(port, index.try_into()?);
        raw.map(|raw| out.write(c::ib_gid { raw }))
    }

    fn query_pkey(Dev(ib): Dev<'_, D>, port: u32, index: u16, out: Out<'_, u16>) -> Result {
        D::query_pkey(&ib.device, port, index).map(|pkey| out.write(pkey))
    }

    fn modify_port(
        Dev(ib): Dev<'_, D>,
        port: u32,
        mask: c_int,
        to: In<'_, c::ib_port_modify>,
    ) -> Result {
        if mask != 0 {
            return Err(EOPNOTSUPP);
        }
        D::modify_port(&ib.device, port, to.set_port_cap_mask, to.clr_port_cap_mask)
    }

    fn alloc_hw_port_stats(_: Dev<'_, D>, _port: u32) -> *mut c::rdma_hw_stats {
        const LIFESPAN_MS: c_ulong = 10;
        let names = D::COUNTERS;
        // SAFETY: `CounterName` is a transparent descriptor, and all of the slice is static.
        unsafe {
            c::rdma_alloc_hw_stats_struct(names.as_ptr().cast(), names.len() as c_int, LIFESPAN_MS)
        }
    }

    /// # Safety
    ///
    /// `device` must be a device of `D`, and `text` must have `IB_FW_VERSION_NAME_MAX` bytes.
    unsafe extern "C" fn get_dev_fw_str(device: *mut c::ib_device, text: *mut c_char) {
        // SAFETY: `device` is a device of `D`.
        let version = unsafe { Shared::<D>::of(device) }.attr.fw_ver;
        let [major, minor, patch] = [32, 16, 0].map(|shift| (version >> shift) as u16);
        if let Ok(own) = CString::try_from_fmt(fmt!("{major}.{minor}.{patch}")) {
            let bytes = own.to_bytes_with_nul();
            // SAFETY: `text` has 32 bytes, and three `u16`, two dots and a NUL take at most 18.
            unsafe { text.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    /// # Safety
    ///
    /// `device` must be a device of `D`, `request` a readable MAD, and `response` a writable one.
    unsafe extern "C" fn process_mad(
        device: *mut c::ib_device,
        _flags: c_int,
        port: u32,
        _: *const c::ib_wc,
        _: *const c::ib_grh,
        request: *const c::ib_mad,
        response: *mut c::ib_mad,
        _size: *mut usize,
        _pkey_index: *mut u16,
    ) -> c_int {
        // SAFETY: `device` is a device of `D`.
        let device = &unsafe { Shared::<D>::of(device) }.device;
        // SAFETY: `request` is readable, and is a whole `ib_mad`.
        let mut mad = unsafe { request.cast::<[u8; MAD_BYTES]>().read() };
        let result = match device.process_mad(port, &mut mad) {
            Ok(true) => {
                // SAFETY: `response` is writable, and has the same size.
                unsafe { response.cast::<[u8; MAD_BYTES]>().write(mad) };
                c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_REPLY
            }
            Ok(false) => c::IB_MAD_RESULT_SUCCESS,
            Err(_) => c::IB_MAD_RESULT_FAILURE,
        };
        result as c_int
    }

    /// # Safety
    ///
    /// `device` must be a device of `D`. `stats` must be its own, and locked.
    unsafe extern "C" fn get_hw_stats(
        device: *mut c::ib_device,
        stats: *mut c::rdma_hw_stats,
        port: u32,
        _index: c_int,
    ) -> c_int {
        // SAFETY: `device` is a device of `D`.
        let device = &unsafe { Shared::<D>::of(device) }.device;
        // SAFETY: `stats` was allocated with this many values, and its lock is held.
        let values = unsafe { (*stats).value.as_mut_slice(D::COUNTERS.len()) };
        let outcome = device.get_hw_stats(port, values);
        outcome.map_or_else(Error::to_errno, |()| values.len() as c_int)
    }
}
