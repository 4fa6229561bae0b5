//! `vhca fault`: changing and listing the rules of a running cluster.

use std::{env, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    args::tools::FaultOptions,
    control::{Request, faults::Outcome},
    exit::BadOption,
    named::ClusterFile,
    progress::say,
    signals,
    stream::print,
};

/// In a guest, the script that runs one of the node's own programs.
const GUESTS_OWN: &str = "/opt/vhca/outside";

pub(super) fn run(file: &ClusterFile, options: &FaultOptions) -> Result<()> {
    // With `--env PATH`, a guest may find the host's command before its own.
    if Path::new(GUESTS_OWN).exists() && !file.is_kept()? {
        let error = Command::new(GUESTS_OWN).arg("vhca").args(env::args_os().skip(1)).exec();
        return Err(error).context("cannot run the guest's own vhca");
    }
    let mut client = file.connect()?;
    let outcome: Outcome = client.try_ask(&Request::Faults(options.into()))?.map_err(BadOption)?;
    outcome.warnings().for_each(say);
    if options.wait {
        signals::wait_for(|| Ok(client.ask::<bool>(&Request::NodesAreBack)?.then_some(())))?;
    }
    print(&outcome.output(options))
}
