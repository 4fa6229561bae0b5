// SPDX-License-Identifier: GPL-2.0

//! The doorbell page that all the kernel's queues share.

use kernel::{
    io::Io,
    prelude::*,
    sync::{
        barrier::{mb, Full, Write},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

use crate::{
    abi::{
        doorbell::{Doorbell, PageState, STATE_WORD},
        ids::UarIndex,
        limits::PAGE_BYTES,
        pci::{DeviceState, Register},
        ring::{DeviceGone, DoorbellWriter, Words, WORD_BYTES},
    },
    commands::{Commands, Registers},
    memory::DmaMemory,
    rdma::WriteCombiningBar,
};

/// One of the three places that ringing touches.
pub(super) enum Place<'bound> {
    Page(Arc<WriteCombiningBar<'bound>>, UarIndex),
    Wake(Arc<Registers<'bound>>),
    Status(Arc<DmaMemory>),
}

impl Words for Place<'_> {
    /// Only the status page is ever read.
    fn load(&self, index: usize) -> u64 {
        match self {
            Self::Status(status) => status.load(index),
            _ => 0,
        }
    }

    fn store(&self, index: usize, value: u64) {
        // Both offsets are within their BARs, so neither write fails.
        let _ = match self {
            Self::Page(bar, page) => {
                bar.store(page.0 as usize * PAGE_BYTES / WORD_BYTES + index, value)
            }
            Self::Wake(registers) => registers.try_write64(value, Register::WAKE.0),
            Self::Status(_) => Ok(()),
        };
    }

    fn fence(&self) {
        mb(Full);
    }

    fn store_fence(&self) {
        mb(Write);
    }
}

pub(crate) struct KernelDoorbell<'bound> {
    pub(crate) number: UarIndex,
    writer: Pin<KBox<SpinLockIrq<DoorbellWriter<Place<'bound>>>>>,
    registers: Arc<Registers<'bound>>,
    status: Arc<DmaMemory>,
}

impl<'bound> KernelDoorbell<'bound> {
    /// Opens a page, which its HCA closes when it is dropped.
    pub(crate) fn open(commands: &Commands<'bound>) -> Result<Self> {
        let (number, status) = commands.open_page(&Arc::new((), GFP_KERNEL)?)?;
        let registers = commands.registers.clone();
        let page = Place::Page(commands.pages.bar.clone(), number);
        let writer = DoorbellWriter::new(
            number,
            page,
            Place::Wake(registers.clone()),
            Place::Status(status.clone()),
        );
        Ok(Self {
            number,
            writer: KBox::pin_init(new_spinlock_irq!(writer), GFP_KERNEL)?,
            registers,
            status,
        })
    }

    pub(super) fn is_dead(&self) -> bool {
        self.status.load(STATE_WORD) == PageState::DEAD.0
    }

    pub(super) fn ring(&self, doorbell: Doorbell) -> Result {
        self.with(|writer| writer.ring(doorbell))
    }

    /// Lets `ring` ring one doorbell.
    pub(super) fn with(
        &self,
        ring: impl FnOnce(&mut DoorbellWriter<Place<'bound>>) -> Result<(), DeviceGone>,
    ) -> Result {
        let mut writer = self.writer.lock();
        // Interrupts are off, so this must not wait for a device that can no longer say that it is dead.
        while !writer.has_room() {
            if self.registers.try_read32(Register::STATE.0)? != DeviceState::RUNNING.0 {
                return Err(EIO);
            }
        }
        ring(&mut writer).map_err(|_| EIO)
    }
}
