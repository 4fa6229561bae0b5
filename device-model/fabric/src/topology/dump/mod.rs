//! Reading a dump of a real fabric: the output of ibnetdiscover, or a file of ibsim's.

mod names;
mod nodes;
mod records;
mod syntax;

use std::collections::{BTreeMap, HashMap, btree_map::Entry};

use vhca_format::FileError;
use vhca_management::{Link, Model, NodeType, Speed};

use self::{
    nodes::Drafts,
    records::Records,
    syntax::{Rate, read_id},
};
use super::{End, Member, Topology, member::shared_guid};

const MAX_WARNINGS: usize = 10;
/// A message quotes this many characters of a line.
const QUOTED_CHARS: usize = 200;

/// Lines that cannot stand as they are, and why.
struct Conflict {
    lines: Vec<usize>,
    problem: String,
}

impl Conflict {
    fn of(lines: impl Into<Vec<usize>>, problem: impl Into<String>) -> Self {
        let mut lines = lines.into();
        lines.sort_unstable();
        lines.dedup();
        Self { lines, problem: problem.into() }
    }
}

/// What the lines say of the link at one port.
#[derive(Clone, Copy)]
struct Wire {
    peer: End,
    line: usize,
    rate: Rate,
    /// Whether the line is this port's own, and not its peer's.
    is_own: bool,
}

pub(super) fn is_dump(text: &str) -> bool {
    lines(text).any(|(_, line)| syntax::names_a_node(line))
}

/// Returns each line with its number. A terminal's log may end lines with a carriage return alone.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r')))
}

/// Returns `problem`, with the lines that have these numbers below it.
fn quote(text: &str, numbers: &[usize], problem: &str) -> String {
    let tame = |text: &str| -> String {
        text.trim()
            .chars()
            .take(QUOTED_CHARS)
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect()
    };
    let quoted = lines(text).filter(|line| numbers.contains(&line.0)).take(numbers.len());
    quoted.fold(tame(problem), |all, (number, line)| {
        format!("{all}\n  line {number}: {}", tame(line))
    })
}

fn flaw(text: &str, numbers: &[usize], problem: &str) -> FileError {
    FileError::new(quote(text, numbers, problem))
}

pub(super) fn read(text: &str) -> Result<Topology, FileError> {
    let mut doubts = Vec::new();
    let mut topology = assemble(&Records::read(text)?, &mut doubts)
        .map_err(|it| flaw(text, &it.lines, &it.problem))?;
    topology.warnings =
        doubts.iter().take(MAX_WARNINGS).map(|it| quote(text, &it.lines, &it.problem)).collect();
    if doubts.len() > MAX_WARNINGS {
        topology
            .warnings
            .push(format!("{} more warnings are not shown", doubts.len() - MAX_WARNINGS));
    }
    Ok(topology)
}

fn assemble(records: &Records<'_>, doubts: &mut Vec<Conflict>) -> Result<Topology, Conflict> {
    let mut drafts = Drafts::default();
    records.records.iter().try_for_each(|record| drafts.add_record(record))?;
    let wires = connect(records, &mut drafts)?;
    let drafts = drafts.list;
    let mut unrecorded =
        drafts.iter().filter(|draft| draft.record.is_none() && read_id(draft.id).is_some());
    if let Some(first) = unrecorded.next() {
        let count = 1 + unrecorded.count();
        let problem = format!(
            "{count} of the HCAs have no record, so the file may be cut short; they are built from their links"
        );
        doubts.push(Conflict::of([first.line], problem));
    }

    let mut order: Vec<_> = (0..drafts.len()).collect();
    order.sort_by_cached_key(|&index| {
        (drafts[index].node_type, names::sort_key(&drafts[index].label()))
    });
    let mut places = vec![0; drafts.len()];
    let mut members = Vec::new();
    for group in order.chunk_by(|&a, &b| drafts[a].node_type == drafts[b].node_type) {
        for (earlier, &node) in group.iter().enumerate() {
            places[node] = members.len();
            members
                .push(drafts[node].member(earlier, |port| wires.contains_key(&End { node, port })));
        }
    }
    let line_of = |index: usize| drafts[order[index]].line;
    if let Some((guid, owners)) = shared_guid(&members) {
        return Err(Conflict::of(
            owners.map(line_of),
            format!("the GUID {guid:#018x} is used twice"),
        ));
    }
    names::assign(
        &mut members,
        &order.iter().map(|&index| drafts[index].label()).collect::<Vec<_>>(),
    );

    let has_rates = records.claims.iter().any(|claim| claim.rate.is_printed);
    let mut links = Vec::new();
    let mut one_sided = Vec::new();
    for (&end, wire) in wires.iter().filter(|(end, wire)| **end < wire.peer) {
        let both = [*wire, wires[&wire.peer]];
        let ends = [end, wire.peer];
        one_sided.extend(both.iter().any(|wire| !wire.is_own).then_some(wire.line));
        for (draft, wire) in ends.map(|end| &drafts[end.node]).into_iter().zip(both) {
            if !wire.is_own && draft.record.is_some() && read_id(draft.id).is_some() {
                let problem = "a link ends at a port that its node's record lacks, so the file may be cut short";
                return Err(Conflict::of([wire.line, draft.line], problem));
            }
        }
        let link = settle_rate(both, records.usual_link, has_rates, doubts)?;
        let ends = ends.map(|end| End { node: places[end.node], ..end });
        if link.speed == Speed::Fdr10 {
            ends.iter().for_each(|end| assume_fdr10_model(&mut members[end.node]));
        }
        links.push((ends, link));
    }
    if let Some(&line) = one_sided.first().filter(|_| records.records.is_empty()) {
        let problem = format!(
            "{} links are reported from one end only, so the file may be cut short",
            one_sided.len()
        );
        doubts.push(Conflict::of([line], problem));
    }
    doubts.extend(drafts.iter().filter_map(|draft| {
        draft.lid_conflict.map(|lines| {
            Conflict::of(lines, "the lines give one port two LIDs, and the first holds")
        })
    }));
    let mut owners = HashMap::new();
    for (index, lid) in members
        .iter()
        .enumerate()
        .flat_map(|(index, it)| it.lids.iter().map(move |lid| (index, lid.0)))
    {
        if let Some(first) = owners.insert(lid, index).filter(|_| lid != 0) {
            doubts.push(Conflict::of(
                [first, index].map(line_of),
                format!("two ports have the LID {lid}, so opensm will change one"),
            ));
        }
    }
    let origin = members.iter().position(|member| Some(member.guid) == records.origin);
    let topology = Topology::new(members, links)
        .map_err(|(index, problem)| Conflict::of([line_of(index)], problem))?;
    Ok(Topology { origin, ..topology })
}

/// Returns the wire at both ends of each link. The ends' nodes are indices of `drafts`.
fn connect<'a>(
    records: &Records<'a>,
    drafts: &mut Drafts<'a>,
) -> Result<BTreeMap<End, Wire>, Conflict> {
    let mut wires = BTreeMap::<End, Wire>::new();
    for claim in &records.claims {
        let line = claim.line;
        let own = End { node: drafts.mention(line, &claim.own)?, port: claim.own.port };
        let Some(far) = &claim.far else { continue };
        let far = End { node: drafts.mention(line, far)?, port: far.port };
        if own == far {
            return Err(Conflict::of([line], "a port is linked to itself"));
        }
        for (end, peer) in [(own, far), (far, own)] {
            let wire = Wire { peer, line, rate: claim.rate, is_own: end == own };
            match wires.entry(end) {
                Entry::Occupied(known) if known.get().peer != peer => {
                    let problem = format!(
                        "port {} of `{}` has two different links",
                        end.port, drafts.list[end.node].id
                    );
                    return Err(Conflict::of([known.get().line, line], problem));
                }
                Entry::Occupied(mut known) if wire.is_own => _ = known.insert(wire),
                entry => _ = entry.or_insert(wire),
            }
        }
    }
    Ok(wires)
}

/// Returns the lesser of what the two ends of a link say.
fn settle_rate(
    wires: [Wire; 2],
    usual: Link,
    has_rates: bool,
    doubts: &mut Vec<Conflict>,
) -> Result<Link, Conflict> {
    let lines = wires.map(|wire| wire.line);
    let [a, b] = wires.map(|wire| wire.rate);
    let width = a.width.into_iter().chain(b.width).min();
    let speed = a.speed.into_iter().chain(b.speed).min();
    let is_printed = a.is_printed || b.is_printed;
    let usual = if is_printed { Link::default() } else { usual };
    let link = Link { width: width.unwrap_or(usual.width), speed: speed.unwrap_or(usual.speed) };
    if has_rates && !is_printed && width.is_none() && speed.is_none() {
        return Err(Conflict::of(
            lines,
            "this link has no width and speed, although the other links have them, so its line may be cut short or wrapped",
        ));
    }
    if is_printed && (width.is_none() || speed.is_none()) {
        doubts.push(Conflict::of(
            lines,
            format!("this link's width or speed is not known, so it is taken as {link}"),
        ));
    } else if a.is_printed && b.is_printed && (a.width, a.speed) != (b.width, b.speed) {
        // A link can retrain between the queries of its two ends.
        doubts.push(Conflict::of(
            lines,
            format!("the two ends of a link disagree, so it is taken as {link}"),
        ));
    }
    Ok(link)
}

/// The diagnostics ask only Mellanox's products whether a link is FDR10, and a report names none.
fn assume_fdr10_model(member: &mut Member) {
    const MELLANOX: u32 = 0x2c9;
    const SWITCHX: u16 = 0xc738;
    const CONNECTX_3: u16 = 0x1003;
    let device = if member.node_type == NodeType::Switch { SWITCHX } else { CONNECTX_3 };
    member.model.get_or_insert(Model { vendor: MELLANOX, device });
}
