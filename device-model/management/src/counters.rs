//! A port's counters.

/// The counters that the PMA reports, and can reset. Each attribute shows the most that its field holds.
#[derive(Clone, Debug, Default)]
pub struct PortCounters {
    /// The words of 4 bytes sent on the link.
    pub sent_words: u64,
    /// The words received.
    pub received_words: u64,
    /// The packets sent.
    pub sent_packets: u64,
    /// The packets received.
    pub received_packets: u64,
    /// The multicast packets sent.
    pub sent_multicast: u64,
    /// The multicast packets received.
    pub received_multicast: u64,
    /// The packets that were discarded, since the port was not active or they had waited too long.
    /// On Ethernet also those longer than its MTU, or sent from an empty entry of its GID table.
    pub discards: u64,
    /// The packets received for which a switch or a router had no route.
    pub relay_errors: u64,
    /// The packets received with a wrong CRC.
    pub receive_errors: u64,
    /// The times that the link went down.
    pub link_downs: u64,
    /// The symbols that the link has spoiled, in packets or between them.
    pub symbol_errors: u64,
    /// The times that the link recovered from a burst of errors.
    pub link_recoveries: u64,
    /// The times that bad packets passed the threshold of PortInfo's LocalPhyErrors.
    pub integrity_errors: u64,
    /// The packets that a switch did not send, for their P_Key.
    pub send_constraint_errors: u64,
    /// The packets that a switch did not let in, for their P_Key.
    pub receive_constraint_errors: u64,
    /// The ticks in which the port had a packet to send, and sent none. In a tick, each physical lane can
    /// carry a byte.
    pub wait_ticks: u64,
    pub(crate) details: Details,
}

/// The counters of the optional attributes, which are reset apart from the sums above.
#[derive(Clone, Debug, Default)]
pub(crate) struct Details {
    pub(crate) physical_errors: u64,
    pub(crate) lid_mapping_errors: u64,
    pub(crate) inactive_discards: u64,
    pub(crate) lifetime_discards: u64,
    /// What resets have added to "all packets but multicast", for those sent and those received.
    pub(crate) unicast_offsets: [u64; 2],
}

impl PortCounters {
    /// Counts packets that the port's state has kept from passing.
    #[inline]
    pub fn count_inactive(&mut self, packets: u64) {
        self.discards += packets;
        self.details.inactive_discards += packets;
    }

    /// Counts packets that have no route.
    #[inline]
    pub fn count_unrouted(&mut self, packets: u64) {
        self.relay_errors += packets;
        self.details.lid_mapping_errors += packets;
    }

    /// Counts a packet that has outlived the head-of-queue lifetime.
    pub fn count_expired(&mut self) {
        self.discards += 1;
        self.details.lifetime_discards += 1;
    }

    /// Returns the unicast packets sent and received.
    pub(crate) fn unicast(&self) -> [u64; 2] {
        let [sent, received] = self.details.unicast_offsets;
        [
            self.sent_packets.wrapping_sub(self.sent_multicast).wrapping_add(sent),
            self.received_packets.wrapping_sub(self.received_multicast).wrapping_add(received),
        ]
    }

    pub(crate) fn set_unicast(&mut self, wanted: [u64; 2]) {
        self.details.unicast_offsets = [0; 2];
        let unshifted = self.unicast();
        self.details.unicast_offsets = [0, 1].map(|way| wanted[way].wrapping_sub(unshifted[way]));
    }

    /// Returns the counters of errors, by the names that `perfquery` gives them.
    pub fn errors(&self) -> [(&'static str, u64); 9] {
        [
            ("SymbolErrorCounter", self.symbol_errors),
            ("LinkErrorRecoveryCounter", self.link_recoveries),
            ("LinkDownedCounter", self.link_downs),
            ("PortRcvErrors", self.receive_errors),
            ("PortRcvSwitchRelayErrors", self.relay_errors),
            ("PortXmitDiscards", self.discards),
            ("PortXmitConstraintErrors", self.send_constraint_errors),
            ("PortRcvConstraintErrors", self.receive_constraint_errors),
            ("LocalLinkIntegrityErrors", self.integrity_errors),
        ]
    }
}
