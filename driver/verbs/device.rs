// SPDX-License-Identifier: GPL-2.0

//! The verbs for the device and its ports.

use kernel::prelude::*;
use rdma::{
    Board, CounterName, DeviceAttr, DeviceCap, DeviceCaps, OdpAttr, OdpCap, Ops, PortAttr,
    Protocol, TagMatchingAttr, Udata,
};

use super::{counters, pd::MAX_DOMAINS, umem::PAGE_SIZES, Vhca};
use crate::{
    abi::{
        command::{
            Features, LinkLayer, ModifyPort, PortInfo, PortState, ProcessMad, QueryClock,
            QueryPort, RoceVersions,
        },
        limits::{MAX_RENDEZVOUS_BYTES, MAX_TAGS},
        mad::{is_for_sma_or_pma, MAD_BYTES},
        pci::{DEVICE_ID, DEVICE_MEMORY_BYTES},
        ring::WORD_BYTES,
        user::{DeviceResponse, USER_ABI_VERSION},
    },
    hw::DmaMemory,
    kverbs::MAX_FAST_PAGES,
};

/// The device is a thread of the host, which may be descheduled. This code stands for 134 ms.
const ACK_DELAY: u8 = 15;
/// The device's clock counts nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;
const MAD_WORDS: usize = MAD_BYTES / WORD_BYTES;
/// InfiniBand's code for an MTU of 4096 bytes.
pub(crate) const MAX_MTU: u8 = 5;

impl Vhca<'_> {
    /// The ports of a dead device are down. Its clients still query them while they are removed.
    pub(crate) fn port_info(&self, port: u32) -> Result<PortInfo> {
        let answer = self
            .hca
            .commands
            .run_if_alive(&QueryPort { port, reserved: 0 })?;
        let mut ports = self.ports.lock();
        let known = ports
            .get_mut((port as usize).wrapping_sub(1))
            .ok_or(EINVAL)?;
        *known = answer.unwrap_or(PortInfo {
            state: PortState::DOWN,
            ..*known
        });
        Ok(*known)
    }

    fn caps(&self) -> DeviceCaps {
        use DeviceCap::*;
        let mut caps = PortActiveEvent | SysImageGuid;
        caps |= MemWindow | MemWindowType2b | MemMgtExtensions;
        if self.hca.is_iwarp() {
            return caps | self.with_srqs(DeviceCaps::from(SrqResize));
        }
        caps |= BadPkeyCounter | BadQkeyCounter | RcRnrNakGen;
        if self.hca.has_srqs() {
            caps |= Xrc;
        }
        if !self.hca.is_connectx() {
            caps |= FlushGlobal | AtomicWrite;
            caps |= self.with_srqs(DeviceCaps::from(SrqResize));
        }
        // `ib_core` takes no alternate path on Ethernet.
        if self.hca.info.link_layer != LinkLayer::ETHERNET {
            caps |= AutoPathMigration;
        }
        caps
    }

    /// Whatever a transport can do, it can do on an ODP MR.
    fn odp_caps(&self) -> OdpAttr {
        use OdpCap::*;
        let mut ud = Send | Recv;
        if self.hca.has_srqs() {
            ud |= SrqRecv;
        }
        let mut rc = ud | Write | Read;
        if !self.hca.is_connectx() {
            rc |= Flush | AtomicWrite;
        }
        if self.hca.info.features.contains(Features::ATOMICS) {
            rc |= Atomic;
        }
        OdpAttr {
            implicit: true,
            rc,
            uc: ud | Write,
            ud,
            xrc: self.with_srqs(rc),
        }
    }

    /// Returns `value` if the device has SRQs, and otherwise the default.
    fn with_srqs<T: Default>(&self, value: T) -> T {
        self.hca.has_srqs().then_some(value).unwrap_or_default()
    }
}

#[vtable]
impl rdma::Device for Vhca<'_> {
    const NAME: &'static CStr = c"vhca_%d";
    const UVERBS_ABI_VERSION: u32 = USER_ABI_VERSION;
    const COUNTERS: &'static [CounterName] = counters::NAMES;

    fn add_ops(ops: &mut Ops<Self>) {
        ops.ucontext().pd().xrcd().ah().cq().qp().srq();
        ops.mr().mw().dm().odp().kverbs().roce().iwarp();
    }

    fn name(&self) -> &CStr {
        match self.hca.info.identity.part {
            DEVICE_ID => Self::NAME,
            _ => &self.name,
        }
    }

    fn attributes(&self) -> DeviceAttr {
        let hca = &self.hca;
        let info = &hca.info;
        let identity = &info.identity;
        // The provider of a ConnectX keeps one entry of each CQ and SRQ back.
        let kept_back = u32::from(hca.is_connectx());
        let attr = DeviceAttr {
            protocol: match (info.link_layer, identity.roce) {
                (LinkLayer::IWARP, _) => Protocol::Iwarp,
                (LinkLayer::ETHERNET, RoceVersions::V1) => Protocol::RoceV1,
                (LinkLayer::ETHERNET, RoceVersions::V2) => Protocol::RoceV2,
                (LinkLayer::ETHERNET, _) => Protocol::RoceV1AndV2,
                _ => Protocol::InfiniBand,
            },
            node_guid: info.guid,
            sys_image_guid: info.guid,
            node_desc: Some(zerocopy::transmute!(info.description)),
            vendor_id: identity.vendor,
            vendor_part_id: identity.part.into(),
            hw_ver: identity.revision.into(),
            fw_ver: identity.firmware,
            board: Some(Board {
                hca_type: identity.hca_type,
                board_id: identity.board,
            }),
            phys_port_cnt: info.ports,
            num_comp_vectors: hca.eqs.completion_vectors() as u16,
            gid_tbl_len: info.gids,
            max_pkeys: info.pkeys.into(),
            caps: self.caps(),
            has_atomics: info.features.contains(Features::ATOMICS),
            odp: Some(self.odp_caps()),
            tag_matching: self.with_srqs(TagMatchingAttr {
                rendezvous_on_rc: true,
                max_rndv_hdr_size: MAX_RENDEZVOUS_BYTES,
                max_num_tags: MAX_TAGS,
                max_ops: MAX_TAGS,
                max_sge: 1,
            }),
            page_size_cap: PAGE_SIZES,
            max_mr_size: info.max_region_bytes,
            max_dm_size: DEVICE_MEMORY_BYTES as u64,
            max_pd: MAX_DOMAINS,
            // MRs and MWs share the mkeys.
            max_mr: hca.mkeys.capacity(),
            max_mw: hca.mkeys.capacity(),
            max_fast_reg_page_list_len: MAX_FAST_PAGES,
            // Only memory limits the number of AHs.
            max_ah: i32::MAX as u32,
            max_cq: hca.cqs.capacity(),
            max_cqe: info.max_cq_entries.saturating_sub(kept_back),
            max_cq_moderation_count: u16::MAX,
            max_cq_moderation_period: u16::MAX,
            timestamp_mask: u64::MAX,
            hca_core_clock: CLOCK_KHZ,
            max_qp: hca.qps.capacity(),
            max_qp_wr: info.max_queue_wqes,
            max_send_sge: info.max_sge,
            max_recv_sge: info.max_sge,
            max_sge_rd: info.max_sge,
            max_qp_rd_atom: info.max_reads.into(),
            max_qp_init_rd_atom: info.max_requested_reads.into(),
            max_res_rd_atom: hca.qps.capacity().saturating_mul(info.max_reads.into()),
            max_srq: self.with_srqs(hca.srqs.capacity()),
            max_srq_wr: self.with_srqs(info.max_queue_wqes.saturating_sub(kept_back)),
            max_srq_sge: self.with_srqs(info.max_sge),
            max_mcast_grp: info.max_groups,
            max_mcast_qp_attach: info.max_group_qps,
            max_total_mcast_qp_attach: info.max_groups.saturating_mul(info.max_group_qps),
            local_ca_ack_delay: ACK_DELAY,
        };
        if !hca.is_iwarp() {
            return attr;
        }
        // TCP cannot make a peer wait for a page fault, and a READ's sink is one STag.
        DeviceAttr {
            odp: None,
            tag_matching: TagMatchingAttr::default(),
            max_sge_rd: 1,
            max_pkeys: 0,
            max_ah: 0,
            max_mcast_grp: 0,
            max_mcast_qp_attach: 0,
            max_total_mcast_qp_attach: 0,
            local_ca_ack_delay: 0,
            ..attr
        }
    }

    fn query_device(&self, udata: &Udata<'_, Self>) -> Result {
        udata.request::<()>()?;
        if !udata.wants_response() {
            return Ok(());
        }
        let clock = self.hca.commands.run(&QueryClock::default())?.nanoseconds;
        udata.respond(&DeviceResponse { clock })
    }

    fn query_port(&self, port: u32) -> Result<PortAttr> {
        let port = self.port_info(port)?;
        Ok(PortAttr {
            state: port.state.0,
            phys_state: port.physical_state,
            lid: port.lid.0,
            lmc: port.lmc,
            sm_lid: port.sm_lid.0,
            sm_sl: port.sm_service_level,
            subnet_timeout: port.subnet_timeout,
            port_cap_flags: port.capabilities,
            max_mtu: MAX_MTU,
            active_mtu: port.mtu,
            active_width: port.width,
            active_speed: port.extended_speed.max(port.speed.into()),
            max_vl_num: port.vl_cap.max(1),
            max_msg_sz: self.hca.info.max_message_bytes,
            bad_pkey_cntr: port.pkey_violations.into(),
            qkey_viol_cntr: port.qkey_violations.into(),
        })
    }

    /// On InfiniBand only the first GID is assigned. On iWARP that begins with the MAC address.
    fn query_gid(&self, port: u32, index: u16) -> Result<[u8; 16]> {
        match index {
            0 if self.hca.is_iwarp() => {
                let mac = self.port_info(port)?.mac.0;
                Ok(core::array::from_fn(|at| mac.get(at).copied().unwrap_or(0)))
            }
            0 => Ok(self.port_info(port)?.gid),
            _ if index < self.hca.info.gids => Ok([0; 16]),
            _ => Err(EINVAL),
        }
    }

    fn query_pkey(&self, port: u32, index: u16) -> Result<u16> {
        if index >= self.hca.info.pkeys.into() {
            return Err(EINVAL);
        }
        let pkeys = self.port_info(port)?.pkeys;
        pkeys.get(usize::from(index)).copied().ok_or(EINVAL)
    }

    fn modify_port(&self, port: u32, set: u32, clear: u32) -> Result {
        let command = ModifyPort {
            port,
            set,
            clear,
            reserved: 0,
        };
        self.hca.commands.run_if_alive(&command).map(drop)
    }

    fn process_mad(&self, port: u32, mad: &mut [u8; MAD_BYTES]) -> Result<bool> {
        if !is_for_sma_or_pma(mad) {
            return Ok(false);
        }
        let mailbox = DmaMemory::new(self.hca.function, MAD_BYTES)?;
        mailbox.write::<MAD_WORDS>(zerocopy::transmute!(*mad));
        self.hca.commands.run(&ProcessMad {
            address: mailbox.address(),
            port,
            reserved: 0,
        })?;
        *mad = zerocopy::transmute!(mailbox.read::<MAD_WORDS>());
        Ok(true)
    }

    fn get_hw_stats(&self, _port: u32, values: &mut [u64]) -> Result {
        counters::read(&self.hca.commands, values)
    }
}
