//! `vhca setup` and `vhca clean`.

use std::{env, ffi::OsStr, os::unix::process::CommandExt, time::Duration};

use anyhow::{Context, Result};

use super::measure::plain_cluster;
use crate::{
    args::{ClusterOptions, DeviceAndAccel, IMPORT_VARIABLE, SetupOptions, SubnetManager},
    cache::{self, CONTENTS, Cache, Claim},
    cluster::{Cluster, Plan},
    credentials::{self, MIRROR_VARIABLE},
    process::own_program,
    progress::{Progress, say},
    setup::{Destination, Installation, Setup},
    signals,
};

/// The test that new packages must pass. It exercises the driver, the provider, QEMU and opensm.
const TRIAL: &str = "vhca-pair node0 ibv_rc_pingpong -e -n 10";
const TRIAL_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn setup(cache: &Cache, options: SetupOptions) -> Result<()> {
    let url = options.import.as_deref().and_then(OsStr::to_str).filter(|it| it.contains("://"));
    hide_password("--mirror", MIRROR_VARIABLE, options.mirror.as_deref())?;
    hide_password("--import", IMPORT_VARIABLE, url)?;
    let destination = options.export.as_deref().map(Destination::open).transpose()?;
    let setup = Setup::new(cache, options.mirror);
    if let Some(archive) = &options.import {
        setup.import(archive)?;
    } else {
        setup.check_mirror()?;
    }
    if options.update {
        setup.update(try_out)?;
    }
    setup.add_packages(&options.with)?;
    if options.lint {
        setup.lint()?;
    }
    let kernel = setup.ensure()?.kernel;
    say(format_args!("set up in {}, with kernel {kernel}", cache.folder().display()));
    destination.map_or(Ok(()), |destination| setup.export(destination))
}

/// Boots a node from `installation`, and passes a message through its HCA.
fn try_out(installation: Installation) -> Result<()> {
    let progress = Progress::start("booting a node with the new packages");
    let options = ClusterOptions {
        sm: SubnetManager::Opensm,
        memory_mib: 512,
        ..plain_cluster(DeviceAndAccel::usual()?)
    };
    let mut cluster = Cluster::boot(Plan::with(options, None, |_| Ok(installation))?, &[])?;
    let outcome = cluster.capture(TRIAL, TRIAL_TIMEOUT);
    cluster.shut_down(outcome)?;
    progress.finish();
    Ok(())
}

/// Every user can read this process's arguments. So if the `url` of the option `name` has a password,
/// the process starts again at once, with the URL in the option's `variable`.
fn hide_password(name: &str, variable: &str, url: Option<&str>) -> Result<()> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let option =
        arguments.iter().position(|word| word.as_encoded_bytes().starts_with(name.as_bytes()));
    let Some((option, url)) = option.zip(url.filter(|url| credentials::strip(url) != *url)) else {
        return Ok(());
    };
    let words = if arguments[option] == name { 2 } else { 1 };
    arguments.drain(option..arguments.len().min(option + words));
    Err(own_program().args(arguments).env(variable, url).exec()).context("cannot start again")
}

pub(super) fn clean(cache: &Cache) -> Result<()> {
    // Only what set-up makes is deleted, and only from a folder that vhca has used.
    let mut contents = Vec::from(CONTENTS.map(|name| cache.folder().join(name)));
    contents.retain(|path| path.exists());
    if contents.is_empty() || !cache.is_used() {
        say(format_args!("there is no set-up in {}", cache.folder().display()));
        return Ok(());
    }
    let _alone = cache.try_lock(Claim::SetUp)?.context("another vhca is setting up")?;
    let _unused = cache
        .try_lock(Claim::ChangeRoot)?
        .context("guests are running; end them first (see `vhca down`)")?;
    for folder in contents {
        cache::remove(&folder)?;
        signals::check()?;
    }
    say(format_args!("deleted the set-up in {}", cache.folder().display()));
    Ok(())
}
