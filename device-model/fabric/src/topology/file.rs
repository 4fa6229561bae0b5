//! Reading a topology in TOML.

use std::{collections::HashMap, net::SocketAddr};

use serde::Deserialize;
use toml::{Spanned, de::Deserializer};
use vhca_abi::{ids::Lid, limits::MAX_PORTS};
use vhca_format::{Document, FileError, Flaw, Format, line_at, toml_flaw};
use vhca_management::{Link, Model, NodeType, Speed, Width};

use super::{
    End, Host, MAX_FILE_BYTES, MAX_NODE_HCAS, MAX_NODES, Member, Topology, max_members,
    member::{MAX_NAME_BYTES, max_ports, noun, parse_guid, shared_guid},
};

pub(super) const FORMAT: Format =
    Format { name: "topology", version: 1, max_bytes: MAX_FILE_BYTES };
const MAX_HOSTS: usize = 128;
/// The states of this many links fit one datagram that no network needs to fragment.
const MAX_SHARED_LINKS: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    host: Vec<Spanned<HostEntry>>,
    #[serde(default)]
    hca: Vec<Spanned<MemberEntry>>,
    #[serde(default)]
    switch: Vec<Spanned<MemberEntry>>,
    #[serde(default)]
    router: Vec<Spanned<MemberEntry>>,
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
struct MemberEntry {
    name: Spanned<String>,
    ports: Option<Spanned<i64>>,
    node: Option<Spanned<i64>>,
    host: Option<Spanned<String>>,
    prefix: Option<Spanned<String>>,
    description: Option<Spanned<String>>,
    guid: Option<Spanned<String>>,
    system_guid: Option<Spanned<String>>,
    port_guids: Option<Spanned<Vec<Spanned<String>>>>,
    lids: Option<Spanned<Vec<u16>>>,
    vendor: Option<Spanned<u32>>,
    device: Option<u16>,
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

pub(super) fn read(text: &str) -> Result<Topology, FileError> {
    if !text.contains("version") && !text.contains("[[") && !text.trim().is_empty() {
        return Err(FileError::new(
            "this is neither TOML that begins with `version = 1`, nor the output of ibnetdiscover, nor a file of ibsim's".into(),
        ));
    }
    FORMAT.read(text.as_bytes(), interpret)
}

fn interpret(document: Document<'_>) -> Result<Topology, Flaw> {
    let file = File::deserialize(Deserializer::from(document.top)).map_err(toml_flaw)?;
    if let Some(extra) = file.host.get(MAX_HOSTS) {
        return flaw(extra, format!("a topology has at most {MAX_HOSTS} hosts"));
    }
    let mut reader = Reader::default();
    file.host.iter().try_for_each(|host| reader.host(host.get_ref()))?;
    let lists = [
        (NodeType::Hca, &file.hca),
        (NodeType::Switch, &file.switch),
        (NodeType::Router, &file.router),
    ];
    let mut members = Vec::new();
    for (node_type, entries) in lists {
        let (most, plural) = max_members(node_type);
        if let Some(extra) = entries.get(most) {
            return flaw(extra, format!("a topology has at most {most} {plural}"));
        }
        for (earlier, entry) in entries.iter().enumerate() {
            members.push(reader.member(node_type, earlier, entry)?);
        }
    }
    let entries: Vec<_> = lists.into_iter().flat_map(|(_, entries)| entries).collect();
    if let Some((guid, [first, second])) = shared_guid(&members) {
        let line = line_at(document.text.as_bytes(), entries[first].span().start);
        return flaw(
            entries[second],
            format!("`{}` on line {line} has the GUID {guid:#018x} too", members[first].name),
        );
    }
    let links = file.link.iter().map(|link| reader.link(link)).collect::<Result<_, _>>()?;
    let mut topology =
        Topology::new(members, links).or_else(|(index, problem)| flaw(entries[index], problem))?;
    topology.hosts = reader.hosts;
    if let Some(router) =
        file.router.first().filter(|_| topology.is_routed() && !topology.hosts.is_empty())
    {
        return flaw(router, "a topology with several subnets cannot span hosts".into());
    }
    topology.check_routes().map_err(|problem| (None, problem))?;
    match (0..topology.nodes()).find(|node| !reader.node_hcas.contains_key(node)) {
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

    fn member(
        &mut self,
        node_type: NodeType,
        earlier: usize,
        spanned: &'a Spanned<MemberEntry>,
    ) -> Result<Member, Flaw> {
        let entry = spanned.get_ref();
        check_name(&entry.name)?;
        let most = if entry.node.is_some() { MAX_PORTS } else { max_ports(node_type) };
        let ports = match (&entry.ports, node_type) {
            (Some(ports), _) => number(ports, &format!("{}'s ports", noun(node_type)), 1, most)?,
            (None, NodeType::Hca) => 1,
            (None, NodeType::Router) => 2,
            (None, NodeType::Switch) => return flaw(spanned, "missing field `ports`".into()),
        };
        let name = entry.name.get_ref();
        let mut member = Member::new(node_type, earlier, name, ports);
        if let Some(host) = &entry.host {
            let index = self.hosts.iter().position(|known| known.name == *host.get_ref());
            member.host = index
                .map_or_else(|| flaw(host, format!("there is no host `{}`", host.get_ref())), Ok)?;
        }
        self.places.push(member.host);
        if self.nodes.insert(name, (self.nodes.len(), vec![false; ports.into()])).is_some() {
            return flaw(&entry.name, format!("the name `{name}` is used twice"));
        }
        member.node = entry.node.as_ref().map(|node| self.guest(node, &member)).transpose()?;
        identify(&mut member, entry)?;
        Ok(member)
    }

    fn guest(&mut self, written: &Spanned<i64>, hca: &Member) -> Result<u8, Flaw> {
        if hca.node_type != NodeType::Hca {
            return flaw(written, "only an HCA has a `node`".into());
        }
        let node = number(written, "a node's number", 0, MAX_NODES - 1)?;
        let (host, hcas) = self.node_hcas.entry(node).or_insert((hca.host, 0));
        if *host != hca.host {
            let host = &self.hosts[*host].name;
            return flaw(written, format!("node {node} already has an HCA on the host `{host}`"));
        }
        *hcas += 1;
        if *hcas > MAX_NODE_HCAS {
            return flaw(written, format!("a node has at most {MAX_NODE_HCAS} HCAs"));
        }
        Ok(node)
    }

    fn link(&mut self, entry: &LinkEntry) -> Result<([End; 2], Link), Flaw> {
        let widths = Width::ALL.map(|width| (width.name(), width));
        let speeds = Speed::ALL.map(|speed| (speed.name(), speed));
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

/// Gives `member` the ids and addresses that its entry has.
fn identify(member: &mut Member, entry: &MemberEntry) -> Result<(), Flaw> {
    if let Some(written) = &entry.description {
        let description = written.get_ref();
        if description.len() > MAX_NAME_BYTES || description.contains(char::is_control) {
            return flaw(
                written,
                format!(
                    "a description has at most {MAX_NAME_BYTES} bytes, and no control character"
                ),
            );
        }
        member.description.clone_from(description);
    }
    if let Some(written) = &entry.guid {
        member.set_guid(hexadecimal(written, "GUID")?);
    }
    if let Some(written) = &entry.system_guid {
        member.system_guid = hexadecimal(written, "GUID")?;
    }
    if let Some(written) = &entry.port_guids {
        let guids = for_each_port(written, member)?.iter().map(|it| hexadecimal(it, "GUID"));
        member.port_guids = guids.collect::<Result<_, _>>()?;
    }
    if let Some(written) = &entry.lids {
        member.lids = for_each_port(written, member)?.iter().copied().map(Lid).collect();
        if member.lids.iter().any(|lid| lid.0 >= Lid::FIRST_MULTICAST.0) {
            return flaw(written, format!("a port's LID is below {}", Lid::FIRST_MULTICAST.0));
        }
    }
    if let Some(written) = entry.vendor.as_ref().filter(|vendor| *vendor.get_ref() >> 24 != 0) {
        return flaw(written, "a vendor's id has 24 bits".into());
    }
    if entry.vendor.is_some() || entry.device.is_some() {
        let vendor = entry.vendor.as_ref().map_or(0, |vendor| *vendor.get_ref());
        member.model = Some(Model { vendor, device: entry.device.unwrap_or(0) });
    }
    match &entry.prefix {
        Some(written) if !member.is_switch() => {
            return flaw(written, "only a switch has a `prefix`".into());
        }
        Some(written) => member.prefix = Some(hexadecimal(written, "prefix")?),
        None => {}
    }
    Ok(())
}

fn for_each_port<'a, T>(written: &'a Spanned<Vec<T>>, member: &Member) -> Result<&'a [T], Flaw> {
    match (written.get_ref().len(), member.lids.len()) {
        (given, needed) if given == needed => Ok(written.get_ref()),
        (given, needed) => flaw(
            written,
            format!(
                "expected {needed} entries, one for each port or one for a switch, but found {given}"
            ),
        ),
    }
}

fn hexadecimal(written: &Spanned<String>, what: &str) -> Result<u64, Flaw> {
    let value = parse_guid(written.get_ref()).filter(|&value| value != 0);
    value.map_or_else(
        || flaw(written, format!("a {what} is 0x and up to 16 hexadecimal digits, not all zero")),
        Ok,
    )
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
