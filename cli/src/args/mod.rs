//! The command line. Scripts depend on these spellings.

pub(crate) mod tools;
mod values;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{
    Args, Parser, Subcommand, ValueEnum,
    builder::{ArgPredicate, PossibleValuesParser, TypedValueParser},
    value_parser,
};
use tracing_subscriber::filter::LevelFilter;
use vhca_abi::command::LinkLayer;
use vhca_hca::CacheSize;
use vhca_server::{Addressing, Dispersion};
use vhca_sim::experiments;

use self::{
    tools::{FaultOptions, GuestOptions, InspectOptions, ProbeOptions, TopOptions},
    values::*,
};
use crate::{host::accel::Accel, profile::USUAL_CARD};

/// The management network has addresses for this many.
const MAX_NODES: i64 = 128;

/// A mistake in an option that the parser could not know of.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadOption(pub(crate) String);

/// A virtual InfiniBand adapter for QEMU
#[derive(Parser)]
#[command(
    name = "vhca",
    version,
    after_help = "Set-up is kept in $VHCA_CACHE, or else in ~/.cache/vhca."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// How much the device model says: error, warn, info (as --explain), or debug
    #[arg(
        long,
        global = true,
        env = "VHCA_LOG",
        default_value = "warn",
        value_name = "LEVEL",
        display_order = 100
    )]
    pub(crate) log: LevelFilter,
    /// Say why, for each request and command that fails
    #[arg(long, global = true, display_order = 99)]
    pub(crate) explain: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Set up if needed, boot two nodes, run perftest and print a table
    Demo(DeviceAndAccel),
    /// Boot, run COMMAND on node0 in this directory, and shut down
    #[command(
        after_help = "The exit status is COMMAND's, 123 after a report of --strict, 124 after a time-out, or 125 if vhca itself fails."
    )]
    Run {
        #[command(flatten)]
        cluster: ClusterOptions,
        /// Let `vhca top`, `inspect`, `fault` and `ssh` find the cluster under this name
        #[arg(long, value_parser = parse_name)]
        name: Option<String>,
        /// At the end, say what would limit COMMAND on the profile's card (or on cib), and what to change
        #[arg(long, conflicts_with = "server")]
        advise: bool,
        /// The program and its arguments, which arrive exactly as given
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Boot a cluster and keep it running
    Up {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        cluster: ClusterOptions,
        /// Be the process that keeps the cluster
        #[arg(long, env = "VHCA_KEEPER", hide = true)]
        keeper: bool,
    },
    /// Open a shell, or run a command, on a node of the running cluster
    Ssh {
        #[command(flatten)]
        name: Name,
        /// The node, by name or number [default: the first]
        #[arg(value_parser = parse_node)]
        node: Option<u8>,
        /// A command for the node's shell, as with ssh
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Shut the running cluster down
    Down(Name),
    /// Show the running cluster's rates, cache hits and errors
    Top(TopOptions),
    /// Print what a device of the running cluster holds, or why something failed
    Inspect(InspectOptions),
    /// Make the running cluster fail; with no rule, list those in force
    #[command(after_help = tools::RULES)]
    Fault(FaultOptions),
    /// Rebuild the driver and the provider, and swap them into the running cluster
    Reload {
        #[command(flatten)]
        name: Name,
        /// The checkout of vhca to build from [default: this directory if it is one]
        #[arg(long, env = "VHCA_SOURCE", value_name = "DIR")]
        source: Option<PathBuf>,
    },
    /// Stop a node of a cluster that was started with --gdb, in its driver
    Gdb {
        #[command(flatten)]
        name: Name,
        /// The node, by name or number [default: the first]
        #[arg(value_parser = parse_node)]
        node: Option<u8>,
        /// More arguments for gdb
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Run a compiler or make natively, in this directory, against the guest's libraries
    Build {
        /// Let COMMAND reach the host's network
        #[arg(long)]
        host_network: bool,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run the device model alone, and print the arguments for your own QEMU
    Serve(ServeOptions),
    /// Write the driver, the provider and their installer to a folder, for your own guest
    Bundle {
        /// The folder, which is made if need be
        folder: PathBuf,
    },
    /// Build the provider for the rdma-core of a container image, or of any root file system
    Provider {
        /// The root file system, unpacked
        root: PathBuf,
        /// Where to write the files, as they lie below / [default: ROOT]
        folder: Option<PathBuf>,
        /// The source of that rdma-core, as an archive or a folder [default: ROOT's apt fetches it]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
    },
    /// Install and build what the guests need; other commands do this by themselves
    Setup {
        /// The Debian mirror or snapshot to install from [default: mmdebstrap's choice]
        #[arg(long, env = "VHCA_MIRROR", value_name = "URL")]
        mirror: Option<String>,
        /// Also install these: mpi, storage, debug, kernel, or any Debian package
        #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_package)]
        with: Vec<String>,
        /// Also check the driver and the provider with clippy
        #[arg(long)]
        lint: bool,
    },
    /// Say what is installed, what is missing, and which accelerator will be used
    Doctor {
        /// The accelerator that you mean to ask for
        #[arg(long, env = "VHCA_ACCEL")]
        accel: Option<Accel>,
    },
    /// Delete everything that set-up made
    Clean,
    /// Measure vhca, natively and in a guest, beside Soft-RoCE and the host's own limits
    #[command(
        after_help = "Run it with nothing else on the machine. A missed target is not an error."
    )]
    Bench(BenchOptions),
    /// Time a program on a model of a real card, with no VM or set-up
    Experiment(ExperimentOptions),
    /// Print the script with which a shell completes vhca's commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages, for a package
    #[command(hide = true)]
    Man { folder: PathBuf },
}

#[derive(Args)]
pub(crate) struct ServeOptions {
    /// A vfio-user socket to create, one for each HCA
    #[arg(long, required_unless_present = "topology", num_args = 1.., value_name = "PATH")]
    pub(crate) socket: Vec<PathBuf>,
    /// A socket to create for QEMU's `stream` network devices. Implies --link roce
    #[arg(long, value_name = "PATH")]
    pub(crate) ethernet: Option<PathBuf>,
    /// The guest's RAM in the printed arguments, such as 512M or 4G
    #[arg(long = "memory", default_value = "2G", value_name = "SIZE", value_parser = parse_memory)]
    pub(crate) memory_mib: u64,
    /// Let `vhca top`, `inspect` and `fault` find the fabric under this name
    #[arg(long, value_parser = parse_name)]
    pub(crate) name: Option<String>,
    /// Who gives out the LIDs: the fabric (none), or a subnet manager of yours (manual)
    #[arg(long, default_value = "none", value_parser = PossibleValuesParser::new(["none", "manual"]).try_map(|name| SubnetManager::from_str(&name, false)))]
    pub(crate) sm: SubnetManager,
    #[command(flatten)]
    pub(crate) fabric: FabricOptions,
    #[command(flatten)]
    pub(crate) device: DeviceOptions,
}

#[derive(Args, Clone, Default)]
pub(crate) struct FabricOptions {
    /// A topology file, or pair, star, fat-tree or three-hosts. It says how many VMs there are [default: one switch]
    #[arg(long, value_name = "FILE")]
    pub(crate) topology: Option<PathBuf>,
    /// Which of the topology's hosts this is [default: the one whose address is this machine's]
    #[arg(long, value_name = "NAME", requires = "topology")]
    pub(crate) host: Option<String>,
    /// Join the Ethernet to this TAP device of the host's. Implies --link roce
    #[arg(long, value_name = "TAP")]
    pub(crate) uplink: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Link {
    /// InfiniBand
    Ib,
    /// RoCEv2, on Ethernet
    Roce,
}

#[derive(Args)]
pub(crate) struct ExperimentOptions {
    /// The experiment. Without one, all are listed with their settings
    #[arg(value_parser = PossibleValuesParser::new(experiments::ALL.map(|experiment| experiment.name)))]
    pub(crate) name: Option<String>,
    /// The card: cx3, cib, or a profile file
    #[arg(long, value_name = "NAME", default_value = USUAL_CARD)]
    pub(crate) profile: PathBuf,
    /// Fix one of the experiment's settings, such as cores=4, or a key of the profile, such as pcie.lanes=8
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment, requires = "name")]
    pub(crate) set: Vec<(String, String)>,
    /// Print JSON in place of the table
    #[arg(long, requires = "name")]
    pub(crate) json: bool,
    /// Also draw the figures in FILE, as SVG
    #[arg(long, value_name = "FILE", requires = "name")]
    pub(crate) plot: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct BenchOptions {
    /// Run one part. The native one needs no VM or set-up, and takes seconds
    #[arg(long, value_name = "PART")]
    pub(crate) only: Option<BenchPart>,
    /// Print JSON in place of the tables
    #[arg(long)]
    pub(crate) json: bool,
    /// Also draw the figures in FILE, as SVG
    #[arg(long, value_name = "FILE")]
    pub(crate) plot: Option<PathBuf>,
    /// Be the process whose instructions callgrind counts
    #[arg(long, hide = true)]
    pub(crate) counted: bool,
    #[command(flatten)]
    pub(crate) machine: DeviceAndAccel,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum BenchPart {
    /// The ring code on one core and the device on another
    Native,
    /// Stock perftest in a VM
    Guest,
    /// The same on RoCE, beside InfiniBand
    Roce,
    /// Two VMs with a link over UDP between them, beside iperf3
    Hosts,
}

#[derive(Args)]
pub(crate) struct Name {
    /// The cluster's name, to keep several running
    #[arg(long, env = "VHCA_CLUSTER", default_value = "default", value_parser = parse_name)]
    pub(crate) name: String,
}

#[derive(Args, Clone)]
pub(crate) struct DeviceOptions {
    /// What the ports are plugged into [default: ib]
    #[arg(long)]
    pub(crate) link: Option<Link>,
    /// Have the switches spread RC and XRC packets over equal paths
    #[arg(long, value_name = "POLICY", value_parser = dispersion_parser())]
    pub(crate) dispersion: Option<Dispersion>,
    /// Keep the device's counters in FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) stats: Option<PathBuf>,
    /// Take the caches and limits of a card: cx3, cib, or a profile file. Nothing is slowed down
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<PathBuf>,
    /// The entries in each of an HCA's caches: a power of two [default: the profile's, or 4096]
    #[arg(long, value_name = "ENTRIES")]
    pub(crate) context_cache: Option<CacheSize>,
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

#[derive(Args, Clone)]
pub(crate) struct ClusterOptions {
    /// The number of VMs, each with one HCA on one switch
    #[arg(long, default_value_t = 1, value_name = "N", conflicts_with = "topology", value_parser = value_parser!(u8).range(1..=MAX_NODES))]
    pub(crate) nodes: u8,
    #[command(flatten)]
    pub(crate) fabric: FabricOptions,
    /// Give these nodes stock Soft-RoCE, as rxe0, in place of the HCA. Implies --link roce
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_listed_node)]
    pub(crate) rxe_nodes: Vec<u8>,
    /// Plug the nodes into a vfio-user server of yours, in place of vhca's device: a socket for each HCA
    #[arg(
        long,
        value_name = "SOCKET,...",
        value_delimiter = ',',
        conflicts_with_all = ["rxe_nodes", "link", "uplink", "host", "dispersion", "stats", "profile", "context_cache", "capture", "trace", "fault", "strict"]
    )]
    pub(crate) server: Vec<PathBuf>,
    /// Who manages the subnet; with --driver, with --server or on RoCE the default is none
    #[arg(
        long,
        default_value = "opensm",
        default_value_ifs([
            ("driver", ArgPredicate::IsPresent, "none"),
            ("server", ArgPredicate::IsPresent, "none"),
            ("link", "roce".into(), "none"),
            ("rxe_nodes", ArgPredicate::IsPresent, "none"),
            ("uplink", ArgPredicate::IsPresent, "none"),
        ])
    )]
    pub(crate) sm: SubnetManager,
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
        if self.link == Some(Link::Roce) { LinkLayer::ETHERNET } else { LinkLayer::INFINIBAND }
    }

    /// Chooses RoCE if one of the `implying` options has been given.
    pub(crate) fn settle_link(
        &mut self,
        sm: SubnetManager,
        implying: [(&str, bool); 2],
    ) -> Result<(), BadOption> {
        if let Some((option, _)) = implying.iter().find(|option| option.1)
            && self.link.replace(Link::Roce) == Some(Link::Ib)
        {
            return Err(BadOption(format!("{option} is for --link roce, not ib")));
        }
        if self.link == Some(Link::Roce) && sm != SubnetManager::None {
            return Err(BadOption(format!(
                "--sm {} is for InfiniBand: RoCE has no subnet manager",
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
