//! The socket by which `vhca top`, `topology`, `inspect` and `fault` reach a running fabric.
//!
//! Each request and each answer is a line of JSON. Both ends are vhca, so the format can change.

pub(crate) mod faults;
pub(crate) mod sample;

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use vhca_fabric::{Fabric, Query, Report, Stats, Survey};
use vhca_hca::QpCounters;
use vhca_server::Server;

use self::{faults::Change, sample::Sample};
use crate::{diagnosis::to_json, power::Power};

const MAX_REQUEST_BYTES: u64 = 1 << 20;
const OTHER_VERSION: &str = "the cluster was started by another version of vhca";

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// The HCAs keep per-QP counters from the first such request until the connection ends.
    Sample,
    Hosts,
    Counters,
    Survey,
    Findings,
    Waits {
        hca: Option<String>,
    },
    Inspect {
        hca: Option<String>,
        query: Query,
    },
    Reports {
        hca: Option<String>,
        breaches: bool,
    },
    Faults(Change),
    NodesAreBack,
}

type Answer = Result<Value, String>;

/// What a client reads as a [`Value`].
#[derive(Serialize)]
#[serde(untagged)]
enum Reply {
    /// As a `Value`, the counters of many QPs would take tens of MiB, under the fabric's lock.
    Counters(Stats),
    Survey(Survey),
    Other(Value),
}

/// Answers clients for as long as the process lives.
pub(crate) fn serve(server: Server, power: Power, listener: UnixListener) -> Result<()> {
    // `--stats` needs the per-QP counters too, so it counts as a sampler that never leaves.
    let has_qp_counters = server.inspect(|fabric| {
        fabric.envs().iter().any(|env| env.with_observer(|_: &QpCounters| ()).is_some())
    });
    let samplers = Arc::new(AtomicUsize::new(has_qp_counters.into()));
    let accept = move || {
        for stream in listener.incoming() {
            // A lack of descriptors passes when another client ends.
            let Ok(stream) = stream else {
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let mut session = Session {
                server: server.clone(),
                power: power.clone(),
                samplers: Arc::clone(&samplers),
                is_sampling: false,
            };
            thread::Builder::new().spawn(move || session.run(&stream)).ok();
        }
    };
    thread::Builder::new().name("vhca-control".into()).spawn(accept)?;
    Ok(())
}

struct Session {
    server: Server,
    power: Power,
    samplers: Arc<AtomicUsize>,
    is_sampling: bool,
}

impl Session {
    fn run(&mut self, mut stream: &UnixStream) -> Result<()> {
        let mut requests = BufReader::new(stream);
        let mut line = String::new();
        while (&mut requests).take(MAX_REQUEST_BYTES).read_line(&mut line)? > 0 {
            let request = serde_json::from_str(&std::mem::take(&mut line));
            let answer =
                request.map_err(|_| OTHER_VERSION.into()).and_then(|request| self.answer(request));
            stream.write_all((serde_json::to_string(&answer)? + "\n").as_bytes())?;
        }
        Ok(())
    }

    fn answer(&mut self, request: Request) -> Result<Reply, String> {
        self.server.clone().update(|fabric, now| {
            let answer = match request {
                Request::Sample => {
                    if !std::mem::replace(&mut self.is_sampling, true)
                        && self.samplers.fetch_add(1, Ordering::Relaxed) == 0
                    {
                        fabric.envs().iter_mut().for_each(|env| env.attach(QpCounters::default()));
                    }
                    Ok(json!(Sample::take(fabric, now)))
                }
                Request::Hosts => Ok(json!(fabric.hosts())),
                Request::Counters => return Ok(Reply::Counters(fabric.stats())),
                Request::Survey => return Ok(Reply::Survey(fabric.survey())),
                Request::Findings => {
                    to_json(fabric).ok_or("the cluster runs without --check".into())
                }
                Request::Waits { hca } => {
                    let waits = fabric.waits(now);
                    of_hca(fabric, hca.as_deref(), &waits)
                }
                Request::Inspect { hca, query } => fabric.inspect(hca.as_deref(), query),
                Request::Reports { hca, breaches } => {
                    fabric.audit(now);
                    let reports = fabric.reports();
                    match breaches {
                        true => of_hca(fabric, hca.as_deref(), &reports.breaches),
                        false => of_hca(fabric, hca.as_deref(), &reports.errors),
                    }
                }
                Request::Faults(change) => {
                    change.apply(fabric, now).map(|it| json!(it)).map_err(|error| error.to_string())
                }
                Request::NodesAreBack => Ok(json!(self.power.are_all_back())),
            };
            answer.map(Reply::Other)
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.server.inspect(|fabric| {
            if self.is_sampling && self.samplers.fetch_sub(1, Ordering::Relaxed) == 1 {
                fabric.envs().iter_mut().for_each(|env| _ = env.detach::<QpCounters>());
            }
        });
    }
}

/// Keeps the reports of the HCA with this name, which must exist, or all.
fn of_hca<'r>(
    fabric: &Fabric,
    hca: Option<&str>,
    reports: impl IntoIterator<Item = &'r Report>,
) -> Answer {
    hca.iter().try_for_each(|hca| fabric.inspect(Some(hca), Query::Device).map(drop))?;
    let reports = reports.into_iter().filter(|report| hca.is_none_or(|hca| hca == report.hca));
    Ok(json!(reports.collect::<Vec<_>>()))
}

/// A connection to a running fabric.
pub(crate) struct Client(BufReader<UnixStream>);

impl Client {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    /// The inner error is the fabric's refusal.
    pub(crate) fn try_ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
    ) -> Result<Result<T, String>> {
        const ENDED: &str = "the cluster has ended";
        let mut line = serde_json::to_string(request)? + "\n";
        self.0.get_ref().write_all(std::mem::take(&mut line).as_bytes()).context(ENDED)?;
        ensure!(self.0.read_line(&mut line).context(ENDED)? > 0, ENDED);
        match serde_json::from_str(&line)? {
            Err(refusal) if refusal == OTHER_VERSION => Err(anyhow!(OTHER_VERSION)),
            answer => Ok(answer),
        }
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.try_ask(request)?.map_err(|refusal| anyhow!(refusal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(refusal: &str) -> Result<Result<(), String>> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        writeln!(theirs, "{}", serde_json::json!({"Err": refusal})).unwrap();
        Client::new(ours).try_ask(&Request::Sample)
    }

    #[test]
    fn another_version_is_a_failure_and_no_refusal() {
        assert_eq!(answered(OTHER_VERSION).unwrap_err().to_string(), OTHER_VERSION);
        assert_eq!(answered("there is no such QP").unwrap(), Err("there is no such QP".into()));
    }
}
