//! What an HCA learns about the processes of its guest.

use std::ops::Range;

use vhca_abi::{
    annotation::Annotation,
    ids::{Mkey, QpNumber, UarIndex},
    wqe::Sge,
};

/// An event for whoever keeps track of the guest's processes. There are none without annotations.
#[derive(Clone, Debug)]
pub enum ProcessEvent {
    /// A process has sent an annotation.
    Annotation {
        /// The UAR that has carried it.
        uar: UarIndex,
        /// Its fixed part.
        header: Annotation,
        /// Its text, as the guest has sent it.
        text: String,
        /// If the process waits for an acknowledgement, the count that gives one.
        ack: Option<u32>,
    },
    /// The driver has closed a UAR.
    UarClosed(UarIndex),
    /// A driver has started the device, so all earlier objects are gone.
    DeviceStarted,
    /// A process has given up these addresses of a pinned MR.
    PagesUnmapped(Mkey, Range<u64>),
    /// A QP has used an MR of which some pages have been given up.
    WatchedAccess {
        /// The QP.
        qp: QpNumber,
        /// The memory that it has used.
        sge: Sge,
        /// If that is a receive's memory, the receive's running index.
        recv_index: Option<u32>,
    },
}
