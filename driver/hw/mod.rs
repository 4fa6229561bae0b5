// SPDX-License-Identifier: GPL-2.0

//! The device's own interface: its registers, command queue, EQs, UARs, ICM and mkeys.

mod commands;
mod convert;
mod dma;
mod doorbell;
mod eq;
mod icm;
mod mkey;
mod uar;
mod uar_table;

use kernel::{device::Bound, pci, prelude::*};

pub(crate) use self::{
    commands::{dead_device_error, Commands},
    dma::DmaMemory,
    doorbell::{KernelUar, KickPage},
    eq::completion_eq,
    icm::IcmEntry,
    mkey::MkeyEntry,
    uar::Uar,
    uar_table::UarOwner,
};
use self::{eq::EventQueues, icm::IcmTable};
use crate::abi::{
    command::{Behaviour, ContextKind, DeviceInfo, Features, LinkLayer, QueryDevice},
    limits::{FIRST_MKEY, FIRST_QP, FIRST_SRQ},
};

/// A running HCA. Dropping it resets the device.
pub(crate) struct Hca<'bound> {
    /// Dropping this resets the device, so it comes before all memory that the device uses.
    pub(crate) commands: Commands<'bound>,
    pub(crate) function: &'bound pci::Device<Bound>,
    pub(crate) info: DeviceInfo,
    pub(crate) qps: IcmTable,
    pub(crate) cqs: IcmTable,
    pub(crate) mkeys: IcmTable,
    pub(crate) srqs: IcmTable,
    pub(crate) kernel_uar: KernelUar<'bound>,
    pub(crate) kick: Option<KickPage>,
    pub(crate) eqs: EventQueues,
}

impl<'bound> Hca<'bound> {
    pub(crate) fn start(function: &'bound pci::Device<Bound>, vectors: usize) -> Result<Self> {
        let commands = Commands::start(function)?;
        let info = commands.run(&QueryDevice::default())?;
        if info.gids == 0 || info.pkeys == 0 || info.identity.vendor == 0 {
            dev_err!(
                function,
                "the device is older than this driver: update vhca on the host\n"
            );
            return Err(ENODEV);
        }
        let kick = KickPage::find(function)?;
        let hca = Self {
            kernel_uar: KernelUar::open(&commands, kick.clone())?,
            kick,
            commands,
            function,
            info,
            qps: IcmTable::new(ContextKind::QP, info.qps, FIRST_QP)?,
            cqs: IcmTable::new(ContextKind::CQ, info.cqs, 0)?,
            mkeys: IcmTable::new(ContextKind::KEY, info.keys, FIRST_MKEY)?,
            srqs: IcmTable::new(ContextKind::SRQ, info.srqs, FIRST_SRQ)?,
            eqs: EventQueues::new(function, vectors)?,
        };
        hca.eqs.create(&hca.commands)?;
        Ok(hca)
    }

    /// Whether the verbs are to behave as those of a ConnectX.
    pub(crate) fn is_connectx(&self) -> bool {
        self.info.behaviour == Behaviour::CONNECTX
    }

    /// Whether the device is an RNIC.
    pub(crate) fn is_iwarp(&self) -> bool {
        self.info.link_layer == LinkLayer::IWARP
    }

    /// Whether the device has XRC and tag matching.
    pub(crate) fn has_xrc(&self) -> bool {
        self.has_srqs() && !self.is_iwarp()
    }

    /// Whether the device has SRQs.
    pub(crate) fn has_srqs(&self) -> bool {
        self.info.features.contains(Features::SHARED_QUEUES)
    }
}

impl Drop for Hca<'_> {
    fn drop(&mut self) {
        self.commands.leave_uar(self.kernel_uar.index);
    }
}
