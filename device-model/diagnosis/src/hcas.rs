//! The HCAs that a diagnosis looks at.

use vhca_abi::{
    ids::{Lid, Mkey, QpNumber},
    qp::QpAttributes,
    srq::PRODUCER_OFFSET,
    wqe::Sge,
};
use vhca_hca::{Contexts, Env, Hca, MkeyContext, QpContext, Time};
use vhca_wire::{peer_gid, peer_lid};

/// A fabric's HCAs, lent for one call.
pub struct Hcas<'a> {
    /// The HCAs.
    pub hcas: &'a mut [Hca],
    /// The environment of each.
    pub envs: &'a [Env],
    /// The time of the call.
    pub now: Time,
}

/// A QP of the HCA with the index `hca`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QpId {
    pub(crate) hca: usize,
    pub(crate) number: u32,
}

impl Hcas<'_> {
    pub(crate) fn name(&self, hca: usize) -> String {
        self.hcas[hca].node().name.clone()
    }

    pub(crate) fn contexts(&self, hca: usize) -> Option<Contexts<'_>> {
        self.hcas[hca].contexts()
    }

    pub(crate) fn qp(&self, QpId { hca, number }: QpId) -> Option<QpContext> {
        self.contexts(hca)?.qps.peek(&self.envs[hca], number)
    }

    /// Returns the MR or MW that has `key` as its lkey or its rkey.
    pub(crate) fn mkey(&self, hca: usize, key: Mkey) -> Option<MkeyContext> {
        let context = self.contexts(hca)?.mkeys.peek(&self.envs[hca], key.index())?;
        (context.mkey == key || context.lkey() == key).then_some(context)
    }

    /// Returns the QP to which `qp` of the HCA `own` is connected, if it is on one of these HCAs.
    pub(crate) fn peer(&self, own: usize, qp: &QpContext) -> Option<QpId> {
        let QpAttributes { path, port, remote_qp, .. } = &qp.attributes;
        let sender = self.hcas[own].node().port(*port);
        let is_peer = |hca: &Hca| hca.node().is_reached(sender, peer_lid(path), peer_gid(path));
        Some(QpId { hca: self.hcas.iter().position(is_peer)?, number: remote_qp.0 })
    }

    /// Returns the count of receives that wait in a QP's receive queue, or in its SRQ.
    pub(crate) fn posted_receives(&self, hca: usize, qp: &QpContext) -> Option<u32> {
        let (env, wq) = (&self.envs[hca], &qp.wq);
        if wq.has_recv_queue() {
            let producer: u32 = wq.buffer.peek(env, wq.shape.recv_producer_offset())?;
            return Some(producer.wrapping_sub(wq.rq_consumer));
        }
        let srq = self.contexts(hca)?.srqs.peek(env, wq.dependencies().srq?.0)?;
        Some(srq.buffer.peek::<u32>(env, PRODUCER_OFFSET)?.wrapping_sub(srq.consumer))
    }

    /// Returns the HCA that has `lid` in a subnet of the HCA `own`.
    pub(crate) fn owner_of(&self, own: usize, lid: Lid) -> Option<usize> {
        let own = self.hcas[own].node();
        let is_owner = |hca: &Hca| {
            (1..=own.port_count()).any(|port| hca.node().is_reached(own.port(port), lid, None))
        };
        self.hcas.iter().position(is_owner)
    }

    /// Hands `take` the bytes of `sge`, in pieces. Returns `None` if they cannot all be read.
    pub(crate) fn read(&self, hca: usize, sge: &Sge, take: impl FnMut(&[u8])) -> Option<()> {
        self.mkey(hca, sge.key)?.peek_bytes(&self.envs[hca], sge, take)
    }

    /// Returns whether `address` is the same byte under both keys. MRs may have any IOVA, so equal
    /// addresses alone do not show that.
    pub(crate) fn is_same_byte(&self, hca: usize, keys: [Mkey; 2], address: u64) -> bool {
        let [a, b] = keys.map(|key| self.mkey(hca, key)?.identify(&self.envs[hca], address));
        a.is_some() && a == b
    }

    pub(crate) fn hold_sends(&mut self, QpId { hca, number }: QpId, is_held: bool) {
        self.hcas[hca].hold_sends(&self.envs[hca], self.now, QpNumber(number), is_held);
    }
}
