// SPDX-License-Identifier: GPL-2.0

//! One adapter: it owns the command queue, the event queues and the tables of objects.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_mutex, Mutex},
};

use crate::{
    abi::{
        command::{
            ClosePage, ContextKind, DeviceCounters, DeviceInfo, Features, LinkLayer, ModifyPort,
            PortInfo, PortState, ProcessMad, QueryClock, QueryCounters, QueryDevice, QueryPort,
            SetGid, SetNetdev,
        },
        ids::Mac,
        limits::{FIRST_MKEY, FIRST_QP, FIRST_SRQ, MAX_PORTS, MAX_RENDEZVOUS_BYTES, MAX_TAGS},
        mad::{is_for_sma_or_pma, MAD_BYTES},
        pci::{DEVICE_ABI_VERSION, DEVICE_MEMORY_BYTES},
        qp::Path,
        ring::{Words, WORD_BYTES},
        user::{AhResponse, DeviceResponse, USER_ABI_VERSION},
    },
    commands::Commands,
    context::{MappedPage, UserContext},
    cq::CompletionQueue,
    device_memory::{DeviceMemory, Pool},
    domains::{Domains, Pd, Xrcd, MAX_DOMAINS},
    events::EventQueues,
    faults::Faults,
    kverbs::{KernelDoorbell, KernelRegion, MAX_FAST_PAGES},
    memory::{DmaMemory, PAGE_SIZES},
    mr::Region,
    mw::Window,
    qp::QueuePair,
    rdma::{self, Caller, CounterName, DeviceAttr, Health, NetdevAttr, PathAttr, PortAttr},
    srq::SharedQueue,
    tables::ContextTable,
};

/// The device is a thread of the host, which may be descheduled. This code stands for 134 ms.
const ACK_DELAY: u8 = 15;
/// The device's clock counts nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;
/// A port without a netdev is down, and has its permanent address and the MTU of 4096 bytes.
const NO_NETDEV: NetdevAttr = NetdevAttr {
    is_up: false,
    mac: [0; 6],
    mtu: 5,
};

pub(crate) struct Hca<'bound> {
    /// Dropping this resets the device, so it comes before all memory that the device uses.
    pub(crate) commands: Commands<'bound>,
    pub(crate) function: &'bound pci::Device<Bound>,
    pub(crate) info: DeviceInfo,
    pub(crate) domains: Domains,
    pub(crate) qps: ContextTable,
    pub(crate) cqs: ContextTable,
    pub(crate) keys: ContextTable,
    pub(crate) srqs: ContextTable,
    pub(crate) doorbell: KernelDoorbell<'bound>,
    pub(crate) device_memory: Pool,
    pub(crate) faults: Faults<'bound>,
    events: EventQueues,
    /// What the device last said of each port.
    ports: Pin<KBox<Mutex<[PortInfo; MAX_PORTS as usize]>>>,
}

impl<'bound> Hca<'bound> {
    pub(crate) fn start(function: &'bound pci::Device<Bound>, vectors: usize) -> Result<Self> {
        let commands = Commands::start(function)?;
        let info = commands.run(&QueryDevice::default())?;
        if info.gids == 0 || info.pkeys == 0 {
            dev_err!(
                function,
                "the device is older than this driver: update vhca on the host\n"
            );
            return Err(ENODEV);
        }
        let hca = Self {
            doorbell: KernelDoorbell::open(&commands)?,
            commands,
            function,
            info,
            domains: Domains::new()?,
            device_memory: Pool::new()?,
            faults: Faults::new()?,
            qps: ContextTable::new(ContextKind::QP, info.qps, FIRST_QP)?,
            cqs: ContextTable::new(ContextKind::CQ, info.cqs, 0)?,
            keys: ContextTable::new(ContextKind::KEY, info.keys, FIRST_MKEY)?,
            srqs: ContextTable::new(ContextKind::SRQ, info.srqs, FIRST_SRQ)?,
            events: EventQueues::new(function, vectors)?,
            ports: KBox::pin_init(
                new_mutex!([PortInfo::default(); MAX_PORTS as usize]),
                GFP_KERNEL,
            )?,
        };
        hca.events.create(&hca.commands)?;
        Ok(hca)
    }
}

impl Drop for Hca<'_> {
    fn drop(&mut self) {
        self.commands.release(&ClosePage {
            page: self.doorbell.number,
            reserved: 0,
        });
    }
}

/// Names each field of [`DeviceCounters`], in order, as it is named there.
macro_rules! counter_names {
    ($($name:ident)+) => {{
        let _each_is_named = |DeviceCounters { $($name: _),+ }: DeviceCounters| ();
        &[$(CounterName::new(kernel::c_str!(stringify!($name)))),+]
    }};
}

impl Hca<'_> {
    pub(crate) fn has_srqs(&self) -> bool {
        self.info.features.contains(Features::SHARED_QUEUES)
    }

    /// The ports of a dead device are down. Its clients still ask, while they take their leave.
    fn port_info(&self, port: u32) -> Result<PortInfo> {
        let answer = self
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
}

impl<'bound> rdma::Device for Hca<'bound> {
    const NAME: &'static CStr = c"vhca_%d";
    const USER_ABI_VERSION: u32 = USER_ABI_VERSION;
    const COUNTERS: &'static [CounterName] = counter_names!(
        cache_misses wakes timeouts resent_packets duplicate_requests out_of_sequence naks_sent
        naks_received rnr_naks_sent rnr_naks_received no_receive failed_wqes flushed_wqes cq_overruns
        page_faults page_invalidations
    );

    type Context = UserContext<'bound>;
    type Mapped = MappedPage<'bound>;
    type Pd = Pd<'bound>;
    type Xrcd = Xrcd<'bound>;
    type Mr = Region<'bound>;
    type Dm = DeviceMemory<'bound>;
    type KernelMr = KernelRegion<'bound>;
    type Mw = Window<'bound>;
    type Cq = CompletionQueue<'bound>;
    type Srq = SharedQueue<'bound>;
    type Qp = QueuePair<'bound>;

    fn attributes(&self) -> DeviceAttr {
        DeviceAttr {
            guid: self.info.guid,
            description: zerocopy::transmute!(self.info.description),
            ports: self.info.ports,
            is_ethernet: self.info.link_layer == LinkLayer::ETHERNET,
            gids: self.info.gids,
            pkeys: self.info.pkeys.into(),
            max_fast_pages: MAX_FAST_PAGES,
            max_groups: self.info.max_groups,
            max_group_qps: self.info.max_group_qps,
            max_tags: MAX_TAGS,
            max_rendezvous_bytes: MAX_RENDEZVOUS_BYTES,
            device_memory_bytes: DEVICE_MEMORY_BYTES as u64,
            vendor_id: self.function.vendor_id().as_raw().into(),
            part_id: self.function.device_id().into(),
            hardware_version: self.function.revision_id().into(),
            firmware_version: u64::from(DEVICE_ABI_VERSION) << 32,
            completion_vectors: self.events.completion_vectors(),
            page_sizes: PAGE_SIZES,
            max_mr_size: self.info.max_region_bytes,
            max_pd: MAX_DOMAINS,
            max_keys: self.keys.capacity(),
            max_cq: self.cqs.capacity(),
            max_cqe: self.info.max_cq_entries,
            max_qp: self.qps.capacity(),
            max_qp_wr: self.info.max_queue_wqes,
            max_srq: if self.has_srqs() {
                self.srqs.capacity()
            } else {
                0
            },
            max_sge: self.info.max_sge,
            max_rd_atomic: self.info.max_reads.into(),
            max_init_rd_atomic: self.info.max_requested_reads.into(),
            has_atomics: self.info.features.contains(Features::ATOMICS),
            ack_delay: ACK_DELAY,
            clock_khz: CLOCK_KHZ,
        }
    }

    fn describe(&self, caller: &Caller<'_>) -> Result {
        let clock = self.commands.run(&QueryClock::default())?.nanoseconds;
        caller.respond(&DeviceResponse { clock })
    }

    fn query_port(&self, port: u32) -> Result<PortAttr> {
        let port = self.port_info(port)?;
        Ok(PortAttr {
            state: port.state.0,
            lid: port.lid.0,
            gid: port.gid,
            mac: port.mac.0,
            pkeys: port.pkeys,
            physical_state: port.physical_state,
            lmc: port.lmc,
            sm_lid: port.sm_lid.0,
            sm_service_level: port.sm_service_level,
            subnet_timeout: port.subnet_timeout,
            capabilities: port.capabilities,
            pkey_violations: port.pkey_violations.into(),
            mtu: port.mtu,
            max_message: self.info.max_message_bytes,
            width: port.width,
            speed: port.speed.into(),
            qkey_violations: port.qkey_violations.into(),
        })
    }

    fn set_gid(&self, port: u32, index: u16, entry: Option<([u8; 16], u16)>) -> Result {
        let (gid, vlan) = entry.unwrap_or_default();
        self.commands
            .run_if_alive(&SetGid {
                gid,
                port,
                index,
                vlan,
            })
            .map(drop)
    }

    fn set_netdev(&self, port: u32, netdev: Option<NetdevAttr>) {
        let NetdevAttr { is_up, mac, mtu } = netdev.unwrap_or(NO_NETDEV);
        // A device that refuses would go on sending through a port that should be down.
        self.commands.insist(&SetNetdev {
            port,
            mac: Mac(mac),
            up: is_up.into(),
            mtu,
            reserved: 0,
        });
    }

    fn modify_port(&self, port: u32, set: u32, clear: u32) -> Result {
        self.commands
            .run_if_alive(&ModifyPort {
                port,
                set,
                clear,
                reserved: 0,
            })
            .map(drop)
    }

    fn process_mad(&self, port: u32, mad: &mut [u8; MAD_BYTES]) -> Result<bool> {
        if !is_for_sma_or_pma(mad) {
            return Ok(false);
        }
        let mailbox = DmaMemory::new(self.function, MAD_BYTES)?;
        let words: [u64; MAD_BYTES / WORD_BYTES] = zerocopy::transmute!(*mad);
        words
            .into_iter()
            .enumerate()
            .for_each(|(index, word)| mailbox.store(index, word));
        self.commands.run(&ProcessMad {
            address: mailbox.address(),
            port,
            reserved: 0,
        })?;
        let words: [u64; MAD_BYTES / WORD_BYTES] =
            core::array::from_fn(|index| mailbox.load(index));
        *mad = zerocopy::transmute!(words);
        Ok(true)
    }

    fn read_counters(&self, values: &mut [u64]) -> Result {
        self.commands
            .run(&QueryCounters::default())?
            .write_to(values.as_mut_bytes())
            .map_err(|_| EINVAL)
    }

    fn check_path(&self, path: PathAttr, caller: Option<&Caller<'_>>) -> Result {
        let path = Path::from(path);
        if !path.is_valid(self.info.link_layer) {
            return Err(EINVAL);
        }
        caller.map_or(Ok(()), |caller| caller.respond(&AhResponse { path }))
    }

    fn interrupt(&self, vector: usize, events: &rdma::Events, workers: &rdma::Workers) -> Health {
        self.events.drain(vector, events, workers)
    }

    fn work(&self) {
        self.faults.serve(&self.commands);
    }

    fn check_health(&self) -> Health {
        if self.commands.check_alive() {
            Health::Alive
        } else {
            Health::Dead
        }
    }

    fn shut_down(&self) {
        self.commands.shut_down();
    }
}
