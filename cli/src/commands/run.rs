//! `vhca run` and `vhca build`.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Result, bail};

use super::{advice::Adviser, measure::plain_cluster, perftest};
use crate::{
    args::{ClusterOptions, DeviceAndAccel, Link, ProjectOptions},
    cache::Cache,
    cluster::{Cluster, Plan, Shares},
    exit::{BadOption, Reported},
    files,
    host::{namespaces::why_no_namespaces, resources},
    named::ClusterFile,
    process::{Process, exit_code},
    progress::say,
    sandbox::Sandbox,
    setup::{OwnRoot, Setup},
    signals,
};

/// The bounds of the guest that stands in for the sandbox of `vhca build`.
const MAX_BUILD_CPUS: usize = 16;
const MIN_BUILD_MIB: u64 = 256;
const MAX_BUILD_MIB: u64 = 8192;

pub(super) fn run(
    cache: &Cache,
    options: ClusterOptions,
    named: Option<ClusterFile>,
    advise: Option<&[PathBuf]>,
    command: &[OsString],
) -> Result<u8> {
    options.machine.device.probes.diagnosis.check_spelling(command)?;
    let _claim = named.as_ref().map(ClusterFile::claim).transpose()?;
    command.first().into_iter().for_each(|program| files::protect(program.as_ref()));
    let is_iwarp =
        options.machine.device.link == Some(Link::Iwarp) || !options.siw_nodes.is_empty();
    if is_iwarp && advise.is_some() {
        bail!(BadOption("--advise is for InfiniBand and RoCE: the timing model has no TCP".into()));
    }
    let adviser =
        advise.map(|cards| Adviser::new(&options.machine.device, cards, command)).transpose()?;
    let hint = perftest::hint(&options.machine.device.config()?.identity, command);
    let shares = Shares::new(cache, &options.project)?;
    let mut cluster = Cluster::boot(Plan::new(cache, options, Some(shares))?, command)?;
    let server = cluster.server();
    adviser.iter().for_each(|adviser| adviser.listen(&server));
    named
        .iter()
        .try_for_each(|file| file.publish(&server, Some((cluster.login(), cluster.power()))))?;
    let status = cluster.run();
    let failure = status.as_ref().ok().copied().filter(|&status| status != 0);
    failure.and(hint).into_iter().for_each(say);
    // The command's own failure says more than the status for a report does.
    let status = cluster.shut_down(status).or_else(|error| match failure {
        Some(status) if error.is::<Reported>() => {
            say(error);
            Ok(status)
        }
        _ => Err(error),
    });
    named.iter().for_each(ClusterFile::forget);
    // A server that is ended by its time-out has still shown what it does.
    if let Some(adviser) = adviser.filter(|_| signals::check().is_ok()) {
        adviser.report(&server);
    }
    status
}

pub(super) fn build(
    cache: &Cache,
    host_network: bool,
    project: ProjectOptions,
    command: &[OsString],
) -> Result<u8> {
    let shares = Shares::new(cache, &project)?;
    let setup = Setup::new(cache, None);
    let own_root = project.root.as_ref().map(|source| setup.open_root(source)).transpose()?;
    own_root.iter().try_for_each(OwnRoot::require_shell)?;
    let installation = setup.ensure()?;
    if why_no_namespaces().is_some() {
        say("this machine has no sandbox (see `vhca doctor`), so the command runs in a guest");
        let cpus = resources::cores().min(MAX_BUILD_CPUS) as u8;
        // About half of what is free, rounded so that the next build finds the same checkpoint.
        let half_mib = (resources::available_memory()?.0 >> 21).clamp(MIN_BUILD_MIB, MAX_BUILD_MIB);
        let memory_mib = 1 << half_mib.ilog2();
        let guest = plain_cluster(DeviceAndAccel::usual()?);
        let options = ClusterOptions { cpus, memory_mib, host_network, project, ..guest };
        return run(cache, options, None, None, command);
    }
    let mut sandbox = match &own_root {
        None => Sandbox::read_only(&installation.root)?,
        Some(own) => {
            let hidden =
                own.hidden_folders().into_iter().filter(|it| own.is_hosts() && it.is_dir());
            hidden.fold(Sandbox::read_only(&own.folder)?.without_admin(), Sandbox::hiding)
        }
    };
    for share in &shares.list {
        let place = if share.is_read_only { Sandbox::showing } else { Sandbox::working_in };
        sandbox = place(sandbox, &share.folder)?;
    }
    let sandbox = sandbox.chdir(&shares.workdir).inherit(&["TERM"]);
    let sandbox = if host_network { sandbox.with_network() } else { sandbox };
    // An image's variables, such as GCONV_PATH, must not act outside the sandbox.
    let is_overridden = |name: &str| project.variables().any(|own| own.0 == name);
    let of_image = own_root.iter().flat_map(OwnRoot::variables).filter(|it| !is_overridden(it.0));
    let sandbox = of_image.fold(sandbox, |it, (name, value)| it.public_env(name, value));
    let sandbox = project.variables().fold(sandbox, |it, (name, value)| it.env(name, value));
    // A shell reports a missing program as users know it, with the status 127.
    let mut shell = sandbox.run("/bin/sh");
    shell.args(["-c", r#"exec "$@""#, "vhca build"]).args(command);
    let mut process = Process::foreground(&mut shell)?;
    signals::wait_for(|| process.ended()).map(exit_code)
}
