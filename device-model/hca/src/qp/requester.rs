//! The requester: cuts send WQEs into packets.

use vhca_abi::{
    command::{Features, LinkLayer},
    cqe::CqeStatus,
    ids::{Psn, QKey, QpNumber, SrqNumber},
    memory::Access,
    qp::{Path, QpState, Transport},
    wqe::{AtomicOperands, FlushScope, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_wire::{
    AtomicEth, AtomicOperation, Bth, Deth, Feth, Headers, Operation, Position, Reth, Service,
};

use super::{
    Qp,
    context::{Cursor, Flag, Requester},
    failure::QpError,
    send_wqe::{SendWqe, ShortWqe},
};
use crate::{
    link::{
        quantum::{Attached, Quantum},
        scheduler::TxClass,
    },
    memory::{AccessError, odp::Side},
    observe::event::Event,
    queues::wqe_cache::Line,
};

/// No packet is sent this far ahead of the oldest unacknowledged one. With the longest READ on
/// top, what is in flight stays within half of the PSN space.
pub(super) const WINDOW: u32 = 1024;
/// The same on Ethernet. Soft-RoCE queues all that comes, and after a loss would need longer than all
/// the retries to work through a larger one.
const ETHERNET_WINDOW: u32 = 128;

/// The window of the QPs on this kind of link.
pub(crate) fn window_on(link: LinkLayer) -> u32 {
    if link == LinkLayer::ETHERNET { ETHERNET_WINDOW } else { WINDOW }
}

impl<'m> Qp<'_, 'm> {
    /// Sends as much of the send queue as the burst and the rules allow.
    #[inline]
    pub(super) fn send_requests(&mut self, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        if !self.has_request() {
            return Ok(());
        }
        let was_idle = self.context.requester.next.psn == self.context.requester.unacknowledged.psn;
        let responses = quantum.len();
        let outcome = if self.context.transport == Transport::RC && !self.env.watches_wqes {
            self.send_wqes::<true>(quantum)
        } else {
            self.send_wqes::<false>(quantum)
        };
        let outcome = match outcome {
            Err(QpError::Absent) => {
                self.await_requester_page(Side::Requester, self.context.requester.next.psn)
            }
            outcome => outcome,
        };
        let has_sent = quantum.len() > responses;
        if has_sent && self.is_reliable() {
            // The next turn may be further off than the ACK timeout.
            quantum.request_ack();
        } else if has_sent {
            self.schedule(TxClass::Ack);
        }
        if was_idle {
            self.restart_ack_timer();
        }
        let requester = &self.context.requester;
        match outcome {
            // Completions come in order, so a bad WQE waits until it is the oldest.
            Err(QpError::Send(_)) if requester.next.line != requester.unacknowledged.line => {
                self.context.flags.replace(Flag::Blocked, true);
            }
            // Packets refer to their WQE's memory, so they must be delivered before it fails.
            Err(QpError::Send(_)) if has_sent => self.schedule(TxClass::Latency),
            outcome => return outcome,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_request(&self) -> bool {
        self.context.requester.next.line != self.end_of_requests()
    }

    /// The line up to which the QP may send now.
    #[inline]
    fn end_of_requests(&self) -> u32 {
        let requester = &self.context.requester;
        match self.state() {
            _ if self.context.flags.has(Flag::RnrWait) | self.context.flags.has(Flag::PageWait) => {
                requester.next.line
            }
            QpState::RTS => requester.producer,
            QpState::SQD => requester.frontier_line,
            _ => requester.next.line,
        }
    }

    /// It is compiled twice, so that the loop for short WQEs need not ask if it may take them.
    #[inline(never)]
    fn send_wqes<const MAY_BE_SHORT: bool>(
        &mut self,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let (end, mtu) = (self.end_of_requests(), self.context.mtu());
        // Each packet has these headers, with its own PSN, flags and operation.
        let template = self.headers(Service::Rc, Psn(0), Operation::ReadResponse(Position::ONLY));
        while self.context.requester.next.line != end && quantum.has_room() {
            let cursor = self.context.requester.next;
            let line = self.send_line(cursor.line)?;
            let goes_on = match ShortWqe::parse(line, mtu.bytes()) {
                Some(wqe) if MAY_BE_SHORT && cursor.psn == cursor.first_psn => {
                    self.send_short(&wqe, &template, quantum)?
                }
                _ => {
                    let line = *line;
                    self.send_wqe(&line, &template, quantum)?
                }
            };
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// Returns false if the send queue must wait.
    #[inline(always)]
    fn send_short(
        &mut self,
        wqe: &ShortWqe,
        template: &Headers,
        quantum: &mut Quantum<'m>,
    ) -> Result<bool, QpError> {
        let (header, cursor) = (&wqe.header, self.context.requester.next);
        if self.blocks(header) {
            return Ok(false);
        }

        let stamp = Stamp { template, header, psn: cursor.psn, last: true, is_reliable: true };
        if header.opcode == SendOpcode::READ {
            self.context.requester.fetches += 1;
            quantum.push(stamp.on(read_request(header, 0)));
        } else {
            let attached = self.gather(&{ wqe.list }, (0, header.length), quantum)?;
            stamp.on_message(
                true,
                #[inline(always)]
                |headers| quantum.push_attached(headers, attached, header.length),
            );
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
        let (mut wqe, first, mtu) =
            (SendWqe::empty(), self.context.requester.next, self.context.mtu());
        wqe.set_line(0, line);
        self.read_rest(first.line, &mut wqe)?;
        let (header, list) = (&wqe.header, wqe.list());
        if header.opcode.is_local() {
            self.await_local_wqe();
            return Ok(false);
        }
        if header.opcode.is_atomic() && !self.units.limits.features.contains(Features::ATOMICS) {
            return Err(
                self.blame_send(CqeStatus::LOCAL_QP_OPERATION, "this card has no atomics".into())
            );
        }
        // In SQD the queue ends at a WQE's end, which the caller must not step over.
        if u32::from(header.lines) > self.end_of_requests().wrapping_sub(first.line) {
            let cause = "the WQE has grown since it was first sent".into();
            return Err(self.blame_send(CqeStatus::LOCAL_QP_OPERATION, cause));
        }
        if self.context.transport == Transport::UD
            && !wqe.segment::<Path>().is_valid(self.units.link_layer)
        {
            let cause = "its path is for another kind of link".into();
            return Err(self.blame_send(CqeStatus::LOCAL_QP_OPERATION, cause));
        }
        if self.context.transport == Transport::UD {
            self.check_datagram_length(header.length)?;
        }
        if self.env.watches_wqes {
            self.watch_request(header)?;
        }
        let (template, is_reliable) = (&self.address(&wqe, *template), self.is_reliable());
        let packets = mtu.packets(header.length);
        let after =
            Cursor::at(first.line.wrapping_add(header.lines.into()), first.first_psn.plus(packets));
        loop {
            if self.blocks(header) {
                return Ok(false);
            }
            let cursor = self.context.requester.next;
            let (part, is_first) =
                (mtu.slice(header.length, cursor.packet()), cursor.packet() == 0);
            let last = header.opcode.is_rd_atomic() || cursor.packet() + 1 >= packets;
            let stamp = Stamp { template, header, psn: cursor.psn, last, is_reliable };
            if header.opcode.is_rd_atomic() {
                self.context.requester.fetches += 1;
                let headers = stamp.on(fetch(&wqe, part.0));
                if header.opcode == SendOpcode::ATOMIC_WRITE {
                    quantum.push_inline(
                        headers,
                        &wqe.segment::<AtomicOperands>().swap_or_add.to_le_bytes(),
                    );
                } else {
                    quantum.push(headers);
                }
            } else if header.flags.contains(SendFlags::INLINE) {
                stamp.on_message(
                    is_first,
                    #[inline(always)]
                    |headers| quantum.push_inline(headers, wqe.inline(part)),
                );
            } else {
                let attached = self.gather(list, part, quantum)?;
                stamp.on_message(
                    is_first,
                    #[inline(always)]
                    |headers| quantum.push_attached(headers, attached, part.1),
                );
            }
            self.advance(
                if last { after } else { Cursor { psn: cursor.psn.plus(1), ..cursor } },
                after.line,
            );
            if last {
                return Ok(true);
            }
            if !header.flags.contains(SendFlags::INLINE) {
                self.send_middle(&wqe, template, quantum)?;
            }
            if !quantum.has_room() {
                return Ok(true);
            }
        }
    }

    /// A datagram is one packet, so it must fit the MTU of the port's netdev.
    #[inline]
    fn check_datagram_length(&mut self, length: u32) -> Result<(), QpError> {
        let most = self.port().netdev().mtu.bytes();
        if length <= most {
            return Ok(());
        }
        let cause = format!("the datagram has {length} bytes, and the port's active MTU is {most}");
        Err(self.blame_send(CqeStatus::LOCAL_LENGTH, cause))
    }

    /// Sends what it can of the new packets between a message's first and last, which are alike.
    #[inline(never)]
    fn send_middle(
        &mut self,
        wqe: &SendWqe,
        template: &Headers,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let (header, list, mtu) = (&wqe.header, wqe.list(), self.context.mtu());
        let Requester { next, unacknowledged, frontier_psn, .. } = self.context.requester;
        if next.psn != frontier_psn {
            return Ok(());
        }
        let in_window = self.units.window.saturating_sub(next.psn.since(unacknowledged.psn));
        let end = (mtu.packets(header.length) - 1).min(next.packet() + in_window);
        for packet in next.packet()..end {
            if !quantum.has_room() {
                break;
            }
            let attached = self.gather(list, (packet * mtu.bytes(), mtu.bytes()), quantum)?;
            let psn = next.first_psn.plus(packet);
            Stamp { template, header, psn, last: false, is_reliable: false }.on_message(
                false,
                #[inline(always)]
                |headers| quantum.push_attached(headers, attached, mtu.bytes()),
            );
            let requester = &mut self.context.requester;
            (requester.next.psn, requester.frontier_psn) = (psn.plus(1), psn.plus(1));
        }
        Ok(())
    }

    #[inline(always)]
    fn gather(
        &mut self,
        list: &[Sge],
        part: (u32, u32),
        quantum: &mut Quantum<'m>,
    ) -> Result<Attached, QpError> {
        let ranges = self.ranges(list, Access::NONE);
        self.units.memory.gather(self.env, ranges, part, quantum).map_err(AccessError::fail_send)
    }

    /// Whether the next packet must wait for a response. If so, the response brings a turn.
    #[inline(always)]
    fn blocks(&mut self, header: &SendHeader) -> bool {
        let requester = &self.context.requester;
        let most_fetches = || self.context.attributes.requester_reads.into();
        let must_wait = requester.next.psn.since(requester.unacknowledged.psn) >= self.units.window
            || (requester.fetches > 0
                && (header.flags.contains(SendFlags::FENCE)
                    || (header.opcode.is_rd_atomic() && requester.fetches >= most_fetches())));
        if must_wait {
            self.context.flags.replace(Flag::Blocked, true);
        }
        must_wait
    }

    /// Turns the headers of an RC packet into those of a WQE of this QP's transport.
    #[inline]
    fn address(&self, wqe: &SendWqe, mut headers: Headers) -> Headers {
        let SendHeader { target, remote_key, .. } = wqe.header;
        match self.context.transport {
            Transport::UC => headers.service = Service::Uc,
            Transport::XRC_INITIATOR => headers.service = Service::XrcRequest(SrqNumber(target)),
            Transport::UD => {
                let qkey = QKey(remote_key.0);
                let qkey = if qkey.is_controlled() { self.context.attributes.qkey } else { qkey };
                let service = Service::Ud(Deth { qkey, source: self.number.on_wire() });
                headers = self.headers_to(
                    &wqe.segment(),
                    QpNumber(target),
                    service,
                    headers.bth.psn,
                    headers.operation,
                );
                if self.number.on_wire() == QpNumber(1) {
                    headers.bth.pkey = self.port().pkey(wqe.header.remote_address as u16);
                }
            }
            _ => {}
        }
        headers
    }

    /// Moves the `next` cursor on, and the frontier with it. The packet's WQE ends at `wqe_end`.
    #[inline(always)]
    fn advance(&mut self, to: Cursor, wqe_end: u32) {
        let requester = &mut self.context.requester;
        if requester.next.psn == requester.frontier_psn {
            (requester.next, requester.frontier_psn, requester.frontier_line) =
                (to, to.psn, wqe_end);
        } else {
            self.advance_again(&{ to }, wqe_end);
        }
    }

    #[cold]
    fn advance_again(&mut self, &to: &Cursor, wqe_end: u32) {
        let requester = &mut self.context.requester;
        let oldest = requester.unacknowledged;
        let ahead = |psn: Psn| psn.since(oldest.psn);
        if ahead(to.psn) > ahead(requester.frontier_psn) {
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

/// What a request packet's headers are made from.
struct Stamp<'a> {
    template: &'a Headers,
    header: &'a SendHeader,
    psn: Psn,
    /// It is the last packet of its WQE.
    last: bool,
    is_reliable: bool,
}

impl Stamp<'_> {
    #[inline(always)]
    fn on(&self, operation: Operation) -> Headers {
        let bth = Bth {
            psn: self.psn,
            solicited: self.last && self.header.flags.contains(SendFlags::SOLICITED),
            ack_request: self.last && self.is_reliable,
            ..self.template.bth
        };
        Headers { bth, operation, ..*self.template }
    }

    /// Hands `push` the headers of a part of a SEND or a WRITE. If they were returned, the arms
    /// would meet, and the compiler would build them a byte at a time.
    #[inline(always)]
    fn on_message(&self, first: bool, mut push: impl FnMut(Headers)) {
        let SendHeader { opcode, remote_address: address, remote_key: key, length, .. } =
            *self.header;
        let last = self.last;
        let has_immediate =
            matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE);
        let immediate = (last && has_immediate).then_some(self.header.immediate);
        let reth = first.then_some(Reth { address, key, length });
        if opcode == SendOpcode::WRITE {
            push(self.on(Operation::Write { reth, last, immediate: None }));
        } else if opcode == SendOpcode::WRITE_IMMEDIATE {
            push(self.on(Operation::Write { reth, last, immediate }));
        } else {
            let invalidate = (last && opcode == SendOpcode::SEND_INVALIDATE).then_some(key);
            push(self.on(Operation::Send {
                position: Position { first, last },
                immediate,
                invalidate,
            }));
        }
    }
}

/// A retried READ asks only for what is still missing, from `offset`.
#[inline(always)]
fn read_request(header: &SendHeader, offset: u32) -> Operation {
    let address = header.remote_address.wrapping_add(offset.into());
    Operation::ReadRequest(Reth { address, key: header.remote_key, length: header.length - offset })
}

/// The request of a WQE that fetches.
#[inline(always)]
fn fetch(wqe: &SendWqe, offset: u32) -> Operation {
    let SendHeader { opcode, remote_address: address, remote_key: key, .. } = wqe.header;
    match opcode {
        SendOpcode::READ => return read_request(&wqe.header, offset),
        SendOpcode::ATOMIC_WRITE => {
            return Operation::AtomicWrite(Reth { address, key, length: size_of::<u64>() as u32 });
        }
        SendOpcode::FLUSH => {
            let FlushScope { length, placement, whole: selectivity, .. } = wqe.segment();
            return Operation::Flush(
                Feth { placement, selectivity },
                Reth { address, key, length },
            );
        }
        _ => {}
    }
    let AtomicOperands { swap_or_add, compare } = wqe.segment();
    let operation = match opcode {
        SendOpcode::FETCH_ADD => AtomicOperation::FetchAdd(swap_or_add),
        _ => AtomicOperation::CompareSwap { compare, swap: swap_or_add },
    };
    Operation::Atomic(AtomicEth { address, key, operation })
}
