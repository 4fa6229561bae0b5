//! Why a device uses the bus, as rules, traces and counters name it.

/// What a DMA is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The command queue.
    Command,
    /// QP, CQ, SRQ and mkey contexts in ICM.
    Context,
    /// The MTT.
    Translation,
    /// Send and receive WQEs.
    Wqe,
    /// Message data.
    Payload,
    /// CQEs.
    Cqe,
    /// Events.
    Event,
    /// Queues' indices and flags, and status pages.
    Record,
}

impl Purpose {
    /// In the order of the counters.
    pub const ALL: [Self; 8] = [
        Self::Command,
        Self::Context,
        Self::Translation,
        Self::Wqe,
        Self::Payload,
        Self::Cqe,
        Self::Event,
        Self::Record,
    ];

    /// As users read and write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Context => "context",
            Self::Translation => "translation",
            Self::Wqe => "wqe",
            Self::Payload => "payload",
            Self::Cqe => "cqe",
            Self::Event => "event",
            Self::Record => "record",
        }
    }
}
