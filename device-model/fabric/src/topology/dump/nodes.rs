//! The nodes of a dump, from all the lines that mention each.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::ids::Lid;
use vhca_management::NodeType;

use super::{
    Conflict, names,
    records::Record,
    syntax::{Mention, read_id},
};
use crate::topology::{
    max_members,
    member::{Member, max_ports, noun},
};

/// No dump has the GUID of a port with no link. It gets vhca's own plus this, since the dump may have
/// been taken from vhca.
const UNLINKED_GUID_OFFSET: u64 = 1 << 24;

pub(super) struct Draft<'a> {
    /// The line of its record, or else of its first mention.
    pub(super) line: usize,
    pub(super) id: &'a str,
    pub(super) node_type: NodeType,
    pub(super) record: Option<&'a Record<'a>>,
    guid: u64,
    ports: u8,
    description: Option<&'a str>,
    /// What other records call it. With `--node-name-map`, that is not an HCA's description.
    alias: Option<&'a str>,
    /// By port, each with its line.
    port_guids: BTreeMap<u8, (u64, usize)>,
    lids: BTreeMap<u8, (Lid, usize)>,
    /// Two lines that give one of its ports different LIDs.
    pub(super) lid_conflict: Option<[usize; 2]>,
}

#[derive(Default)]
pub(super) struct Drafts<'a> {
    pub(super) list: Vec<Draft<'a>>,
    by_id: HashMap<&'a str, usize>,
    /// The drafts of each type.
    counts: [usize; 3],
}

impl<'a> Drafts<'a> {
    pub(super) fn add_record(&mut self, record: &'a Record<'a>) -> Result<(), Conflict> {
        let &Record { line, header, node_type, guid, guid_line, .. } = record;
        if let Some(&first) = self.by_id.get(header.id) {
            return Err(Conflict::of([self.list[first].line, line], "one node has two records"));
        }
        if let Some(guid_line) =
            guid_line.filter(|_| read_id(header.id).is_some_and(|id| id != (node_type, guid)))
        {
            return Err(Conflict::of(
                [guid_line, line],
                "the record's GUID or type is not that of its id",
            ));
        }
        if !(1..=max_ports(node_type)).contains(&header.port) {
            return Err(Conflict::of(
                [line],
                format!("{} has 1 to {} ports", noun(node_type), max_ports(node_type)),
            ));
        }
        let index = self.add(line, header.id, node_type, guid)?;
        let draft = &mut self.list[index];
        draft.record = Some(record);
        draft.ports = header.port;
        draft.description = header.description;
        if node_type == NodeType::Switch {
            draft.note_addresses(line, &header)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        line: usize,
        id: &'a str,
        node_type: NodeType,
        guid: u64,
    ) -> Result<usize, Conflict> {
        let (most, plural) = max_members(node_type);
        self.counts[node_type as usize - 1] += 1;
        if self.counts[node_type as usize - 1] > most {
            return Err(Conflict::of([line], format!("a topology has at most {most} {plural}")));
        }
        if guid == 0 {
            return Err(Conflict::of([line], "no node has the GUID 0"));
        }
        self.by_id.insert(id, self.list.len());
        self.list.push(Draft {
            line,
            id,
            node_type,
            record: None,
            guid,
            ports: 0,
            description: None,
            alias: None,
            port_guids: BTreeMap::new(),
            lids: BTreeMap::new(),
            lid_conflict: None,
        });
        Ok(self.list.len() - 1)
    }

    /// Notes what `line` says of a port. Returns the index of its node.
    pub(super) fn mention(
        &mut self,
        line: usize,
        mention: &Mention<'a>,
    ) -> Result<usize, Conflict> {
        let index = match self.by_id.get(mention.id) {
            Some(&index) => index,
            None => self.add_unrecorded(line, mention)?,
        };
        let draft = &mut self.list[index];
        let node_type = draft.node_type;
        if mention.node_type.is_some_and(|said| said != node_type) {
            return Err(Conflict::of([draft.line, line], "the lines give one node two types"));
        }
        if draft.record.is_none() {
            draft.ports = draft.ports.max(mention.port).min(max_ports(node_type));
            draft.description = draft.description.or(mention.description);
        }
        if !(1..=draft.ports).contains(&mention.port) {
            let problem = format!("`{}` has no port {}", draft.id, mention.port);
            return Err(Conflict::of([draft.line, line], problem));
        }
        draft.alias = draft.alias.or(mention.description);
        draft.note_addresses(line, mention)?;
        Ok(index)
    }

    /// A report has no records, and a link to an HCA says nearly all that its record would.
    fn add_unrecorded(&mut self, line: usize, mention: &Mention<'a>) -> Result<usize, Conflict> {
        let known = match read_id(mention.id) {
            Some(id) => Some(id).filter(|id| id.0 != NodeType::Switch),
            None => mention.node_type.zip(mention.port_guid),
        };
        let (node_type, guid) = known.ok_or_else(|| {
            Conflict::of(
                [line],
                format!("`{}` has no record, so the file may be cut short", mention.id),
            )
        })?;
        self.add(line, mention.id, node_type, guid)
    }
}

impl Draft<'_> {
    /// Returns the place of a port's addresses in a member's lists.
    fn place_of(&self, port: u8) -> u8 {
        if self.node_type == NodeType::Switch { 0 } else { port - 1 }
    }

    fn note_addresses(&mut self, line: usize, mention: &Mention<'_>) -> Result<(), Conflict> {
        let place = self.place_of(mention.port);
        if let Some(lid) = mention.lid {
            let (known, first) = *self.lids.entry(place).or_insert((lid, line));
            self.lid_conflict = self.lid_conflict.or((known != lid).then_some([first, line]));
        }
        let Some(guid) = mention.port_guid.filter(|&guid| guid != 0) else { return Ok(()) };
        match *self.port_guids.entry(place).or_insert((guid, line)) {
            (known, first) if known != guid => {
                Err(Conflict::of([first, line], "the lines give one port two GUIDs"))
            }
            _ => Ok(()),
        }
    }

    /// The text from which the node's name is made.
    pub(super) fn label(&self) -> String {
        let is_ibsims = read_id(self.id).is_none() && self.record.is_some();
        names::description(if is_ibsims {
            self.id
        } else {
            self.alias.or(self.description).unwrap_or(self.id)
        })
    }

    /// Returns the member, as yet without a name. `has_link` tells of each port.
    pub(super) fn member(&self, earlier: usize, has_link: impl Fn(u8) -> bool) -> Member {
        let mut member = Member::new(self.node_type, earlier, "", self.ports);
        member.description = names::description(self.description.unwrap_or(self.id));
        member.guid = self.guid;
        member.system_guid = self.record.and_then(|record| record.system_guid).unwrap_or(self.guid);
        member.model = self.record.and_then(|record| record.model);
        let is_switch = member.is_switch();
        for (place, (guid, lid)) in (0..).zip(member.port_guids.iter_mut().zip(&mut member.lids)) {
            *lid = self.lids.get(&place).map_or(Lid(0), |&(lid, _)| lid);
            match self.port_guids.get(&place) {
                Some(&(known, _)) => *guid = known,
                None if is_switch => *guid = self.guid,
                None if has_link(place + 1) => *guid = self.guid.wrapping_add(1 + u64::from(place)),
                None => *guid += UNLINKED_GUID_OFFSET,
            }
        }
        member
    }
}
