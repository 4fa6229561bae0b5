//! Setting a model up for a workload: its MRs, cores, QPs and locks.

use std::{cell::Cell, rc::Rc};

use vhca_abi::{limits::GRH_BYTES, memory::Access, qp::QpState, queue::QpCapacity, wqe::Sge};
use vhca_sim::QpHandle;

use super::{
    Duty, Model, Resource,
    player::{Progress, Queue, RECEIVES, Runner, Sink},
    spin_lock::SpinLock,
    workload::{MrSpec, Workload},
};
use crate::Error;

/// The device reads software's count each time that it has gone round a CQ.
const LEAST_CQ_ENTRIES: u32 = 256;

impl Model {
    fn spin_lock(&self, node: usize, resource: Resource) -> Rc<SpinLock> {
        SpinLock::new(self.world.server(&self.world.nics[node], resource))
    }

    /// Has QPs of one node ring under one lock.
    fn share_uar(&self, qps: &[QpHandle]) {
        let lock = self.spin_lock(qps[0].node, Resource::UarLock);
        let mut routes = self.world.nics[qps[0].node].routes.borrow_mut();
        for qp in qps {
            routes[qp.number.0 as usize]
                .iter_mut()
                .for_each(|route| route.uar = Some(lock.clone()));
        }
    }
}

impl MrSpec {
    /// Registers the MR, and returns an SGE for its start.
    fn register(&self, model: &Model) -> Result<Sge, Error> {
        let context = &model.world.nics[self.node].context;
        let mut sim = model.sim();
        Ok(match self.page_shift {
            Some(page_shift) => sim.register_scratch(context, self.bytes, page_shift)?,
            None => sim.register_on_device(context, 0, self.bytes as usize, Access::ALL)?.sge(0, 0),
        })
    }
}

impl Workload {
    pub(super) fn build(&self) -> Result<(Model, Vec<Runner>), Error> {
        let mut model = Model::new(&self.cards)?;
        let needs = self.needs();
        let mrs: Rc<[_]> =
            self.mrs.iter().map(|mr| mr.register(&model)).collect::<Result<_, _>>()?;
        let mut sinks = Vec::new();
        for node in 0..self.cards.len() {
            let own = needs.iter().zip(&self.qps).filter(|(_, qp)| qp.node == node);
            let room =
                GRH_BYTES + own.filter_map(|(need, _)| need.longest_receive).max().unwrap_or(0);
            let room = model.scratch(node, room)?;
            let core = model.core(node, 4 * RECEIVES, Duty::Unseen)?;
            sinks.push(Sink { core, receivers: Vec::new(), room });
        }
        let mut cores = Vec::new();
        let mut progress = Progress::default();
        for thread in &self.threads {
            let longest = thread.batches().map(<[_]>::len).max().unwrap_or(0) as u32;
            let entries = thread.window.max(longest + 1).max(LEAST_CQ_ENTRIES);
            let core = model.core(thread.node, entries, Duty::Polls)?;
            progress.threads.push((Cell::new(0), core.inbox.clone()));
            cores.push(core);
        }

        let mut handles = Vec::new();
        let mut pollers = Vec::new();
        let posters = self.posters();
        for (index, (qp, need)) in self.qps.iter().zip(&needs).enumerate() {
            let sink = &mut sinks[qp.node];
            let depth = qp.depth.max(need.longest_batch);
            let capacity = QpCapacity {
                send_wqes: if posters[index].is_empty() { 1 } else { depth },
                recv_wqes: need.longest_receive.map_or(1, |_| RECEIVES),
                inline: need.inline,
                ..QpCapacity::default()
            };
            let is_shared = posters[index].len() > 1;
            let mut poller = is_shared
                .then(|| model.core(qp.node, depth.max(LEAST_CQ_ENTRIES), Duty::Polls))
                .transpose()?;
            let (core, receiving) = match (&mut poller, posters[index].first()) {
                (Some(poller), _) => (poller, Some(&mut sink.core)),
                (None, Some(&thread)) => (&mut cores[thread], Some(&mut sink.core)),
                (None, None) => (&mut sink.core, None),
            };
            let end = model.qp_with(qp.transport, capacity, core, receiving, None)?;
            handles.push(QpHandle::from(&end));
            pollers.extend(poller);
            if !posters[index].is_empty() {
                let lock = is_shared.then(|| model.spin_lock(qp.node, Resource::QpLock));
                progress
                    .queues
                    .insert(index, Queue::new(end.send, depth, need.longest_batch, lock));
            }
            sink.receivers.extend(need.longest_receive.map(|_| end.recv));
        }
        for (qp, &handle) in self.qps.iter().zip(&handles) {
            let mut settings = model.settings(qp.node);
            settings.0.mtu = qp.mtu.unwrap_or(settings.0.mtu);
            settings.0.requester_reads =
                qp.reads.unwrap_or(u8::MAX).clamp(1, settings.0.requester_reads);
            model.sim().connect(handle, handles[qp.peer], settings, QpState::RTS)?;
        }
        for qps in self.contended_uars() {
            model.share_uar(&qps.iter().map(|&qp| handles[qp]).collect::<Vec<_>>());
        }
        let (handles, progress) = (Rc::<[_]>::from(handles), Rc::new(progress));
        let runners =
            cores.into_iter().zip(&self.threads).enumerate().map(|(index, (core, thread))| {
                Runner {
                    core,
                    thread: Rc::new(thread.clone()),
                    mrs: mrs.clone(),
                    handles: handles.clone(),
                    index,
                    progress: progress.clone(),
                }
            });
        let runners = runners.collect();
        pollers.into_iter().for_each(|core| model.spawn(progress.clone().poll(core)));
        sinks.into_iter().for_each(|sink| model.spawn(sink.run()));
        Ok((model, runners))
    }

    /// What the threads ask of each QP.
    fn needs(&self) -> Vec<Need> {
        let mut needs = vec![Need::default(); self.qps.len()];
        for thread in &self.threads {
            for (request, batch) in
                thread.batches().flat_map(|batch| batch.iter().zip(std::iter::repeat(batch.len())))
            {
                let need = &mut needs[request.qp];
                need.longest_batch = need.longest_batch.max(batch as u32);
                need.inline = need.inline.max(if request.is_inline { request.length } else { 0 });
                let longest = &mut needs[request.peer].longest_receive;
                *longest = (*longest).max(request.needs_receive().then_some(request.length));
            }
        }
        needs
    }
}

#[derive(Clone, Copy, Default)]
struct Need {
    longest_batch: u32,
    inline: u32,
    longest_receive: Option<u32>,
}
