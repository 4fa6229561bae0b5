//! ODP MRs. The caller plays the kernel, and decides when pages come and go.

use std::ops::Range;

use vhca_abi::{
    command::{InvalidatePages, PageFault, ResolveFault, Status, TakeFault},
    ids::DmaAddress,
    memory::{Access, MTT_ENTRIES, PageRights, Translation},
    ring::Words,
};

use super::{Context, Mr, mr::MR_BASE};
use crate::{
    driver::Sim,
    machine::{Memory, PAGE_SHIFT},
};

/// An ODP MR, whose pages the device has only once they are mapped.
#[derive(Clone)]
pub struct OdpMr {
    /// The bytes and the mkey. Software can use the bytes even while they are not mapped.
    pub mr: Mr,
    node: usize,
    /// The pages of the MTT, of which the last level comes first.
    mtt_pages: Vec<Memory>,
}

impl OdpMr {
    /// The number of the MR's pages.
    pub fn pages(&self) -> usize {
        self.mr.memory.pages().len()
    }

    /// Enters pages in the MTT.
    pub fn map(&self, pages: Range<usize>, rights: PageRights) {
        let addresses = self.mr.memory.pages().enumerate().take(pages.end).skip(pages.start);
        addresses.for_each(|(page, address)| self.store(page, address.0 | rights.0));
    }

    /// Enters what a page fault asks for, and no more rights than that.
    pub fn serve(&self, fault: &PageFault) {
        let rights = PageRights::READ | PageRights::WRITE.when(fault.write != 0);
        let pages = self.mr.memory.pages().enumerate().skip(fault.page as usize);
        for (page, address) in pages.take(fault.pages as usize) {
            let known = self.mtt_pages[page / MTT_ENTRIES].load(page % MTT_ENTRIES);
            self.store(page, address.0 | rights.0 | known);
        }
    }

    fn store(&self, page: usize, entry: u64) {
        self.mtt_pages[page / MTT_ENTRIES].store(page % MTT_ENTRIES, entry);
    }
}

impl Sim {
    /// Registers `length` new bytes, which begin at `offset` in a page, with no page mapped.
    pub fn register_odp(
        &mut self,
        context: &Context,
        length: usize,
        offset: usize,
        access: Access,
    ) -> Result<OdpMr, Status> {
        let machine = self.machine(context.node);
        let memory = machine.scattered(length, offset);
        // One page alone would get no MTT.
        let count = memory.pages().len().max(2);
        let mtt_pages = machine.mtt_pages(count);
        let absent = std::iter::repeat(DmaAddress(0));
        let pages = Translation::build(absent, count, PAGE_SHIFT, offset as u32, &mtt_pages);
        let pages = Translation { paged: 1, ..pages.ok_or(Status::BAD_PARAMETER)? };
        let address = MR_BASE + offset as u64;
        let mkey = self.create_mr(context, pages, address, length as u64, access)?;
        Ok(OdpMr { mr: Mr { memory, address, mkey }, node: context.node, mtt_pages })
    }

    /// Takes pages from the device, and moves them, so that a later use of the old ones would show.
    pub fn evict(&mut self, odp: &OdpMr, pages: Range<usize>) -> Result<(), Status> {
        pages.clone().for_each(|page| odp.store(page, 0));
        let page = pages.start as u64;
        let key = odp.mr.mkey;
        self.command(
            odp.node,
            &InvalidatePages { page, pages: pages.len() as u64, key, reserved: 0 },
        )?;
        pages.for_each(|page| self.machine(odp.node).move_page(&odp.mr.memory, page));
        Ok(())
    }

    /// The oldest page fault that has not been taken.
    pub fn take_page_fault(&mut self, node: usize) -> Result<Option<PageFault>, Status> {
        let fault = self.command(node, &TakeFault::default())?;
        Ok((fault != PageFault::default()).then_some(fault))
    }

    /// Lets a page fault's QP go on, or fail.
    pub fn resolve_page_fault(
        &mut self,
        node: usize,
        fault: &PageFault,
        is_refused: bool,
    ) -> Result<(), Status> {
        let PageFault { qp, serial, .. } = *fault;
        self.command(
            node,
            &ResolveFault { qp, serial, refused: is_refused.into(), reserved: [0; 7] },
        )
    }
}
