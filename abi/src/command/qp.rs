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
        /// The zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// The QP's number. Those below 4 are for QP0 and QP1 of each port, which are privileged and UD.
        qp: QpNumber,
        /// The PD.
        pd: PdNumber,
        /// The UAR that may ring for the QP.
        page: UarIndex,
        /// The CQ of the send queue.
        send_cq: CqNumber,
        /// The CQ of the receive queue.
        recv_cq: CqNumber,
        /// The cookie that the send queue's CQEs carry in `tag`.
        send_tag: u32,
        /// The cookie that the receive queue's CQEs carry in `tag`.
        recv_tag: u32,
        /// The SRQ that an RC, UC or UD QP uses in place of its receive queue, or zero.
        srq: SrqNumber,
        /// The domain of an XRC target, and otherwise zero.
        xrc_domain: XrcDomain,
        /// A `QpShape`.
        shape: QpShape,
        /// A `Transport`.
        transport: Transport,
        /// 1 if the QP may register memory by bus address, and otherwise 0.
        privileged: u8,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Changes a queue pair's state and attributes.
    struct ModifyQp[112] {
        /// The QP's number.
        qp: QpNumber,
        /// `QpMask` bits.
        mask: QpMask,
        /// `QpAttributes`: the next state, and the values that the mask selects.
        attributes: QpAttributes,
    }

    /// Asks for a queue pair's state and attributes.
    struct QueryQp[8] {
        /// The QP's number.
        qp: QpNumber,
        /// Zero.
        reserved: u32,
    }

    /// Destroys a queue pair.
    struct DestroyQp[8] {
        /// The QP's number.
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
