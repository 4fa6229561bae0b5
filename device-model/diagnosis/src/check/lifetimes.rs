//! The rules about how long objects live: `mr-in-use`, `mr-stale` and `leak`.

use std::{collections::BTreeMap, sync::Arc};

use vhca_abi::{
    annotation::ObjectKind,
    ids::{Mkey, QpNumber},
    wqe::Sge,
};
use vhca_hca::{QpContext, WrIndex};

use super::{
    buffers::{Scene, describe_bytes},
    findings::{Part, Rule},
    posts::{Request, overlap, part},
};
use crate::{
    guest::{Caller, Context, Guest, ObjectId, Origin, Process, Stack, list_objects},
    hcas::{Hcas, QpId},
};

const DEREGISTERED: &str = "deregistered the MR";

impl Scene<'_, '_> {
    /// Reports the WRs that need an MR which `caller` is about to deregister, and returns their QPs.
    pub(super) fn check_deregistration(
        &mut self,
        hca: usize,
        guest: &Guest,
        caller: &Caller,
        rkey: Mkey,
    ) -> Vec<QpId> {
        // The verb fails while an MW is bound.
        let Some(mr) = self.hcas.mkey(hca, rkey).filter(|mr| mr.bound_mws == 0) else {
            return Vec::new();
        };
        let mut users = Vec::new();
        for (id, qp) in self.holds.qps().filter_map(|id| Some((id, self.hcas.qp(id)?))) {
            let is_peer = self.hcas.peer(id.hca, &qp).is_some_and(|peer| peer.hca == hca);
            let mut pending = self.posts.sends(id, &qp).filter(|request| request.is_pending(&qp));
            let user = pending.find_map(|request| {
                let is_local = id.hca == hca && request.sges.iter().any(|it| it.key == mr.lkey());
                let is_remote = is_peer && request.remote().is_some_and(|it| it.key == rkey);
                (is_local || is_remote).then_some((request, if is_local { "lkey" } else { "rkey" }))
            });
            if let Some((request, key)) = user {
                let text = describe_use(rkey, request.name(), key);
                let culprits =
                    vec![part(self.hcas, hca, caller, DEREGISTERED), request.posting(self.hcas)];
                let witness = registration(self.hcas, hca, guest, rkey);
                self.findings.add(Rule::MrInUse, text, culprits, witness);
                users.push(id);
            }
        }
        users
    }

    /// Reports a WR that has failed, if its MR was deregistered between its post and now.
    pub(super) fn check_failure(
        &mut self,
        id: QpId,
        guest: &Guest,
        request: WrIndex,
    ) -> Option<()> {
        let key = self.hcas.envs[id.hca].error_log().missing_mkey(QpNumber(id.number))?;
        let end = guest.deregistration(key).filter(|end| end.is_explicit)?;
        let (name, posted, post) = match request {
            WrIndex::Recv(index) => {
                let (caller, post) = self.posts.receive(self.hcas, id, index)?;
                ("receive", caller.order, post)
            }
            WrIndex::Send(index) => {
                let mut sends = self.posts.sends(id, &self.hcas.qp(id)?);
                let request = sends.find(|request| request.index == index)?;
                (request.name(), request.caller.order, request.posting(self.hcas))
            }
        };
        if posted < end.caller.order {
            let culprits = vec![part(self.hcas, id.hca, &end.caller, DEREGISTERED), post];
            self.findings.add(Rule::MrInUse, describe_use(key, name, "lkey"), culprits, None);
        }
        None
    }

    /// Reports an access of a QP, if it has reached pages that the MR's process has given up.
    pub(super) fn check_access(
        &mut self,
        id: QpId,
        guest: &Guest,
        sge: Sge,
        recv_index: Option<u32>,
    ) -> Option<()> {
        let rkey = self.hcas.mkey(id.hca, sge.key)?.mkey;
        let (process, origin) = guest.owner(ObjectId::new(ObjectKind::MR, rkey.0))?;
        let end = sge.address.saturating_add(sge.length.into());
        let (bytes, time) = origin.unmapped.iter().find_map(|(gone, time)| {
            let bytes = gone.start.max(sge.address)..gone.end.min(end);
            (!bytes.is_empty()).then_some((bytes, *time))
        })?;
        let (name, index, post) = match recv_index {
            Some(index) => {
                ("receive", Some(index), self.posts.receive(self.hcas, id, index).map(|it| it.1))
            }
            None => match self.find_user(id, &sge) {
                Some(request) => {
                    (request.name(), Some(request.index), Some(request.posting(self.hcas)))
                }
                None => ("request", None, None),
            },
        };
        // Each packet of a message is an access of its own.
        let access = (id, rkey, name, index);
        if self.posts.last_stale_access.replace(access) == Some(access) {
            return None;
        }
        let text = format!(
            "a {name} uses {} of MR {:#x}, whose pages {process} unmapped or replaced {:.1?} earlier; the MR still has the old pages",
            describe_bytes(&bytes),
            rkey.0,
            self.hcas.now.since(time)
        );
        let culprits = post.into_iter().chain(registration(self.hcas, id.hca, guest, rkey));
        self.findings.add(Rule::MrStale, text, culprits.collect(), None);
        None
    }

    /// Returns the latest WR, of a QP or of its peer, that the device has begun and that uses `sge`.
    fn find_user(&self, id: QpId, sge: &Sge) -> Option<&Request> {
        let is_part = |other: &Sge| other.key == sge.key && overlap(other, sge).is_some();
        let begun = |id, qp: QpContext| {
            self.posts.sends(id, &qp).rev().filter(move |request| !request.is_untouched(&qp))
        };
        let qp = self.hcas.qp(id)?;
        begun(id, qp).find(|request| request.sges.iter().any(is_part)).or_else(|| {
            let peer = self.hcas.peer(id.hca, &qp)?;
            begun(peer, self.hcas.qp(peer)?).find(|it| it.remote().as_ref().is_some_and(is_part))
        })
    }

    /// Reports the objects that a process has left, together if one line has created them.
    pub(super) fn check_leaks(&mut self, hca: usize, context: &Context) {
        let mut by_site = BTreeMap::<(u8, &Stack), (Vec<ObjectId>, &Origin)>::new();
        for (id, origin) in context.leaks() {
            by_site.entry((id.kind().0, &origin.stack)).or_insert((Vec::new(), origin)).0.push(id);
        }
        for (objects, origin) in by_site.into_values() {
            let names = list_objects(&objects);
            let text =
                format!("the process closed the device or exited without destroying {names}");
            let role = if objects.len() == 1 { "created it" } else { "created them" };
            let creation = creation(self.hcas, hca, (&context.process, origin), role);
            self.findings.add(Rule::Leak, text, vec![creation], None);
        }
    }
}

fn describe_use(key: Mkey, request: &str, use_: &str) -> String {
    format!("MR {:#x} was deregistered while a posted {request} still needed its {use_}", key.0)
}

fn registration(hcas: &Hcas<'_>, hca: usize, guest: &Guest, rkey: Mkey) -> Option<Part> {
    let owner = guest.owner(ObjectId::new(ObjectKind::MR, rkey.0))?;
    Some(creation(hcas, hca, owner, "registered the MR"))
}

fn creation(
    hcas: &Hcas<'_>,
    hca: usize,
    (process, origin): (&Arc<Process>, &Origin),
    role: &str,
) -> Part {
    let (process, stack) = (Arc::clone(process), Arc::clone(&origin.stack));
    Part { role: role.into(), hca: hcas.name(hca), process, qp: None, wr_id: None, stack }
}
