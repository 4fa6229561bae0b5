//! Commands that ask about the device.

use vhca_abi::{
    command::{Clock, DeviceCounters, DeviceInfo, QueryClock, QueryCounters, QueryDevice},
    limits, pci,
};

use super::{Executor, require_zero};
use crate::{
    fatal::CommandError,
    icm::IcmTable,
    memory::{MAX_MR_BYTES, MkeyContext},
    queues::{CqContext, MAX_GROUP_QPS, MAX_GROUPS, SrqContext},
    transport::{QpContext, TransportUnit},
};

/// The entries after the first are room for alias GUIDs, as on any port.
const INFINIBAND_GIDS: u16 = 8;

impl Executor<'_> {
    pub(super) fn query_device(
        &mut self,
        command: &QueryDevice,
    ) -> Result<DeviceInfo, CommandError> {
        require_zero(&command.reserved)?;
        let TransportUnit { node, limits: own, link_layer, .. } = &self.device.chip.transport;
        let is_ethernet = self.is_on_ethernet();
        Ok(DeviceInfo {
            guid: node.guid,
            max_region_bytes: MAX_MR_BYTES,
            qps: IcmTable::<QpContext>::INFO,
            cqs: IcmTable::<CqContext>::INFO,
            keys: IcmTable::<MkeyContext>::INFO,
            srqs: IcmTable::<SrqContext>::INFO,
            doorbell_pages: pci::UARS,
            max_queue_wqes: own.queue_wqes,
            max_cq_entries: own.cq_entries,
            max_sge: own.sges,
            max_inline: own.inline,
            max_message_bytes: limits::MAX_MESSAGE_BYTES,
            max_reads: own.reads,
            max_groups: MAX_GROUPS as u32,
            max_group_qps: MAX_GROUP_QPS as u32,
            description: zerocopy::transmute!(node.description_bytes()),
            ports: node.port_count(),
            features: own.features,
            link_layer: *link_layer,
            max_requested_reads: own.requested_reads(),
            pkeys: if is_ethernet { 1 } else { limits::PKEYS as u8 },
            gids: if is_ethernet { limits::GIDS as u16 } else { INFINIBAND_GIDS },
        })
    }

    pub(super) fn query_counters(
        &mut self,
        command: &QueryCounters,
    ) -> Result<DeviceCounters, CommandError> {
        require_zero(&command.reserved)?;
        let all = self.env.counters();
        Ok(DeviceCounters {
            cache_misses: all.caches.by_name().map(|(_, cache)| cache.misses.get()).sum(),
            wakes: all.trapped.wakes.get(),
            timeouts: all.transport.timeouts.get(),
            resent_packets: all.transport.resent_packets.get(),
            duplicate_requests: all.transport.duplicate_requests.get(),
            out_of_sequence: all.dropped.out_of_sequence.get(),
            naks_sent: all.transport.naks_sent.get(),
            naks_received: all.transport.naks_received.get(),
            rnr_naks_sent: all.transport.rnr_naks_sent.get(),
            rnr_naks_received: all.transport.rnr_naks_received.get(),
            no_receive: all.dropped.no_receive.get(),
            failed_wqes: all.errors.failed_wqes.get(),
            flushed_wqes: all.errors.flushed_wqes.get(),
            cq_overruns: all.errors.cq_overruns.get(),
            page_faults: all.paging.faults.get(),
            page_invalidations: all.paging.invalidations.get(),
        })
    }

    pub(super) fn query_clock(&mut self, command: &QueryClock) -> Result<Clock, CommandError> {
        require_zero(&command.reserved)?;
        Ok(Clock { nanoseconds: self.now.nanoseconds() })
    }
}
