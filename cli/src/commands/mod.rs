//! The subcommands.

mod advice;
mod bench;
mod bundle;
mod demo;
mod doctor;
mod experiment;
mod fault;
mod help;
mod inspect;
mod kept;
mod serve;
pub(crate) mod top;

use std::{
    ffi::OsString,
    io::{self, Write},
    process,
};

use anyhow::{Context, Result, ensure};

use self::advice::Adviser;
use crate::{
    args::{
        ClusterOptions, Command, DeviceAndAccel, FabricOptions, SubnetManager, tools::GuestOptions,
    },
    cache::{CONTENTS, Cache, Claim},
    cluster::{self, Cluster, Plan, debugger, reload},
    host::needs,
    named::ClusterFile,
    process::{Process, exit_code},
    progress::say,
    sandbox::{self, Sandbox},
    setup::{OwnRoot, Setup, add_packages},
    signals,
};

/// Runs a subcommand. Returns the exit status.
pub(crate) fn dispatch(command: Command) -> Result<u8> {
    let cache = &Cache::locate()?;
    let named = |name: Option<String>| name.map(|name| ClusterFile::new(cache, &name)).transpose();
    match command {
        Command::Run { cluster, name, advise, command } => {
            let name = name.or_else(|| cluster.guest.gdb.then(|| "default".into()));
            return run(cache, (cluster, named(name)?), advise, &command);
        }
        Command::Top(options) => top::run(cache, &options)?,
        Command::Inspect(options) => inspect::run(cache, options)?,
        Command::Fault(options) => fault::run(cache, options)?,
        Command::Reload { name, source } => {
            reload::reload(cache, &ClusterFile::new(cache, &name.name)?.login()?, source)?
        }
        Command::Gdb { name, node, arguments } => debugger::attach(
            cache,
            &ClusterFile::new(cache, &name.name)?.login()?,
            node,
            &arguments,
        )?,
        Command::Build { host_network, command } => return build(cache, host_network, &command),
        Command::Up { name, cluster, keeper } => {
            return kept::up(cache, &name.name, cluster, keeper);
        }
        Command::Ssh { name, node, command } => {
            return kept::ssh(cache, &name.name, node, &command);
        }
        Command::Doctor { accel } => return doctor::run(cache, accel),
        Command::Down(name) => kept::down(cache, &name.name)?,
        Command::Demo(machine) => demo::run(cache, machine)?,
        Command::Bench(options) => bench::run(cache, options)?,
        Command::Experiment(options) => experiment::run(&options)?,
        Command::Serve(options) => serve::run(named(options.name.clone())?, options)?,
        Command::Bundle { folder } => bundle::write_bundle(cache, &folder)?,
        Command::Provider { root, folder, source } => {
            let own = OwnRoot::open(&root, source.as_deref())?;
            bundle::write_provider(cache, &own, &folder.unwrap_or(root))?
        }
        Command::Setup { mirror, with, lint } => setup(cache, mirror, &with, lint)?,
        Command::Completions { shell } => help::print_completions(shell)?,
        Command::Man { folder } => help::write_man_pages(&folder)?,
        Command::Clean => clean(cache)?,
    }
    Ok(0)
}

fn run(
    cache: &Cache,
    (options, named): (ClusterOptions, Option<ClusterFile>),
    advise: bool,
    command: &[OsString],
) -> Result<u8> {
    let _claim = named.as_ref().map(ClusterFile::claim).transpose()?;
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

fn build(cache: &Cache, host_network: bool, command: &[OsString]) -> Result<u8> {
    let folder = cluster::working_directory()?;
    let installation = Setup::new(cache, None).ensure()?;
    let sandbox = Sandbox::read_only(&installation.root)?.working_in(&folder)?.inherit(&["TERM"]);
    let sandbox = if host_network { sandbox.with_network() } else { sandbox };
    // A shell reports a missing program as users know it, with the status 127.
    run_in_foreground(sandbox.run("sh").args(["-c", r#"exec "$@""#, "vhca build"]).args(command))
}

fn setup(cache: &Cache, mirror: Option<String>, with: &[String], lint: bool) -> Result<()> {
    let setup = Setup::new(cache, mirror);
    let kernel = setup.ensure()?.kernel;
    add_packages(cache, with)?;
    if lint {
        setup.lint()?;
    }
    say(format_args!("set up in {}, with kernel {kernel}", cache.folder().display()));
    Ok(())
}

fn clean(cache: &Cache) -> Result<()> {
    // Only what set-up makes is deleted, and only from a folder that vhca has used.
    let contents: Vec<_> = CONTENTS
        .iter()
        .map(|name| cache.folder().join(name))
        .filter(|path| path.exists())
        .collect();
    if contents.is_empty() || !cache.folder().join("locks/setup").exists() {
        say(format_args!("there is no set-up in {}", cache.folder().display()));
        return Ok(());
    }
    let _alone = cache.try_lock(Claim::SetUp)?.context("another vhca is setting up")?;
    let _unused = cache
        .try_lock(Claim::ChangeRoot)?
        .context("guests are running; end them first (see `vhca down`)")?;
    needs::supply(false)?;
    let status = run_in_foreground(
        sandbox::as_confined_root("rm").args(["-rf", "--one-file-system"]).args(contents),
    )?;
    ensure!(status == 0, "cannot delete all of {}", cache.folder().display());
    say(format_args!("deleted the set-up in {}", cache.folder().display()));
    Ok(())
}

fn run_in_foreground(command: &mut process::Command) -> Result<u8> {
    let mut process = Process::foreground(command)?;
    signals::wait_for(|| process.ended()).map(exit_code)
}

/// The options of a cluster for one of vhca's own measurements.
fn plain_cluster(
    (nodes, cpus, memory_mib): (u8, u8, u64),
    machine: DeviceAndAccel,
) -> ClusterOptions {
    ClusterOptions {
        nodes,
        fabric: FabricOptions::default(),
        rxe_nodes: Vec::new(),
        server: Vec::new(),
        sm: SubnetManager::None,
        cpus,
        memory_mib,
        timeout: None,
        user: false,
        host_network: false,
        guest: GuestOptions::default(),
        machine,
    }
}

/// Boots a cluster, and runs `work` in it.
fn measure_in<T>(
    cache: &Cache,
    options: ClusterOptions,
    work: impl FnOnce(&mut Cluster) -> Result<T>,
) -> Result<T> {
    let mut cluster = Cluster::boot(Plan::new(cache, options, None)?, &[])?;
    let outcome = cluster.inject_faults().and_then(|()| work(&mut cluster));
    cluster.shut_down(outcome)
}

/// Prints a report. A reader that has gone away is no error.
fn print(report: &str) -> Result<()> {
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the report")
        }
        _ => Ok(()),
    }
}
