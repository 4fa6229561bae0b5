//! `vhca bundle` and `vhca provider`: the guest's parts, for machines that vhca has not made.

use std::{
    fs,
    path::{self, Path},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{Access, access},
    io::Errno,
};

use crate::{
    assets::{self, install},
    cache::Cache,
    progress::say,
    setup::{self, Built, Interface, OwnRoot, Setup},
};

/// Below a root.
const PROVIDER_FOLDER: &str = "usr/local/lib/vhca";
const SETTING_FILE: &str = "etc/libibverbs.d/vhca.driver";

pub(super) fn write_bundle(cache: &Cache, folder: &Path) -> Result<()> {
    let is_empty = fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
    // Even an earlier bundle may hold the user's own modules and provider.
    ensure!(is_empty, "{} is not empty; name a new folder for the bundle", folder.display());
    check_place(folder, "files")?;
    let installation = Setup::new(cache, None).ensure()?;
    install(
        &folder.join("driver/kernel-series"),
        format!("{}\n", setup::kernel_series()?).as_bytes(),
    )?;
    assets::unpack("qemu-config/bundle", folder)?;
    for sources in ["LICENSES", "driver", "abi/src"] {
        assets::unpack(sources, &folder.join(sources))?;
    }
    let module = folder.join("modules").join(&installation.kernel).join("vhca.ko");
    install(&module, &installation.driver.stripped)?;
    install_provider(&folder.join("files"), &installation.provider, &installation.interface)?;
    say(format_args!(
        "{} has the driver for {}, and the provider for rdma-core {}; run its `install` in the guest",
        folder.display(),
        installation.kernel,
        installation.interface.release
    ));
    Ok(())
}

pub(super) fn write_provider(cache: &Cache, root: &OwnRoot, folder: &Path) -> Result<()> {
    // The build takes a minute, so a place that will not do is named first.
    [PROVIDER_FOLDER, SETTING_FILE].iter().try_for_each(|path| check_place(folder, path))?;
    let setup = Setup::new(cache, None);
    let _in_use = setup.ensure()?;
    let (provider, interface) = setup.build_provider_for(root)?;
    install_provider(folder, &provider, &interface)?;
    say(format_args!(
        "the provider for rdma-core {} is in {}",
        interface.release,
        folder.join(PROVIDER_FOLDER).display()
    ));
    Ok(())
}

/// Writes the files that libibverbs needs, as they lie below `/`.
fn install_provider(top: &Path, provider: &Built, interface: &Interface) -> Result<()> {
    let (setting, release) =
        (format!("driver /{PROVIDER_FOLDER}/libvhca\n"), format!("{}\n", interface.release));
    let files = [
        (format!("{PROVIDER_FOLDER}/{}", interface.provider_file), &provider.stripped[..]),
        (format!("{PROVIDER_FOLDER}/rdma-core-release"), release.as_bytes()),
        (SETTING_FILE.into(), setting.as_bytes()),
    ];
    files.iter().try_for_each(|(file, _)| check_place(top, file))?;
    files.iter().try_for_each(|(file, bytes)| install(&top.join(file), bytes))
}

/// Checks that `path` can be written below `top`, and stays there.
fn check_place(top: &Path, path: &str) -> Result<()> {
    let below = Path::new(path).ancestors().filter(|part| !part.as_os_str().is_empty());
    // In a root file system it would lead to the host's files.
    if let Some(link) = below.map(|part| top.join(part)).find(|part| part.is_symlink()) {
        bail!("{} is a link; name an empty folder, and copy from there", link.display());
    }
    let place = path::absolute(top.join(path))?;
    let mut verdicts = place.ancestors().map(|part| access(part, Access::WRITE_OK));
    let verdict = verdicts.find(|verdict| *verdict != Err(Errno::NOENT));
    verdict.unwrap_or(Ok(())).with_context(|| format!("cannot write {}", place.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_behind_a_file_or_a_link_is_refused() {
        let top = tempfile::tempdir().unwrap();
        let problem = |path| format!("{:#}", check_place(top.path(), path).unwrap_err());
        fs::write(top.path().join("file"), "").unwrap();
        std::os::unix::fs::symlink(".", top.path().join("link")).unwrap();
        assert!(problem("file/below").contains("Not a directory"));
        assert!(problem("link/below").contains("link is a link"));
        check_place(top.path(), "file").unwrap();
        check_place(&top.path().join("new"), "far/below").unwrap();
    }
}
