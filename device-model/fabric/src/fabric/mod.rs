//! A fabric as its owner drives it: each pass polls the doorbells, and gives the QPs their quanta.

mod blame;
pub(crate) mod diagnostics;
pub(crate) mod fault_rules;
pub(crate) mod node_faults;
pub(crate) mod outside;
pub(crate) mod reports;
mod splitting;

use vhca_abi::ids::Lid;
use vhca_diagnosis::Diagnosis;
use vhca_hca::{Config, Env, Hca, Observer, Time};

use self::{fault_rules::FaultRules, node_faults::NodeControl, reports::Reports};
use crate::{
    arbiter::Arbiter,
    hooks::Tap,
    network::Network,
    observe::{stats::Stats, survey::Survey},
    topology::{Addressing, Topology},
};

/// HCAs, their environments, and the network between them.
pub struct Fabric {
    envs: Vec<Env>,
    network: Network,
    arbiter: Arbiter,
    fault_rules: FaultRules,
    node_control: Option<Box<dyn NodeControl>>,
    reports: Reports,
    diagnosis: Diagnosis,
    /// Whether annotations must be acted on before the WQEs that they come with.
    has_urgent_annotations: bool,
}

impl Fabric {
    /// A fabric whose HCAs with a guest are each plugged into what `env` makes. On Ethernet its
    /// addresses are always preset.
    pub fn new<E>(
        topology: &Topology,
        addressing: Addressing,
        config: Config,
        mut env: impl FnMut() -> Result<Env, E>,
    ) -> Result<Self, E> {
        let envs = topology.local_hcas().map(|_| env());
        let network = Network::new(topology, addressing, config);
        Ok(Self {
            diagnosis: Diagnosis::new(network.hcas.len()),
            has_urgent_annotations: false,
            envs: envs.collect::<Result<_, E>>()?,
            network,
            arbiter: Arbiter::default(),
            fault_rules: FaultRules::default(),
            node_control: None,
            reports: Reports::default(),
        })
    }

    /// Returns HCA `index`, which must exist, and its environment.
    pub fn slot(&mut self, index: usize) -> (&mut Hca, &mut Env) {
        (&mut self.network.hcas[index], &mut self.envs[index])
    }

    /// Returns the environments, in the order of their HCAs.
    pub fn envs(&mut self) -> &mut [Env] {
        &mut self.envs
    }

    /// The index of the HCA that has a port with `lid`.
    pub fn owner_of(&self, lid: Lid) -> Option<usize> {
        let mut nodes = self.network.hcas.iter().map(Hca::node);
        nodes.position(|node| (1..=node.port_count()).any(|port| node.port(port).has_lid(lid)))
    }

    /// Shows every packet to `tap` before the switch gets it.
    pub fn set_tap(&mut self, tap: Option<Box<dyn Tap>>) {
        self.network.tap = tap;
        self.network.update_fast_path();
    }

    /// Hands `observer` an [`Event::OnWire`](vhca_hca::Event) for every packet that any port sends.
    pub fn capture(&mut self, observer: impl Observer) {
        self.network.wire.attach(observer);
        self.network.update_fast_path();
    }

    /// Attaches the observer that `new` makes for each HCA's index. Packets then travel one by one,
    /// so that the events of all HCAs come in the order of cause and effect.
    pub fn trace<O: Observer>(&mut self, mut new: impl FnMut(usize) -> O) {
        for (index, env) in self.envs.iter_mut().enumerate() {
            env.attach(new(index));
        }
        self.network.is_traced = true;
        self.network.update_fast_path();
    }

    /// Does a bounded amount of work. Returns whether a doorbell had rung or a QP had a quantum.
    ///
    /// `interrupt` is called with each HCA's index, and a bit for each vector to raise.
    pub fn poll(&mut self, now: Time, mut interrupt: impl FnMut(usize, u32)) -> bool {
        let mut worked = false;
        self.run_due_rules(now);
        for (hca, env) in self.network.hcas.iter_mut().zip(&self.envs) {
            worked |= hca.poll_doorbells(env, now);
        }
        if self.has_urgent_annotations {
            self.collect_if_due(now);
        }
        while let Some(packet) = self.network.delayed.pop_due(now) {
            self.network.send_late(&self.envs, now, &packet);
            worked = true;
        }
        if self.network.pace.factor.is_some() {
            worked |= self.network.run_paced(&self.envs, now);
        } else if self.network.is_iwarp() {
            worked |= self.network.run_rnics(&self.envs, now);
        } else if self.has_work() {
            self.arbiter.give_quanta(&mut self.network, &self.envs, now);
            worked = true;
        }
        self.network.run_management(&self.envs, now);
        // Timers come after the traffic, so that a late pass does not time out a packet whose
        // answer it was about to deliver.
        let mut has_entries = false;
        for (index, (hca, env)) in self.network.hcas.iter_mut().zip(&self.envs).enumerate() {
            hca.expire_timers(env, now);
            hca.finish_pass(env, now);
            match hca.take_interrupts(env) {
                0 => {}
                vectors => interrupt(index, vectors),
            }
            has_entries |= env.error_log().has_entries();
        }
        if has_entries | self.network.losses.has_news() {
            self.collect_error_logs(now);
        }
        if self.network.outside.needs_tending() {
            self.network.tend_outside(now);
        }
        if !self.network.counted_rules.is_empty() {
            self.schedule_counted_rules(now);
        }
        worked
    }

    /// Looks at every polled UAR up to `looks` times. Returns whether a doorbell has rung.
    pub fn watch_doorbells(&self, looks: usize) -> bool {
        (0..looks).any(|_| self.hcas().any(|(hca, env)| hca.has_doorbell(env)))
    }

    /// Whether every doorbell during a nap would come with a kick.
    pub fn can_nap(&self) -> bool {
        self.hcas().all(|(hca, env)| hca.can_nap(env))
    }

    /// Asks software for kicks, or for no more. See [`Hca::set_napping`].
    pub fn set_napping(&self, is_napping: bool) {
        self.hcas().for_each(|(hca, env)| hca.set_napping(env, is_napping));
    }

    fn hcas(&self) -> impl Iterator<Item = (&Hca, &Env)> {
        self.network.hcas.iter().zip(&self.envs)
    }

    /// Whether the next pass has work even if no doorbell rings.
    pub fn has_work(&self) -> bool {
        self.network.hcas.iter().any(Hca::has_work)
    }

    /// Whether a doorbell could ring without a register write to announce it.
    pub fn is_polling(&self) -> bool {
        self.network.hcas.iter().any(Hca::is_polling)
    }

    /// Returns when an HCA's timer or the fabric itself next needs a pass.
    pub fn next_deadline(&self) -> Option<Time> {
        let hcas = self.network.hcas.iter().filter_map(Hca::next_deadline);
        hcas.chain(self.next_own_deadline()).min()
    }

    /// Returns when a delayed or paced packet, a fault rule, the checker or another host next needs a pass.
    pub fn next_own_deadline(&self) -> Option<Time> {
        let deadlines = [
            self.network.delayed.next_due(),
            self.network.delayed_segments.next_due(),
            self.fault_rules.next_due(),
            self.network.pace.next_deadline(),
            self.diagnosis.next_deadline(),
            self.network.outside.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// The nodes and links as they are now, with each port's load and errors.
    pub fn survey(&self) -> Survey {
        Survey::of_network(&self.network)
    }

    /// A copy of every counter.
    pub fn stats(&self) -> Stats {
        Stats::new(&self.network, &self.envs)
    }
}
