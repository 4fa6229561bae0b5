// SPDX-License-Identifier: GPL-2.0

//! The GID tables of RoCE ports, which `ib_core` fills from their netdevs.

use kernel::prelude::*;

use crate::{bindings as c, callback::Return, registration::Shared, NetdevOps, Ops};

/// An entry of a RoCE port's GID table.
#[derive(Default)]
pub struct GidEntry {
    /// The IPv6 address, or an IPv4 address that is mapped to one.
    pub gid: [u8; 16],
    /// The VLAN id, or `0xffff` without one.
    pub vlan: u16,
    /// The address of the entry's netdev, which for a macvlan is not the port's.
    pub mac: [u8; 6],
    /// Whether the entry is for RoCEv1.
    pub is_v1: bool,
}

/// The operations of a device whose [`Protocol`](crate::Protocol) is RoCE.
pub trait RoceOps: NetdevOps {
    /// Fills or empties an entry of a port's GID table.
    fn set_gid(&self, port: u32, index: u16, entry: Option<GidEntry>) -> Result;
}

impl<D: RoceOps> Ops<D> {
    /// Adds [`RoceOps`]. They are used only on RoCE.
    pub fn roce(&mut self) -> &mut Self {
        self.table.add_gid = Some(Self::add_gid);
        self.table.del_gid = Some(Self::del_gid);
        self.netdevs()
    }

    /// # Safety
    ///
    /// `attr` must be an entry of the GID table of a device of `D`.
    unsafe extern "C" fn add_gid(attr: *const c::ib_gid_attr, _: *mut *mut c_void) -> c_int {
        // SAFETY: `attr` is a valid entry, and every member of a GID is 16 plain bytes.
        let gid = unsafe { (*attr).gid.raw };
        // SAFETY: `attr` is a valid entry.
        let is_v1 = unsafe { (*attr).gid_type } == c::IB_GID_TYPE_ROCE;
        let mut entry = GidEntry {
            gid,
            is_v1,
            ..Default::default()
        };
        // SAFETY: `attr` is a valid entry, and `mac` has room for an Ethernet address.
        match unsafe { c::rdma_read_gid_l2_fields(attr, &mut entry.vlan, entry.mac.as_mut_ptr()) } {
            // SAFETY: `attr` is an entry of a device of `D`.
            0 => unsafe { Self::set_gid(attr, Some(entry)) },
            errno => errno,
        }
    }

    /// # Safety
    ///
    /// `attr` must be an entry of the GID table of a device of `D`.
    unsafe extern "C" fn del_gid(attr: *const c::ib_gid_attr, _: *mut *mut c_void) -> c_int {
        // SAFETY: `attr` is an entry of a device of `D`.
        unsafe { Self::set_gid(attr, None) }
    }

    /// # Safety
    ///
    /// `attr` must be an entry of the GID table of a device of `D`.
    unsafe fn set_gid(attr: *const c::ib_gid_attr, entry: Option<GidEntry>) -> c_int {
        // SAFETY: `attr` is valid, these fields of it never change, and its device is one of `D`.
        unsafe {
            let device = &Shared::<D>::of((*attr).device).device;
            device
                .set_gid((*attr).port_num, (*attr).index, entry)
                .into_raw()
        }
    }
}
