//! Running one of perftest's programs in a cluster, and reading its table.

use std::{ffi::OsString, time::Duration};

use anyhow::{Result, bail};
use serde::Serialize;
use vhca_abi::command::Identity;

use crate::cluster::Cluster;

/// This is far longer than the slowest measurement takes.
const TIMEOUT: Duration = Duration::from_secs(180);
/// perftest times the CPU's clock after a run. If a busy host spoils that, it prints 0 or "inf".
const ATTEMPTS: usize = 5;

/// The option without which perftest 25.01 takes an mlx5 card's part id to mean that it has mlx5dv.
pub(super) fn option_for(identity: &Identity) -> Option<&'static str> {
    identity.name.starts_with(b"mlx5").then_some("--no_ddp")
}

/// What to say if `command` fails, since perftest's own message does not name the cause.
pub(super) fn hint(identity: &Identity, command: &[OsString]) -> Option<String> {
    let line = command.join(" ".as_ref());
    let line = line.to_string_lossy();
    let is_test =
        |word: &str| word.contains("ib_") && (word.ends_with("_bw") || word.ends_with("_lat"));
    let option = option_for(identity).filter(|option| !line.contains(option))?;
    line.split_whitespace().any(is_test).then(|| {
        format!("if perftest has failed to query device capabilities, give it {option}: the HCA has no mlx5dv")
    })
}

/// A kind of measurement, which JSON names by its unit.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub(crate) enum Figure {
    /// A time in microseconds. For perftest, this is the median latency.
    #[serde(rename = "us")]
    Latency,
    /// The mean bandwidth.
    #[serde(rename = "MiB/s")]
    Bandwidth,
    /// Millions of messages a second.
    #[serde(rename = "M/s")]
    Rate,
}

/// The result of one run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reading {
    pub(crate) value: f64,
    /// For a latency, its 99th percentile.
    pub(crate) p99: Option<f64>,
}

impl Figure {
    /// The figure in the last row of a table.
    fn read(self, output: &str) -> Option<Reading> {
        let cell = |column| {
            let rows = output.lines().skip_while(|line| !line.contains("#bytes"));
            let cells = rows.filter_map(|row| row.split_whitespace().nth(column)?.parse().ok());
            cells.last().filter(|cell: &f64| cell.is_normal())
        };
        Some(match self {
            Self::Latency => Reading { value: cell(4)?, p99: cell(7) },
            Self::Bandwidth => Reading { value: cell(3)?, p99: None },
            Self::Rate => Reading { value: cell(4)?, p99: None },
        })
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Latency => "µs",
            Self::Bandwidth => "MiB/s",
            Self::Rate => "M/s",
        }
    }
}

/// Runs `program` as a client on node0 and as a server on `server`.
pub(crate) fn measure(
    cluster: &mut Cluster,
    server: &str,
    program: &str,
    figure: Figure,
) -> Result<Reading> {
    let mut output = String::new();
    for _ in 0..ATTEMPTS {
        // A virtual CPU has no frequency governor for perftest to worry about.
        output = cluster.capture(&format!("vhca-pair {server} {program} -F"), TIMEOUT)?;
        if let Some(value) = figure.read(&output) {
            return Ok(value);
        }
    }
    bail!("`{program}` gave no usable figure; the host may be too busy:\n{output}")
}

#[cfg(test)]
mod tests {
    use super::{Figure, Reading};

    #[test]
    fn figures_come_from_their_columns() {
        let bandwidth = " TX depth : 1 2 3\n #bytes #iterations BW peak BW average MsgRate\n 8  1000  0.00  9.50\t\t 1.25\n----\n";
        assert_eq!(Figure::Bandwidth.read(bandwidth), Some(Reading { value: 9.5, p99: None }));
        assert_eq!(Figure::Rate.read(bandwidth), Some(Reading { value: 1.25, p99: None }));
        let latency = " #bytes #iterations t_min t_max t_typical t_avg t_stdev 99% 99.9%\n 8 1000 1.0 90.0 2.5 3.0 0.4 7.5 80.0\n";
        assert_eq!(Figure::Latency.read(latency), Some(Reading { value: 2.5, p99: Some(7.5) }));
        assert_eq!(Figure::Latency.read(&latency.replace("2.5", "inf")), None);
        assert_eq!(Figure::Bandwidth.read(&bandwidth.replace("9.50", "0.00")), None);
        assert_eq!(Figure::Latency.read("1 2 3 4 5\nFailed to connect"), None);
    }
}
