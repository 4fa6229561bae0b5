//! Keys that WQEs change: binding windows, registering fast regions, and invalidating both.

use vhca_abi::{
    command::{CreateKey, CreateWindow},
    ids::{Mkey, PdNumber, QpNumber},
    limits::FIRST_MKEY,
    memory::{Access, WindowType},
    wqe::{Binding, Registration},
};
use zerocopy::FromZeros;

use super::{
    Memory,
    mkey::{MkeyContext, access_names},
};
use crate::{env::Env, fatal::Fatal};

/// The QP that binds or invalidates a window.
#[derive(Clone, Copy)]
pub(crate) struct Binder {
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
}

/// Why a key cannot be changed.
pub(crate) enum MwError {
    Because(String),
    Fatal(Fatal),
}

impl From<Fatal> for MwError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// Goes on if the condition holds, and otherwise is denied with the reason that follows it.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(MwError::Because(format!($($reason)+)));
        }
    };
}

impl MkeyContext {
    /// The window that `command` asks for, unless a value in it is wrong.
    pub(crate) fn window(command: &CreateWindow) -> Option<Self> {
        let &CreateWindow { key, pd, window_type, .. } = command;
        let valid = key.index() >= FIRST_MKEY && window_type.name().is_some();
        valid.then(|| Self { key, pd, window_type, ..Self::new_zeroed() })
    }

    fn is_bound(&self) -> bool {
        !self.is_region() && self.length > 0
    }

    fn unbound(&self) -> Self {
        Self { key: self.key, pd: self.pd, window_type: self.window_type, ..Self::new_zeroed() }
    }
}

impl Memory {
    /// Binds the window with the index of `key` from `address` in a region, and gives it that key.
    /// A bind that is refused changes nothing.
    pub(crate) fn bind(
        &mut self,
        env: &Env,
        binder: Binder,
        key: Mkey,
        address: u64,
        binding: &Binding,
    ) -> Result<(), MwError> {
        let &Binding { length, access, window_type, zero_based, .. } = binding;
        let (old, name) = (self.context(env, binder, key)?, key.0);
        require!(
            old.window_type == window_type,
            "key {name:#x} is no window of type {}",
            window_type.0
        );
        require!(binding.reserved == 0, "a reserved field is not zero");
        match window_type {
            WindowType::ONE => require!(zero_based == 0, "a window of type 1 cannot be zero-based"),
            WindowType::TWO => {
                require!(
                    zero_based <= 1 && length > 0,
                    "its length is {length}, and zero_based is {zero_based}"
                );
                require!(!old.is_bound(), "the window is still bound, as {:#x}", old.key.0);
            }
            _ => return Err(MwError::Because(format!("key {name:#x} is no window"))),
        }
        let mut window = MkeyContext { key, ..old.unbound() };
        if length > 0 {
            let (region, name) = (self.context(env, binder, binding.region)?, binding.region.0);
            require!(
                region.is_region() && region.key == binding.region,
                "key {name:#x} is stale, or no region's"
            );
            require!(
                Access::REMOTE.contains(access),
                "a window cannot have {}",
                access_names(access)
            );
            let needed = Access::BIND | Access::LOCAL_WRITE.when(access.lets_peers_write());
            require!(
                region.access.contains(needed),
                "the region {name:#x} needs {}, and has {}",
                access_names(needed),
                access_names(region.access)
            );
            let start = region.offset_of(address, length).ok_or_else(|| {
                let MkeyContext { length: room, address: first, .. } = region;
                MwError::Because(format!("{length} bytes at {address:#x} are not within the region {name:#x}, which has {room} bytes at {first:#x}"))
            })?;
            window = MkeyContext {
                buffer: region.buffer,
                start,
                address: if zero_based == 1 { 0 } else { address },
                length,
                region: region.key,
                qp: binder.qp,
                access,
                ..window
            };
            require!(
                window.aligns_atomics(),
                "a zero-based window for atomics cannot begin at {address:#x}"
            );
        }
        Ok(self.change_window(env, &old, window)?)
    }

    /// Gives the fast region with the index of `key` its pages, and that key.
    pub(crate) fn register(
        &mut self,
        env: &Env,
        binder: Binder,
        key: Mkey,
        address: u64,
        registration: &Registration,
    ) -> Result<(), MwError> {
        let &Registration { pages, length, access, reserved } = registration;
        let old = self.context(env, binder, key)?;
        require!(old.window_type == WindowType::FAST, "key {:#x} is no fast region", key.0);
        require!(!old.is_bound(), "the region is still registered, as {:#x}", old.key.0);
        let command = CreateKey { pages, address, length, key, pd: old.pd, access, reserved };
        let region = MkeyContext::region(&command, self.mtt.new_buffer(pages))
            .filter(|_| {
                length > 0
                    && pages.paged == 0
                    && !access.contains(Access::BIND)
                    && reserved == [0; 7]
            })
            .ok_or_else(|| {
                MwError::Because(format!("a value is out of range in {registration:?}"))
            })?;
        Ok(self.change_window(
            env,
            &old,
            MkeyContext { window_type: WindowType::FAST, ..region },
        )?)
    }

    /// Unbinds a window of type 2, or a fast region. One that is not bound stays so.
    pub(crate) fn invalidate(
        &mut self,
        env: &Env,
        binder: Binder,
        key: Mkey,
    ) -> Result<(), MwError> {
        let (window, name) = (self.context(env, binder, key)?, key.0);
        let is_fast = window.window_type == WindowType::FAST;
        require!(
            is_fast || window.window_type == WindowType::TWO,
            "key {name:#x} is neither a window of type 2 nor a fast region"
        );
        // Software changes a fast region's key before it registers, and may then give up.
        require!(
            window.key == key || (is_fast && !window.is_bound()),
            "key {name:#x} is stale, since that entry is now {:#x}",
            window.key.0
        );
        require!(
            is_fast || !window.is_bound() || window.qp == binder.qp,
            "the window {name:#x} was bound by QP {}",
            window.qp.0
        );
        Ok(self.change_window(env, &window, window.unbound())?)
    }

    /// Changes the count of windows of the region that `window` is bound to, if there is one.
    pub(crate) fn count_window(
        &mut self,
        env: &Env,
        window: &MkeyContext,
        change: i32,
    ) -> Result<(), Fatal> {
        if window.is_bound() && window.window_type != WindowType::FAST {
            let region = self.keys.get_mut(env, window.region.index())?.ok_or(Fatal::Icm)?;
            region.windows = region.windows.saturating_add_signed(change);
        }
        Ok(())
    }

    fn change_window(
        &mut self,
        env: &Env,
        old: &MkeyContext,
        new: MkeyContext,
    ) -> Result<(), Fatal> {
        self.count_window(env, old, -1)?;
        self.count_window(env, &new, 1)?;
        *self.keys.get_mut(env, new.key.index())?.ok_or(Fatal::Icm)? = new;
        Ok(())
    }

    /// The entry with the index of `key`, which must be of the binder's domain.
    fn context(&mut self, env: &Env, binder: Binder, key: Mkey) -> Result<MkeyContext, MwError> {
        let context = self.keys.get(env, key.index())?.copied();
        let context =
            context.ok_or_else(|| MwError::Because(format!("there is no key {:#x}", key.0)))?;
        require!(
            context.pd == binder.pd,
            "key {:#x} is of PD {}, and the QP of PD {}",
            key.0,
            context.pd.0,
            binder.pd.0
        );
        Ok(context)
    }
}
