//! A sample of the requests that processes post, from which a model can play them again.
//!
//! What is kept depends only on the requests and their order, and never on the time.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::{
    annotation::AnnotationKind,
    command::{CreateKey, Opcode, Status},
    ids::Mkey,
};
use vhca_hca::{Detail, Event, Observer, PostedWqe, ProcessEvent, View};
use zerocopy::FromBytes;

/// The requests that are kept or dropped together. A run ends with a doorbell, so it may be longer.
const RUN_REQUESTS: usize = 1024;
const MAX_RUNS: usize = 32;
const MAX_MRS: usize = 1 << 18;
const MAX_QPS: u32 = 1 << 16;
/// A process with more threads than this has several of them on each core.
const MAX_THREADS: u32 = 128;

/// What one HCA has been asked to do.
#[derive(Clone, Default)]
pub(super) struct Recording {
    /// The sample of each thread, by its UAR and its number.
    pub(super) samples: BTreeMap<(u32, u32), Sample>,
    /// The thread that posts to each QP, if its process has said so.
    posters: HashMap<u32, u32>,
    /// The command that registered the latest MR with each mkey.
    pub(super) mrs: HashMap<Mkey, CreateKey>,
}

/// Runs of one thread's requests, spread evenly over all of them.
#[derive(Clone, Default)]
pub(super) struct Sample {
    /// The requests that the thread has posted, kept or not.
    pub(super) total: u64,
    /// The runs that were kept, in order. None is empty.
    pub(super) runs: Vec<Vec<PostedWqe>>,
    /// One run in 2 to this power is kept.
    thinning: u32,
    /// The number of the current run, and the requests in it so far.
    run: u64,
    in_run: usize,
}

impl Observer for Recording {
    fn detail(&self) -> Detail {
        Detail::Wqes
    }

    fn observe(&mut self, event: Event<'_>, _: &View<'_>) {
        match event {
            Event::Posted(wqe) if wqe.is_valid && !wqe.is_privileged => {
                let thread = self.posters.get(&wqe.qp.0).copied().unwrap_or(0);
                self.samples.entry((wqe.uar.0, thread)).or_default().add(*wqe);
            }
            Event::Process(ProcessEvent::Annotation { header, .. })
                if header.kind == AnnotationKind::THREAD =>
            {
                self.posters.insert(header.number % MAX_QPS, header.arguments[0] % MAX_THREADS);
            }
            Event::CommandDone {
                opcode: Opcode::CREATE_KEY | Opcode::REPLACE_KEY,
                body,
                status: Status::OK,
                ..
            } => {
                if let Ok((mr, _)) = CreateKey::read_from_prefix(body)
                    && (self.mrs.len() < MAX_MRS || self.mrs.contains_key(&mr.key))
                {
                    self.mrs.insert(mr.key, mr);
                }
            }
            _ => {}
        }
    }
}

impl Sample {
    /// The requests that were kept, in order.
    pub(super) fn requests(&self) -> impl Iterator<Item = &PostedWqe> + Clone {
        self.runs.iter().flatten()
    }

    fn add(&mut self, request: PostedWqe) {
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
        self.total += 1;
        self.in_run += 1;
        if self.in_run >= if request.ends_batch { RUN_REQUESTS } else { 2 * RUN_REQUESTS } {
            self.run += 1;
            self.in_run = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use vhca_abi::ids::QpNumber;

    use super::*;

    #[test]
    fn a_long_sample_is_bounded_and_even_and_has_whole_batches() {
        let mut sample = Sample::default();
        for index in 0..1_000_000 {
            sample.add(PostedWqe {
                qp: QpNumber(index),
                ends_batch: index % 10 == 9,
                ..PostedWqe::default()
            });
        }
        let starts: Vec<_> = sample.runs.iter().map(|run| run[0].qp.0).collect();
        assert_eq!(starts, (0..31).map(|run| run * 32 * 1030).collect::<Vec<_>>());
        assert!(sample.runs.iter().all(|run| run.len() == 1030));
        assert_eq!(sample.total, 1_000_000);
    }
}
