//! A UAR. Each process has one for each context, and a thread domain may have another.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use vhca_abi::{
    annotation::Diagnostics,
    doorbell::{
        Doorbell, PageState, ANNOTATED_WORD, DIAGNOSTICS_WORD, INLINE_WORD, NUMBER_WORD, SEED_WORD,
        STATE_WORD,
    },
    ids::UarIndex,
    queue::{LatePosts, Uar},
    ring::{DeviceGone, DoorbellWriter, Words},
    user::UserPage,
};

use crate::sys::{
    ffi::Result,
    memory::Memory,
    spin::{Locking, SpinLock},
};

pub(crate) struct UserUar {
    pub(crate) number: UarIndex,
    writer: SpinLock<DoorbellWriter<Memory>>,
    status: Memory,
    /// The UAR itself, the wake register's page and the status page.
    pub(crate) pages: [Memory; 3],
}

impl UserUar {
    /// Opens a new UAR in the kernel's context. The kernel closes the UAR when it is unmapped.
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

    pub(crate) fn max_inline(&self) -> u32 {
        self.status.load(INLINE_WORD) as u32
    }

    pub(crate) fn diagnostics(&self) -> Diagnostics {
        Diagnostics(self.status.load(DIAGNOSTICS_WORD))
    }

    pub(crate) fn seed(&self) -> u64 {
        self.status.load(SEED_WORD)
    }

    /// The count of annotations, up to the latest that the device has acknowledged.
    pub(crate) fn annotated(&self) -> u32 {
        self.status.load(ANNOTATED_WORD) as u32
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.writer.is_locked()
    }
}

impl Uar for UserUar {
    #[inline]
    fn is_dead(&self) -> bool {
        self.status.load(STATE_WORD) == PageState::DEAD.0
    }

    #[inline]
    fn late_posts(&self) -> LatePosts {
        LatePosts::Refuse
    }

    #[inline]
    fn ring(&self, doorbell: Doorbell, blueflame: &[u64]) -> std::result::Result<(), DeviceGone> {
        self.writer.with(|writer| writer.push(doorbell, blueflame))
    }
}
