//! The mkeys that WQEs change: binding an MW, fast registration of an MR, and invalidating either.

use vhca_abi::{
    command::{CreateKey, CreateWindow},
    ids::{Mkey, PdNumber, QpNumber},
    limits::FIRST_MKEY,
    memory::{Access, WindowType},
    wqe::{Binding, Registration},
};
use zerocopy::FromZeros;

use super::{Memory, mkey::MkeyContext};
use crate::{env::Env, fatal::Fatal, names::access_names};

/// The QP that binds, registers or invalidates.
#[derive(Clone, Copy)]
pub(crate) struct Binder {
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
}

/// Why an mkey cannot be changed.
pub(crate) enum MwError {
    /// A check has failed, which the text describes.
    Refused(String),
    Fatal(Fatal),
}

impl From<Fatal> for MwError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// Returns [`MwError::Refused`] with the formatted reason, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(MwError::Refused(format!($($reason)+)));
        }
    };
}

impl MkeyContext {
    /// Returns the MW that `command` asks for, unless a value in the command is wrong.
    pub(crate) fn new_mw(command: &CreateWindow) -> Option<Self> {
        let &CreateWindow { key: mkey, pd, window_type, .. } = command;
        let valid = mkey.index() >= FIRST_MKEY && window_type.name().is_some();
        valid.then(|| Self { mkey, pd, window_type, ..Self::new_zeroed() })
    }

    fn is_bound(&self) -> bool {
        !self.is_plain_mr() && self.length > 0
    }

    fn unbound(&self) -> Self {
        Self { mkey: self.mkey, pd: self.pd, window_type: self.window_type, ..Self::new_zeroed() }
    }
}

impl Memory {
    /// Binds the MW with the index of `rkey` at `address` in an MR, and gives the MW that rkey.
    /// A bind that is refused changes nothing.
    pub(crate) fn bind(
        &mut self,
        env: &Env,
        binder: Binder,
        rkey: Mkey,
        address: u64,
        binding: &Binding,
    ) -> Result<(), MwError> {
        let &Binding { length, access, window_type, zero_based, .. } = binding;
        let old = self.context_in_pd(env, binder, rkey)?;
        require!(
            old.window_type == window_type && window_type != WindowType::FAST && !old.is_plain_mr(),
            "rkey {:#x} is not that of an MW of type {}",
            rkey.0,
            window_type.0
        );
        require!(binding.reserved == 0, "a reserved field of the bind is not zero");
        if window_type == WindowType::ONE {
            // IBTA o10-36.2.2.
            require!(zero_based == 0, "an MW of type 1 cannot be zero-based");
        } else {
            // IBTA o10-37.2.40 and o10-37.2.30.
            require!(
                window_type == WindowType::TWO && zero_based <= 1 && length > 0,
                "an MW of type 2 cannot be bound with length {length} and zero_based {zero_based}"
            );
            require!(!old.is_bound(), "the MW is still bound, with rkey {:#x}", old.mkey.0);
        }
        let mut mw = MkeyContext { mkey: rkey, ..old.unbound() };
        if length > 0 {
            let mr = self.context_in_pd(env, binder, binding.region)?;
            let lkey = binding.region.0;
            require!(
                mr.is_plain_mr() && mr.mkey.0 == lkey,
                "lkey {lkey:#x} is stale, or not that of an MR"
            );
            require!(Access::REMOTE.contains(access), "an MW cannot have {}", access_names(access));
            // IBTA C10-73 and C10-74.
            let needed = Access::BIND | Access::LOCAL_WRITE.when(access.lets_peers_write());
            require!(
                mr.access.contains(needed),
                "the MR with lkey {lkey:#x} needs {}, and has {}",
                access_names(needed),
                access_names(mr.access)
            );
            // IBTA C10-75.
            let Some(start) = mr.offset_of(address, length) else {
                return Err(MwError::Refused(format!(
                    "{length} bytes at {address:#x} are not within the MR with lkey {lkey:#x}, which has {} bytes at {:#x}",
                    mr.length, mr.address
                )));
            };
            mw = MkeyContext {
                buffer: mr.buffer,
                start,
                address: if zero_based == 1 { 0 } else { address },
                length,
                mr: mr.mkey,
                qp: binder.qp,
                access,
                ..mw
            };
            require!(
                mw.aligns_atomics(),
                "a zero-based MW for atomics cannot begin at {address:#x}"
            );
        }
        Ok(self.replace(env, &old, mw)?)
    }

    /// Gives the fast-registration MR with the index of `mkey` its pages, and that mkey.
    pub(crate) fn fast_register(
        &mut self,
        env: &Env,
        binder: Binder,
        mkey: Mkey,
        address: u64,
        registration: &Registration,
    ) -> Result<(), MwError> {
        let &Registration { pages, length, access, reserved } = registration;
        let old = self.context_in_pd(env, binder, mkey)?;
        let window_type = WindowType::FAST;
        require!(old.window_type == window_type, "mkey {:#x} is no fast-registration MR", mkey.0);
        require!(!old.is_bound(), "the MR is still registered, with mkey {:#x}", old.mkey.0);
        let command = CreateKey { pages, address, length, key: mkey, pd: old.pd, access, reserved };
        let is_allowed =
            length > 0 && pages.paged == 0 && !access.contains(Access::BIND) && reserved == [0; 7];
        match MkeyContext::new_mr(&command, self.mtt.new_buffer(pages)).filter(|_| is_allowed) {
            Some(mr) => Ok(self.replace(env, &old, MkeyContext { window_type, ..mr })?),
            None => Err(MwError::Refused(format!("a value is out of range in {registration:?}"))),
        }
    }

    /// Invalidates an MW of type 2, or a fast-registration MR. It may be invalid already.
    pub(crate) fn invalidate(
        &mut self,
        env: &Env,
        binder: Binder,
        rkey: Mkey,
    ) -> Result<(), MwError> {
        let old = self.context_in_pd(env, binder, rkey)?;
        let is_mr = old.window_type == WindowType::FAST;
        // IBTA o10-37.2.26 forbids this for an MW of type 1.
        require!(
            is_mr || old.window_type == WindowType::TWO,
            "rkey {:#x} is neither an MW of type 2 nor a fast-registration MR",
            rkey.0
        );
        // Software changes an MR's rkey before the fast registration, and may then give up.
        require!(
            old.mkey == rkey || (is_mr && !old.is_bound()),
            "rkey {:#x} is stale, since that entry is now {:#x}",
            rkey.0,
            old.mkey.0
        );
        require!(
            is_mr || !old.is_bound() || old.qp == binder.qp,
            "the MW with rkey {:#x} was bound by QP {}",
            rkey.0,
            old.qp.0
        );
        Ok(self.replace(env, &old, old.unbound())?)
    }

    /// If `mw` is a bound MW, adds `change` to its MR's count of bound MWs.
    pub(crate) fn count_bound_mw(
        &mut self,
        env: &Env,
        mw: &MkeyContext,
        change: i32,
    ) -> Result<(), Fatal> {
        if mw.is_bound() && mw.window_type != WindowType::FAST {
            let mr = self.mkeys.get_mut(env, mw.mr.index())?.ok_or(Fatal::Icm)?;
            mr.bound_mws = mr.bound_mws.saturating_add_signed(change);
        }
        Ok(())
    }

    fn replace(&mut self, env: &Env, old: &MkeyContext, new: MkeyContext) -> Result<(), Fatal> {
        self.count_bound_mw(env, old, -1)?;
        self.count_bound_mw(env, &new, 1)?;
        *self.mkeys.get_mut(env, new.mkey.index())?.ok_or(Fatal::Icm)? = new;
        Ok(())
    }

    /// Returns the context with the index of `mkey`, which must be in the QP's PD (IBTA C10-72).
    fn context_in_pd(
        &mut self,
        env: &Env,
        binder: Binder,
        mkey: Mkey,
    ) -> Result<MkeyContext, MwError> {
        let Some(&context) = self.mkeys.get(env, mkey.index())? else {
            return Err(MwError::Refused(format!("there is no mkey {:#x}", mkey.0)));
        };
        require!(
            context.pd == binder.pd,
            "mkey {:#x} is of PD {}, and the QP of PD {}",
            mkey.0,
            context.pd.0,
            binder.pd.0
        );
        Ok(context)
    }
}
