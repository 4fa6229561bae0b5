//! The lines of ibnetdiscover's output, of its `--ports` report, and of ibsim's files.

use vhca_abi::ids::Lid;
use vhca_management::{NodeType, Speed, Width};

use crate::topology::member::parse_guid;

pub(super) enum Line<'a> {
    /// `KEY=NUMBER`, for the next record. A switch's GUID has that of its port 0 after it.
    Setting { key: &'a str, value: u64, is_relative: bool, port_guid: Option<u64> },
    /// The first line of a node's record. The mention's port is the number of its ports.
    Header(Mention<'a>),
    /// A link of the record's node, whose own mention has no id.
    Port([Mention<'a>; 2], Rate),
    /// A port of the `--ports` report, with the far end of its link if it has one.
    Report(Mention<'a>, Option<(Mention<'a>, Rate)>),
    /// The GUID of the node on which ibnetdiscover ran.
    Origin(u64),
    /// A comment, a heading, a prompt or a warning.
    Other,
}

/// What a line says of a port and its node.
#[derive(Clone, Copy, Default)]
pub(super) struct Mention<'a> {
    pub(super) id: &'a str,
    pub(super) node_type: Option<NodeType>,
    pub(super) port: u8,
    pub(super) port_guid: Option<u64>,
    pub(super) lid: Option<Lid>,
    pub(super) description: Option<&'a str>,
}

/// What a line says of a link.
#[derive(Clone, Copy, Default)]
pub(super) struct Rate {
    pub(super) width: Option<Width>,
    pub(super) speed: Option<Speed>,
    /// Whether ibnetdiscover has printed the two. It has `??` for one that it does not know.
    pub(super) is_printed: bool,
}

/// The rest of a line. Any white space, or none, may stand between its parts.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let word;
        (word, self.0) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
        word
    }

    fn between(&mut self, open: &str, close: char) -> Option<&'a str> {
        let inside;
        (inside, self.0) = self.0.trim_start().strip_prefix(open)?.split_once(close)?;
        Some(inside)
    }

    /// Reads `[PORT]`, a chassis's own number for that port, and `(GUID)`.
    fn port(&mut self) -> Option<Mention<'a>> {
        let port = self.between("[", ']')?.trim().parse().ok()?;
        self.between("[ext", ']');
        let port_guid = match self.between("(", ')') {
            Some(digits) => Some(u64::from_str_radix(digits, 16).ok()?),
            None => None,
        };
        Some(Mention { port, port_guid, ..Mention::default() })
    }

    /// Reads a type, a LID, a port and a GUID of the `--ports` report.
    fn reported_port(&mut self) -> Option<Mention<'a>> {
        let node_type = Some(report_type(self.word())?);
        let lid = lid(self.word());
        let port = self.word().parse().ok()?;
        let id = self.word();
        Some(Mention {
            id,
            node_type,
            port,
            port_guid: Some(parse_guid(id)?),
            lid,
            description: None,
        })
    }
}

fn record_type(word: &str) -> Option<NodeType> {
    match word {
        "Ca" | "Hca" => Some(NodeType::Hca),
        "Switch" => Some(NodeType::Switch),
        "Rt" => Some(NodeType::Router),
        _ => None,
    }
}

fn report_type(word: &str) -> Option<NodeType> {
    match word {
        "CA" => Some(NodeType::Hca),
        "SW" => Some(NodeType::Switch),
        "RT" => Some(NodeType::Router),
        _ => None,
    }
}

/// Returns the type and the GUID in an id such as `S-0002c9020040c7a8`.
pub(super) fn read_id(id: &str) -> Option<(NodeType, u64)> {
    let node_type = match id.split_once('-').filter(|(_, digits)| digits.len() == 16)?.0 {
        "H" => NodeType::Hca,
        "S" => NodeType::Switch,
        _ => NodeType::Router,
    };
    Some((node_type, parse_guid(id)?))
}

/// Removes a byte order mark, indentation, and the marks of a quoted mail.
fn strip(line: &str) -> &str {
    line.trim_start_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '>')).trim_end()
}

/// Returns whether the line begins a record, or belongs to a report.
pub(super) fn names_a_node(line: &str) -> bool {
    let mut cursor = Cursor(strip(line));
    let first = cursor.word();
    record_type(first).or(report_type(first)).is_some()
        && cursor.word().starts_with(|c: char| c.is_ascii_digit())
}

/// A failure says what was expected.
pub(super) fn read(line: &str) -> Result<Line<'_>, &'static str> {
    let line = strip(line);
    let mut cursor = Cursor(line);
    let first = cursor.word();
    if names_a_node(line) {
        return match record_type(first) {
            Some(node_type) => header(node_type, cursor).ok_or(
                r#"a record begins as in `Switch 36 "S-0002c9020040c7a8" # "description"`, with plain quotes, on one line"#,
            ),
            None => report(Cursor(line)).ok_or(
                "a report's line reads as in `CA 4 1 0x… 4x EDR - SW 2 10 0x… ( 'one' - 'other' )`, with plain quotes",
            ),
        };
    }
    if line
        .strip_prefix('[')
        .is_some_and(|rest| rest.trim_start().starts_with(|c: char| c.is_ascii_digit()))
    {
        return port(Cursor(line)).ok_or(
            r#"a link reads as in `[1] "H-0002c903000413c0"[2] # "description" lid 4 4xEDR`, with plain quotes, on one line"#,
        );
    }
    if matches!(first, "include" | "do") || first.starts_with("module=") || first.starts_with("@[")
    {
        return Err(
            "vhca reads none of ibsim's includes, modules, aliases and commands; give it what ibnetdiscover prints under ibsim",
        );
    }
    if let Some((_, rest)) = line.split_once("Initiated from node") {
        return Ok(u64::from_str_radix(Cursor(rest).word(), 16).map_or(Line::Other, Line::Origin));
    }
    let Some((key, value)) = line.split_once(['=', '+']) else { return Ok(Line::Other) };
    let key = key.trim_end();
    if ![
        "vendid",
        "devid",
        "sysimgguid",
        "switchguid",
        "caguid",
        "hcaguids",
        "rtguid",
        "width",
        "speed",
    ]
    .contains(&key)
    {
        return Ok(Line::Other);
    }
    let (value, rest) = value.split_at(value.find(['(', '#']).unwrap_or(value.len()));
    Ok(Line::Setting {
        key,
        value: number(value.trim()).ok_or("expected a number, such as 0x2c9")?,
        is_relative: !line.contains('='),
        port_guid: Cursor(rest)
            .between("(", ')')
            .and_then(|digits| u64::from_str_radix(digits, 16).ok()),
    })
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
        .ok()
}

fn lid(word: &str) -> Option<Lid> {
    word.parse().ok().filter(|&lid| lid < Lid::FIRST_MULTICAST.0).map(Lid)
}

fn lid_in(text: &str) -> Option<Lid> {
    lid(text.split_whitespace().skip_while(|&word| word != "lid").nth(1)?)
}

/// Splits a comment into the text before the description, the description, and the text after it.
/// A description can have quotes of its own. `None` means that it does not end.
fn split_comment(comment: &str) -> Option<(&str, Option<&str>, &str)> {
    let Some((before, rest)) = comment.split_once('"') else { return Some(("", None, comment)) };
    let (description, after) = rest.rsplit_once('"')?;
    Some((before, Some(description), after))
}

fn header(node_type: NodeType, mut cursor: Cursor<'_>) -> Option<Line<'_>> {
    let (ports, rest) = cursor.0.split_at(cursor.0.find('"')?);
    cursor.0 = rest;
    let id = cursor.between("\"", '"')?;
    let comment = cursor.0.split_once('#').map_or("", |(_, comment)| comment);
    let (_, description, after) = split_comment(comment)?;
    // The oldest dumps have no quotes around a description.
    let ends =
        [" enhanced port ", " base port ", " lid "].into_iter().filter_map(|word| after.find(word));
    let bare = Some(after[..ends.min().unwrap_or(after.len())].trim()).filter(|it| !it.is_empty());
    Some(Line::Header(Mention {
        id,
        node_type: Some(node_type),
        port: ports.trim().parse().ok()?,
        port_guid: None,
        lid: lid_in(after),
        description: description.or(bare),
    }))
}

fn port(mut cursor: Cursor<'_>) -> Option<Line<'_>> {
    let mut own = cursor.port()?;
    let id = cursor.between("\"", '"')?;
    let has_port = cursor.0.trim_start().starts_with('[');
    let far = if has_port { cursor.port()? } else { Mention { port: 1, ..Mention::default() } };
    let (options, comment) = cursor.0.split_once('#').unwrap_or((cursor.0, ""));
    let (before, description, after) = split_comment(comment)?;
    own.lid = lid_in(before);
    let node_type = read_id(id).map(|(node_type, _)| node_type);
    let far = Mention { id, node_type, lid: description.and(lid_in(after)), description, ..far };
    let printed = after.split_whitespace().find_map(|word| {
        let (width, speed) =
            word.split_at(word.find(|c: char| c.is_ascii_uppercase()).or(word.rfind("???"))?);
        printed_rate(width, speed)
    });
    Some(Line::Port([own, far], printed.or(ibsim_rate(options))?))
}

fn report(mut cursor: Cursor<'_>) -> Option<Line<'_>> {
    let mut own = cursor.reported_port()?;
    let rate = printed_rate(cursor.word(), cursor.word())?;
    let mut after_dash = cursor;
    if after_dash.word() != "-" {
        let name = cursor.0.trim();
        own.description = Some(match name.strip_prefix('\'') {
            Some(quoted) => quoted.strip_suffix('\'')?,
            None => Some(name).filter(|name| !name.is_empty())?,
        });
        return Some(Line::Report(own, None));
    }
    let mut far = after_dash.reported_port()?;
    let names = after_dash.0.trim().strip_prefix('(')?.strip_suffix(')')?.trim();
    let names = names.strip_prefix('\'')?.strip_suffix('\'')?;
    let (first, second) = names.match_indices('\'').find_map(|(at, _)| {
        Some((
            &names[..at],
            names[at + 1..].trim_start().strip_prefix('-')?.trim_start().strip_prefix('\'')?,
        ))
    })?;
    own.description = Some(first);
    far.description = Some(second);
    Some(Line::Report(own, Some((far, rate))))
}

fn printed_rate(width: &str, speed: &str) -> Option<Rate> {
    let known_width = Width::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(width));
    let known_speed = Speed::ALL.into_iter().find(|it| it.name() == speed);
    let is_width =
        width == "??" || width.strip_suffix('x').is_some_and(|lanes| lanes.parse::<u8>().is_ok());
    let is_rate = is_width && (speed == "???" || speed.contains("DR"));
    is_rate.then_some(Rate { width: known_width, speed: known_speed, is_printed: true })
}

/// Reads ibsim's options: `w=` for the width, and `s=` and `e=` for the speeds that are enabled.
fn ibsim_rate(options: &str) -> Option<Rate> {
    let mut rate = Rate::default();
    for option in options.split_whitespace() {
        let (key, value) = option.split_once('=')?;
        let value = number(value)?;
        match key {
            "w" => rate.width = Some(ibsim_width(value)?),
            "s" => rate.speed = rate.speed.max(Some(ibsim_speed(value)?)),
            "e" if value == 0 => {}
            "e" => {
                let speeds = [Speed::Fdr, Speed::Edr, Speed::Hdr, Speed::Ndr];
                rate.speed = Some(*speeds.get(value.ilog2() as usize)?);
            }
            _ => return None,
        }
    }
    Some(rate)
}

/// ibsim's examples give a width as 1, 4 or 12, and its parser takes PortInfo's mask.
pub(super) fn ibsim_width(value: u64) -> Option<Width> {
    match value {
        1 => Some(Width::X1),
        2..=4 | 18 | 19 => Some(Width::X4),
        5..=7 => Some(Width::X8),
        8..=15 | 31 => Some(Width::X12),
        16 | 17 => Some(Width::X2),
        _ => None,
    }
}

pub(super) fn ibsim_speed(mask: u64) -> Option<Speed> {
    [Speed::Sdr, Speed::Ddr, Speed::Qdr].get(mask.checked_ilog2()? as usize).copied()
}
