//! `vhca bundle` and `vhca provider`: the guest's parts, for machines that vhca has not made.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    assets::{self, install},
    cache::Cache,
    progress::say,
    setup::{self, Built, Interface, OwnRoot, Setup},
};

/// Below a root.
const PROVIDER_FOLDER: &str = "usr/local/lib/vhca";
/// Marks a folder as a bundle, which may be written again.
const SERIES_FILE: &str = "driver/kernel-series";

pub(super) fn write_bundle(cache: &Cache, folder: &Path) -> Result<()> {
    let is_empty = fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
    ensure!(
        is_empty || folder.join(SERIES_FILE).exists(),
        "{} has other files; name a new folder for the bundle",
        folder.display()
    );
    let installation = Setup::new(cache, None).ensure()?;
    install(&folder.join(SERIES_FILE), format!("{}\n", setup::kernel_series()?).as_bytes())?;
    // A module from an earlier bundle would pass for one of these sources.
    let modules = folder.join("modules");
    if modules.exists() {
        fs::remove_dir_all(&modules)
            .with_context(|| format!("cannot delete {}", modules.display()))?;
    }
    assets::unpack("qemu-config/bundle", folder)?;
    for sources in ["LICENSES", "driver", "abi/src"] {
        assets::unpack(sources, &folder.join(sources))?;
    }
    let module = modules.join(&installation.kernel).join("vhca.ko");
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
        ("etc/libibverbs.d/vhca.driver".into(), setting.as_bytes()),
    ];
    for (file, _) in &files {
        // In a root file system it would lead to the host's files.
        let link = Path::new(file)
            .ancestors()
            .find(|path| top.join(path).is_symlink() && *path != Path::new(""));
        if let Some(link) = link {
            bail!(
                "{} is a link; name an empty folder, and copy from there",
                top.join(link).display()
            );
        }
    }
    files.iter().try_for_each(|(file, bytes)| install(&top.join(file), bytes))
}
