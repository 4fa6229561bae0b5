// SPDX-License-Identifier: GPL-2.0

//! The driver for vhca, a virtual InfiniBand adapter.
//!
//! It probes, pins memory, creates queues and passes on events. Processes post and poll without
//! it, and the kernel's clients through [`kverbs`]. Everything outside [`rdma`] is safe Rust.
//!
//! Locks are taken in this order: a queue's buffer, a context table or a paged region's tree, then
//! a chunk of such a region, memory reclaim, the command queue, the doorbell pages.
//! In an interrupt: an event queue, then [`rdma::Events`]. On the
//! kernel's data path: a CQ, a send queue, a receive queue or an SRQ, the doorbell.

#![deny(unsafe_code)]

// The driver needs only a part of the contract.
#[allow(dead_code, unreachable_pub, unused_imports)]
#[path = "../abi/src/lib.rs"]
mod abi;
mod commands;
mod context;
mod cq;
mod device_memory;
mod domains;
mod doorbells;
mod events;
mod faults;
mod hca;
mod key;
mod kverbs;
mod memory;
mod mr;
mod mw;
mod page;
mod paged;
mod path;
mod qp;
#[allow(unsafe_code)]
mod rdma;
mod srq;
mod tables;

use kernel::{device::Bound, pci, prelude::*};

use crate::hca::Hca;

struct Vhca;

kernel::pci_device_table!(
    PCI_TABLE,
    (),
    [(
        pci::DeviceId::from_id(pci::Vendor::REDHAT_QUMRANET, abi::pci::DEVICE_ID as u32),
        ()
    )]
);

impl rdma::Driver for Vhca {
    type Module = LocalModule;
    type Device<'bound> = Hca<'bound>;

    const ID_TABLE: pci::IdTable<()> = &PCI_TABLE;

    /// One for asynchronous events, and up to one for each CPU's completions.
    fn vectors() -> (u32, u32) {
        (2, abi::pci::VECTORS.min(1 + kernel::cpu::nr_cpu_ids()))
    }

    fn probe(function: &pci::Device<Bound>, vectors: usize) -> Result<Hca<'_>> {
        Hca::start(function, vectors)
    }
}

kernel::module_driver!(<T>, rdma::Adapter<T>, {
    type: Vhca,
    name: "vhca",
    authors: ["The vhca project"],
    description: "vhca virtual InfiniBand adapter",
    license: "GPL v2",
});
