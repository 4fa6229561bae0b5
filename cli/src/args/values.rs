//! The parsers of options' values.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use vhca_fabric::Dispersion;

use super::Nodes;

const MIN_MEMORY_MIB: u64 = 256;

pub(super) fn dispersion_parser() -> impl TypedValueParser<Value = Dispersion> {
    PossibleValuesParser::new(["round-robin", "queue-length"]).map(|name| {
        if name == "round-robin" { Dispersion::RoundRobin } else { Dispersion::QueueLength }
    })
}

/// Keeps out what apt would take for an option, a pattern or a request to remove.
pub(super) fn parse_package(name: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = name.starts_with(is_plain)
        && !name.ends_with('-')
        && name.chars().all(|c| is_plain(c) || "+-.".contains(c));
    is_name.then(|| name.into()).ok_or(
        "expected mpi, storage, debug, driver, kernel or the name of a Debian package".into(),
    )
}

/// Reads a size into MiB. As in QEMU, the units are binary however they are spelt.
pub(super) fn parse_memory(text: &str) -> Result<u64, String> {
    let lower = text.to_ascii_lowercase();
    let stem = lower.trim_end_matches('b').trim_end_matches('i');
    let size = stem
        .ends_with(['k', 'm', 'g', 't'])
        .then(|| format!("{stem}ib").parse::<bytesize::ByteSize>().ok());
    match size.flatten().map(|size| size.as_u64() >> 20) {
        None => Err("give a number and a unit, such as 512M or 4G".into()),
        Some(..MIN_MEMORY_MIB) => Err(format!("a node needs at least {MIN_MEMORY_MIB}M")),
        Some(mib) => Ok(mib),
    }
}

/// Reads a factor such as 0.001, 1e-3 or 1/1000.
pub(super) fn parse_pace(text: &str) -> Result<f64, String> {
    let (dividend, divisor) = text.split_once('/').unwrap_or((text, "1"));
    let factor =
        dividend.trim().parse::<f64>().and_then(|it| Ok(it / divisor.trim().parse::<f64>()?));
    let factor = factor.ok().filter(|factor| (1e-9..=1.0).contains(factor));
    factor.ok_or("expected a factor from 1e-9 to 1, such as 0.001 or 1/1000".into())
}

/// Reads a time. A bare number is seconds.
pub(super) fn parse_time(text: &str) -> Result<Duration, String> {
    let time =
        humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    time.ok()
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "give a time above zero, such as 90s or 10m".into())
}

pub(super) fn parse_number(text: &str) -> Result<u32, String> {
    let number = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16));
    number.map_err(|_| "expected a number, such as 17 or 0x11".into())
}

pub(super) fn parse_assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as cores=4")?;
    Ok((key.trim().into(), value.trim().into()))
}

pub(super) fn parse_node(text: &str) -> Result<u8, String> {
    let number = text.strip_prefix("node").unwrap_or(text).parse();
    number.map_err(|_| {
        "nodes are called node0, node1, and so on; a command comes after the node, or after --"
            .into()
    })
}

pub(super) fn parse_logged_node(text: &str) -> Result<u8, String> {
    parse_node(text).map_err(|_| "nodes are called node0, node1, and so on".into())
}

pub(super) fn parse_nodes(text: &str) -> Result<Nodes, String> {
    let one = || parse_logged_node(text).map_err(|problem| problem + "; `all` stands for each");
    if text == "all" { Ok(Nodes::All) } else { one().map(Nodes::One) }
}

pub(super) fn parse_listed_node(text: &str) -> Result<u8, String> {
    parse_node(text.trim()).map_err(|_| "expected the numbers of nodes, such as 1 or 1,2".into())
}

pub(super) fn parse_name(text: &str) -> Result<String, String> {
    let plain = (1..=64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if plain {
        Ok(text.into())
    } else {
        Err("use up to 64 letters, digits, dashes and underscores".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_every_spelling() {
        for text in ["2G", "2g", "2GB", "2GiB", "2048M", "2 GiB"] {
            assert_eq!(parse_memory(text), Ok(2048), "{text}");
        }
        assert_eq!(parse_memory("1.5G"), Ok(1536));
        for text in ["", "2", "2048", "G", "-1G", "64M", "2X"] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_bare_time_is_seconds() {
        assert_eq!(parse_time("90"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_time("2m"), Ok(Duration::from_secs(120)));
        for text in ["", "0", "-5", "soon"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
