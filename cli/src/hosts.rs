//! This process's place among a topology's hosts, and what it waits for from the others.

use std::{
    io,
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use vhca_fabric::{Host, HostStatus, Phase, Topology};
use vhca_server::Server;

use crate::exit::BadOption;

/// In this time, several heartbeats tell the others that this host has finished.
const FINISH_NOTICE_TIME: Duration = Duration::from_millis(500);

/// Makes this process the host with `name`, or the one whose address the machine has. Returns its
/// socket, unless the topology has no hosts.
pub(crate) fn bind_own_host(
    topology: &mut Topology,
    name: Option<&str>,
) -> Result<Option<UdpSocket>> {
    let hosts = topology.hosts();
    let is_own = |host: &Host| match name {
        Some(name) => host.name == name,
        None => UdpSocket::bind((host.address.ip(), 0)).is_ok(),
    };
    let own: Vec<_> = hosts.iter().enumerate().filter(|host| is_own(host.1)).collect();
    let names: Vec<_> =
        hosts.iter().map(|host| format!("{} at {}", host.name, host.address)).collect();
    let all = names.join(", ");
    let (index, host) = match (&own[..], name) {
        (&[only], _) => only,
        (_, None) if hosts.is_empty() => return Ok(None),
        (_, Some(name)) if hosts.is_empty() => {
            bail!(BadOption(format!("--host {name}: the topology has no hosts")))
        }
        (_, Some(name)) => {
            bail!(BadOption(format!("--host {name}: the topology's hosts are {all}")))
        }
        ([], None) => {
            bail!("this machine has the address of none of the topology's hosts, which are {all}")
        }
        (_, None) => bail!(BadOption(format!(
            "this machine could be several of the topology's hosts; choose with --host among {all}"
        ))),
    };
    let socket = UdpSocket::bind(host.address).map_err(|error| match error.kind() {
        io::ErrorKind::AddrNotAvailable => {
            io::Error::other("this machine does not have that address")
        }
        _ => error,
    });
    let socket = socket
        .with_context(|| format!("the host {} cannot listen on {}", host.name, host.address))?;
    topology.set_own_host(index);
    Ok(Some(socket))
}

/// The other hosts that are not ready. Fails if a host is refused.
pub(crate) fn unready(server: &Server) -> Result<Vec<HostStatus>> {
    let mut hosts = server.inspect(|fabric| fabric.hosts());
    if let Some((host, refusal)) =
        hosts.iter().find_map(|host| Some((host, host.refusal.as_ref()?)))
    {
        bail!("cannot join the host {} at {}: {refusal}", host.name, host.address);
    }
    hosts.retain(|host| host.phase != Some(Phase::Ready));
    Ok(hosts)
}

pub(crate) fn describe(unready: &[HostStatus]) -> String {
    let one = |host: &HostStatus| {
        let state = match host.phase {
            None => "does not answer",
            Some(Phase::Finished) => "has ended",
            Some(_) => "is booting",
        };
        let hint = host.hint.as_ref().map(|hint| format!(" ({hint})")).unwrap_or_default();
        format!("the host {} at {} {state}{hint}", host.name, host.address)
    };
    unready.iter().map(one).collect::<Vec<_>>().join(", and ")
}

pub(crate) fn has_finished(server: &Server, name: &str) -> bool {
    let hosts = server.inspect(|fabric| fabric.hosts());
    hosts.iter().any(|host| host.name == name && host.phase == Some(Phase::Finished))
}

/// Tells the other hosts that this one is done, and gives them time to hear it.
pub(crate) fn announce_finish(server: &Server) {
    server.update(|fabric, _| fabric.set_phase(Phase::Finished));
    let is_listening = |host: &HostStatus| host.phase.is_some_and(|phase| phase != Phase::Finished);
    let start = Instant::now();
    while start.elapsed() < FINISH_NOTICE_TIME
        && server.inspect(|fabric| fabric.hosts().iter().any(is_listening))
    {
        thread::sleep(FINISH_NOTICE_TIME / 20);
    }
}
