// SPDX-License-Identifier: GPL-2.0

//! The driver for vhca, a virtual InfiniBand adapter.
//!
//! The driver pins memory, creates queues and passes on events. Processes post and poll without it.
//! All of it is safe Rust, on the abstractions of the crate [`rdma`]. Imports run one way:
//! [`netdev`] and [`iwarp`] use [`verbs`], that uses [`odp`] and [`kverbs`], and all of them use [`hw`].
//!
//! Locks are taken in this order: a queue's buffer, an ICM table or an ODP MR's tree, then an
//! interval of such an MR, memory reclaim, the command queue, the UAR table. In an interrupt an EQ
//! comes before [`rdma::Events`]. On the data path of kernel clients a CQ or a work queue comes
//! before the kernel's UAR. On iWARP the CM mailbox comes before [`rdma::Connections`], and that
//! before memory reclaim.

#![forbid(unsafe_code)]

#[cfg(not(CONFIG_INFINIBAND_ON_DEMAND_PAGING))]
compile_error!("vhca needs a kernel with CONFIG_INFINIBAND_ON_DEMAND_PAGING");

// The driver needs only a part of the contract.
#[allow(dead_code, unreachable_pub, unused_imports)]
#[path = "../abi/src/lib.rs"]
mod abi;
mod hw;
mod iwarp;
mod kverbs;
mod netdev;
mod odp;
mod verbs;

use core::ops::RangeInclusive;

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};
use rdma::pci::{Health, Workers};

use crate::{hw::Hca, verbs::Vhca};

struct VhcaDriver;

kernel::pci_device_table!(
    PCI_TABLE,
    (),
    [(
        pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, abi::pci::DEVICE_ID as u32),
        ()
    )]
);

impl rdma::pci::Driver for VhcaDriver {
    type Device<'bound> = Vhca<'bound>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    /// One vector is for asynchronous events, and up to one for each CPU's completions.
    fn vectors() -> RangeInclusive<u32> {
        2..=abi::pci::VECTORS.min(1 + kernel::cpu::nr_cpu_ids())
    }

    fn probe(
        function: &pci::Device<Bound>,
        vectors: usize,
        workers: Arc<Workers>,
    ) -> Result<Vhca<'_>> {
        Vhca::new(Hca::start(function, vectors)?, workers)
    }
}

impl rdma::pci::Function for Vhca<'_> {
    fn interrupt(&self, vector: usize, events: &rdma::Events) -> Health {
        self.hca.eqs.drain(vector, events, &self.workers)
    }

    fn work(&self) {
        if self.hca.is_iwarp() {
            self.serve_cm_events();
        } else {
            self.page_faults.serve(&self.hca.commands);
        }
    }

    fn check_health(&self) -> Health {
        if !self.hca.commands.check_alive() {
            self.connections.abandon();
            Health::Dead
        } else if self.has_lost_netdev.load(Relaxed) {
            Health::Stale
        } else {
            Health::Alive
        }
    }

    fn shut_down(&self) {
        self.hca.commands.shut_down();
    }
}

kernel::module_driver!(<T>, rdma::pci::Adapter<T>, {
    type: VhcaDriver,
    name: "vhca",
    authors: ["The vhca project"],
    description: "vhca virtual InfiniBand adapter",
    license: "GPL v2",
});
