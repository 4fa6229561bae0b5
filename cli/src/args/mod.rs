//! The command line. Scripts depend on these spellings.

mod cluster;
mod measure;
mod project;
pub(crate) mod tools;
mod values;

use std::{ffi::OsString, path::PathBuf};

use clap::{
    Args, Parser, Subcommand, ValueEnum,
    builder::{PossibleValuesParser, TypedValueParser},
};
use tracing_subscriber::filter::LevelFilter;

pub(crate) use self::{cluster::*, measure::*, project::*};
use self::{
    tools::{FaultOptions, InspectOptions, TopOptions, TopologyOptions},
    values::*,
};
use crate::{exit::BadOption, host::accel::Accel};

const CLUSTER_VARIABLE: &str = "VHCA_CLUSTER";
/// The variable by which `vhca setup` hands a URL with a password to itself.
pub(crate) const IMPORT_VARIABLE: &str = "VHCA_IMPORT";
const USUAL_CLUSTER: &str = "default";

/// A virtual InfiniBand adapter for QEMU
#[derive(Parser)]
#[command(
    name = "vhca",
    version,
    after_help = "Set-up is kept in $VHCA_CACHE, or else in vhca under $XDG_CACHE_HOME or ~/.cache."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// If the set-up needs host packages, install them with sudo without asking
    #[arg(long, global = true, display_order = 900)]
    pub(crate) yes: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Set up if needed, boot two nodes, run perftest and print a table
    Demo(DeviceAndAccel),
    /// Boot, run COMMAND on node0 in this directory, and shut down
    #[command(
        after_help = "The exit status is COMMAND's, 122 if that is 0 and --check has made a report, 123 after a report of --strict, 124 after a time-out, or 125 if vhca itself fails."
    )]
    Run {
        #[command(flatten)]
        cluster: ClusterOptions,
        /// Let `vhca exec`, `inspect`, `fault` and the like find the cluster under this name
        #[arg(long, value_parser = parse_name)]
        name: Option<String>,
        /// At the end, say what would limit COMMAND on each CARD, and what to change [default: the profile, or cx6]
        #[arg(long, conflicts_with = "server", value_name = "CARD,...", num_args = 0..=1, require_equals = true, value_delimiter = ',')]
        advise: Option<Vec<PathBuf>>,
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
        /// Be the daemon that keeps the cluster
        #[arg(long, env = "VHCA_KEEPER", hide = true)]
        keeper: bool,
    },
    /// Open a shell, or run a command, on a node of the running cluster
    Ssh(SshOptions),
    /// Run COMMAND on one node of the running cluster, or on all
    #[command(
        after_help = "The exit status is COMMAND's. On all nodes it is the first that is not 0."
    )]
    Exec {
        #[command(flatten)]
        name: Name,
        /// The node, by name or number. With `all`, each line of output names its node [default: the first]
        #[arg(long, value_name = "NODE|all", value_parser = parse_nodes)]
        node: Option<Nodes>,
        /// The program and its arguments, which arrive exactly as given
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// List the running clusters
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the console of a node of the running cluster
    Logs {
        #[command(flatten)]
        name: Name,
        /// The node, by name or number [default: the first]
        #[arg(value_parser = parse_logged_node)]
        node: Option<u8>,
        /// Go on until the cluster ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Shut the running cluster down
    Down(Name),
    /// Show the running cluster's rates, cache hits and errors
    Top(TopOptions),
    /// Check, summarise, convert or draw a fabric; with no FILE, the running cluster's with its load and errors
    Topology(TopologyOptions),
    /// Print what a device of the running cluster holds, or why something failed
    Inspect(InspectOptions),
    /// Make the running cluster fail; with no rule, list those in force
    #[command(after_help = tools::RULES)]
    Fault {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        options: FaultOptions,
    },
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
        #[command(flatten)]
        project: ProjectOptions,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run the device model alone, and print the arguments for your own QEMU
    Serve(ServeOptions),
    /// Write the driver, the provider and their installer to a folder, for your own guest
    Bundle {
        /// A new or empty folder
        folder: PathBuf,
    },
    /// Build the provider for the rdma-core of a container image, or of any root file system
    Provider {
        /// The root file system, unpacked
        root: PathBuf,
        /// Where to write the files, as they lie below / [default: ROOT]
        folder: Option<PathBuf>,
        /// The source of that rdma-core, as an archive or a folder [default: vhca fetches it]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
    },
    /// Install and build what the guests need; other commands do this by themselves
    Setup(SetupOptions),
    /// Say what is installed, what is missing, and which accelerator will be used
    Doctor {
        /// The accelerator that you mean to ask for
        #[arg(long, env = "VHCA_ACCEL")]
        accel: Option<Accel>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete everything that set-up made
    Clean,
    /// Measure vhca, natively and in a guest, beside Soft-RoCE and the host's own limits
    #[command(after_help = "Run it with nothing else on the machine.")]
    Bench(BenchOptions),
    /// Time a program on a model of a real card, with no VM or set-up
    Experiment(ExperimentOptions),
    /// Fit a profile to a real card, or show what perftest would measure on one
    #[command(subcommand)]
    Profile(ProfileCommand),
    /// Print the script with which a shell completes vhca's commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages, for a package
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// Be one of a node's file servers
    #[command(hide = true, subcommand)]
    ServeFiles(FileServer),
    /// Become PROGRAM, which then dies with PARENT
    #[command(hide = true)]
    Tether { parent: i32, program: OsString, arguments: Vec<OsString> },
}

/// Where `vhca exec` runs its command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nodes {
    One(u8),
    All,
}

#[derive(Args)]
pub(crate) struct SshOptions {
    #[command(flatten)]
    pub(crate) name: Name,
    /// The node, by name or number [default: the first]
    node: Option<OsString>,
    /// A command for the node's shell, as with ssh. Without NODE, put -- before it
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl SshOptions {
    /// The node, if one is named, and the command.
    pub(crate) fn split(&self) -> Result<(Option<u8>, Vec<OsString>), BadOption> {
        let Some(first) = &self.node else { return Ok((None, Vec::new())) };
        // The parser drops a `--` before the first word, and fills `node` all the same.
        let follows_dashes =
            std::env::args_os().rev().nth(self.command.len() + 1).is_some_and(|word| word == "--");
        let rest = &self.command[..];
        match parse_node(&first.to_string_lossy()) {
            Ok(node) => Ok((Some(node), rest.strip_prefix(&["--".into()]).unwrap_or(rest).into())),
            Err(_) if follows_dashes => Ok((None, [std::slice::from_ref(first), rest].concat())),
            Err(problem) => Err(BadOption(format!("`{}`: {problem}", first.display()))),
        }
    }
}

#[derive(Args)]
pub(crate) struct SetupOptions {
    /// The Debian mirror to install from, from now on [default: Debian's]
    #[arg(long, env = "VHCA_MIRROR", hide_env_values = true, value_name = "URL")]
    pub(crate) mirror: Option<String>,
    /// Also install these: mpi, storage, debug, images, driver, kernel, or any Debian package
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_package)]
    pub(crate) with: Vec<String>,
    /// Take the set-up from an archive of --export, which may be a URL
    #[arg(long, env = IMPORT_VARIABLE, hide_env = true, value_name = "FILE")]
    pub(crate) import: Option<OsString>,
    /// Write all that a run needs to one archive, for another machine
    #[arg(long, value_name = "FILE")]
    pub(crate) export: Option<PathBuf>,
    /// Move to the mirror's newest packages, unless the driver then fails to build or boot
    #[arg(long)]
    pub(crate) update: bool,
    /// Also check the driver and the provider with clippy
    #[arg(long)]
    pub(crate) lint: bool,
}

#[derive(Subcommand)]
pub(crate) enum FileServer {
    Root {
        root: PathBuf,
        boot: PathBuf,
        settings: PathBuf,
        /// The folder of `--root`
        #[arg(long)]
        own: Option<PathBuf>,
        #[arg(long)]
        hidden: Vec<PathBuf>,
    },
    Shared {
        #[command(flatten)]
        project: ProjectOptions,
        node: u8,
        owner: u32,
        folder: PathBuf,
        private: Vec<PathBuf>,
    },
}

impl Command {
    /// The level of the device model's log.
    pub(crate) fn log_level(&self) -> LevelFilter {
        let DeviceOptions { probes, .. } = match self {
            Self::Run { cluster, .. } | Self::Up { cluster, .. } => &cluster.machine.device,
            Self::Demo(machine) | Self::Bench(BenchOptions { machine, .. }) => &machine.device,
            Self::Serve(options) => &options.device,
            _ => return LevelFilter::WARN,
        };
        if probes.explain { probes.log.max(LevelFilter::INFO) } else { probes.log }
    }
}

#[derive(Args)]
pub(crate) struct ServeOptions {
    /// A vfio-user socket to create, one for each HCA
    #[arg(long, required_unless_present = "topology", num_args = 1.., value_name = "PATH")]
    pub(crate) socket: Vec<PathBuf>,
    /// A socket to create for QEMU's `stream` network devices. Makes roce the default --link
    #[arg(long, value_name = "PATH")]
    pub(crate) ethernet: Option<PathBuf>,
    /// The guest's RAM in the printed arguments, such as 512M or 4G
    #[arg(long = "memory", default_value = "2G", value_name = "SIZE", value_parser = parse_memory)]
    pub(crate) memory_mib: u64,
    /// Let `vhca top`, `inspect`, `fault` and `down` find the fabric under this name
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

#[derive(Args)]
pub(crate) struct Name {
    /// The cluster's name, to keep several running
    #[arg(long, env = CLUSTER_VARIABLE, default_value = USUAL_CLUSTER, value_parser = parse_name)]
    pub(crate) name: String,
}

impl Name {
    /// The name that the commands take if none is given.
    pub(crate) fn usual() -> String {
        let chosen = std::env::var(CLUSTER_VARIABLE).ok().and_then(|name| parse_name(&name).ok());
        chosen.unwrap_or(USUAL_CLUSTER.into())
    }
}
