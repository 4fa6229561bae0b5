//! The rules about the bytes that requests move: `buffer-reused`, `missing-fence` and `write-race`.

use std::ops::Range;

use vhca_abi::wqe::Sge;
use vhca_hca::QpContext;

use super::{
    backlog::Backlog,
    findings::{Findings, Part, Rule},
    holds::Holds,
    posts::{Posts, Request, overlap},
};
use crate::hcas::{Hcas, QpId};

/// A new WR is compared with this many of each held QP's latest.
const COMPARED_REQUESTS: usize = 256;
/// Of two WRITEs that overlap in more bytes, only this many are compared.
const COMPARED_BYTES: u64 = 1 << 20;
/// The most earlier WRITEs whose data is compared with a new one's.
const COMPARED_WRITES: usize = 8;

/// What the rules look at.
pub(super) struct Scene<'a, 'h> {
    pub(super) hcas: &'a Hcas<'h>,
    pub(super) holds: &'a Holds,
    pub(super) posts: &'a mut Posts,
    pub(super) findings: &'a mut Findings,
}

impl Scene<'_, '_> {
    /// Checks a WR against the earlier ones, and records it.
    pub(super) fn admit(
        &mut self,
        qp: &QpContext,
        backlog: &mut Backlog,
        mut new: Request,
        is_held: bool,
    ) {
        new.is_free = backlog.push(new.header.opcode);
        // The device itself changes a buffer that a READ fills, so that says nothing about the program.
        if !self.check_fence(qp, &new) && !backlog.may_fill(new.sources()) {
            let is_watched = is_held && !new.sources().is_empty();
            if is_watched && self.findings.wants(Rule::BufferReused) {
                new.checksum = new.read_checksum(self.hcas);
                self.check_repost(qp, &new);
            }
            if new.is_write() && new.is_free && self.findings.wants(Rule::WriteRace) {
                self.check_race(qp, &new);
            }
        }
        self.posts.add_send(new);
    }

    /// Reports the WRs of a held QP whose buffers have changed. The change came before `witness`.
    pub(super) fn check_buffers(&mut self, id: QpId, witness: impl Fn() -> Option<Part>) {
        let Some(qp) = self.hcas.qp(id) else { return };
        for request in self.posts.sends_mut(id, &qp).filter(|request| request.is_untouched(&qp)) {
            let now = request.checksum.and_then(|_| request.read_checksum(self.hcas));
            if now.is_some() && now != request.checksum {
                report_reuse(self.hcas, self.findings, request, witness());
            }
        }
    }

    /// A loop that refills one buffer shows here, even if the buffer ends as it began.
    fn check_repost(&mut self, qp: &QpContext, new: &Request) {
        let mut earlier = self.posts.sends_mut(new.qp, qp).rev().take(COMPARED_REQUESTS);
        if let Some(old) = earlier.find(|old| old.sources() == new.sources())
            && old.is_untouched(qp)
            && old.checksum.zip(new.checksum).is_some_and(|(old, new)| old != new)
        {
            let witness = new.part(self.hcas, "had changed it before posting it again".into());
            report_reuse(self.hcas, self.findings, old, Some(witness));
        }
    }

    /// Reports a READ or an atomic that `new` does not wait for, and whose result it sends. Returns
    /// whether there is any outstanding one that fills `new`'s buffer, fenced or not.
    fn check_fence(&mut self, own: &QpContext, new: &Request) -> bool {
        let others = self.holds.qps().filter(|&id| id.hca == new.qp.hca && id != new.qp);
        let others = others.filter_map(|id| Some((id, self.hcas.qp(id)?)));
        let mut is_filled = false;
        for (id, qp) in [(new.qp, *own)].into_iter().chain(others) {
            // A fence on any WR holds up those after it too, but only on its own QP.
            let mut is_fenced = id == new.qp && new.is_fenced();
            for old in self.posts.sends(id, &qp).rev().take(COMPARED_REQUESTS) {
                if let Some(bytes) = self.shared_bytes(old, new) {
                    is_filled = true;
                    if !is_fenced && new.is_free && old.is_untouched(&qp) {
                        let (text, parts) = describe_missing_fence(self.hcas, old, new, &bytes);
                        self.findings.add(Rule::MissingFence, text, parts, None);
                        return true;
                    }
                }
                is_fenced |= id == new.qp && old.is_fenced();
            }
        }
        is_filled
    }

    /// Returns addresses that `filler`'s response fills, and that `sender` sends.
    fn shared_bytes(&self, filler: &Request, sender: &Request) -> Option<Range<u64>> {
        let pairs =
            filler.sinks().iter().flat_map(|a| sender.sources().iter().map(move |b| (a, b)));
        pairs.into_iter().find_map(|(a, b)| {
            let is_real =
                |it: &Range<u64>| self.hcas.is_same_byte(sender.qp.hca, [a.key, b.key], it.start);
            overlap(a, b).filter(is_real)
        })
    }

    fn check_race(&mut self, own: &QpContext, new: &Request) -> Option<()> {
        let target = new.remote()?;
        let hca = self.hcas.peer(new.qp.hca, own)?.hca;
        let others = self.holds.qps().filter(|&id| id != new.qp);
        let others = others.filter_map(|id| Some((id, self.hcas.qp(id)?)));
        let others = others
            .filter(|(id, qp)| self.hcas.peer(id.hca, qp).is_some_and(|peer| peer.hca == hca));
        let rivals = others.filter_map(|(id, qp)| {
            let latest = self.posts.sends(id, &qp).rev().take(COMPARED_REQUESTS);
            latest.filter(|old| old.is_write() && old.is_free && old.is_untouched(&qp)).find_map(
                |old| {
                    let other = old.remote()?;
                    let bytes = overlap(&other, &target)?;
                    let is_real = self.hcas.is_same_byte(hca, [other.key, target.key], bytes.start);
                    is_real.then_some((old, bytes))
                },
            )
        });
        let mut rivals = rivals.take(COMPARED_WRITES);
        let (old, bytes) = rivals.find(|(old, bytes)| differ(self.hcas, [old, new], bytes))?;
        let text = format!(
            "two QPs WRITE different data to the same {} on {}, and nothing orders them",
            describe_bytes(&bytes),
            self.hcas.name(hca)
        );
        let first = old.part(self.hcas, "posted one WRITE".into());
        let second = new.part(self.hcas, "posted the other".into());
        self.findings.add(Rule::WriteRace, text, vec![first, second], None);
        None
    }
}

/// Returns whether two WRITEs have different data for the remote addresses `bytes`.
fn differ(hcas: &Hcas<'_>, writes: [&Request; 2], bytes: &Range<u64>) -> bool {
    let length = (bytes.end - bytes.start).min(COMPARED_BYTES) as u32;
    let [a, b] = writes.map(|write| {
        let start = (bytes.start - write.header.remote_address) as u32;
        let mut crc = crc32fast::Hasher::new();
        write.read(hcas, start..start + length, |bytes| crc.update(bytes))?;
        Some(crc.finalize())
    });
    a.zip(b).is_some_and(|(a, b)| a != b)
}

fn report_reuse(
    hcas: &Hcas<'_>,
    findings: &mut Findings,
    request: &mut Request,
    witness: Option<Part>,
) {
    request.checksum = None;
    let text = format!(
        "the buffer of a {} changed before the request had completed: {}",
        request.name(),
        describe_sges(request.sources())
    );
    findings.add(Rule::BufferReused, text, vec![request.posting(hcas)], witness);
}

fn describe_missing_fence(
    hcas: &Hcas<'_>,
    filler: &Request,
    sender: &Request,
    bytes: &Range<u64>,
) -> (String, Vec<Part>) {
    let lack = match filler.qp == sender.qp {
        true => "with neither IBV_SEND_FENCE nor a completion between them",
        false => "on another QP, with no completion between them",
    };
    let text = format!(
        "a {} sends {} that an earlier {} fills, {lack}",
        sender.name(),
        describe_bytes(bytes),
        filler.name()
    );
    (text, vec![sender.posting(hcas), filler.posting(hcas)])
}

pub(super) fn describe_bytes(bytes: &Range<u64>) -> String {
    let length = bytes.end - bytes.start;
    format!("{length} byte{} at {:#x}", if length == 1 { "" } else { "s" }, bytes.start)
}

fn describe_sges(sges: &[Sge]) -> String {
    let each = sges.iter().filter_map(|sge| overlap(sge, sge)).map(|bytes| describe_bytes(&bytes));
    each.collect::<Vec<_>>().join(", or ")
}
