//! The requester: cuts send WQEs into packets, as far as the PSN window and the fences allow.

use vhca_abi::{
    command::Features,
    cqe::CqeStatus,
    ids::{Psn, QKey, QpNumber, SrqNumber},
    memory::Access,
    qp::{Path, QpState, Transport},
    wqe::{SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_wire::{Deth, Headers, Operation, Position, Service, Span};

use super::{
    context::{Cursor, Flag, QpContext, Requester},
    qp::Qp,
    request_packets::{RequestPacket, read_request},
};
use crate::{
    link::{Quantum, TxClass},
    memory::{RecentPage, Stage},
    observe::Event,
    queues::Line,
    wq::{QpError, SendWqe, SimpleWqe},
};

impl<'m> Qp<'_, 'm> {
    /// Sends as much of the send queue as the quantum and the transport's rules allow.
    #[inline]
    pub(super) fn send_requests(&mut self, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        if !self.has_request() {
            return Ok(());
        }
        let was_idle = self.context.requester.next.psn == self.context.requester.unacked_psn;
        let responses = quantum.len();
        let outcome = if self.transport() == Transport::RC && !self.env.watches_wqes {
            self.send_wqes::<true>(quantum)
        } else {
            self.send_wqes::<false>(quantum)
        };
        let outcome = match outcome {
            Err(QpError::PageFault) => {
                self.requester_page_fault(Stage::Requester, self.context.requester.next.psn)
            }
            outcome => outcome,
        };
        let has_sent = quantum.len() > responses;
        if has_sent && self.transport().is_reliable() {
            // The QP's next quantum may be further off than the ACK timeout.
            quantum.request_ack();
        } else if has_sent {
            self.schedule(TxClass::Ack);
        }
        if was_idle {
            self.restart_ack_timer();
        }
        match outcome {
            // Completions come in order, so a bad WQE waits until it is the oldest.
            Err(QpError::Send(_)) if !self.is_at_head() => {
                self.context.flags.replace(Flag::Blocked, true);
            }
            // Packets refer to their WQE's memory, so they must be delivered before the WQE fails.
            Err(QpError::Send(_)) if has_sent => self.schedule(TxClass::Latency),
            outcome => return outcome,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_request(&self) -> bool {
        self.context.requester.next.line != self.end_of_requests()
    }

    /// Returns whether the next WQE to send is the oldest in the queue.
    fn is_at_head(&self) -> bool {
        self.context.requester.next.line == self.context.wq.sq.head
    }

    /// Returns the line up to which the QP may send now.
    #[inline]
    fn end_of_requests(&self) -> u32 {
        let QpContext { requester, flags, wq, .. } = &*self.context;
        let stops = [Flag::RnrWait, Flag::PageWait, Flag::HeldByChecker, Flag::HeldByAdversary];
        match self.state() {
            QpState::RTS if !flags.has_any(stops) => wq.sq.producer,
            _ if flags.has_any([Flag::RnrWait, Flag::PageWait]) => requester.next.line,
            // As in SQD, a hold lets the requester finish and retry the WQEs that it has begun.
            QpState::RTS | QpState::SQD => requester.frontier_line,
            _ => requester.next.line,
        }
    }

    /// This is compiled twice, so that the loop need not ask whether the fast path is on.
    #[inline(never)]
    fn send_wqes<const FAST_PATH: bool>(
        &mut self,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let end = self.end_of_requests();
        let mtu = self.context.mtu();
        // Each packet has these headers, with its own PSN, flags and operation.
        let template =
            self.headers(Service::Rc, Psn(0), Operation::ReadResponse(Position::ONLY, 0));
        let mut recent = RecentPage::default();
        while self.context.requester.next.line != end && quantum.has_room() {
            let cursor = self.context.requester.next;
            let line = self.queues().send_line_or(cursor.line, || recent.forget())?;
            let goes_on = match SimpleWqe::parse(line, mtu.bytes()) {
                Some(wqe) if FAST_PATH && cursor.psn == cursor.first_psn => {
                    self.send_simple_wqe(&wqe, &template, &mut recent, quantum)?
                }
                _ => {
                    let line = *line;
                    recent.forget();
                    self.send_wqe(&line, &template, quantum)?
                }
            };
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// The fast path sends a WQE of one SGE and one packet. Returns false if the queue must wait.
    #[inline(always)]
    fn send_simple_wqe(
        &mut self,
        wqe: &SimpleWqe,
        template: &Headers,
        recent: &mut RecentPage,
        quantum: &mut Quantum<'m>,
    ) -> Result<bool, QpError> {
        let header = &wqe.header;
        let cursor = self.context.requester.next;
        if self.must_wait(header) {
            return Ok(false);
        }
        let packet = RequestPacket { template, header, psn: cursor.psn, last: true, ack: true };
        if header.opcode == SendOpcode::READ {
            self.context.requester.rd_atomic += 1;
            quantum.push(packet.headers(read_request(header, 0)));
        } else {
            let span = Span { offset: 0, length: header.length };
            self.send_payload(&packet, &{ wqe.sges }, span, true, recent, quantum)?;
        }
        let after = Cursor::at(cursor.line.wrapping_add(1), cursor.psn.plus(1));
        self.advance(after, after.line);
        Ok(true)
    }

    /// Sends what fits of the WQE that begins with `line`. Returns false if the queue must wait.
    #[inline(never)]
    fn send_wqe(
        &mut self,
        line: &Line,
        template: &Headers,
        quantum: &mut Quantum<'m>,
    ) -> Result<bool, QpError> {
        let first = self.context.requester.next;
        let mut wqe = SendWqe::starting_with(line);
        self.queues().finish_reading(first.line, &mut wqe)?;
        let header = &wqe.header;
        if header.opcode.is_local() {
            self.await_local_wqe();
            return Ok(false);
        }
        self.check_sendable(&wqe)?;
        if self.env.watches_wqes {
            self.report_begun(header)?;
        }
        let template = &self.headers_for(&wqe, *template);
        let is_reliable = self.transport().is_reliable();
        let is_inline = header.flags.contains(SendFlags::INLINE);
        let mtu = self.context.mtu();
        let packets = mtu.packets(header.length);
        let after =
            Cursor::at(first.line.wrapping_add(header.lines.into()), first.first_psn.plus(packets));
        loop {
            if self.must_wait(header) {
                return Ok(false);
            }
            let Cursor { psn, .. } = self.context.requester.next;
            let index = psn.since(first.first_psn);
            let span = mtu.span(header.length, index);
            let last = header.opcode.is_rd_atomic() || index + 1 >= packets;
            let packet = RequestPacket { template, header, psn, last, ack: last && is_reliable };
            if header.opcode.is_rd_atomic() {
                self.context.requester.rd_atomic += 1;
                packet.push_rd_atomic(&wqe, span.offset, quantum);
            } else if is_inline {
                packet.with_message_headers(
                    index == 0,
                    #[inline(always)]
                    |headers| quantum.push_inline(headers, wqe.inline(span)),
                );
            } else {
                self.send_payload(
                    &packet,
                    wqe.sges(),
                    span,
                    index == 0,
                    &mut RecentPage::default(),
                    quantum,
                )?;
            }
            self.advance(
                if last { after } else { Cursor { psn: psn.plus(1), ..first } },
                after.line,
            );
            if last {
                return Ok(true);
            }
            if !is_inline {
                self.send_middle_run(&wqe, template, quantum)?;
            }
            if !quantum.has_room() {
                return Ok(true);
            }
        }
    }

    /// Makes a local WQE wait until it is the oldest, and then for the start of a quantum.
    fn await_local_wqe(&mut self) {
        if self.is_at_head() {
            self.context.flags.replace(Flag::LocalWqeDue, true);
            self.schedule(TxClass::Latency);
        } else {
            self.context.flags.replace(Flag::Blocked, true);
        }
    }

    /// Checks a well-formed WQE against the device, the port and the QP's state.
    #[inline]
    fn check_sendable(&mut self, wqe: &SendWqe) -> Result<(), QpError> {
        let SendHeader { opcode, lines, length, .. } = wqe.header;
        let is_datagram = self.transport() == Transport::UD;
        let lines_left = self.end_of_requests().wrapping_sub(self.context.requester.next.line);
        let cause =
            if opcode.is_atomic() && !self.unit().limits.features.contains(Features::ATOMICS) {
                "this card has no atomics"
            } else if u32::from(lines) > lines_left {
                // In SQD the queue ends at a WQE's end, which the requester must not step over.
                "the WQE has grown since it was first sent"
            } else if is_datagram && !wqe.segment::<Path>().is_valid(self.unit().link_layer) {
                "the WQE's address vector is for another link layer"
            } else if is_datagram && length > self.port().netdev().mtu.bytes() {
                let mtu = self.port().netdev().mtu.bytes();
                let cause =
                    format!("the datagram has {length} bytes, and the port's active MTU is {mtu}");
                return Err(self.queues().send_error(CqeStatus::LOCAL_LENGTH, &cause));
            } else {
                return Ok(());
            };
        Err(self.queues().send_error(CqeStatus::LOCAL_QP_OPERATION, cause))
    }

    /// Shows a WQE to the observers, and a new one to the fault rules, which may fail it.
    #[cold]
    pub(super) fn report_begun(&mut self, header: &SendHeader) -> Result<(), QpError> {
        let QpContext { wq, requester, .. } = &*self.context;
        let qp = self.number;
        let Cursor { line, first_psn, .. } = requester.next;
        let packets = self.context.mtu().packets(header.length);
        self.env.emit(Event::WqeBegun { qp, line, first_psn, packets });
        if line != requester.frontier_line {
            return Ok(());
        }
        let id = (wq.buffer.id, line);
        let verdict = self.env.fault_rules.borrow_mut().fails_wqe(qp, wq.is_privileged(), id);
        verdict.map_or(Ok(()), |(rule, status)| {
            Err(self.queues().send_error(status, &format!("the rule `{rule}` fired")))
        })
    }

    /// The fast path sends the new middle packets of a message, which differ only in their PSN.
    #[inline(never)]
    fn send_middle_run(
        &mut self,
        wqe: &SendWqe,
        template: &Headers,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let Requester { next, frontier_psn, .. } = self.context.requester;
        if next.psn != frontier_psn {
            return Ok(());
        }
        let header = &wqe.header;
        let (mtu, pd) = (self.context.mtu(), self.context.wq.pd);
        let middles = (mtu.packets(header.length) - 1).saturating_sub(next.packet());
        let most = middles.min(self.psn_window_left());
        if most == 0 || !quantum.has_room() {
            return Ok(());
        }
        let offset = next.packet() * mtu.bytes();
        let Some(mut walk) = self.placement().walk(wqe.sges(), offset, pd, Access::NONE)? else {
            return Ok(());
        };
        let mut headers = *template;
        let packet = RequestPacket { template, header, psn: next.psn, last: false, ack: false };
        packet.with_message_headers(false, |middle| headers = middle);
        let count = quantum.push_run(
            &headers,
            mtu.bytes(),
            most,
            #[inline(always)]
            |it| walk.gather(mtu.bytes(), it),
        )?;
        self.context.requester.next.psn = next.psn.plus(count);
        self.context.requester.frontier_psn = next.psn.plus(count);
        Ok(())
    }

    /// Sends a packet of a SEND or a WRITE, which refers to `span` of the WQE's memory.
    #[inline(always)]
    fn send_payload(
        &mut self,
        packet: &RequestPacket<'_>,
        sges: &[Sge],
        span: Span,
        is_first: bool,
        recent: &mut RecentPage,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let start = quantum.begin_payload();
        self.placement().gather(sges, span, recent, quantum)?;
        packet.with_message_headers(
            is_first,
            #[inline(always)]
            |headers| quantum.push_gathered(headers, start, span.length),
        );
        Ok(())
    }

    /// Returns how many more PSNs the requester may use before it needs a response.
    #[inline(always)]
    fn psn_window_left(&self) -> u32 {
        let Requester { next, unacked_psn, .. } = &self.context.requester;
        self.unit().psn_window.saturating_sub(next.psn.since(*unacked_psn))
    }

    /// Returns whether the next packet must wait for a response: for the PSN window, for a fence
    /// (IBTA 10.8.3.3) or for `max_rd_atomic`. If so, that response schedules the QP again.
    #[inline(always)]
    fn must_wait(&mut self, header: &SendHeader) -> bool {
        let rd_atomic = self.context.requester.rd_atomic;
        let max_rd_atomic = || self.context.attributes.requester_reads.into();
        let must_wait = self.psn_window_left() == 0
            || (rd_atomic > 0
                && (header.flags.contains(SendFlags::FENCE)
                    || (header.opcode.is_rd_atomic() && rd_atomic >= max_rd_atomic())));
        if must_wait {
            self.context.flags.replace(Flag::Blocked, true);
        }
        must_wait
    }

    /// Turns the headers of an RC packet into those for a WQE of this QP's transport service.
    #[inline]
    fn headers_for(&self, wqe: &SendWqe, mut headers: Headers) -> Headers {
        let SendHeader { target, remote_key, .. } = wqe.header;
        match self.transport() {
            Transport::UC => headers.service = Service::Uc,
            Transport::XRC_INITIATOR => headers.service = Service::XrcRequest(SrqNumber(target)),
            Transport::UD => {
                // A controlled Q_Key in a WQE stands for the QP's own (IBTA 10.2.5).
                let qkey = QKey(remote_key.0);
                let qkey = if qkey.is_controlled() { self.context.attributes.qkey } else { qkey };
                let service = Service::Ud(Deth { qkey, source: self.number.on_wire() });
                let psn = headers.bth.psn;
                let operation = headers.operation;
                headers =
                    self.headers_to(&wqe.segment(), QpNumber(target), service, psn, operation);
                if self.number.on_wire() == QpNumber(1) {
                    headers.bth.pkey = self.port().pkey(wqe.header.remote_address as u16);
                }
            }
            _ => {}
        }
        headers
    }

    /// Moves `next` on to `to`, and the frontier with it. The sent packet's WQE ends at `wqe_end`.
    #[inline(always)]
    fn advance(&mut self, to: Cursor, wqe_end: u32) {
        let requester = &mut self.context.requester;
        if requester.next.psn == requester.frontier_psn {
            requester.next = to;
            requester.frontier_psn = to.psn;
            requester.frontier_line = wqe_end;
        } else {
            self.advance_in_retry(&{ to }, wqe_end);
        }
    }

    #[cold]
    fn advance_in_retry(&mut self, &to: &Cursor, wqe_end: u32) {
        let oldest = self.context.oldest();
        let requester = &mut self.context.requester;
        if to.psn.since(oldest.psn) > requester.frontier_psn.since(oldest.psn) {
            requester.frontier_psn = to.psn;
        } else {
            self.env.emit(Event::PacketResent);
        }
        if wqe_end.wrapping_sub(oldest.line) > requester.frontier_line.wrapping_sub(oldest.line) {
            requester.frontier_line = wqe_end;
        }
        requester.next = to;
    }
}
