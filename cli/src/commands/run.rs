//! `vhca run` and `vhca build`.

use std::ffi::OsString;

use anyhow::Result;

use super::{advice::Adviser, run_in_foreground};
use crate::{
    args::ClusterOptions,
    cache::Cache,
    cluster::{self, Cluster, Plan},
    files,
    named::ClusterFile,
    sandbox::Sandbox,
    setup::Setup,
    signals,
};

pub(super) fn run(
    cache: &Cache,
    (options, named): (ClusterOptions, Option<ClusterFile>),
    advise: bool,
    command: &[OsString],
) -> Result<u8> {
    let _claim = named.as_ref().map(ClusterFile::claim).transpose()?;
    command.first().into_iter().for_each(|program| files::protect(program.as_ref()));
    let adviser = advise.then(|| Adviser::new(&options.machine.device)).transpose()?;
    let mut cluster =
        Cluster::boot(Plan::new(cache, options, Some(cluster::working_directory()?))?, command)?;
    let server = cluster.server();
    adviser.iter().for_each(|adviser| adviser.listen(&server));
    named.iter().try_for_each(|file| file.publish(&server, Some(cluster.login())))?;
    let status = cluster.run();
    let status = cluster.shut_down(status);
    named.iter().for_each(ClusterFile::forget);
    // A server that is ended by its time-out has still shown what it does.
    if let Some(adviser) = adviser.filter(|_| signals::check().is_ok()) {
        adviser.report(&server);
    }
    status
}

pub(super) fn build(cache: &Cache, host_network: bool, command: &[OsString]) -> Result<u8> {
    let folder = cluster::working_directory()?;
    let installation = Setup::new(cache, None).ensure()?;
    let sandbox = Sandbox::read_only(&installation.root)?.working_in(&folder)?.inherit(&["TERM"]);
    let sandbox = if host_network { sandbox.with_network() } else { sandbox };
    // A shell reports a missing program as users know it, with the status 127.
    run_in_foreground(sandbox.run("sh").args(["-c", r#"exec "$@""#, "vhca build"]).args(command))
}
