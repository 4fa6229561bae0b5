//! A fabric in sections, each of which can run on a thread of its own.
//!
//! A section owns some HCAs and has only the data path: unicast packets on routes that are already
//! in use. Within a section a batch is delivered at once, and to another it goes through a queue.
//! For everything else the owner joins the sections again, which empties the queues.

pub(crate) mod assignment;
mod ports;
mod queue;
mod routes;
mod split;

/// `tests/port_queue.rs` compiles the queue with loom's types in place of these.
mod sync {
    pub(super) use std::{
        sync::{
            Mutex,
            atomic::{AtomicU8, Ordering},
        },
        thread::yield_now,
    };
}

use vhca_hca::{Env, Hca, PacketBatch, Time};

pub(crate) use self::split::{join, split};
use self::{
    ports::{Ingress, SLOTS},
    routes::Routes,
};
use crate::arbiter::Arbiter;

/// A queue gives no more in one pass once it has given this much.
const SMALL_BYTES: usize = 8 << 10;

/// Some of a fabric's HCAs. See [`Fabric::split`](crate::Fabric::split).
// Like the members, routes and ingresses, this changes in every pass. So none of them shares a pair
// of cache lines with another section's.
#[derive(Default)]
#[repr(align(128))]
pub struct Section {
    /// In the order of the members.
    envs: Vec<Env>,
    routes: Routes,
    ingresses: Vec<Ingress>,
    arbiter: Arbiter,
    needs_fabric: bool,
}

impl Section {
    /// The most sections of one fabric.
    pub const MOST: usize = u128::BITS as usize;

    /// Does a bounded amount of work, as [`Fabric::poll`](crate::Fabric::poll) does. `wake` is called
    /// with each other section that has got work by it.
    pub fn poll(
        &mut self,
        now: Time,
        mut interrupt: impl FnMut(usize, u32),
        mut wake: impl FnMut(usize),
    ) -> bool {
        let mut worked = self.receive(now);
        for (member, env) in self.routes.members.iter_mut().zip(&self.envs) {
            worked |= member.hca.poll_doorbells(env, now);
        }
        self.routes.take_credits();
        if self.hcas().any(Hca::has_work) {
            self.arbiter.give_quanta(&mut self.routes, &self.envs, now);
            worked = true;
        }
        while self.routes.to_wake != 0 {
            wake(self.routes.to_wake.trailing_zeros() as usize);
            self.routes.to_wake &= self.routes.to_wake - 1;
        }
        self.needs_fabric |= !self.routes.unrouted.is_empty();
        for (member, env) in self.routes.members.iter_mut().zip(&self.envs) {
            let hca = &mut member.hca;
            hca.finish_pass(env, now);
            match hca.take_interrupts(env) {
                0 => {}
                vectors => interrupt(member.index, vectors),
            }
            // The answer for which a timer waits may be with a thread that has no core just now.
            self.needs_fabric |= hca.has_expired_timer(env, now)
                | env.error_log().has_entries()
                | hca.node().needs_fabric();
        }
        worked
    }

    /// Takes small batches and at most one large one from each queue, so that a stream delays the
    /// other routes by one quantum.
    fn receive(&mut self, now: Time) -> bool {
        let mut any = false;
        for ingress in &mut self.ingresses {
            let Ingress { member, port, peer, .. } = *ingress;
            let hca = &mut self.routes.members[member].hca;
            let mut bytes = 0;
            for _ in 0..SLOTS {
                let deliver = |batch: &PacketBatch<'_>| {
                    bytes += batch.wire_bytes();
                    hca.receive(&self.envs[member], now, port, batch);
                };
                if !ingress.receive(deliver) {
                    break;
                }
                self.routes.to_wake |= 1 << peer;
                any = true;
                if bytes > SMALL_BYTES {
                    break;
                }
            }
        }
        any
    }

    /// Whether the sections must be joined before this one can go on.
    pub fn needs_fabric(&self) -> bool {
        self.needs_fabric
    }

    /// Whether the next pass has work even if nothing more arrives. A pass leaves a batch in its queue
    /// while the sender recalls its lease, and no wake follows that.
    pub fn has_work(&self) -> bool {
        self.hcas().any(Hca::has_work) || self.ingresses.iter().any(Ingress::has_batch)
    }

    /// Whether a doorbell could ring without a register write to announce it.
    pub fn is_polling(&self) -> bool {
        self.hcas().any(Hca::is_polling)
    }

    /// Returns when a timer next needs a pass.
    pub fn next_deadline(&self) -> Option<Time> {
        self.hcas().filter_map(Hca::next_deadline).min()
    }

    /// Returns when a doorbell has rung or a batch has come, or after `looks` looks for either.
    pub fn watch_doorbells(&self, looks: usize) {
        (0..looks).any(|_| {
            self.hcas().zip(&self.envs).any(|(hca, env)| hca.has_doorbell(env))
                || self.ingresses.iter().any(Ingress::has_batch)
        });
    }

    fn hcas(&self) -> impl Iterator<Item = &Hca> {
        self.routes.members.iter().map(|member| &member.hca)
    }
}
