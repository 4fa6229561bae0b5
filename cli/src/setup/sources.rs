//! Where the sources of the driver and the provider come from.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use crate::assets;

/// A folder with more bytes than this is not a module's source, but some folder above it.
const MAX_BYTES: usize = 64 << 20;
/// The endings of kbuild's outputs. If they were copied, they would pass for up to date.
const BUILT: [&str; 9] =
    [".o", ".ko", ".mod", ".mod.c", ".rmeta", ".rlib", ".so", "modules.order", "Module.symvers"];

/// With neither folder, the sources are those that this command carries.
#[derive(Default)]
pub(crate) struct Sources {
    /// A checkout of vhca.
    pub(crate) checkout: Option<PathBuf>,
    /// Someone else's driver.
    pub(crate) driver: Option<PathBuf>,
}

impl Sources {
    pub(crate) fn is_checkout(folder: &Path) -> bool {
        ["driver/Kbuild", "userspace-lib/Makefile", "abi/src/lib.rs"]
            .iter()
            .all(|file| folder.join(file).exists())
    }

    /// The whole path of a folder for `--driver`.
    pub(crate) fn check_driver(folder: &Path) -> Result<PathBuf> {
        let folder = folder
            .canonicalize()
            .with_context(|| format!("cannot find the driver's folder {}", folder.display()))?;
        let has_rules = ["Kbuild", "Makefile"].iter().any(|file| folder.join(file).exists());
        ensure!(
            has_rules,
            "{} has no Kbuild or Makefile, with a line such as `obj-m := mine.o`",
            folder.display()
        );
        Ok(folder)
    }

    /// The files of `folders`, by their paths in a checkout.
    pub(super) fn read(&self, folders: &[&str]) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
        let mut files = BTreeMap::new();
        let foreign = self.driver.as_ref().filter(|_| folders.contains(&"driver"));
        for &folder in folders {
            // A driver that began as a copy of ours looks for `abi/` beside itself.
            let own = foreign.map(|driver| match folder {
                "driver" => driver.clone(),
                _ => driver.parent().unwrap_or(driver).join(folder),
            });
            let checkout = self.checkout.as_ref().map(|checkout| {
                (checkout.join(folder), checkout.canonicalize().unwrap_or(checkout.clone()))
            });
            match own.filter(|own| own.exists()).map(|own| (own.clone(), own)).or(checkout) {
                Some((source, tree)) => {
                    collect(&tree, &source, folder.as_ref(), &mut files, &mut 0)
                        .with_context(|| format!("cannot read {}", source.display()))?
                }
                None => files.extend(
                    assets::below(folder)
                        .map(|(path, bytes)| (Path::new(folder).join(path), bytes.into())),
                ),
            }
        }
        Ok(files)
    }
}

/// A link could hand a Makefile any file of the user's. So one that leads out of the `tree` that the
/// user has named must lead to a file that everyone can read.
fn check_link(tree: &Path, path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize()?;
    let allows =
        |path: &Path, bit| fs::metadata(path).is_ok_and(|metadata| metadata.mode() & bit != 0);
    let is_public = || allows(&real, 0o004) && real.ancestors().skip(1).all(|up| allows(up, 0o001));
    ensure!(
        real.starts_with(tree) || is_public(),
        "{} leads out of {} to the private file {}; copy that in if the build needs it",
        path.display(),
        tree.display(),
        real.display()
    );
    Ok(real)
}

fn collect(
    tree: &Path,
    source: &Path,
    place: &Path,
    files: &mut BTreeMap<PathBuf, Vec<u8>>,
    bytes: &mut usize,
) -> Result<()> {
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name();
        let text = name.to_string_lossy();
        if text.starts_with('.') || BUILT.iter().any(|ending| text.ends_with(ending)) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            collect(tree, &path, &place.join(name), files, bytes)?;
        } else if path.is_file() {
            let path = check_link(tree, &path)?;
            *bytes += fs::metadata(&path)?.len() as usize;
            ensure!(
                *bytes <= MAX_BYTES,
                "it has more than {} of sources",
                ByteSize(MAX_BYTES as u64)
            );
            files.insert(place.join(name), fs::read(path)?);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_link_brings_in_no_private_file() {
        let top = tempfile::tempdir().unwrap();
        let secret = top.path().join("secret");
        let driver = top.path().join("driver");
        assets::install(&driver.join("Kbuild"), b"obj-m := mine.o").unwrap();
        symlink("Kbuild", driver.join("inside")).unwrap();
        let sources = Sources { checkout: None, driver: Sources::check_driver(&driver).ok() };
        assert_eq!(sources.read(&["driver"]).unwrap().len(), 2);

        fs::write(&secret, "").unwrap();
        fs::set_permissions(&secret, fs::Permissions::from_mode(0o600)).unwrap();
        symlink(secret, driver.join("outside")).unwrap();
        let problem = sources.read(&["driver"]).unwrap_err();
        assert!(format!("{problem:#}").contains("private file"));
    }
}
