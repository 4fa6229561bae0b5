//! Copying new WQEs into a [`Recording`]. It uses no cache and changes no counter.

use vhca_abi::{
    ids::QpNumber,
    qp::{Path, Transport},
};

use super::{
    Qp,
    send_wqe::{SendWqe, lines_of},
};
use crate::recording::{RecordedRequest, Recording};

impl Qp<'_, '_> {
    /// Records the WQEs from the line `first`, up to the first that is malformed.
    #[cold]
    pub(super) fn record(&self, mut first: u32, recording: &mut Recording) -> Option<()> {
        let context = &*self.context;
        let (attributes, end) = (&context.attributes, context.requester.producer);
        let line = |index| context.buffer.peek(self.bus, context.shape.send_line_offset(index));
        while first != end && context.privileged == 0 {
            let (mut wqe, announced) = (SendWqe::empty(), end.wrapping_sub(first));
            wqe.set_line(0, &line(first)?);
            for ahead in 1..lines_of(&wqe.header, announced) {
                wqe.set_line(ahead, &line(first.wrapping_add(ahead))?);
            }
            wqe.check(context.transport, announced).ok()?;
            first = first.wrapping_add(wqe.header.lines.into());
            let peer = match context.transport {
                Transport::UD => (wqe.segment::<Path>().lid, QpNumber(wqe.header.target)),
                _ => (attributes.path.lid, attributes.remote_qp),
            };
            let request = RecordedRequest {
                qp: self.number,
                transport: context.transport,
                queue_lines: context.shape.send_lines(),
                mtu: context.mtu().code(),
                reads: attributes.requester_reads,
                peer,
                header: wqe.header,
                local: wqe.list().first().copied().unwrap_or_default(),
                ends_batch: first == end,
            };
            recording.add_request(context.page, request);
        }
        Some(())
    }
}
