//! `vhca list` and `vhca logs`: which clusters run, and what their nodes have printed.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
};

use anyhow::{Context, Result};
use serde::Serialize;
use vhca_diagnosis::printable;

use crate::{
    cache::Cache,
    named::ClusterFile,
    signals,
    stream::{Stream, print},
    table::table,
};

const MAX_LINE_BYTES: u64 = 1 << 16;

/// The field names are those of `vhca list --json`.
#[derive(Serialize)]
struct Listed {
    name: String,
    state: &'static str,
    pid: i32,
    nodes: Vec<String>,
    directory: Option<String>,
}

pub(super) fn list(cache: &Cache, as_json: bool) -> Result<()> {
    let mut clusters = Vec::new();
    for (name, record) in ClusterFile::running(cache)? {
        let directory = fs::read_link(format!("/proc/{}/cwd", record.keeper)).ok();
        let nodes = record.login.iter().flat_map(|login| login.nodes());
        clusters.push(Listed {
            name,
            state: if record.is_ready { "up" } else { "booting" },
            pid: record.keeper,
            nodes: nodes.map(|node| format!("node{node}")).collect(),
            directory: directory.map(|directory| directory.display().to_string()),
        });
    }
    if as_json {
        return print(&(serde_json::to_string_pretty(&clusters)? + "\n"));
    }
    let titles = ["name", "state", "pid", "nodes", "directory"].map(String::from);
    let rows = clusters.into_iter().map(|Listed { name, state, pid, nodes, directory }| {
        let directory = printable(&directory.unwrap_or_default());
        [name, state.into(), pid.to_string(), nodes.len().to_string(), directory]
    });
    print(&table(&[titles].into_iter().chain(rows).collect::<Vec<_>>()))
}

pub(super) fn logs(file: &ClusterFile, node: Option<u8>, follows: bool) -> Result<()> {
    let login = file.login()?;
    let mut console = BufReader::new(File::open(login.console(login.choose(node))?)?);
    let mut output = Stream::new(io::stdout());
    signals::wait_for(|| {
        let is_last = !follows || !file.is_kept()?;
        match copy_as_text(&mut console, &mut output) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(Some(())),
            copied => copied.map(|()| is_last.then_some(())).context("cannot print the console"),
        }
    })
}

/// A guest writes the console, so nothing is passed on that a terminal would act on.
fn copy_as_text(console: &mut impl BufRead, output: &mut impl Write) -> io::Result<()> {
    let mut line = Vec::new();
    while signals::check().is_ok() && console.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0
    {
        let is_command = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
        output.write_all(String::from_utf8_lossy(&line).replace(is_command, "").as_bytes())?;
        line.clear();
    }
    Ok(())
}
