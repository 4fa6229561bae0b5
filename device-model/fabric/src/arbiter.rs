//! Which HCA sends next, and from which class of QPs.

use vhca_hca::{Env, Hca, Quantum, Time, TxClass};

/// The most quanta of the latency class that each HCA gets in one pass, before the UARs are polled
/// again.
const LATENCY_ROUNDS: usize = 8;
/// After a small message the next is likely to come soon, so this many passes have short bulk
/// quanta.
const SHORT_PASSES: u8 = 64;

/// Some HCAs, and what takes their packets away: the whole network, or a section's routes.
pub(crate) trait Carrier {
    fn hca(&mut self, index: usize) -> &mut Hca;

    /// Takes the packets of a quantum of HCA `index`.
    fn send(&mut self, envs: &[Env], now: Time, index: usize, quantum: &Quantum<'_>);

    /// Gives a quantum on HCA `index`, and sends it. Returns false if no QP was waiting for one.
    #[inline(always)]
    fn give_quantum<'m>(
        &mut self,
        envs: &'m [Env],
        now: Time,
        index: usize,
        class: TxClass,
        quantum: &mut Quantum<'m>,
    ) -> bool {
        let hca = self.hca(index);
        let is_wanted = hca.wants(class);
        if is_wanted {
            hca.transmit(&envs[index], now, class, quantum);
            self.send(envs, now, index, quantum);
        }
        is_wanted
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Arbiter {
    short_passes: u8,
    /// Whether the adversary keeps every bulk quantum short.
    pub(crate) interleaves: bool,
}

impl Arbiter {
    /// Gives the quanta of the latency class, and then one bulk quantum on each HCA. So a small
    /// message and its answer wait for at most one bulk quantum of each HCA, and bulk traffic never
    /// starves.
    #[inline]
    pub(crate) fn give_quanta(&mut self, carrier: &mut impl Carrier, envs: &[Env], now: Time) {
        let mut quantum = Quantum::default();
        for _ in 0..LATENCY_ROUNDS {
            let mut any = false;
            let mut filled = false;
            for index in 0..envs.len() {
                // If an ACK used up the round, an HCA that is being sent a stream could never send
                // anything else.
                while carrier.give_quantum(envs, now, index, TxClass::Ack, &mut quantum) {
                    any = true;
                }
                if carrier.give_quantum(envs, now, index, TxClass::Latency, &mut quantum) {
                    any = true;
                    filled = filled || !quantum.has_room();
                    if quantum.is_small() {
                        self.short_passes = SHORT_PASSES;
                    }
                }
            }
            if !any || filled {
                break;
            }
        }
        if self.short_passes > 0 {
            self.short_passes -= 1;
            quantum.shorten();
        } else if self.interleaves {
            quantum.shorten();
        }
        for index in 0..envs.len() {
            carrier.give_quantum(envs, now, index, TxClass::Bulk, &mut quantum);
        }
    }
}
