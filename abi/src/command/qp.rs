// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about a QP, and its multicast groups.

use super::super::{
    ids::{CqNumber, Lid, PdNumber, QpNumber, SrqNumber, UarIndex, XrcDomain},
    memory::Translation,
    qp::{QpAttributes, QpMask, Transport},
    wqe::QpShape,
};

layout! {
    /// Creates a queue pair.
    struct CreateQp[64] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number. Those below 4 are for QP0 and QP1 of each port, which are privileged and UD.
        qp: QpNumber,
        /// Its protection domain.
        pd: PdNumber,
        /// The doorbell page that may ring for it.
        page: UarIndex,
        /// The CQ of its send queue.
        send_cq: CqNumber,
        /// The CQ of its receive queue.
        recv_cq: CqNumber,
        /// What CQEs of its send queue carry as their tag.
        send_tag: u32,
        /// What CQEs of its receive queue carry as their tag.
        recv_tag: u32,
        /// The SRQ that an RC, UC or UD QP uses in place of its receive queue, or zero.
        srq: SrqNumber,
        /// The domain of an XRC target, and otherwise zero.
        xrc_domain: XrcDomain,
        /// A `QpShape`.
        shape: QpShape,
        /// A `Transport`.
        transport: Transport,
        /// 1 if it may register memory by bus address, and otherwise 0.
        privileged: u8,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Changes a queue pair's state and attributes.
    struct ModifyQp[112] {
        /// Its number.
        qp: QpNumber,
        /// `QpMask` bits.
        mask: QpMask,
        /// `QpAttributes`: the next state, and the values that the mask selects.
        attributes: QpAttributes,
    }

    /// Asks for a queue pair's state and attributes.
    struct QueryQp[8] {
        /// Its number.
        qp: QpNumber,
        /// Zero.
        reserved: u32,
    }

    /// Destroys a queue pair.
    struct DestroyQp[8] {
        /// Its number.
        qp: QpNumber,
        /// Zero.
        reserved: u32,
    }

    /// Makes a UD QP take a multicast group's packets.
    struct Attach[24] {
        /// The group's GID, in network order.
        gid: [u8; 16],
        /// The QP.
        qp: QpNumber,
        /// The group's LID, which Ethernet ignores.
        lid: Lid,
        /// Zero.
        reserved: u16,
    }

    /// Takes a QP out of a multicast group.
    struct Detach[24] {
        /// The `Attach` to undo.
        attachment: Attach,
    }
}
