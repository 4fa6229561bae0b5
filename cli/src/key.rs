//! The file with the key that authenticates and encrypts the tunnels between hosts.

use std::{
    env,
    fs::{self, DirBuilder, File, Metadata},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use ring::rand::{self, SystemRandom};
use rustix::fs::{Mode, OFlags};
use tempfile::NamedTempFile;
use vhca_fabric::Key;
use vhca_file_server::TEMPORARY_PREFIX;

use crate::{cache::path_variable, progress::say};

/// A file that is longer than this is no key, however it has been pasted.
const MOST_BYTES: u64 = 4096;

/// The absolute path of the user's key file, which need not exist.
pub(crate) fn path() -> Result<PathBuf> {
    let path = path_variable("VHCA_KEY_FILE")
        .or_else(|| Some(path_variable("XDG_CONFIG_HOME")?.join("vhca/key")))
        .or_else(|| Some(env::home_dir()?.join(".config/vhca/key")))
        .context("there is no home directory; set VHCA_KEY_FILE to a file for the hosts' key")?;
    Ok(path::absolute(path)?)
}

/// Reads the key in `file`, or else the user's. A missing file is created.
pub(crate) fn load(file: Option<&Path>) -> Result<Key> {
    let path = file.map_or_else(path, |file| Ok(file.into()))?;
    let name = path.display();
    if path.symlink_metadata().is_err() && create(&path)? {
        say(format_args!(
            "made the hosts' key {name}; a host that does not share that file needs a copy (`scp -p`)"
        ));
    }
    Ok(Key::new(&read(&path)?, name.to_string()))
}

/// Makes a new key. Returns false if another process, perhaps on another host, has been quicker.
pub(crate) fn create(path: &Path) -> Result<bool> {
    let secret: [u8; Key::BYTES] = rand::generate(&SystemRandom::new())
        .map_err(|_| anyhow!("the system gives no random numbers"))?
        .expose();
    let write = || {
        let folder = path.parent().unwrap_or(path);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut new = NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, folder)?;
        writeln!(new, "{}", hex::encode(secret))?;
        new.as_file().sync_all()?;
        // The name appears with the whole key or not at all. On NFS this is link(2), which is atomic.
        match new.persist_noclobber(path).map_err(|failure| failure.error) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            outcome => outcome.map(|_| true),
        }
    };
    write().with_context(|| {
        format!("cannot make the key file {}; VHCA_KEY_FILE chooses another", path.display())
    })
}

fn read(path: &Path) -> Result<[u8; Key::BYTES]> {
    let failure = || format!("cannot read the key file {}", path.display());
    let user = rustix::process::geteuid().as_raw();
    // The first check explains a file that will not open, and the second is of the one that is read.
    check(path, &fs::metadata(path).with_context(failure)?, user)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).with_context(failure)?);
    check(path, &file.metadata()?, user)?;
    let mut bytes = Vec::new();
    file.take(MOST_BYTES).read_to_end(&mut bytes).with_context(failure)?;
    parse(&bytes).with_context(|| {
        format!(
            "the key file {} must hold {} hexadecimal digits and nothing else; copy it again from another host, or delete it to get a new key",
            path.display(),
            2 * Key::BYTES
        )
    })
}

fn check(path: &Path, metadata: &Metadata, user: u32) -> Result<()> {
    let name = path.to_string_lossy();
    let quoted = shlex::try_quote(&name)?;
    ensure!(metadata.is_file(), "the key file {name} is not a regular file");
    ensure!(
        metadata.uid() == user,
        "the key file {name} belongs to another user (id {}). Name your own in VHCA_KEY_FILE, or run:\n  sudo chown {user} {quoted} && chmod 600 {quoted}",
        metadata.uid()
    );
    ensure!(
        metadata.mode() & 0o077 == 0,
        "other users can read or change the key file {name}. Run:\n  chmod 600 {quoted}"
    );
    Ok(())
}

/// Editors and terminals add white space, line ends and byte order marks.
fn parse(bytes: &[u8]) -> Option<[u8; Key::BYTES]> {
    let digits =
        str::from_utf8(bytes).ok()?.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
    hex::FromHex::from_hex(digits).ok()
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::PermissionsExt, sync::Barrier, thread};

    use super::*;

    #[test]
    fn hosts_that_start_at_once_get_one_key() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join(".config/vhca/key");
        let start = Barrier::new(8);
        let host = || {
            start.wait();
            (create(&path).unwrap(), read(&path).unwrap())
        };
        let outcomes =
            thread::scope(|scope| [(); 8].map(|()| scope.spawn(host)).map(|t| t.join().unwrap()));
        assert_eq!(outcomes.iter().filter(|outcome| outcome.0).count(), 1);
        assert!(outcomes.iter().all(|outcome| outcome.1 == outcomes[0].1));
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_key_that_is_not_private_is_refused_with_the_remedy() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("key");
        create(&path).unwrap();
        let metadata = fs::metadata(&path).unwrap();
        assert!(
            check(&path, &metadata, metadata.uid() + 1).unwrap_err().to_string().contains("chown")
        );
        for mode in [0o640, 0o604, 0o620] {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            assert!(read(&path).unwrap_err().to_string().contains("chmod 600"));
        }
        assert!(read(home.path()).unwrap_err().to_string().contains("not a regular file"));
    }

    #[test]
    fn a_pasted_key_is_read_and_a_damaged_one_is_not() {
        let half = "a5".repeat(16);
        let key = half.repeat(2);
        for text in [
            format!("{key}\r\n"),
            format!("\u{feff} {key} \n\n"),
            format!("{half}\n{half}"),
            key.to_uppercase(),
        ] {
            assert_eq!(parse(text.as_bytes()), Some([0xa5; 32]));
        }
        for text in ["", &half, &format!("{key}0"), &key.replace('a', "g")] {
            assert_eq!(parse(text.as_bytes()), None);
        }
    }
}
