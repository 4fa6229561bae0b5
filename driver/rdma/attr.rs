// SPDX-License-Identifier: GPL-2.0

//! The attributes of devices and ports, and access rights.

use kernel::prelude::*;

use super::bindings as c;

/// A device's identity and limits. What is not here is reported as unsupported.
pub(crate) struct DeviceAttr {
    pub(crate) guid: u64,
    pub(crate) vendor_id: u32,
    pub(crate) part_id: u32,
    pub(crate) hardware_version: u32,
    pub(crate) firmware_version: u64,
    pub(crate) completion_vectors: u32,
    /// The sizes of page that a region can use, a bit for each.
    pub(crate) page_sizes: u64,
    pub(crate) max_mr_size: u64,
    pub(crate) max_pd: u32,
    pub(crate) max_mr: u32,
    pub(crate) max_cq: u32,
    pub(crate) max_cqe: u32,
    pub(crate) max_qp: u32,
    pub(crate) max_qp_wr: u32,
    pub(crate) max_sge: u32,
    pub(crate) max_rd_atomic: u32,
    /// The longest that an ACK takes is 4.096 µs times 2 to this power.
    pub(crate) ack_delay: u8,
}

impl DeviceAttr {
    pub(super) fn to_c(&self) -> c::ib_device_attr {
        c::ib_device_attr {
            sys_image_guid: self.guid.to_be(),
            vendor_id: self.vendor_id,
            vendor_part_id: self.part_id,
            hw_ver: self.hardware_version,
            fw_ver: self.firmware_version,
            device_cap_flags: (c::IB_DEVICE_SYS_IMAGE_GUID | c::IB_DEVICE_RC_RNR_NAK_GEN) as u64,
            page_size_cap: self.page_sizes,
            max_mr_size: self.max_mr_size,
            max_pd: self.max_pd,
            max_mr: self.max_mr,
            max_cq: self.max_cq,
            max_cqe: self.max_cqe,
            max_qp: self.max_qp,
            max_qp_wr: self.max_qp_wr,
            max_send_sge: self.max_sge,
            max_recv_sge: self.max_sge,
            max_sge_rd: self.max_sge,
            max_qp_rd_atom: self.max_rd_atomic,
            max_qp_init_rd_atom: self.max_rd_atomic,
            max_res_rd_atom: self.max_rd_atomic.saturating_mul(self.max_qp),
            atomic_cap: c::IB_ATOMIC_HCA,
            max_pkeys: 1,
            local_ca_ack_delay: self.ack_delay,
            ..Default::default()
        }
    }
}

/// A port with one GID, one P_Key and one data lane. Codes are InfiniBand's.
pub(crate) struct PortAttr {
    pub(crate) state: u8,
    pub(crate) lid: u16,
    pub(crate) gid: [u8; 16],
    pub(crate) pkey: u16,
    pub(crate) mtu: u8,
    pub(crate) max_message: u32,
    pub(crate) width: u8,
    pub(crate) speed: u16,
}

impl PortAttr {
    pub(super) fn to_c(&self) -> c::ib_port_attr {
        c::ib_port_attr {
            state: self.state.into(),
            phys_state: c::IB_PORT_PHYS_STATE_LINK_UP as u8,
            lid: self.lid.into(),
            max_mtu: self.mtu.into(),
            active_mtu: self.mtu.into(),
            max_msg_sz: self.max_message,
            active_width: self.width,
            active_speed: self.speed,
            gid_tbl_len: 1,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            ..Default::default()
        }
    }
}

/// What a region or a QP allows.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) local_write: bool,
    pub(crate) remote_write: bool,
    pub(crate) remote_read: bool,
    pub(crate) remote_atomic: bool,
}

impl Access {
    /// For memory that the device writes, and no peer can name.
    pub(crate) const LOCAL: Self = Self {
        local_write: true,
        remote_write: false,
        remote_read: false,
        remote_atomic: false,
    };

    /// Fails for a flag that has a meaning which [`Access`] cannot hold.
    pub(super) fn from_c(flags: c_int) -> Result<Self> {
        let flags = flags as u32;
        let has = |flag| flags & flag != 0;
        let access = Self {
            local_write: has(c::IB_ACCESS_LOCAL_WRITE),
            remote_write: has(c::IB_ACCESS_REMOTE_WRITE),
            remote_read: has(c::IB_ACCESS_REMOTE_READ),
            remote_atomic: has(c::IB_ACCESS_REMOTE_ATOMIC),
        };
        // Many programs allow the binding of windows, and never make one.
        let harmless = c::IB_ACCESS_OPTIONAL | c::IB_ACCESS_HUGETLB | c::IB_ACCESS_MW_BIND;
        if flags & !harmless == access.to_c() as u32 {
            Ok(access)
        } else {
            Err(EOPNOTSUPP)
        }
    }

    pub(super) fn to_c(self) -> c_int {
        let flag = |present: bool, flag: u32| if present { flag as c_int } else { 0 };
        flag(self.local_write, c::IB_ACCESS_LOCAL_WRITE)
            | flag(self.remote_write, c::IB_ACCESS_REMOTE_WRITE)
            | flag(self.remote_read, c::IB_ACCESS_REMOTE_READ)
            | flag(self.remote_atomic, c::IB_ACCESS_REMOTE_ATOMIC)
    }
}
