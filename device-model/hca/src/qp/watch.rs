//! Showing requests to a recording, a tracer and the fault rules. No cache or counter changes.

use vhca_abi::{
    ids::QpNumber,
    qp::{Path, Transport},
    wqe::SendHeader,
};
use vhca_wire::peer_lid;

use super::{
    Qp,
    context::QpContext,
    failure::QpError,
    send_wqe::{SendWqe, lines_of},
};
use crate::{
    env::Env,
    observe::event::{Event, PostedWqe},
};

impl QpContext {
    /// The unchecked WQE at the line `first`, which may have up to `most` lines.
    pub(super) fn peek_send_wqe(&self, env: &Env, first: u32, most: u32) -> Option<SendWqe> {
        let line =
            |ahead| self.buffer.peek(env, self.shape.send_line_offset(first.wrapping_add(ahead)));
        let mut wqe = SendWqe::empty();
        wqe.set_line(0, &line(0)?);
        for ahead in 1..lines_of(&wqe.header, most) {
            wqe.set_line(ahead, &line(ahead)?);
        }
        Some(wqe)
    }

    /// The announced WQEs from the line `first`, each with its line and the lines left from there.
    pub(super) fn peek_send_wqes(
        &self,
        env: &Env,
        mut first: u32,
    ) -> impl Iterator<Item = (u32, u32, SendWqe)> {
        std::iter::from_fn(move || {
            let (line, left) = (first, self.requester.producer.wrapping_sub(first));
            let wqe = (left > 0).then(|| self.peek_send_wqe(env, line, left))??;
            first = line.wrapping_add(lines_of(&wqe.header, left));
            Some((line, left, wqe))
        })
    }
}

impl Qp<'_, '_> {
    /// Shows the WQEs that a doorbell has announced, from the line `first`.
    #[cold]
    pub(super) fn watch_doorbell(&self, first: u32) {
        for (line, left, wqe) in self.context.peek_send_wqes(self.env, first) {
            self.env.emit(Event::Posted(&self.recorded(&wqe, line, left)));
        }
    }

    /// Shows the request that the requester is taking up. A rule may fail it before it has begun.
    #[cold]
    pub(super) fn watch_request(&mut self, header: &SendHeader) -> Result<(), QpError> {
        let (context, qp) = (&*self.context, self.number);
        let (line, first_psn) = (context.requester.next.line, context.requester.next.first_psn);
        self.env.emit(Event::WqeBegun {
            qp,
            line,
            first_psn,
            packets: context.mtu().packets(header.length),
        });
        if line != context.requester.frontier_line {
            return Ok(());
        }
        let verdict = self.env.fault_rules.borrow_mut().fails_wqe(
            qp,
            context.is_privileged(),
            (context.buffer.id, line),
        );
        verdict.map_or(Ok(()), |(rule, status)| {
            Err(self.blame_send(status, format!("the rule `{rule}` fired")))
        })
    }

    fn recorded(&self, wqe: &SendWqe, line: u32, left: u32) -> PostedWqe {
        let (context, attributes) = (&*self.context, &self.context.attributes);
        PostedWqe {
            qp: self.number,
            transport: context.transport,
            queue_lines: context.shape.send_lines(),
            mtu: context.mtu().code(),
            reads: attributes.requester_reads,
            peer: match context.transport {
                Transport::UD => (peer_lid(&wqe.segment::<Path>()), QpNumber(wqe.header.target)),
                _ => (peer_lid(&attributes.path), attributes.remote_qp),
            },
            header: wqe.header,
            local: wqe.list().first().copied().unwrap_or_default(),
            uar: context.page,
            is_privileged: context.is_privileged(),
            queue_id: context.buffer.id,
            line,
            extent: wqe.extent(),
            is_valid: wqe.check(context.transport, left).is_ok(),
            ends_batch: left == u32::from(wqe.header.lines),
        }
    }
}
