// SPDX-License-Identifier: GPL-2.0

//! Turning the WRs of kernel clients into those of the queue layer.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma::{Operation, Remote};

use super::KernelMr;
use crate::abi::{
    ids::Mkey,
    limits::MAX_SGE,
    qp::Path,
    queue::{PostError, Segment, SendRequest},
    wqe::{AtomicOperands, Registration, SendFlags, SendOpcode, Sge},
};

pub(super) type SendWr<'a, 'bound> = rdma::SendWr<'a, Ah, KernelMr<'bound>>;

/// An address handle. The device keeps nothing for it, since its path is copied into each WQE.
pub(crate) struct Ah {
    path: Path,
    has_sent_mad: Atomic<bool>,
}

impl Ah {
    pub(crate) fn new(path: Path) -> Self {
        Self {
            path,
            has_sent_mad: Atomic::new(false),
        }
    }

    /// Returns true only when it is first called.
    pub(super) fn take_first_mad(&self) -> bool {
        !self.has_sent_mad.xchg(true, Relaxed)
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full => ENOMEM,
            _ => EINVAL,
        }
    }
}

/// Calls `post` with an aligned copy of a client's SGEs, which have the layout of the device's.
pub(super) fn with_sges(
    list: &[rdma::Sge],
    post: impl FnOnce(&[Sge]) -> Result<(), PostError>,
) -> Result {
    let mut room = [Sge::default(); MAX_SGE as usize];
    let copy = room.get_mut(..list.len()).ok_or(EINVAL)?;
    list.write_to(copy.as_mut_bytes()).map_err(|_| EINVAL)?;
    Ok(post(copy)?)
}

/// Returns what a UD QP in the error state gets in place of an RDMA WRITE. `ib_drain_sq` posts one
/// whatever the QP's type, and needs only its flush.
pub(super) fn flushed_datagram() -> SendRequest {
    SendRequest {
        opcode: SendOpcode::SEND,
        segment: Segment::Datagram(Path::default()),
        ..Default::default()
    }
}

/// Returns a WR's opcode and operands.
pub(super) fn request(wr: &SendWr<'_, '_>) -> Result<SendRequest> {
    let at = |opcode, Remote { addr, rkey }| SendRequest::new(opcode, Mkey(rkey), addr);
    let keyed = |opcode, rkey| SendRequest::new(opcode, Mkey(rkey), 0);
    let atomic = |opcode, remote, swap_or_add, compare| SendRequest {
        segment: Segment::Atomic(AtomicOperands {
            swap_or_add,
            compare,
        }),
        ..at(opcode, remote)
    };
    let (send, write) = match wr.immediate {
        Some(_) => (SendOpcode::SEND_IMMEDIATE, SendOpcode::WRITE_IMMEDIATE),
        None => (SendOpcode::SEND, SendOpcode::WRITE),
    };
    Ok(match wr.operation {
        Operation::Send(None) => keyed(send, 0),
        // A datagram has its Q_Key in place of an rkey, and its P_Key index in place of an address.
        Operation::Send(Some(ref peer)) => SendRequest {
            target: peer.qpn & 0xff_ffff,
            segment: Segment::Datagram(peer.ah.path),
            ..SendRequest::new(send, Mkey(peer.qkey), peer.pkey_index.into())
        },
        Operation::SendWithInvalidate(rkey) => keyed(SendOpcode::SEND_INVALIDATE, rkey),
        Operation::RdmaWrite(target) => at(write, target),
        Operation::RdmaRead(source) => at(SendOpcode::READ, source),
        Operation::RdmaReadWithInvalidate(source) => SendRequest {
            flags: SendFlags::INVALIDATE_SINK,
            ..at(SendOpcode::READ, source)
        },
        Operation::CompareSwap { at, compare, swap } => {
            atomic(SendOpcode::COMPARE_SWAP, at, swap, compare)
        }
        Operation::FetchAdd { at, add } => atomic(SendOpcode::FETCH_ADD, at, add, 0),
        Operation::LocalInvalidate(mkey) => keyed(SendOpcode::INVALIDATE, mkey),
        Operation::RegMr(ref fast) => SendRequest {
            segment: Segment::Register(Registration {
                pages: fast.mr.translation(fast.iova, fast.page_size)?,
                length: fast.length,
                access: fast.access.into(),
                reserved: [0; 7],
            }),
            ..SendRequest::new(SendOpcode::REGISTER, Mkey(fast.key), fast.iova)
        },
    })
}
