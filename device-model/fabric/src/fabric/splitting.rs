//! Splitting a fabric into sections for several threads, and joining them again.

use vhca_hca::Time;

use super::Fabric;
use crate::{
    network::flows::{Flow, Volume},
    section::{self, Section},
};

impl Fabric {
    /// Returns the number of HCAs that have a guest in this process.
    pub fn hca_count(&self) -> usize {
        self.network.local.len()
    }

    /// Begins or ends metering the flows between the HCAs, which costs a little for each batch.
    pub fn meter(&mut self, is_on: bool) {
        self.network.flows = is_on.then(|| self.network.flows.take().unwrap_or_default());
        self.network.update_fast_path();
    }

    /// Returns the flows that have had traffic since the last call, and forgets the others.
    pub fn take_flows(&mut self) -> Vec<Flow> {
        let has_traffic = |_: &_, volume: &mut Volume| volume.batches > 0;
        self.network.flows.iter_mut().for_each(|flows| flows.retain(has_traffic));
        let taken = self.network.routed_flows();
        let volumes = self.network.flows.iter_mut().flat_map(|flows| flows.values_mut());
        volumes.for_each(|volume| *volume = Volume::default());
        taken
    }

    /// Whether nothing is on that needs the packets of all HCAs in one order, or that must act
    /// between any two passes.
    pub fn can_split(&self) -> bool {
        let network = &self.network;
        !(network.hooks_see_packets
            || network.is_iwarp()
            || network.dispersion.is_some()
            || network.pace.factor.is_some()
            || network.checks_hops()
            || !network.routers.is_empty()
            || network.delayed.next_due().is_some()
            || network.outside.needs_tending()
            || self.has_urgent_annotations)
    }

    /// Moves each HCA to the section that `assignment` names for it. The sections know the routes
    /// of the metered flows. The fabric must not be used until [`Fabric::join`], which is due at
    /// [`Fabric::next_own_deadline`] at the latest.
    pub fn split(&mut self, assignment: &[usize]) -> Vec<Section> {
        section::split(&mut self.network, &mut self.envs, assignment)
    }

    /// Takes all sections back, and delivers the packets that wait in them. That ends every lease.
    pub fn join(&mut self, now: Time, sections: Vec<Section>) {
        section::join(&mut self.network, &mut self.envs, now, sections);
    }
}
