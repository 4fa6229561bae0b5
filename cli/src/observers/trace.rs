//! `--trace`: the devices' steps, as text or for Perfetto.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::Result;
use vhca_server::Server;

use super::{
    Observer, Output, Sink, Writer, begin,
    follow::{Follower, Line, Request},
    perfetto::Perfetto,
    steps::{Step, Tracer},
};

/// Writes every step of `server`'s HCAs to each of `outputs`.
pub(crate) fn trace(server: &Server, outputs: Vec<Output>) -> Result<Observer> {
    let hcas: Vec<_> = server.stats().hcas.into_iter().map(|hca| hca.name).collect();
    let names: Vec<_> = outputs.iter().map(|output| output.path().display().to_string()).collect();
    let mut trace = Trace { hcas, ..Trace::default() };
    for output in outputs {
        if output.path().extension().is_some_and(|extension| extension == "json") {
            trace.perfetto_files.push(Perfetto::new(begin(output)?, &trace.hcas)?);
        } else {
            trace.text_files.push(begin(output)?);
        }
    }
    let (observer, sender) = Observer::start(trace, names.join(" or ").into())?;
    let start = Instant::now();
    server.inspect(|fabric| {
        fabric.trace(|hca| {
            let sender = sender.clone();
            Tracer::new(move |step| _ = sender.send(Some((start.elapsed(), hca, step))))
        })
    });
    Ok(observer)
}

#[derive(Default)]
struct Trace {
    hcas: Vec<String>,
    text_files: Vec<Writer>,
    perfetto_files: Vec<Perfetto>,
    follower: Follower,
}

impl Trace {
    fn write_ready(&mut self) -> io::Result<()> {
        for line in self.follower.ready.drain(..) {
            let Line { time, hca, qp, request, kind, text } = &line;
            let name = |Request { qp: (hca, qp), index, .. }| {
                format!("{}/{}#{index}", self.hcas[hca], qp.0)
            };
            let request = request.map(name);
            for file in &mut self.perfetto_files {
                file.write(&line, request.as_deref())?;
            }
            for file in &mut self.text_files {
                let seconds = time.as_secs_f64();
                let hca = &self.hcas[*hca];
                let qp = qp.map_or("-".into(), |qp| format!("qp{}", qp.0));
                let request = request.as_deref().unwrap_or("-");
                writeln!(file, "{seconds:.6} {hca} {qp:<5} {request:<14} {kind:<9} {text}")?;
            }
        }
        Ok(())
    }
}

impl Sink for Trace {
    type Item = (Duration, usize, Step);

    fn write(&mut self, (time, hca, step): Self::Item) -> io::Result<()> {
        self.follower.take(time, hca, &step);
        self.write_ready()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.follower.flush();
        self.write_ready()?;
        self.text_files.iter_mut().try_for_each(Writer::flush)?;
        self.perfetto_files.iter_mut().try_for_each(Perfetto::flush)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.perfetto_files.iter_mut().try_for_each(Perfetto::finish)
    }
}
