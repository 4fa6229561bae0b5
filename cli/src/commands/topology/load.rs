//! The load on a running fabric's links.

use std::time::Duration;

use serde::Serialize;
use vhca_fabric::Survey;

/// What one port has sent. Under a pace, these are the figures of links at their full rate.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Load {
    pub(super) gbps: f64,
    /// The share of the link's rate.
    pub(super) load: f64,
    /// The share of the time in which the port had a packet, and could send none.
    pub(super) blocked: f64,
}

/// By link, and by its port.
pub(super) struct Loads(pub(super) Vec<[Load; 2]>);

impl Loads {
    pub(super) fn between(before: &Survey, after: &Survey, elapsed: Duration) -> Self {
        let paced = after.link_seconds.zip(before.link_seconds).map(|(end, start)| end - start);
        let seconds = paced.unwrap_or(elapsed.as_secs_f64()).max(f64::MIN_POSITIVE);
        let links = before.links.iter().zip(&after.links).map(|(old, new)| {
            [0, 1].map(|side| {
                let (old_port, port) = (&old.ports[side], &new.ports[side]);
                let gbps = 8e-9 * (port.bytes - old_port.bytes) as f64 / seconds;
                let blocked = (port.waited_seconds - old_port.waited_seconds) / seconds;
                Load { gbps, load: gbps / new.gbps, blocked }
            })
        });
        Self(links.collect())
    }
}
