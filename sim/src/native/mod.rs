//! The native benchmark: the provider's queue layer on one core, and the real engine on another.
//!
//! Every workload runs over RC from one HCA to another, through a switch.

mod client;
mod cores;
mod threads;

use std::time::{Duration, Instant};

use vhca_abi::{memory::Access, wqe::SendOpcode};
use vhca_hca::Config;
use vhca_server::{Engine, Threads};

use self::client::{BATCH, Client, DEPTH};
pub use self::{
    client::Population,
    cores::{Cores, copy_rate},
    threads::{EngineStreams, Streams},
};
use crate::{driver::Sim, error::Error};

/// The size of a small message.
pub const SMALL: usize = 8;
/// The batches that a stream has in progress.
const WINDOW: usize = DEPTH / BATCH;

/// Two HCAs with their QPs, and an engine that runs during each measurement.
pub struct Bench {
    engine: Engine,
    client: Client,
    cores: Cores,
}

impl Bench {
    /// Makes and connects the objects.
    pub fn new(cores: Cores, config: Config, population: Population) -> Result<Self, Error> {
        let mut sim = Sim::new(2, config)?;
        let client = Client::new(&mut sim, population)?;
        Ok(Self {
            engine: Engine::new(sim.fabric, Threads::ONE, |_, _| {}).map_err(Error::host)?,
            client,
            cores,
        })
    }

    /// The small WRITEs a second, in batches of 16 that go to each active QP in turn.
    pub fn write_rate(&mut self, duration: Duration) -> Result<f64, Error> {
        self.stream(duration, SMALL, BATCH)
    }

    /// The bytes a second of WRITEs as large as the buffers.
    pub fn write_bandwidth(&mut self, duration: Duration) -> Result<f64, Error> {
        let bytes = self.client.buffer_bytes;
        Ok(bytes as f64 * self.stream(duration, bytes, 1)?)
    }

    /// The time of each small READ from post to completion. If there is a second active QP, it
    /// streams WRITEs as large as the buffers meanwhile.
    pub fn read_latencies(&mut self, duration: Duration) -> Result<Vec<Duration>, Error> {
        const READER: usize = 0;
        const WRITER: usize = 1;
        let bytes = self.client.buffer_bytes;
        let most_writes = if self.client.qps.len() > WRITER { 2 } else { 0 };
        // Filled now, so that no page fault falls into a measurement.
        let mut times = vec![Duration::MAX; duration.as_nanos() as usize / 100];
        self.run(|client, engine| {
            let start = Instant::now();
            let mut writes = 0;
            let mut count = 0;
            let mut posted = start;
            while posted < start + duration && count < times.len() {
                while writes < most_writes {
                    client.post(WRITER, SendOpcode::WRITE, bytes, 1)?;
                    writes += 1;
                }
                client.post(READER, SendOpcode::READ, SMALL, 1)?;
                client.wake(engine);
                while client.wait()? == WRITER {
                    writes -= 1;
                }
                let now = Instant::now();
                times[count] = now - std::mem::replace(&mut posted, now);
                count += 1;
            }
            times.truncate(count);
            (0..writes).try_for_each(|_| client.wait().map(drop))
        })?;
        Ok(times)
    }

    /// Keeps [`WINDOW`] batches of WRITEs in progress. Returns the WRITEs a second.
    fn stream(&mut self, duration: Duration, bytes: usize, batch: usize) -> Result<f64, Error> {
        self.run(|client, engine| {
            let start = Instant::now();
            let mut posted = 0;
            let mut qps = (0..client.qps.len()).cycle();
            while posted == 0 || start.elapsed() < duration {
                for qp in qps.by_ref().take(WINDOW) {
                    if posted >= WINDOW {
                        client.wait()?;
                    }
                    client.post(qp, SendOpcode::WRITE, bytes, batch)?;
                    client.wake(engine);
                    posted += 1;
                }
            }
            (0..WINDOW.min(posted)).try_for_each(|_| client.wait().map(drop))?;
            Ok((posted * batch) as f64 / start.elapsed().as_secs_f64())
        })
    }

    /// Does `work` while the engine runs.
    fn run<T>(
        &mut self,
        work: impl FnOnce(&mut Client, &Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { engine, client, cores } = self;
        let work = || {
            let outcome = work(client, engine);
            engine.stop();
            outcome
        };
        cores.side_by_side(work, || engine.run())?
    }
}

/// Small WRITEs in batches of 16, with the device on the caller's thread, so that what it does can
/// be counted.
pub struct Lockstep {
    sim: Sim,
    client: Client,
}

impl Lockstep {
    /// The function in which the device does all of its work, as a pattern for callgrind.
    pub const DEVICE_FUNCTION: &str = "*::pass_of_the_device";

    /// Makes the objects, and warms the caches.
    pub fn new(config: Config) -> Result<Self, Error> {
        let mut sim = Sim::new(2, config)?;
        let mut client = Client::new(&mut sim, Population::default())?;
        client.post(0, SendOpcode::WRITE, SMALL, BATCH)?;
        sim.settle();
        client.wait()?;
        Ok(Self { sim, client })
    }

    /// Completes `batches` batches, one at a time. Returns the WRITEs in them.
    pub fn run(&mut self, batches: usize) -> Result<usize, Error> {
        for _ in 0..batches {
            self.client.post(0, SendOpcode::WRITE, SMALL, BATCH)?;
            while self.client.poll()?.is_none() {
                pass_of_the_device(&mut self.sim);
            }
        }
        Ok(batches * BATCH)
    }
}

#[inline(never)]
fn pass_of_the_device(sim: &mut Sim) {
    sim.pass();
}

/// The time to describe `bytes` of scattered pages to the device, and to give them an mkey.
pub fn registration_time(config: Config, bytes: usize) -> Result<Duration, Error> {
    let mut sim = Sim::new(2, config)?;
    let context = sim.open(0)?;
    let start = Instant::now();
    sim.register(&context, bytes, 0, Access::ALL)?;
    Ok(start.elapsed())
}
