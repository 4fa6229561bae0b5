//! What a fabric is made of, and the file that describes it.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use serde::Deserialize;
use toml::Spanned;
use vhca_abi::limits::MAX_PORTS;
use vhca_management::{Link, Speed, Width};

use crate::{Dispersion, network::End};

/// The longest topology file.
pub const MAX_FILE_BYTES: usize = 4 << 20;
const VERSION: i64 = 1;
const MAX_HCAS: usize = 4096;
const MAX_SWITCHES: usize = 512;
const MAX_SWITCH_PORTS: u8 = 254;
const MAX_NODES: u8 = 128;
const MAX_NODE_HCAS: usize = 8;
const MAX_NAME_BYTES: usize = 64;

/// HCAs, switches and links that have been checked.
#[derive(Clone, Debug)]
pub struct Topology {
    /// How the switches spread packets over equal paths, if they do.
    pub dispersion: Option<Dispersion>,
    pub(crate) hcas: Vec<Member>,
    pub(crate) switches: Vec<Member>,
    pub(crate) links: Vec<([End; 2], Link)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) ports: u8,
    /// The VM that an HCA is plugged into.
    pub(crate) node: Option<u8>,
}

/// What is wrong with a topology.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct TopologyError {
    line: Option<usize>,
    problem: String,
}

/// Read first, so that a later format is named as such, whatever else it has.
#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<i64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: i64,
    #[serde(default)]
    hca: Vec<Spanned<HcaEntry>>,
    #[serde(default)]
    switch: Vec<Spanned<SwitchEntry>>,
    #[serde(default)]
    link: Vec<LinkEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HcaEntry {
    name: Spanned<String>,
    ports: Option<Spanned<i64>>,
    node: Option<Spanned<i64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SwitchEntry {
    name: Spanned<String>,
    ports: Spanned<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LinkEntry {
    from: Spanned<String>,
    to: Spanned<String>,
    width: Option<Spanned<String>>,
    speed: Option<Spanned<String>>,
}

/// A problem, with its place in the text.
type Flaw = (Option<Range<usize>>, String);

fn flaw<T, V>(at: &Spanned<V>, problem: String) -> Result<T, Flaw> {
    Err((Some(at.span()), problem))
}

impl Topology {
    /// One switch, with an HCA for each of `nodes` VMs.
    pub fn star(nodes: usize) -> Result<Self, TopologyError> {
        let Some(ports) =
            u8::try_from(nodes).ok().filter(|ports| (1..=MAX_SWITCH_PORTS).contains(ports))
        else {
            return Err(TopologyError {
                line: None,
                problem: format!("a switch takes 1 to {MAX_SWITCH_PORTS} HCAs, not {nodes}"),
            });
        };
        let link = |port: u8| {
            [End { station: usize::from(port - 1), port: 1 }, End { station: nodes, port }]
        };
        Ok(Self {
            dispersion: None,
            hcas: (0..ports)
                .map(|node| Member { name: format!("node{node}"), ports: 1, node: Some(node) })
                .collect(),
            switches: vec![Member { name: "switch".into(), ports, node: None }],
            links: (1..=ports).map(|port| (link(port), Link::default())).collect(),
        })
    }

    /// Makes every link of this kind.
    pub fn set_links(&mut self, link: Link) {
        self.links.iter_mut().for_each(|entry| entry.1 = link);
    }

    /// Reads a topology file.
    pub fn parse(bytes: &[u8]) -> Result<Self, TopologyError> {
        let line = |at: usize| 1 + bytes.iter().take(at).filter(|&&byte| byte == b'\n').count();
        read(bytes).map_err(|(place, problem)| TopologyError {
            line: place.map(|place| line(place.start)),
            problem,
        })
    }

    /// For each HCA that has a VM, that VM's number.
    pub fn hosted(&self) -> impl Iterator<Item = u8> {
        self.hcas.iter().filter_map(|hca| hca.node)
    }

    /// The name of a VM's first HCA whose first port has no way to that of node 0, if there is one.
    pub fn out_of_reach(&self) -> Option<&str> {
        let peers: HashMap<_, _> =
            self.links.iter().flat_map(|&([a, b], _)| [(a, b), (b, a)]).collect();
        let first_port = |node| {
            Some(End { station: self.hcas.iter().position(|hca| hca.node == Some(node))?, port: 1 })
        };
        let (mut reached, mut exits) = (HashSet::new(), Vec::from_iter(first_port(0)));
        while let Some(exit) = exits.pop() {
            let Some(&to) = peers.get(&exit) else { continue };
            if reached.insert(exit) {
                exits.push(to);
                let switch =
                    to.station.checked_sub(self.hcas.len()).map(|switch| &self.switches[switch]);
                exits.extend(
                    (1..=switch.map_or(0, |switch| switch.ports)).map(|port| End { port, ..to }),
                );
            }
        }
        let lost = (0..self.nodes()).filter_map(first_port).find(|port| !reached.contains(port))?;
        Some(&self.hcas[lost.station].name)
    }

    /// The number of VMs.
    pub fn nodes(&self) -> u8 {
        self.hosted().max().map_or(0, |last| last + 1)
    }
}

fn read(bytes: &[u8]) -> Result<Topology, Flaw> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err((None, format!("a topology has at most {} MiB", MAX_FILE_BYTES >> 20)));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        (
            Some(error.valid_up_to()..bytes.len()),
            "this is not UTF-8; save the file as that".to_owned(),
        )
    })?;
    let syntax = |error: toml::de::Error| (error.span(), error.message().to_owned());
    match toml::from_str::<Header>(text).map_err(syntax)?.version {
        None => return Err((None, format!("the file must begin with `version = {VERSION}`"))),
        Some(version) if *version.get_ref() != VERSION => {
            return flaw(
                &version,
                format!("this vhca reads version {VERSION}, not {}", version.get_ref()),
            );
        }
        Some(_) => {}
    }
    let file: File = toml::from_str(text).map_err(syntax)?;
    if let Some(extra) = file.hca.get(MAX_HCAS) {
        return flaw(extra, format!("a topology has at most {MAX_HCAS} HCAs"));
    }
    if let Some(extra) = file.switch.get(MAX_SWITCHES) {
        return flaw(extra, format!("a topology has at most {MAX_SWITCHES} switches"));
    }
    let mut reader = Reader::default();
    let hcas = file.hca.iter().map(|hca| reader.hca(hca.get_ref())).collect::<Result<_, _>>()?;
    let switches = file
        .switch
        .iter()
        .map(|switch| reader.switch(switch.get_ref()))
        .collect::<Result<_, _>>()?;
    let links = file.link.iter().map(|link| reader.link(link)).collect::<Result<_, _>>()?;
    let topology = Topology { dispersion: None, hcas, switches, links };
    match (0..topology.nodes().max(1)).find(|node| !reader.node_hcas.contains_key(node)) {
        Some(node) => {
            Err((None, format!("no HCA has `node = {node}`; the VMs are numbered from 0")))
        }
        None => Ok(topology),
    }
}

#[derive(Default)]
struct Reader<'a> {
    /// Each name's station, and which of its ports have a link.
    stations: HashMap<&'a str, (usize, Vec<bool>)>,
    node_hcas: HashMap<u8, usize>,
}

impl<'a> Reader<'a> {
    fn hca(&mut self, entry: &'a HcaEntry) -> Result<Member, Flaw> {
        let ports = entry
            .ports
            .as_ref()
            .map_or(Ok(1), |ports| number(ports, "an HCA's ports", 1, MAX_PORTS))?;
        let mut hca = self.member(&entry.name, ports)?;
        if let Some(written) = &entry.node {
            let node = *hca.node.insert(number(written, "a node's number", 0, MAX_NODES - 1)?);
            let hcas = self.node_hcas.entry(node).or_default();
            *hcas += 1;
            if *hcas > MAX_NODE_HCAS {
                return flaw(written, format!("a node has at most {MAX_NODE_HCAS} HCAs"));
            }
        }
        Ok(hca)
    }

    fn switch(&mut self, entry: &'a SwitchEntry) -> Result<Member, Flaw> {
        self.member(&entry.name, number(&entry.ports, "a switch's ports", 1, MAX_SWITCH_PORTS)?)
    }

    fn member(&mut self, written: &'a Spanned<String>, ports: u8) -> Result<Member, Flaw> {
        let name = written.get_ref();
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.contains(|c: char| c == ':' || c.is_control())
        {
            return flaw(
                written,
                format!(
                    "a name has 1 to {MAX_NAME_BYTES} bytes, and no colon or control character"
                ),
            );
        }
        let station = (self.stations.len(), vec![false; ports.into()]);
        if self.stations.insert(name, station).is_some() {
            return flaw(written, format!("the name `{name}` is used twice"));
        }
        Ok(Member { name: name.clone(), ports, node: None })
    }

    fn link(&mut self, entry: &LinkEntry) -> Result<([End; 2], Link), Flaw> {
        let widths = [("1X", Width::X1), ("4X", Width::X4), ("12X", Width::X12)];
        let speeds = [
            ("SDR", Speed::Sdr),
            ("DDR", Speed::Ddr),
            ("QDR", Speed::Qdr),
            ("FDR", Speed::Fdr),
            ("EDR", Speed::Edr),
        ];
        let link = Link {
            width: choose(entry.width.as_ref(), "width", &widths)?,
            speed: choose(entry.speed.as_ref(), "speed", &speeds)?,
        };
        Ok(([self.end(&entry.from)?, self.end(&entry.to)?], link))
    }

    /// Reads `name:port`, or `name` for its first port without a link.
    fn end(&mut self, written: &Spanned<String>) -> Result<End, Flaw> {
        let text = written.get_ref();
        let (name, port) =
            text.split_once(':').map_or((text.as_str(), None), |(name, port)| (name, Some(port)));
        let Some((station, linked)) = self.stations.get_mut(name) else {
            return flaw(written, format!("there is no HCA or switch `{name}`"));
        };
        let index = match port {
            None => linked.iter().position(|&linked| !linked),
            Some(port) => port.parse::<usize>().ok().and_then(|port| port.checked_sub(1)),
        };
        match index.and_then(|index| Some((index, linked.get_mut(index)?))) {
            Some((index, linked @ false)) => {
                *linked = true;
                Ok(End { station: *station, port: index as u8 + 1 })
            }
            Some(_) => flaw(written, format!("`{text}` already has a link")),
            None if port.is_none() => {
                flaw(written, format!("every port of `{name}` already has a link"))
            }
            None => flaw(
                written,
                format!("there is no `{text}`: the ports of `{name}` are 1 to {}", linked.len()),
            ),
        }
    }
}

fn number(written: &Spanned<i64>, what: &str, least: u8, most: u8) -> Result<u8, Flaw> {
    let value =
        u8::try_from(*written.get_ref()).ok().filter(|value| (least..=most).contains(value));
    value.map_or_else(
        || flaw(written, format!("{what} must be {least} to {most}, not {}", written.get_ref())),
        Ok,
    )
}

fn choose<T: Copy + Default>(
    written: Option<&Spanned<String>>,
    what: &str,
    choices: &[(&str, T)],
) -> Result<T, Flaw> {
    let Some(written) = written else { return Ok(T::default()) };
    match choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(written.get_ref())) {
        Some(choice) => Ok(choice.1),
        None => {
            let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
            flaw(
                written,
                format!(
                    "a link's {what} is one of {}, not `{}`",
                    names.join(", "),
                    written.get_ref()
                ),
            )
        }
    }
}
