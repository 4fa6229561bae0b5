//! What becomes of the packets that an HCA sends in its turn.

use vhca_abi::ids::QpNumber;
use vhca_hca::{Burst, Bus, Time, Train, Turn};

use crate::{
    forwarding::{Load, ends_at},
    network::{End, Network, Place},
    screening::Sender,
};

impl Network {
    /// Gives a turn on HCA `index`, and delivers it. Returns false if no QP was waiting for one.
    #[inline(always)]
    pub(crate) fn give_turn<'m>(
        &mut self,
        buses: &'m [Bus],
        now: Time,
        (index, turn): (usize, Turn),
        burst: &mut Burst<'m>,
    ) -> bool {
        let is_wanted = self.hcas[index].wants(turn);
        if is_wanted {
            self.hcas[index].transmit(&buses[index], now, turn, burst);
            self.send(buses, now, index, burst);
        }
        is_wanted
    }

    /// Takes the packets of a turn of HCA `index` to where they are going.
    #[inline(never)]
    fn send(&mut self, buses: &[Bus], now: Time, index: usize, burst: &Burst<'_>) {
        let from = End { station: self.hosted[index], port: burst.port };
        if let Some(policy) = self.dispersion {
            return self.disperse(buses, now, from, burst, policy);
        }
        for train in burst.trains() {
            if self.has_egress_hooks {
                self.carry_hooked(buses, now, (from, burst.qp), train);
            } else {
                self.carry(buses, now, from, &train);
            }
        }
    }

    #[inline(never)]
    pub(crate) fn carry_hooked(
        &mut self,
        buses: &[Bus],
        now: Time,
        (from, qp): (End, QpNumber),
        train: Train<'_>,
    ) {
        self.pass_egress(from, train, &mut |network, train| {
            if !network.is_screened {
                return network.carry(buses, now, from, &train);
            }
            for packet in train.split() {
                if network.screen(buses, now, Sender { from, qp, frame: None }, &packet) {
                    network.carry(buses, now, from, &packet);
                }
            }
        });
    }

    /// Takes packets that an HCA sends to every port that they are for.
    #[inline(always)]
    pub(crate) fn carry(&mut self, buses: &[Bus], now: Time, from: End, train: &Train<'_>) {
        let load = Load::of(train);
        if load.lid.is_multicast() {
            self.carry_to_many(buses, now, from, train);
        } else if let Some(to) = self.route(from, load) {
            self.finish(buses, now, [from, to], train);
        }
    }

    #[cold]
    fn carry_to_many(&mut self, buses: &[Bus], now: Time, from: End, train: &Train<'_>) {
        if self.is_ethernet() {
            return self.broadcast(buses, now, from, train);
        }
        let first = self.cross(from, Load::of(train));
        for to in [from].into_iter().chain(self.flood(first, Load::of(train))) {
            self.deliver(buses, now, [from, to], train);
        }
    }

    /// Takes packets on that have come from another host, over the link from `far` to `at`.
    pub(crate) fn carry_on(
        &mut self,
        buses: &[Bus],
        now: Time,
        [far, at]: [End; 2],
        train: &Train<'_>,
    ) {
        let load = Load::of(train);
        if !self.admit(at, load) {
            return;
        }
        if load.lid.is_multicast() {
            for to in self.flood(Some(at), load) {
                self.deliver(buses, now, [far, to], train);
            }
        } else if ends_at(self.node(at.station), load) {
            self.finish(buses, now, [far, at], train);
        } else if let Some(to) = self.way_out(at, load).and_then(|exit| self.route(exit, load)) {
            self.finish(buses, now, [far, to], train);
        }
    }

    /// Hands unicast packets to the port at the end of their route, or to its agents.
    #[inline(always)]
    fn finish(&mut self, buses: &[Bus], now: Time, [from, to]: [End; 2], train: &Train<'_>) {
        if train.first().bth.destination.0 > 1 || self.is_ethernet() {
            return self.deliver(buses, now, [from, to], train);
        }
        for packet in train.packets() {
            self.manage(buses, now, to, train.headers(packet), train.payload(packet));
        }
    }

    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        buses: &[Bus],
        now: Time,
        [from, to]: [End; 2],
        train: &Train<'_>,
    ) {
        match self.stations[to.station].place {
            Place::Hosted(index) => self.hcas[index].receive(&buses[index], now, to.port, train),
            Place::Away(_, trunk) => self.send_away(now, [from, to], trunk, train),
            Place::Alone(_) if self.is_ethernet() => self.send_frames(now, from, train),
            Place::Alone(_) => {}
        }
    }
}
