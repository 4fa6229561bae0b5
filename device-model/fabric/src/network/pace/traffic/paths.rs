//! Asking the SA for each flow's path, as rdma_cm would.
//!
//! Routing engines such as lash and dfsssp are free of credit loops only if senders use the SL of the
//! PathRecord.

use std::time::Duration;

use vhca_abi::command::PortState;
use vhca_hca::{Env, PacketBatch, Time};
use vhca_management::{Mad, PathRecord, Port};

use super::{Sources, pattern::MAX_RECEIVERS};
use crate::{
    network::{
        Network,
        pace::{Event, NO_PATH, Pace},
    },
    topology::{Addressing, End},
};

/// An SA in an emulated guest keeps up with this many queries in each period.
const QUERIES: usize = 4;
const PERIOD: Duration = Duration::from_millis(10);
/// A query with no answer is repeated after this long, and its flow then begins with SL 0.
const SA_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Path {
    state: PathState,
    /// Whether the SA has yet to answer, since the manager last changed the fabric.
    is_stale: bool,
}

#[derive(Clone, Copy)]
enum PathState {
    /// The flow has this SL, and the SA is not asked.
    Fixed(u8),
    /// The SA has not answered. It was first asked at this time.
    Awaited(Option<Time>),
    /// The SA has this record, or no path.
    Answered(Option<PathRecord>),
}

impl Path {
    pub(super) fn new(service_level: Option<u8>, addressing: Addressing) -> Self {
        let fixed = service_level.or((addressing == Addressing::Preset).then_some(0));
        Self { state: fixed.map_or(PathState::Awaited(None), PathState::Fixed), is_stale: false }
    }

    /// Returns the record with which `sender` sends now, if it does.
    pub(super) fn record(&self, sender: &Port, clock: Time) -> Option<PathRecord> {
        let own = |service_level| PathRecord { pkey: sender.pkey(0), service_level };
        match self.state {
            PathState::Fixed(service_level) => Some(own(service_level)),
            PathState::Awaited(since) => (clock.since(since?) > SA_TIMEOUT).then(|| own(0)),
            PathState::Answered(record) => record,
        }
    }
}

impl Sources {
    /// Notes that a manager has set something, which may have changed any path.
    pub(crate) fn invalidate_paths(&mut self) {
        self.are_paths_stale = true;
    }

    /// Takes a MAD that has reached `port`, if it answers one of that port's queries.
    pub(crate) fn take_answer(&mut self, port: End, mad: &Mad) -> Option<()> {
        let (transaction, record) = mad.path_answer()?;
        let source = self
            .by_id
            .get_mut(&(transaction / MAX_RECEIVERS as u64))
            .filter(|it| it.port == port)?;
        let flow = source
            .flows
            .get_mut(transaction as usize % MAX_RECEIVERS)
            .filter(|flow| flow.path.is_stale)?;
        if record.is_none() && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("some {NO_PATH}");
        }
        flow.path = Path { state: PathState::Answered(record), is_stale: false };
        Some(())
    }

    /// Returns the number of flows for which the SA has no path.
    pub(in crate::network::pace) fn refused_flows(&self) -> usize {
        let flows = self.by_id.values().flat_map(|source| &source.flows);
        flows.filter(|flow| matches!(flow.path.state, PathState::Answered(None))).count()
    }

    /// Marks the paths as stale, and queues their queries. Every source's first flow comes first.
    fn review(&mut self, clock: Time) {
        self.are_paths_stale = false;
        self.reviewed_at = clock;
        for index in 0..MAX_RECEIVERS {
            for (&id, source) in &mut self.by_id {
                if let Some(flow) = source.flows.get_mut(index)
                    && !matches!(flow.path.state, PathState::Fixed(_))
                    && !std::mem::replace(&mut flow.path.is_stale, true)
                {
                    self.queries.push(clock, (id, index));
                }
            }
        }
    }
}

impl Pace {
    pub(super) fn begin_asking(&mut self, due: Time) {
        self.traffic.review(due);
        if !std::mem::replace(&mut self.traffic.is_asking, true) {
            self.events.push(due, Event::Ask);
        }
    }
}

impl Network {
    pub(in crate::network::pace) fn ask_for_paths(&mut self, envs: &[Env], now: Time) {
        let clock = self.pace.clock;
        let sources = &mut self.pace.traffic;
        if sources.are_paths_stale && clock.since(sources.reviewed_at) > SA_TIMEOUT / 4 {
            sources.review(clock);
        }
        let mut asked = 0;
        while asked < QUERIES
            && let Some((id, index)) = self.pace.traffic.queries.pop_due(clock)
        {
            asked += usize::from(self.ask_for_path(envs, now, id, index).is_some());
        }
        self.pace.traffic.is_asking = !self.pace.traffic.by_id.is_empty();
        if self.pace.traffic.is_asking {
            self.pace.schedule(PERIOD, Event::Ask);
        }
    }

    /// Returns `None` if no query was sent.
    fn ask_for_path(&mut self, envs: &[Env], now: Time, id: u64, index: usize) -> Option<()> {
        let clock = self.pace.clock;
        let from = self.pace.traffic.by_id.get(&id)?.port;
        let is_active = self.port(from).state == PortState::ACTIVE;
        let source = self.pace.traffic.by_id.get_mut(&id)?;
        let flow = source.flows.get_mut(index).filter(|flow| flow.path.is_stale)?;
        if let PathState::Awaited(since) = &mut flow.path.state
            && is_active
        {
            since.get_or_insert(clock);
        }
        let to = flow.to;
        self.pace.traffic.queries.push(clock + SA_TIMEOUT, (id, index));
        let transaction = id * MAX_RECEIVERS as u64 + index as u64;
        let (headers, mad) =
            self.port(from).path_query(self.port(to).gid(), transaction).filter(|_| is_active)?;
        self.record(from, || headers.encode(&mad.0), None);
        PacketBatch::with_one(headers, &mad.0, |batch| self.forward(envs, now, from, batch));
        Some(())
    }
}
