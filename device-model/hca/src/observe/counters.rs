//! What an HCA counts. The field names are those of the `--stats` file, so they never change.

use std::cell::Cell;

use serde::Serialize;
use vhca_abi::{
    command::{Opcode, Status},
    cqe::{CqeOpcode, CqeStatus},
    doorbell::DoorbellKind,
};
use vhca_faults::Purpose;
use vhca_iwarp::Cause;
use vhca_wire::{Nak, Syndrome};

use super::event::Event;
use crate::bus::Direction;

/// A count that only grows, and that outlives a reset.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Counter(Cell<u64>);

impl Counter {
    /// The count.
    pub fn get(&self) -> u64 {
        self.0.get()
    }

    /// Adds one.
    #[inline]
    pub(super) fn count(&self) {
        self.add(1);
    }

    /// Adds `amount`.
    #[inline]
    pub(super) fn add(&self, amount: usize) {
        self.0.set(self.0.get().wrapping_add(amount as u64));
    }
}

/// A counter, or a group of them.
trait Tally {
    /// Adds what has been counted between `before` and `now`.
    fn add_change(&self, now: &Self, before: &Self);
}

impl Tally for Counter {
    #[inline]
    fn add_change(&self, now: &Self, before: &Self) {
        self.0.set(self.get().wrapping_add(now.get().wrapping_sub(before.get())));
    }
}

macro_rules! counters {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident { $($(#[doc = $field_doc:literal])+ $field:ident: $type:ty,)+ }
    )+) => {$(
        $(#[doc = $doc])+
        #[derive(Clone, Debug, Default, Serialize)]
        pub struct $name { $($(#[doc = $field_doc])+ pub $field: $type,)+ }

        impl Tally for $name {
            #[inline]
            fn add_change(&self, now: &Self, before: &Self) {
                $(self.$field.add_change(&now.$field, &before.$field);)+
            }
        }
    )+};
}

counters! {
    /// All the counters of one HCA.
    Counters {
        /// Accesses that leave the guest.
        trapped: TrappedCounters,
        /// Doorbells.
        doorbells: DoorbellCounters,
        /// DMA, by purpose.
        dma: DmaCounters,
        /// Caches.
        caches: Caches,
        /// Commands run.
        commands: Counter,
        /// MSI-X interrupts raised.
        interrupts: Counter,
        /// CQEs written.
        completions: Counter,
        /// Traffic on the port.
        port: PortCounters,
        /// The reliable transport.
        transport: TransportCounters,
        /// The peers' requests that have been executed.
        executed: RequestCounters,
        /// The CQEs of sends that have an error.
        failed_sends: FailureCounters,
        /// The CQEs of receives that have an error.
        failed_receives: FailureCounters,
        /// ODP.
        paging: PagingCounters,
        /// Tag matching.
        tags: TagCounters,
        /// iWARP's connections.
        iwarp: IwarpCounters,
        /// Message data in device memory, which takes no DMA.
        device_memory: DeviceMemoryCounters,
        /// Packets dropped, by cause.
        dropped: DropCounters,
        /// Errors, by kind.
        errors: ErrorCounters,
        /// Objects made and destroyed.
        objects: ObjectCounters,
    }

    /// The counters that work for a QP can move.
    Activity {
        /// Doorbells.
        doorbells: DoorbellCounters,
        /// DMA, by purpose.
        dma: DmaCounters,
        /// Caches.
        caches: Caches,
    }

    /// Accesses that leave the guest.
    TrappedCounters {
        /// Reads of configuration space and registers.
        reads: Counter,
        /// Writes to them.
        writes: Counter,
        /// The writes that were to the `WAKE` register.
        wakes: Counter,
    }

    /// Doorbells, by kind and fate.
    DoorbellCounters {
        /// Announcements of WQEs to fetch.
        send: Counter,
        /// BlueFlame WQEs.
        push: Counter,
        /// The lines of the BlueFlame WQEs.
        push_lines: Counter,
        /// BlueFlame WQEs that software overwrote before the device read them, so that it fetched
        /// them.
        push_fallback: Counter,
        /// Receives posted to a QP in error.
        flush: Counter,
        /// CQs armed.
        arm: Counter,
        /// Announcements of operations on tags.
        tags: Counter,
        /// Doorbells of no known kind, or for a queue that the UAR does not own or that is not ready.
        ignored: Counter,
        /// Times that a UAR was parked.
        parks: Counter,
    }

    /// DMA, by purpose.
    DmaCounters {
        /// The command queue.
        command: TransferCounters,
        /// QP, CQ, SRQ and mkey contexts in ICM.
        context: TransferCounters,
        /// The MTT.
        translation: TransferCounters,
        /// Send and receive WQEs.
        wqe: TransferCounters,
        /// Message data.
        payload: TransferCounters,
        /// CQEs.
        cqe: TransferCounters,
        /// EQEs.
        event: TransferCounters,
        /// Queues' indices and flags, and status pages.
        record: TransferCounters,
    }

    /// DMA for one purpose.
    TransferCounters {
        /// Reads of guest memory.
        reads: Counter,
        /// The bytes in them.
        read_bytes: Counter,
        /// Writes to guest memory.
        writes: Counter,
        /// The bytes in them.
        write_bytes: Counter,
        /// The PCIe completions that the reads took, beyond one each.
        further_completions: Counter,
        /// The PCIe packets that the writes took, beyond one each.
        further_writes: Counter,
    }

    /// One cache.
    CacheCounters {
        /// Lookups that it answered.
        hits: Counter,
        /// Lookups that needed a DMA read.
        misses: Counter,
        /// Entries evicted.
        evictions: Counter,
    }

    /// Traffic on a port.
    PortCounters {
        /// Packets sent.
        packets_sent: Counter,
        /// The bytes sent, with headers and CRCs.
        bytes_sent: Counter,
        /// Packets received.
        packets_received: Counter,
        /// The bytes received, with headers and CRCs.
        bytes_received: Counter,
    }

    /// iWARP's connections. TCP's retransmissions count as `resent_packets`.
    IwarpCounters {
        /// The connections that have been established.
        connections: Counter,
        /// Terminate messages sent.
        terminates_sent: Counter,
        /// Terminate messages received.
        terminates_received: Counter,
        /// FPDUs received with a wrong CRC.
        crc_errors: Counter,
    }

    /// The reliable transport.
    TransportCounters {
        /// ACKs sent.
        acks_sent: Counter,
        /// NAKs sent, other than RNR NAKs.
        naks_sent: Counter,
        /// NAKs received, other than RNR NAKs.
        naks_received: Counter,
        /// The NAKs sent for a remote access error.
        access_naks_sent: Counter,
        /// The NAKs received for a PSN sequence error.
        sequence_naks_received: Counter,
        /// Responses that showed an earlier one to be lost, and began a retry.
        implied_naks: Counter,
        /// Request packets that found no receive.
        out_of_buffer: Counter,
        /// RNR NAKs sent.
        rnr_naks_sent: Counter,
        /// RNR NAKs received.
        rnr_naks_received: Counter,
        /// QPs that have moved to their alternate path.
        migrations: Counter,
        /// ACK timeouts.
        timeouts: Counter,
        /// Request packets sent again.
        resent_packets: Counter,
        /// Request packets that had been received before.
        duplicate_requests: Counter,
    }

    /// CQEs with an error, by status.
    FailureCounters {
        /// All of them.
        all: Counter,
        /// Flushes.
        flushed: Counter,
        /// Local length errors.
        local_length: Counter,
        /// Remote invalid request errors.
        remote_invalid_request: Counter,
        /// Remote access errors.
        remote_access: Counter,
        /// Retries exceeded.
        retries: Counter,
        /// RNR retries exceeded.
        rnr_retries: Counter,
    }

    /// ODP.
    PagingCounters {
        /// Page faults reported to the driver.
        faults: Counter,
        /// Page faults that the driver refused.
        refused: Counter,
        /// Times that the driver invalidated pages.
        invalidations: Counter,
        /// The pages in those ranges.
        invalidated_pages: Counter,
    }

    /// Tag matching.
    TagCounters {
        /// Operations on lists.
        operations: Counter,
        /// Tags that messages were compared with.
        compared: Counter,
        /// Messages that found their tag.
        matched: Counter,
        /// Matched messages whose data the device fetched by a rendezvous.
        rendezvous: Counter,
        /// Messages with a tag that found none.
        unexpected: Counter,
    }

    /// Message data in device memory.
    DeviceMemoryCounters {
        /// Reads by the device.
        reads: Counter,
        /// The bytes in them.
        read_bytes: Counter,
        /// Writes by the device.
        writes: Counter,
        /// The bytes in them.
        write_bytes: Counter,
    }

    /// Errors, by kind.
    ErrorCounters {
        /// Commands that failed.
        commands: Counter,
        /// Register accesses with a wrong offset, size or value.
        registers: Counter,
        /// QPs that the device put into the error state, or into SQE.
        failed_qps: Counter,
        /// CQEs with an error, other than a flush.
        failed_wqes: Counter,
        /// CQEs that report a flush.
        flushed_wqes: Counter,
        /// Indices past the room of a send queue, a receive queue or an SRQ.
        bad_indices: Counter,
        /// CQs that overran.
        cq_overruns: Counter,
        /// Times that an event had to wait for room in its queue.
        event_queue_full: Counter,
        /// Fatal errors.
        faults: Counter,
    }

    /// UARs, MRs, MWs, CQs, SRQs, QPs and ICM chunks.
    ObjectCounters {
        /// Objects created by a command.
        created: Counter,
        /// Objects destroyed by a command.
        destroyed: Counter,
    }
}

/// Declares a group of like counters, and an enumeration that selects one of them.
macro_rules! keyed_counters {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident[$key:ident]: $type:ty { $($(#[doc = $each:literal])+ $variant:ident => $field:ident,)+ }
    )+) => {$(
        counters! { $(#[doc = $doc])+ $name { $($(#[doc = $each])+ $field: $type,)+ } }

        #[doc = concat!("Selects one of [`", stringify!($name), "`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $key { $($(#[doc = $each])+ $variant,)+ }

        impl $name {
            /// Returns each member with its name.
            pub fn by_name(&self) -> impl Iterator<Item = (&'static str, &$type)> {
                [$((stringify!($field), &self.$field),)+].into_iter()
            }

            #[inline(always)]
            fn of(&self, key: $key) -> &$type {
                match key { $($key::$variant => &self.$field,)+ }
            }
        }
    )+};
}

keyed_counters! {
    /// The on-chip caches.
    Caches[Cache]: CacheCounters {
        /// QP contexts.
        Qp => qp,
        /// CQ contexts.
        Cq => cq,
        /// The contexts of MRs and MWs.
        Mkey => key,
        /// SRQ contexts.
        Srq => srq,
        /// MTT entries, eight to a cache entry.
        Mtt => translation,
        /// Lines of send queues.
        Wqe => wqe,
    }

    /// Requests that name an rkey.
    RequestCounters[Request]: Counter {
        /// RDMA WRITEs.
        Write => writes,
        /// RDMA READs.
        Read => reads,
        /// Atomics.
        Atomic => atomics,
    }

    /// Packets dropped, by cause.
    DropCounters[DropCause]: Counter {
        /// The device was not running.
        DeviceStopped => device_stopped,
        /// The QP does not exist, or is not in a state to receive.
        NoQp => no_qp,
        /// The LID, GID or port is not that of the connection.
        Misaddressed => misaddressed,
        /// A request's PSN was ahead of the expected one, or an earlier request had failed.
        OutOfSequence => out_of_sequence,
        /// A response was a duplicate, was early, or answered no request.
        UnexpectedResponse => unexpected_response,
        /// The packet's transport service is not that of its QP.
        WrongTransport => wrong_transport,
        /// A datagram's Q_Key is not that of its QP.
        WrongQkey => wrong_qkey,
        /// The packet's P_Key is not that of its QP's partition.
        WrongPkey => wrong_pkey,
        /// No QP is attached to the packet's multicast group.
        NoGroup => no_group,
        /// A UC or UD message found no receive WQE.
        NoReceive => no_receive,
        /// A UC or UD packet met a page fault, and too many were waiting already.
        PageFault => page_fault,
        /// A datagram is too long, or a UC message breaks a rule for which RC would send a NAK.
        InvalidRequest => invalid_request,
    }
}

impl Counters {
    /// Counts an event. This is the only place where an HCA's counters change.
    #[inline(always)]
    pub(crate) fn count(&self, event: &Event<'_>) {
        use {Direction::*, Event as E};
        let Self { doorbells, transport, errors, .. } = self;
        match *event {
            E::Trapped(Read) => self.trapped.reads.count(),
            E::Trapped(Write) => self.trapped.writes.count(),
            E::UarWoken => self.trapped.wakes.count(),
            E::UarParked => doorbells.parks.count(),
            E::DoorbellAccepted(DoorbellKind::SEND) => doorbells.send.count(),
            E::DoorbellAccepted(DoorbellKind::FLUSH) => doorbells.flush.count(),
            E::DoorbellAccepted(DoorbellKind::TAGS) => doorbells.tags.count(),
            E::DoorbellAccepted(_) => doorbells.arm.count(),
            E::BlueFlame { lines } => {
                doorbells.push.count();
                doorbells.push_lines.add(lines);
            }
            E::BlueFlameOverwritten => doorbells.push_fallback.count(),
            E::DoorbellIgnored => doorbells.ignored.count(),
            E::Interrupt(_) => self.interrupts.count(),
            E::Dma { purpose, direction, bytes, .. } => {
                self.dma.of(purpose).count(direction, bytes)
            }
            E::DeviceMemory { direction: Read, bytes } => {
                self.device_memory.reads.count();
                self.device_memory.read_bytes.add(bytes);
            }
            E::DeviceMemory { direction: Write, bytes } => {
                self.device_memory.writes.count();
                self.device_memory.write_bytes.add(bytes);
            }
            E::CacheHits(cache, hits) => self.caches.of(cache).hits.add(hits),
            E::CacheMiss(cache) => self.caches.of(cache).misses.count(),
            E::CacheEviction(cache) => self.caches.of(cache).evictions.count(),
            E::Command { .. } => self.commands.count(),
            E::CommandDone { opcode, status: Status::OK, .. } => self.objects.count(opcode),
            E::CommandDone { .. } => errors.commands.count(),
            E::CqeWritten(opcode, status) => {
                self.completions.count();
                if status != CqeStatus::SUCCESS {
                    self.count_failure(opcode, status);
                }
            }
            E::Executed(request) => self.executed.of(request).count(),
            E::OutOfBuffer => transport.out_of_buffer.count(),
            E::ImpliedNak => transport.implied_naks.count(),
            E::Sent(quantum) => {
                self.port.packets_sent.add(quantum.len());
                self.port.bytes_sent.add(quantum.wire_bytes());
            }
            E::Received(batch) => {
                self.port.packets_received.add(batch.count());
                self.port.bytes_received.add(batch.wire_bytes());
            }
            E::FrameSent(bytes) => {
                self.port.packets_sent.count();
                self.port.bytes_sent.add(bytes);
            }
            E::FrameReceived(bytes) => {
                self.port.packets_received.count();
                self.port.bytes_received.add(bytes);
            }
            E::Connected => self.iwarp.connections.count(),
            E::TerminateSent(cause) => {
                self.iwarp.terminates_sent.count();
                self.iwarp.crc_errors.add((cause == Cause::BAD_CRC).into());
            }
            E::TerminateReceived => self.iwarp.terminates_received.count(),
            E::Dropped(cause, packets) => self.dropped.of(cause).add(packets),
            E::AckSent(Syndrome::Ack) => transport.acks_sent.count(),
            E::AckSent(Syndrome::ReceiverNotReady(_)) => transport.rnr_naks_sent.count(),
            E::AckSent(Syndrome::Nak(nak)) => {
                transport.naks_sent.count();
                transport.access_naks_sent.add((nak == Nak::RemoteAccessError).into());
            }
            E::NakReceived(Syndrome::ReceiverNotReady(_)) => transport.rnr_naks_received.count(),
            E::NakReceived(syndrome) => {
                transport.naks_received.count();
                let is_sequence = syndrome == Syndrome::Nak(Nak::SequenceError);
                transport.sequence_naks_received.add(is_sequence.into());
            }
            E::AckTimeout => transport.timeouts.count(),
            E::PacketResent => transport.resent_packets.count(),
            E::DuplicateRequest => transport.duplicate_requests.count(),
            E::PathMigrated { .. } => transport.migrations.count(),
            E::PageFault => self.paging.faults.count(),
            E::PageFaultRefused => self.paging.refused.count(),
            E::PagesInvalidated(pages) => {
                self.paging.invalidations.count();
                self.paging.invalidated_pages.add(pages);
            }
            E::TagOperation => self.tags.operations.count(),
            E::TagsCompared(tags) => self.tags.compared.add(tags),
            E::TagMatched => self.tags.matched.count(),
            E::TagUnexpected => self.tags.unexpected.count(),
            E::Rendezvous => self.tags.rendezvous.count(),
            E::BadRegisterAccess => errors.registers.count(),
            E::BadIndex => errors.bad_indices.count(),
            E::QpFailed => errors.failed_qps.count(),
            E::CqOverrun => errors.cq_overruns.count(),
            E::EqFull => errors.event_queue_full.count(),
            E::DeviceFailed => errors.faults.count(),
            _ => {}
        }
    }

    #[cold]
    fn count_failure(&self, opcode: CqeOpcode, status: CqeStatus) {
        let ErrorCounters { flushed_wqes, failed_wqes, .. } = &self.errors;
        if status == CqeStatus::FLUSHED { flushed_wqes } else { failed_wqes }.count();
        let side =
            if opcode.0 < CqeOpcode::RECV.0 { &self.failed_sends } else { &self.failed_receives };
        side.all.count();
        match status {
            CqeStatus::FLUSHED => side.flushed.count(),
            CqeStatus::LOCAL_LENGTH => side.local_length.count(),
            CqeStatus::REMOTE_INVALID_REQUEST => side.remote_invalid_request.count(),
            CqeStatus::REMOTE_ACCESS => side.remote_access.count(),
            CqeStatus::RETRY_EXCEEDED => side.retries.count(),
            CqeStatus::RNR_RETRY_EXCEEDED => side.rnr_retries.count(),
            _ => {}
        }
    }

    /// A copy of the part that work for a QP can move.
    pub fn activity(&self) -> Activity {
        let Self { doorbells, dma, caches, .. } = self;
        Activity { doorbells: doorbells.clone(), dma: dma.clone(), caches: caches.clone() }
    }
}

impl Activity {
    /// Adds what `counters` have gained since they were as `before`.
    #[inline]
    pub fn add_gain(&self, counters: &Counters, before: &Self) {
        self.doorbells.add_change(&counters.doorbells, &before.doorbells);
        self.dma.add_change(&counters.dma, &before.dma);
        self.caches.add_change(&counters.caches, &before.caches);
    }
}

impl ObjectCounters {
    fn count(&self, opcode: Opcode) {
        use Opcode as O;
        match opcode {
            O::LEND_CHUNK | O::OPEN_PAGE | O::CREATE_KEY | O::CREATE_WINDOW => self.created.count(),
            O::CREATE_CQ | O::CREATE_QP | O::CREATE_SRQ => self.created.count(),
            O::RECLAIM_CHUNK | O::CLOSE_PAGE | O::DESTROY_KEY => self.destroyed.count(),
            O::DESTROY_CQ | O::DESTROY_QP | O::DESTROY_SRQ => self.destroyed.count(),
            _ => {}
        }
    }
}

impl DmaCounters {
    /// Returns the counters of each purpose, with its name.
    pub fn by_purpose(&self) -> [(&'static str, &TransferCounters); 8] {
        Purpose::ALL.map(|purpose| (purpose.name(), self.of(purpose)))
    }

    #[inline(always)]
    fn of(&self, purpose: Purpose) -> &TransferCounters {
        match purpose {
            Purpose::Command => &self.command,
            Purpose::Context => &self.context,
            Purpose::Translation => &self.translation,
            Purpose::Wqe => &self.wqe,
            Purpose::Payload => &self.payload,
            Purpose::Cqe => &self.cqe,
            Purpose::Event => &self.event,
            Purpose::Record => &self.record,
        }
    }
}
