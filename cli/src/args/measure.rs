//! The options of `vhca bench` and `vhca experiment`.

use std::path::PathBuf;

use clap::{Args, ValueEnum, builder::PossibleValuesParser};
use vhca_timing::experiments;

use super::{DeviceAndAccel, values::*};
use crate::profile::USUAL_CARD;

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
    /// Stock perftest in a guest
    Guest,
    /// Stock perftest on RoCE, beside InfiniBand
    Roce,
    /// Two nodes with a UDP tunnel between them, beside iperf3
    Hosts,
}
