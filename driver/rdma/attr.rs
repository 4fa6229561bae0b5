// SPDX-License-Identifier: GPL-2.0

//! The attributes of devices and ports.

// The fields and the flags have the names and the meanings of `ib_verbs.h`.
#![allow(missing_docs)]

use kernel::{impl_flags, prelude::*};

use crate::{bindings as c, Board, MAD_BYTES};

/// The name of one of a driver's counters.
#[repr(transparent)]
pub struct CounterName(c::rdma_stat_desc);

impl CounterName {
    pub const fn new(name: &'static CStr) -> Self {
        Self(c::rdma_stat_desc {
            name: kernel::str::as_char_ptr_in_const_context(name).cast(),
            flags: 0,
            priv_: core::ptr::null(),
        })
    }
}

impl_flags!(
    /// A set of [`DeviceCap`].
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct DeviceCaps(u64);

    /// A flag of `enum ib_device_cap_flags`.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum DeviceCap {
        BadPkeyCounter = c::IB_DEVICE_BAD_PKEY_CNTR as u64,
        BadQkeyCounter = c::IB_DEVICE_BAD_QKEY_CNTR as u64,
        AutoPathMigration = c::IB_DEVICE_AUTO_PATH_MIG as u64,
        PortActiveEvent = c::IB_DEVICE_PORT_ACTIVE_EVENT as u64,
        SysImageGuid = c::IB_DEVICE_SYS_IMAGE_GUID as u64,
        RcRnrNakGen = c::IB_DEVICE_RC_RNR_NAK_GEN as u64,
        SrqResize = c::IB_DEVICE_SRQ_RESIZE as u64,
        Xrc = c::IB_DEVICE_XRC as u64,
        MemWindow = c::IB_DEVICE_MEM_WINDOW as u64,
        MemWindowType2b = c::IB_DEVICE_MEM_WINDOW_TYPE_2B as u64,
        MemMgtExtensions = c::IB_DEVICE_MEM_MGT_EXTENSIONS as u64,
        FlushGlobal = c::IB_DEVICE_FLUSH_GLOBAL as u64,
        AtomicWrite = c::IB_DEVICE_ATOMIC_WRITE as u64,
    }
);

impl_flags!(
    /// A set of [`OdpCap`].
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct OdpCaps(u32);

    /// An operation that a transport supports on ODP MRs.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum OdpCap {
        Send = c::IB_ODP_SUPPORT_SEND,
        Recv = c::IB_ODP_SUPPORT_RECV,
        SrqRecv = c::IB_ODP_SUPPORT_SRQ_RECV,
        Write = c::IB_ODP_SUPPORT_WRITE,
        Read = c::IB_ODP_SUPPORT_READ,
        Atomic = c::IB_ODP_SUPPORT_ATOMIC,
        Flush = c::IB_ODP_SUPPORT_FLUSH,
        AtomicWrite = c::IB_ODP_SUPPORT_ATOMIC_WRITE,
    }
);

/// What a device supports of on-demand paging (`struct ib_odp_caps`).
#[derive(Clone, Copy)]
pub struct OdpAttr {
    pub implicit: bool,
    pub rc: OdpCaps,
    pub uc: OdpCaps,
    pub ud: OdpCaps,
    pub xrc: OdpCaps,
}

/// The protocol of a device's ports.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    InfiniBand,
    RoceV1,
    RoceV2,
    /// Each address has a GID for either version.
    RoceV1AndV2,
    /// The device is an RNIC. It needs [`IwarpOps`](crate::IwarpOps), and has no P_Key table.
    Iwarp,
}

impl Protocol {
    pub(crate) fn is_roce(self) -> bool {
        !matches!(self, Self::InfiniBand | Self::Iwarp)
    }
}

/// Declares a structure of attributes. Those after `copied` go to the C structure as they are.
macro_rules! attributes {
    (
        $(#[$meta:meta])* $name:ident => $core:ident { $($own:tt)* }
        copied { $($($field:ident)+: $type:ty,)+ }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default)]
        pub struct $name {
            $($own)*
            $($(pub $field: $type,)+)+
        }

        impl $name {
            pub(crate) fn copied_to_c(&self) -> c::$core {
                let mut core = c::$core::default();
                $($(core.$field = self.$field.into();)+)+
                core
            }
        }
    };
}
pub(crate) use attributes;

attributes! {
    /// What a device supports of tag matching (`struct ib_tm_caps`).
    TagMatchingAttr => ib_tm_caps { pub rendezvous_on_rc: bool, }
    copied { max_rndv_hdr_size max_num_tags max_ops max_sge: u32, }
}

attributes! {
    /// A device's identity and limits (`struct ib_device_attr`). The default supports nothing.
    DeviceAttr => ib_device_attr {
        pub protocol: Protocol,
        /// The GUIDs are in the CPU's byte order.
        pub node_guid: u64,
        pub sys_image_guid: u64,
        pub node_desc: Option<[u8; 64]>,
        pub board: Option<Board>,
        /// A device has at least one port and one completion vector.
        pub phys_port_cnt: u8,
        pub num_comp_vectors: u16,
        /// The entries in each port's GID table. `max_pkeys` gives those in its P_Key table.
        pub gid_tbl_len: u16,
        pub caps: DeviceCaps,
        /// Atomic operations are atomic among the QPs of this device.
        pub has_atomics: bool,
        pub odp: Option<OdpAttr>,
        pub tag_matching: TagMatchingAttr,
        pub max_cq_moderation_count: u16,
        pub max_cq_moderation_period: u16,
    }
    copied {
        vendor_id vendor_part_id hw_ver: u32,
        fw_ver page_size_cap max_mr_size max_dm_size timestamp_mask hca_core_clock: u64,
        max_pd max_mr max_mw max_ah max_fast_reg_page_list_len max_cq max_cqe: u32,
        max_qp max_qp_wr max_send_sge max_recv_sge max_sge_rd max_srq max_srq_wr max_srq_sge: u32,
        max_qp_rd_atom max_qp_init_rd_atom max_res_rd_atom: u32,
        max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
    }
}

impl DeviceAttr {
    pub(crate) fn port_immutable(&self) -> c::ib_port_immutable {
        c::ib_port_immutable {
            pkey_tbl_len: self.max_pkeys.into(),
            gid_tbl_len: self.gid_tbl_len.into(),
            core_cap_flags: match self.protocol {
                Protocol::InfiniBand => c::RDMA_CORE_PORT_IBA_IB,
                Protocol::RoceV1 => c::RDMA_CORE_PORT_IBA_ROCE,
                Protocol::RoceV2 => c::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP,
                Protocol::RoceV1AndV2 => {
                    c::RDMA_CORE_PORT_IBA_ROCE | c::RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP
                }
                Protocol::Iwarp => c::RDMA_CORE_PORT_IWARP,
            },
            max_mad_size: match self.protocol {
                Protocol::Iwarp => 0,
                _ => MAD_BYTES as u32,
            },
        }
    }

    pub(crate) fn to_c(self) -> c::ib_device_attr {
        let when = |condition: bool, bits: u32| if condition { bits } else { 0 };
        let mut attr = c::ib_device_attr {
            sys_image_guid: self.sys_image_guid.to_be(),
            device_cap_flags: self.caps.into(),
            atomic_cap: when(self.has_atomics, c::IB_ATOMIC_HCA),
            tm_caps: c::ib_tm_caps {
                flags: when(self.tag_matching.rendezvous_on_rc, c::IB_TM_CAP_RNDV_RC),
                ..self.tag_matching.copied_to_c()
            },
            cq_caps: c::ib_cq_caps {
                max_cq_moderation_count: self.max_cq_moderation_count,
                max_cq_moderation_period: self.max_cq_moderation_period,
            },
            ..self.copied_to_c()
        };
        if let Some(odp) = self.odp {
            let general = c::IB_ODP_SUPPORT | when(odp.implicit, c::IB_ODP_SUPPORT_IMPLICIT);
            attr.kernel_cap_flags = c::IBK_ON_DEMAND_PAGING.into();
            attr.odp_caps.general_caps = general.into();
            attr.odp_caps.per_transport_caps.rc_odp_caps = odp.rc.into();
            attr.odp_caps.per_transport_caps.uc_odp_caps = odp.uc.into();
            attr.odp_caps.per_transport_caps.ud_odp_caps = odp.ud.into();
            attr.odp_caps.per_transport_caps.xrc_odp_caps = odp.xrc.into();
        }
        attr
    }
}

attributes! {
    /// The state of a port (`struct ib_port_attr`), in the codes of InfiniBand's PortInfo.
    PortAttr => ib_port_attr {}
    copied {
        state phys_state max_mtu active_mtu active_width max_vl_num lmc sm_sl subnet_timeout: u8,
        lid sm_lid active_speed: u16,
        port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr: u32,
    }
}

impl PortAttr {
    /// The tables' lengths are the device's, since `ib_core` has sized its caches by those.
    pub(crate) fn to_c(self, device: &DeviceAttr) -> c::ib_port_attr {
        let mut attr = self.copied_to_c();
        attr.gid_tbl_len = device.gid_tbl_len.into();
        attr.pkey_tbl_len = device.max_pkeys;
        attr.set_ip_gids(device.protocol.is_roce().into());
        attr
    }
}
