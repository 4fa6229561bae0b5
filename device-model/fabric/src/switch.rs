//! The switch: it forwards by destination LID.

use serde::Serialize;
use vhca_hca::Counter;
use vhca_wire::Headers;

/// What the switch counts.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SwitchCounters {
    /// Packets passed on to an HCA.
    pub forwarded: Counter,
    /// Packets dropped because no port has their LID.
    pub no_route: Counter,
}

pub(crate) struct Switch {
    /// The linear forwarding table: the way out for each LID, as the index of an HCA.
    table: Vec<Option<usize>>,
    pub(crate) counters: SwitchCounters,
}

impl Switch {
    /// A switch with the LIDs from 1 on its `ports` ports.
    pub(crate) fn new(ports: usize) -> Self {
        let table = std::iter::once(None).chain((0..ports).map(Some)).collect();
        Self { table, counters: SwitchCounters::default() }
    }

    #[inline]
    pub(crate) fn route(&self, headers: &Headers) -> Option<usize> {
        let port = self.table.get(usize::from(headers.lrh.destination.0)).copied().flatten();
        if port.is_some() { &self.counters.forwarded } else { &self.counters.no_route }.count();
        port
    }
}
