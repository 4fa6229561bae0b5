//! `vhca setup` and `vhca clean`.

use anyhow::{Context, Result, ensure};

use super::run_in_foreground;
use crate::{
    cache::{CONTENTS, Cache, Claim},
    host::needs,
    progress::say,
    sandbox,
    setup::{Setup, add_packages},
};

pub(super) fn setup(
    cache: &Cache,
    mirror: Option<String>,
    with: &[String],
    lint: bool,
) -> Result<()> {
    let setup = Setup::new(cache, mirror);
    let kernel = setup.ensure()?.kernel;
    add_packages(cache, with)?;
    if lint {
        setup.lint()?;
    }
    say(format_args!("set up in {}, with kernel {kernel}", cache.folder().display()));
    Ok(())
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
    needs::supply(false)?;
    let status = run_in_foreground(
        sandbox::as_confined_root("rm").args(["-rf", "--one-file-system"]).args(contents),
    )?;
    ensure!(status == 0, "cannot delete all of {}", cache.folder().display());
    say(format_args!("deleted the set-up in {}", cache.folder().display()));
    Ok(())
}
