//! Where every lkey and rkey is checked, and where a failed check is put into words.

use vhca_abi::{
    ids::{Mkey, PdNumber, QpNumber},
    memory::{Access, WindowType},
    wqe::Sge,
};

use super::{Memory, mkey::MkeyContext, mtt::Buffer};
use crate::{
    env::Env,
    fatal::Fatal,
    icm::IcmTable,
    names::access_names,
    observe::{Event, ProcessEvent},
};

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
    /// For a receive, its running index. Only the bytes that a message fills must then lie in their
    /// MR. Real HCAs treat a receive like this, and perftest posts receives that run past the end of
    /// their MR.
    pub(crate) recv_index: Option<u32>,
}

impl SgList<'_> {
    fn has_lkeys(&self) -> bool {
        Access::LOCAL_WRITE.contains(self.access)
    }
}

/// The checks of an lkey or rkey, in the order in which they run.
#[derive(Clone, Copy)]
pub(crate) enum KeyCheck {
    /// The mkey's low byte must be the current one.
    Current,
    Pd,
    Rights,
    /// An MW has no lkey, and one of type 2 serves only the QP that bound it.
    Mw,
    Bounds,
}

/// An SGE that has passed its checks.
pub(super) struct Checked<'k> {
    pub(super) buffer: &'k Buffer,
    /// The SGE's offset in the buffer.
    pub(super) offset: u64,
    /// The bytes from the SGE's start within which another SGE with its key needs no check.
    pub(super) in_mr: u64,
}

/// Checks the lkey or rkey of one SGE.
#[inline(always)]
pub(super) fn check_lkey_or_rkey<'k>(
    mkeys: &'k mut IcmTable<MkeyContext>,
    env: &Env,
    list: SgList<'_>,
    sge: &Sge,
) -> Result<Checked<'k>, AccessError> {
    let context = mkeys.get(env, sge.key.index())?.ok_or_else(AccessError::protection)?;
    let is_plain = u16::from_ne_bytes([context.window_type.0, context.marks]) == 0;
    let offset = if is_plain {
        context.check_against(context.mkey, true, list, sge).ok()
    } else {
        context.check_slowly(env, &{ list }, &{ *sge })
    };
    let offset = offset.ok_or_else(AccessError::protection)?;
    let end = context.address.wrapping_add(context.length);
    let in_mr = if is_plain { end.wrapping_sub(sge.address) } else { 0 };
    Ok(Checked { buffer: &context.buffer, offset, in_mr })
}

impl MkeyContext {
    /// The slow path is for MWs, fast-registration MRs, and MRs with a mark.
    #[cold]
    #[inline(never)]
    fn check_slowly(&self, env: &Env, list: &SgList<'_>, sge: &Sge) -> Option<u64> {
        let offset = self.check(*list, sge).ok()?;
        if self.is_watched() {
            let &SgList { qp, recv_index, .. } = list;
            env.emit(Event::Process(&ProcessEvent::WatchedAccess { qp, sge: *sge, recv_index }));
        }
        Some(offset)
    }

    fn check(&self, list: SgList<'_>, sge: &Sge) -> Result<u64, KeyCheck> {
        let key = if list.has_lkeys() { self.lkey() } else { self.mkey };
        let serves = self.is_plain_mr() || self.mw_serves(list.access, list.qp);
        self.check_against(key, serves, list, sge)
    }

    /// `key` is the one that the SGE must have, and `serves` the outcome of [`KeyCheck::Mw`].
    #[inline(always)]
    fn check_against(
        &self,
        key: Mkey,
        serves: bool,
        list: SgList<'_>,
        sge: &Sge,
    ) -> Result<u64, KeyCheck> {
        if key != sge.key {
            Err(KeyCheck::Current)
        } else if self.pd != list.pd {
            Err(KeyCheck::Pd)
        } else if !self.access.contains(list.access) {
            Err(KeyCheck::Rights)
        } else if !serves {
            Err(KeyCheck::Mw)
        } else {
            self.offset_of(sge.address, sge.length.into()).ok_or(KeyCheck::Bounds)
        }
    }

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
            let length = if list.recv_index.is_some() { reached } else { sge.length };
            (length > 0).then(|| self.explain_sge(env, list, &Sge { length, ..*sge }))?
        })
    }

    /// Says which check one SGE fails. No cache or counter changes.
    pub(crate) fn explain_sge(&self, env: &Env, list: SgList<'_>, sge: &Sge) -> Option<String> {
        let key = format!("{} {:#x}", if list.has_lkeys() { "lkey" } else { "rkey" }, sge.key.0);
        let note_missing = || env.emit(Event::MkeyMissing { qp: list.qp, mkey: sge.key });
        let Some(context) = self.mkeys.peek(env, sge.key.index()) else {
            note_missing();
            return Some(format!("there is no {key}"));
        };
        let MkeyContext { mkey, pd, access, qp, address, length, .. } = context;
        Some(match context.check(list, sge).err()? {
            KeyCheck::Current if sge.key == context.lkey() => {
                format!("{key} is the MR's lkey, and its rkey is {:#x}", mkey.0)
            }
            KeyCheck::Current if sge.key == mkey => {
                format!("{key} is the MR's rkey, and its lkey is {:#x}", context.lkey().0)
            }
            KeyCheck::Current => {
                note_missing();
                format!("{key} is stale, since that entry is now {:#x}", mkey.0)
            }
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

    /// Returns the first check that one SGE fails.
    pub(crate) fn failed_check(&self, env: &Env, list: SgList<'_>, sge: &Sge) -> Option<KeyCheck> {
        let context = self.mkeys.peek(env, sge.key.index());
        context.map_or(Some(KeyCheck::Current), |context| context.check(list, sge).err())
    }
}
