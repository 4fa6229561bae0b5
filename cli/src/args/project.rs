//! The options that bring a user's project into the guests: its folders, variables and ports.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};

#[derive(Args, Clone, Default)]
pub(crate) struct ProjectOptions {
    /// Share FOLDER too, at the same path, and with :ro only for reading. Can be repeated
    #[arg(long, value_name = "FOLDER[:ro]", value_parser = OsStringValueParser::new().map(Share::parse))]
    pub(crate) share: Vec<Share>,
}

/// A folder of the host that the guests get.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Share {
    pub(crate) folder: PathBuf,
    pub(crate) is_read_only: bool,
}

impl Share {
    /// Only the last colon can begin a mode, so `:rw` names a folder whose own name ends with `:ro`.
    pub(crate) fn parse(text: OsString) -> Self {
        let bytes = text.as_bytes();
        let folder = bytes.strip_suffix(b":ro").or(bytes.strip_suffix(b":rw")).unwrap_or(bytes);
        Self { folder: OsStr::from_bytes(folder).into(), is_read_only: bytes.ends_with(b":ro") }
    }

    /// Returns what [`Share::parse`] reads.
    pub(crate) fn to_argument(&self) -> OsString {
        let mut text = self.folder.clone().into_os_string();
        text.push(if self.is_read_only { ":ro" } else { ":rw" });
        text
    }
}
