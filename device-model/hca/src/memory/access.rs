//! Where every lkey and rkey is checked, and where a failed check is put into words.

use vhca_abi::{
    ids::{PdNumber, QpNumber},
    memory::{Access, WindowType},
    wqe::Sge,
};

use super::{Memory, mkey::MkeyContext, mtt::Buffer};
use crate::{env::Env, fatal::Fatal, icm::IcmTable, names::access_names};

/// Why an access to registered memory moved no data.
#[derive(Clone, Copy)]
pub(crate) enum AccessError {
    /// An lkey or rkey failed a [`KeyCheck`].
    Protection,
    /// The SGEs end before the data does.
    Length,
    /// An ODP page is not mapped. `Odp::latest` says which.
    PageFault,
    Fatal(Fatal),
}

impl AccessError {
    /// Returns `Protection` from out of line, so that the fast path need not keep it in a register.
    #[cold]
    #[inline(never)]
    fn protection() -> Self {
        std::hint::black_box(Self::Protection)
    }
}

impl From<Fatal> for AccessError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// SGEs, and the rights that a QP needs for them. A request's RETH counts as one SGE.
#[derive(Clone, Copy)]
pub(crate) struct SgList<'a> {
    pub(crate) sges: &'a [Sge],
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
    /// With a remote right the SGEs hold rkeys, and otherwise lkeys.
    pub(crate) access: Access,
    /// Only the bytes that a message fills must lie in their MR. Real HCAs treat a receive like
    /// this, and perftest posts receives that run past the end of their MR.
    pub(crate) is_recv: bool,
}

/// The checks of an lkey or rkey, in the order in which they run.
#[derive(Clone, Copy)]
enum KeyCheck {
    /// The mkey's low byte must be the current one.
    Current,
    Pd,
    Rights,
    /// An MW has no lkey, and one of type 2 serves only the QP that bound it.
    Mw,
    Bounds,
}

/// Checks the lkey or rkey of one SGE. Returns its buffer, and the SGE's offset there.
#[inline(always)]
pub(super) fn check_lkey_or_rkey<'k>(
    mkeys: &'k mut IcmTable<MkeyContext>,
    env: &Env,
    list: SgList<'_>,
    sge: &Sge,
) -> Result<(&'k Buffer, u64), AccessError> {
    let context = mkeys.get(env, sge.key.index())?.ok_or_else(AccessError::protection)?;
    Ok((&context.buffer, context.check(list, sge).map_err(|_| AccessError::protection())?))
}

impl MkeyContext {
    #[inline(always)]
    fn check(&self, list: SgList<'_>, sge: &Sge) -> Result<u64, KeyCheck> {
        if self.mkey != sge.key {
            Err(KeyCheck::Current)
        } else if self.pd != list.pd {
            Err(KeyCheck::Pd)
        } else if !self.access.contains(list.access) {
            Err(KeyCheck::Rights)
        } else if !(self.is_plain_mr() || self.mw_serves(list.access, list.qp)) {
            Err(KeyCheck::Mw)
        } else {
            self.offset_of(sge.address, sge.length.into()).ok_or(KeyCheck::Bounds)
        }
    }

    #[cold]
    fn mw_serves(&self, access: Access, qp: QpNumber) -> bool {
        self.window_type == WindowType::FAST
            || (access & Access::REMOTE != Access::NONE
                && (self.window_type == WindowType::ONE || self.qp == qp))
    }
}

impl Memory {
    /// Checks one SGE, even an empty one, and moves nothing.
    #[inline]
    pub(crate) fn check(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        sge: &Sge,
    ) -> Result<(), AccessError> {
        check_lkey_or_rkey(&mut self.mkeys, env, list, sge).map(drop)
    }

    /// Says which check fails first, among the SGEs that a message of `length` bytes reaches.
    pub(crate) fn explain(&self, env: &Env, list: SgList<'_>, mut length: u32) -> Option<String> {
        list.sges.iter().find_map(|sge| {
            let reached = sge.length.min(length);
            length -= reached;
            let sge = Sge { length: if list.is_recv { reached } else { sge.length }, ..*sge };
            self.explain_sge(env, list, &sge).filter(|_| sge.length > 0)
        })
    }

    /// Says which check one SGE fails. No cache or counter changes.
    pub(crate) fn explain_sge(&self, env: &Env, list: SgList<'_>, sge: &Sge) -> Option<String> {
        let is_local = Access::LOCAL_WRITE.contains(list.access);
        let key = format!("{} {:#x}", if is_local { "lkey" } else { "rkey" }, sge.key.0);
        let Some(context) = self.mkeys.peek(env, sge.key.index()) else {
            return Some(format!("there is no {key}"));
        };
        let MkeyContext { mkey, pd, access, qp, address, length, .. } = context;
        Some(match context.check(list, sge).err()? {
            KeyCheck::Current => format!("{key} is stale, since that entry is now {:#x}", mkey.0),
            KeyCheck::Pd => format!("{key} is of PD {}, and the queue of PD {}", pd.0, list.pd.0),
            _ if !context.is_plain_mr() && length == 0 => {
                format!("{key} is not bound to any memory")
            }
            KeyCheck::Rights => {
                format!(
                    "{key} lacks {}; it has {}",
                    access_names(list.access),
                    access_names(access)
                )
            }
            KeyCheck::Mw if list.access & Access::REMOTE == Access::NONE => {
                format!(
                    "{key} belongs to an MW, which allows only remote READs, WRITEs and atomics"
                )
            }
            KeyCheck::Mw => format!("{key} belongs to an MW that serves only QP {}", qp.0),
            KeyCheck::Bounds => format!(
                "{} bytes at {:#x} are not within {key}, which has {length} bytes at {address:#x}",
                sge.length, sge.address
            ),
        })
    }
}
