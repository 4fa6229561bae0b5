//! `vhca setup` and `vhca clean`.

use std::{env, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, anyhow};

use crate::{
    cache::{self, CONTENTS, Cache, Claim},
    credentials,
    host::needs::Missing,
    progress::say,
    setup::{MIRROR_VARIABLE, Setup, add_packages},
    signals,
};

pub(super) fn setup(
    cache: &Cache,
    mirror: Option<String>,
    with: &[String],
    lint: bool,
) -> Result<()> {
    mirror.as_deref().map_or(Ok(()), hide_password)?;
    let setup = Setup::new(cache, mirror);
    let kernel = setup.ensure()?.kernel;
    add_packages(cache, with)?;
    if lint {
        setup.lint()?;
    }
    say(format_args!("set up in {}, with kernel {kernel}", cache.folder().display()));
    Ok(())
}

/// Every user can read this process's arguments. So if `--mirror` has a password, the process
/// starts again at once, with the mirror in its environment.
fn hide_password(mirror: &str) -> Result<()> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let option = arguments.iter().position(|word| word.as_encoded_bytes().starts_with(b"--mirror"));
    let Some(option) = option.filter(|_| credentials::strip(mirror) != mirror) else {
        return Ok(());
    };
    let words = if arguments[option] == "--mirror" { 2 } else { 1 };
    arguments.drain(option..arguments.len().min(option + words));
    let mut again = Command::new(env::current_exe()?);
    Err(again.args(arguments).env(MIRROR_VARIABLE, mirror).exec()).context("cannot start again")
}

pub(super) fn clean(cache: &Cache) -> Result<()> {
    // Only what set-up makes is deleted, and only from a folder that vhca has used.
    let contents: Vec<_> = CONTENTS
        .iter()
        .map(|name| cache.folder().join(name))
        .filter(|path| path.exists())
        .collect();
    if contents.is_empty() || !cache.is_used() {
        say(format_args!("there is no set-up in {}", cache.folder().display()));
        return Ok(());
    }
    let _alone = cache.try_lock(Claim::SetUp)?.context("another vhca is setting up")?;
    let _unused = cache
        .try_lock(Claim::ChangeRoot)?
        .context("guests are running; end them first (see `vhca down`)")?;
    for folder in contents {
        let removal = cache::remove(&folder);
        signals::check()?;
        removal.map_err(|error| match Missing::find(false) {
            missing if missing.is_empty() => error,
            missing => anyhow!("cannot delete {}, since {}", folder.display(), missing.advice()),
        })?;
    }
    say(format_args!("deleted the set-up in {}", cache.folder().display()));
    Ok(())
}
