// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Work queue entries, and the buffer that holds a QP's two queues.

use super::{
    ids::Mkey,
    limits::{LINE_BYTES, MAX_QUEUE_WQES, MAX_SGE, MAX_WQE_LINES},
    memory::{Access, Translation, WindowType},
    qp::Path,
};

/// The unused bytes before inline data. They give WQEs the line counts of a ConnectX.
pub const INLINE_GAP: usize = 4;

codes! {
    /// What a send WQE asks for.
    enum SendOpcode: u8 {
        /// SEND.
        SEND = 1,
        /// SEND with immediate data.
        SEND_IMMEDIATE = 2,
        /// RDMA WRITE.
        WRITE = 3,
        /// RDMA WRITE with immediate data.
        WRITE_IMMEDIATE = 4,
        /// RDMA READ.
        READ = 5,
        /// Atomic compare-and-swap.
        COMPARE_SWAP = 6,
        /// Atomic fetch-and-add.
        FETCH_ADD = 7,
        /// FLUSH: make earlier WRITEs visible at the peer.
        FLUSH = 8,
        /// A WRITE of 8 aligned bytes that land in one piece.
        ATOMIC_WRITE = 9,
        /// SEND, and invalidate an MW of the peer's.
        SEND_INVALIDATE = 10,
        /// Bind an MW. No packet is sent.
        BIND = 11,
        /// Invalidate an MW of type 2, or a fast-registration MR. No packet is sent.
        INVALIDATE = 12,
        /// Give a fast-registration MR its pages. Only a privileged QP may. No packet is sent.
        REGISTER = 13,
    }
}

flags! {
    /// Options of a send WQE.
    enum SendFlags: u8 {
        /// Write a CQE on success too.
        SIGNALLED = 1,
        /// Ask for a solicited event at the receiver.
        SOLICITED = 2,
        /// Wait for earlier READs and atomics to complete.
        FENCE = 4,
        /// The data is in the WQE. Only for SENDs and WRITEs.
        INLINE = 8,
        /// A `Path` follows the header. Every WQE of a UD QP has this, and no other.
        DATAGRAM = 16,
        /// Invalidate the SGE's fast-registration MR once the data is in place. Only for a READ on iWARP.
        INVALIDATE_SINK = 32,
    }
}

layout! {
    /// The start of every send WQE.
    struct SendHeader[32] {
        /// A `SendOpcode`.
        opcode: SendOpcode,
        /// `SendFlags`.
        flags: SendFlags,
        /// The WQE's size in 64-byte lines, 1 to 16.
        lines: u8,
        /// The SGEs in the gather list; zero with `INLINE`.
        sge_count: u8,
        /// In a BlueFlame slot, the count of the doorbell that announces the WQE. Ignored in the queue.
        sequence: u16,
        /// Zero.
        reserved: u16,
        /// Immediate data. Its bytes travel in this order.
        immediate: [u8; 4],
        /// The rkey. For a datagram the Q_Key, and for a bind or an invalidation the MW's rkey.
        remote_key: Mkey,
        /// The address under the rkey. For a bind or a registration, the first address. On QP1, the P_Key's index.
        remote_address: u64,
        /// The message's length: that of the inline data, or the sum of the gather list.
        length: u32,
        /// With UD the peer's QP, with XRC the peer's SRQ, and otherwise zero.
        target: u32,
    }

    /// What follows the header of an atomic, before its gather list, or that of an atomic WRITE.
    struct AtomicOperands[16] {
        /// The value to store or to add.
        swap_or_add: u64,
        /// The value to compare with.
        compare: u64,
    }

    /// What follows the header of a FLUSH.
    struct FlushScope[16] {
        /// The length of the range at `remote_address`.
        length: u32,
        /// A bit for visibility, and one for persistence, as in `enum ibv_placement_type`.
        placement: u8,
        /// 1 for the whole MR, and 0 for the range.
        whole: u8,
        /// Zero.
        reserved: [u8; 10],
    }

    /// What follows the header of a bind.
    struct Binding[16] {
        /// The MW's length. Zero unbinds an MW of type 1.
        length: u64,
        /// The MR's mkey.
        region: Mkey,
        /// What peers may do, as the remote `Access` bits.
        access: Access,
        /// The `WindowType` that the MW must have.
        window_type: WindowType,
        /// 1 if peers name the MW's first byte by the address 0. Only for type 2.
        zero_based: u8,
        /// Zero.
        reserved: u8,
    }

    /// What follows the header of a registration.
    struct Registration[32] {
        /// The MR's MTT, as a `Translation`.
        pages: Translation,
        /// The MR's length, which is not zero.
        length: u64,
        /// `Access` bits, but not `BIND`.
        access: Access,
        /// Zero.
        reserved: [u8; 7],
    }

    /// An SGE: an entry of a gather or scatter list.
    struct Sge[16] {
        /// The address under the lkey.
        address: u64,
        /// The length in bytes. With zero, the address and the lkey are ignored.
        length: u32,
        /// The lkey.
        key: Mkey,
    }

    /// The geometry of a QP's buffer.
    struct QpShape[4] {
        /// The base-2 logarithm of the send queue's lines, at most 19.
        log_send_lines: u8,
        /// The base-2 logarithm of the receive queue's WQEs, at most 15.
        log_recv_wqes: u8,
        /// The base-2 logarithm of the SGEs in each receive WQE, at most 5.
        log_recv_sges: u8,
        /// Zero or, if the buffer includes the two work logs, one more than the base-2 logarithm of the ids in the first.
        send_ids: u8,
    }
}

impl SendOpcode {
    /// Whether this is a compare-and-swap or a fetch-and-add.
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    /// Whether only a response of its own completes it: a READ, an atomic, a FLUSH or an atomic WRITE.
    #[inline]
    pub fn is_rd_atomic(self) -> bool {
        (Self::READ.0..=Self::ATOMIC_WRITE.0).contains(&self.0)
    }

    /// Whether the WQE has a list, or inline data.
    #[inline]
    pub fn has_data(self) -> bool {
        !self.is_local() && !matches!(self, Self::FLUSH | Self::ATOMIC_WRITE)
    }

    /// Whether RFC 5040 has this. It has no immediate data, and no atomics.
    #[inline]
    pub fn is_of_iwarp(self) -> bool {
        self.is_local()
            || matches!(
                self,
                Self::SEND | Self::SEND_INVALIDATE | Self::WRITE | Self::READ
            )
    }

    /// Whether the device does this by itself, with no packet: a bind, an invalidation or a registration.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Self::BIND | Self::INVALIDATE | Self::REGISTER)
    }
}

impl SendHeader {
    /// Where the WQE has its gather list, or the gap before its inline data.
    #[inline]
    pub fn data_offset(&self) -> usize {
        let segment = match self.opcode {
            _ if self.flags.contains(SendFlags::DATAGRAM) => size_of::<Path>(),
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD | SendOpcode::ATOMIC_WRITE => {
                size_of::<AtomicOperands>()
            }
            SendOpcode::FLUSH => size_of::<FlushScope>(),
            SendOpcode::BIND => size_of::<Binding>(),
            SendOpcode::REGISTER => size_of::<Registration>(),
            _ => 0,
        };
        size_of::<Self>() + segment
    }
}

impl QpShape {
    /// Whether every field is in range. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        u32::from(self.log_send_lines) <= (MAX_QUEUE_WQES * MAX_WQE_LINES as u32).ilog2()
            && u32::from(self.log_recv_wqes) <= MAX_QUEUE_WQES.ilog2()
            && u32::from(self.log_recv_sges) <= MAX_SGE.ilog2()
            && u32::from(self.send_ids) <= MAX_QUEUE_WQES.ilog2() + 1
    }

    /// The lines in the send queue.
    #[inline]
    pub fn send_lines(&self) -> u32 {
        1 << self.log_send_lines
    }

    /// The WQEs in the receive queue.
    #[inline]
    pub fn recv_wqes(&self) -> u32 {
        1 << self.log_recv_wqes
    }

    /// The SGEs in a receive WQE.
    #[inline]
    pub fn recv_sges(&self) -> usize {
        1 << self.log_recv_sges
    }

    /// The offset of the send queue's line with this running index.
    #[inline]
    pub fn send_line_offset(&self, index: u32) -> usize {
        (index & (self.send_lines() - 1)) as usize * LINE_BYTES
    }

    /// The offset of the receive WQE with this running index.
    #[inline]
    pub fn recv_wqe_offset(&self, index: u32) -> usize {
        let slot = (index & (self.recv_wqes() - 1)) as usize;
        self.error_flag_offset() + LINE_BYTES + slot * self.recv_sges() * size_of::<Sge>()
    }

    /// The offset of the word in which software counts the receives that it has posted.
    #[inline]
    pub fn recv_producer_offset(&self) -> usize {
        self.send_lines() as usize * LINE_BYTES
    }

    /// The offset of the word that the device sets when the QP enters the error state.
    #[inline]
    pub fn error_flag_offset(&self) -> usize {
        self.recv_producer_offset() + LINE_BYTES
    }

    /// The offset of the word that the device sets when an iWARP QP is connected.
    #[inline]
    pub fn connected_flag_offset(&self) -> usize {
        self.error_flag_offset() + size_of::<u64>()
    }

    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        self.logs()
            .map_or(self.queues_end(), |[_, recv]| recv.end())
    }

    /// The send queue's work log and the receive queue's, if the buffer includes them.
    pub fn logs(&self) -> Option<[LogShape; 2]> {
        Some(self.logs_for(1 << self.send_ids.checked_sub(1)?))
    }

    /// The two work logs of a QP that holds `send_wqes` send WRs.
    pub fn logs_for(&self, send_wqes: u32) -> [LogShape; 2] {
        let send = LogShape {
            offset: self.queues_end().next_multiple_of(LINE_BYTES),
            ids: send_wqes.next_power_of_two(),
        };
        let recv = LogShape {
            offset: send.end(),
            ids: self.recv_wqes(),
        };
        [send, recv]
    }

    fn queues_end(&self) -> usize {
        self.recv_wqe_offset(0) + self.recv_wqes() as usize * self.recv_sges() * size_of::<Sge>()
    }
}

/// The place of a work log, in which software keeps the ids of a work queue's WRs.
///
/// The log's first word counts the WRs that have been polled, and its second is software's own.
#[derive(Clone, Copy, Debug)]
pub struct LogShape {
    /// The offset of the log's first word.
    pub offset: usize,
    /// The ids that follow the two words, a power of two.
    pub ids: u32,
}

impl LogShape {
    /// The words before the ids.
    pub const HEADER_WORDS: usize = 2;

    /// The offset of the id of the WR with this running index.
    #[inline]
    pub fn id_offset(&self, index: u32) -> usize {
        self.offset + (Self::HEADER_WORDS + (index & (self.ids - 1)) as usize) * size_of::<u64>()
    }

    /// The offset at which the log ends.
    pub fn end(&self) -> usize {
        self.id_offset(self.ids - 1) + size_of::<u64>()
    }
}
