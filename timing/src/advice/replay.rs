//! Turning recordings into a workload for the timing model.

use std::collections::{BTreeSet, HashMap, HashSet};

use vhca_abi::{
    ids::{Mkey, QpNumber},
    limits::PAGE_BYTES,
    qp::Transport,
    wqe::{SendFlags, SendOpcode},
};
use vhca_hca::PostedWqe;
use vhca_profile::Profile;
use vhca_sim::{HUGE_PAGE_SHIFT, PAGE_SHIFT};

use super::Recordings;
use super::recording::Sample;
use crate::model::{
    Card,
    workload::{MrSpec, Place, QpSpec, Request, Thread, Workload},
};

/// About this many packets are played, twice.
const PACKETS: u64 = 1 << 15;
/// Of a longer message one slice of this size is played, another each time. The figures are
/// stretched to make up for it.
const MAX_LENGTH: u32 = 1 << 18;
const MAX_BATCH: usize = 1024;
/// The most signalled requests that a core has in progress.
const WINDOW: u32 = 128;
/// The most requests in all send queues together, and the most bytes in all MRs.
const MAX_WQES: u32 = 1 << 19;
const MAX_REGISTERED: u64 = 256 << 30;

pub(super) struct Replay {
    pub(super) workload: Workload,
    /// The requests that the samples stand for.
    pub(super) requests: u64,
    pub(super) mean_length: f64,
    /// The bytes of the real requests, over those of the played ones.
    pub(super) stretch: f64,
}

/// A QP's HCA and number.
type Name = (usize, QpNumber);
/// What tells QPs apart although their numbers are used again: a connected one has one peer.
type Identity = (Name, Transport, Option<Name>);

struct Builder<'a> {
    recordings: &'a Recordings,
    profile: &'a Profile,
    workload: Workload,
    /// The model's node for each HCA.
    nodes: HashMap<usize, usize>,
    qps: HashMap<Identity, usize>,
    /// The QPs that the threads of earlier UARs send on.
    taken: HashSet<usize>,
    /// The workload's index and the first address of each MR.
    mrs: HashMap<(usize, Mkey), (usize, u64)>,
}

impl Replay {
    pub(super) fn of(recordings: &Recordings, profile: &Profile) -> Option<Self> {
        let is_playable = |request: &&PostedWqe| {
            request.header.opcode.has_data() && recordings.owners.contains_key(&request.peer.0)
        };
        let samples = recordings.hcas.iter().enumerate().flat_map(|(hca, recording)| {
            recording.samples.iter().map(move |(&(uar, _), sample)| ((hca, uar), sample))
        });
        let samples: Vec<_> = samples
            .filter(|(_, sample)| sample.requests().any(|request| is_playable(&request)))
            .collect();
        let requests: u64 = samples.iter().map(|(_, sample)| sample.total).sum();
        let mean = |of: &dyn Fn(&PostedWqe) -> u32| {
            let weighted = samples.iter().map(|(_, sample)| {
                let values =
                    sample.requests().filter(is_playable).map(|request| f64::from(of(request)));
                sample.total as f64 * values.clone().sum::<f64>() / values.count() as f64
            });
            weighted.sum::<f64>() / requests as f64
        };
        let mean_length = mean(&|request| request.header.length);
        let played_length = mean(&|request| request.header.length.min(MAX_LENGTH));
        let packets = mean(&|request| {
            request.header.length.min(MAX_LENGTH).div_ceil(128 << request.mtu).max(1)
        });

        let mut builder = Builder {
            recordings,
            profile,
            workload: Workload::default(),
            nodes: HashMap::new(),
            qps: HashMap::new(),
            taken: HashSet::new(),
            mrs: HashMap::new(),
        };
        // Small messages keep their order over long stretches, and large ones their mix of sizes.
        let stride = ((4 * MAX_BATCH) as f64 / packets.powi(2)).max(32.0) as usize;
        for threads in samples.chunk_by(|a, b| a.0 == b.0) {
            let first = builder.workload.threads.len();
            for &((hca, _), sample) in threads {
                let quota = (PACKETS as f64 / packets * sample.total as f64 / requests as f64)
                    .ceil() as u64;
                let recorded: Vec<_> =
                    thinned(sample, quota as usize, stride).filter(is_playable).collect();
                builder.add_thread(hca, &recorded, quota);
            }
            builder.end_context(first);
        }
        let stretch = if played_length > 0.0 { mean_length / played_length } else { 1.0 };
        let workload = builder.finish();
        (!workload.threads.is_empty()).then_some(Self { workload, requests, mean_length, stretch })
    }
}

/// About `wanted` of a sample's requests: from every `stride` of them the first few, up to the end
/// of a batch.
fn thinned(sample: &Sample, wanted: usize, stride: usize) -> impl Iterator<Item = &PostedWqe> {
    let kept: usize = sample.runs.iter().map(Vec::len).sum();
    let mut seen = 0;
    let mut taken = 0;
    sample.runs.iter().flat_map(move |run| run.chunks(stride)).flat_map(move |piece| {
        seen += piece.len();
        let count = match (seen * wanted).div_ceil(kept).saturating_sub(taken).min(piece.len()) {
            0 => 0,
            least => piece[least - 1..]
                .iter()
                .position(|request| request.ends_batch)
                .map_or(piece.len(), |rest| least + rest),
        };
        taken += count;
        &piece[..count]
    })
}

impl Builder<'_> {
    fn add_thread(&mut self, hca: usize, recorded: &[&PostedWqe], quota: u64) {
        let is_cut = recorded.iter().any(|request| request.header.length > MAX_LENGTH);
        let count = recorded.len().max(if is_cut { quota as usize } else { 0 });
        let mut requests = Vec::<Request>::new();
        let mut in_batch = 0;
        for (nth, recorded) in (0..).zip(recorded.iter().cycle().take(count)) {
            let mut request = self.request(hca, recorded);
            let slice = u64::from(nth % (recorded.header.length / MAX_LENGTH).max(1) * MAX_LENGTH);
            for place in [&mut request.local, &mut request.remote] {
                place.offset = place.offset.wrapping_add(slice);
            }
            // What ended a batch may have been left out.
            if let Some(last) = requests.last_mut() {
                last.ends_batch |= last.qp != request.qp || in_batch == MAX_BATCH;
                in_batch *= usize::from(!last.ends_batch);
            }
            in_batch += 1;
            requests.push(request);
        }
        let Some(last) = requests.last_mut() else { return };
        last.ends_batch = true;
        let node = self.node(hca);
        self.workload.threads.push(Thread { quota, ..Thread::new(node, requests, WINDOW) });
    }

    /// Ends the threads of one UAR, which begin at `first`. Its QPs have one context's doorbell registers.
    fn end_context(&mut self, first: usize) {
        let requests = self.workload.threads[first..].iter().flat_map(|thread| &thread.requests);
        let qps: BTreeSet<_> = requests.map(|request| request.qp).collect();
        self.workload.share_uars(&Vec::from_iter(qps.iter().copied()));
        self.taken.extend(qps);
    }

    fn request(&mut self, hca: usize, recorded: &PostedWqe) -> Request {
        let header = recorded.header;
        let peer_hca = self.recordings.owners[&recorded.peer.0];
        let [qp, peer] =
            self.ends((hca, recorded.qp), (peer_hca, recorded.peer.1), recorded.transport);
        let spec = &mut self.workload.qps[qp];
        spec.depth = spec.depth.min(recorded.queue_lines / u32::from(header.lines));
        spec.mtu = Some(recorded.mtu);
        spec.reads = Some(recorded.reads);
        self.workload.qps[peer].mtu = Some(recorded.mtu);
        let length = header.length.min(MAX_LENGTH);
        let opcode = match header.opcode {
            SendOpcode::SEND_INVALIDATE => SendOpcode::SEND,
            other => other,
        };
        let local = self.place(hca, recorded.local.key, recorded.local.address, length);
        let mut remote = match opcode {
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => local,
            _ => self.place(peer_hca, header.remote_key, header.remote_address, length),
        };
        if opcode.is_atomic() {
            remote.offset &= !7;
        }
        Request {
            qp,
            peer,
            opcode,
            length,
            is_signalled: header.flags.contains(SendFlags::SIGNALLED),
            is_inline: header.flags.contains(SendFlags::INLINE),
            local,
            remote,
            ends_batch: recorded.ends_batch,
        }
    }

    fn ends(&mut self, own: Name, peer: Name, transport: Transport) -> [usize; 2] {
        let transport =
            if transport == Transport::XRC_INITIATOR { Transport::RC } else { transport };
        let is_connected = transport != Transport::UD;
        let identities = [(own, peer), (peer, own)]
            .map(|(own, peer)| (own, transport, is_connected.then_some(peer)));
        // Another process has had these numbers.
        if self.qps.get(&identities[0]).is_some_and(|qp| self.taken.contains(qp)) {
            identities[..1 + usize::from(is_connected)]
                .iter()
                .for_each(|identity| _ = self.qps.remove(identity));
        }
        let ends = identities.map(|identity| {
            let node = self.node(identity.0.0);
            let qps = &mut self.workload.qps;
            *self.qps.entry(identity).or_insert_with(|| {
                qps.push(QpSpec::new(node, transport, u32::MAX, qps.len()));
                qps.len() - 1
            })
        });
        if is_connected {
            self.workload.qps[ends[0]].peer = ends[1];
            self.workload.qps[ends[1]].peer = ends[0];
        }
        ends
    }

    /// Finds an address's place. An mkey that is no MR's, such as an MW's, gets an MR of one page.
    fn place(&mut self, hca: usize, mkey: Mkey, address: u64, length: u32) -> Place {
        let node = self.node(hca);
        let recorded = self.recordings.hcas[hca].mrs.get(&mkey);
        let mrs = &mut self.workload.mrs;
        let (mr, start) = *self.mrs.entry((hca, mkey)).or_insert_with(|| {
            let page_shift =
                recorded.map_or(0, |mr| mr.pages.page_shift).clamp(PAGE_SHIFT, HUGE_PAGE_SHIFT);
            let start = recorded.map_or(0, |mr| mr.address & !(PAGE_BYTES as u64 - 1));
            let bytes = recorded.map_or(0, |mr| mr.length.saturating_add(mr.address - start));
            mrs.push(MrSpec {
                node,
                bytes: bytes.max(PAGE_BYTES as u64),
                page_shift: Some(page_shift),
            });
            (mrs.len() - 1, start)
        });
        mrs[mr].bytes = mrs[mr].bytes.max(length.into());
        Place { mr, offset: address.wrapping_sub(start) }
    }

    fn node(&mut self, hca: usize) -> usize {
        let cards = &mut self.workload.cards;
        *self.nodes.entry(hca).or_insert_with(|| {
            cards.push(Card { is_roce: self.recordings.is_roce, ..Card::real(self.profile) });
            cards.len() - 1
        })
    }

    /// Bounds the queues and the MRs, and brings every request within its MRs.
    fn finish(self) -> Workload {
        let mut workload = self.workload;
        let most_wqes = (MAX_WQES / workload.qps.len().max(1) as u32).clamp(1, 4 * WINDOW);
        workload.qps.iter_mut().for_each(|qp| qp.depth = qp.depth.clamp(1, most_wqes));
        let most_bytes =
            (MAX_REGISTERED / workload.mrs.len().max(1) as u64).clamp(MAX_LENGTH.into(), 16 << 30);
        for mr in &mut workload.mrs {
            mr.bytes = mr.bytes.min(most_bytes).next_multiple_of(PAGE_BYTES as u64);
        }
        for request in workload.threads.iter_mut().flat_map(|thread| &mut thread.requests) {
            for place in [&mut request.local, &mut request.remote] {
                let bytes = workload.mrs[place.mr].bytes;
                place.offset = (place.offset % bytes).min(bytes - u64::from(request.length));
            }
        }
        workload
    }
}
