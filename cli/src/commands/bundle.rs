//! `vhca bundle` and `vhca provider`: the guest's parts, for machines that vhca has not made.

use std::{
    fs,
    path::{self, Path, PathBuf},
    process,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{Access, access},
    io::Errno,
};
use tempfile::TempPath;

use crate::{
    assets::{self, install},
    cache::Cache,
    progress::say,
    setup::{self, Built, Interface, OwnRoot, Setup, USUAL_SETTINGS},
};

/// The provider's folder, below a root.
const PROVIDER_FOLDER: &str = "usr/local/lib/vhca";
const SETTING_FILE: &str = "vhca.driver";

pub(super) fn write_bundle(cache: &Cache, folder: &Path) -> Result<()> {
    check_place(folder, "files")?;
    make_empty(folder)?;
    let installation = Setup::new(cache, None).ensure()?;
    // The set-up may have taken many minutes.
    make_empty(folder)?;
    let series = setup::kernel_series()? + "\n";
    install(&folder.join("driver/kernel-series"), series.as_bytes())?;
    assets::unpack("qemu-config/bundle", folder)?;
    for sources in ["LICENSES", "driver", "abi/src"] {
        assets::unpack(sources, &folder.join(sources))?;
    }
    let module = folder.join("modules").join(&installation.kernel).join("vhca.ko");
    install(&module, &installation.driver.stripped)?;
    let provider = &installation.provider;
    let interface = &installation.interface;
    install_provider(&folder.join("files"), USUAL_SETTINGS, provider, interface)?;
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
    let settings = root.settings();
    [PROVIDER_FOLDER, &settings].iter().try_for_each(|path| check_place(folder, path))?;
    let (provider, interface) = Setup::new(cache, None).build_provider_for(root)?;
    install_provider(folder, &settings, &provider, &interface)?;
    say(format_args!(
        "the provider for rdma-core {} is in {}",
        interface.release,
        folder.join(PROVIDER_FOLDER).display()
    ));
    Ok(())
}

/// Refuses a folder with anything in it: even an earlier bundle may hold the user's own modules.
fn make_empty(folder: &Path) -> Result<()> {
    let entries = fs::create_dir_all(folder).and_then(|()| fs::read_dir(folder));
    let mut entries = entries.with_context(|| format!("cannot write {}", folder.display()))?;
    ensure!(
        entries.next().is_none(),
        "{} is not empty; name a new folder for the bundle",
        folder.display()
    );
    Ok(())
}

/// Writes the files that libibverbs needs, as they lie below `/`.
fn install_provider(
    top: &Path,
    settings: &str,
    provider: &Built,
    interface: &Interface,
) -> Result<()> {
    let setting = format!("driver /{PROVIDER_FOLDER}/libvhca\n");
    let release = format!("{}\n", interface.release);
    let files = [
        (format!("{PROVIDER_FOLDER}/{}", interface.provider_file), &provider.stripped[..]),
        (format!("{PROVIDER_FOLDER}/rdma-core-release"), release.as_bytes()),
        (format!("{settings}/{SETTING_FILE}"), setting.as_bytes()),
    ];
    files.iter().try_for_each(|(file, _)| check_place(top, file))?;
    replace(&files.map(|(file, bytes)| (top.join(file), bytes)))
}

/// A program that has an old file mapped keeps it, and a full disk leaves all the old files.
fn replace(files: &[(PathBuf, &[u8])]) -> Result<()> {
    let write = |(path, bytes): &(PathBuf, &[u8])| -> Result<_> {
        let new = TempPath::try_from_path(path.with_extension(format!("new{}", process::id())))?;
        // An image may have a link of this name.
        fs::remove_file(&new).ok();
        install(&new, bytes)?;
        Ok(new)
    };
    let written: Vec<_> = files.iter().map(write).collect::<Result<_>>()?;
    written.into_iter().zip(files).try_for_each(|(new, (path, _))| {
        new.persist(path).with_context(|| format!("cannot write {}", path.display()))
    })
}

/// Checks that `path` can be written below `top`, and stays there.
fn check_place(top: &Path, path: &str) -> Result<()> {
    let below = Path::new(path).ancestors().filter(|part| !part.as_os_str().is_empty());
    // An absolute link in a root file system would lead to the host's files.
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
    fn a_full_folder_is_refused_by_any_path() {
        let top = tempfile::tempdir().unwrap();
        make_empty(&top.path().join("guest")).unwrap();
        fs::write(top.path().join("guest/own"), "").unwrap();
        let problem = make_empty(&top.path().join("missing/../guest")).unwrap_err();
        assert!(problem.to_string().contains("is not empty"));
    }

    #[test]
    fn a_replaced_file_stays_whole_for_those_who_have_it_open() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("library.so");
        replace(&[(path.clone(), b"old")]).unwrap();
        let old = fs::File::open(&path).unwrap();
        replace(&[(path.clone(), b"new")]).unwrap();
        assert_eq!(std::io::read_to_string(old).unwrap(), "old");
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(top.path()).unwrap().count(), 1);
    }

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
