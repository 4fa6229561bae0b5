//! An RNIC's connection management, as iw_cm asks for it.

use std::net::{Ipv6Addr, SocketAddr};

use vhca_abi::{
    command::{
        Accept, CmEvent, CmEventKind, Connect, Listen, Offer, ReadDepths, Reject, Status,
        TakeCmEvent, Unlisten,
    },
    ids::{ConnectionNumber, Lid, ListenerNumber, Mac},
    limits::{MAX_READS, NO_VLAN},
};

use super::Qp;
use crate::driver::{Sim, gid_of};

const BACKLOG: u16 = 8;
const FIRST_EPHEMERAL_PORT: u16 = 0x8000;

/// One end's part of MPA's set-up.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// The READs that this end serves, and those that it asks for.
    pub depths: ReadDepths,
    /// Up to 255 bytes for the peer.
    pub private_data: &'a [u8],
}

impl Default for Terms<'_> {
    fn default() -> Self {
        Self { depths: ReadDepths { ird: MAX_READS, ord: MAX_READS }, private_data: &[] }
    }
}

/// Where an RNIC sends its SYN.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The listener's endpoint.
    pub remote: SocketAddr,
    /// The MAC address of the listener's port, or of a [`Relay`](crate::Relay).
    pub next_hop: Mac,
}

impl Destination {
    /// A TCP port at the port with this nickname.
    pub fn new(nickname: Lid, port: u16) -> Self {
        let address = Ipv6Addr::from(gid_of(nickname)).to_canonical();
        Self { remote: (address, port).into(), next_hop: vhca_wire::mac_of(nickname) }
    }
}

impl Sim {
    /// Listens at a TCP port of a node's address.
    pub fn listen(
        &mut self,
        node: usize,
        port: u16,
    ) -> Result<(ListenerNumber, Destination), Status> {
        let destination = Destination::new(self.lid(node), port);
        let command =
            Listen { local: destination.remote.into(), backlog: BACKLOG, ..Listen::default() };
        Ok((self.command(node, &command)?.listener, destination))
    }

    /// Asks for a connection, from a TCP port that the QP's number chooses.
    pub fn request_connection(
        &mut self,
        qp: &Qp,
        Destination { remote, next_hop }: Destination,
        terms: Terms<'_>,
    ) -> Result<ConnectionNumber, Status> {
        let node = qp.context.node;
        let own = Destination::new(self.lid(node), FIRST_EPHEMERAL_PORT | qp.number.0 as u16);
        let command = Connect {
            offer: self.offer(node, terms),
            qp: qp.number,
            port: 1,
            local: own.remote.into(),
            remote: remote.into(),
            next_hop,
            vlan: NO_VLAN,
            reserved: 0,
        };
        Ok(self.command(node, &command)?.connection)
    }

    /// Accepts a request, and returns the depths that `qp` has got.
    pub fn accept(
        &mut self,
        qp: &Qp,
        connection: ConnectionNumber,
        terms: Terms<'_>,
    ) -> Result<ReadDepths, Status> {
        let offer = self.offer(qp.context.node, terms);
        Ok(self.command(qp.context.node, &Accept { offer, qp: qp.number, connection })?.depths)
    }

    /// Rejects a request.
    pub fn reject(
        &mut self,
        node: usize,
        connection: ConnectionNumber,
        private_data: &[u8],
    ) -> Result<(), Status> {
        let offer = self.offer(node, Terms { private_data, ..Terms::default() });
        self.command(node, &Reject { offer, connection, reserved: 0 })
    }

    /// Takes a node's oldest CM event, with its private data.
    pub fn take_cm_event(&mut self, node: usize) -> Option<(CmEvent, Vec<u8>)> {
        let room = self.machine(node).contiguous(u8::MAX.into());
        let event = self.command(node, &TakeCmEvent { private_data: room.address() }).ok()?;
        (event.kind != CmEventKind::NONE)
            .then(|| (event, room.read(0, event.private_length.into())))
    }

    /// Connects two iWARP QPs, on nodes that have no CM event waiting. The first is the active side.
    ///
    /// `run` must move the fabric on, and carry the frames that go to `next_hop`.
    pub fn connect_by_cm(
        &mut self,
        [active, passive]: [&Qp; 2],
        terms: [Terms<'_>; 2],
        next_hop: Option<Mac>,
        mut run: impl FnMut(&mut Self),
    ) -> Result<(), Status> {
        let mut next_event = |sim: &mut Self, qp: &Qp| loop {
            run(sim);
            if let Some((event, _)) = sim.take_cm_event(qp.context.node) {
                break event;
            }
        };
        let (listener, direct) = self.listen(passive.context.node, passive.number.0 as u16)?;
        let destination = Destination { next_hop: next_hop.unwrap_or(direct.next_hop), ..direct };
        self.request_connection(active, destination, terms[0])?;
        let request = next_event(self, passive);
        self.accept(passive, request.connection, terms[1])?;
        self.command(passive.context.node, &Unlisten { listener, reserved: 0 })?;
        let is_established = next_event(self, active).kind == CmEventKind::ESTABLISHED;
        is_established.then_some(()).ok_or(Status::BAD_TRANSITION)
    }

    fn offer(&self, node: usize, Terms { depths, private_data }: Terms<'_>) -> Offer {
        let memory = self.machine(node).contiguous(private_data.len());
        memory.write(0, private_data);
        let private_length = private_data.len() as u8;
        Offer { private_data: memory.address(), private_length, depths, ..Offer::default() }
    }
}
