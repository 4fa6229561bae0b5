// SPDX-License-Identifier: GPL-2.0

//! Access rights.

use kernel::prelude::*;

use super::bindings as c;

/// What a region or a QP allows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Access {
    pub(crate) local_write: bool,
    pub(crate) remote_write: bool,
    pub(crate) remote_read: bool,
    pub(crate) remote_atomic: bool,
    pub(crate) bind: bool,
    /// Peers may FLUSH for visibility.
    pub(crate) flush: bool,
    /// The region's pages are not pinned.
    pub(crate) on_demand: bool,
    /// The region's first byte has the address 0.
    pub(crate) zero_based: bool,
}

impl Access {
    /// The rights of a region. Fails for a flag that has a meaning which [`Access`] cannot hold.
    pub(super) fn from_c(flags: c_int) -> Result<Self> {
        let access = Self::known_part(flags);
        let hints = c::IB_ACCESS_OPTIONAL | c::IB_ACCESS_HUGETLB;
        if flags as u32 & !hints == access.to_c() as u32 {
            Ok(access)
        } else {
            Err(EOPNOTSUPP)
        }
    }

    /// The rights of a QP. Programs pass a region's flags for them, and adapters ignore the rest.
    pub(super) fn known_part(flags: c_int) -> Self {
        let has = |flag| flags as u32 & flag != 0;
        Self {
            local_write: has(c::IB_ACCESS_LOCAL_WRITE),
            remote_write: has(c::IB_ACCESS_REMOTE_WRITE),
            remote_read: has(c::IB_ACCESS_REMOTE_READ),
            remote_atomic: has(c::IB_ACCESS_REMOTE_ATOMIC),
            bind: has(c::IB_ACCESS_MW_BIND),
            flush: has(c::IB_ACCESS_FLUSH_GLOBAL),
            on_demand: has(c::IB_ACCESS_ON_DEMAND),
            zero_based: has(c::IB_ZERO_BASED),
        }
    }

    /// Whether ib_core pins memory for writing, given these rights.
    pub(crate) fn is_writable(self) -> bool {
        self.local_write || self.remote_write || self.remote_atomic || self.bind
    }

    pub(super) fn to_c(self) -> c_int {
        let flag = |present: bool, flag: u32| if present { flag as c_int } else { 0 };
        flag(self.local_write, c::IB_ACCESS_LOCAL_WRITE)
            | flag(self.remote_write, c::IB_ACCESS_REMOTE_WRITE)
            | flag(self.remote_read, c::IB_ACCESS_REMOTE_READ)
            | flag(self.remote_atomic, c::IB_ACCESS_REMOTE_ATOMIC)
            | flag(self.bind, c::IB_ACCESS_MW_BIND)
            | flag(self.flush, c::IB_ACCESS_FLUSH_GLOBAL)
            | flag(self.on_demand, c::IB_ACCESS_ON_DEMAND)
            | flag(self.zero_based, c::IB_ZERO_BASED)
    }
}
