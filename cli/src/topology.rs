//! Finding the topology that `--topology` names.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result};
use vhca_server::{MAX_FILE_BYTES, Topology};

use crate::assets;

/// The topology in a file or, if there is no such file, the shipped one of that name. Without a
/// name it is one switch with `nodes` HCAs.
pub(crate) fn load(name: Option<&Path>, nodes: usize) -> Result<Topology> {
    let Some(path) = name else {
        return Ok(Topology::star(nodes)?);
    };
    let mut bytes = Vec::new();
    match assets::text(&format!("qemu-config/topologies/{}.toml", path.display())) {
        Ok(shipped) if !path.is_file() => bytes.extend(shipped.bytes()),
        _ => {
            let read = File::open(path)
                .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
            read.with_context(|| {
                format!(
                    "cannot read the topology {} (pair, star, fat-tree and three-hosts are built in)",
                    path.display()
                )
            })?;
        }
    }
    Topology::parse(&bytes).with_context(|| path.display().to_string())
}
