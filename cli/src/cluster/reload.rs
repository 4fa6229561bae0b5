//! `vhca reload`: a new driver and provider for nodes that are running.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    time::Instant,
};

use anyhow::{Result, ensure};

use super::{debugger, folder::GUEST_FOLDER, guest_files, login::Login};
use crate::{
    cache::Cache,
    process::{Process, tail},
    progress::{Progress, say},
    setup::{Interface, OwnKernel, Recipe, Setup, Sources},
    signals,
};

const LINES_ON_FAILURE: usize = 30;

/// Nothing changes on the nodes unless both the driver and the provider build.
pub(crate) fn reload(cache: &Cache, login: &Login, source: Option<PathBuf>) -> Result<()> {
    let start = Instant::now();
    ensure!(
        !login.has_own_root,
        "a cluster with --root has a provider of its own, which cannot be reloaded; start it anew"
    );
    if let Some(source) = &source {
        ensure!(Sources::is_checkout(source), "{} is not a checkout of vhca", source.display());
    }
    let checkout = source.or(env::current_dir().ok().filter(|here| Sources::is_checkout(here)));
    if checkout.is_none() && login.guest.driver.is_none() {
        say(
            "this directory is not a checkout of vhca, so the sources are those that this command was built from; see --source",
        );
    }
    let kernel = login.guest.kernel.as_deref().map(OwnKernel::open).transpose()?;
    let sources = Sources { checkout, driver: login.guest.driver.clone() };
    let setup = Setup::new(cache, None);
    let recipe = Recipe { sources, kernel: kernel.as_ref(), ..Recipe::default() };
    let [driver, provider] = setup.build_both(&recipe)?;

    // The guests cache what they have read, so the files need a folder that they have never seen.
    let folder =
        tempfile::Builder::new().prefix("reload-").tempdir_in(login.folder.join(GUEST_FOLDER))?;
    guest_files::write_components(&Interface::stock(cache)?, folder.path(), &driver, &provider)?;
    fs::write(login.folder.join(debugger::SYMBOLS), &driver.with_symbols)?;
    let name = folder.path().file_name().unwrap_or_default().display();

    let progress = Progress::transient("swapping in the driver and the provider");
    let log = |node| folder.path().join(format!("node{node}.log"));
    let swap = |node| {
        let mut ssh = login.as_root(node, &format!("/opt/vhca/reload /opt/vhca/{name}"))?;
        Process::background(&mut ssh, &File::create(log(node))?)
    };
    let swaps: Vec<_> = login.nodes.iter().copied().map(swap).collect::<Result<_>>()?;
    for (&node, mut swap) in login.nodes.iter().zip(swaps) {
        let status = signals::wait_for(|| swap.ended())?;
        ensure!(
            status.success(),
            "the reload failed on node{node}:\n{}",
            tail(&log(node), LINES_ON_FAILURE)
        );
    }
    drop(progress);
    say(format_args!("reloaded in {} s", start.elapsed().as_secs()));
    Ok(())
}
