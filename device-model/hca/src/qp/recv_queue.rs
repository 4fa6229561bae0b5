//! The receive queue: finding, reading and completing its WQEs.

use vhca_abi::{cqe::Cqe, event::EventKind, limits::MAX_SGE, wqe::Sge};
use zerocopy::IntoBytes;

use super::{Qp, failure::Stop};
use crate::{bus::Purpose, fault::Fault};

pub(super) type ScatterList = [Sge; MAX_SGE as usize];

impl Qp<'_, '_> {
    /// Whether a receive is posted. Software's count is read only when the known ones are used up.
    #[inline]
    pub(super) fn has_recv(&mut self) -> Result<bool, Stop> {
        let responder = &self.context.responder;
        Ok(responder.recv_producer != responder.recv_consumer || self.count_recvs()? > 0)
    }

    /// Reads software's count, and returns how many receives are posted.
    pub(super) fn count_recvs(&mut self) -> Result<u32, Stop> {
        let shape = self.context.shape;
        let record = self.units.memory.translator.address(
            self.bus,
            &self.context.buffer,
            shape.recv_producer_offset(),
        )?;
        let producer = self.bus.read_index(record)?;
        let posted = producer.wrapping_sub(self.context.responder.recv_consumer);
        if posted > shape.recv_wqes() {
            self.bus.counters.errors.bad_indices.count();
            return Err(Stop::Event(EventKind::QP_FATAL));
        }
        self.context.responder.recv_producer = producer;
        Ok(posted)
    }

    /// Reads the oldest receive into `list`, and returns the part of `list` that it fills.
    #[inline]
    pub(super) fn read_recv_wqe<'l>(
        &mut self,
        list: &'l mut ScatterList,
    ) -> Result<&'l [Sge], Fault> {
        let (bus, shape) = (self.bus, self.context.shape);
        let offset = shape.recv_wqe_offset(self.context.responder.recv_consumer) as u64;
        let list = &mut list[..shape.recv_sges()];
        let (bytes, mut done) = (list.as_mut_bytes(), 0);
        self.units.memory.translator.walk(
            bus,
            &self.context.buffer,
            offset,
            bytes.len(),
            |address, length| {
                done += length;
                bus.read(Purpose::Wqe, address, &mut bytes[done - length..done])
            },
        )?;
        Ok(list)
    }

    /// Completes the oldest receive.
    #[inline]
    pub(super) fn complete_recv(&mut self, cqe: Cqe) -> Result<(), Stop> {
        let responder = &mut self.context.responder;
        let wqe_index = responder.recv_consumer;
        if wqe_index == responder.recv_producer {
            return Err(Stop::Event(EventKind::QP_FATAL));
        }
        responder.recv_consumer = wqe_index.wrapping_add(1);
        self.write_cqe(self.context.recv_cq, Cqe { tag: self.context.recv_tag, wqe_index, ..cqe })
    }
}
