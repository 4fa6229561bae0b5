//! The device on several threads. A client needs a core too, so these workloads post long queues, and
//! then leave both cores to the device.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use vhca_abi::wqe::SendOpcode;
use vhca_hca::Config;
use vhca_server::{Engine, Threads};

use super::{
    client::{Client, Population},
    cores::Cores,
};
use crate::{driver::Sim, error::Error};

const DEPTH: usize = 8192;
/// With [`DEPTH`], this makes a run of small WRITEs last some milliseconds.
const QPS: usize = 32;
/// The bytes that each stream of large WRITEs moves in a run.
const RUN_BYTES: usize = 256 << 20;

/// Streams of WRITEs, each from one HCA to another, in sections that the caller chooses.
pub struct Streams {
    sim: Sim,
    clients: Vec<Client>,
    bytes: usize,
}

impl Streams {
    /// Connects a stream of WRITEs of `bytes` between each of `pairs`.
    pub fn new(config: Config, pairs: &[[usize; 2]], bytes: usize) -> Result<Self, Error> {
        let mut sim =
            Sim::new(pairs.as_flattened().iter().max().map_or(1, |last| last + 1), config)?;
        let buffer_bytes = bytes.max(Population::default().buffer_bytes);
        let active_qps = (RUN_BYTES / (DEPTH * bytes)).clamp(1, QPS);
        let population = Population { active_qps, buffer_bytes, ..Population::default() };
        let connect = |&pair: &[usize; 2]| Client::between(&mut sim, pair, DEPTH, population);
        let clients = pairs.iter().map(connect).collect::<Result<_, _>>()?;
        Ok(Self { sim, clients, bytes })
    }

    /// Returns the WRITEs a second of all streams, with each HCA on the first or the second core.
    pub fn rate(&mut self, cores: Cores, assignment: &[usize]) -> Result<f64, Error> {
        let writes = post(&mut self.clients, self.bytes)?;
        // The first quanta show the fabric which routes the sections need.
        self.sim.fabric.meter(true);
        (0..2).for_each(|_| _ = self.sim.step());
        let Self { sim, clients, .. } = self;
        let now = sim.now();
        let mut sections = sim.fabric.split(assignment);
        let (here, beside) = sections.split_at_mut(1);
        let is_done = AtomicBool::new(false);
        let run_here = || {
            let start = Instant::now();
            let outcome = complete(clients, || _ = here[0].poll(now, |_, _| {}, drop));
            is_done.store(true, Ordering::Relaxed);
            outcome.map(|()| start.elapsed())
        };
        let run_beside = || {
            while let [section] = beside
                && !is_done.load(Ordering::Relaxed)
            {
                section.poll(now, |_, _| {}, drop);
            }
        };
        let time = cores.side_by_side(run_here, run_beside);
        sim.fabric.join(now, sections);
        Ok(writes as f64 / time??.as_secs_f64())
    }

    /// Hands the streams to a real engine, which chooses the sections itself.
    pub fn on_engine(self, threads: Threads) -> Result<EngineStreams, Error> {
        let Self { sim, clients, bytes } = self;
        let engine = Engine::new(sim.fabric, threads, |_, _| {}).map_err(Error::host)?;
        Ok(EngineStreams { engine, clients, bytes })
    }
}

/// [`Streams`] on a real engine.
pub struct EngineStreams {
    /// The engine, which runs only during [`EngineStreams::rate`].
    pub engine: Engine,
    clients: Vec<Client>,
    bytes: usize,
}

impl EngineStreams {
    /// Returns the WRITEs a second of all streams in `duration`, after `warm_up`.
    pub fn rate(&mut self, warm_up: Duration, duration: Duration) -> Result<f64, Error> {
        const LOOK_EVERY: Duration = Duration::from_millis(2);
        const RUNS_POSTED: usize = 2;
        let Self { engine, clients, bytes } = self;
        let engine = &*engine;
        let mut work = || {
            let (start, count) = (Instant::now(), writes_per_qp(*bytes));
            let mut completions = Vec::new();
            for _ in 0..RUNS_POSTED {
                post(clients, *bytes)?;
            }
            let mut running: usize =
                clients.iter().map(|client| client.qps.len() * RUNS_POSTED).sum();
            while running > 0 {
                clients.iter().for_each(|client| client.wake(engine));
                thread::sleep(LOOK_EVERY);
                for client in clients.iter_mut() {
                    while let Some(qp) = client.poll()? {
                        completions.push(start.elapsed());
                        if start.elapsed() < warm_up + duration {
                            client.post(qp, SendOpcode::WRITE, *bytes, count)?;
                        } else {
                            running -= 1;
                        }
                    }
                }
            }
            completions.retain(|time| (warm_up..warm_up + duration).contains(time));
            Ok((completions.len() * count) as f64 / duration.as_secs_f64())
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || engine.run()).map_err(Error::host)?;
            let outcome = work();
            engine.stop();
            outcome
        })
    }
}

/// Two runs fit in a send queue.
fn writes_per_qp(bytes: usize) -> usize {
    (RUN_BYTES / bytes).clamp(1, DEPTH / 2)
}

/// Posts one run on every QP, and returns its WRITEs.
fn post(clients: &mut [Client], bytes: usize) -> Result<usize, Error> {
    let mut writes = 0;
    for client in clients {
        for qp in 0..client.qps.len() {
            client.post(qp, SendOpcode::WRITE, bytes, writes_per_qp(bytes))?;
            writes += writes_per_qp(bytes);
        }
    }
    Ok(writes)
}

/// Calls `pass` until every QP's run has completed.
fn complete(clients: &mut [Client], mut pass: impl FnMut()) -> Result<(), Error> {
    for client in clients {
        for _ in 0..client.qps.len() {
            while client.poll()?.is_none() {
                pass();
            }
        }
    }
    Ok(())
}
