//! The parts of the chip that a QP uses.

use vhca_abi::command::LinkLayer;
use vhca_management::Node;

use crate::{
    Config, Limits, contexts::ContextTable, cq::CqContext, events::Events, memory::Memory,
    multicast::Groups, paging::Paging, scheduler::Scheduler, srq::SrqContext, tags::TagLists,
    timers::Timers, wqe_cache::WqeCache,
};

pub(crate) struct Units {
    pub(crate) node: Node,
    pub(crate) limits: Limits,
    pub(crate) link_layer: LinkLayer,
    /// The packets that a QP may send ahead of its oldest without an answer.
    pub(crate) window: u32,
    pub(crate) groups: Groups,
    pub(crate) memory: Memory,
    pub(crate) paging: Paging,
    pub(crate) cqs: ContextTable<CqContext>,
    pub(crate) srqs: ContextTable<SrqContext>,
    pub(crate) tags: TagLists,
    pub(crate) wqes: WqeCache,
    pub(crate) events: Events,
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
            groups: Groups::default(),
            memory: Memory::new(caches),
            paging: Paging::default(),
            cqs: ContextTable::new(caches.cqs),
            srqs: ContextTable::new(caches.srqs),
            tags: TagLists::default(),
            wqes: WqeCache::new(caches.wqe_lines),
            events: Events::default(),
            scheduler: Scheduler::default(),
            timers: Timers::default(),
        }
    }
}
