// SPDX-License-Identifier: GPL-2.0

//! Access rights.

use kernel::prelude::*;

use crate::bindings as c;

/// Declares [`Access`], with a field for each of these flags.
macro_rules! access {
    ($($(#[$doc:meta])* $field:ident = $flag:ident,)+) => {
        /// What an MR or a QP allows (`enum ib_access_flags`).
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Default)]
        pub struct Access {
            $($(#[$doc])* pub $field: bool,)+
        }

        impl Access {
            /// Converts a QP's flags. Programs pass an MR's, and adapters ignore the rest.
            pub(crate) fn known_part(flags: c_int) -> Self {
                Self { $($field: flags as u32 & c::$flag != 0,)+ }
            }

            pub(crate) fn to_c(self) -> c_int {
                ($(if self.$field { c::$flag } else { 0 })|+) as c_int
            }
        }
    };
}

access! {
    local_write = IB_ACCESS_LOCAL_WRITE,
    remote_write = IB_ACCESS_REMOTE_WRITE,
    remote_read = IB_ACCESS_REMOTE_READ,
    remote_atomic = IB_ACCESS_REMOTE_ATOMIC,
    mw_bind = IB_ACCESS_MW_BIND,
    /// Peers may FLUSH for visibility.
    flush = IB_ACCESS_FLUSH_GLOBAL,
    /// The MR uses ODP, so its pages are not pinned.
    on_demand = IB_ACCESS_ON_DEMAND,
    /// The MR's first byte has the address 0.
    zero_based = IB_ZERO_BASED,
}

impl Access {
    /// Converts an MR's flags. Fails for a flag whose meaning [`Access`] cannot hold.
    pub(crate) fn from_c(flags: c_int) -> Result<Self> {
        let access = Self::known_part(flags);
        let hints = c::IB_ACCESS_OPTIONAL | c::IB_ACCESS_HUGETLB;
        let is_known = flags as u32 & !hints == access.to_c() as u32;
        is_known.then_some(access).ok_or(EOPNOTSUPP)
    }

    /// Whether `ib_core` pins memory for writing, given these rights.
    pub fn is_writable(self) -> bool {
        self.local_write || self.remote_write || self.remote_atomic || self.mw_bind
    }
}
