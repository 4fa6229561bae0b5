//! The arguments that plug a QEMU of the user's into `vhca serve`.

use std::{
    collections::BTreeSet,
    os::unix::net::SocketAddr,
    path::{self, Path},
};

use anyhow::{Context, Result};
use serde_json::json;
use vhca_fabric::Topology;

use crate::{args::ServeOptions, progress::say};

/// The longest timeout that QEMU accepts. QEMU drops a device for good if one reply is late, although
/// the server may only have been stopped for a while.
const REPLY_TIMEOUT_MS: i32 = i32::MAX;

/// A line for each node, quoted for a shell.
pub(super) fn arguments(options: &ServeOptions, topology: &Topology) -> Result<String> {
    let mut lines = String::new();
    for node in topology.local_hcas().collect::<BTreeSet<_>>() {
        let size = format!("{}M", options.memory_mib);
        let mut arguments = vec![
            ("-machine", "q35,memory-backend=vhca-ram".into()),
            ("-object", format!("memory-backend-memfd,id=vhca-ram,size={size},share=on")),
            ("-m", size),
        ];
        let sockets = topology.local_hcas().zip(&options.socket).filter(|hca| hca.0 == node);
        for (index, (_, socket)) in sockets.enumerate() {
            // On the root bus `device_del` is refused. Elsewhere it would abort QEMU 11.1.
            let socket = json!({"type": "unix", "path": path_for_qemu(socket)?});
            let device = format!(
                r#"{{"driver":"vfio-user-pci","id":"vhca{index}","x-msg-timeout":{REPLY_TIMEOUT_MS},"socket":{socket}}}"#
            );
            arguments.push(("-device", device));
        }
        if let Some(switch) = &options.ethernet {
            let path = path_for_qemu(switch)?.replace(',', ",,");
            for (index, mac) in topology.macs_of(node).enumerate() {
                let id = format!("vhca-roce{index}");
                arguments
                    .push(("-netdev", format!("stream,id={id},addr.type=unix,addr.path={path}")));
                arguments.push(("-device", format!("virtio-net-pci,netdev={id},mac={mac}")));
            }
        }
        let words = arguments.iter().flat_map(|(option, value)| [*option, value]);
        lines += &(shlex::try_join(words)? + "\n");
    }
    Ok(lines)
}

/// The socket's absolute path, unless that is too long for an address.
fn path_for_qemu(socket: &Path) -> Result<String> {
    let mut path = path::absolute(socket)?;
    if socket.is_relative() && SocketAddr::from_pathname(&path).is_err() {
        say(format_args!(
            "{} is too long for a socket, so start QEMU in this folder",
            path.display()
        ));
        path = socket.into();
    }
    let path = path.into_os_string().into_string().ok();
    path.with_context(|| format!("QEMU needs a path in UTF-8, and {} is not", socket.display()))
}
