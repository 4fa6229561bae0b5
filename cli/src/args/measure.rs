//! The options of `vhca bench`, `vhca experiment` and `vhca profile`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum, builder::PossibleValuesParser};
use vhca_profile::SHIPPED;
use vhca_timing::experiments;

use super::{DeviceAndAccel, values::*};

#[derive(Args)]
pub(crate) struct ExperimentOptions {
    /// The experiment. Without one, all are listed with their settings
    #[arg(value_parser = PossibleValuesParser::new(experiments::ALL.map(|experiment| experiment.name)))]
    pub(crate) name: Option<String>,
    /// The card: cx3, cib, cx5, cx6, cx7, or a profile file
    #[arg(long, value_name = "NAME", default_value = "cib")]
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

#[derive(Subcommand)]
pub(crate) enum ProfileCommand {
    /// Make a profile from what perftest has printed on a real card, and show the error at each point
    Fit(FitOptions),
    /// Print what perftest would print on a card
    Perftest {
        /// The card: cx3, cib, cx5, cx6, cx7, or a profile file
        #[arg(value_name = "NAME")]
        profile: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct FitOptions {
    /// Files with the output of any of the ib_*_lat and ib_*_bw tests, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// The built-in profile that gives the limits, and whatever the tests do not show [default: the nearest]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(SHIPPED.map(|(name, _)| name)))]
    pub(crate) base: Option<String>,
    /// Write the profile to FILE [default: standard output, with the errors on standard error]
    #[arg(long, short, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct BenchOptions {
    /// Run one part. The native part needs no VM or set-up, and takes seconds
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
    /// The queue layer on one core and the device on another
    Native,
    /// The device on two threads, with no VM
    Threads,
    /// Stock perftest in a guest
    Guest,
    /// Latency after a pause, with events, and between two nodes
    Programs,
    /// Stock perftest on RoCE, beside InfiniBand
    Roce,
    /// Stock perftest on iWARP, beside siw
    Iwarp,
    /// Two nodes with a UDP tunnel between them, beside iperf3
    Hosts,
}
