//! The commands that run QEMU, from `qemu-config/node.args`.

use std::{path::Path, process::Command};

use anyhow::Result;

use super::{Plan, folder::RunFolder, network};
use crate::{
    args::SubnetManager,
    assets,
    host::accel::Accel,
    sandbox::{PortableSandbox, Sandbox},
    setup::INITRAMFS,
};

/// The PCI slots of the host bridge, and of the virtio devices in `node.args`. QEMU puts the RoCE
/// ports' netdevs in the next ones, and the HCAs follow those.
const FIXED_SLOTS: usize = 5;

/// The QEMU of `node`, which boots the kernel unless it has a checkpoint to resume from.
pub(super) fn of_node(
    plan: &Plan,
    folder: &RunFolder,
    node: u8,
    checkpoint: Option<&Path>,
) -> Result<Command> {
    let options = &plan.options;
    let mut sandbox = sandbox(plan, folder)?;
    for (hca, socket) in options.server.iter().enumerate() {
        sandbox = sandbox.show(&socket.canonicalize()?, &format!("server{hca}"))?;
    }
    if let Some(checkpoint) = checkpoint {
        sandbox = sandbox.show(checkpoint, "checkpoint")?;
    }
    if options.host_network {
        sandbox = sandbox.confine(Sandbox::with_network);
    }
    if plan.accel == Accel::Kvm {
        sandbox = sandbox.confine(|sandbox| sandbox.device("/dev/kvm"));
    }
    let sections = [
        Some("[node]"),
        options.server.is_empty().then_some("[kicks]"),
        checkpoint.map(|_| "[resume]"),
        options.guest.iommu.then_some("[iommu]"),
        options.guest.gdb.then_some("[gdb]"),
    ];
    let local = plan.device.topology.local_hcas().enumerate();
    let hcas: Vec<_> = local.filter(|&(_, owner)| owner == node).map(|(hca, _)| hca).collect();
    let first_slot = FIXED_SLOTS + network::netdevs(plan, node).count();
    let mut own_lines = Vec::new();
    for line in lines(plan, &sections.into_iter().flatten().collect::<Vec<_>>())? {
        let line = line
            .replace("{node}", &node.to_string())
            .replace("{node_hex}", &format!("{node:02x}"))
            .replace("{server}", if options.server.is_empty() { "hca" } else { "server" });
        if line.contains("{hca}") {
            own_lines.extend((first_slot..).zip(&hcas).map(|(slot, hca)| {
                line.replace("{hca}", &hca.to_string()).replace("{slot}", &format!("{slot:x}"))
            }));
        } else {
            own_lines.push(line);
        }
    }
    let mut command = run(sandbox, &own_lines);
    command.args(network::qemu_arguments(plan, node));
    Ok(command)
}

/// The QEMU that boots the kernel for a checkpoint. That QEMU sees `file` under the name `saved`.
pub(super) fn of_checkpoint(plan: &Plan, folder: &RunFolder, file: &Path) -> Result<Command> {
    let sandbox =
        sandbox(plan, folder)?.show(&plan.installation.boot.join(INITRAMFS), INITRAMFS)?;
    Ok(run(sandbox.share(file, "saved")?, &checkpoint_lines(plan)?))
}

/// The options of the checkpoint's QEMU, each with its value.
pub(super) fn checkpoint_lines(plan: &Plan) -> Result<Vec<String>> {
    lines(plan, &["[save]"])
}

fn sandbox(plan: &Plan, folder: &RunFolder) -> Result<PortableSandbox> {
    PortableSandbox::new(&plan.installation.root, folder.path())?
        .confine(Sandbox::unprivileged)
        .show(&plan.installation.boot.join("vmlinux"), "vmlinux")
}

fn run(sandbox: PortableSandbox, lines: &[String]) -> Command {
    let root = sandbox.root();
    let mut command = sandbox.run("qemu-system-x86_64");
    command.env("QEMU_MODULE_DIR", format!("{root}/usr/lib/x86_64-linux-gnu/qemu"));
    for line in lines {
        command.args(line.replace("{root}", root).splitn(2, ' '));
    }
    command
}

/// The lines of `[all]` and of `sections`, with the values that all nodes share.
fn lines(plan: &Plan, sections: &[&str]) -> Result<Vec<String>> {
    let options = &plan.options;
    let (accel, cpu) = match plan.accel {
        Accel::Kvm => ("kvm", "host"),
        Accel::Tcg => ("tcg,thread=multi", "max,la57=off"),
    };
    let values = [
        ("{accel}", accel.into()),
        ("{cpu}", cpu.into()),
        ("{cpus}", options.cpus.to_string()),
        ("{max_cpus}", options.cpus.max(2).to_string()),
        ("{memory_mib}", options.memory_mib.to_string()),
        ("{modules}", first_modules(plan)),
    ];
    let mut is_wanted = false;
    let mut lines = Vec::new();
    for line in assets::text("qemu-config/node.args")?.lines() {
        if line.starts_with('[') {
            is_wanted = line == "[all]" || sections.contains(&line);
        } else if is_wanted && line.starts_with('-') {
            let fill = |line: String, (name, value): &(_, String)| line.replace(name, value);
            lines.push(values.iter().fold(line.into(), fill));
        }
    }
    Ok(lines)
}

/// The modules that a guest loads before the driver. Each must be in `boot_modules` of `debian.toml`.
fn first_modules(plan: &Plan) -> String {
    let more = match plan.options.sm {
        SubnetManager::None if plan.is_ethernet() => ",rdma_ucm",
        SubnetManager::None => "",
        SubnetManager::Opensm | SubnetManager::Manual => ",ib_umad,rdma_ucm,ib_ipoib",
    };
    format!("overlay,virtio_net,ib_uverbs{more}")
}
