//! Finding the topology that `--topology` names, and putting the nodes of `--nodes` on it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use vhca_fabric::{MAX_FILE_BYTES, Topology};

use crate::{
    args::{FabricOptions, NodeChoice},
    assets,
    exit::BadOption,
    files,
    progress::say,
};

/// The topology in a file or, if there is no such file, the shipped one of that name.
pub(crate) fn read(path: &Path) -> Result<Topology> {
    let bytes = match assets::text(&format!("qemu-config/topologies/{}.toml", path.display())) {
        Ok(shipped) if !path.is_file() => shipped.into(),
        _ => files::read_up_to(path, MAX_FILE_BYTES).with_context(|| {
            format!(
                "cannot read the topology {} (pair, star, fat-tree, cluster, ring, two-subnets and three-hosts are built in)",
                path.display()
            )
        })?,
    };
    let topology = Topology::parse(&bytes).with_context(|| path.display().to_string())?;
    topology.warnings.iter().for_each(|warning| say(format_args!("{}: {warning}", path.display())));
    Ok(topology)
}

/// Replaces the topology's nodes with those that the user has chosen.
pub(crate) fn place(topology: &mut Topology, choice: &NodeChoice) -> Result<(), BadOption> {
    match choice {
        NodeChoice::Count(count) => topology.place_by_count(*count),
        NodeChoice::Names(names) => topology.place_by_names(names),
    }
    .map_err(|problem| BadOption(format!("--nodes: {problem}")))
}

/// The fabric of these options. It has `usual_nodes` unless they or its file say otherwise.
pub(crate) fn load(options: &FabricOptions, usual_nodes: usize) -> Result<Topology> {
    let Some(path) = &options.topology else {
        return Ok(Topology::star(match &options.nodes {
            None => usual_nodes,
            Some(NodeChoice::Count(count)) => (*count).into(),
            Some(NodeChoice::Names(_)) => bail!(BadOption(
                "--nodes takes a number, or with --topology the names of HCAs".into()
            )),
        })?);
    };
    let mut topology = read(path)?;
    let usual = NodeChoice::Count(usual_nodes.clamp(1, u8::MAX.into()) as u8);
    if let Some(choice) = options.nodes.as_ref().or((topology.nodes() == 0).then_some(&usual)) {
        place(&mut topology, choice)?;
        for node in 0..topology.nodes() {
            let hcas: Vec<_> = topology.hcas_of(node).collect();
            say(format_args!("node{node} has `{}`", hcas.join("`, `")));
        }
    }
    Ok(topology)
}
