//! The parts of the chip that a QP uses.

use vhca_abi::command::LinkLayer;
use vhca_management::Node;

use crate::{
    config::{Config, Limits},
    icm::table::IcmTable,
    link::scheduler::Scheduler,
    memory::{Memory, odp::Odp},
    pci::eq::EventQueues,
    queues::{
        cq::CqContext, multicast::MulticastGroups, srq::SrqContext, tag_list::TagLists,
        wqe_cache::WqeCache,
    },
    timers::Timers,
};

pub(crate) struct Units {
    pub(crate) node: Node,
    pub(crate) limits: Limits,
    pub(crate) link_layer: LinkLayer,
    /// The packets that a QP may send ahead of its oldest without an answer.
    pub(crate) window: u32,
    pub(crate) groups: MulticastGroups,
    pub(crate) memory: Memory,
    pub(crate) paging: Odp,
    pub(crate) cqs: IcmTable<CqContext>,
    pub(crate) srqs: IcmTable<SrqContext>,
    pub(crate) tags: TagLists,
    pub(crate) wqes: WqeCache,
    pub(crate) events: EventQueues,
    pub(crate) scheduler: Scheduler,
    /// Each QP's RNR wait or ACK timeout.
    pub(crate) timers: Timers,
}

impl Units {
    /// `window` is that of the link layer.
    pub(crate) fn new(node: Node, config: &Config, window: u32) -> Self {
        let caches = &config.caches;
        Self {
            node,
            limits: config.limits,
            link_layer: config.link_layer,
            window,
            groups: MulticastGroups::default(),
            memory: Memory::new(caches),
            paging: Odp::default(),
            cqs: IcmTable::new(caches.cqs),
            srqs: IcmTable::new(caches.srqs),
            tags: TagLists::default(),
            wqes: WqeCache::new(caches.wqe_lines),
            events: EventQueues::default(),
            scheduler: Scheduler::default(),
            timers: Timers::default(),
        }
    }
}
