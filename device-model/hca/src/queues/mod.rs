//! The queues and tables that QPs share: CQs, SRQs, tag lists, multicast groups and the WQE cache.

mod cq;
mod late_cqes;
mod multicast;
mod srq;
mod tag_list;
mod wqe_cache;

use vhca_abi::{
    cqe::Cqe,
    doorbell::{Doorbell, DoorbellKind},
    ids::{CqNumber, UarIndex},
};

pub use self::{
    cq::CqContext,
    srq::SrqContext,
    tag_list::{TagList, TagLists},
};
use self::{late_cqes::LateCqes, multicast::MulticastGroups, wqe_cache::WqeCache};
pub(crate) use self::{
    multicast::{MAX_GROUP_QPS, MAX_GROUPS},
    srq::{RecvKind, SrqWqe},
    wqe_cache::Line,
};
use crate::{
    config::CacheSizes, env::Env, fatal::Fatal, icm::IcmTable, memory::Mtt, observe::Event,
    pci::EventQueues, time::Time,
};

pub(crate) struct Queues {
    pub(crate) cqs: IcmTable<CqContext>,
    pub(crate) srqs: IcmTable<SrqContext>,
    pub(crate) tag_lists: TagLists,
    pub(crate) multicast: MulticastGroups,
    pub(crate) wqe_cache: WqeCache,
    pub(crate) eqs: EventQueues,
    pub(crate) late_cqes: LateCqes,
}

impl Queues {
    pub(crate) fn new(caches: &CacheSizes) -> Self {
        Self {
            cqs: IcmTable::new(caches.cqs),
            srqs: IcmTable::new(caches.srqs),
            tag_lists: TagLists::default(),
            multicast: MulticastGroups::default(),
            wqe_cache: WqeCache::new(caches.wqe_lines),
            eqs: EventQueues::default(),
            late_cqes: LateCqes::default(),
        }
    }

    /// Writes a CQE to a CQ that must exist. Returns false if the CQ has overrun.
    #[inline]
    pub(crate) fn write_cqe(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        now: Time,
        cq: CqNumber,
        cqe: Cqe,
    ) -> Result<bool, Fatal> {
        env.emit(Event::Completion { cq, cqe: &{ cqe } });
        self.cqs.get_mut(env, cq.0)?.ok_or(Fatal::Icm)?.push(env, mtt, &mut self.eqs, now, cqe)
    }

    /// Writes a CQE that has been held back, to a CQ that may have a limit.
    pub(crate) fn write_late_cqe(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        now: Time,
        cq: CqNumber,
        cqe: Cqe,
    ) -> Result<bool, Fatal> {
        if let Some(entries) = self.late_cqes.limit_of(cq) {
            let context = self.cqs.get_mut(env, cq.0)?.ok_or(Fatal::Icm)?;
            context.check_room(env, mtt, &mut self.eqs, entries)?;
        }
        self.write_cqe(env, mtt, now, cq, cqe)
    }

    /// Takes a doorbell for a CQ or a tag list. Returns false if it is ignored.
    #[inline(never)]
    pub(crate) fn take_doorbell(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        now: Time,
        uar: UarIndex,
        doorbell: Doorbell,
    ) -> Result<bool, Fatal> {
        let solicited_only = match doorbell.kind {
            DoorbellKind::ARM => false,
            DoorbellKind::ARM_SOLICITED => true,
            DoorbellKind::TAGS => return self.run_tag_operations(env, mtt, now, uar, doorbell),
            _ => return Ok(false),
        };
        let Some(cq) = self.cqs.get_mut(env, doorbell.queue)?.filter(|cq| cq.uar == uar) else {
            return Ok(false);
        };
        env.emit(Event::DoorbellAccepted(doorbell.kind));
        cq.arm(&mut self.eqs, now, doorbell.index, solicited_only);
        Ok(true)
    }
}
