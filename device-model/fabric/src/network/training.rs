//! Links that come up and go down.

use vhca_abi::command::PortState;
use vhca_management::Link;

use super::{Network, Place};
use crate::topology::{Addressing, End};

impl Network {
    /// Acts on what a manager has set at a node.
    #[cold]
    pub(crate) fn apply_settings(&mut self, node_index: usize) {
        let node = self.node(node_index);
        if !node.needs_fabric() {
            return;
        }
        if node.has_partitions() && !std::mem::replace(&mut self.has_partitions, true) {
            self.update_fast_path();
        }
        self.pace.traffic.invalidate_paths();
        while let Some(port) = self.node_mut(node_index).next_retraining() {
            self.train_link(End { node: node_index, port });
        }
    }

    /// Takes the link at `end` down, and then up if it can be. Returns whether it is up.
    pub(crate) fn train_link(&mut self, end: End) -> bool {
        let ends = [Some(end), self.peer(end)];
        let link = self.agreed_link(end);
        let mut up = link.is_some();
        for end in ends.into_iter().flatten() {
            up &= match self.nodes[end.node].place {
                Place::Remote(_, tunnel) => self.outside.hosts.train(tunnel, end),
                _ => self.lets_link_up(end),
            };
        }
        for end in self.own_ends(end) {
            self.node_mut(end.node).train(end.port, link.filter(|_| up));
            self.may_have_traps.insert(end.node);
        }
        up
    }

    /// Returns the link to which the cable at `end` would train, if there is one that both ports allow.
    pub(super) fn agreed_link(&self, end: End) -> Option<Link> {
        let peer = self.peer(end)?;
        self.port(end).agree_with(self.port(peer), self.cable_faults.quality([end, peer]))
    }

    /// Pulls a cable, or plugs it in again.
    pub(crate) fn set_cut(&mut self, end: End, is_cut: bool) {
        let ends = [Some(end), self.peer(end)].into_iter().flatten();
        let mut has_changed = false;
        for end in ends {
            has_changed |= if is_cut { self.cut.insert(end) } else { self.cut.remove(&end) };
        }
        if has_changed {
            self.replug(end);
        }
    }

    /// Takes the power from an HCA, whose links then go down, or gives it back.
    pub(crate) fn set_powered(&mut self, node_index: usize, is_powered: bool) {
        let off = &mut self.powered_off;
        if if is_powered { off.remove(&node_index) } else { off.insert(node_index) } {
            self.ends_of(node_index).into_iter().for_each(|end| self.replug(end));
        }
    }

    /// Trains a link as if its cable had just been plugged in.
    pub(crate) fn replug(&mut self, end: End) {
        if self.train_link(end) && self.addressing == Addressing::Preset {
            for end in self.own_ends(end) {
                self.port_mut(end).enter(PortState::ACTIVE);
            }
        }
    }

    pub(crate) fn lets_link_up(&self, end: End) -> bool {
        self.port(end).is_enabled()
            && !self.cut.contains(&end)
            && !self.powered_off.contains(&end.node)
    }

    /// The ends of the link at `end` that are on this host.
    pub(crate) fn own_ends(&self, end: End) -> Vec<End> {
        [Some(end), self.peer(end)]
            .into_iter()
            .flatten()
            .filter(|&end| !self.is_remote(end))
            .collect()
    }
}
