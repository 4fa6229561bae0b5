//! The packets that reach a node with no guest: a router forwards them, and an HCA may have asked for one.

use vhca_hca::{Env, PacketBatch, Time};

use crate::{network::Network, topology::End};

impl Network {
    #[cold]
    pub(super) fn deliver_to_passive(
        &mut self,
        envs: &[Env],
        now: Time,
        [from, at]: [End; 2],
        batch: &PacketBatch<'_>,
    ) {
        let headers = batch.first();
        if self.is_in_transit(at, &headers) {
            let outer = self.losses.origin;
            self.losses.origin = outer.or(Some((from, headers.lrh.destination)));
            match self.pass_router(at, &headers, batch.count() as u64) {
                Ok((exit, route)) => {
                    batch.with_route(&route, |batch| self.leave_router(envs, now, exit, &batch))
                }
                Err(discard) => self.note_discard(from, &headers, discard),
            }
            self.losses.origin = outer;
        } else if headers.bth.destination.0 == 1 {
            let mad = batch.payload(&batch.packets()[0]).to_mad();
            mad.into_iter().for_each(|mad| _ = self.pace.traffic.take_answer(at, &mad));
        }
    }

    fn leave_router(&mut self, envs: &[Env], now: Time, exit: End, batch: &PacketBatch<'_>) {
        for packet in batch.packets() {
            self.record(
                exit,
                || batch.headers(packet).encode(&batch.payload(packet).to_vec()),
                None,
            );
        }
        self.forward(envs, now, exit, batch);
    }
}
