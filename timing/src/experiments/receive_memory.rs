//! The memory that a receiver needs so that no message finds it unprepared. Nothing here is timed.

use vhca_abi::{
    limits::PAGE_BYTES,
    memory::Access,
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    srq::SrqShape,
    wqe::SendOpcode,
};
use vhca_profile::Profile;
use vhca_sim::Sim;

use super::{Experiment, Outcome, Setting, Settings, Sweep, variants};
use crate::Error;

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "srq",
    summary: "The least receive memory that loses no message, with a queue for each peer or a shared one",
    settings: &[
        Setting::new("peers", "the peers, each of which sends one burst", 1..=4096),
        Setting::new("active", "the peers that send before the receiver posts again", 1..=128),
        Setting::new("burst", "the messages in a burst", 1..=256),
        Setting::new("size", "the bytes of a receive", 1..=1 << 20),
    ],
    sweeps: |_| {
        vec![Sweep::new(
            "peers",
            &[1, 4, 16, 64, 256, 1024],
            &[("active", 4), ("burst", 16), ("size", PAGE_BYTES as u32)],
        )]
    },
    run,
};

fn run(profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
    let shared = profile.limits.shared_queues.then_some(("shared", true));
    variants([("per-peer", false)].into_iter().chain(shared), |is_shared| {
        for depth in (0..16).map(|power| 1 << power) {
            if let Some(outcome) = attempt(settings, is_shared, depth)? {
                return Ok(outcome);
            }
        }
        Err(Error::Lost)
    })
}

/// Runs the traffic with `depth` receives in each queue. Unless a message is dropped, returns the
/// receives that are kept posted, and the memory of their buffers and queues.
fn attempt(settings: &Settings, is_shared: bool, depth: u32) -> Result<Option<Outcome>, Error> {
    let [peers, active, burst] = ["peers", "active", "burst"].map(|name| settings.get(name));
    let mut sim = Sim::new(2, vhca_hca::Config::default())?;
    let sender = sim.open(0)?;
    let receiver = sim.open(1)?;
    let mut sent = sim.create_cq(&sender, 1)?;
    let mut received = sim.create_cq(&receiver, active * burst)?;
    // The messages are empty, so all receives can name the same memory.
    let room = [sim.register(&receiver, 1, 0, Access::ALL)?.sge(0, 1)];
    let mut srq = is_shared.then(|| sim.create_srq(&receiver, depth, 1, None)).transpose()?;
    if let Some(srq) = &mut srq {
        (0..depth).try_for_each(|_| srq.post(0, &room))?;
    }
    let own = if is_shared { 0 } else { depth };
    let mut waiting = Vec::new();
    for peer in 1..=peers {
        let capacity = QpCapacity { send_wqes: burst, ..QpCapacity::default() };
        let mut near = sim.create_qp_of(Transport::UC, &sender, &mut sent, capacity, None)?;
        let capacity = QpCapacity { recv_wqes: own, ..QpCapacity::default() };
        let mut far =
            sim.create_qp_of(Transport::UC, &receiver, &mut received, capacity, srq.as_ref())?;
        sim.connect_pair(&near, &far, Default::default())?;
        (0..own).try_for_each(|_| sim.post_recv(&mut far, 0, &room))?;
        let request = SendRequest { opcode: SendOpcode::SEND, ..Default::default() };
        (0..burst).try_for_each(|_| near.send.post(&request, &[]))?;
        waiting.push(near);
        if waiting.len() == active as usize || peer == peers {
            waiting.drain(..).try_for_each(|mut qp| sim.ring(&mut qp))?;
            sim.settle();
            if sim.counters(1).dropped.no_receive.get() > 0 {
                return Ok(None);
            }
            for _ in received.drain() {
                srq.iter_mut().try_for_each(|srq| srq.post(0, &room))?;
            }
        }
    }
    let (receives, queue_bytes) = match SrqShape::holding(depth, 1).filter(|_| is_shared) {
        Some(shape) => (depth, shape.bytes()),
        None => (peers * depth, (peers * depth) as usize * size_of_val(&room)),
    };
    let bytes = f64::from(receives) * f64::from(settings.get("size")) + queue_bytes as f64;
    Ok(Some(Outcome::new(&[("mib", bytes / f64::from(1 << 20)), ("receives", receives.into())])))
}
