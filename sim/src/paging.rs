//! Paged regions. The caller plays the kernel, and decides when pages come and go.

use std::ops::Range;

use vhca_abi::{
    command::{InvalidatePages, PageFault, ResolveFault, Status, TakeFault},
    ids::DmaAddress,
    limits::PAGE_BYTES,
    memory::{Access, MTT_ENTRIES, PageRights, Translation},
    ring::Words,
};

use crate::{Context, Memory, Mr, Sim, keys::REGION_BASE};

/// A region whose pages the device has only once they are mapped.
#[derive(Clone)]
pub struct OdpMr {
    /// Its bytes and its key. Software can always use them.
    pub mr: Mr,
    node: usize,
    /// The last level comes first.
    tables: Vec<Memory>,
}

impl OdpMr {
    /// The number of its pages.
    pub fn pages(&self) -> usize {
        self.mr.memory.pages().len()
    }

    /// Enters pages in its tables.
    pub fn map(&self, pages: Range<usize>, rights: PageRights) {
        let addresses = self.mr.memory.pages().enumerate().take(pages.end).skip(pages.start);
        addresses.for_each(|(page, address)| self.store(page, address.0 | rights.0));
    }

    /// Enters what a fault asks for, and no more rights than that.
    pub fn serve(&self, fault: &PageFault) {
        let rights = PageRights::READ | PageRights::WRITE.when(fault.write != 0);
        let pages = self.mr.memory.pages().enumerate().skip(fault.page as usize);
        for (page, address) in pages.take(fault.pages as usize) {
            let known = self.tables[page / MTT_ENTRIES].load(page % MTT_ENTRIES);
            self.store(page, address.0 | rights.0 | known);
        }
    }

    fn store(&self, page: usize, entry: u64) {
        self.tables[page / MTT_ENTRIES].store(page % MTT_ENTRIES, entry);
    }
}

impl Sim {
    /// Like [`Sim::register`], with no page mapped.
    pub fn register_odp(
        &mut self,
        context: &Context,
        length: usize,
        offset: usize,
        access: Access,
    ) -> Result<OdpMr, Status> {
        let machine = self.machine(context.node);
        let memory = machine.scattered(length, offset);
        // One page alone would get no table.
        let count = memory.pages().len().max(2);
        let tables: Vec<_> = (0..Translation::mtt_pages_for(count))
            .map(|_| machine.contiguous(PAGE_BYTES))
            .collect();
        let absent = std::iter::repeat(DmaAddress(0));
        let pages =
            Translation::build(absent, count, PAGE_BYTES.ilog2() as u8, offset as u32, &tables);
        let pages = Translation { paged: 1, ..pages.ok_or(Status::BAD_PARAMETER)? };
        let address = REGION_BASE + offset as u64;
        let key = self.create_key(context, pages, (address, length as u64), access)?;
        Ok(OdpMr { mr: Mr { memory, address, key }, node: context.node, tables })
    }

    /// Takes pages from the device, and moves them, so that a later use of the old ones would show.
    pub fn evict(&mut self, paged: &OdpMr, pages: Range<usize>) -> Result<(), Status> {
        pages.clone().for_each(|page| paged.store(page, 0));
        let (page, key) = (pages.start as u64, paged.mr.key);
        self.command(
            paged.node,
            &InvalidatePages { page, pages: pages.len() as u64, key, reserved: 0 },
        )?;
        pages.for_each(|page| self.machine(paged.node).move_page(&paged.mr.memory, page));
        Ok(())
    }

    /// The oldest page fault that has not been taken.
    pub fn take_page_fault(&mut self, node: usize) -> Result<Option<PageFault>, Status> {
        let fault = self.command(node, &TakeFault::default())?;
        Ok((fault != PageFault::default()).then_some(fault))
    }

    /// Lets a fault's QP go on, or fail.
    pub fn resolve_page_fault(
        &mut self,
        node: usize,
        fault: &PageFault,
        is_refused: bool,
    ) -> Result<(), Status> {
        let (qp, serial, refused) = (fault.qp, fault.serial, is_refused.into());
        self.command(node, &ResolveFault { qp, serial, refused, reserved: [0; 7] })
    }
}
