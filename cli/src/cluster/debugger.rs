//! `vhca gdb`: the root's gdb, on a node's QEMU, with the symbols of the driver that is loaded.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, ensure};

use super::{login::Login, shares::working_directory};
use crate::{
    cache::Cache,
    process,
    sandbox::{self, CLUSTER_FOLDER, Sandbox},
    setup::CACHE,
};

/// The driver with its symbols, in the cluster's folder.
pub(super) const SYMBOLS: &str = "symbols.ko";
/// gdb makes this file in the cluster's folder when it has set its breakpoint.
pub(super) const ATTACHED: &str = "attached";
/// Every command of vhca's driver passes through this function.
const FIRST_STOP: &str = "vhca_main::hw::commands::Commands::write";

const LIST_SECTIONS: &str = r#"cd "/sys/module/$(modinfo -F name /opt/vhca/vhca.ko)/sections" && grep -H '' $(ls -A | grep -E '^.(text|data|rodata|bss)')"#;

/// Becomes gdb, and so returns only on failure.
pub(crate) fn attach(
    cache: &Cache,
    login: &Login,
    node: Option<u8>,
    arguments: &[OsString],
) -> Result<()> {
    let node = login.choose(node);
    ensure!(login.guest.gdb, "the cluster was not started with --gdb");
    let listed = process::output(&mut login.as_root(node, LIST_SECTIONS)?)
        .with_context(|| format!("node{node} has no driver loaded"))?;
    let sections: String =
        listed.lines().map(|line| format!(" -s {}", line.replace(':', " "))).collect();
    let is_ours = login.guest.driver.is_none();
    let steps = [
        Some("set confirm off".into()),
        Some(format!("add-symbol-file {CLUSTER_FOLDER}/{SYMBOLS}{sections}")),
        Some(format!("target remote {CLUSTER_FOLDER}/node{node}.gdb")),
        is_ours.then(|| format!("tbreak {FIRST_STOP}")),
        Some(format!("shell touch {CLUSTER_FOLDER}/{ATTACHED}")),
        is_ours.then(|| "echo Running until the driver's next command, or Ctrl-C.\\n".into()),
        is_ours.then(|| "continue".into()),
    ];
    let mut gdb = Sandbox::read_only(&login.root)?
        .working_in(&working_directory()?)?
        .bind(&login.folder, CLUSTER_FOLDER)
        .bind_read_only(cache.folder(), CACHE)
        .bind_read_only(&login.boot.join("vmlinux"), "/run/vmlinux")
        .inherit(&["TERM"])
        .run("gdb");
    gdb.args(["-quiet", "/run/vmlinux"])
        .args(steps.into_iter().flatten().flat_map(|step: String| ["-ex".into(), step]))
        .args(arguments);

    // Ctrl-C is for gdb alone, and must not end its sandbox.
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap '' INT; exec "$@""#, "vhca gdb"]);
    Err(sandbox::wrap(&mut shell, &gdb).exec()).context("cannot run gdb")
}
