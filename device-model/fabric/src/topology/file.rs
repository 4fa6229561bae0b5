//! Reading a topology file.

use std::{collections::HashMap, net::SocketAddr};

use serde::Deserialize;
use toml::{Spanned, de::Deserializer};
use vhca_abi::limits::MAX_PORTS;
use vhca_format::{Document, FileError, Flaw, Format, toml_flaw};
use vhca_management::{Link, Speed, Width};

use super::{
    End, Host, MAX_FILE_BYTES, MAX_SWITCH_PORTS, Member, Topology, reach::MAX_ROUTE_LINKS,
};

const FORMAT: Format = Format { name: "topology", version: 1, max_bytes: MAX_FILE_BYTES };
const MAX_HCAS: usize = 4096;
const MAX_SWITCHES: usize = 512;
const MAX_HOSTS: usize = 128;
/// The states of this many links fit one datagram that no network needs to fragment.
const MAX_SHARED_LINKS: usize = 1000;
const MAX_NODES: u8 = 128;
const MAX_NODE_HCAS: usize = 8;
const MAX_NAME_BYTES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    host: Vec<Spanned<HostEntry>>,
    #[serde(default)]
    hca: Vec<Spanned<HcaEntry>>,
    #[serde(default)]
    switch: Vec<Spanned<SwitchEntry>>,
    #[serde(default)]
    link: Vec<LinkEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostEntry {
    name: Spanned<String>,
    address: Spanned<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HcaEntry {
    name: Spanned<String>,
    ports: Option<Spanned<i64>>,
    node: Option<Spanned<i64>>,
    host: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SwitchEntry {
    name: Spanned<String>,
    ports: Spanned<i64>,
    host: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LinkEntry {
    from: Spanned<String>,
    to: Spanned<String>,
    width: Option<Spanned<String>>,
    speed: Option<Spanned<String>>,
}

fn flaw<T, V>(at: &Spanned<V>, problem: String) -> Result<T, Flaw> {
    Err((Some(at.span()), problem))
}

pub(super) fn read(bytes: &[u8]) -> Result<Topology, FileError> {
    FORMAT.read(bytes, interpret)
}

fn interpret(document: Document<'_>) -> Result<Topology, Flaw> {
    let file = File::deserialize(Deserializer::from(document.top)).map_err(toml_flaw)?;
    if let Some(extra) = file.hca.get(MAX_HCAS) {
        return flaw(extra, format!("a topology has at most {MAX_HCAS} HCAs"));
    }
    if let Some(extra) = file.switch.get(MAX_SWITCHES) {
        return flaw(extra, format!("a topology has at most {MAX_SWITCHES} switches"));
    }
    if let Some(extra) = file.host.get(MAX_HOSTS) {
        return flaw(extra, format!("a topology has at most {MAX_HOSTS} hosts"));
    }
    let mut reader = Reader::default();
    file.host.iter().try_for_each(|host| reader.host(host.get_ref()))?;
    let hcas = file.hca.iter().map(|hca| reader.hca(hca.get_ref())).collect::<Result<_, _>>()?;
    let switches = file
        .switch
        .iter()
        .map(|switch| reader.switch(switch.get_ref()))
        .collect::<Result<_, _>>()?;
    let links = file.link.iter().map(|link| reader.link(link)).collect::<Result<_, _>>()?;
    let topology = Topology {
        dispersion: None,
        hcas,
        switches,
        links,
        hosts: reader.hosts,
        own_host: 0,
        foreign_nodes: Vec::new(),
    };
    if let Some(([first, second], links)) = topology.overlong_route() {
        let problem = format!(
            "a route has at most {MAX_ROUTE_LINKS} links, and the shortest from `{first}` to `{second}` has {links}"
        );
        return Err((None, problem));
    }
    match (0..topology.nodes().max(1)).find(|node| !reader.node_hcas.contains_key(node)) {
        Some(node) => {
            Err((None, format!("no HCA has `node = {node}`; the VMs are numbered from 0")))
        }
        None => Ok(topology),
    }
}

#[derive(Default)]
struct Reader<'a> {
    /// Each name's node, and which of its ports have a link.
    nodes: HashMap<&'a str, (usize, Vec<bool>)>,
    /// The host of each node.
    places: Vec<usize>,
    /// Each guest's host, and the number of its HCAs.
    node_hcas: HashMap<u8, (usize, usize)>,
    hosts: Vec<Host>,
    /// The number of links between each two hosts.
    shared_links: HashMap<[usize; 2], usize>,
}

impl<'a> Reader<'a> {
    fn host(&mut self, HostEntry { name, address: written }: &HostEntry) -> Result<(), Flaw> {
        check_name(name)?;
        let is_usable = |address: &SocketAddr| {
            address.port() != 0 && !address.ip().is_unspecified() && !address.ip().is_multicast()
        };
        let Some(address) = written.get_ref().parse().ok().filter(is_usable) else {
            let examples = "such as 192.0.2.1:4800 or [2001:db8::1]:4800";
            return flaw(
                written,
                format!(
                    "`{}` is not one machine's IP address with a port, {examples}",
                    written.get_ref()
                ),
            );
        };
        for other in &self.hosts {
            if other.name == *name.get_ref() {
                return flaw(name, format!("there are two hosts `{}`", other.name));
            } else if other.address == address {
                return flaw(written, format!("the host `{}` has this address too", other.name));
            } else if other.address.is_ipv4() != address.is_ipv4() {
                return flaw(
                    written,
                    format!("the host `{}` has the other version of IP", other.name),
                );
            }
        }
        self.hosts.push(Host { name: name.get_ref().clone(), address });
        Ok(())
    }

    fn hca(&mut self, entry: &'a HcaEntry) -> Result<Member, Flaw> {
        let ports = entry
            .ports
            .as_ref()
            .map_or(Ok(1), |ports| number(ports, "an HCA's ports", 1, MAX_PORTS))?;
        let mut hca = self.member(&entry.name, ports, entry.host.as_ref())?;
        if let Some(written) = &entry.node {
            let node = *hca.node.insert(number(written, "a node's number", 0, MAX_NODES - 1)?);
            let (host, hcas) = self.node_hcas.entry(node).or_insert((hca.host, 0));
            if *host != hca.host {
                return flaw(
                    written,
                    format!(
                        "node {node} already has an HCA on the host `{}`",
                        self.hosts[*host].name
                    ),
                );
            }
            *hcas += 1;
            if *hcas > MAX_NODE_HCAS {
                return flaw(written, format!("a node has at most {MAX_NODE_HCAS} HCAs"));
            }
        }
        Ok(hca)
    }

    fn switch(&mut self, entry: &'a SwitchEntry) -> Result<Member, Flaw> {
        self.member(
            &entry.name,
            number(&entry.ports, "a switch's ports", 1, MAX_SWITCH_PORTS)?,
            entry.host.as_ref(),
        )
    }

    fn member(
        &mut self,
        written: &'a Spanned<String>,
        ports: u8,
        host: Option<&Spanned<String>>,
    ) -> Result<Member, Flaw> {
        check_name(written)?;
        let find = |host: &Spanned<String>| {
            let index = self.hosts.iter().position(|known| known.name == *host.get_ref());
            index.map_or_else(|| flaw(host, format!("there is no host `{}`", host.get_ref())), Ok)
        };
        let name = written.get_ref();
        let host = host.map_or(Ok(0), find)?;
        self.places.push(host);
        let node_index = (self.nodes.len(), vec![false; ports.into()]);
        if self.nodes.insert(name, node_index).is_some() {
            return flaw(written, format!("the name `{name}` is used twice"));
        }
        Ok(Member { name: name.clone(), ports, node: None, host })
    }

    fn link(&mut self, entry: &LinkEntry) -> Result<([End; 2], Link), Flaw> {
        let widths = Width::ALL.map(|(width, name, _)| (name, width));
        let speeds = Speed::ALL.map(|(speed, name, _)| (name, speed));
        let link = Link {
            width: choose(entry.width.as_ref(), "width", &widths)?,
            speed: choose(entry.speed.as_ref(), "speed", &speeds)?,
        };
        let ends = [self.end(&entry.from)?, self.end(&entry.to)?];
        let [a, b] = ends.map(|end| self.places[end.node]);
        let shared = self.shared_links.entry([a.min(b), a.max(b)]).or_default();
        *shared += usize::from(a != b);
        if *shared > MAX_SHARED_LINKS {
            return flaw(
                &entry.from,
                format!("two hosts have at most {MAX_SHARED_LINKS} links between them"),
            );
        }
        Ok((ends, link))
    }

    /// Reads `name:port`, or `name` for its first port without a link.
    fn end(&mut self, written: &Spanned<String>) -> Result<End, Flaw> {
        let text = written.get_ref();
        let (name, port) =
            text.split_once(':').map_or((text.as_str(), None), |(name, port)| (name, Some(port)));
        let Some((node_index, linked)) = self.nodes.get_mut(name) else {
            return flaw(written, format!("there is no HCA or switch `{name}`"));
        };
        let index = match port {
            None => linked.iter().position(|&linked| !linked),
            Some(port) => port.parse::<usize>().ok().and_then(|port| port.checked_sub(1)),
        };
        match index.and_then(|index| Some((index, linked.get_mut(index)?))) {
            Some((index, linked @ false)) => {
                *linked = true;
                Ok(End { node: *node_index, port: index as u8 + 1 })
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

fn check_name(written: &Spanned<String>) -> Result<(), Flaw> {
    let name = written.get_ref();
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        let length = name.len();
        return flaw(
            written,
            format!("a name has 1 to {MAX_NAME_BYTES} bytes, and this has {length}"),
        );
    }
    match name.chars().find(|&c| c == ':' || c.is_control()) {
        Some(':') => flaw(written, "a name has no colon, since that begins a port's number".into()),
        Some(control) => {
            flaw(written, format!("a name has no control character, and this has {control:?}"))
        }
        None => Ok(()),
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
