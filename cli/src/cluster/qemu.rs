//! The command that runs a node's QEMU, from `qemu-config/node.args`.

use std::process::Command;

use anyhow::Result;

use super::{Plan, folder::RunFolder, network};
use crate::{
    assets,
    host::accel::Accel,
    sandbox::{PortableSandbox, Sandbox},
};

pub(super) fn command(plan: &Plan, folder: &RunFolder, node: u8) -> Result<Command> {
    let options = &plan.options;
    let mut sandbox = PortableSandbox::new(&plan.installation.root, folder.path())?
        .confine(Sandbox::unprivileged)
        .show(&plan.installation.boot.join("vmlinux"), "vmlinux")?;
    for (hca, socket) in options.server.iter().enumerate() {
        sandbox = sandbox.show(&socket.canonicalize()?, &format!("server{hca}"))?;
    }
    if options.host_network {
        sandbox = sandbox.confine(Sandbox::with_network);
    }
    let (accel, cpu) = match plan.accel {
        Accel::Kvm => {
            sandbox = sandbox.confine(|sandbox| sandbox.device("/dev/kvm"));
            ("kvm", "host")
        }
        Accel::Tcg => ("tcg,thread=multi", "max,la57=off"),
    };
    let driver = match options.guest.driver {
        _ if options.rxe_nodes.contains(&node) => "rxe",
        Some(_) => "own",
        None => "vhca",
    };
    let values = [
        ("{root}", sandbox.root().into()),
        ("{server}", if options.server.is_empty() { "hca" } else { "server" }.into()),
        ("{node}", node.to_string()),
        ("{node_hex}", format!("{node:02x}")),
        ("{accel}", accel.into()),
        ("{sm}", options.sm.name().into()),
        ("{link}", if plan.is_roce() { "roce" } else { "ib" }.into()),
        ("{driver}", driver.into()),
        ("{cpu}", cpu.into()),
        ("{cpus}", options.cpus.to_string()),
        ("{max_cpus}", options.cpus.max(2).to_string()),
        ("{memory_mib}", options.memory_mib.to_string()),
    ];
    let modules = format!("{}/usr/lib/x86_64-linux-gnu/qemu", sandbox.root());
    let mut command = sandbox.run("qemu-system-x86_64");
    command.env("QEMU_MODULE_DIR", modules);
    let parts = [("iommu: ", options.guest.iommu), ("gdb: ", options.guest.gdb), ("", true)];
    for line in assets::text("qemu-config/node.args")?.lines() {
        let mut wanted =
            parts.iter().filter(|part| part.1).filter_map(|part| line.strip_prefix(part.0));
        let Some(line) = wanted.find(|line| line.starts_with('-')) else { continue };
        let line =
            values.iter().fold(line.to_owned(), |line, (name, value)| line.replace(name, value));
        if line.contains("{hca}") {
            for (hca, _) in
                plan.device.topology.hosted().enumerate().filter(|&(_, owner)| owner == node)
            {
                command.args(line.replace("{hca}", &hca.to_string()).splitn(2, ' '));
            }
        } else {
            command.args(line.splitn(2, ' '));
        }
    }
    command.args(network::qemu_arguments(plan, node));
    Ok(command)
}
