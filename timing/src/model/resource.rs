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
    /// One of the locks for atomics, or a QP whose atomics run one after another.
    Lock,
    /// The bytes that a responder fetches at once for one QP's READs.
    ReadWindow,
    /// The lock of a QP that several threads post to.
    QpLock,
    /// The lock of a doorbell register that several threads ring.
    UarLock,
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
            Self::ReadWindow => "read_window",
            Self::QpLock => "qp_lock",
            Self::UarLock => "uar_lock",
            Self::Link => "link",
            Self::Latency => "latency",
        }
    }

    /// The keys of a profile that decide the resource's rate.
    pub fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Core => &["cpu.wqe_ns", "cpu.post_ns", "cpu.mmio_ns", "cpu.touch_ns"],
            Self::PcieToDevice | Self::PcieToHost => &["pcie.generation", "pcie.lanes"],
            Self::SendUnit => &["units.count", "units.send_ns", "units.dma_ns"],
            Self::ReceiveUnit => &["units.count", "units.receive_ns", "units.dma_ns"],
            Self::Lock => &["atomics.locks", "pcie.round_trip_ns"],
            Self::ReadWindow => &["units.read_bytes", "pcie.round_trip_ns"],
            Self::QpLock => &["cpu.handoff_ns"],
            Self::UarLock => &["uars.own", "uars.shared", "cpu.handoff_ns"],
            Self::Link => &["link.ports", "link.gbps"],
            Self::Latency => &["link.latency_ns", "pcie.round_trip_ns"],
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
            Self::ReadWindow => "one QP's READ responses",
            Self::QpLock => "a shared QP's lock",
            Self::UarLock => "a shared UAR's lock",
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
