//! Threads that share a QP, or the few doorbell registers of a verbs context.

use vhca_abi::{qp::Transport, wqe::SendOpcode};
use vhca_profile::Profile;

use super::{CORES, Experiment, Outcome, REQUESTS, Setting, Settings, Sweep, variants};
use crate::{
    Error,
    model::{
        Card,
        workload::{Request, Thread, Workload},
    },
};

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "sharing",
    summary: "Each core posts a window of 8-byte READs and waits for them, on a QP and a UAR of its own or shared ones",
    settings: &[CORES, Setting::new("outstanding", "the requests in a window", 1..=256)],
    sweeps: |profile| vec![Sweep::of_cores(profile, &[("outstanding", 8)])],
    run: |profile, settings| {
        let ways =
            [("own", Shared::Nothing), ("shared-uars", Shared::Uars), ("shared-qp", Shared::Qp)];
        variants(ways, |shared| read(profile, settings, shared))
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shared {
    Nothing,
    Uars,
    Qp,
}

fn read(profile: &Profile, settings: &Settings, shared: Shared) -> Result<Outcome, Error> {
    let [cores, window] = ["cores", "outstanding"].map(|name| settings.get(name));
    let mut workload = Workload::between([Card::real(profile), Card::ideal(profile)]);
    let [local, remote] = [0, 1].map(|node| workload.add_mr(node, 8));
    let count = if shared == Shared::Qp { 1 } else { cores };
    let pairs: Vec<_> =
        (0..count).map(|_| workload.add_pair(Transport::RC, window * cores / count)).collect();
    if shared == Shared::Uars {
        workload.share_uars(&pairs.iter().map(|pair| pair[0]).collect::<Vec<_>>());
    }
    for &[qp, peer] in pairs.iter().cycle().take(cores as usize) {
        let request = Request { qp, peer, local, remote, ..Request::single(SendOpcode::READ, 8) };
        workload
            .threads
            .push(Thread { waits_for_all: true, ..Thread::new(0, vec![request], window) });
    }
    let measurement = workload.steady(0, (REQUESTS / 3).max((6 * cores * window).into()))?;
    Ok(Outcome::rate(profile, &measurement, &[0]))
}
