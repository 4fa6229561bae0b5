// SPDX-License-Identifier: GPL-2.0

//! The UAR that the queues of all kernel clients share.

use kernel::{
    device::Bound,
    io::Io,
    pci,
    prelude::*,
    sync::{
        barrier::{mb, Full, Write},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};

use rdma::pci::{SiblingPage, WriteCombiningBar};

use super::{commands::Registers, Commands, DmaMemory};
use crate::abi::{
    annotation::Diagnostics,
    doorbell::{Doorbell, PageState, DIAGNOSTICS_WORD, STATE_WORD},
    ids::UarIndex,
    limits::PAGE_BYTES,
    pci::{DeviceState, Register, KICK_BAR, KICK_FUNCTION, KICK_IDS, KICK_OFFSET},
    queue::{self, LatePosts},
    ring::{DeviceGone, DoorbellWriter, Kick, Words, WORD_BYTES},
};

/// One of the three places that ringing a doorbell touches.
enum Place<'bound> {
    Uar(Arc<WriteCombiningBar<'bound>>, UarIndex),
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
            Self::Uar(bar, uar) => {
                bar.store(uar.0 as usize * PAGE_BYTES / WORD_BYTES + index, value)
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

/// The page of the kick register, which processes map too.
#[derive(Clone)]
pub(crate) struct KickPage(pub(crate) Arc<SiblingPage>);

impl KickPage {
    /// Returns `None` if the HCA has no kick register. It then polls in place of napping.
    pub(crate) fn find(function: &pci::Device<Bound>) -> Result<Option<Self>> {
        match SiblingPage::new(function, KICK_FUNCTION, KICK_IDS, KICK_BAR, c"vhca") {
            Ok(page) => Ok(Some(Self(Arc::new(page, GFP_KERNEL)?))),
            Err(error) if error == ENODEV => Ok(None),
            Err(error) => {
                dev_warn!(function, "cannot map the kick register: {:?}\n", error);
                Ok(None)
            }
        }
    }
}

impl Kick for KickPage {
    fn kick(&self) {
        // The offset is within the page, so the store does not fail.
        let _ = self.0.store32(KICK_OFFSET, 0);
    }
}

pub(crate) struct KernelUar<'bound> {
    pub(crate) index: UarIndex,
    writer: Pin<KBox<SpinLockIrq<DoorbellWriter<Place<'bound>, KickPage>>>>,
    registers: Arc<Registers<'bound>>,
    status: Arc<DmaMemory>,
}

impl<'bound> KernelUar<'bound> {
    /// Returns what the device asks of software, which is the same on every UAR.
    pub(crate) fn diagnostics(&self) -> Diagnostics {
        Diagnostics(self.status.load(DIAGNOSTICS_WORD))
    }

    /// Opens a UAR, which its HCA closes when it is dropped.
    pub(crate) fn open(commands: &Commands<'bound>, kick: Option<KickPage>) -> Result<Self> {
        let (index, status) = commands.open_uar(&Arc::new((), GFP_KERNEL)?)?;
        let registers = commands.registers.clone();
        let uar = Place::Uar(commands.uars.bar.clone(), index);
        let writer = DoorbellWriter::with_kick(
            index,
            uar,
            Place::Wake(registers.clone()),
            kick,
            Place::Status(status.clone()),
        );
        Ok(Self {
            index,
            writer: KBox::pin_init(new_spinlock_irq!(writer), GFP_KERNEL)?,
            registers,
            status,
        })
    }
}

impl queue::Uar for KernelUar<'_> {
    fn is_dead(&self) -> bool {
        self.status.load(STATE_WORD) == PageState::DEAD.0
    }

    fn late_posts(&self) -> LatePosts {
        LatePosts::Flush
    }

    fn ring(&self, doorbell: Doorbell, blueflame: &[u64]) -> Result<(), DeviceGone> {
        let mut writer = self.writer.lock();
        // Interrupts are off, so this must not wait for a device that has died without saying so.
        while !writer.has_room() {
            if self.registers.try_read32(Register::STATE.0) != Ok(DeviceState::RUNNING.0) {
                return Err(DeviceGone);
            }
        }
        writer.push(doorbell, blueflame)
    }
}
