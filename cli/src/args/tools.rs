//! The options of the tools for developing and breaking things.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, builder::FalseyValueParser, value_parser};
use serde::{Deserialize, Serialize};
use tracing_subscriber::filter::LevelFilter;
use vhca_faults::Rule;
use vhca_hca::Awkwardness;

use super::{
    Name, NodeChoice,
    values::{parse_name, parse_number, parse_time},
};
use crate::exit::BadOption;

pub(super) const RULES: &str = "\
Packets:  drop=2%  duplicate=1%  delay=5%,by=1ms  reorder=5%  corrupt=1%[,crc=good]
          chosen by link=NAME[:PORT], from=HCA, to=HCA, qp=N, opcode=write
Links:    link-down=node1[,for=2s]  link-up=node1  partition=node1,from=node0
Cables:   symbol-errors=1e-9|100/s|1%,link=leaf0:3  train-down=leaf0:3[,width=1X][,speed=QDR]
Traffic:  traffic=uniform|permutation|shift|incast, from HCAs with no VM, under --pace
          chosen by from=NAME, to=NAME, load=50%, sl=N, and by=N for shift
Nodes:    crash=node1[,for=5s]  pause=node1,for=5s
Devices:  fail-command[=CREATE_CQ]  hang-command  lose-interrupt  fail-dma[=wqe]  fatal  remove
Verbs:    fail-registration=ENOMEM  fail-qp=EIO  fail-request=REM_ACCESS_ERR  event=QP_FATAL
          chosen by hca=NAME
When:     at=TIME, for=TIME, after=N; and nth=N, every=N, count=N, chance=P%, seed=N, or
          for link-down, link-up, cables, traffic, nodes, fatal, remove and event: every=TIME, count=N";

#[derive(Args, Clone)]
pub(crate) struct ProbeOptions {
    /// Say why, for each verb and request that fails, and each QP that hangs or drops a message
    #[arg(long)]
    pub(crate) explain: bool,
    /// The level of the device model's log: error, warn, info (as --explain), or debug
    #[arg(long, env = "VHCA_LOG", default_value = "warn", value_name = "LEVEL")]
    pub(crate) log: LevelFilter,
    /// Write every packet to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pub(crate) capture: Option<PathBuf>,
    /// Write every step of the devices to FILE: for Perfetto if it ends with .json, or else as text. Can be repeated
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Vec<PathBuf>,
    /// Hold the driver to the hardware manual, and fail if it breaks a rule
    #[arg(long, env = "VHCA_STRICT", value_parser = FalseyValueParser::new())]
    pub(crate) strict: bool,
    /// A fault to inject once the boot is over, such as drop=2%; see `vhca fault --help`. Can be repeated
    #[arg(long, value_name = "RULE")]
    pub(crate) fault: Vec<Rule>,
    #[command(flatten)]
    pub(crate) diagnosis: DiagnosisOptions,
}

#[derive(Args, Clone)]
pub(crate) struct DiagnosisOptions {
    /// Report the bugs in verbs programs that a fast device hides, and fail if there are any
    #[arg(long)]
    pub(crate) check: bool,
    /// Turn these rules off: buffer-reused, mr-in-use, mr-stale, missing-fence, write-race or leak. Implies --check
    #[arg(long, value_name = "RULE,...", value_delimiter = ',')]
    pub(crate) check_ignore: Vec<vhca_diagnosis::Rule>,
    /// Write the reports to FILE too, as JSON. Implies --check
    #[arg(long, value_name = "FILE")]
    pub(crate) check_json: Option<PathBuf>,
    /// Be as awkward as the specification allows, in every way or in these: late-read, placement, completion, interleave, keys or capacity
    #[arg(long, value_name = "KIND,...", num_args = 0..=1, require_equals = true, value_delimiter = ',')]
    pub(crate) adversarial: Option<Vec<Awkwardness>>,
    /// The seed of the choices of --adversarial [default: a random one, which is printed]
    #[arg(long, value_name = "N", requires = "adversarial")]
    pub(crate) seed: Option<u64>,
}

impl DiagnosisOptions {
    /// After a space in place of `=`, the parser takes the kinds of `--adversarial` for the command.
    pub(crate) fn check_spelling(&self, command: &[OsString]) -> Result<(), BadOption> {
        let is_kinds = |word: &&str| word.split(',').all(|it| it.parse::<Awkwardness>().is_ok());
        match command.first().and_then(|word| word.to_str()).filter(is_kinds) {
            Some(kinds) if self.adversarial.as_ref().is_some_and(Vec::is_empty) => {
                Err(BadOption(format!("write --adversarial={kinds}, with no space")))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Args, Clone, Default, Serialize, Deserialize)]
pub(crate) struct GuestOptions {
    /// Build the kernel module in DIR, and load it in place of vhca's driver
    #[arg(long, value_name = "DIR")]
    pub(crate) driver: Option<PathBuf>,
    /// Boot the kernel that has been built in DIR
    #[arg(long, env = "VHCA_KERNEL", value_name = "DIR")]
    pub(crate) kernel: Option<PathBuf>,
    /// Put the HCAs behind QEMU's IOMMU
    #[arg(long, env = "VHCA_IOMMU", value_parser = FalseyValueParser::new())]
    pub(crate) iommu: bool,
    /// Let `vhca gdb` stop the nodes. COMMAND waits for the debugger
    #[arg(long)]
    pub(crate) gdb: bool,
}

#[derive(Args)]
pub(crate) struct TopOptions {
    #[command(flatten)]
    pub(crate) name: Name,
    /// The time between two views
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_time)]
    pub(crate) interval: Duration,
    /// End after this many views
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(crate) count: Option<u64>,
    /// Print each view as a line of JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct TopologyOptions {
    /// A topology in TOML, a dump of ibnetdiscover's or ibsim's, or the name of a built-in one
    pub(crate) file: Option<PathBuf>,
    /// Put nodes on the fabric, as `vhca run` does
    #[arg(long, value_name = "N|NAME,...", requires = "file")]
    pub(crate) nodes: Option<NodeChoice>,
    /// Print the fabric as TOML, in place of the summary
    #[arg(long, requires = "file", conflicts_with = "json")]
    pub(crate) toml: bool,
    /// Print the summary as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Draw the fabric, as SVG
    #[arg(long, value_name = "FILE")]
    pub(crate) plot: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) name: Name,
    /// How long to measure the running cluster's load
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_time, conflicts_with = "file")]
    pub(crate) interval: Duration,
}

#[derive(Args)]
pub(crate) struct FaultOptions {
    /// The rules to add
    #[arg(value_name = "RULE")]
    pub(crate) rules: Vec<Rule>,
    /// First remove the rule with this text, and repair what it has broken. Can be repeated
    #[arg(long, value_name = "RULE", conflicts_with = "clear")]
    pub(crate) remove: Vec<Rule>,
    /// First remove every rule, and repair all
    #[arg(long)]
    pub(crate) clear: bool,
    /// Then wait until the nodes that are down for a time are back
    #[arg(long)]
    pub(crate) wait: bool,
    /// Print the rules in force as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// The command `vhca` of a guest, which acts on that guest's own cluster
#[derive(Parser)]
#[command(name = "vhca", no_binary_name = true, bin_name = "vhca")]
pub(crate) enum GuestCommand {
    /// Make this cluster fail; with no rule, list those in force
    #[command(after_help = RULES)]
    Fault(FaultOptions),
}

#[derive(Args)]
pub(crate) struct InspectOptions {
    /// The cluster's name
    #[arg(long, global = true, env = super::CLUSTER_VARIABLE, default_value = super::USUAL_CLUSTER, value_parser = parse_name)]
    pub(crate) name: String,
    /// The HCA, such as node1 [default: the first; for errors, waits and breaches, all]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) hca: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Without a subject, the device and its ports are shown
    #[command(subcommand)]
    pub(crate) subject: Option<Subject>,
}

#[derive(Subcommand, Clone, Copy)]
pub(crate) enum Subject {
    /// Every QP, or one in full, or one of its WQEs
    #[command(visible_alias = "qps")]
    Qp {
        /// The QP's number
        #[arg(value_parser = parse_number)]
        number: Option<u32>,
        /// The WQE that begins at this line of the send queue
        #[arg(long, value_name = "LINE", requires = "number", value_parser = parse_number)]
        send: Option<u32>,
        /// The receive that was posted after this many others
        #[arg(long, value_name = "INDEX", requires = "number", conflicts_with = "send", value_parser = parse_number)]
        recv: Option<u32>,
    },
    /// Every CQ, or one, or one of its completions
    #[command(visible_alias = "cqs")]
    Cq(Queue),
    /// Every SRQ, or one, or one of its receives
    #[command(visible_alias = "srqs")]
    Srq(Queue),
    /// Every MR and MW, or one
    #[command(visible_aliases = ["regions", "mr"])]
    Region {
        /// The lkey or rkey
        #[arg(value_parser = parse_number)]
        key: Option<u32>,
    },
    /// Why the latest verbs, requests and commands failed
    Errors,
    /// What each QP of each process waits for
    Waits,
    /// What --check has reported
    Reports,
    /// What --strict has reported
    Breaches,
    /// The topology's other hosts
    Hosts,
    /// Every counter of the fabric, as --stats has them
    Counters,
}

#[derive(Args, Clone, Copy)]
pub(crate) struct Queue {
    /// The queue's number
    #[arg(value_parser = parse_number)]
    pub(crate) number: Option<u32>,
    /// The CQE or receive that came after this many others
    #[arg(long, value_name = "INDEX", requires = "number", value_parser = parse_number)]
    pub(crate) entry: Option<u32>,
}
