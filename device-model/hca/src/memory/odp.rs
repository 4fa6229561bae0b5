//! The page faults that QPs wait for, and the UC and UD packets that wait with them.

use std::collections::BTreeMap;

use vhca_abi::{
    command::{PageFault, ResolveFault},
    ids::{Psn, QpNumber},
};
use vhca_wire::Headers;

/// The most packets that wait, for one QP and for all.
const HELD_BY_QP: usize = 256;
const HELD_BY_ALL: usize = 4096;

/// The part of a QP that needs a page. Each has a fault of its own, so that none can hide another's refusal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Requester,
    Completer,
    Responder,
    Responses,
}

impl Side {
    const ALL: [Self; 4] = [Self::Requester, Self::Completer, Self::Responder, Self::Responses];
}

/// What becomes of an access that has found no page.
pub(crate) enum Verdict {
    /// The driver must be told of a new fault.
    Report,
    /// This side waits for one already.
    Wait,
    /// The driver has refused just this page.
    Fail,
}

struct Record {
    fault: PageFault,
    /// The packet that has needed the page.
    psn: Psn,
    is_refused: bool,
    /// Its key in `untaken`. Unlike its serial number, this never wraps.
    arrival: u64,
}

pub(crate) type HeldPacket = (Headers, Vec<u8>);

#[derive(Default)]
pub(crate) struct Odp {
    records: BTreeMap<(u32, Side), Record>,
    /// The faults that the driver has yet to take, in the order of their arrival.
    untaken: BTreeMap<u64, PageFault>,
    arrivals: u64,
    held: BTreeMap<u32, Vec<HeldPacket>>,
    held_count: usize,
}

impl Odp {
    pub(crate) fn judge(
        &mut self,
        qp: QpNumber,
        side: Side,
        psn: Psn,
        absent: PageFault,
    ) -> Verdict {
        let access = |fault: &PageFault| (fault.key, fault.page, fault.write);
        match self.records.get(&(qp.0, side)) {
            Some(record) if !record.is_refused => Verdict::Wait,
            // A refusal holds once, and for that packet. By the next time the page may be there.
            Some(record) if record.psn == psn && access(&record.fault) == access(&absent) => {
                self.records.remove(&(qp.0, side));
                Verdict::Fail
            }
            _ => {
                self.arrivals += 1;
                let arrival = self.arrivals;
                let fault = PageFault { qp, serial: arrival as u32, ..absent };
                self.records
                    .insert((qp.0, side), Record { fault, psn, is_refused: false, arrival });
                self.untaken.insert(arrival, fault);
                Verdict::Report
            }
        }
    }

    pub(crate) fn take(&mut self) -> Option<PageFault> {
        self.untaken.pop_first().map(|(_, fault)| fault)
    }

    /// Returns the side that was waiting, if one was.
    pub(crate) fn resolve(
        &mut self,
        &ResolveFault { qp, serial, refused, .. }: &ResolveFault,
    ) -> Option<Side> {
        let (side, record) = self
            .records
            .range_mut((qp.0, Side::Requester)..=(qp.0, Side::Responses))
            .map(|(&(_, side), record)| (side, record))
            .find(|(_, record)| record.fault.serial == serial && !record.is_refused)?;
        record.is_refused = refused != 0;
        self.untaken.remove(&record.arrival);
        if refused == 0 {
            self.records.remove(&(qp.0, side));
        }
        Some(side)
    }

    /// Returns false if there is no room.
    pub(crate) fn hold(&mut self, qp: QpNumber, packet: impl FnOnce() -> HeldPacket) -> bool {
        let held = self.held.entry(qp.0).or_default();
        let has_room = held.len() < HELD_BY_QP && self.held_count < HELD_BY_ALL;
        held.extend(has_room.then(packet));
        self.held_count += usize::from(has_room);
        has_room
    }

    /// The packets that have waited for `qp`, oldest first.
    pub(crate) fn release(&mut self, qp: QpNumber) -> Vec<HeldPacket> {
        let held = self.held.remove(&qp.0).unwrap_or_default();
        self.held_count -= held.len();
        held
    }

    /// Forgets all about a QP that is reset or destroyed.
    pub(crate) fn forget(&mut self, qp: QpNumber) {
        self.release(qp);
        for side in Side::ALL {
            if let Some(record) = self.records.remove(&(qp.0, side)) {
                self.untaken.remove(&record.arrival);
            }
        }
    }
}
