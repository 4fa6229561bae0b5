// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A queue pair's states and attributes.

use super::{
    ids::{Lid, Mac, Psn, QKey, QpNumber},
    limits::GIDS,
    memory::Access,
    wqe::SendOpcode,
};

/// The value of `rnr_retry` that means "for ever".
pub const RNR_RETRY_FOREVER: u8 = 7;

codes! {
    /// What the ports are plugged into.
    enum LinkLayer: u8 {
        /// InfiniBand.
        INFINIBAND = 0,
        /// Ethernet, over which packets travel as RoCEv2.
        ETHERNET = 1,
        /// Ethernet, over which messages travel as iWARP. The device is an RNIC.
        IWARP = 2,
    }

    /// A QP's state. The values are those of `enum ibv_qp_state`.
    enum QpState: u8 {
        /// The queues are empty, and the QP ignores doorbells and packets.
        RESET = 0,
        /// Receives may be posted.
        INIT = 1,
        /// Ready to receive.
        RTR = 2,
        /// Ready to send.
        RTS = 3,
        /// The send queue finishes the messages that it has begun, and begins no more.
        SQD = 4,
        /// A send of a UC or UD QP has failed. Sends are flushed, and receives go on.
        SQE = 5,
        /// Every WQE is flushed.
        ERROR = 6,
    }

    /// How far a QP is from using its alternate path. The values are those of `enum ibv_mig_state`.
    enum Migration: u8 {
        /// The QP stays on its path.
        MIGRATED = 0,
        /// The QP has an alternate path, and waits for a packet which says that its peer has one too.
        REARM = 1,
        /// The QP moves when its retries run out, or when its peer has moved.
        ARMED = 2,
    }

    /// A QP's transport service.
    enum Transport: u8 {
        /// Reliable connection.
        RC = 1,
        /// Unreliable connection.
        UC = 2,
        /// Unreliable datagrams.
        UD = 3,
        /// The end of an extended reliable connection that sends requests.
        XRC_INITIATOR = 4,
        /// The end of an extended reliable connection that executes requests, with the SRQ that each names.
        XRC_TARGET = 5,
        /// An RDMAP stream over TCP. An RNIC has no other transport, and only an RNIC has this one.
        IWARP = 6,
    }
}

flags! {
    /// The attributes that `MODIFY_QP` sets.
    enum QpMask: u32 {
        /// `access`.
        ACCESS = 0x1,
        /// `pkey_index`.
        PKEY_INDEX = 0x2,
        /// `port`.
        PORT = 0x4,
        /// `path`.
        PATH = 0x8,
        /// `mtu`.
        MTU = 0x10,
        /// `remote_qp`.
        REMOTE_QP = 0x20,
        /// `recv_psn`.
        RECV_PSN = 0x40,
        /// `send_psn`.
        SEND_PSN = 0x80,
        /// `responder_reads`.
        RESPONDER_READS = 0x100,
        /// `requester_reads`.
        REQUESTER_READS = 0x200,
        /// `rnr_timer`.
        RNR_TIMER = 0x400,
        /// `timeout`.
        TIMEOUT = 0x800,
        /// `retry`.
        RETRY = 0x1000,
        /// `rnr_retry`.
        RNR_RETRY = 0x2000,
        /// No attribute: on the way from RTS to SQD, asks for the `SQ_DRAINED` event.
        DRAIN_EVENT = 0x4000,
        /// `qkey`.
        QKEY = 0x8000,
        /// `alternate_path`, `alternate_port`, `alternate_pkey_index` and `alternate_timeout`.
        ALTERNATE = 0x1_0000,
        /// `migration`. `MIGRATED` moves an armed QP at once, and the others need an alternate path.
        MIGRATION = 0x2_0000,
    }
}

layout! {
    /// An address vector: the path to a peer.
    struct Path[32] {
        /// With `global`, the peer's GID in network order.
        gid: [u8; 16],
        /// With `global`, the flow label: 20 bits.
        flow_label: u32,
        /// The service level, 0 to 15.
        service_level: u8,
        /// On InfiniBand 1 if packets carry a GRH, and otherwise 0. On Ethernet 2.
        global: u8,
        /// With `global`, the index of the source GID.
        gid_index: u8,
        /// With `global`, the hop limit.
        hop_limit: u8,
        /// With `global`, the traffic class.
        traffic_class: u8,
        /// The static rate. The device keeps it for queries, and does not slow down.
        static_rate: u8,
        /// The peer's LID.
        lid: Lid,
        /// The low bits of the source LID, as far as the port's LMC allows.
        source_bits: u8,
        /// On Ethernet the next hop's MAC address, which begins in the two fields before. Otherwise zero.
        mac_end: [u8; 3],
    }

    /// What `MODIFY_QP` sets and `QUERY_QP` reports.
    struct QpAttributes[104] {
        /// A `Path`.
        path: Path,
        /// The peer's QP.
        remote_qp: QpNumber,
        /// The next PSN that the responder expects.
        recv_psn: Psn,
        /// The next PSN that the requester has not yet used.
        send_psn: Psn,
        /// The Q_Key of a UD QP.
        qkey: QKey,
        /// The index of the P_Key.
        pkey_index: u16,
        /// A `QpState`.
        state: QpState,
        /// What peers may do, as `Access` bits.
        access: Access,
        /// The port, from 1.
        port: u8,
        /// The path MTU is 128 bytes times 2 to this power, 1 to 5.
        mtu: u8,
        /// The READs and atomics that the peer may have in progress.
        responder_reads: u8,
        /// The READs and atomics that this QP may have in progress. Zero acts as 1.
        requester_reads: u8,
        /// The wait that RNR NAKs ask of the peer, in InfiniBand's encoding: 0 to 31.
        rnr_timer: u8,
        /// The ACK timeout is 4.096 µs times 2 to this power, up to 31. Zero means none.
        timeout: u8,
        /// The retries after a timeout or a sequence error, 0 to 7.
        retry: u8,
        /// The retries after an RNR NAK, 0 to 6. With 7 they never end.
        rnr_retry: u8,
        /// From `QUERY_QP`: 1 if the QP is in SQD and has not yet drained.
        draining: u8,
        /// A `Migration`.
        migration: Migration,
        /// The port of the alternate path, or zero if there is none.
        alternate_port: u8,
        /// The ACK timeout on the alternate path.
        alternate_timeout: u8,
        /// The alternate `Path`.
        alternate_path: Path,
        /// The index of the alternate path's P_Key.
        alternate_pkey_index: u16,
        /// Zero.
        reserved: [u8; 6],
    }
}

impl LinkLayer {
    /// Whether the ports have MAC addresses and netdevs.
    #[inline]
    pub fn is_ethernet(self) -> bool {
        self != Self::INFINIBAND
    }
}

impl Transport {
    /// Whether requests are acknowledged and retried.
    #[inline]
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::UC | Self::UD)
    }

    /// The state of a new QP. Programs expect INIT of an RNIC.
    pub fn first_state(self) -> QpState {
        if self == Self::IWARP {
            QpState::INIT
        } else {
            QpState::RESET
        }
    }

    /// The attributes that a QP of this transport has.
    pub fn attributes(self) -> QpMask {
        use QpMask as M;
        let common = M::PKEY_INDEX | M::PORT | M::SEND_PSN | M::DRAIN_EVENT;
        let paths = M::PATH | M::ALTERNATE | M::MIGRATION;
        let connected = common | paths | M::ACCESS | M::MTU | M::REMOTE_QP | M::RECV_PSN;
        let requester = M::TIMEOUT | M::RETRY | M::RNR_RETRY | M::REQUESTER_READS;
        let responder = M::TIMEOUT | M::RESPONDER_READS | M::RNR_TIMER;
        match self {
            Self::UD => common | M::QKEY,
            Self::UC => connected,
            Self::IWARP => M::ACCESS | M::PORT,
            Self::XRC_INITIATOR => connected | requester,
            Self::XRC_TARGET => connected | responder,
            _ => connected | requester | responder,
        }
    }

    /// Whether a send queue of this transport can do `opcode`.
    #[inline]
    pub fn allows(self, opcode: SendOpcode) -> bool {
        let last = match self {
            Self::RC | Self::XRC_INITIATOR => SendOpcode::REGISTER,
            Self::UC if opcode.is_local() => return true,
            Self::UC => SendOpcode::WRITE_IMMEDIATE,
            Self::UD => SendOpcode::SEND_IMMEDIATE,
            Self::IWARP => return opcode.is_of_iwarp(),
            _ => return false,
        };
        (SendOpcode::SEND.0..=last.0).contains(&opcode.0)
    }
}

impl Path {
    /// The value of `global` on Ethernet.
    pub const ETHERNET: u8 = 2;

    /// The same path on Ethernet, with `mac` as its next hop.
    pub fn through(self, Mac([a, b, source_bits, mac_end @ ..]): Mac) -> Self {
        Self {
            global: Self::ETHERNET,
            lid: Lid(u16::from_le_bytes([a, b])),
            source_bits,
            mac_end,
            ..self
        }
    }

    /// On Ethernet, the path's next hop.
    #[inline]
    pub fn mac(&self) -> Option<Mac> {
        let [a, b] = self.lid.0.to_le_bytes();
        let [d, e, f] = self.mac_end;
        (self.global == Self::ETHERNET).then_some(Mac([a, b, self.source_bits, d, e, f]))
    }

    /// Whether every field is in range, for a port on this kind of link.
    #[inline]
    pub fn is_valid(&self, link: LinkLayer) -> bool {
        let has_label = self.flow_label < 1 << 20;
        let fits = if link == LinkLayer::ETHERNET {
            self.global == Self::ETHERNET && usize::from(self.gid_index) < GIDS && has_label
        } else {
            let global = self.global == 1 && self.gid_index == 0 && has_label;
            (self.global == 0 || global) && self.mac_end == [0; 3]
        };
        fits && self.service_level < 16
    }
}
