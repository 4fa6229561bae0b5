// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about an RNIC's listeners and connections.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::super::ids::{ConnectionNumber, DmaAddress, ListenerNumber, Mac, QpNumber};

codes! {
    /// What has become of a connection.
    enum CmEventKind: u8 {
        /// No CM event is waiting.
        NONE = 0,
        /// A peer has sent an MPA request to a listener, and waits for `ACCEPT` or `REJECT`.
        REQUEST = 1,
        /// The peer has accepted a `CONNECT`, and the QP is in RTS.
        ESTABLISHED = 2,
        /// The peer has rejected a `CONNECT` with an MPA reply, or has refused its TCP connection.
        REFUSED = 3,
        /// The peer has not answered a `CONNECT` in time.
        TIMED_OUT = 4,
        /// A `CONNECT` has failed for another cause, or its QP has been taken away.
        FAILED = 5,
        /// An established connection has ended, and its QP has left RTS.
        CLOSED = 6,
    }
}

layout! {
    /// An end of a TCP connection.
    struct Endpoint[18] {
        /// An IPv6 address, or an IPv4 address mapped to one.
        address: [u8; 16],
        /// The TCP port.
        port: u16,
    }

    /// How many READs may be in progress on a connection, as one end sees it.
    struct ReadDepths[2] {
        /// The READs that this end serves at once.
        ird: u8,
        /// The READs that this end asks for at once.
        ord: u8,
    }

    /// What an MPA request or reply carries.
    struct Offer[16] {
        /// The private data. It is not read if there is none.
        private_data: DmaAddress,
        /// The bytes of private data.
        private_length: u8,
        /// This end's `ReadDepths`, up to `max_reads` and `max_requested_reads`.
        depths: ReadDepths,
        /// Zero.
        reserved: [u8; 5],
    }

    /// Makes every port take the TCP connections to an endpoint, in place of its netdev.
    struct Listen[24] {
        /// An `Endpoint`. The address `0.0.0.0` stands for all of IPv4, and `::` for all addresses.
        local: Endpoint,
        /// The most connections that wait for an `ACCEPT` or a `REJECT`, from 1. Further SYNs are dropped.
        backlog: u16,
        /// 1 if `::` stands only for IPv6, and otherwise 0.
        is_v6_only: u8,
        /// Zero.
        reserved: [u8; 3],
    }

    /// A new listener.
    struct Listening[8] {
        /// The listener's number.
        listener: ListenerNumber,
        /// Zero.
        reserved: u32,
    }

    /// Ends a listener. The requests that `TAKE_CM_EVENT` has reported can still be answered.
    struct Unlisten[8] {
        /// The listener.
        listener: ListenerNumber,
        /// Zero.
        reserved: u32,
    }

    /// Connects an iWARP QP that is in RESET, INIT or RTR. A CM event reports the outcome.
    struct Connect[72] {
        /// An `Offer`.
        offer: Offer,
        /// The QP.
        qp: QpNumber,
        /// The port, from 1.
        port: u32,
        /// This end, as an `Endpoint`.
        local: Endpoint,
        /// The peer's `Endpoint`, with the same version of IP.
        remote: Endpoint,
        /// The address of the peer, or of the router that leads there.
        next_hop: Mac,
        /// The VLAN id. From 4095 up, the frames have no VLAN tag.
        vlan: u16,
        /// Zero.
        reserved: u32,
    }

    /// A new connection.
    struct Connecting[8] {
        /// The connection's number.
        connection: ConnectionNumber,
        /// Zero.
        reserved: u32,
    }

    /// Accepts a request for an iWARP QP in RESET, INIT or RTR, which then is in RTS.
    struct Accept[24] {
        /// An `Offer`.
        offer: Offer,
        /// The QP.
        qp: QpNumber,
        /// The request's connection.
        connection: ConnectionNumber,
    }

    /// What an accepted connection allows.
    struct Accepted[8] {
        /// The `ReadDepths` that the QP has got.
        depths: ReadDepths,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Rejects a request.
    struct Reject[24] {
        /// An `Offer`, whose depths are ignored.
        offer: Offer,
        /// The request's connection.
        connection: ConnectionNumber,
        /// Zero.
        reserved: u32,
    }

    /// Asks for the oldest CM event.
    struct TakeCmEvent[8] {
        /// Room for 255 bytes of the peer's private data.
        private_data: DmaAddress,
    }

    /// A change to a connection.
    struct CmEvent[48] {
        /// The connection.
        connection: ConnectionNumber,
        /// For a request, its listener.
        listener: ListenerNumber,
        /// This end, as an `Endpoint`.
        local: Endpoint,
        /// The peer's `Endpoint`.
        remote: Endpoint,
        /// For a request the peer's `ReadDepths`, and for `ESTABLISHED` this end's.
        depths: ReadDepths,
        /// The bytes of private data.
        private_length: u8,
        /// A `CmEventKind`.
        kind: CmEventKind,
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(endpoint: SocketAddr) -> Self {
        let address = match endpoint.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self {
            address: address.octets(),
            port: endpoint.port(),
        }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(Endpoint { address, port }: Endpoint) -> Self {
        Self::new(Ipv6Addr::from(address).to_canonical(), port)
    }
}
