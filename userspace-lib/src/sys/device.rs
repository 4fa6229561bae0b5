//! Asking the kernel about the device, to explain why it has refused a verb.

use std::{marker::PhantomData, ptr};

use super::ffi::c;

/// The device of an open context.
#[derive(Clone, Copy)]
pub(crate) struct Device<'a>(*mut c::ibv_context, PhantomData<&'a c::ibv_context>);

impl Device<'_> {
    /// # Safety
    ///
    /// `context` must stay open for the lifetime of the result.
    pub(crate) unsafe fn new(context: *mut c::ibv_context) -> Self {
        Self(context, PhantomData)
    }

    pub(crate) fn limits(self) -> Option<c::ibv_device_attr_ex> {
        let mut attr = c::ibv_device_attr_ex::default();
        let mut response = c::ib_uverbs_ex_query_device_resp::default();
        let (attr_size, mut size) = (size_of_val(&attr), size_of_val(&response));
        // SAFETY: The context is open, and each size is that of its buffer.
        let status = unsafe {
            c::ibv_cmd_query_device_any(
                self.0,
                ptr::null(),
                &mut attr,
                attr_size,
                &mut response,
                &mut size,
            )
        };
        (status == 0).then_some(attr)
    }

    pub(crate) fn port(self, number: u8) -> Option<c::ibv_port_attr> {
        let mut attr = c::ibv_port_attr::default();
        let mut command = c::ibv_query_port::default();
        let size = size_of_val(&command);
        // SAFETY: The context is open, and the size is that of the command.
        (unsafe { c::ibv_cmd_query_port(self.0, number, &mut attr, &mut command, size) } == 0)
            .then_some(attr)
    }

    /// An entry of a port's GID table, unless it is empty.
    pub(crate) fn gid(self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = c::ibv_gid::default();
        // SAFETY: The context is open, and the call writes only to `gid`.
        let status = unsafe { c::ibv_query_gid(self.0, port, index.into(), &mut gid) };
        Some(gid_bytes(gid)).filter(|bytes| status == 0 && *bytes != [0; 16])
    }

    pub(crate) fn is_iwarp(self) -> bool {
        // SAFETY: The context is open and so has its device, whose transport never changes.
        unsafe { (*(*self.0).device).transport_type == c::IBV_TRANSPORT_IWARP }
    }

    pub(crate) fn completion_vectors(self) -> u32 {
        // SAFETY: The context is open, and this field never changes.
        unsafe { (*self.0).num_comp_vectors as u32 }
    }
}

pub(crate) fn gid_bytes(gid: c::ibv_gid) -> [u8; 16] {
    // SAFETY: Both members of the union are 16 bytes of plain data.
    unsafe { gid.raw }
}
