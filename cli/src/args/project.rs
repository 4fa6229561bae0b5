//! The options that bring a user's project into the guests: its root, folders, variables and ports.

use std::{
    env,
    ffi::{OsStr, OsString},
    num::NonZeroU16,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    str::FromStr,
};

use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};

use super::values::parse_node;

#[derive(Args, Clone, Default)]
pub(crate) struct ProjectOptions {
    /// Run COMMAND in this root file system, which is never changed. / is the host's own
    #[arg(long, value_name = "FOLDER|ARCHIVE|docker://IMAGE", value_parser = OsStringValueParser::new().map(RootSource::parse))]
    pub(crate) root: Option<RootSource>,
    /// Share FOLDER too, at the same path, and with :ro only for reading. Can be repeated
    #[arg(long, value_name = "FOLDER[:ro]", value_parser = OsStringValueParser::new().map(Share::parse))]
    pub(crate) share: Vec<Share>,
    /// Set a variable for COMMAND and every login, by default to its value here. Can be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,
}

/// A guest's sessions run in bash, which lets nobody set these.
const FIXED_VARIABLES: [&str; 6] =
    ["BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"];

#[derive(Clone)]
struct Variable {
    name: String,
    value: Option<OsString>,
}

impl ProjectOptions {
    /// The variables to set, in order. As with docker, a name that has no value here is left out.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&str, OsString)> {
        self.env.iter().filter_map(|Variable { name, value }| {
            Some((name.as_str(), value.clone().or_else(|| env::var_os(name))?))
        })
    }
}

impl Variable {
    fn parse(text: OsString) -> Result<Self, String> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let is_name = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        if !is_name {
            return Err(
                "a name has letters, digits and underscores, and begins with no digit".into()
            );
        }
        if FIXED_VARIABLES.contains(&name.as_str()) {
            return Err(format!(
                "the guests' shell lets nobody set {name}; use `-- env {name}=VALUE COMMAND`"
            ));
        }
        Ok(Self { name, value: parts.next().map(|value| OsStr::from_bytes(value).into()) })
    }
}

/// Where the root of `--root` comes from.
#[derive(Clone)]
pub(crate) enum RootSource {
    /// A folder or an archive.
    Path(PathBuf),
    /// An image, with its `docker://`.
    Registry(String),
}

impl RootSource {
    fn parse(text: OsString) -> Self {
        match text.to_str().filter(|text| text.starts_with("docker://")) {
            Some(reference) => Self::Registry(reference.into()),
            None => Self::Path(text.into()),
        }
    }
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

pub(crate) const SSH_PORT: u16 = 22;

/// A TCP port of the host's loopback that leads to a node's.
#[derive(Clone, Copy)]
pub(crate) struct Forward {
    pub(crate) host_port: NonZeroU16,
    pub(crate) node: u8,
    pub(crate) port: NonZeroU16,
}

impl FromStr for Forward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let [host_port, node, port] = *text.split(':').collect::<Vec<_>>() else { return None };
            let node = parse_node(node).ok()?;
            Some(Self { host_port: host_port.parse().ok()?, node, port: port.parse().ok()? })
        };
        match parse() {
            None => Err(
                "expected HOST_PORT:NODE:PORT with ports from 1 to 65535, such as 8080:node0:80",
            ),
            Some(forward) if forward.port.get() == SSH_PORT => Err(
                "a node's ssh server asks for no password, so every user of the host could reach your files; use `vhca ssh`",
            ),
            Some(forward) => Ok(forward),
        }
    }
}
