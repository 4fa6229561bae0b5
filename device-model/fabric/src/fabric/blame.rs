//! Saying why packets have not arrived, or have not been answered.

use vhca_abi::{
    command::PortState,
    ids::{Lid, QpNumber},
};
use vhca_hca::{PeerQuery, QpContext};
use vhca_management::NodeType;
use vhca_wire::{FOREIGN, Gid};

use super::Fabric;
use crate::{network::losses::Loss, topology::End};

impl Fabric {
    /// Returns the index of the HCA that a request of HCA `index` is for.
    pub(super) fn responder_of(&self, index: usize, question: &PeerQuery) -> Option<usize> {
        let hcas = &self.network.hcas;
        let sender = hcas[index].node().port(question.port);
        hcas.iter().position(|hca| hca.node().is_reached(sender, question.to.0, question.gid))
    }

    /// Says why a request of HCA `index` was refused, or not answered.
    pub(super) fn blame(&self, index: usize, question: &PeerQuery) -> String {
        let network = &self.network;
        let (lid, _) = question.to;
        let from = End { node: network.local[index], port: question.port };
        let peer = self.responder_of(index, question);
        let is_closed = !network.is_ethernet() && self.hosts().is_empty();
        if peer.is_none() && is_closed {
            let is_router =
                |&[_, end]: &[End; 2]| network.node(end.node).node_type == NodeType::Router;
            let loss = network.losses.cause(question.to, question.psn);
            return match loss
                .filter(|_| network.path(from, lid).last().is_some_and(|link| is_router(&link)))
            {
                Some(cause) => format!("its packets were lost, since {cause}"),
                None => "no HCA of a node has that LID".into(),
            };
        }
        let obstacle = || {
            let mut ends = network.path(from, lid).flatten();
            let down = ends.find(|&end| network.port(end).state != PortState::ACTIVE);
            self.blame_netdev(from, question)
                .or_else(|| self.blame_mac(index, peer, question))
                .or(down.map(|end| format!("the link at {} is not active", network.name_of(end))))
        };
        let responder = || network.hcas[peer?].explain_to_peer(&self.envs[peer?], question);
        let loss = |to, what| {
            let cause = network.losses.cause(to, question.psn)?;
            Some(format!("{what} were lost, since {cause}"))
        };
        let cause = match question.was_refused {
            true => responder(),
            false => obstacle()
                .or_else(|| loss(question.to, "its packets"))
                .or_else(|| loss(question.from, "the answers"))
                .or_else(|| {
                    loss(
                        (
                            self.qp_context(peer?, question.to.1)?.attributes.path.lid,
                            question.from.1,
                        ),
                        "the answers",
                    )
                })
                .or_else(responder),
        };
        cause.unwrap_or_else(|| {
            match (peer, question.was_refused) {
                (None, _) => "its side is not known, since it is another device, or on another host",
                (_, true) => "it has since been reset",
                _ => "no packet was seen to be lost, so the answer may have taken longer than the timeout",
            }
            .into()
        })
    }

    /// Explains the UC and UD messages of processes that the network has lost, to their senders.
    pub(super) fn report_losses(&mut self) {
        for Loss { from, qp, is_datagram, lid, cause } in self.network.losses.take_news() {
            let Some(index) = self.network.local.iter().position(|&node| node == from) else {
                continue;
            };
            if self.qp_context(index, qp).is_some_and(|qp| !qp.wq.is_privileged()) {
                let what = if is_datagram { "datagram" } else { "UC message" };
                let text = format!("a {what} to {} was lost, since {cause}", self.name_of_lid(lid));
                self.envs[index].report_loss(qp, &text);
            }
        }
    }

    fn name_of_lid(&self, lid: Lid) -> String {
        match self.network.port_named(lid) {
            Some(end) => self.network.name_of(end),
            None if self.network.is_ethernet() => "another host".into(),
            None => format!("LID {}", lid.0),
        }
    }

    fn qp_context(&self, index: usize, qp: QpNumber) -> Option<QpContext> {
        self.network.hcas[index].contexts()?.qps.peek(&self.envs[index], qp.0)
    }

    /// Names the netdev, at either end, that keeps a request or its answer from passing.
    fn blame_netdev(&self, from: End, question: &PeerQuery) -> Option<String> {
        let network = &self.network;
        [Some(from), network.port_named(question.to.0)].into_iter().flatten().find_map(|end| {
            let netdev = network.port(end).netdev();
            let name = network.name_of(end);
            if !netdev.is_up {
                return Some(format!("the netdev of {name} is down, or missing"));
            }
            (netdev.mtu.bytes() < question.longest_payload).then(|| {
                format!(
                    "its packets have up to {} bytes of payload, and the active MTU of {name} is {}",
                    question.longest_payload,
                    netdev.mtu.bytes()
                )
            })
        })
    }

    /// Names an IP address, at either end, that is a port's but resolves to another MAC address.
    fn blame_mac(&self, index: usize, peer: Option<usize>, question: &PeerQuery) -> Option<String> {
        let network = &self.network;
        let requester = self.qp_context(index, question.from.1);
        let responder = peer.and_then(|peer| self.qp_context(peer, question.to.1));
        [requester, responder].into_iter().flatten().find_map(|qp| {
            let path = qp.attributes.path;
            let mac = path.mac().filter(|&mac| network.current_nickname(mac) == FOREIGN)?;
            let has_gid = |&end: &End| network.port(end).gids().any(|(_, entry)| entry.gid == Gid(path.gid));
            let end = network.by_nickname.iter().copied().find(has_gid)?;
            Some(format!(
                "{} resolves to the MAC address {mac}, as on a macvlan, and {} takes RoCE packets only for its own, {}",
                Gid(path.gid).ip(),
                network.name_of(end),
                network.port(end).mac()
            ))
        })
    }
}
