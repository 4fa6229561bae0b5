//! A sample of the requests that processes post, from which a model can play them again.
//!
//! What is kept depends only on the requests and their order, and never on the time.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::{
    command::CreateKey,
    ids::{Lid, Mkey, QpNumber, UarIndex},
    qp::Transport,
    wqe::{SendHeader, Sge},
};

/// The requests that are kept or dropped together. A run ends with a doorbell, so it may be longer.
const RUN_REQUESTS: usize = 1024;
const MAX_RUNS: usize = 32;
const MAX_REGIONS: usize = 1 << 18;

/// What one HCA has been asked to do.
#[derive(Clone, Default)]
pub struct Recording {
    /// By doorbell page.
    pub pages: BTreeMap<u32, Sample>,
    /// The latest region that has had each key.
    pub regions: HashMap<Mkey, RecordedRegion>,
}

/// Runs of one page's requests, spread evenly over all of them.
#[derive(Clone, Default)]
pub struct Sample {
    /// The requests that the page has announced, kept or not.
    pub total: u64,
    runs: Vec<Vec<RecordedRequest>>,
    /// One run in 2 to this power is kept.
    thinning: u32,
    /// The number of the current run, and the requests in it so far.
    run: u64,
    in_run: usize,
}

/// A send WQE, with what its QP adds to it.
#[derive(Clone, Copy)]
pub struct RecordedRequest {
    /// Its QP.
    pub qp: QpNumber,
    /// That QP's transport.
    pub transport: Transport,
    /// The lines in that QP's send queue.
    pub queue_lines: u32,
    /// That QP's MTU, as InfiniBand's code.
    pub mtu: u8,
    /// The READs and atomics that it may have in progress.
    pub reads: u8,
    /// Where it goes.
    pub peer: (Lid, QpNumber),
    /// Its header.
    pub header: SendHeader,
    /// The first entry of its gather list, or zeroes.
    pub local: Sge,
    /// It is the last that its doorbell announced.
    pub ends_batch: bool,
}

/// A region.
#[derive(Clone, Copy)]
pub struct RecordedRegion {
    /// Its first address.
    pub address: u64,
    /// Its length.
    pub length: u64,
    /// The base-2 logarithm of its pages' size.
    pub page_shift: u8,
}

impl Recording {
    pub(crate) fn add_region(&mut self, region: &CreateKey) {
        let &CreateKey { key, address, length, pages, .. } = region;
        if self.regions.len() < MAX_REGIONS || self.regions.contains_key(&key) {
            let page_shift = pages.page_shift;
            self.regions.insert(key, RecordedRegion { address, length, page_shift });
        }
    }

    pub(crate) fn add_request(&mut self, page: UarIndex, request: RecordedRequest) {
        self.pages.entry(page.0).or_default().add(request);
    }
}

impl Sample {
    /// The runs that were kept, in order. None is empty.
    pub fn runs(&self) -> &[Vec<RecordedRequest>] {
        &self.runs
    }

    fn add(&mut self, request: RecordedRequest) {
        if self.in_run == 0 && self.run == (MAX_RUNS as u64) << self.thinning {
            self.runs = std::mem::take(&mut self.runs).into_iter().step_by(2).collect();
            self.thinning += 1;
        }
        if self.run.is_multiple_of(1 << self.thinning) {
            match self.runs.last_mut() {
                Some(run) if self.in_run > 0 => run.push(request),
                _ => self.runs.push(vec![request]),
            }
        }
        (self.total, self.in_run) = (self.total + 1, self.in_run + 1);
        if self.in_run >= if request.ends_batch { RUN_REQUESTS } else { 2 * RUN_REQUESTS } {
            (self.run, self.in_run) = (self.run + 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_sample_is_bounded_and_even_and_has_whole_batches() {
        let mut sample = Sample::default();
        for index in 0..1_000_000 {
            sample.add(RecordedRequest {
                qp: QpNumber(index),
                transport: Transport::RC,
                queue_lines: 1,
                mtu: 1,
                reads: 1,
                peer: Default::default(),
                header: SendHeader::default(),
                local: Sge::default(),
                ends_batch: index % 10 == 9,
            });
        }
        let starts: Vec<_> = sample.runs.iter().map(|run| run[0].qp.0).collect();
        assert_eq!(starts, (0..31).map(|run| run * 32 * 1030).collect::<Vec<_>>());
        assert!(sample.runs.iter().all(|run| run.len() == 1030));
        assert_eq!(sample.total, 1_000_000);
    }
}
