//! Waiting for the nodes to boot, for as long as they make progress.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use vhca_fabric::Phase;
use vhca_server::Server;

use super::{Cluster, HOST_TIMEOUT, node::Node};
use crate::{
    args::SubnetManager,
    hosts,
    progress::{Progress, say},
    signals,
};

/// A boot has hung when a guest has had this much time and shown no progress.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
/// A guest that prints or sends for ever is given this many times as long in all.
const MOST_SILENCES: u32 = 15;
/// A user's kernel may have KASAN and lockdep.
const DEBUG_KERNEL_SLOWNESS: u32 = 5;
/// A host that has not answered after this long is named.
const HOST_NOTICE: Duration = Duration::from_secs(5);
/// opensm's light sweeps send fewer packets than this for each switch in one silence.
const IDLE_PACKETS: u64 = 50;

/// The evidence that a boot goes on: output on a console, or opensm at work on the subnet.
#[derive(Default)]
struct BootActivity {
    console_bytes: u64,
    packets: u64,
}

/// Judges a boot by the clock of the first node that is late.
#[derive(Default)]
struct Watchdog {
    timeout: Duration,
    activity: BootActivity,
    /// The node whose clock was last read, and what that showed.
    reading: Option<(u8, Duration)>,
    silence: Duration,
    total: Duration,
}

impl Watchdog {
    /// Counts `time`, and describes the problem if the boot has hung. Up to `idle_packets` new packets
    /// do not count as progress.
    fn count(
        &mut self,
        time: Duration,
        activity: BootActivity,
        idle_packets: u64,
    ) -> Option<String> {
        self.silence += time;
        self.total += time;
        if activity.console_bytes > self.activity.console_bytes
            || activity.packets > self.activity.packets + idle_packets
        {
            self.activity = activity;
            self.silence = Duration::ZERO;
        }
        if self.silence >= self.timeout {
            return Some(format!(
                "has made no progress with its boot for {} s",
                self.silence.as_secs()
            ));
        }
        (self.total >= self.timeout * MOST_SILENCES)
            .then(|| format!("has not booted after {} s", self.total.as_secs()))
    }

    fn check(&mut self, nodes: &mut [Node], server: &Server) -> Result<()> {
        let Some(late) = nodes.iter().position(|node| !node.is_ready) else { return Ok(()) };
        let number = nodes[late].number;
        let now = nodes[late].time();
        let before = self.reading.replace((number, now)).filter(|reading| reading.0 == number);
        let Some((_, before)) = before.filter(|reading| reading.1 < now) else { return Ok(()) };
        let stats = server.stats();
        let activity = BootActivity {
            console_bytes: nodes.iter().map(Node::console_bytes).sum(),
            packets: stats.hcas.iter().map(|hca| hca.counters.port.packets_sent.get()).sum(),
        };
        let idle_packets = IDLE_PACKETS * (stats.switches.len() + stats.hcas.len() + 2) as u64;
        match self.count(now - before, activity, idle_packets) {
            Some(problem) => bail!(nodes[late].report(&problem)),
            None => Ok(()),
        }
    }
}

impl Cluster {
    /// Waits for this host's nodes, which may need the other hosts, and if `with_hosts` for those hosts
    /// too.
    pub(crate) fn await_boot(&mut self, progress: &mut Progress, with_hosts: bool) -> Result<()> {
        let slowness =
            if self.plan.options.guest.kernel.is_some() { DEBUG_KERNEL_SLOWNESS } else { 1 };
        let mut watchdog = Watchdog { timeout: LONGEST_SILENCE * slowness, ..Watchdog::default() };
        let mut last_heard = Instant::now();
        let mut has_said = false;
        signals::wait_for(|| {
            self.check()?;
            let unready = hosts::unready(&self.device.server)?;
            if self.nodes.iter().all(|node| node.is_ready) && (unready.is_empty() || !with_hosts) {
                return Ok(Some(()));
            }
            // Under `vhca up` a host that has ended may yet be started again.
            if let Some(host) = unready
                .iter()
                .find(|host| host.phase == Some(Phase::Finished))
                .filter(|_| with_hosts || self.has_command)
            {
                bail!("the host {} has ended before all were ready", host.name);
            }
            progress.update(|| hosts::describe(&unready));
            // A host that is booting judges its own nodes, and says when it gives up.
            if unready.iter().all(|host| host.phase == Some(Phase::Booting)) {
                last_heard = Instant::now();
                // The other nodes may wait for opensm, so their hosts go by the one with node0.
                if unready.is_empty() || self.nodes.first().is_some_and(|node| node.number == 0) {
                    watchdog.check(&mut self.nodes, &self.device.server)?;
                }
                return Ok(None);
            }
            let waited = last_heard.elapsed();
            let states = hosts::describe(&unready);
            ensure!(waited < HOST_TIMEOUT, "after {} s {states}", waited.as_secs());
            if waited > HOST_NOTICE
                && (with_hosts || self.plan.options.sm == SubnetManager::Opensm)
                && unready.iter().any(|host| host.phase.is_none())
                && !std::mem::replace(&mut has_said, true)
            {
                say(format_args!("waiting: {states}"));
            }
            Ok(None)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second in which a boot is given up, if each brings so much console output and traffic.
    fn given_up(bytes: u64, packets: u64) -> u64 {
        let mut watchdog = Watchdog { timeout: LONGEST_SILENCE, ..Watchdog::default() };
        let activity =
            |second| BootActivity { console_bytes: second * bytes, packets: second * packets };
        (1..)
            .find(|&second| watchdog.count(Duration::from_secs(1), activity(second), 200).is_some())
            .unwrap()
    }

    #[test]
    fn the_limit_follows_progress_but_not_for_ever() {
        assert_eq!([given_up(0, 0), given_up(0, 1)], [120, 120]);
        assert_eq!([given_up(1, 0), given_up(0, 10)], [1800, 1800]);
    }
}
