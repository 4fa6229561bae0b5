//! Keys that WQEs change: binding windows, registering fast regions, and invalidating both.

use vhca_abi::{
    command::{CreateKey, CreateWindow},
    ids::{Key, PdNumber, QpNumber},
    limits::FIRST_KEY,
    memory::{Access, WindowType},
    wqe::{Binding, Registration},
};
use zerocopy::FromZeros;

use crate::{
    bus::Bus,
    fault::Fault,
    keys::{KeyContext, Memory, Refusal},
};

/// The QP that binds or invalidates a window.
#[derive(Clone, Copy)]
pub(crate) struct Binder {
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
}

fn allowed_if(condition: bool) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal::Protection) }
}

impl KeyContext {
    /// The window that `command` asks for, unless a value in it is wrong.
    pub(crate) fn window(command: &CreateWindow) -> Option<Self> {
        let &CreateWindow { key, pd, window_type, .. } = command;
        let valid = key.index() >= FIRST_KEY && window_type.name().is_some();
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
        bus: &Bus,
        binder: Binder,
        key: Key,
        address: u64,
        binding: &Binding,
    ) -> Result<(), Refusal> {
        let &Binding { length, access, window_type, zero_based, .. } = binding;
        let old = self.context(bus, key)?;
        allowed_if(old.window_type == window_type && old.pd == binder.pd && binding.reserved == 0)?;
        allowed_if(match window_type {
            WindowType::ONE => zero_based == 0,
            WindowType::TWO => zero_based <= 1 && length > 0 && !old.is_bound(),
            _ => false,
        })?;
        let mut window = KeyContext { key, ..old.unbound() };
        if length > 0 {
            let region = self.context(bus, binding.region)?;
            allowed_if(
                region.is_region()
                    && region.key == binding.region
                    && region.pd == binder.pd
                    && region.access.contains(Access::BIND)
                    && Access::REMOTE.contains(access)
                    && (!access.lets_peers_write() || region.access.contains(Access::LOCAL_WRITE)),
            )?;
            window = KeyContext {
                buffer: region.buffer,
                start: region.offset_of(address, length).ok_or(Refusal::Protection)?,
                address: if zero_based == 1 { 0 } else { address },
                length,
                region: region.key,
                qp: binder.qp,
                access,
                ..window
            };
            allowed_if(window.aligns_atomics())?;
        }
        Ok(self.change_window(bus, &old, window)?)
    }

    /// Gives the fast region with the index of `key` its pages, and that key.
    pub(crate) fn register(
        &mut self,
        bus: &Bus,
        binder: Binder,
        key: Key,
        address: u64,
        registration: &Registration,
    ) -> Result<(), Refusal> {
        let &Registration { pages, length, access, reserved } = registration;
        let old = self.context(bus, key)?;
        allowed_if(old.window_type == WindowType::FAST && old.pd == binder.pd && !old.is_bound())?;
        allowed_if(length > 0 && !access.contains(Access::BIND) && reserved == [0; 7])?;
        let command = CreateKey { pages, address, length, key, pd: old.pd, access, reserved };
        let region = KeyContext::region(&command, self.translator.new_buffer(pages))
            .ok_or(Refusal::Protection)?;
        Ok(self.change_window(bus, &old, KeyContext { window_type: WindowType::FAST, ..region })?)
    }

    /// Unbinds a window of type 2, or a fast region. One that is not bound stays so.
    pub(crate) fn invalidate(
        &mut self,
        bus: &Bus,
        binder: Binder,
        key: Key,
    ) -> Result<(), Refusal> {
        let window = self.context(bus, key)?;
        allowed_if(
            window.pd == binder.pd
                && match window.window_type {
                    WindowType::TWO => {
                        window.key == key && (!window.is_bound() || window.qp == binder.qp)
                    }
                    // Software changes the key before it registers, and may then give up.
                    WindowType::FAST => window.key == key || !window.is_bound(),
                    _ => false,
                },
        )?;
        Ok(self.change_window(bus, &window, window.unbound())?)
    }

    /// Changes the count of windows of the region that `window` is bound to, if there is one.
    pub(crate) fn count_window(
        &mut self,
        bus: &Bus,
        window: &KeyContext,
        change: i32,
    ) -> Result<(), Fault> {
        if window.is_bound() && window.window_type != WindowType::FAST {
            let region = self.keys.get_mut(bus, window.region.index())?.ok_or(Fault::Context)?;
            region.windows = region.windows.saturating_add_signed(change);
        }
        Ok(())
    }

    fn change_window(&mut self, bus: &Bus, old: &KeyContext, new: KeyContext) -> Result<(), Fault> {
        self.count_window(bus, old, -1)?;
        self.count_window(bus, &new, 1)?;
        *self.keys.get_mut(bus, new.key.index())?.ok_or(Fault::Context)? = new;
        Ok(())
    }

    fn context(&mut self, bus: &Bus, key: Key) -> Result<KeyContext, Refusal> {
        self.keys.get(bus, key.index())?.copied().ok_or(Refusal::Protection)
    }
}
