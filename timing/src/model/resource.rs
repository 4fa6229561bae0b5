//! The things that work occupies, and how busy each has been.

use std::{cell::Cell, fmt, rc::Rc};

/// A kind of thing that can limit a rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// A core of the host.
    Core,
    /// PCIe from the host to the card.
    PcieToDevice,
    /// PCIe from the card to the host.
    PcieToHost,
    /// The half of a processing unit that takes WQEs.
    SendUnit,
    /// The half of a processing unit that takes packets.
    ReceiveUnit,
    /// One of the locks for atomics.
    Lock,
    /// One direction of the link.
    Link,
    /// No resource is busy: the program waits for its own requests.
    Latency,
}

impl Resource {
    /// The resource's name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Core => "core",
            Self::PcieToDevice => "pcie_to_device",
            Self::PcieToHost => "pcie_to_host",
            Self::SendUnit => "send_unit",
            Self::ReceiveUnit => "receive_unit",
            Self::Lock => "lock",
            Self::Link => "link",
            Self::Latency => "latency",
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Core => "the CPU core",
            Self::PcieToDevice => "PCIe to the card",
            Self::PcieToHost => "PCIe to the host",
            Self::SendUnit => "a processing unit, sending",
            Self::ReceiveUnit => "a processing unit, receiving",
            Self::Lock => "an atomic lock",
            Self::Link => "the link",
            Self::Latency => "latency",
        })
    }
}

/// One resource, which serves in the order in which it is asked.
pub(super) struct Server {
    pub(super) resource: Resource,
    pub(super) busy: Cell<f64>,
    free_at: Cell<f64>,
}

impl Server {
    pub(super) fn new(resource: Resource) -> Rc<Self> {
        Rc::new(Self { resource, busy: Cell::new(0.0), free_at: Cell::new(0.0) })
    }

    /// Occupies the resource for `duration`, as soon after `now` as it is free. Returns when that ends.
    pub(super) fn occupy(&self, now: f64, duration: f64) -> f64 {
        if duration == 0.0 {
            return now;
        }
        self.busy.set(self.busy.get() + duration);
        self.free_at.set(self.free_at.get().max(now) + duration);
        self.free_at.get()
    }
}

/// A resource that takes a time for each byte.
pub(super) struct Pipe {
    pub(super) server: Rc<Server>,
    pub(super) ns_per_byte: f64,
}

impl Pipe {
    /// Returns when the last of `bytes` has gone through.
    pub(super) fn carry(&self, now: f64, bytes: f64) -> f64 {
        self.server.occupy(now, bytes * self.ns_per_byte)
    }
}
