//! Posting the send WRs that the specification refuses, and that mlx5's provider lets pass.

use vhca_abi::{
    queue::{PostError, SendRequest},
    wqe::{SendFlags, Sge},
};

use super::{
    post::write_wr,
    request::{entries, flags, opcode, request, KNOWN_FLAGS},
};
use crate::{
    explain::names::{bits, SEND_FLAGS},
    queues::{Flaw, Posted, UserQp},
    sys::ffi::c,
};

/// The size of an atomic's operand.
const ATOMIC_BYTES: u32 = 8;

/// Whether a ConnectX posts a WR that has this flaw.
pub(super) fn is_tolerated(qp: &UserQp, flaw: Flaw) -> bool {
    use PostError::{BadOperation, BadState, InlineNotAllowed};
    let is_lax = matches!(
        flaw,
        Flaw::Flags | Flaw::AtomicLength | Flaw::Queue(BadState | BadOperation | InlineNotAllowed)
    );
    is_lax && qp.is_connectx && qp.may_send
}

/// Posts the WRs from `next` on, and leaves `next` at the one that fails.
///
/// # Safety
///
/// `next` must be null, or begin a list of WRs that `ibv_post_send(3)` could read.
#[cold]
pub(super) unsafe fn post(qp: &UserQp, next: &mut *mut c::ibv_send_wr) -> Posted {
    qp.post_sends_in_any_state(|queue| {
        // SAFETY: The caller promises that each link of the list is a valid WR, or null.
        while let Some(&(mut wr)) = unsafe { next.as_ref() } {
            let unknown = wr.send_flags & !KNOWN_FLAGS;
            if unknown != 0 {
                qp.tolerate(|| {
                    format!(
                        "send_flags has {}, which a ConnectX ignores",
                        bits(SEND_FLAGS, unknown)
                    )
                });
                wr.send_flags &= KNOWN_FLAGS;
            }
            let opcode = opcode(wr.opcode)?;
            let is_inline_fetch = opcode.is_rd_atomic() && wr.send_flags & c::IBV_SEND_INLINE != 0;
            if is_inline_fetch {
                wr.send_flags &= !c::IBV_SEND_INLINE;
            }
            if !qp.transport.allows(opcode) || (is_inline_fetch && wr.num_sge != 0) {
                let name = opcode.name().unwrap_or_default();
                let cause = match qp.transport.allows(opcode) {
                    true => format!("a {name} cannot have IBV_SEND_INLINE"),
                    false => format!("{} has no {name}", qp.transport.name().unwrap_or_default()),
                };
                qp.tolerate(|| format!("{cause}; a ConnectX posts the WR, and fails it later"));
                let flags = flags(qp, wr.send_flags) | SendFlags::INLINE.when(is_inline_fetch);
                queue.post_unchecked(&SendRequest {
                    id: wr.wr_id,
                    opcode,
                    flags,
                    ..SendRequest::default()
                })?;
            } else if opcode.is_atomic() && wr.num_sge == 1 {
                // SAFETY: The caller promises the WR's members, and its one SGE.
                let (request, sges) = unsafe { (request(qp, &wr)?, entries(wr.sg_list, 1)?) };
                let mut sge: Sge = *sges.first().ok_or(Flaw::List)?;
                if is_odd_operand(sge) {
                    let length = std::mem::replace(&mut sge.length, ATOMIC_BYTES);
                    qp.tolerate(|| {
                        format!("an atomic's SGE has {length} bytes, and a ConnectX takes it for 8")
                    });
                }
                queue.post(&request, &[sge])?;
            } else {
                // SAFETY: `wr` is a copy of one of the caller's WRs, with fewer flags.
                unsafe { write_wr(qp, queue, &wr) }?;
            }
            *next = wr.next;
        }
        Ok(())
    })
}

/// Whether mlx5's provider would change the length of this SGE of an atomic. It skips an empty one.
#[inline]
pub(super) fn is_odd_operand(sge: Sge) -> bool {
    sge.length != 0 && sge.length != ATOMIC_BYTES
}
