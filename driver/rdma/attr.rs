// SPDX-License-Identifier: GPL-2.0

//! The attributes of devices, ports and SRQs.

use kernel::prelude::*;

use super::bindings as c;

/// The most entries of a P_Key table that a [`PortAttr`] holds.
const MAX_PKEYS: usize = 32;
pub(super) const MAD_BYTES: usize = 256;

/// The name of one of a driver's counters.
#[repr(transparent)]
pub(crate) struct CounterName(c::rdma_stat_desc);

impl CounterName {
    pub(crate) const fn new(name: &'static CStr) -> Self {
        Self(c::rdma_stat_desc {
            name: kernel::str::as_char_ptr_in_const_context(name).cast(),
            flags: 0,
            priv_: core::ptr::null(),
        })
    }
}

/// A device's identity and limits. What is not here is reported as unsupported.
pub(crate) struct DeviceAttr {
    pub(crate) guid: u64,
    pub(crate) description: [u8; 64],
    pub(crate) ports: u8,
    /// Its ports speak RoCEv2.
    pub(crate) is_ethernet: bool,
    /// The entries in each port's GID table. On InfiniBand only the first is filled.
    pub(crate) gids: u16,
    /// The entries in each port's P_Key table.
    pub(crate) pkeys: u16,
    pub(crate) vendor_id: u32,
    pub(crate) part_id: u32,
    pub(crate) hardware_version: u32,
    pub(crate) firmware_version: u64,
    pub(crate) completion_vectors: u32,
    /// The sizes of page that a region can use, a bit for each.
    pub(crate) page_sizes: u64,
    pub(crate) max_mr_size: u64,
    pub(crate) max_pd: u32,
    /// Regions and windows together.
    pub(crate) max_keys: u32,
    pub(crate) max_cq: u32,
    pub(crate) max_cqe: u32,
    pub(crate) max_qp: u32,
    pub(crate) max_qp_wr: u32,
    /// Zero if there are no SRQs, and so no XRC.
    pub(crate) max_srq: u32,
    pub(crate) max_sge: u32,
    pub(crate) max_rd_atomic: u32,
    pub(crate) max_init_rd_atomic: u32,
    pub(crate) has_atomics: bool,
    pub(crate) max_fast_pages: u32,
    pub(crate) max_groups: u32,
    pub(crate) max_group_qps: u32,
    /// Those of an SRQ's list, and the operations on it that can wait.
    pub(crate) max_tags: u32,
    pub(crate) max_rendezvous_bytes: u32,
    pub(crate) device_memory_bytes: u64,
    /// The longest that an ACK takes is 4.096 µs times 2 to this power.
    pub(crate) ack_delay: u8,
    /// The rate of the clock that stamps completions.
    pub(crate) clock_khz: u64,
}

impl DeviceAttr {
    pub(super) fn port_to_c(&self) -> c::ib_port_immutable {
        let core_cap_flags = if self.is_ethernet {
            c::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP
        } else {
            c::RDMA_CORE_PORT_IBA_IB
        };
        c::ib_port_immutable {
            pkey_tbl_len: self.pkeys.into(),
            gid_tbl_len: self.gids.into(),
            core_cap_flags,
            max_mad_size: MAD_BYTES as u32,
        }
    }

    /// Whatever a transport can do, it can do on paged memory.
    fn paging_to_c(&self) -> c::ib_odp_caps {
        let when = |condition: bool, bits: u32| if condition { bits } else { 0 };
        let datagram = c::IB_ODP_SUPPORT_SEND
            | c::IB_ODP_SUPPORT_RECV
            | when(self.max_srq > 0, c::IB_ODP_SUPPORT_SRQ_RECV);
        let reliable = datagram
            | c::IB_ODP_SUPPORT_WRITE
            | c::IB_ODP_SUPPORT_READ
            | c::IB_ODP_SUPPORT_FLUSH
            | c::IB_ODP_SUPPORT_ATOMIC_WRITE
            | when(self.has_atomics, c::IB_ODP_SUPPORT_ATOMIC);
        c::ib_odp_caps {
            general_caps: (c::IB_ODP_SUPPORT | c::IB_ODP_SUPPORT_IMPLICIT).into(),
            per_transport_caps: c::ib_odp_caps__bindgen_ty_1 {
                rc_odp_caps: reliable,
                uc_odp_caps: datagram | c::IB_ODP_SUPPORT_WRITE,
                ud_odp_caps: datagram,
                xrc_odp_caps: when(self.max_srq > 0, reliable),
            },
        }
    }

    pub(super) fn to_c(&self) -> c::ib_device_attr {
        let with_srqs = |value: u32| if self.max_srq > 0 { value } else { 0 };
        // ib_core takes no alternate path on Ethernet.
        let migration = if self.is_ethernet {
            0
        } else {
            c::IB_DEVICE_AUTO_PATH_MIG
        };
        c::ib_device_attr {
            sys_image_guid: self.guid.to_be(),
            vendor_id: self.vendor_id,
            vendor_part_id: self.part_id,
            hw_ver: self.hardware_version,
            fw_ver: self.firmware_version,
            device_cap_flags: (c::IB_DEVICE_BAD_PKEY_CNTR
                | migration
                | c::IB_DEVICE_PORT_ACTIVE_EVENT
                | c::IB_DEVICE_MEM_MGT_EXTENSIONS
                | c::IB_DEVICE_BAD_QKEY_CNTR
                | c::IB_DEVICE_SYS_IMAGE_GUID
                | c::IB_DEVICE_RC_RNR_NAK_GEN
                | c::IB_DEVICE_MEM_WINDOW
                | c::IB_DEVICE_MEM_WINDOW_TYPE_2B) as u64
                | (c::IB_DEVICE_FLUSH_GLOBAL | c::IB_DEVICE_ATOMIC_WRITE) as u64
                | u64::from(with_srqs(
                    (c::IB_DEVICE_SRQ_RESIZE | c::IB_DEVICE_XRC) as u32,
                )),
            kernel_cap_flags: c::IBK_ON_DEMAND_PAGING.into(),
            odp_caps: self.paging_to_c(),
            tm_caps: c::ib_tm_caps {
                max_rndv_hdr_size: with_srqs(self.max_rendezvous_bytes),
                max_num_tags: with_srqs(self.max_tags),
                flags: with_srqs(c::IB_TM_CAP_RNDV_RC),
                max_ops: with_srqs(self.max_tags),
                max_sge: with_srqs(1),
            },
            max_dm_size: self.device_memory_bytes,
            page_size_cap: self.page_sizes,
            max_mr_size: self.max_mr_size,
            max_pd: self.max_pd,
            max_mr: self.max_keys,
            max_mw: self.max_keys,
            // Only memory limits them.
            max_ah: i32::MAX as u32,
            max_cq: self.max_cq,
            max_cqe: self.max_cqe,
            max_qp: self.max_qp,
            max_qp_wr: self.max_qp_wr,
            max_send_sge: self.max_sge,
            max_recv_sge: self.max_sge,
            max_sge_rd: self.max_sge,
            max_qp_rd_atom: self.max_rd_atomic,
            max_qp_init_rd_atom: self.max_init_rd_atomic,
            max_res_rd_atom: self.max_rd_atomic.saturating_mul(self.max_qp),
            atomic_cap: if self.has_atomics {
                c::IB_ATOMIC_HCA
            } else {
                c::IB_ATOMIC_NONE
            },
            max_srq: self.max_srq,
            max_srq_wr: with_srqs(self.max_qp_wr),
            max_srq_sge: with_srqs(self.max_sge),
            timestamp_mask: u64::MAX,
            hca_core_clock: self.clock_khz,
            cq_caps: c::ib_cq_caps {
                max_cq_moderation_count: u16::MAX,
                max_cq_moderation_period: u16::MAX,
            },
            max_fast_reg_page_list_len: self.max_fast_pages,
            max_mcast_grp: self.max_groups,
            max_mcast_qp_attach: self.max_group_qps,
            max_total_mcast_qp_attach: self.max_groups.saturating_mul(self.max_group_qps),
            max_pkeys: self.pkeys,
            local_ca_ack_delay: self.ack_delay,
            ..Default::default()
        }
    }
}

/// A port with one data lane. Codes are InfiniBand's.
pub(crate) struct PortAttr {
    pub(crate) state: u8,
    pub(crate) lid: u16,
    pub(crate) gid: [u8; 16],
    /// On Ethernet, the permanent address by which its netdev is found.
    pub(crate) mac: [u8; 6],
    pub(crate) pkeys: [u16; MAX_PKEYS],
    pub(crate) physical_state: u8,
    pub(crate) lmc: u8,
    pub(crate) sm_lid: u16,
    pub(crate) sm_service_level: u8,
    pub(crate) subnet_timeout: u8,
    pub(crate) capabilities: u32,
    pub(crate) pkey_violations: u32,
    pub(crate) mtu: u8,
    pub(crate) max_message: u32,
    pub(crate) width: u8,
    pub(crate) speed: u16,
    pub(crate) qkey_violations: u32,
}

impl PortAttr {
    pub(super) fn to_c(&self, device: &DeviceAttr) -> c::ib_port_attr {
        let mut attr = c::ib_port_attr {
            state: self.state.into(),
            phys_state: self.physical_state,
            lmc: self.lmc,
            sm_lid: self.sm_lid.into(),
            sm_sl: self.sm_service_level,
            subnet_timeout: self.subnet_timeout,
            port_cap_flags: self.capabilities,
            bad_pkey_cntr: self.pkey_violations,
            lid: self.lid.into(),
            max_mtu: c::IB_MTU_4096,
            active_mtu: self.mtu.into(),
            max_msg_sz: self.max_message,
            active_width: self.width,
            active_speed: self.speed,
            qkey_viol_cntr: self.qkey_violations,
            gid_tbl_len: device.gids.into(),
            pkey_tbl_len: device.pkeys,
            max_vl_num: 1,
            ..Default::default()
        };
        attr.set_ip_gids(device.is_ethernet.into());
        attr
    }
}

/// The state of an Ethernet port's netdev.
pub(crate) struct NetdevAttr {
    /// It is running, and has a carrier.
    pub(crate) is_up: bool,
    pub(crate) mac: [u8; 6],
    /// InfiniBand's code for the largest MTU whose packets fit its frames, or else for the smallest.
    pub(crate) mtu: u8,
}

/// The size and the limit of an SRQ.
pub(crate) struct SrqAttr {
    pub(crate) wqes: u32,
    pub(crate) sges: u32,
    pub(crate) limit: u32,
}
