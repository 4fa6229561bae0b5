//! The files and settings with which the nodes run opensm.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use vhca_fabric::Topology;

use crate::{
    args::{ClusterOptions, SubnetManager},
    exit::BadOption,
    files,
    progress::say,
};

/// Where opensm looks for its files, below the guests' root.
pub(super) const FOLDER: &str = "etc/opensm";
const PARTITIONS: &str = "partitions.conf";
/// The forwarding tables of a large fabric, as `lfts_file` has them, are the longest.
const MAX_FILE_MIB: usize = 256;
/// The options that name a file which opensm needs, once they are set.
const NEEDED_FILES: [&str; 13] = [
    "dimn_ports_file",
    "root_guid_file",
    "cn_guid_file",
    "io_guid_file",
    "ids_guid_file",
    "lfts_file",
    "lid_matrix_dump_file",
    "guid_routing_order_file",
    "hop_weights_file",
    "port_search_ordering_file",
    "port_prof_ignore_file",
    "node_name_map_name",
    "sa_db_file",
];
/// The options that have a default in `/etc`, where their file need not exist.
const OPTIONAL_FILES: [&str; 4] =
    ["partition_config_file", "qos_policy_file", "prefix_routes_file", "torus_config"];
const ENGINES: [&str; 13] = [
    "minhop",
    "updn",
    "dnup",
    "file",
    "ftree",
    "lash",
    "dor",
    "torus-2QoS",
    "nue",
    "sssp",
    "dfsssp",
    "no_fallback",
    "(null)",
];
/// IPoIB's group has this rate unless a partition says otherwise, and no slower port can join.
const IPOIB_DATA_GBPS: f64 = 8.0;

/// Fails unless a manager would reach every node.
pub(super) fn check_reach(topology: &Topology) -> Result<()> {
    if let Some(hca) = topology.out_of_reach() {
        bail!(
            "opensm on node0 could not reach the HCA `{hca}`; link it, or use --sm none or manual"
        );
    }
    if let Some(member) = topology.unmanaged_member() {
        bail!(
            "the subnet of `{member}` has no node to run its opensm; give it one, or use --sm none or manual"
        );
    }
    Ok(())
}

/// Returns the text of each file for [`FOLDER`], by its name.
pub(super) fn files(
    options: &ClusterOptions,
    topology: &Topology,
) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    if has_site_files(options) && options.sm == SubnetManager::None {
        bail!(BadOption("--opensm-conf and --partitions are for opensm, which needs InfiniBand and --sm opensm or manual".into()));
    }
    if topology.is_routed() {
        // Any router of a subnet finds the way to any other.
        files.insert("prefix-routes.conf".into(), "* *\n".into());
        // opensm reads its routes only if it has a configuration.
        files.insert("opensm.conf".into(), String::new());
    }
    if let Some(path) = &options.partitions {
        files.insert(PARTITIONS.into(), read(path)?);
    }
    if let Some(path) = &options.opensm_conf {
        let mut configuration = String::new();
        for line in read(path)?.lines() {
            configuration += &adapt(line, path, &mut files)?;
        }
        files.insert("opensm.conf".into(), configuration);
    }
    Ok(files)
}

fn has_site_files(options: &ClusterOptions) -> bool {
    options.opensm_conf.is_some() || options.partitions.is_some()
}

/// Returns a file with the line ends and spaces that opensm's parsers know.
fn read(path: &Path) -> Result<String> {
    let name = path.display();
    let bytes = files::read_up_to(path, MAX_FILE_MIB << 20)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        bytes.len() <= MAX_FILE_MIB << 20,
        "{name}: a file for opensm has at most {MAX_FILE_MIB} MiB"
    );
    ensure!(!bytes.contains(&0), "{name}: this is not UTF-8; save the file as that");
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.trim_start_matches('\u{feff}').replace('\u{a0}', " ") + "\n")
}

/// Returns a line of the configuration at `path` as the nodes need it, and adds the file that it names.
fn adapt(line: &str, path: &Path, files: &mut BTreeMap<String, String>) -> Result<String> {
    let setting = line.split('#').next().unwrap_or_default().trim();
    let (key, value) = setting.split_once(char::is_whitespace).unwrap_or_default();
    let value = value.trim().trim_matches(['"', '\'']);
    if matches!(key, "guid" | "log_file") {
        // These name the port and the log of the site's own machine.
        return Ok(String::new());
    }
    if key == "routing_engine" {
        for engine in value.split([',', ' ']).filter(|it| !it.is_empty() && !ENGINES.contains(it)) {
            say(format_args!(
                "{}: stock opensm has no routing engine `{engine}`, and uses the next or minhop",
                path.display()
            ));
        }
    }
    let is_needed = NEEDED_FILES.contains(&key);
    if !(is_needed || OPTIONAL_FILES.contains(&key)) || value == "(null)" {
        return Ok(format!("{line}\n"));
    }
    let name = match key {
        "partition_config_file" => PARTITIONS,
        "prefix_routes_file" => "prefix-routes.conf",
        _ => key,
    };
    let beside = path.with_file_name(Path::new(value).file_name().unwrap_or_default());
    if beside.is_file() && !(name == PARTITIONS && files.contains_key(name)) {
        files.insert(name.into(), read(&beside)?);
    } else if is_needed || !(value.starts_with("/etc/") || files.contains_key(name)) {
        bail!("{} names {value} as its {key}; put a copy at {}", path.display(), beside.display());
    }
    Ok(format!("{key} /{FOLDER}/{name}\n"))
}

/// The variables that tell a node's init of its port, and of its part in managing the subnet.
pub(super) fn variables(options: &ClusterOptions, topology: &Topology, node: u8) -> String {
    let attachment = topology.attachment(node);
    let port = attachment.map_or(1, |it| it.port);
    let is_manager = u8::from(attachment.is_some_and(|it| it.is_manager));
    let prefix =
        attachment.and_then(|it| it.prefix).map(|it| format!("{it:#x}")).unwrap_or_default();
    let is_slow = attachment.is_some_and(|it| it.link.data_gbps() < IPOIB_DATA_GBPS);
    let has_ipoib = u8::from(!is_slow && !has_site_files(options));
    format!(
        "VHCA_PORT={port} VHCA_IS_MANAGER={is_manager} VHCA_PREFIX={prefix} VHCA_EXPECTS_IPOIB={has_ipoib}"
    )
}
