//! A UAR. Each process has one for each context, and a thread domain may have another.

#![forbid(unsafe_code)]

use std::{
    ffi::c_int,
    sync::atomic::{AtomicU32, Ordering},
};

use vhca_abi::{
    annotation::Diagnostics,
    command::Behaviour,
    doorbell::{
        Doorbell, PageState, ANNOTATED_WORD, BEHAVIOUR_WORD, DIAGNOSTICS_WORD, INLINE_WORD,
        NUMBER_WORD, QUEUE_WQES_WORD, SEED_WORD, STATE_WORD,
    },
    ids::UarIndex,
    limits::PAGE_BYTES,
    pci::KICK_OFFSET,
    queue::{LatePosts, Uar},
    ring::{DeviceGone, DoorbellWriter, Kick, Words},
    user::UserPage,
};

use crate::sys::{
    ffi::Result,
    memory::{Memory, READ_WRITE},
    spin::{Locking, SpinLock},
};

pub(crate) struct UserUar {
    pub(crate) number: UarIndex,
    writer: SpinLock<DoorbellWriter<Memory, KickPage>>,
    status: Memory,
    /// The UAR itself, the wake register's page and the status page.
    pub(crate) pages: [Memory; 3],
    pub(crate) kick: Option<KickPage>,
}

#[derive(Clone)]
pub(crate) struct KickPage(pub(crate) Memory<AtomicU32>);

impl Kick for KickPage {
    fn kick(&self) {
        self.0.cells()[KICK_OFFSET / size_of::<u32>()].store(0, Ordering::Release);
    }
}

impl UserUar {
    /// Opens a new UAR in the kernel's context. The kernel closes the UAR when it is unmapped.
    pub(crate) fn open(command_fd: c_int, locking: Locking) -> Result<Self> {
        let status = Memory::page(command_fd, UserPage::STATUS)?;
        let number = UarIndex(status.load(NUMBER_WORD) as u32);
        let page = Memory::page(command_fd, UserPage(UserPage::DOORBELLS.0 + number.0 as usize))?;
        let wake = Memory::page(command_fd, UserPage::WAKE)?;
        let pages = [page.clone(), wake.clone(), status.clone()];
        let kick = Memory::mapped(command_fd, UserPage::KICK, PAGE_BYTES, READ_WRITE);
        let kick = kick.ok().map(KickPage);
        let writer = DoorbellWriter::with_kick(number, page, wake, kick.clone(), status.clone());
        Ok(Self { number, writer: SpinLock::new(locking, writer), status, pages, kick })
    }

    pub(crate) fn max_inline(&self) -> u32 {
        self.status.load(INLINE_WORD) as u32
    }

    pub(crate) fn max_queue_wqes(&self) -> u32 {
        self.status.load(QUEUE_WQES_WORD) as u32
    }

    pub(crate) fn is_connectx(&self) -> bool {
        self.status.load(BEHAVIOUR_WORD) == Behaviour::CONNECTX.0.into()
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
