//! Finding the HCAs, nodes and links that a user names.

use vhca_faults::RuleError;

use super::{Network, Place};
use crate::topology::{Addressing, End};

impl Network {
    /// The index of the HCA with this name, which must have a guest on this host.
    pub(crate) fn find_hca(&self, name: &str) -> Result<usize, RuleError> {
        if self
            .nodes
            .iter()
            .any(|it| matches!(&it.place, Place::Remote(node, _) if node.description == name))
        {
            return Err(RuleError::elsewhere(name));
        }
        let names = || self.hcas.iter().map(|hca| hca.node().description.as_str());
        names().position(|own| own == name).ok_or_else(|| {
            let is_partial = self.nodes.iter().any(|node| matches!(node.place, Place::Remote(..)));
            let here = if is_partial { "on this host " } else { "" };
            let known = some_of(names());
            RuleError::new(
                name,
                format!("no node has an HCA of this name; {here}there are {known}"),
            )
        })
    }

    /// Returns the node of the HCA with this name, which on Ethernet need not be a vhca.
    pub(crate) fn find_end_node(
        &self,
        name: &str,
        may_be_remote: bool,
    ) -> Result<usize, RuleError> {
        let is_other = |&node_index: &usize| match &self.nodes[node_index].place {
            // Only preset LIDs are known here.
            Place::Remote(node, _) => {
                may_be_remote && self.addressing == Addressing::Preset && node.description == name
            }
            Place::Passive(node) => {
                self.is_ethernet() && node.tables.is_none() && node.description == name
            }
            Place::Local(_) => false,
        };
        let other = (0..self.beyond().node).find(is_other);
        other.map_or_else(|| Ok(self.local[self.find_hca(name)?]), Ok)
    }

    /// The nodes of the HCAs of a guest, which must be on this host.
    pub(crate) fn find_guest(&self, guest: u8) -> Result<Vec<usize>, RuleError> {
        let own: Vec<_> =
            (0..self.guests.len()).filter(|&it| self.guests[it] == Some(guest)).collect();
        let name = format!("node{guest}");
        match own.first().map(|&node_index| &self.nodes[node_index].place) {
            Some(Place::Remote(..)) => Err(RuleError::elsewhere(name)),
            Some(_) => Ok(own),
            None => {
                let last = self.guests.iter().flatten().max().unwrap_or(&0);
                Err(RuleError::new(name, format!("there is no such node; the last is node{last}")))
            }
        }
    }

    /// The port that `name:port` names, or each linked port of `name`.
    pub(crate) fn find_links(&self, place: &str) -> Result<Vec<End>, RuleError> {
        let (name, port) =
            place.split_once(':').map_or((place, None), |(name, port)| (name, Some(port)));
        let names =
            || (0..self.beyond().node).map(|node_index| self.node(node_index).description.as_str());
        let Some(node_index) = names().position(|own| own == name) else {
            let known = some_of(names());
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

fn some_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 10;
    let mut names: Vec<_> = names.take(MOST + 1).collect();
    names.get_mut(MOST).into_iter().for_each(|last| *last = "and more");
    names.join(", ")
}
