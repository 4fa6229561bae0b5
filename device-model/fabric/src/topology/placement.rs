//! Choosing the HCAs that get a guest.

use std::collections::HashMap;

use vhca_abi::limits::MAX_PORTS;
use vhca_management::NodeType;

use super::{
    MAX_NODE_HCAS, MAX_NODES, Topology,
    member::{find, some_of},
};

fn check_count(count: usize) -> Result<(), String> {
    let is_valid = (1..=MAX_NODES.into()).contains(&count);
    is_valid.then_some(()).ok_or(format!("a cluster has 1 to {MAX_NODES} nodes"))
}

impl Topology {
    /// Gives `count` HCAs a guest each, in place of the guests that the file has. The first is the
    /// HCA on which a dump was taken, and the others are spread over the subnets and their switches.
    pub fn place_by_count(&mut self, count: u8) -> Result<(), String> {
        check_count(count.into())?;
        let peers = self.peers();
        let attached = |index: usize| {
            let hca = &self.members[index];
            let (end, subnet) = self
                .subnets
                .first_of(index)
                .filter(|_| hca.is_in_host() && hca.ports <= MAX_PORTS)?;
            Some((index, peers[index][usize::from(end.port)]?.node, subnet))
        };
        let others = (0..self.members.len()).filter(|&index| Some(index) != self.origin);
        let candidates: Vec<_> =
            self.origin.into_iter().chain(others).filter_map(attached).collect();

        let mut switches_by_subnet = vec![0; self.subnets.list.len()];
        // By switch: its place in its subnet, and its HCAs so far.
        let mut switches = HashMap::new();
        let mut ranked = Vec::new();
        for &(index, switch, subnet) in &candidates {
            if self.subnets.is_managed(subnet, candidates[0].2) {
                let (place, hcas) = switches.entry(switch).or_insert_with(|| {
                    switches_by_subnet[subnet] += 1;
                    (switches_by_subnet[subnet], 0)
                });
                *hcas += 1;
                ranked.push(((*hcas, *place), index));
            }
        }
        if ranked.len() < count.into() {
            return Err(format!(
                "a node needs an HCA with a link and at most {MAX_PORTS} ports, and only {} qualify",
                ranked.len()
            ));
        }
        ranked.sort_by_key(|&(rank, _)| rank);
        self.remove_guests();
        for (guest, (_, index)) in (0..count).zip(ranked) {
            self.members[index].node = Some(guest);
        }
        self.check_routes()
    }

    /// Gives a guest to each of `names`, in place of the guests that the file has. A host's name
    /// stands for all its HCAs.
    pub fn place_by_names(&mut self, names: &[String]) -> Result<(), String> {
        check_count(names.len())?;
        self.remove_guests();
        let found: Vec<_> =
            names.iter().map(|name| self.find_hcas(name)).collect::<Result<_, _>>()?;
        for (guest, hcas) in (0..).zip(found) {
            for index in hcas {
                let hca = &mut self.members[index];
                if hca.node.replace(guest).is_some() {
                    return Err(format!("the HCA `{}` is named twice", hca.name));
                }
            }
        }
        self.check_routes()
    }

    fn remove_guests(&mut self) {
        self.members.iter_mut().for_each(|member| member.node = None);
    }

    fn find_hcas(&self, name: &str) -> Result<Vec<usize>, String> {
        let mut found = find(&self.members, name);
        found.retain(|&index| self.members[index].node_type == NodeType::Hca);
        let hcas = || found.iter().map(|&index| &self.members[index]);
        let Some(first) = hcas().next() else {
            let mut known: Vec<_> = self
                .members
                .iter()
                .filter(|it| it.is_in_host())
                .map(|it| it.name.as_str())
                .collect();
            known.sort_by_key(|known| !known.contains(name));
            return Err(format!(
                "there is no HCA `{name}`; there are {}",
                some_of(known.into_iter())
            ));
        };
        let is_one_host = |other: &super::Member| {
            other.description != first.description && other.host == first.host
        };
        if found.len() > MAX_NODE_HCAS || !hcas().skip(1).all(is_one_host) {
            let names = some_of(hcas().map(|hca| hca.name.as_str()));
            return Err(format!(
                "`{name}` stands for {} HCAs that cannot be one node's; name one of {names}",
                found.len()
            ));
        }
        if let Some(hca) = hcas().find(|hca| hca.ports > MAX_PORTS) {
            return Err(format!(
                "a node's HCA has at most {MAX_PORTS} ports, and `{}` has {}",
                hca.name, hca.ports
            ));
        }
        Ok(found)
    }

    /// Returns the names of a guest's HCAs.
    pub fn hcas_of(&self, guest: u8) -> impl Iterator<Item = &str> {
        self.members.iter().filter(move |hca| hca.node == Some(guest)).map(|hca| hca.name.as_str())
    }
}
