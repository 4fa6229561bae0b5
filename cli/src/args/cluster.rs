//! The options that describe a fabric and its nodes.

use std::{path::PathBuf, str::FromStr, time::Duration};

use clap::{
    Args, ValueEnum,
    builder::{ArgPredicate, PossibleValuesParser},
    value_parser,
};
use vhca_abi::command::LinkLayer;
use vhca_fabric::{Addressing, Dispersion};
use vhca_hca::{CacheSize, identity};
use vhca_server::Threads;

use super::{
    Forward, ProjectOptions,
    tools::{GuestOptions, ProbeOptions},
    values::*,
};
use crate::{exit::BadOption, host::accel::Accel};

/// The management network has addresses for this many nodes.
const MAX_NODES: u8 = 128;

/// The HCAs that get a VM.
#[derive(Clone)]
pub(crate) enum NodeChoice {
    Count(u8),
    Names(Vec<String>),
}

impl FromStr for NodeChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            let count = text.parse().ok().filter(|count| (1..=MAX_NODES).contains(count));
            return count.map(Self::Count).ok_or(format!("{text} is not in 1..={MAX_NODES}"));
        }
        Ok(Self::Names(text.split(',').map(|name| name.trim().into()).collect()))
    }
}

#[derive(Args, Clone, Default)]
pub(crate) struct FabricOptions {
    /// The number of nodes, or the topology's HCAs or hosts that get one [default: the topology's, or 1]
    #[arg(long, value_name = "N|NAME,...")]
    pub(crate) nodes: Option<NodeChoice>,
    /// A topology in TOML, a dump of ibnetdiscover's or ibsim's, or pair, star, fat-tree, cluster, ring, two-subnets or three-hosts [default: one switch]
    #[arg(long, value_name = "FILE")]
    pub(crate) topology: Option<PathBuf>,
    /// Make each link carry its rate times FACTOR, such as 0.001, with buffers, credits and virtual lanes
    #[arg(long, value_name = "FACTOR", conflicts_with = "dispersion", value_parser = parse_pace)]
    pub(crate) pace: Option<f64>,
    /// Which of the topology's hosts this is [default: the one whose address is this machine's]
    #[arg(long, value_name = "NAME", requires = "topology")]
    pub(crate) host: Option<String>,
    /// Join the Ethernet to this TAP device of the host's. Makes roce the default --link
    #[arg(long, value_name = "TAP")]
    pub(crate) uplink: Option<String>,
    /// The hosts' key file, in place of the user's.
    #[arg(skip)]
    pub(crate) key_file: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Link {
    /// InfiniBand
    Ib,
    /// RoCEv2, on Ethernet
    Roce,
    /// iWARP, on TCP on Ethernet
    Iwarp,
}

impl Link {
    pub(crate) const ON_ETHERNET: &[Self] = &[Self::Roce, Self::Iwarp];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ib => "ib",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
        }
    }
}

#[derive(Args, Clone)]
pub(crate) struct DeviceOptions {
    /// The link layer of the ports [default: ib]
    #[arg(long)]
    pub(crate) link: Option<Link>,
    /// Have the switches spread RC and XRC packets over equal paths
    #[arg(long, value_name = "POLICY", value_parser = dispersion_parser())]
    pub(crate) dispersion: Option<Dispersion>,
    /// Keep the device's counters in FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) stats: Option<PathBuf>,
    /// Take the caches and limits of a card: cx3, cib, cx5, cx6, cx7, or a profile file. Nothing is slowed down [default: that of --identity]
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<PathBuf>,
    /// Show a card's ids, firmware, names, link speed and GID table to the guests
    #[arg(long, value_name = "CARD", value_parser = PossibleValuesParser::new(identity::CARDS.map(|(name, _)| name)))]
    pub(crate) identity: Option<String>,
    /// The entries in each of an HCA's caches: a power of two [default: the profile's, or 4096]
    #[arg(long, value_name = "ENTRIES")]
    pub(crate) context_cache: Option<CacheSize>,
    /// Send a lost packet again after at most TIME, such as 10ms, even if its QP asks for longer
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) max_ack_timeout: Option<Duration>,
    /// The most threads that run the HCAs: a number, `auto` for the free cores, or `each` for one per HCA
    #[arg(long, value_name = "N", env = "VHCA_THREADS", default_value = "auto")]
    pub(crate) threads: Threads,
    #[command(flatten)]
    pub(crate) probes: ProbeOptions,
}

#[derive(Args, Clone)]
pub(crate) struct DeviceAndAccel {
    /// How QEMU runs the guests [default: kvm where it works, and otherwise tcg]
    #[arg(long, env = "VHCA_ACCEL")]
    pub(crate) accel: Option<Accel>,
    #[command(flatten)]
    pub(crate) device: DeviceOptions,
}

impl DeviceAndAccel {
    /// The defaults of these options.
    pub(crate) fn usual() -> Result<Self, clap::Error> {
        let matches =
            Self::augment_args(clap::Command::new("vhca")).try_get_matches_from(["vhca"])?;
        clap::FromArgMatches::from_arg_matches(&matches)
    }
}

#[derive(Args, Clone)]
pub(crate) struct ClusterOptions {
    /// The number of nodes, once `fabric` has been read. Until then, it holds the default.
    #[arg(skip = 1u8)]
    pub(crate) nodes: u8,
    #[command(flatten)]
    pub(crate) fabric: FabricOptions,
    /// Give these nodes stock Soft-RoCE, as rxe0, in place of the HCA. Implies --link roce
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_listed_node)]
    pub(crate) rxe_nodes: Vec<u8>,
    /// Give these nodes Linux's siw, as siw0, in place of the HCA. Implies --link iwarp
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_listed_node, conflicts_with = "rxe_nodes")]
    pub(crate) siw_nodes: Vec<u8>,
    /// Plug the nodes into a vfio-user server of yours, in place of vhca's device: a socket for each HCA
    #[arg(
        long,
        value_name = "SOCKET,...",
        value_delimiter = ',',
        conflicts_with_all = ["rxe_nodes", "siw_nodes", "link", "uplink", "host", "pace", "dispersion", "stats", "profile", "identity", "context_cache", "max_ack_timeout", "threads", "explain", "capture", "trace", "fault", "strict", "check", "check_ignore", "check_json", "adversarial"]
    )]
    pub(crate) server: Vec<PathBuf>,
    /// Who manages the subnet; with --driver, with --server or on Ethernet the default is none
    #[arg(
        long,
        default_value = "opensm",
        default_value_ifs([
            ("driver", ArgPredicate::IsPresent, "none"),
            ("server", ArgPredicate::IsPresent, "none"),
            ("link", "roce".into(), "none"),
            ("link", "iwarp".into(), "none"),
            ("siw_nodes", ArgPredicate::IsPresent, "none"),
            ("rxe_nodes", ArgPredicate::IsPresent, "none"),
            ("uplink", ArgPredicate::IsPresent, "none"),
        ])
    )]
    pub(crate) sm: SubnetManager,
    /// Give opensm this configuration, and the files that it names and that lie beside it
    #[arg(long, value_name = "FILE")]
    pub(crate) opensm_conf: Option<PathBuf>,
    /// Give opensm this partitions.conf
    #[arg(long, value_name = "FILE")]
    pub(crate) partitions: Option<PathBuf>,
    /// The vCPUs of each node
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    pub(crate) cpus: u8,
    /// The RAM of each node, such as 512M or 4G
    #[arg(long = "memory", default_value = "2G", value_name = "SIZE", value_parser = parse_memory)]
    pub(crate) memory_mib: u64,
    /// Shut down this long after the boot, such as 90s or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(crate) timeout: Option<Duration>,
    /// Run as an ordinary user of the guest, not as root
    #[arg(long)]
    pub(crate) user: bool,
    /// Let the guests reach the host's network
    #[arg(long)]
    pub(crate) host_network: bool,
    #[command(flatten)]
    pub(crate) project: ProjectOptions,
    /// Lead a TCP port of the host's loopback to a node's, such as 8080:node0:80. Can be repeated
    #[arg(long, value_name = "HOST_PORT:NODE:PORT")]
    pub(crate) forward: Vec<Forward>,
    #[command(flatten)]
    pub(crate) machine: DeviceAndAccel,
    #[command(flatten)]
    pub(crate) guest: GuestOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum SubnetManager {
    /// opensm runs on node0, and IPoIB is up before the command starts
    Opensm,
    /// The fabric gives out LIDs and routes, for the quickest boot
    None,
    /// The ports wait in INIT for a subnet manager that you start
    Manual,
}

impl DeviceOptions {
    pub(crate) fn link_layer(&self) -> LinkLayer {
        match self.link {
            None | Some(Link::Ib) => LinkLayer::INFINIBAND,
            Some(Link::Roce) => LinkLayer::ETHERNET,
            Some(Link::Iwarp) => LinkLayer::IWARP,
        }
    }

    /// Chooses the link. `implying` has options, whether each is given, and the links that it is for.
    pub(crate) fn settle_link(
        &mut self,
        sm: SubnetManager,
        implying: &[(&str, bool, &[Link])],
    ) -> Result<(), BadOption> {
        for &(option, _, links) in implying.iter().filter(|option| option.1) {
            self.link = self.link.or(links.first().copied());
            if let Some(link) = self.link.filter(|link| !links.contains(link)) {
                let names: Vec<_> = links.iter().map(|link| link.name()).collect();
                let (names, link) = (names.join(" or "), link.name());
                return Err(BadOption(format!("{option} is for --link {names}, not {link}")));
            }
        }
        if self.link_layer().is_ethernet() && sm != SubnetManager::None {
            let name = if self.link == Some(Link::Iwarp) { "iWARP" } else { "RoCE" };
            return Err(BadOption(format!(
                "--sm {} is for InfiniBand: {name} has no subnet manager",
                sm.name()
            )));
        }
        Ok(())
    }
}

impl SubnetManager {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Opensm => "opensm",
            Self::None => "none",
            Self::Manual => "manual",
        }
    }

    pub(crate) fn addressing(self) -> Addressing {
        if self == Self::None { Addressing::Preset } else { Addressing::Managed }
    }
}
