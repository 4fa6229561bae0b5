//! A fabric's summary, as text and as JSON.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;
use vhca_fabric::{Role, Survey, SurveyedLink, SurveyedPort};

use super::{
    load::{Load, Loads},
    shape::{Shape, directions},
};
use crate::table::{rounded, table};

/// The text has this many rows of each list, and JSON has all.
const SHOWN_ROWS: usize = 12;

#[derive(Serialize)]
pub(super) struct Summary {
    hcas: usize,
    switches: usize,
    routers: usize,
    subnets: usize,
    links: usize,
    /// The number of links of each width and speed.
    rates: BTreeMap<String, usize>,
    /// The names of each node's HCAs.
    nodes: Vec<Vec<String>>,
    /// From the leaves up.
    tiers: Vec<Tier>,
    slow_links: Vec<SlowLink>,
    /// The HCAs and switches that have no link.
    unlinked: Vec<String>,
    #[serde(flatten)]
    activity: Option<Activity>,
}

#[derive(Clone, Default, Serialize)]
struct Tier {
    switches: usize,
    down_gbps: f64,
    up_gbps: f64,
    /// The greatest ratio of down to up, among the switches that have links up.
    oversubscription: Option<f64>,
}

#[derive(Serialize)]
struct SlowLink {
    ports: [String; 2],
    rate: String,
    usual_rate: String,
}

#[derive(Serialize)]
struct Activity {
    /// The Gb/s that all HCAs have received.
    delivered_gbps: f64,
    down_links: Vec<[String; 2]>,
    /// The ports with load or errors, from the busiest.
    ports: Vec<ActivePort>,
}

#[derive(Serialize)]
struct ActivePort {
    port: String,
    peer: String,
    #[serde(flatten)]
    load: Load,
    errors: BTreeMap<String, u64>,
}

pub(super) fn port_name(survey: &Survey, port: &SurveyedPort) -> String {
    format!("{}:{}", survey.nodes[port.node].name, port.number)
}

fn port_names(survey: &Survey, link: &SurveyedLink) -> [String; 2] {
    link.ports.each_ref().map(|port| port_name(survey, port))
}

impl Summary {
    pub(super) fn new(survey: &Survey, shape: &Shape, loads: Option<&Loads>) -> Self {
        let count =
            |roles: &[Role]| survey.nodes.iter().filter(|node| roles.contains(&node.role)).count();
        let mut rates = BTreeMap::new();
        survey.links.iter().for_each(|link| *rates.entry(link.rate.clone()).or_default() += 1);
        let mut guests = BTreeMap::<_, Vec<_>>::new();
        for node in &survey.nodes {
            node.guest
                .into_iter()
                .for_each(|guest| guests.entry(guest).or_default().push(node.name.clone()));
        }
        let slow_links = survey.links.iter().zip(&shape.better).filter_map(|(link, &better)| {
            let usual_rate = survey.links[better?].rate.clone();
            Some(SlowLink { ports: port_names(survey, link), rate: link.rate.clone(), usual_rate })
        });
        let linked: BTreeSet<_> = directions(survey).map(|(_, from, _)| from).collect();
        let unlinked = survey.nodes.iter().enumerate().filter(|(index, _)| !linked.contains(index));
        Self {
            hcas: count(&[Role::Hca, Role::Aggregator]),
            switches: count(&[Role::Switch]),
            routers: count(&[Role::Router]),
            subnets: survey.links.iter().map(|link| link.subnet + 1).max().unwrap_or(0),
            links: survey.links.len(),
            rates,
            nodes: guests.into_values().collect(),
            tiers: tiers(survey, shape),
            slow_links: slow_links.collect(),
            unlinked: unlinked.map(|(_, node)| node.name.clone()).collect(),
            activity: loads.map(|loads| Activity::new(survey, loads)),
        }
    }
}

/// Links within a tier, and those to routers, count neither as down nor as up.
fn tiers(survey: &Survey, shape: &Shape) -> Vec<Tier> {
    let mut by_switch = vec![Tier::default(); survey.nodes.len()];
    for (link, from, to) in directions(survey).filter(|(link, ..)| !link.is_down) {
        let [own, other] = [from, to].map(|node| shape.tiers[node]);
        if survey.nodes[to].role == Role::Hca || (other.is_some() && other < own) {
            by_switch[from].down_gbps += link.gbps;
        } else if other > own {
            by_switch[from].up_gbps += link.gbps;
        }
    }
    let mut tiers = vec![Tier::default(); shape.tiers.iter().flatten().copied().max().unwrap_or(0)];
    for (switch, number) in by_switch.iter().zip(&shape.tiers) {
        let Some(tier) = number.map(|number| &mut tiers[number - 1]) else { continue };
        tier.switches += 1;
        tier.down_gbps += switch.down_gbps;
        tier.up_gbps += switch.up_gbps;
        if switch.up_gbps > 0.0 {
            let worst = tier.oversubscription.get_or_insert(0.0);
            *worst = worst.max(switch.down_gbps / switch.up_gbps);
        }
    }
    tiers
}

impl Activity {
    fn new(survey: &Survey, loads: &Loads) -> Self {
        let mut delivered_gbps = 0.0;
        let mut ports = Vec::new();
        for (link, loads) in survey.links.iter().zip(&loads.0) {
            for (side, &load) in loads.iter().enumerate() {
                let (port, peer) = (&link.ports[side], &link.ports[1 - side]);
                if survey.nodes[peer.node].role == Role::Hca {
                    delivered_gbps += load.gbps;
                }
                if load.gbps > 0.0 || load.blocked > 0.0 || !port.errors.is_empty() {
                    let errors = port.errors.iter().cloned().collect();
                    ports.push(ActivePort {
                        port: port_name(survey, port),
                        peer: port_name(survey, peer),
                        load,
                        errors,
                    });
                }
            }
        }
        // Ports that are about as busy stay in the topology's order.
        ports.sort_by_key(|port| -(100.0 * port.load.load).round() as i64);
        let down = survey.links.iter().filter(|link| link.is_down);
        Self {
            delivered_gbps,
            down_links: down.map(|link| port_names(survey, link)).collect(),
            ports,
        }
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Writes a table after an empty line, unless it has no rows.
fn list<const N: usize>(
    formatter: &mut fmt::Formatter<'_>,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let mut rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let hidden = rows.len().saturating_sub(1 + SHOWN_ROWS);
    rows.truncate(1 + SHOWN_ROWS);
    if rows.len() > 1 {
        write!(formatter, "\n{}", table(&rows))?;
    }
    if hidden > 0 { writeln!(formatter, "and {hidden} more, which --json has") } else { Ok(()) }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routers =
            (self.routers > 0).then(|| format!(", {}", counted(self.routers, "router", "routers")));
        writeln!(
            formatter,
            "{}, {}{} and {}, in {}",
            counted(self.hcas, "HCA", "HCAs"),
            counted(self.switches, "switch", "switches"),
            routers.unwrap_or_default(),
            counted(self.links, "link", "links"),
            counted(self.subnets, "subnet", "subnets"),
        )?;
        let tiers = (1..).zip(&self.tiers).map(|(number, tier): (usize, _)| {
            let ratio = tier.oversubscription.map_or("-".into(), |ratio| format!("{ratio:.2}:1"));
            [
                number.to_string(),
                tier.switches.to_string(),
                format!("{:.0}", tier.down_gbps),
                format!("{:.0}", tier.up_gbps),
                ratio,
            ]
        });
        list(
            formatter,
            ["tier", "switches", "Gb/s down", "Gb/s up", "worst oversubscription"],
            tiers,
        )?;
        list(
            formatter,
            ["rate", "links"],
            self.rates.iter().map(|(rate, count)| [rate.clone(), count.to_string()]),
        )?;
        let slow = self
            .slow_links
            .iter()
            .map(|link| [link.ports.join(" - "), link.rate.clone(), link.usual_rate.clone()]);
        list(formatter, ["slow or narrow link", "is", "most are"], slow)?;
        list(formatter, ["with no link"], self.unlinked.iter().map(|name| [name.clone()]))?;
        let nodes = self
            .nodes
            .iter()
            .enumerate()
            .map(|(node, hcas)| [format!("node{node}"), hcas.join(", ")]);
        list(formatter, ["node", "HCAs"], nodes)?;
        self.activity.iter().try_for_each(|activity| activity.fmt(formatter))
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "\nThe HCAs receive {} Gb/s in all.", rounded(self.delivered_gbps))?;
        let row = |ActivePort { port, peer, load, .. }: &ActivePort| {
            [
                port.clone(),
                peer.clone(),
                format!("{:.1}", load.gbps),
                percent(load.load),
                percent(load.blocked),
            ]
        };
        let busy = self.ports.iter().filter(|port| port.load.gbps > 0.0);
        list(formatter, ["busiest port", "sends to", "Gb/s", "load", "blocked"], busy.map(row))?;
        let mut blocked: Vec<_> =
            self.ports.iter().filter(|port| port.load.blocked >= 0.01).collect();
        blocked.sort_by_key(|port| -(100.0 * port.load.blocked).round() as i64);
        list(
            formatter,
            ["blocked port", "sends to", "Gb/s", "load", "blocked"],
            blocked.into_iter().map(row),
        )?;
        let errors = self.ports.iter().flat_map(|it| {
            it.errors.iter().map(|(name, count)| {
                [it.port.clone(), it.peer.clone(), name.clone(), count.to_string()]
            })
        });
        list(formatter, ["port with errors", "linked to", "counter", "count"], errors)?;
        list(
            formatter,
            ["link that is down"],
            self.down_links.iter().map(|ports| [ports.join(" - ")]),
        )
    }
}
