// SPDX-License-Identifier: GPL-2.0

//! The files `hca_type`, `hw_rev` and `board_id`, which `ibstat` and inventory tools read from sysfs.

use core::ptr::NonNull;

use kernel::prelude::*;

use crate::bindings as c;

/// What sysfs says of an adapter's board. Each text is padded with zeroes.
#[derive(Clone, Copy)]
pub struct Board {
    /// The adapter's type.
    pub hca_type: [u8; 16],
    /// The board's id.
    pub board_id: [u8; 16],
}

/// The sysfs group of a [`Board`].
///
/// # Invariants
///
/// The pointer is owned, and comes from `rdma_helper_alloc_board`.
pub(crate) struct BoardGroup(NonNull<c::attribute_group>);

impl BoardGroup {
    pub(crate) fn new(board: &Board, hw_rev: u32) -> Result<Self> {
        let (hca_type, board_id) = (board.hca_type.as_ptr(), board.board_id.as_ptr());
        // SAFETY: Each text has the 16 bytes that the call copies.
        let group = unsafe { c::rdma_helper_alloc_board(hca_type, hw_rev, board_id) };
        // INVARIANT: The group has just been allocated.
        NonNull::new(group).map(Self).ok_or(ENOMEM)
    }

    pub(crate) fn as_raw(&self) -> *const c::attribute_group {
        self.0.as_ptr()
    }
}

impl Drop for BoardGroup {
    fn drop(&mut self) {
        // SAFETY: By the invariant this value owns the allocation, which begins with the group.
        unsafe { kernel::bindings::kfree(self.0.as_ptr().cast()) };
    }
}
