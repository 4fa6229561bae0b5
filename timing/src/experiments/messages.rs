//! The rates of small messages, between one real card and ideal peers.

use vhca_abi::{limits::MAX_DATAGRAM_INLINE, qp::Transport, wqe::SendOpcode};
use vhca_profile::Profile;

use super::{CORES, Experiment, Outcome, REQUESTS, Setting, Settings, Sweep, random, variants};
use crate::{
    Error,
    model::{
        Card,
        workload::{Place, Request, Thread, Workload},
    },
};

const BATCH: Setting = Setting::new(
    "batch",
    "the requests for each doorbell; cores x qps x batch is at most 131,072",
    1..=1024,
);
const QPS: Setting = Setting::new(
    "qps",
    "the QPs that each core uses in turn; cores x qps is at most 2,048",
    1..=64,
);
const SIZE: Setting = Setting::new("size", "the bytes of payload", 0..=4096);
const COUNTERS: &str = "the counters, of which each request picks one at random";
/// The most that a UD WQE of two lines holds.
const TWO_LINES: u32 = 60;
/// A sender signals one request in this many, and keeps twice as many in progress.
const SIGNAL_INTERVAL: u32 = 64;

pub(super) const DOORBELL: Experiment = Experiment {
    name: "doorbell",
    summary: "UD SENDs, each written to the card or fetched in batches",
    settings: &[BATCH, CORES, QPS, SIZE],
    sweeps: |profile| {
        let sweep = |cores| {
            Sweep::new(
                "batch",
                &[1, 2, 4, 8, 16, 32, 64],
                &[("cores", cores), ("qps", 1), ("size", TWO_LINES)],
            )
        };
        vec![sweep(1), sweep(profile.cpu.cores)]
    },
    run: by_batch,
};

pub(super) const MULTI_QUEUE: Experiment = Experiment {
    name: "multi-queue",
    summary: "One core's batches of UD SENDs, over several QPs",
    settings: &[QPS, BATCH, CORES, SIZE],
    sweeps: |_| {
        vec![Sweep::new(
            "qps",
            &[1, 2, 3, 4, 6, 8],
            &[("cores", 1), ("batch", 16), ("size", TWO_LINES)],
        )]
    },
    run: by_batch,
};

pub(super) const INLINE: Experiment = Experiment {
    name: "inline",
    summary: "UD SENDs, with the payload in the WQE or read by DMA",
    settings: &[SIZE, BATCH, CORES, QPS],
    sweeps: |profile| {
        let sizes = [0, 8, 32, 60, 61, 124, 125, 188, 189, 252, 444];
        vec![Sweep::new("size", &sizes, &[("cores", profile.cpu.cores), ("batch", 16), ("qps", 1)])]
    },
    run: |profile, settings| {
        let inline = fits_inline(profile, settings).then_some(("inline", true));
        let ways = inline.into_iter().chain([("dma", false)]);
        variants(ways, |is_inline| send(profile, settings, is_inline))
    },
};

pub(super) const RECV: Experiment = Experiment {
    name: "recv",
    summary: "UD receives, with and without a payload",
    settings: &[SIZE, Setting::new("qps", "the QPs that receive", 1..=1024)],
    sweeps: |profile| {
        vec![Sweep::new("size", &[0, 8, 32, 64, 128, 256, 512], &[("qps", 2 * profile.cpu.cores)])]
    },
    run: receive,
};

pub(super) const ATOMICS: Experiment = Experiment {
    name: "atomics",
    summary: "Fetch-and-adds from many clients, on adjacent 8-byte counters",
    settings: &[Setting::new("counters", COUNTERS, 1..=1 << 24)],
    sweeps: |_| vec![Sweep::new("counters", &[1, 2, 4, 8, 16, 32, 64, 128, 512, 4096], &[])],
    run: |profile, settings| Ok(vec![atomics(profile, settings, false)?.named("atomic")]),
};

pub(super) const DEVICE_ATOMICS: Experiment = Experiment {
    name: "device-atomics",
    summary: "Fetch-and-adds from many clients, on counters in host memory or in device memory",
    settings: &[Setting::new("counters", COUNTERS, 1..=1 << 19)],
    run: |profile, settings| {
        let places = [("host", false), ("device", true)];
        variants(places, |is_on_device| atomics(profile, settings, is_on_device))
    },
    ..ATOMICS
};

fn fits_inline(profile: &Profile, settings: &Settings) -> bool {
    settings.get("size") <= profile.limits.inline_bytes.min(MAX_DATAGRAM_INLINE)
}

fn by_batch(profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
    let variant = if settings.get("batch") == 1 { "mmio" } else { "doorbell" };
    Ok(vec![send(profile, settings, fits_inline(profile, settings))?.named(variant)])
}

fn send(profile: &Profile, settings: &Settings, is_inline: bool) -> Result<Outcome, Error> {
    let cards = [Card::real(profile), Card::ideal(profile)];
    let [cores, qps, batch, size] =
        ["cores", "qps", "batch", "size"].map(|name| settings.get(name));
    if cores * qps * SIGNAL_INTERVAL > 1 << 17 {
        return Err(Error::TooLarge("cores x qps may be 2,048 at most"));
    }
    if cores * qps * batch > 1 << 17 {
        return Err(Error::TooLarge("cores x qps x batch may be 131,072 at most"));
    }
    let workload = datagrams(cards, cores, qps, batch, size, is_inline);
    let measurement = workload.steady(0, REQUESTS.max((2 * cores * batch).into()))?;
    Ok(Outcome::rate(profile, &measurement, &[0]))
}

fn receive(profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
    let cards = [Card::ideal(profile), Card::real(profile)];
    let size = settings.get("size");
    let workload = datagrams(cards, settings.get("qps"), 1, 16, size, size <= MAX_DATAGRAM_INLINE);
    let variant = if size == 0 { "header-only" } else { "payload" };
    Ok(vec![Outcome::rate(profile, &workload.steady(0, REQUESTS)?, &[0]).named(variant)])
}

/// Cores of the first card send batches to the second, through each of their QPs in turn.
fn datagrams(
    cards: [Card; 2],
    cores: u32,
    qps: u32,
    batch: u32,
    length: u32,
    is_inline: bool,
) -> Workload {
    let mut workload = Workload::between(cards);
    let local = workload.add_mr(0, length.max(1).into());
    let rounds = SIGNAL_INTERVAL.div_ceil(batch);
    for _ in 0..cores {
        let pairs: Vec<_> =
            (0..qps).map(|_| workload.add_pair(Transport::UD, 2 * rounds * batch)).collect();
        let mut requests = Vec::new();
        for round in 1..=rounds {
            for &[qp, peer] in &pairs {
                requests.extend((1..=batch).map(|place| Request {
                    qp,
                    peer,
                    is_signalled: (round, place) == (rounds, batch),
                    is_inline,
                    local,
                    ends_batch: place == batch,
                    ..Request::single(SendOpcode::SEND_IMMEDIATE, length)
                }));
            }
        }
        workload.threads.push(Thread::new(0, requests, 2 * qps + 1));
    }
    workload
}

/// Ideal clients on node 0, enough to keep every unit of the card on node 1 busy. Each request is
/// like `request`, to the place that `target` picks.
pub(super) fn add_clients(
    workload: &mut Workload,
    request: Request,
    mut target: impl FnMut() -> Place,
) {
    const WINDOW: u32 = 16;
    let clients = (3 * workload.cards[1].profile.units.count).clamp(16, 1024);
    let local = workload.add_mr(0, request.length.max(1).into());
    for _ in 0..clients {
        let [qp, peer] = workload.add_pair(Transport::RC, WINDOW);
        let request = Request { qp, peer, local, ..request };
        let requests = (0..2 * REQUESTS / u64::from(clients))
            .map(|_| Request { remote: target(), ..request })
            .collect();
        workload.threads.push(Thread::new(0, requests, WINDOW));
    }
}

fn atomics(profile: &Profile, settings: &Settings, is_on_device: bool) -> Result<Outcome, Error> {
    if !profile.limits.atomics {
        return Err(Error::Lacks("atomics"));
    }
    let mut workload = Workload::between([Card::ideal(profile), Card::real(profile)]);
    let counters = u64::from(settings.get("counters"));
    let mut random = random();
    let start = workload.add_mr(1, 8 * counters);
    workload.mrs[start.mr].page_shift.take_if(|_| is_on_device);
    let request = Request::single(SendOpcode::FETCH_ADD, 8);
    add_clients(&mut workload, request, || Place { offset: 8 * random.u64(..counters), ..start });
    Ok(Outcome::rate(profile, &workload.steady(0, REQUESTS)?, &[0]))
}
