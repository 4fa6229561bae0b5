//! Writing a topology as TOML.

use std::fmt::Display;

use toml::Value;
use vhca_management::{Link, Model, NodeType};

use super::{End, Member, Topology, file::FORMAT};

/// The keys of an inline table, each with its value.
#[derive(Default)]
struct Entry(Vec<String>);

impl Entry {
    fn add(&mut self, key: &str, value: impl Display) {
        self.0.push(format!("{key} = {value}"));
    }

    fn add_text(&mut self, key: &str, text: &str) {
        self.add(key, Value::from(text));
    }
}

/// TOML's integers have no room for a GUID's top bit.
fn hexadecimal(value: u64) -> Value {
    format!("{value:#018x}").into()
}

fn list(key: &str, entries: impl Iterator<Item = Entry>) -> String {
    let lines: String =
        entries.map(|entry| format!("    {{ {} }},\n", entry.0.join(", "))).collect();
    if lines.is_empty() { lines } else { format!("\n{key} = [\n{lines}]\n") }
}

impl Topology {
    /// Returns the file that reads as this topology. What has its default is left out.
    pub fn to_toml(&self) -> String {
        let hosts = self.hosts.iter().map(|host| {
            let mut entry = Entry::default();
            entry.add_text("name", &host.name);
            entry.add_text("address", &host.address.to_string());
            entry
        });
        let members = |key, node_type| {
            let members = self.members.iter().filter(|member| member.node_type == node_type);
            list(
                key,
                members.enumerate().map(|(earlier, member)| self.member_entry(earlier, member)),
            )
        };
        [
            format!("version = {}\n", FORMAT.version),
            list("host", hosts),
            members("hca", NodeType::Hca),
            members("switch", NodeType::Switch),
            members("router", NodeType::Router),
            list("link", self.links.iter().map(|&(ends, link)| self.link_entry(ends, link))),
        ]
        .concat()
    }

    fn member_entry(&self, earlier: usize, member: &Member) -> Entry {
        let mut usual = Member::new(member.node_type, earlier, &member.name, member.ports);
        let mut entry = Entry::default();
        entry.add_text("name", &member.name);
        member.node.into_iter().for_each(|node| entry.add("node", node));
        if member.ports > 1 || member.node_type != NodeType::Hca {
            entry.add("ports", member.ports);
        }
        if member.host != usual.host {
            entry.add_text("host", &self.hosts[member.host].name);
        }
        member.prefix.into_iter().for_each(|prefix| entry.add("prefix", hexadecimal(prefix)));
        if member.description != usual.description {
            entry.add_text("description", &member.description);
        }
        if member.guid != usual.guid {
            entry.add("guid", hexadecimal(member.guid));
            usual.set_guid(member.guid);
        }
        if member.system_guid != usual.system_guid {
            entry.add("system_guid", hexadecimal(member.system_guid));
        }
        if member.port_guids != usual.port_guids {
            entry.add(
                "port_guids",
                Value::Array(member.port_guids.iter().copied().map(hexadecimal).collect()),
            );
        }
        if member.lids != usual.lids {
            entry.add(
                "lids",
                Value::Array(member.lids.iter().map(|lid| i64::from(lid.0).into()).collect()),
            );
        }
        if let Some(Model { vendor, device }) = member.model {
            entry.add("vendor", format_args!("{vendor:#x}"));
            entry.add("device", format_args!("{device:#x}"));
        }
        entry
    }

    fn link_entry(&self, ends: [End; 2], link: Link) -> Entry {
        let mut entry = Entry::default();
        for (key, end) in ["from", "to"].into_iter().zip(ends) {
            entry.add_text(key, &format!("{}:{}", self.members[end.node].name, end.port));
        }
        if link.width != Link::default().width {
            entry.add_text("width", link.width.name());
        }
        if link.speed != Link::default().speed {
            entry.add_text("speed", link.speed.name());
        }
        entry
    }
}
