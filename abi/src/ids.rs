// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Numbers and addresses that must not be mixed up.

use super::limits::FIRST_QP;

macro_rules! ids {
    ($($(#[doc = $doc:literal])+ $name:ident($type:ty);)+) => {$(
        plain! {
            $(#[doc = $doc])+
            #[derive(Hash)]
            #[repr(transparent)]
            pub struct $name(pub $type);
        }
    )+};
}

ids! {
    /// A queue pair, as packets name it.
    QpNumber(u32);
    /// A completion queue.
    CqNumber(u32);
    /// A shared receive queue.
    SrqNumber(u32);
    /// An RNIC's listener. The device chooses the number.
    ListenerNumber(u32);
    /// An RNIC's connection. The device chooses the number, and does not soon use it again.
    ConnectionNumber(u32);
    /// An XRC domain. The driver chooses the number; the device only compares it.
    XrcDomain(u32);
    /// What a datagram must carry to be taken by a QP.
    QKey(u32);
    /// A protection domain. The driver chooses the number; the device only compares it.
    PdNumber(u32);
    /// A UAR: a page of the doorbell BAR.
    UarIndex(u32);
    /// An lkey or an rkey: an index into the mkey table, above 8 bits that tell its uses apart.
    Mkey(u32);
    /// A local identifier: a port's address within its subnet.
    Lid(u16);
    /// An Ethernet address.
    Mac([u8; 6]);
    /// An address on the PCI bus.
    DmaAddress(u64);
    /// A packet sequence number. It has 24 bits and wraps, so it has distances but no order.
    Psn(u32);
}

impl QpNumber {
    /// The destination of every multicast packet.
    pub const MULTICAST: Self = Self(0xff_ffff);

    /// The number in commands, doorbells and CQEs of what packets call QP0 or QP1 of `port`.
    pub const fn special(port: u8, on_wire: u32) -> Self {
        Self(2 * (port as u32).saturating_sub(1) + on_wire)
    }

    /// If this is QP0 or QP1 of a port, that port.
    #[inline]
    pub const fn special_port(self) -> Option<u8> {
        if self.0 < FIRST_QP {
            Some(self.0 as u8 / 2 + 1)
        } else {
            None
        }
    }

    /// What packets call this QP.
    #[inline]
    pub const fn on_wire(self) -> Self {
        if self.0 < FIRST_QP {
            Self(self.0 % 2)
        } else {
            self
        }
    }
}

impl Lid {
    /// Any port takes a subnet management packet with this LID.
    pub const PERMISSIVE: Self = Self(0xffff);
    /// The lowest LID of a multicast group.
    pub const FIRST_MULTICAST: Self = Self(0xc000);

    /// Whether the LID names a multicast group.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::FIRST_MULTICAST.0 && self.0 != Self::PERMISSIVE.0
    }
}

impl Mac {
    /// Whether the address names a group, or everybody.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl core::fmt::Display for Mac {
    fn fmt(&self, to: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(to, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl SrqNumber {
    /// No SRQ.
    pub const NONE: Self = Self(0);
}

impl XrcDomain {
    /// No domain.
    pub const NONE: Self = Self(0);
}

impl QKey {
    /// Whether a WQE with this Q_Key sends its QP's own in its place. Such Q_Keys are privileged.
    #[inline]
    pub const fn is_controlled(self) -> bool {
        self.0 >> 31 != 0
    }
}

impl Mkey {
    /// The mkey for entry `index` of the mkey table.
    pub const fn new(index: u32, variant: u8) -> Self {
        Self((index << 8) | variant as u32)
    }

    /// The mkey's entry in the mkey table.
    #[inline]
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The mkey of the same entry with the next variant, as `ibv_inc_rkey` gives it.
    pub const fn next(self) -> Self {
        Self::new(self.index(), (self.0 as u8).wrapping_add(1))
    }
}

impl DmaAddress {
    /// The address `bytes` further on.
    #[inline]
    pub const fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Psn {
    /// The highest PSN.
    pub const MAX: u32 = 0xff_ffff;

    /// The PSN `packets` later.
    #[inline]
    pub const fn plus(self, packets: u32) -> Self {
        Self(self.0.wrapping_add(packets) & Self::MAX)
    }

    /// The PSN before this one.
    #[inline]
    pub const fn previous(self) -> Self {
        self.plus(Self::MAX)
    }

    /// How many packets lead from `earlier` to this one.
    #[inline]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MAX
    }

    /// Whether this lies in the half of the number space that ends just before `other`.
    #[inline]
    pub const fn is_before(self, other: Self) -> bool {
        self.since(other) > Self::MAX / 2
    }
}

#[cfg(test)]
mod tests {
    use super::Psn;

    #[test]
    fn psns_compare_across_the_wrap() {
        let last = Psn(Psn::MAX);
        assert_eq!(last.plus(3), Psn(2));
        assert_eq!(Psn(0).previous(), last);
        assert_eq!(Psn(2).since(last), 3);
        assert!(last.is_before(Psn(0)));
        assert!(!Psn(0).is_before(last));
        assert!(!last.is_before(last));
        assert!(last.is_before(last.plus(1 << 23)));
        assert!(!last.is_before(last.plus((1 << 23) + 1)));
    }
}
