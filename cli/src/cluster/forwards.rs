//! `--forward`: relaying TCP connections from the host's loopback to the nodes.
//!
//! QEMU has no network of the host's, so vhca listens, and reaches QEMU through a Unix socket.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use vhca_fabric::Topology;

use super::{folder::with_short_path, network};
use crate::{args::Forward, exit::BadOption};

/// Takes the ports that lead to this host's nodes. Every host of a topology is given the same options.
pub(super) fn bind(
    forwards: &[Forward],
    topology: &Topology,
) -> Result<Vec<(Forward, TcpListener)>> {
    if let Some(Forward { node, .. }) = forwards.iter().find(|it| it.node >= topology.nodes()) {
        let last = topology.nodes() - 1;
        bail!(BadOption(format!(
            "--forward: there is no node{node}, since the last is node{last}; see --nodes"
        )));
    }
    let bind = |&forward: &Forward| {
        let port = forward.host_port.get();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("--forward cannot listen on port {port}"))?;
        Ok((forward, listener))
    };
    forwards.iter().filter(|it| topology.own_nodes().contains(&it.node)).map(bind).collect()
}

/// Relays connections for as long as the process lives. `folder` is the cluster's.
pub(super) fn serve(forward: Forward, listener: TcpListener, folder: &Path) -> Result<()> {
    let socket = folder.join(network::port_socket(forward.node, forward.port.get()));
    let accept = move || {
        for client in listener.incoming() {
            let socket = socket.clone();
            let relay =
                client.and_then(|client| thread::Builder::new().spawn(|| relay(client, socket)));
            // A lack of descriptors or threads passes when another connection ends.
            if relay.is_err() {
                thread::sleep(Duration::from_millis(100));
            }
        }
    };
    thread::Builder::new().name("vhca-forward".into()).spawn(accept)?;
    Ok(())
}

/// Each direction ends by itself, since a client may close its half and still wait for an answer.
fn relay(client: TcpStream, socket: PathBuf) -> io::Result<()> {
    let node = with_short_path(&socket, UnixStream::connect)?;
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let copied = io::copy(&mut &client, &mut &node);
            node.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both })
        })?;
        let copied = io::copy(&mut &node, &mut &client);
        client.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both })
    })
}
