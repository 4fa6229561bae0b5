// SPDX-License-Identifier: GPL-2.0

//! On-demand paging (ODP): MRs whose pages are mapped when the device faults on them.

mod mtt;
mod page_faults;

pub(crate) use self::{
    mtt::{Leaf, OdpMemory},
    page_faults::PageFaults,
};
