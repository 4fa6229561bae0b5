//! A trace in the JSON of Chrome's trace events, which Perfetto opens.
//!
//! Each HCA is a process and each QP a thread. Arrows join the steps of a request, and a span of its
//! own reaches from its first to its last.

use std::{
    collections::{BTreeMap, HashSet},
    io::{self, Write},
    time::Duration,
};

use serde_json::{Value, json};

use super::{Writer, follow::Line};

/// A request's span is written once this many later ones have begun.
const MAX_OPEN: usize = 1 << 16;
/// A step is drawn up to the next, but no longer than this.
const LONGEST_STEP: Duration = Duration::from_micros(5);

struct Span {
    name: String,
    process: usize,
    times: [Duration; 2],
}

pub(super) struct Perfetto {
    file: Writer,
    separator: char,
    threads: HashSet<(usize, u32)>,
    spans: BTreeMap<u64, Span>,
    /// The latest step, whose length is not known yet.
    last: Option<(Duration, Value)>,
}

impl Perfetto {
    pub(super) fn new(file: Writer, hcas: &[String]) -> io::Result<Self> {
        let mut this = Self {
            file,
            separator: '[',
            threads: HashSet::new(),
            spans: BTreeMap::new(),
            last: None,
        };
        for (process, name) in (1..).zip(hcas) {
            this.put(&json!({ "ph": "M", "name": "process_name", "pid": process, "args": { "name": name } }))?;
        }
        Ok(this)
    }

    pub(super) fn write(&mut self, line: &Line, request: Option<&str>) -> io::Result<()> {
        self.end_step(line.time)?;
        // Perfetto wants no two processes to share a thread's number.
        let process = line.hca + 1;
        let qp = line.qp.map_or(0, |qp| qp.0.min(1 << 17) + 1);
        let thread = (process << 18) + qp as usize;
        if self.threads.insert((process, qp)) {
            let name = line.qp.map_or("device".into(), |qp| format!("QP {}", qp.0));
            self.put(&json!({ "ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": { "name": name } }))?;
        }
        let mut step = json!({
            "ph": "X", "cat": "step", "name": line.kind, "pid": process, "tid": thread,
            "ts": microseconds(line.time), "args": { "what": line.text, "request": request },
        });
        if let Some((own, name)) = line.request.zip(request) {
            step["bind_id"] = own.id.into();
            step["flow_in"] = self.spans.contains_key(&own.id).into();
            step["flow_out"] = true.into();
            let new = || Span { name: name.into(), process: own.qp.0 + 1, times: [line.time; 2] };
            self.spans.entry(own.id).or_insert_with(new).times[1] = line.time;
        }
        self.last = Some((line.time, step));
        self.close_spans(MAX_OPEN)
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.end_step(Duration::MAX)?;
        self.file.flush()
    }

    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.close_spans(0)?;
        self.file.write_all(b"\n]\n")?;
        self.file.flush()
    }

    fn end_step(&mut self, next: Duration) -> io::Result<()> {
        let Some((time, mut step)) = self.last.take() else { return Ok(()) };
        // Steps that touch could overlap by a rounding error.
        step["dur"] = microseconds(next.saturating_sub(time).min(LONGEST_STEP) * 7 / 8).into();
        self.put(&step)
    }

    fn close_spans(&mut self, keep: usize) -> io::Result<()> {
        while self.spans.len() > keep
            && let Some((id, Span { name, process, times })) = self.spans.pop_first()
        {
            for (phase, time) in ["b", "e"].into_iter().zip(times) {
                self.put(&json!({
                    "ph": phase, "cat": "request", "name": "requests", "id2": { "local": format!("{id:#x}") },
                    "pid": process, "tid": process << 18, "ts": microseconds(time), "args": { "request": name },
                }))?;
            }
        }
        Ok(())
    }

    fn put(&mut self, event: &Value) -> io::Result<()> {
        write!(self.file, "{}\n{event}", std::mem::replace(&mut self.separator, ','))
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}
