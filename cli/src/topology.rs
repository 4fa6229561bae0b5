//! Finding the topology that `--topology` names.

use std::path::Path;

use anyhow::{Context, Result};
use vhca_fabric::{MAX_FILE_BYTES, Topology};

use crate::{assets, files};

/// The topology in a file or, if there is no such file, the shipped one of that name. Without a name,
/// the topology is one switch with `nodes` HCAs.
pub(crate) fn load(name: Option<&Path>, nodes: usize) -> Result<Topology> {
    let Some(path) = name else {
        return Ok(Topology::star(nodes)?);
    };
    let bytes = match assets::text(&format!("qemu-config/topologies/{}.toml", path.display())) {
        Ok(shipped) if !path.is_file() => shipped.into(),
        _ => files::read_up_to(path, MAX_FILE_BYTES).with_context(|| {
            format!(
                "cannot read the topology {} (pair, star, fat-tree and three-hosts are built in)",
                path.display()
            )
        })?,
    };
    Topology::parse(&bytes).with_context(|| path.display().to_string())
}
