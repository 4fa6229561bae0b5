//! Who sends to whom under a traffic rule.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use vhca_faults::{Pattern, RuleError, Traffic};
use wildmatch::WildMatch;

use crate::{
    network::Network,
    topology::{End, member::find},
};

/// The most receivers of one sender, each of which costs the SA a query.
pub(super) const MAX_RECEIVERS: usize = 16;

/// Each sender's port, with those of its receivers.
type Plan = Vec<(End, Vec<End>)>;

impl Network {
    /// Fails if the rule names what is not there, or would send nothing.
    pub(crate) fn plan_traffic(&self, traffic: &Traffic) -> Result<Plan, RuleError> {
        if self.pace.factor.is_none() {
            return Err(RuleError::new(
                "traffic",
                "it needs links with a speed; start the cluster with --pace",
            ));
        }
        let senders = self.find_ports(traffic.from.as_deref(), false)?;
        let mut receivers = self.find_ports(traffic.to.as_deref(), traffic.to.is_some())?;
        let mut random = Rng::with_seed(traffic.seed);
        let mut plan = Plan::new();
        for (subnet, senders) in senders {
            let Some(receivers) = receivers.get_mut(&subnet) else { continue };
            let shift = match traffic.pattern {
                Pattern::Uniform => None,
                Pattern::Shift(by) => Some(by.map_or(receivers.len() / 2, |by| by as usize)),
                Pattern::Permutation => {
                    random.shuffle(receivers);
                    Some(1)
                }
            };
            let places: HashMap<_, _> = receivers.iter().copied().zip(0..).collect();
            for (index, sender) in senders.into_iter().enumerate() {
                let mut own = match shift {
                    Some(by) => vec![
                        receivers[(places.get(&sender).unwrap_or(&index) + by) % receivers.len()],
                    ],
                    None => draw(receivers, &mut random),
                };
                own.retain(|&receiver| receiver != sender);
                own.truncate(MAX_RECEIVERS);
                plan.extend((!own.is_empty()).then_some((sender, own)));
            }
        }
        if plan.is_empty() {
            return Err(RuleError::new(
                "traffic",
                "no HCA without a VM would send to an HCA other than itself",
            ));
        }
        Ok(plan)
    }

    /// Returns by subnet the first linked port of each HCA that `wanted` names, or of all.
    fn find_ports(
        &self,
        wanted: Option<&str>,
        with_guests: bool,
    ) -> Result<BTreeMap<usize, Vec<End>>, RuleError> {
        let mut found = wanted.map(|name| find(&self.members, name)).unwrap_or_default();
        if found.is_empty() {
            let pattern = WildMatch::new(wanted.unwrap_or("*"));
            found = (0..self.members.len())
                .filter(|&it| pattern.matches(&self.members[it].name))
                .collect();
        }
        found.retain(|&it| {
            self.members[it].is_in_host() && (with_guests || self.members[it].node.is_none())
        });
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for (end, subnet) in found.into_iter().filter_map(|node| self.subnets.first_of(node)) {
            ports.entry(subnet).or_default().push(end);
        }
        match wanted.filter(|_| ports.is_empty()) {
            Some(name) if with_guests => {
                Err(RuleError::new(name, "no HCA with a link has this name"))
            }
            Some(name) => {
                Err(RuleError::new(name, "no HCA with a link and without a VM has this name"))
            }
            None => Ok(ports),
        }
    }
}

/// Returns one more of `ports` than a sender needs, since it may be among them itself.
fn draw(ports: &mut [End], random: &mut Rng) -> Vec<End> {
    let count = ports.len().min(MAX_RECEIVERS + 1);
    for index in 0..count {
        ports.swap(index, random.usize(index..ports.len()));
    }
    ports[..count].to_vec()
}
