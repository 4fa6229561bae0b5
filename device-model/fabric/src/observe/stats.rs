//! A snapshot of a fabric's counters, in the shape of the `--stats` file.

use serde::Serialize;
use vhca_hca::{Activity, Counters, Env, PcieHeaders, QpCounters, Traffic};

use crate::{
    hosts::HostStatus,
    network::{Cable, Network, outside::Dropped},
};

/// Every counter of a fabric.
#[derive(Clone, Debug, Serialize)]
pub struct Stats {
    /// The version of this format. Fields are added without changing it.
    pub version: u32,
    /// The HCAs that have a guest, in the topology's order.
    pub hcas: Vec<HcaStats>,
    /// The switches.
    pub switches: Vec<SwitchStats>,
    /// The other hosts.
    pub hosts: Vec<HostStatus>,
    /// The frames and datagrams lost on the way to or from other hosts and netdevs.
    pub dropped: Dropped,
}

/// One HCA's identity and counters.
#[derive(Clone, Debug, Serialize)]
pub struct HcaStats {
    /// The node GUID, in hexadecimal.
    pub guid: String,
    /// The first port's LID, which is zero on Ethernet.
    pub lid: u16,
    /// On Ethernet, its first port's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<String>,
    /// The HCA's name.
    pub name: String,
    /// The load on its links.
    pub links: Vec<LinkStats>,
    /// The HCA's counters.
    #[serde(flatten)]
    pub counters: Counters,
    /// The PCIe traffic that those counters come to.
    pub pcie: Traffic,
    /// The per-QP counters, if they are kept.
    pub qps: Vec<QpStats>,
}

/// What an HCA has done for the QPs that have had one number.
#[derive(Clone, Debug, Serialize)]
pub struct QpStats {
    /// The number.
    pub qp: u32,
    /// The doorbells, DMA and cache lookups.
    #[serde(flatten)]
    pub activity: Activity,
    /// The PCIe traffic that those come to.
    pub pcie: Traffic,
}

impl QpStats {
    fn all(env: &Env, headers: PcieHeaders) -> Vec<Self> {
        let of = |(&qp, activity): (&u32, &Activity)| Self {
            qp,
            activity: activity.clone(),
            pcie: headers.of_activity(activity),
        };
        env.with_observer(|all: &QpCounters| all.by_qp.iter().map(of).collect()).unwrap_or_default()
    }
}

/// One switch's identity and counters.
#[derive(Clone, Debug, Serialize)]
pub struct SwitchStats {
    /// The switch's name.
    pub name: String,
    /// The packets that it has passed on.
    pub forwarded: u64,
    /// The packets that it has dropped, since it had no port for their LID or they went in circles.
    pub no_route: u64,
    /// The load on its links.
    pub links: Vec<LinkStats>,
}

/// What one port has sent on its link.
#[derive(Clone, Debug, Serialize)]
pub struct LinkStats {
    /// The port.
    pub port: u8,
    /// The other end, as `name:port`.
    pub peer: String,
    /// The packets.
    pub packets: u64,
    /// The bytes, with headers and CRCs.
    pub bytes: u64,
}

impl Stats {
    pub(crate) fn new(network: &Network, envs: &[Env]) -> Self {
        let name = |node_index| network.node(node_index).name.clone();
        let links = |node_index: usize| {
            let links = network.links(node_index).map(|(port, peer)| {
                let Cable { packets, bytes, .. } =
                    network.nodes[node_index].cables[usize::from(port)];
                LinkStats { port, peer: network.name_of(peer), packets, bytes }
            });
            links.collect()
        };
        let hcas = network.local.iter().zip(&network.hcas).zip(envs);
        let hcas = hcas.map(|((&node_index, hca), env)| HcaStats {
            guid: format!("{:#018x}", network.node(node_index).guid),
            lid: if network.is_ethernet() { 0 } else { network.node(node_index).port(1).lid.0 },
            mac: network.is_ethernet().then(|| network.node(node_index).port(1).mac().to_string()),
            name: name(node_index),
            links: links(node_index),
            counters: env.counters().clone(),
            pcie: hca.config().pcie.of_hca(env.counters()),
            qps: QpStats::all(env, hca.config().pcie),
        });
        let switches = network.nodes.iter().enumerate().filter(|it| network.is_switch(it.0));
        let switches = switches.map(|(node_index, switch)| SwitchStats {
            name: name(node_index),
            forwarded: switch.forwarded,
            no_route: switch.no_route,
            links: links(node_index),
        });
        Self {
            version: 1,
            hcas: hcas.collect(),
            switches: switches.collect(),
            hosts: network.outside.hosts.statuses(),
            dropped: network.outside.dropped,
        }
    }
}
