//! Commands that only ask.

use vhca_abi::{
    command::{DeviceInfo, PortInfo, PortState, QueryDevice, QueryPort, QueryQp, Status},
    limits, pci,
    qp::QpAttributes,
};
use vhca_wire::{DEFAULT_PKEY, Mtu};

use super::{Executor, Failure, require, require_zero};
use crate::{
    contexts::ContextTable,
    cq::CqContext,
    keys::{KeyContext, MAX_REGION_BYTES},
    qp::{PORT, QpContext},
};

/// The link calls itself 4X EDR. It is as fast as the host can copy.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;

impl Executor<'_> {
    pub(super) fn query_device(&mut self, command: &QueryDevice) -> Result<DeviceInfo, Failure> {
        require_zero(&command.reserved)?;
        Ok(DeviceInfo {
            guid: self.device.qps.units.config.guid,
            max_region_bytes: MAX_REGION_BYTES,
            qps: ContextTable::<QpContext>::INFO,
            cqs: ContextTable::<CqContext>::INFO,
            keys: ContextTable::<KeyContext>::INFO,
            doorbell_pages: pci::DOORBELL_PAGES,
            max_queue_wqes: limits::MAX_QUEUE_WQES,
            max_cq_entries: limits::MAX_CQ_ENTRIES,
            max_sge: limits::MAX_SGE,
            max_inline: limits::MAX_INLINE,
            max_message_bytes: limits::MAX_MESSAGE_BYTES,
            max_reads: limits::MAX_READS,
            ports: 1,
            reserved: [0; 6],
        })
    }

    pub(super) fn query_port(&mut self, command: &QueryPort) -> Result<PortInfo, Failure> {
        require_zero(&command.reserved)?;
        require(command.port == u32::from(PORT), Status::NO_SUCH_OBJECT)?;
        let config = &self.device.qps.units.config;
        Ok(PortInfo {
            gid: config.gid().0,
            lid: config.lid,
            pkey: DEFAULT_PKEY,
            state: PortState::ACTIVE,
            mtu: Mtu::MAX.code(),
            width: WIDTH_4X,
            speed: SPEED_EDR,
        })
    }

    pub(super) fn query_qp(&mut self, command: &QueryQp) -> Result<QpAttributes, Failure> {
        require_zero(&command.reserved)?;
        let context = self.device.qps.table.get(self.bus, command.qp.0)?;
        Ok(context.ok_or(Status::NO_SUCH_OBJECT)?.report())
    }
}
