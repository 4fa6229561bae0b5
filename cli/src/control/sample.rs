//! The counters that `vhca top` asks for.

use serde::{Deserialize, Serialize};
use vhca_fabric::Fabric;
use vhca_hca::{Activity, Env, QpCounters, Time};

const SHOWN_ERRORS: usize = 3;

/// Counts for each row of a table, in the order of its columns.
pub(crate) type Rows = Vec<(String, Vec<u64>)>;

/// The counters of a fabric at one moment.
#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Sample {
    pub(crate) nanoseconds: u64,
    pub(crate) ports: Rows,
    pub(crate) qps: Rows,
    /// The hits and the misses of each cache.
    pub(crate) caches: Rows,
    pub(crate) errors: Rows,
    pub(crate) latest: Vec<String>,
}

impl Sample {
    pub(crate) fn take(fabric: &mut Fabric, now: Time) -> Self {
        let mut sample = Self { nanoseconds: now.nanoseconds(), ..Self::default() };
        for index in 0..fabric.envs().len() {
            let (hca, env) = fabric.slot(index);
            let (node, name) = (hca.node(), &hca.node().name);
            for number in 1..=node.port_count() {
                let port = &node.port(number).counters;
                let state = match node.port(number).state.name().unwrap_or_default() {
                    "ACTIVE" => String::new(),
                    state => format!(" ({state})"),
                };
                let counts = vec![
                    port.sent_packets,
                    4 * port.sent_words,
                    port.received_packets,
                    4 * port.received_words,
                ];
                sample.ports.push((format!("{name}:{number}{state}"), counts));
            }
            sample.add_device(name, env);
        }
        let errors = &fabric.reports().errors;
        let latest = errors.range(errors.len().saturating_sub(SHOWN_ERRORS)..);
        sample.latest = latest.map(|report| format!("{}: {report}", report.hca)).collect();
        sample
    }

    fn add_device(&mut self, name: &str, env: &Env) {
        let counters = env.counters();
        let (port, transport, errors) = (&counters.port, &counters.transport, &counters.errors);
        let traffic =
            [&port.packets_sent, &port.bytes_sent, &port.packets_received, &port.bytes_received];
        self.ports.push((format!("{name} with loopback"), traffic.map(|count| count.get()).into()));
        let caches =
            counters.caches.by_name().flat_map(|(_, cache)| [cache.hits.get(), cache.misses.get()]);
        self.caches.push((name.into(), caches.collect()));
        let errors = [
            &transport.resent_packets,
            &transport.timeouts,
            &transport.naks_received,
            &transport.rnr_naks_received,
            &errors.failed_wqes,
            &errors.flushed_wqes,
            &errors.commands,
            &errors.faults,
        ];
        self.errors.push((name.into(), errors.map(|count| count.get()).into()));
        for (qp, Activity { doorbells, dma, caches }) in
            env.with_observer(|all: &QpCounters| all.by_qp.clone()).unwrap_or_default()
        {
            let counts = vec![
                doorbells.send.get() + doorbells.push.get(),
                dma.payload.read_bytes.get(),
                dma.cqe.writes.get(),
                dma.payload.write_bytes.get(),
                caches.by_name().map(|(_, cache)| cache.misses.get()).sum(),
            ];
            self.qps.push((format!("{name} QP {qp}"), counts));
        }
    }
}
