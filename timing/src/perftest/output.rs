//! perftest's output: reading it as people paste it, and writing it.

use std::fmt::Write;

use vhca_profile::Profile;
use vhca_wire::Mtu;

use super::{Kind, MAX_BYTES, MAX_QPS, Test, Verb};
use crate::Error;

/// The longest output.
pub const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_ROWS: usize = 1000;
const VERBS: [(&str, Verb); 4] = [
    ("RDMA_Write", Verb::Write),
    ("RDMA_Read", Verb::Read),
    ("Send", Verb::Send),
    ("Atomic", Verb::Atomic),
];
const MIB: f64 = 1_048_576.0;
/// The bytes a second in each unit of bandwidth. Older releases print MB/sec for MiB/sec.
const UNITS: [(&str, f64); 3] = [("[Gb/sec]", 1.25e8), ("[MiB/sec]", MIB), ("[MB/sec]", MIB)];

/// One row of results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    /// The test that printed it.
    pub test: Test,
    /// The size of the messages.
    pub bytes: u32,
    /// The figure, in the unit of the test's [`Kind`].
    pub value: f64,
}

/// What is wrong with an output.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct OutputError {
    line: usize,
    problem: String,
}

/// A table of results, as its heading describes it.
struct Table {
    columns: usize,
    /// The column of the typical latency, or of the mean bandwidth.
    figure: usize,
    /// The bytes a second in the unit of bandwidth.
    unit: f64,
    /// The columns of the least and the greatest latency, if there are any.
    bounds: Option<(usize, usize)>,
    rows: usize,
}

/// The test whose output is being read.
struct Section {
    test: Test,
    title_line: usize,
    has_mtu: bool,
    table: Option<Table>,
    /// Whether the rule under the table has come. Only the next title counts after that.
    has_ended: bool,
    /// The first line after the heading that is no row and no warning, such as a prompt. No row may follow it.
    stray: Option<usize>,
}

/// Reads the output of any number of tests. Prompts, warnings and the marks of quotation are passed over.
pub fn parse(bytes: &[u8]) -> Result<Vec<Reading>, OutputError> {
    let error = |line, problem: &str| OutputError { line, problem: problem.into() };
    let line_of = |at: usize| 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
    if bytes.len() > MAX_OUTPUT_BYTES {
        return Err(error(line_of(MAX_OUTPUT_BYTES), "the output goes on past the limit of 1 MiB"));
    }
    let text = str::from_utf8(bytes).map_err(|bad| {
        error(line_of(bad.valid_up_to()), "this is not UTF-8; save the file as that")
    })?;
    if let Some(at) = text.find('\0') {
        return Err(error(line_of(at), "this is not UTF-8; save the file as that"));
    }
    let mut readings = Vec::new();
    let mut section = None::<Section>;
    let text = text.replace("\r\n", "\n");
    let mut last = 1;
    for (line, text) in (1..).zip(text.split_terminator(['\n', '\r'])) {
        last = line;
        let text =
            text.trim_start_matches(|c: char| c.is_whitespace() || matches!(c, '>' | '\u{feff}'));
        let words: Vec<_> = text.split_whitespace().collect();
        if let Some(test) = title(&words) {
            section.iter().try_for_each(|section| section.finish(line))?;
            section = Some(Section {
                test,
                title_line: line,
                has_mtu: false,
                table: None,
                has_ended: false,
                stray: None,
            });
        } else if section.as_ref().is_some_and(|it| it.table.is_some()) && is_part_of_banner(&words)
        {
            return Err(error(
                line,
                "another test has begun by this line, and its title is missing, garbled or cut short",
            ));
        } else if let Some(section) = section.as_mut().filter(|section| !section.has_ended) {
            if let Some(stray) = section.stray.filter(|_| is_row(&words)) {
                return Err(error(stray, "this line is within a table, and is no row of it"));
            }
            readings.extend(
                section.take(line, &words).map_err(|problem| OutputError { line, problem })?,
            );
        } else if has_only_figures(&words) && section.is_some() {
            return Err(error(line, "this row comes after the end of its table"));
        } else if is_heading(&words) {
            return Err(error(
                line,
                "no title, such as `RDMA_Write BW Test`, comes before this table; paste the whole output",
            ));
        }
        if readings.len() > MAX_ROWS {
            return Err(error(line, "the output goes on past the limit of 1,000 rows"));
        }
    }
    section
        .ok_or_else(|| error(last, "the text ends with no perftest output in it"))?
        .finish(last)?;
    Ok(readings)
}

fn title(words: &[&str]) -> Option<Test> {
    let &[first, ref middle @ .., measure, "Test"] = words else { return None };
    let (_, verb) =
        VERBS.into_iter().find(|(name, _)| first.strip_suffix("_imm").unwrap_or(first) == *name)?;
    let kind = match measure {
        "Latency" => Kind::Latency,
        "BW" if middle.contains(&"Bidirectional") => Kind::Bidirectional,
        "BW" => Kind::Bandwidth,
        _ => return None,
    };
    Some(Test::new(verb, kind))
}

fn is_heading(words: &[&str]) -> bool {
    words.first().is_some_and(|word| word.trim_start_matches('#') == "bytes") && words.len() > 1
}

fn is_rule(words: &[&str]) -> bool {
    matches!(words, [word] if word.len() > 8 && word.bytes().all(|byte| byte == b'-'))
}

/// Whether a line belongs before a table.
fn is_part_of_banner(words: &[&str]) -> bool {
    is_heading(words)
        || matches!(words, ["Dual-port" | "Mtu", ..] | ["Connection", "type", ..])
        || matches!(words, [_, "BW" | "Latency", end] if "Test".starts_with(end))
        || words.first().is_some_and(|word| word.starts_with("RDMA_") && !word.contains('='))
}

impl Section {
    /// Takes a line that is no title.
    fn take(&mut self, line: usize, words: &[&str]) -> Result<Option<Reading>, String> {
        if is_heading(words) {
            if !self.has_mtu {
                return Err(
                    "no line with `Mtu` comes before this table; paste the whole output".into()
                );
            }
            self.table = Some(Table::of(words, self.test.kind)?);
            return Ok(None);
        }
        match &mut self.table {
            None => self.take_options(&words.join(" ")).map(|()| None),
            Some(table) if is_row(words) => table.row(words, self.test).map(Some),
            Some(_) if matches!(words, ["Completion", "with", "error", ..] | ["Failed", ..]) => {
                Err("perftest has failed here; leave this test out".into())
            }
            Some(table) => {
                self.has_ended = is_rule(words) && table.rows > 0;
                let is_warning = words
                    .iter()
                    .any(|word| *word == "CPU" || word.to_lowercase().starts_with("warning"));
                let is_harmless = is_warning || is_rule(words) || words.is_empty();
                self.stray = self.stray.or((!is_harmless).then_some(line));
                Ok(None)
            }
        }
    }

    /// Takes a line of the banner, which has one or two options.
    fn take_options(&mut self, line: &str) -> Result<(), String> {
        let value = |name: &str| {
            let (_, rest) = line.split_once(name)?;
            rest.trim_start()
                .strip_prefix(':')
                .map(|rest| rest.split_whitespace().next().unwrap_or(""))
        };
        let number = |name: &str, least: u32, most: u32| {
            let parse = |text: &str| {
                let number = text
                    .trim_end_matches(['[', 'B', ']'])
                    .parse()
                    .ok()
                    .filter(|it| (least..=most).contains(it));
                number.ok_or(format!("`{name}` must be a whole number from {least} to {most}"))
            };
            value(name).map(parse).transpose()
        };
        let test = &mut self.test;
        for (name, least, most, field) in [
            ("Number of qps", 1, MAX_QPS, &mut test.qps),
            ("TX depth", 1, 1 << 16, &mut test.depth),
            ("CQ Moderation", 1, 1024, &mut test.moderation),
            ("Max inline data", 0, 4096, &mut test.inline),
            ("Outstand reads", 1, 255, &mut test.reads),
        ] {
            *field = number(name, least, most)?.unwrap_or(*field);
        }
        if line.starts_with("Post List") {
            test.post_list = number("Post List", 1, 256)?.unwrap_or(1);
        }
        if let Some(bytes) = number("Mtu", 256, 4096)? {
            test.mtu = Mtu::from_bytes(bytes).ok_or("`Mtu` must be a power of two")?;
            self.has_mtu = true;
        }
        test.is_roce = match value("Link type") {
            None => test.is_roce,
            Some("IB") => false,
            Some("Ethernet") => true,
            Some(_) => return Err("`Link type` must be IB or Ethernet".into()),
        };
        match value("Connection type") {
            None | Some("RC") => Ok(()),
            Some(_) => Err("only tests on RC can be fitted; leave this one out".into()),
        }
    }

    fn finish(&self, line: usize) -> Result<(), OutputError> {
        if self.table.as_ref().is_some_and(|table| table.rows > 0) {
            return Ok(());
        }
        let problem =
            format!("the test that begins at line {} ends here with no results", self.title_line);
        Err(OutputError { line, problem })
    }
}

/// Whether a line is meant as a row, even a damaged one. perftest's warnings are mostly words.
fn is_row(words: &[&str]) -> bool {
    let numbers =
        words.iter().filter(|word| word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'));
    2 * numbers.count() > words.len()
        || words.first().is_some_and(|word| word.parse::<u32>().is_ok())
        || has_only_figures(words)
}

fn has_only_figures(words: &[&str]) -> bool {
    let is_figure =
        |word: &&str| word.contains(|c: char| c.is_ascii_digit()) && !word.contains([':', '/']);
    words.len() > 3 && words.iter().all(is_figure)
}

impl Table {
    fn of(words: &[&str], kind: Kind) -> Result<Self, String> {
        // These words begin names of two words.
        let names: Vec<_> = words
            .iter()
            .filter(|word| !matches!(**word, "BW" | "MsgRate" | "99%" | "99.9%" | "tps"))
            .collect();
        let find = |start: &str| names.iter().position(|name| name.starts_with(start));
        let (figure, unit) = match kind {
            Kind::Latency => (find("t_typical").or(find("t_avg")), Some(1.0)),
            _ => {
                let figure = find("average[").filter(|&at| find("MsgRate[Mpps]") == Some(at + 1));
                let unit = |at: usize| UNITS.into_iter().find(|unit| names[at].ends_with(unit.0));
                (figure, figure.and_then(unit).map(|unit| unit.1))
            }
        };
        let is_in_cycles =
            kind == Kind::Latency && figure.is_some_and(|at| !names[at].ends_with("[usec]"));
        let (figure, unit) = figure.zip(unit).filter(|_| !is_in_cycles).ok_or(match kind {
            Kind::Latency => "this heading has neither `t_typical[usec]` nor `t_avg[usec]`",
            _ => "this heading lacks `BW average` with its unit, or `MsgRate[Mpps]`",
        })?;
        Ok(Self {
            columns: names.len(),
            figure,
            unit,
            bounds: find("t_min").zip(find("t_max")),
            rows: 0,
        })
    }

    fn row(&mut self, words: &[&str], test: Test) -> Result<Reading, String> {
        let number = |(column, word): (usize, &&str)| {
            let number =
                word.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
            number.ok_or(format!("column {} of this row is not a number", column + 1))
        };
        let numbers = words.iter().enumerate().map(number).collect::<Result<Vec<_>, _>>()?;
        if numbers.len() != self.columns {
            return Err(format!(
                "this row has {} of its heading's {} columns",
                numbers.len(),
                self.columns
            ));
        }
        let bytes = words[0].parse().ok().filter(|bytes| (1..=MAX_BYTES).contains(bytes));
        let bytes = bytes.ok_or(format!("a message must have 1 to {MAX_BYTES} bytes"))?;
        if test.verb == Verb::Atomic && bytes != 8 {
            return Err("an atomic must have 8 bytes".into());
        }
        let mut value = numbers[self.figure];
        if self
            .bounds
            .is_some_and(|(least, most)| !(numbers[least]..=numbers[most]).contains(&value))
        {
            return Err("this row's latency is not between its t_min and its t_max".into());
        }
        if test.kind != Kind::Latency {
            let per_unit = self.unit / f64::from(bytes) / 1e6;
            let [by_bandwidth, printed] = [value * per_unit, numbers[self.figure + 1]];
            // The bandwidth has two decimals, and the rate six.
            if (by_bandwidth - printed).abs() > 0.01 * per_unit + 1e-6 + 0.01 * printed {
                return Err("this row's bandwidth and message rate disagree, so one is damaged or cut short".into());
            }
            value = if 0.01 * per_unit < 1e-6 { by_bandwidth } else { printed };
        }
        self.rows += 1;
        (value > 0.0)
            .then_some(Reading { test, bytes, value })
            .ok_or("this row's result is zero".into())
    }
}

/// What the latency and bandwidth tests of each verb would print with `-a`, on two cards of `profile`.
pub fn print(profile: &Profile) -> Result<String, Error> {
    let rule = "-".repeat(87);
    let mut text = String::new();
    for (name, verb) in
        VERBS.into_iter().filter(|it| it.1 != Verb::Atomic || profile.limits.atomics)
    {
        for kind in [Kind::Latency, Kind::Bandwidth] {
            let is_inline = kind == Kind::Latency && matches!(verb, Verb::Write | Verb::Send);
            let inline = if is_inline { profile.limits.inline_bytes.min(220) } else { 0 };
            let test = Test { inline, ..Test::new(verb, kind) };
            let (measure, heading) = match kind {
                Kind::Latency => ("Latency", "t_typical[usec]"),
                _ => ("BW", "BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]"),
            };
            let Test { qps, depth, moderation, mtu, .. } = test;
            _ = write!(
                text,
                "{rule}\n                    {name} {measure} Test\n Number of qps   : {qps}\n Connection type : RC\n \
                 TX depth        : {depth}\n CQ Moderation   : {moderation}\n Mtu             : {}[B]\n \
                 Link type       : IB\n Max inline data : {inline}[B]\n{rule}\n #bytes     #iterations    {heading}\n",
                mtu.bytes()
            );
            for bytes in
                if verb == Verb::Atomic { 3..=3 } else { 1..=23 }.map(|power| 1u32 << power)
            {
                let value = test.predict(profile, bytes)?.value;
                let gbps = value * f64::from(bytes) * 8e-3;
                _ = match kind {
                    Kind::Latency => writeln!(text, " {bytes:<10} {:<14} {value:.2}", 1000),
                    _ => writeln!(
                        text,
                        " {bytes:<10} {:<14} {gbps:<18.2} {gbps:<20.2} {value:.6}",
                        1000
                    ),
                };
            }
        }
    }
    Ok(text + &rule + "\n")
}
