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
    let open = |output: Output| {
        let is_json = output.path().extension().is_some_and(|extension| extension == "json");
        let file = begin(output)?;
        Ok(if is_json {
            Format::Perfetto(Box::new(Perfetto::new(file, &hcas)?))
        } else {
            Format::Text(file)
        })
    };
    let formats = outputs.into_iter().map(open).collect::<Result<_>>()?;
    let (observer, sender) = Observer::start(
        Trace { hcas, formats, follower: Follower::default() },
        names.join(" or ").into(),
    )?;
    let start = Instant::now();
    server.inspect(|fabric| {
        fabric.trace(|hca| {
            let sender = sender.clone();
            Tracer::new(move |step| _ = sender.send(Some((start.elapsed(), hca, step))))
        })
    });
    Ok(observer)
}

enum Format {
    Text(Writer),
    Perfetto(Box<Perfetto>),
}

struct Trace {
    hcas: Vec<String>,
    formats: Vec<Format>,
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
            for format in &mut self.formats {
                match format {
                    Format::Perfetto(file) => file.write(&line, request.as_deref())?,
                    Format::Text(file) => {
                        let qp = qp.map_or("-".into(), |qp| format!("qp{}", qp.0));
                        let request = request.as_deref().unwrap_or("-");
                        writeln!(
                            file,
                            "{:.6} {} {qp:<5} {request:<14} {kind:<9} {text}",
                            time.as_secs_f64(),
                            self.hcas[*hca]
                        )?;
                    }
                }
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
        self.formats.iter_mut().try_for_each(|format| match format {
            Format::Text(file) => file.flush(),
            Format::Perfetto(file) => file.flush(),
        })
    }

    fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.formats.iter_mut().try_for_each(|format| match format {
            Format::Text(_) => Ok(()),
            Format::Perfetto(file) => file.finish(),
        })
    }
}
