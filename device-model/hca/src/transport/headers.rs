//! A packet's addresses: filling them in for the QP's peer, and checking those that arrive.

use vhca_abi::{
    ids::{Lid, Psn, QpNumber},
    qp::{Migration, Path},
};
use vhca_wire::{Bth, Gid, Grh, Headers, Lrh, Operation, Service, peer_gid};

use super::qp::Qp;

impl Qp<'_, '_> {
    /// Returns the headers of a packet to the peer of a connected QP.
    #[inline(always)]
    pub(super) fn headers(&self, service: Service, psn: Psn, operation: Operation) -> Headers {
        let attributes = &self.context.attributes;
        self.headers_to(&attributes.path, attributes.remote_qp, service, psn, operation)
    }

    #[inline(always)]
    pub(super) fn headers_to(
        &self,
        path: &Path,
        destination: QpNumber,
        service: Service,
        psn: Psn,
        operation: Operation,
    ) -> Headers {
        let port = self.port();
        let is_directed = path.lid == Lid::PERMISSIVE;
        let mut lrh = Lrh {
            destination: path.lid,
            source: if is_directed { path.lid } else { port.lid_with(path.source_bits) },
            service_level: path.service_level,
        };
        let grh = (path.global != 0).then(|| match path.mac() {
            Some(next_hop) => {
                let grh;
                (lrh, grh) = port.route_through(path, next_hop);
                grh
            }
            None => Grh {
                destination: Gid(path.gid),
                source: port.gid(),
                flow_label: path.flow_label,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
                ethernet: None,
            },
        });
        let bth = Bth {
            destination,
            psn,
            pkey: port.pkey(self.context.attributes.pkey_index),
            migrated: self.context.attributes.migration == Migration::MIGRATED,
            solicited: false,
            ack_request: false,
        };
        Headers { lrh, grh, bth, service, operation }
    }

    /// Returns whether a packet comes from the far end of `path`. The peer may send from any LID of
    /// its port, and a subnet has one LMC, so our own LMC says how many those are.
    #[inline(always)]
    pub(super) fn is_from(&self, headers: &Headers, path: &Path) -> bool {
        if let Some(Grh { ethernet: Some(_), source, .. }) = &headers.grh {
            return source.0 == path.gid;
        }
        let difference = headers.lrh.source.0 ^ path.lid.0;
        difference == 0
            || difference >> self.port().lmc == 0
            || self.is_routed_from(headers.grh.map(|grh| grh.source), path)
    }

    /// A peer in another subnet is known by its GID, since its packets may come by way of any router.
    #[cold]
    fn is_routed_from(&self, source: Option<Gid>, path: &Path) -> bool {
        source.is_some_and(|source| {
            Some(source) == peer_gid(path) && source.prefix() != self.port().prefix
        })
    }

    /// Returns the entry of the P_Key table that admits a packet. The GSI QP is in every partition
    /// of its port, and the SMI QP ignores the P_Key.
    #[inline(always)]
    pub(super) fn pkey_index_of(&self, headers: &Headers) -> Option<u16> {
        let own = self.context.attributes.pkey_index;
        match self.number.on_wire() {
            QpNumber(0) => Some(0),
            QpNumber(1) => self.port().find_pkey(headers.bth.pkey),
            _ => self.port().admits(own, headers.bth.pkey).then_some(own),
        }
    }
}
