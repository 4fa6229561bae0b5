// SPDX-License-Identifier: GPL-2.0

//! One adapter: it owns the command queue, the event queues and the tables of objects.

use kernel::{device::Bound, pci, prelude::*};

use crate::{
    abi::{
        command::{ContextKind, DeviceInfo, QueryDevice, QueryPort},
        limits::{FIRST_KEY, FIRST_QP},
        pci::DEVICE_ABI_VERSION,
        user::USER_ABI_VERSION,
    },
    commands::Commands,
    context::UserContext,
    cq::CompletionQueue,
    events::EventQueues,
    memory::PAGE_SIZES,
    mr::Region,
    pd::{Domain, Domains, MAX_DOMAINS},
    qp::QueuePair,
    rdma::{self, DeviceAttr, PortAttr},
    tables::ContextTable,
};

/// The device is a thread of the host, which may be descheduled. This code stands for 134 ms.
const ACK_DELAY: u8 = 15;

pub(crate) struct Hca<'bound> {
    /// Dropping this resets the device, so it comes before all memory that the device uses.
    pub(crate) commands: Commands<'bound>,
    pub(crate) function: &'bound pci::Device<Bound>,
    pub(crate) info: DeviceInfo,
    pub(crate) domains: Domains,
    pub(crate) qps: ContextTable,
    pub(crate) cqs: ContextTable,
    pub(crate) keys: ContextTable,
    events: EventQueues,
}

impl<'bound> Hca<'bound> {
    pub(crate) fn start(function: &'bound pci::Device<Bound>, vectors: usize) -> Result<Self> {
        let commands = Commands::start(function)?;
        let info = commands.run(&QueryDevice::default())?;
        let hca = Self {
            commands,
            function,
            info,
            domains: Domains::new()?,
            qps: ContextTable::new(ContextKind::QP, info.qps, FIRST_QP)?,
            cqs: ContextTable::new(ContextKind::CQ, info.cqs, 0)?,
            keys: ContextTable::new(ContextKind::KEY, info.keys, FIRST_KEY)?,
            events: EventQueues::new(function, vectors)?,
        };
        hca.events.create(&hca.commands)?;
        Ok(hca)
    }
}

impl<'bound> rdma::Device for Hca<'bound> {
    const NAME: &'static CStr = c"vhca_%d";
    const USER_ABI_VERSION: u32 = USER_ABI_VERSION;

    type Context = UserContext<'bound>;
    type Pd = Domain<'bound>;
    type Mr = Region<'bound>;
    type Cq = CompletionQueue<'bound>;
    type Qp = QueuePair<'bound>;

    fn attributes(&self) -> DeviceAttr {
        DeviceAttr {
            guid: self.info.guid,
            vendor_id: self.function.vendor_id().as_raw().into(),
            part_id: self.function.device_id().into(),
            hardware_version: self.function.revision_id().into(),
            firmware_version: u64::from(DEVICE_ABI_VERSION) << 32,
            completion_vectors: self.events.completion_vectors(),
            page_sizes: PAGE_SIZES,
            max_mr_size: self.info.max_region_bytes,
            max_pd: MAX_DOMAINS,
            max_mr: self.keys.capacity(),
            max_cq: self.cqs.capacity(),
            max_cqe: self.info.max_cq_entries,
            max_qp: self.qps.capacity(),
            max_qp_wr: self.info.max_queue_wqes,
            max_sge: self.info.max_sge,
            max_rd_atomic: self.info.max_reads.into(),
            ack_delay: ACK_DELAY,
        }
    }

    fn query_port(&self, port: u32) -> Result<PortAttr> {
        let port = self.commands.run(&QueryPort { port, reserved: 0 })?;
        Ok(PortAttr {
            state: port.state.0,
            lid: port.lid.0,
            gid: port.gid,
            pkey: port.pkey,
            mtu: port.mtu,
            max_message: self.info.max_message_bytes,
            width: port.width,
            speed: port.speed.into(),
        })
    }

    fn interrupt(&self, vector: usize, events: &rdma::Events) {
        self.events.drain(vector, events);
    }
}
