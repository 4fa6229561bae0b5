//! The subcommands.

mod advice;
mod bench;
mod bundle;
mod clusters;
mod demo;
mod doctor;
mod experiment;
mod fault;
mod format;
mod help;
mod inspect;
mod kept;
mod measure;
mod perftest;
mod profile;
mod run;
mod serve;
mod setup;
mod top;
mod topology;

use anyhow::Result;

use crate::{
    args::{Command, Name},
    cache::Cache,
    cluster::{debugger, file_servers, login::exec, reload},
    named::ClusterFile,
    process::tether,
    setup::{Goal, OwnRoot, Setup},
};

/// Runs a subcommand. Returns the exit status.
pub(crate) fn dispatch(command: Command) -> Result<u8> {
    // A tethered program may have an empty environment, in which no cache can be found.
    if let Command::Tether { parent, program, arguments } = &command {
        return tether(*parent, program, arguments).map(|()| 0);
    }
    let cache = &Cache::locate()?;
    let login = |name: Name| ClusterFile::new(cache, &name.name)?.login();
    let named = |name: Option<String>| name.map(|name| ClusterFile::new(cache, &name)).transpose();
    match command {
        Command::Run { cluster, name, advise, command } => {
            let name = name.or_else(|| cluster.guest.gdb.then(Name::usual));
            return run::run(cache, cluster, named(name)?, advise.as_deref(), &command);
        }
        Command::Top(options) => top::run(cache, &options)?,
        Command::Topology(options) => topology::run(cache, &options)?,
        Command::Inspect(options) => inspect::run(cache, options)?,
        Command::Fault { name, options } => {
            fault::run(&ClusterFile::new(cache, &name.name)?, &options)?
        }
        Command::Reload { name, source } => reload::reload(cache, &login(name)?, source)?,
        Command::Gdb { name, node, arguments } => {
            debugger::attach(cache, &login(name)?, node, &arguments)?
        }
        Command::Build { host_network, project, command } => {
            return run::build(cache, host_network, project, &command);
        }
        Command::Up { name, cluster, keeper } => {
            // The keeper has no terminal at which to ask.
            if !keeper {
                Setup::new(cache, None).supply_host(Goal::Run)?;
            }
            return kept::up(cache, &name.name, cluster, keeper);
        }
        Command::Ssh(options) => return kept::ssh(cache, &options),
        Command::Exec { name, node, command } => return exec::run(&login(name)?, node, &command),
        Command::List { json } => clusters::list(cache, json)?,
        Command::Logs { name, node, follow } => {
            clusters::logs(&ClusterFile::new(cache, &name.name)?, node, follow)?
        }
        Command::Doctor { accel, json } => return doctor::run(cache, accel, json),
        Command::Down(name) => kept::down(cache, &name.name)?,
        Command::Demo(machine) => demo::run(cache, machine)?,
        Command::Bench(options) => bench::run(cache, options)?,
        Command::Experiment(options) => experiment::run(&options)?,
        Command::Profile(command) => profile::run(command)?,
        Command::Serve(options) => serve::run(named(options.name.clone())?, options)?,
        Command::Bundle { folder } => bundle::write_bundle(cache, &folder)?,
        Command::Provider { root, folder, source } => {
            let own = OwnRoot::open(&root, source.as_deref())?;
            bundle::write_provider(cache, &own, &folder.unwrap_or(root))?
        }
        Command::Setup(options) => setup::setup(cache, options)?,
        Command::Completions { shell } => help::print_completions(shell)?,
        Command::Man { folder } => help::write_man_pages(&folder)?,
        Command::ServeFiles(server) => file_servers::serve(server)?,
        Command::Tether { .. } => {}
        Command::Clean => setup::clean(cache)?,
    }
    Ok(0)
}
