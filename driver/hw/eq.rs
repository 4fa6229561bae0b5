// SPDX-License-Identifier: GPL-2.0

//! The event queues (EQs), one for each MSI-X vector.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_spinlock_irq, SpinLockIrq},
};

use rdma::{
    pci::{Health, Workers},
    Events, PortEvent, QpEvent, SrqEvent,
};

use super::{Commands, DmaMemory};
use crate::abi::{
    command::CreateEq,
    event::{EventKind, ASYNC_QUEUE, ENTRIES, QUEUE_BYTES},
    ids::DmaAddress,
    ring::EventRing,
};

/// The EQ of completion vector 0.
const FIRST_COMPLETION_EQ: u32 = ASYNC_QUEUE as u32 + 1;

struct Queue {
    address: DmaAddress,
    ring: Pin<KBox<SpinLockIrq<EventRing<DmaMemory>>>>,
}

pub(crate) struct EventQueues(KVec<Queue>);

/// Returns the EQ of a completion vector.
pub(crate) fn completion_eq(vector: u32) -> Result<u8> {
    Ok(vector.saturating_add(FIRST_COMPLETION_EQ).try_into()?)
}

impl EventQueues {
    pub(crate) fn new(function: &pci::Device<Bound>, vectors: usize) -> Result<Self> {
        let mut queues = KVec::new();
        for _ in 0..vectors {
            let memory = DmaMemory::new(function, QUEUE_BYTES)?;
            let address = memory.address();
            let ring = KBox::pin_init(new_spinlock_irq!(EventRing::new(memory)), GFP_KERNEL)?;
            queues.push(Queue { address, ring }, GFP_KERNEL)?;
        }
        Ok(Self(queues))
    }

    /// Gives the queues to the device, which keeps them until it is reset.
    pub(crate) fn create(&self, commands: &Commands<'_>) -> Result {
        (0..).zip(&self.0).try_for_each(|(queue, memory)| {
            commands.run(&CreateEq {
                address: memory.address,
                queue,
                reserved: 0,
            })
        })
    }

    pub(crate) fn completion_vectors(&self) -> u32 {
        self.0.len() as u32 - FIRST_COMPLETION_EQ
    }

    /// Passes on a queue's events. Any that come meanwhile bring an interrupt of their own.
    pub(crate) fn drain(&self, vector: usize, events: &Events, workers: &Workers) -> Health {
        let mut health = Health::Alive;
        let Some(queue) = self.0.get(vector) else {
            return health;
        };
        let mut ring = queue.ring.lock();
        for event in core::iter::from_fn(|| ring.pop()).take(ENTRIES as usize) {
            let qp_event = |kind| events.qp_event(event.object, kind);
            let port_event = |kind| events.port_event(event.object, kind);
            match event.kind {
                EventKind::COMPLETION => events.completion(event.object),
                EventKind::CQ_ERROR => events.cq_error(event.object),
                EventKind::QP_FATAL => qp_event(QpEvent::Fatal),
                EventKind::QP_INVALID_REQUEST => qp_event(QpEvent::InvalidRequest),
                EventKind::QP_ACCESS_ERROR => qp_event(QpEvent::AccessError),
                EventKind::QP_ESTABLISHED => qp_event(QpEvent::Established),
                EventKind::SQ_DRAINED => qp_event(QpEvent::SendQueueDrained),
                EventKind::LAST_WQE => qp_event(QpEvent::LastWqeReached),
                EventKind::SRQ_LIMIT => events.srq_event(event.object, SrqEvent::LimitReached),
                EventKind::SRQ_ERROR => events.srq_event(event.object, SrqEvent::Error),
                EventKind::PORT_ACTIVE => port_event(PortEvent::Active),
                EventKind::PORT_DOWN => port_event(PortEvent::Down),
                EventKind::LID_CHANGE => port_event(PortEvent::LidChange),
                EventKind::GID_CHANGE => port_event(PortEvent::GidChange),
                EventKind::PKEY_CHANGE => port_event(PortEvent::PkeyChange),
                EventKind::SM_CHANGE => port_event(PortEvent::SmChange),
                EventKind::REREGISTER => port_event(PortEvent::Reregister),
                EventKind::PATH_MIGRATED => qp_event(QpEvent::PathMigrated),
                EventKind::PATH_MIGRATION_ERROR => qp_event(QpEvent::PathMigrationError),
                EventKind::PAGE_FAULT | EventKind::CM => workers.wake(),
                EventKind::DEVICE_FATAL => health = Health::Dead,
                // A later device may have more kinds of event.
                _ => {}
            }
        }
        health
    }
}
