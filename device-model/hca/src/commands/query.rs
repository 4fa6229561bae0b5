//! Commands that ask about the device.

use vhca_abi::{
    command::{
        Clock, DeviceCounters, DeviceInfo, QueryClock, QueryCounters, QueryDevice,
        QueryQueueCounters, QueueCounters,
    },
    limits, pci,
};

use super::{Executor, require_zero};
use crate::{
    fatal::CommandError,
    icm::IcmTable,
    identity,
    memory::{MAX_MR_BYTES, MkeyContext},
    observe::Counters,
    queues::{CqContext, MAX_GROUP_QPS, MAX_GROUPS, SrqContext},
    transport::{QpContext, TransportUnit},
};

/// The entries after the first are room for alias GUIDs, as on any port.
const INFINIBAND_GIDS: u16 = 8;
/// Linux makes files for each entry at every boot, so only a card's identity has the longest table.
const OWN_ETHERNET_GIDS: u16 = 64;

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
            gids: self.gid_entries(),
            identity: self.device.identity,
            behaviour: own.behaviour,
            reserved: [0; _],
        })
    }

    pub(super) fn gid_entries(&self) -> u16 {
        match self.is_on_ethernet() {
            _ if self.device.rnic.is_some() => 1,
            false => INFINIBAND_GIDS,
            true if self.device.identity == identity::OWN => OWN_ETHERNET_GIDS,
            true => limits::GIDS as u16,
        }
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

    pub(super) fn query_queue_counters(
        &mut self,
        command: &QueryQueueCounters,
    ) -> Result<QueueCounters, CommandError> {
        require_zero(&command.reserved)?;
        let Counters {
            executed,
            transport,
            dropped,
            failed_sends: sends,
            failed_receives: receives,
            ..
        } = self.env.counters();
        let node = &self.device.chip.transport.node;
        let ports = (1..=node.port_count()).map(|port| node.port(port));
        Ok(QueueCounters {
            rx_write_requests: executed.writes.get(),
            rx_read_requests: executed.reads.get(),
            rx_atomic_requests: executed.atomics.get(),
            out_of_buffer: transport.out_of_buffer.get() + dropped.no_receive.get(),
            duplicate_request: transport.duplicate_requests.get(),
            rnr_nak_retry_err: transport.rnr_naks_received.get(),
            packet_seq_err: transport.sequence_naks_received.get(),
            implied_nak_seq_err: transport.implied_naks.get(),
            local_ack_timeout_err: transport.timeouts.get(),
            resp_local_length_error: receives.local_length.get(),
            resp_cqe_error: receives.all.get(),
            req_cqe_error: sends.all.get(),
            req_remote_invalid_request: sends.remote_invalid_request.get(),
            req_remote_access_errors: sends.remote_access.get(),
            resp_remote_access_errors: transport.access_naks_sent.get(),
            resp_cqe_flush_error: receives.flushed.get(),
            req_cqe_flush_error: sends.flushed.get(),
            req_transport_retries_exceeded: sends.retries.get(),
            req_rnr_retries_exceeded: sends.rnr_retries.get(),
            rx_icrc_encapsulated: ports.map(|port| port.counters.receive_errors).sum(),
        })
    }

    pub(super) fn query_clock(&mut self, command: &QueryClock) -> Result<Clock, CommandError> {
        require_zero(&command.reserved)?;
        Ok(Clock { nanoseconds: self.now.nanoseconds() })
    }
}
