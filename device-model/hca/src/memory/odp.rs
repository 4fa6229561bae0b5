//! On-demand paging: the page faults that QPs wait for, until the driver resolves them.

use std::collections::BTreeMap;

use vhca_abi::{
    command::{PageFault, ResolveFault},
    ids::QpNumber,
};

/// The stage of a QP that needs a page. Each stage can wait for one page fault of its own, so that
/// the page fault of one cannot hide the driver's refusal of another's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// The requester reads the payload of a SEND or a WRITE.
    Requester,
    /// The requester writes the response to a READ or an atomic.
    Completer,
    /// The responder executes a request.
    Responder,
    /// The responder reads the payload of a READ's response.
    Responses,
}

/// What becomes of an access that has found no page.
pub(crate) enum Verdict {
    /// The page fault is new, and the driver must be told.
    Raise,
    /// The stage is waiting for a page fault already.
    Wait,
    /// The driver has refused this very access.
    Fail,
}

struct Pending {
    fault: PageFault,
    /// The transport's sequence number of the packet that needs the page.
    packet: u32,
    is_refused: bool,
    /// The page fault's place in `untaken`. Unlike its serial number, this never wraps.
    arrival: u64,
}

#[derive(Default)]
pub(crate) struct Odp {
    /// The access that last ended with `AccessError::PageFault`.
    pub(crate) latest: PageFault,
    pending: BTreeMap<(u32, Stage), Pending>,
    /// The page faults that the driver has yet to take, in the order of their arrival.
    untaken: BTreeMap<u64, PageFault>,
    arrivals: u64,
}

impl Odp {
    /// Makes a stage of `qp` wait for the page of the latest access.
    pub(crate) fn add_fault(&mut self, qp: QpNumber, stage: Stage, packet: u32) -> Verdict {
        let access = |fault: &PageFault| (fault.key, fault.page, fault.write);
        match self.pending.get(&(qp.0, stage)) {
            Some(pending) if !pending.is_refused => Verdict::Wait,
            // A refusal holds once, and only for its packet. By the next time the page may be mapped.
            Some(old) if old.packet == packet && access(&old.fault) == access(&self.latest) => {
                self.pending.remove(&(qp.0, stage));
                Verdict::Fail
            }
            _ => {
                self.arrivals += 1;
                let arrival = self.arrivals;
                let fault = PageFault { qp, serial: arrival as u32, ..self.latest };
                let pending = Pending { fault, packet, is_refused: false, arrival };
                self.pending.insert((qp.0, stage), pending);
                self.untaken.insert(arrival, fault);
                Verdict::Raise
            }
        }
    }

    /// Hands the driver the oldest page fault that it has not taken.
    pub(crate) fn take(&mut self) -> Option<PageFault> {
        self.untaken.pop_first().map(|(_, fault)| fault)
    }

    /// Takes the driver's answer. Returns the stage that was waiting for it, if one was.
    pub(crate) fn resolve(&mut self, answer: &ResolveFault) -> Option<Stage> {
        let &ResolveFault { qp, serial, refused, .. } = answer;
        let (&(_, stage), pending) = self
            .pending
            .range_mut((qp.0, Stage::Requester)..=(qp.0, Stage::Responses))
            .find(|(_, pending)| pending.fault.serial == serial && !pending.is_refused)?;
        pending.is_refused = refused != 0;
        self.untaken.remove(&pending.arrival);
        if refused == 0 {
            self.pending.remove(&(qp.0, stage));
        }
        Some(stage)
    }

    /// Drops the page faults of a QP that is reset or destroyed.
    pub(crate) fn forget(&mut self, qp: QpNumber) {
        for stage in [Stage::Requester, Stage::Completer, Stage::Responder, Stage::Responses] {
            if let Some(pending) = self.pending.remove(&(qp.0, stage)) {
                self.untaken.remove(&pending.arrival);
            }
        }
    }
}
