// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Bounds that the layouts themselves set. A device reports its own limits, which may be lower.

/// The size of a UAR, a status page and a page of an MTT.
pub const PAGE_BYTES: usize = 4096;
/// The unit of a send queue, and the size of a CQE.
pub const LINE_BYTES: usize = 64;
/// The size of a chunk of ICM, the host memory in which the device keeps contexts.
pub const ICM_CHUNK_BYTES: usize = 32 * 1024;
/// The most lines in a send WQE.
pub const MAX_WQE_LINES: usize = 16;
/// The most SGEs in a WQE.
pub const MAX_SGE: u32 = 32;
/// The most inline bytes in a send WQE.
pub const MAX_INLINE: u32 = 988;
/// The most inline bytes in the WQE of a datagram, which has a `Path` too.
pub const MAX_DATAGRAM_INLINE: u32 = 956;
/// The most WQEs in a send queue, a receive queue or an SRQ.
pub const MAX_QUEUE_WQES: u32 = 1 << 15;
/// The most entries in a CQ.
pub const MAX_CQ_ENTRIES: u32 = 1 << 22;
/// The longest message.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;
/// The most READs and atomics that a QP's peer may have in progress.
pub const MAX_READS: u8 = 16;
/// The most READs and atomics that a QP itself may have in progress. perftest asks for as many as
/// its peer takes, and Soft-RoCE takes this many.
pub const MAX_REQUESTED_READS: u8 = 128;
/// The most ports of an HCA.
pub const MAX_PORTS: u8 = 2;
/// The entries in a port's P_Key table.
pub const PKEYS: usize = 32;
/// The most entries in the GID table of an Ethernet port.
pub const GIDS: usize = 255;
/// VLAN ids from this one up stand for no VLAN tag.
pub const NO_VLAN: u16 = 0xfff;
/// QP numbers below this are QP0 and QP1 of each port in turn.
pub const FIRST_QP: u32 = 2 * MAX_PORTS as u32;
/// Mkey indices below this are never valid, so that an mkey of 0 is an error.
pub const FIRST_MKEY: u32 = 1;
/// SRQ numbers below this are never valid, so that 0 can mean "none".
pub const FIRST_SRQ: u32 = 1;
/// The room for a global route header at the start of a datagram's receive.
pub const GRH_BYTES: u32 = 40;
/// The most tags in an SRQ's list, and the most operations on it that can wait.
pub const MAX_TAGS: u32 = 1024;
/// The longest message that asks for a rendezvous which the device can carry out.
pub const MAX_RENDEZVOUS_BYTES: u32 = 64;
