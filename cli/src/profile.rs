//! Finding the profile that `--profile` names.

use std::path::Path;

use anyhow::{Context, Result};
use vhca_profile::{MAX_FILE_BYTES, Profile};

use crate::files;

/// The profile in a file or, if there is no such file, the shipped one of that name.
pub(crate) fn load(path: &Path) -> Result<Profile> {
    if let Some(shipped) = path.to_str().and_then(Profile::named).filter(|_| !path.is_file()) {
        return Ok(shipped);
    }
    let bytes = files::read_up_to(path, MAX_FILE_BYTES).with_context(|| {
        format!("cannot read the profile {} ({} are built in)", path.display(), Profile::names())
    })?;
    Profile::parse(&bytes).with_context(|| path.display().to_string())
}
