//! Looking into an HCA from outside. Looking changes no cache and no counter.

use super::Hca;
use crate::{
    device::Device,
    env::Env,
    icm::IcmTable,
    memory::MkeyContext,
    observe::PeerQuery,
    queues::{CqContext, Queues, SrqContext, TagLists},
    transport::{Chip, QpContext},
};

/// The objects of a running device.
#[derive(Clone, Copy)]
pub struct Contexts<'a> {
    /// The QPs.
    pub qps: &'a IcmTable<QpContext>,
    /// The CQs.
    pub cqs: &'a IcmTable<CqContext>,
    /// The SRQs.
    pub srqs: &'a IcmTable<SrqContext>,
    /// The MRs and MWs, by the index in their mkey.
    pub mkeys: &'a IcmTable<MkeyContext>,
    /// The tags of the SRQs that match tags.
    pub tag_lists: &'a TagLists,
}

impl Hca {
    /// Returns the device's objects, if it is running.
    pub fn contexts(&self) -> Option<Contexts<'_>> {
        let Device { qps, chip: Chip { queues, memory, .. }, .. } = self.device()?;
        let Queues { cqs, srqs, tag_lists, .. } = queues;
        Some(Contexts { qps, cqs, srqs, mkeys: &memory.mkeys, tag_lists })
    }

    /// Returns whether a fault rule has pulled the HCA out of its slot.
    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    /// Returns the responder's part of why a peer's request has failed, if this HCA knows of one.
    pub fn explain_to_peer(&self, env: &Env, query: &PeerQuery) -> Option<String> {
        let (_, qp) = query.to;
        if query.was_refused {
            return env.error_log().cause(qp, None);
        }
        match self.contexts().map(|all| all.qps.peek(env, qp.0)) {
            None => Some("its device is not running".into()),
            Some(None) => Some("there is no such QP".into()),
            Some(Some(context)) => context.explain_silence(query),
        }
    }
}
