// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Completion queue entries, and the buffer that holds them.

use super::{
    ids::{Lid, QpNumber},
    limits::{LINE_BYTES, MAX_CQ_ENTRIES},
};

codes! {
    /// What completed.
    enum CqeOpcode: u8 {
        /// A SEND.
        SEND = 0,
        /// An RDMA WRITE.
        WRITE = 1,
        /// An RDMA READ.
        READ = 2,
        /// A compare-and-swap.
        COMPARE_SWAP = 3,
        /// A fetch-and-add.
        FETCH_ADD = 4,
        /// A bind.
        BIND = 5,
        /// A local invalidation.
        INVALIDATE = 6,
        /// A fast registration.
        REGISTER = 7,
        /// A FLUSH.
        FLUSH = 8,
        /// An atomic WRITE.
        ATOMIC_WRITE = 9,
        /// A receive, used by a SEND.
        RECV = 128,
        /// A receive, used by an RDMA WRITE with immediate data.
        RECV_WRITE = 129,
        /// The addition of a tag.
        TAG_ADD = 130,
        /// The removal of a tag.
        TAG_DELETE = 131,
        /// A report of software's count of unexpected messages.
        TAG_SYNC = 132,
        /// A message with a tag. The message was unexpected, unless `MATCHED` or `DATA_VALID` is set.
        TAG_RECV = 133,
        /// A SEND without a tag, to an SRQ that matches.
        UNTAGGED_RECV = 134,
    }

    /// How a WQE ended. The values are those of `enum ibv_wc_status`.
    enum CqeStatus: u8 {
        /// The WQE succeeded.
        SUCCESS = 0,
        /// The message is too long for the device or the receive, or disagrees with its list.
        LOCAL_LENGTH = 1,
        /// The WQE is malformed.
        LOCAL_QP_OPERATION = 2,
        /// An lkey does not allow the access.
        LOCAL_PROTECTION = 4,
        /// The QP was in the error state.
        FLUSHED = 5,
        /// An MW or a fast-registration MR cannot be bound, registered or invalidated like this.
        WINDOW_ERROR = 6,
        /// The response does not fit the request.
        BAD_RESPONSE = 7,
        /// The rkey of the WRITE with immediate data that has taken this receive does not allow the access.
        LOCAL_ACCESS = 8,
        /// The request is invalid: a right that the QP lacks, a bad length or a bad alignment.
        REMOTE_INVALID_REQUEST = 9,
        /// The rkey does not allow the access.
        REMOTE_ACCESS = 10,
        /// The responder failed for a reason that is not in the request.
        REMOTE_OPERATION = 11,
        /// The responder did not answer.
        RETRY_EXCEEDED = 12,
        /// The responder had no receive posted, or no page mapped.
        RNR_RETRY_EXCEEDED = 13,
        /// The tag to remove is not in the list, the list is full, or the operation is malformed.
        TAG_ERROR = 22,
        /// The tag has matched, but software must carry out the rendezvous. The QP goes on.
        RENDEZVOUS_INCOMPLETE = 23,
    }
}

flags! {
    /// What else a CQE says.
    enum CqeFlags: u8 {
        /// `immediate` is valid.
        IMMEDIATE = 1,
        /// The sender asked for a solicited event.
        SOLICITED = 2,
        /// The datagram had a GRH or an IP header, which ends at the receive's 40th byte.
        GRH = 4,
        /// The SEND has invalidated an MW, whose rkey is in `immediate`.
        INVALIDATED = 8,
        /// `vlan` is valid.
        VLAN = 16,
        /// A message has taken a tag from the list. One CQE says so for each such tag.
        MATCHED = 32,
        /// All of that message's data is in place.
        DATA_VALID = 64,
        /// Software's count of unexpected messages is behind, so new tags do not match yet.
        SYNC_NEEDED = 128,
    }
}

layout! {
    /// A completion.
    struct Cqe[64] {
        /// The QP whose WQE completed.
        qp: QpNumber,
        /// The cookie that software gave to that work queue.
        tag: u32,
        /// How many WQEs were posted to the work queue or the SRQ before this one.
        wqe_index: u32,
        /// The message's length. For a received datagram this includes the 40 bytes for the GRH.
        length: u32,
        /// Immediate data, as the sender wrote it.
        immediate: [u8; 4],
        /// For a receive, the sending QP.
        source_qp: QpNumber,
        /// For a receive on InfiniBand, the sending port.
        source_lid: Lid,
        /// For a receive, the service level.
        service_level: u8,
        /// For a receive, the low bits of the destination LID that the port's LMC leaves free.
        path_bits: u8,
        /// For a receive of QP1, the index of the packet's P_Key.
        pkey_index: u16,
        /// For a datagram, the id in its VLAN tag.
        vlan: u16,
        /// For a receive from an SRQ the `id` of its WQE, and for a tag or an operation on one its id.
        id: u64,
        /// The device's clock when it wrote the entry.
        timestamp: u64,
        /// With `MATCHED`, the message's tag.
        message_tag: u64,
        /// A `CqeOpcode`.
        opcode: CqeOpcode,
        /// A `CqeStatus`.
        status: CqeStatus,
        /// `CqeFlags`.
        flags: CqeFlags,
        /// With `MATCHED`, the sender's own word of the message's header, in network order.
        message_context: [u8; 4],
        /// 1 on the first pass through the queue, 0 on the second, and so on.
        phase: u8,
    }

    /// The geometry of a CQ's buffer.
    struct CqShape[1] {
        /// The base-2 logarithm of the entries, at most 22.
        log_entries: u8,
    }
}

/// The phase of the entry with running index `index`, in a queue of `1 << log_entries`.
#[inline]
pub fn phase_of(index: u32, log_entries: u8) -> u8 {
    u8::from((index >> log_entries) & 1 == 0)
}

impl CqShape {
    /// The smallest shape with `entries` entries, if there is one.
    pub fn holding(entries: u32) -> Option<Self> {
        (1..=MAX_CQ_ENTRIES).contains(&entries).then(|| Self {
            log_entries: entries.next_power_of_two().ilog2() as u8,
        })
    }

    /// Whether the size is in range. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        u32::from(self.log_entries) <= MAX_CQ_ENTRIES.ilog2()
    }

    /// The entries in the queue. All of them can be in use at once.
    #[inline]
    pub fn entries(&self) -> u32 {
        1 << self.log_entries
    }

    /// The offset of the entry with this running index.
    #[inline]
    pub fn entry_offset(&self, index: u32) -> usize {
        (index & (self.entries() - 1)) as usize * LINE_BYTES
    }

    /// The offset of the word in which software counts the entries that it has taken.
    #[inline]
    pub fn consumer_offset(&self) -> usize {
        self.entries() as usize * LINE_BYTES
    }

    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        self.consumer_offset() + LINE_BYTES
    }
}
