//! What the wiring says of a fabric: its tiers, and the links that are worse than their like.

use std::collections::{BTreeMap, BTreeSet};

use vhca_fabric::{Role, Survey, SurveyedLink, distances};

pub(super) struct Shape {
    /// By node: 1 for a leaf switch, and one more for each link up from there. Only switches have one.
    pub(super) tiers: Vec<Option<usize>>,
    /// By link: if it is narrower or slower than most of its kind, the index of one of those.
    pub(super) better: Vec<Option<usize>>,
}

/// Returns each link twice, with the node that it leaves and the node that it reaches.
pub(super) fn directions(survey: &Survey) -> impl Iterator<Item = (&SurveyedLink, usize, usize)> {
    survey.links.iter().flat_map(|link| {
        let [a, b] = link.ports.each_ref().map(|port| port.node);
        [(link, a, b), (link, b, a)]
    })
}

impl Shape {
    pub(super) fn of(survey: &Survey) -> Self {
        Self { tiers: tiers(survey), better: better_links(survey) }
    }
}

fn tiers(survey: &Survey) -> Vec<Option<usize>> {
    let is_switch = |node: usize| survey.nodes[node].role == Role::Switch;
    let mut hcas = vec![0; survey.nodes.len()];
    let mut neighbours = vec![Vec::new(); survey.nodes.len()];
    for (_, from, to) in directions(survey).filter(|&(_, from, _)| is_switch(from)) {
        hcas[from] += usize::from(survey.nodes[to].role == Role::Hca);
        neighbours[from].extend(is_switch(to).then_some(to));
    }
    // A spine often has a few hosts of its own, such as the managers'.
    let is_leaf = |&switch: &usize| {
        let to_fuller = neighbours[switch].iter().filter(|&&other| hcas[other] > 2 * hcas[switch]);
        let fuller: BTreeSet<_> = to_fuller.clone().collect();
        hcas[switch] > 0 && (fuller.len() < 2 || to_fuller.count() <= hcas[switch])
    };
    let distances = distances(&neighbours, (0..hcas.len()).filter(is_leaf));
    let tier = |(node, distance): (usize, Option<usize>)| {
        is_switch(node).then(|| distance.unwrap_or(0) + 1)
    };
    distances.into_iter().enumerate().map(tier).collect()
}

/// Links are of one kind if they join the same kinds of node.
fn better_links(survey: &Survey) -> Vec<Option<usize>> {
    let kind = |link: &SurveyedLink| {
        let mut roles = link.ports.each_ref().map(|port| survey.nodes[port.node].role as u8);
        roles.sort_unstable();
        roles
    };
    // By kind and rate: the count, and one of the links.
    let mut counts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (index, link) in survey.links.iter().enumerate() {
        counts.entry(kind(link)).or_default().entry(&link.rate).or_insert((0, index)).0 += 1;
    }
    let better = |link: &SurveyedLink| {
        let rank = |&&(count, index): &&(usize, usize)| (count, survey.links[index].gbps as u64);
        let &(_, index) = counts[&kind(link)].values().max_by_key(rank)?;
        (link.gbps < survey.links[index].gbps).then_some(index)
    };
    survey.links.iter().map(better).collect()
}
