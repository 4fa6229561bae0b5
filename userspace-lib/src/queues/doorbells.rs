//! A UAR. Each process has one for each context, and a thread domain may have another.

use std::ffi::c_int;

use vhca_abi::{
    doorbell::{Doorbell, PageState, INLINE_WORD, NUMBER_WORD, STATE_WORD},
    ids::UarIndex,
    ring::{DoorbellWriter, Words},
    user::UserPage,
};

use crate::{
    ffi::{require, Errno, Result},
    memory::Memory,
    spin::{Locking, SpinLock},
};

pub(crate) struct Doorbells {
    pub(crate) number: UarIndex,
    pub(super) writer: SpinLock<DoorbellWriter<Memory>>,
    status: Memory,
    pages: [Memory; 3],
}

impl Doorbells {
    /// Opens a new page in the kernel's context. Unmapping it is what closes it.
    pub(crate) fn open(command_fd: c_int, locking: Locking) -> Result<Self> {
        let status = Memory::page(command_fd, UserPage::STATUS)?;
        let number = UarIndex(status.load(NUMBER_WORD) as u32);
        let page = Memory::page(command_fd, UserPage(UserPage::DOORBELLS.0 + number.0 as usize))?;
        let wake = Memory::page(command_fd, UserPage::WAKE)?;
        let pages = [page.clone(), wake.clone(), status.clone()];
        let writer =
            SpinLock::new(locking, DoorbellWriter::new(number, page, wake, status.clone()));
        Ok(Self { number, writer, status, pages })
    }

    /// Unmaps the pages, even if the program has not destroyed its queues. A mapping would keep
    /// the kernel's context, and all that it has pinned, until the process ends.
    pub(crate) fn close(&self) {
        self.pages.iter().for_each(Memory::detach);
    }

    pub(crate) fn max_inline(&self) -> u32 {
        self.status.load(INLINE_WORD) as u32
    }

    #[inline]
    pub(crate) fn check_alive(&self) -> Result {
        require(self.status.load(STATE_WORD) != PageState::DEAD.0, Errno::IO)
    }

    pub(super) fn ring(&self, doorbell: Doorbell) -> Result {
        Ok(self.writer.with(|writer| writer.ring(doorbell))?)
    }
}
