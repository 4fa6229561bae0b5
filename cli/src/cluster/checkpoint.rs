//! A booted kernel, saved once and resumed by every node.
//!
//! Under TCG, half of a boot goes into translating kernel code that runs only once. So QEMU boots the
//! kernel on a machine with no PCI device, and migrates that to a file. A node is the destination of
//! this migration, with its devices added. `qemu-config/checkpoint-init` is the guest's part.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::{Plan, clock::GuestClock, folder::RunFolder, qemu};
use crate::{
    assets,
    host::accel::Accel,
    process::{Process, tail},
    progress::say,
    signals,
};

/// A checkpoint takes about 110 MiB, and serves one size of memory, count of vCPUs and set of modules.
const KEPT: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(120);
const READY: &str = "ready for a checkpoint";
/// The monitor takes the next command only when the migration has ended.
const SAVE: &str = "stop\nmigrate file:saved\ninfo migrate\nquit\n";

/// The file of the checkpoint for the nodes of `plan`, which is made if need be. Without one, the nodes
/// boot in full.
pub(super) fn find(plan: &Plan, folder: &RunFolder) -> Result<Option<PathBuf>> {
    // KVM boots fast enough, and Linux finds an IOMMU only while it boots.
    let guest = &plan.options.guest;
    if plan.device.topology.own_nodes().is_empty()
        || plan.accel != Accel::Tcg
        || guest.kernel.is_some()
        || guest.iommu
    {
        return Ok(None);
    }
    let installation = &plan.installation;
    // The guest has measured the rate of this host's TSC, and hosts may share a cache.
    let host = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let machine = format!("{host} {} {:?}", installation.digest, qemu::checkpoint_lines(plan)?);
    let path = installation.checkpoints.join(assets::digest(&[], &machine));
    let outcome = match File::open(&path) {
        Ok(file) => file.set_modified(SystemTime::now()).map_err(Into::into),
        Err(_) => save(plan, folder, &path),
    };
    signals::check()?;
    if let Err(error) = &outcome {
        say(format_args!("the nodes boot in full, since no checkpoint can be saved: {error:#}"));
    }
    Ok(outcome.ok().map(|()| path))
}

fn save(plan: &Plan, folder: &RunFolder, path: &Path) -> Result<()> {
    let checkpoints = &plan.installation.checkpoints;
    let file = fs::create_dir_all(checkpoints)
        .and_then(|()| prune(checkpoints))
        .and_then(|()| NamedTempFile::new_in(checkpoints))
        .with_context(|| format!("cannot write in {}", checkpoints.display()))?;
    let [console, log] =
        ["console", "log"].map(|it| folder.path().join(format!("checkpoint.{it}")));
    let (stdin, mut monitor) = io::pipe()?;
    let output = File::create(&log)?;
    let mut command = qemu::of_checkpoint(plan, folder, file.path())?;
    let mut qemu =
        Process::detached(command.stdin(stdin).stdout(output.try_clone()?).stderr(output))?;

    let mut clock = GuestClock::new(qemu.id());
    let mut has_asked = false;
    signals::wait_for(|| {
        if !has_asked && tail(&console, 4).contains(READY) {
            monitor.write_all(SAVE.as_bytes())?;
            has_asked = true;
        }
        ensure!(clock.now() < TIMEOUT, "the kernel's boot has hung at: {}", tail(&console, 1));
        qemu.ended()
    })?;
    let said = tail(&log, usize::MAX);
    if !said.lines().any(|line| line.starts_with("Status:") && line.ends_with("completed")) {
        let said = said + "\n" + &tail(&console, usize::MAX);
        let is_complaint =
            |line: &&str| ["qemu-system", "vhca: "].iter().any(|it| line.starts_with(it));
        bail!("{}", said.lines().find(is_complaint).unwrap_or("its QEMU has ended"));
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// Makes room for one more checkpoint, by deleting those that have gone unused for longest.
fn prune(checkpoints: &Path) -> io::Result<()> {
    let entries = fs::read_dir(checkpoints)?.flatten();
    let mut files: Vec<_> =
        entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
    files.sort();
    for (_, path) in files.iter().rev().skip(KEPT - 1) {
        fs::remove_file(path).ok();
    }
    Ok(())
}
