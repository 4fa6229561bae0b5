//! What an HCA counts. The field names are those of the `--stats` file, so they never change.

use std::cell::Cell;

use serde::Serialize;
use vhca_faults::Purpose;

/// A count that only grows. It outlives a reset.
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
    pub fn count(&self) {
        self.add(1);
    }

    /// Adds `amount`.
    #[inline]
    pub fn add(&self, amount: usize) {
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
        /// Paged regions.
        paging: PagingCounters,
        /// Tag matching.
        tags: TagCounters,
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
        /// Those writes that were to the wake register.
        wakes: Counter,
    }

    /// Doorbells, by kind and fate.
    DoorbellCounters {
        /// Announcements of WQEs to fetch.
        send: Counter,
        /// WQEs written to the page whole.
        push: Counter,
        /// Their lines.
        push_lines: Counter,
        /// Those that were overwritten before they were read, and so were fetched.
        push_fallback: Counter,
        /// Receives posted to a QP in error.
        flush: Counter,
        /// CQs armed.
        arm: Counter,
        /// Announcements of operations on tags.
        tags: Counter,
        /// Doorbells of no known kind, or for a queue that the page does not own or that is not ready.
        ignored: Counter,
        /// Times that a page was parked.
        parks: Counter,
    }

    /// DMA, by purpose.
    DmaCounters {
        /// The command queue.
        command: TransferCounters,
        /// QP, CQ, SRQ and key contexts.
        context: TransferCounters,
        /// Translation tables.
        translation: TransferCounters,
        /// Send and receive WQEs.
        wqe: TransferCounters,
        /// Message data.
        payload: TransferCounters,
        /// CQEs.
        cqe: TransferCounters,
        /// Events.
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

    /// The caches.
    Caches {
        /// QP contexts.
        qp: CacheCounters,
        /// CQ contexts.
        cq: CacheCounters,
        /// Key contexts.
        key: CacheCounters,
        /// SRQ contexts.
        srq: CacheCounters,
        /// Translations, eight pages to an entry.
        translation: CacheCounters,
        /// Lines of send queues.
        wqe: CacheCounters,
    }

    /// One cache.
    CacheCounters {
        /// Lookups that it answered.
        hits: Counter,
        /// Lookups that needed a DMA read.
        misses: Counter,
        /// Entries pushed out by others.
        evictions: Counter,
    }

    /// Traffic on a port.
    PortCounters {
        /// Packets sent.
        packets_sent: Counter,
        /// Their bytes, with headers and CRCs.
        bytes_sent: Counter,
        /// Packets received.
        packets_received: Counter,
        /// Their bytes, with headers and CRCs.
        bytes_received: Counter,
    }

    /// The reliable transport.
    TransportCounters {
        /// ACKs sent.
        acks_sent: Counter,
        /// NAKs sent, other than RNR NAKs.
        naks_sent: Counter,
        /// NAKs received, other than RNR NAKs.
        naks_received: Counter,
        /// RNR NAKs sent.
        rnr_naks_sent: Counter,
        /// RNR NAKs received.
        rnr_naks_received: Counter,
        /// QPs that have moved to their alternate path.
        migrations: Counter,
        /// Times that a requester waited in vain.
        timeouts: Counter,
        /// Request packets sent again.
        resent_packets: Counter,
        /// Request packets that had been received before.
        duplicate_requests: Counter,
    }

    /// Paged regions.
    PagingCounters {
        /// Page faults reported to the driver.
        faults: Counter,
        /// Those that it refused.
        refused: Counter,
        /// Times that it took pages away.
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
        /// Those whose data the device then fetched.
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

    /// Packets dropped, by cause.
    DropCounters {
        /// The device was not running.
        device_stopped: Counter,
        /// The QP does not exist, or is not in a state to receive.
        no_qp: Counter,
        /// The LID, GID or port is not that of the connection.
        misaddressed: Counter,
        /// A request came before its turn, or after one that failed.
        out_of_sequence: Counter,
        /// A response was repeated, early, or for nothing that was asked.
        unexpected_response: Counter,
        /// The packet belongs to another transport than its QP.
        wrong_transport: Counter,
        /// A datagram's Q_Key is not that of its QP.
        wrong_qkey: Counter,
        /// The packet is not of its QP's partition.
        wrong_pkey: Counter,
        /// No QP is attached to the packet's multicast group.
        no_group: Counter,
        /// A UC or UD message found no receive.
        no_receive: Counter,
        /// A UC or UD packet had to wait for a page, and too many were waiting.
        page_fault: Counter,
        /// A datagram is too long, or a UC message breaks a rule for which RC would send a NAK.
        invalid_request: Counter,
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
        /// Times that the whole device stopped.
        faults: Counter,
    }

    /// Doorbell pages, keys, CQs, SRQs, QPs and chunks of context memory.
    ObjectCounters {
        /// Those made by a command.
        created: Counter,
        /// Those destroyed by a command.
        destroyed: Counter,
    }
}

impl Counters {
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

impl Caches {
    /// Each cache, with its name.
    pub fn by_name(&self) -> [(&'static str, &CacheCounters); 6] {
        let Self { qp, cq, key, srq, translation, wqe } = self;
        [
            ("qp", qp),
            ("cq", cq),
            ("key", key),
            ("srq", srq),
            ("translation", translation),
            ("wqe", wqe),
        ]
    }
}

impl DmaCounters {
    /// Each purpose, with its name.
    pub fn by_purpose(&self) -> [(&'static str, &TransferCounters); 8] {
        Purpose::ALL.map(|purpose| (purpose.name(), self.of(purpose)))
    }

    #[inline(always)]
    pub(crate) fn of(&self, purpose: Purpose) -> &TransferCounters {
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
