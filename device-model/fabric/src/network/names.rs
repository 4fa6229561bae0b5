//! Finding the HCAs, nodes and links that a user names.

use vhca_faults::RuleError;
use vhca_management::NodeType;

use super::{Network, Place};
use crate::topology::{
    Addressing, End,
    member::{find, some_of},
};

impl Network {
    /// The node that `name` stands for, if there is one. `nodeN` is the first HCA of its guest.
    fn find_node(&self, name: &str) -> Result<Option<usize>, RuleError> {
        let found = find(&self.members, name);
        let is_one_guest = |pair: &[usize]| {
            let guest = self.members[pair[0]].node;
            guest.is_some() && guest == self.members[pair[1]].node
        };
        if !found.windows(2).all(is_one_guest) {
            let names = some_of(found.iter().map(|&it| self.members[it].name.as_str()));
            return Err(RuleError::new(
                name,
                format!("several HCAs or switches match this name; choose one of {names}"),
            ));
        }
        Ok(found.first().copied())
    }

    /// The index of the HCA with this name, which must have a guest on this host.
    pub(crate) fn find_hca(&self, name: &str) -> Result<usize, RuleError> {
        match self.find_node(name)?.map(|node_index| &self.nodes[node_index].place) {
            Some(&Place::Local(index)) => Ok(index),
            Some(Place::Remote(..)) => Err(RuleError::elsewhere(name)),
            _ => {
                let is_partial =
                    self.nodes.iter().any(|node| matches!(node.place, Place::Remote(..)));
                let here = if is_partial { "on this host " } else { "" };
                let known = some_of(self.hcas.iter().map(|hca| hca.node().name.as_str()));
                Err(RuleError::new(
                    name,
                    format!("no node has an HCA of this name; {here}there are {known}"),
                ))
            }
        }
    }

    /// Returns the node of the HCA with this name, which on Ethernet need not be a vhca.
    pub(crate) fn find_end_node(
        &self,
        name: &str,
        may_be_remote: bool,
    ) -> Result<usize, RuleError> {
        let is_other = |&node_index: &usize| match &self.nodes[node_index].place {
            // Only preset LIDs are known here.
            Place::Remote(..) => may_be_remote && self.addressing == Addressing::Preset,
            Place::Passive(node) => self.is_ethernet() && node.node_type == NodeType::Hca,
            Place::Local(_) => false,
        };
        let other = self.find_node(name)?.filter(is_other);
        other.map_or_else(|| Ok(self.local[self.find_hca(name)?]), Ok)
    }

    /// The nodes of the HCAs of a guest, which must be on this host.
    pub(crate) fn find_guest(&self, guest: u8) -> Result<Vec<usize>, RuleError> {
        let own: Vec<_> =
            (0..self.members.len()).filter(|&it| self.members[it].node == Some(guest)).collect();
        let name = format!("node{guest}");
        match own.first().map(|&node_index| &self.nodes[node_index].place) {
            Some(Place::Remote(..)) => Err(RuleError::elsewhere(name)),
            Some(_) => Ok(own),
            None => {
                let last = self.members.iter().filter_map(|member| member.node).max().unwrap_or(0);
                Err(RuleError::new(name, format!("there is no such node; the last is node{last}")))
            }
        }
    }

    /// The port that `name:port` names, or each linked port of `name`.
    pub(crate) fn find_links(&self, place: &str) -> Result<Vec<End>, RuleError> {
        // A description can have colons of its own.
        let (found, port) = match (self.find_node(place)?, place.rsplit_once(':')) {
            (None, Some((name, port))) => (self.find_node(name)?, Some(port)),
            (found, _) => (found, None),
        };
        let Some(node_index) = found else {
            let known = some_of(self.members.iter().map(|member| member.name.as_str()));
            let cause = format!("there is no HCA or switch of this name; there are {known}");
            return Err(RuleError::new(place, cause));
        };
        let mut ends = self.ends_of(node_index);
        ends.retain(|end| port.is_none_or(|port| port.parse() == Ok(end.port)));
        if ends.is_empty() {
            return Err(RuleError::new(place, "no link ends there"));
        }
        ends.retain(|&end| !self.own_ends(end).is_empty());
        if ends.is_empty() { Err(RuleError::elsewhere(place)) } else { Ok(ends) }
    }
}
