//! The requester: cuts send WQEs into packets.

use vhca_abi::{
    ids::{Psn, QKey, QpNumber, SrqNumber},
    memory::Access,
    qp::{QpState, Transport},
    wqe::{AtomicOperands, SendFlags, SendHeader, SendOpcode},
};
use vhca_wire::{AtomicEth, AtomicOperation, Deth, Headers, Operation, Position, Reth, Service};

use super::{
    Qp,
    context::{Cursor, Flag},
    failure::Stop,
    send_queue::SendWqe,
};
use crate::{Burst, keys::Refusal, scheduler::Turn};

/// No packet is sent this far ahead of the oldest unacknowledged one. With the longest READ on
/// top, what is in flight stays within half of the PSN space.
pub(super) const WINDOW: u32 = 1024;

impl<'m> Qp<'_, 'm> {
    /// Sends as much of the send queue as the burst and the rules allow.
    #[inline]
    pub(super) fn send_requests(&mut self, burst: &mut Burst<'m>) -> Result<(), Stop> {
        if !self.has_request() {
            return Ok(());
        }
        let was_idle = self.context.requester.next.psn == self.context.requester.unacknowledged.psn;
        let responses = burst.len();
        let outcome = self.send_wqes(burst);
        let has_sent = burst.len() > responses;
        if has_sent && self.is_reliable() {
            // The next turn may be further off than the ACK timeout.
            burst.request_ack();
        } else if has_sent {
            self.request_turn(Turn::Acknowledge);
        }
        if was_idle {
            self.restart_ack_timer();
        }
        let requester = &self.context.requester;
        match outcome {
            // Completions come in order, so a bad WQE waits until it is the oldest.
            Err(Stop::Send(_)) if requester.next.line != requester.unacknowledged.line => {
                self.context.flags.replace(Flag::Blocked, true);
            }
            // Packets refer to their WQE's memory, so they must be delivered before it fails.
            Err(Stop::Send(_)) if has_sent => self.request_turn(Turn::Full),
            outcome => return outcome,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_request(&self) -> bool {
        let requester = &self.context.requester;
        let end = match self.state() {
            QpState::RTS => requester.producer,
            QpState::SQD => requester.frontier_line,
            _ => return false,
        };
        requester.next.line != end && !self.context.flags.has(Flag::RnrWait)
    }

    #[inline]
    fn send_wqes(&mut self, burst: &mut Burst<'m>) -> Result<(), Stop> {
        let mut wqe = SendWqe::empty();
        while self.has_request() && burst.has_room() {
            let line = self.context.requester.next.line;
            self.read_send_wqe(line, &mut wqe)?;
            if wqe.header.opcode.is_local() {
                self.await_local_wqe();
                break;
            }
            while self.context.requester.next.line == line && burst.has_room() {
                if self.must_wait(&wqe.header) {
                    self.context.flags.replace(Flag::Blocked, true);
                    return Ok(());
                }
                self.send_packet(&wqe, burst)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn must_wait(&self, header: &SendHeader) -> bool {
        let requester = &self.context.requester;
        let most_fetches = self.context.attributes.requester_reads.max(1).into();
        requester.next.psn.since(requester.unacknowledged.psn) >= WINDOW
            || (header.flags.contains(SendFlags::FENCE) && requester.fetches > 0)
            || (header.opcode.fetches() && requester.fetches >= most_fetches)
    }

    /// Sends the packet at the `next` cursor.
    #[inline]
    fn send_packet(&mut self, wqe: &SendWqe, burst: &mut Burst<'m>) -> Result<(), Stop> {
        let (header, mtu, cursor) = (&wqe.header, self.context.mtu(), self.context.requester.next);
        let packets = mtu.packets(header.length);
        let part = mtu.slice(header.length, cursor.packet());
        let last = header.opcode.fetches() || cursor.packet() + 1 >= packets;

        let position = Position { first: cursor.packet() == 0, last };
        let mut headers = self.request(wqe, cursor.psn, operation(wqe, position, part.0));
        headers.bth.solicited = last && header.flags.contains(SendFlags::SOLICITED);
        headers.bth.ack_request = last && self.is_reliable();
        if header.opcode.fetches() {
            self.context.requester.fetches += 1;
            burst.push(headers);
        } else if header.flags.contains(SendFlags::INLINE) {
            burst.push_inline(headers, wqe.inline(part));
        } else {
            let ranges = self.ranges(wqe.list(), Access::NONE);
            self.units.memory.gather(self.bus, ranges, part, burst).map_err(Refusal::fail_send)?;
            burst.push(headers);
        }

        let after_wqe = Cursor::at(
            cursor.line.wrapping_add(header.lines.into()),
            cursor.first_psn.plus(packets),
        );
        self.advance(
            if last { after_wqe } else { Cursor { psn: cursor.psn.plus(1), ..cursor } },
            after_wqe.line,
        );
        Ok(())
    }

    #[inline]
    fn request(&self, wqe: &SendWqe, psn: Psn, operation: Operation) -> Headers {
        let SendHeader { target, remote_key, .. } = wqe.header;
        let service = match self.context.transport {
            Transport::UC => Service::Uc,
            Transport::XRC_INITIATOR => Service::XrcRequest(SrqNumber(target)),
            Transport::UD => {
                let qkey = QKey(remote_key.0);
                let qkey = if qkey.is_controlled() { self.context.attributes.qkey } else { qkey };
                let service = Service::Ud(Deth { qkey, source: self.number.on_wire() });
                let mut headers =
                    self.headers_to(&wqe.segment(), QpNumber(target), service, psn, operation);
                if self.number.on_wire() == QpNumber(1) {
                    headers.bth.pkey = self.port().pkey(wqe.header.remote_address as u16);
                }
                return headers;
            }
            _ => Service::Rc,
        };
        self.headers(service, psn, operation)
    }

    /// Moves the `next` cursor on, and the frontier with it. The packet's WQE ends at `wqe_end`.
    #[inline]
    fn advance(&mut self, to: Cursor, wqe_end: u32) {
        let requester = &mut self.context.requester;
        let oldest = requester.unacknowledged;
        let ahead = |psn: Psn| psn.since(oldest.psn);
        if ahead(to.psn) > ahead(requester.frontier_psn) {
            requester.frontier_psn = to.psn;
        } else {
            self.bus.counters.transport.resent_packets.count();
        }
        if wqe_end.wrapping_sub(oldest.line) > requester.frontier_line.wrapping_sub(oldest.line) {
            requester.frontier_line = wqe_end;
        }
        requester.next = to;
    }
}

/// The opcode and extended headers of the packet at `offset` in a checked WQE.
#[inline]
fn operation(wqe: &SendWqe, position: Position, offset: u32) -> Operation {
    let SendHeader { opcode, remote_address: address, remote_key: key, length, .. } = wqe.header;
    let has_immediate = matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE);
    let immediate = (has_immediate && position.last).then_some(wqe.header.immediate);
    // A retried READ asks only for what is still missing.
    let reth = Reth { address: address.wrapping_add(offset.into()), key, length: length - offset };
    let atomic = |operation| Operation::Atomic(AtomicEth { address, key, operation });
    match opcode {
        SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => Operation::Write {
            reth: position.first.then_some(reth),
            last: position.last,
            immediate,
        },
        SendOpcode::READ => Operation::ReadRequest(reth),
        SendOpcode::FETCH_ADD => {
            atomic(AtomicOperation::FetchAdd(wqe.segment::<AtomicOperands>().swap_or_add))
        }
        SendOpcode::COMPARE_SWAP => {
            let operands: AtomicOperands = wqe.segment();
            atomic(AtomicOperation::CompareSwap {
                compare: operands.compare,
                swap: operands.swap_or_add,
            })
        }
        _ => {
            let invalidates = opcode == SendOpcode::SEND_INVALIDATE && position.last;
            Operation::Send { position, immediate, invalidate: invalidates.then_some(key) }
        }
    }
}
