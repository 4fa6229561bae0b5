//! The files that every node of a cluster sees in /opt/vhca.

use std::{ffi::OsString, fs, os::unix::ffi::OsStrExt};

use anyhow::{Context, Result};

use super::{Plan, folder::RunFolder, network};
use crate::assets::{self, install};

/// The folder, within the cluster's, that becomes /opt/vhca.
pub(super) const FOLDER: &str = "guest";
/// Where the nodes work if they share no folder of the user's.
const OWN_WORKDIR: &str = "/work";

pub(super) fn write(plan: &Plan, folder: &RunFolder, command: &[OsString]) -> Result<()> {
    let guest = folder.path().join(FOLDER);
    assets::unpack("qemu-config/guest", &guest)?;
    install(&guest.join("vhca.ko"), &fs::read(&plan.installation.driver)?)?;
    install(&guest.join(provider_name(plan)?), &fs::read(&plan.installation.provider)?)?;

    let workdir = plan.workdir.as_deref().unwrap_or(OWN_WORKDIR.as_ref());
    install(&guest.join("workdir"), &[workdir.as_os_str().as_bytes(), b"\0"].concat())?;
    let arguments: Vec<u8> = command
        .iter()
        .flat_map(|argument| argument.as_bytes().iter().chain(b"\0"))
        .copied()
        .collect();
    install(&guest.join("command"), &arguments)?;

    install(&guest.join("etc/hosts"), network::hosts(&plan.options).as_bytes())?;
    install(&guest.join("etc/resolv.conf"), network::resolver(&plan.options).as_bytes())?;
    let slots = |node| format!("node{node} slots={}\n", plan.options.cpus);
    install(
        &guest.join("nodes"),
        (0..plan.options.nodes).map(slots).collect::<String>().as_bytes(),
    )?;
    for node in 0..plan.options.nodes {
        let ipoib =
            format!("address add {}/24 dev ib0\nlink set ib0 up\n", network::ipoib_address(node));
        install(&guest.join(format!("network/node{node}-ib")), ipoib.as_bytes())?;
        install(
            &guest.join(format!("network/node{node}")),
            network::ip_commands(&plan.options, node).as_bytes(),
        )?;
    }
    Ok(())
}

/// libibverbs looks for a name that ends with its private ABI version, as its own providers' do.
fn provider_name(plan: &Plan) -> Result<String> {
    let providers =
        fs::read_dir(plan.installation.root.join("usr/lib/x86_64-linux-gnu/libibverbs"))?;
    let mut names = providers.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let name = names.find_map(|name| Some(format!("libvhca{}", name.strip_prefix("librxe")?)));
    name.context("the root has no Soft-RoCE provider; run `vhca clean`")
}
