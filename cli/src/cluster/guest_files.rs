//! The files that every node of a cluster sees in /opt/vhca.

use std::{
    ffi::OsString,
    fs,
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::Path,
};

use anyhow::Result;

use super::{
    Plan, debugger,
    folder::{GUEST_FOLDER, RunFolder},
    login, network, opensm, shares,
};
use crate::{
    assets::{self, install},
    setup::{Built, Installation, Interface},
};

/// Where the unpacked kernel and modules appear in /opt/vhca.
pub(super) const BOOT: &str = "boot";
/// Where the root of `--root` appears in /opt/vhca, read-only.
pub(super) const OWN_ROOT: &str = "image";
/// Where the nodes work if they share no folder of the user's.
const OWN_WORKDIR: &str = "/work";

pub(super) fn write(plan: &Plan, folder: &RunFolder, command: &[OsString]) -> Result<()> {
    let guest = folder.path().join(GUEST_FOLDER);
    assets::unpack("qemu-config/guest", &guest)?;
    let Installation { root, driver, provider, siw, interface, sources, .. } = &plan.installation;
    write_components(interface, &guest, driver, provider)?;
    if let Some(siw) = siw.as_ref().filter(|_| !plan.options.siw_nodes.is_empty()) {
        install(&guest.join("siw.ko"), &siw.stripped)?;
    }
    fs::write(folder.path().join(debugger::SYMBOLS), &driver.with_symbols)?;
    // The root's server puts the static busybox here, for the scripts that run in any root.
    install(&guest.join("busybox"), b"")?;
    // The init copies `dev` and `run` along with `etc`, which spares it five programs.
    for folder in [BOOT, "dev", "dev/pts", "dev/shm", "run/lock", "run/sshd"] {
        let path = guest.join(folder);
        fs::create_dir_all(&path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    for (link, target) in
        [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")]
    {
        symlink(target, guest.join("dev").join(link))?;
    }

    let (workdir, mounts) = match &plan.shares {
        Some(shares) => (shares.workdir.as_path(), shares.mount_commands()?),
        None => (OWN_WORKDIR.as_ref(), shares::mount_commands(OWN_WORKDIR.as_ref())?),
    };
    install(&guest.join("mounts"), &mounts)?;
    install(&guest.join("workdir"), &[workdir.as_os_str().as_bytes(), b"\0"].concat())?;
    let words = command.iter().map(|argument| [argument.as_bytes(), b"\0"].concat());
    let arguments: Vec<u8> = words.flatten().collect();
    install(&guest.join("command"), &arguments)?;
    let of_image = plan.own_root.iter().flat_map(|(_, root)| root.variables());
    let environment: Vec<u8> = of_image
        .map(|(name, value)| (name, value.into()))
        .chain(plan.options.project.variables())
        .flat_map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat())
        .collect();
    install(&guest.join("environment"), &environment)?;
    if let Some((provider, root)) = &plan.own_root {
        // The node's overlay of that root is mounted on `root`, and its own system on `system`.
        for folder in [OWN_ROOT, "root", "system"] {
            fs::create_dir(guest.join(folder))?;
        }
        install(&guest.join("provider").join(&provider.file), &provider.bytes)?;
        install(&guest.join("provider/settings"), format!("/{}", root.settings()).as_bytes())?;
    }

    let host_key = format!("{GUEST_FOLDER}/etc/ssh/ssh_host_ed25519_key");
    login::make_host_key(root, folder.path(), &host_key)?;
    install(&guest.join("etc/apt/sources.list"), sources.as_bytes())?;
    install(&guest.join("etc/hosts"), network::hosts(&plan.options).as_bytes())?;
    install(&guest.join("etc/resolv.conf"), network::resolver(&plan.options).as_bytes())?;
    for (name, text) in &plan.opensm_files {
        install(&guest.join(opensm::FOLDER).join(name), text.as_bytes())?;
    }
    // Any host of the fabric may have an uplink, and a login needs no password.
    if plan.options.fabric.uplink.is_some()
        || (plan.is_ethernet() && !plan.device.topology.hosts().is_empty())
    {
        let mut config =
            fs::File::options().append(true).open(guest.join("etc/ssh/sshd_config"))?;
        let users = network::TRUSTED.map(|network| format!("*@{network}"));
        writeln!(config, "AllowUsers {}", users.join(" "))?;
    }
    let slots = |node| format!("node{node} slots={}\n", plan.options.cpus);
    let nodes: String = (0..plan.options.nodes).map(slots).collect();
    install(&guest.join("nodes"), nodes.as_bytes())?;
    for node in 0..plan.options.nodes {
        install(&folder.path().join(settings(node)), variables(plan, node).as_bytes())?;
        let ethernet = network::ethernet_commands(plan, node);
        let ipoib = network::ipoib_commands(plan, node);
        install(&guest.join(format!("network/node{node}.ethernet")), ethernet.as_bytes())?;
        install(&guest.join(format!("network/node{node}.ipoib")), ipoib.as_bytes())?;
    }
    Ok(())
}

/// The file in the cluster's folder that `node` alone sees as /opt/vhca/settings.
pub(super) fn settings(node: u8) -> String {
    format!("node{node}.settings")
}

/// The variables of a node's init. The kernel's command line cannot carry them past a checkpoint.
fn variables(plan: &Plan, node: u8) -> String {
    let driver = match plan.options.guest.driver {
        _ if plan.options.rxe_nodes.contains(&node) => "rxe",
        _ if plan.options.siw_nodes.contains(&node) => "siw",
        Some(_) => "own",
        None => "vhca",
    };
    let link = plan.link().name();
    let sm = plan.options.sm.name();
    let subnet = opensm::variables(&plan.options, &plan.device.topology, node);
    format!("export VHCA_DRIVER={driver} VHCA_LINK={link} VHCA_NODE={node} VHCA_SM={sm} {subnet}\n")
}

/// Puts a driver and a provider into `folder`, under the names that they have in the guest.
pub(super) fn write_components(
    interface: &Interface,
    folder: &Path,
    driver: &Built,
    provider: &Built,
) -> Result<()> {
    install(&folder.join("vhca.ko"), &driver.stripped)?;
    install(&folder.join(&interface.provider_file), &provider.stripped)
}
