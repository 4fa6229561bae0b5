//! What happens when a program outgrows one of the card's caches.

use vhca_abi::{qp::Transport, wqe::SendOpcode};
use vhca_profile::Profile;
use vhca_sim::{HUGE_PAGE_SHIFT, PAGE_SHIFT};

use super::{
    CORES, Experiment, Outcome, REQUESTS, Setting, Settings, Sweep, messages::add_clients, random,
    variants,
};
use crate::{
    Error,
    model::{
        Card,
        workload::{MrSpec, Place, Request, Thread, Workload},
    },
};

const SIZE: Setting = Setting::new("size", "the bytes of each request", 1..=4096);
/// What `mr-cache` registers at most.
const MAX_REGISTERED: u64 = 64 << 30;

pub(super) const WQE_CACHE: Experiment = Experiment {
    name: "wqe-cache",
    summary: "Each core posts a window of RC requests one by one, and waits for all of them",
    settings: &[
        Setting::new(
            "outstanding",
            "the requests in a window; cores x outstanding is at most 131,072",
            1..=8192,
        ),
        CORES,
        SIZE,
    ],
    sweeps: |profile| {
        let windows: Vec<_> = (0..=11).map(|power| 1 << power).collect();
        vec![Sweep::new("outstanding", &windows, &[("cores", profile.cpu.cores), ("size", 16)])]
    },
    run: |profile, settings| {
        let opcodes = [("read", SendOpcode::READ), ("write", SendOpcode::WRITE)];
        variants(opcodes, |opcode| windows(profile, settings, opcode))
    },
};

pub(super) const MR_CACHE: Experiment = Experiment {
    name: "mr-cache",
    summary: "WRITEs from many clients, to random places in the card's MRs",
    settings: &[
        Setting::new("regions", "the MRs", 1..=100_000),
        Setting::new(
            "kib",
            "the size of each, in KiB; together they have at most 64 GiB",
            4..=1 << 24,
        ),
        SIZE,
    ],
    sweeps: |_| {
        let sizes: Vec<_> = [1, 2, 4, 6, 8, 16, 64, 128, 256, 1024].map(|mib| mib << 10).into();
        vec![
            Sweep::new(
                "regions",
                &[1, 50, 100, 150, 200, 400, 1000, 4000, 10_000],
                &[("kib", 4), ("size", 64)],
            ),
            Sweep::new("kib", &sizes, &[("regions", 1), ("size", 64)]),
        ]
    },
    run: |profile, settings| {
        let has_huge_page = settings.get("kib") >= 1 << (HUGE_PAGE_SHIFT - 10);
        let huge = has_huge_page.then_some(("huge-pages", HUGE_PAGE_SHIFT));
        let shifts = [("small-pages", PAGE_SHIFT)].into_iter().chain(huge);
        variants(shifts, |shift| mrs(profile, settings, shift))
    },
};

pub(super) const QP_SCALING: Experiment = Experiment {
    name: "qp-scaling",
    summary: "Two cards READ from each other over random QPs, at the best of 8, 16 and 32 in progress on each core",
    settings: &[Setting::new("qps", "the QPs of each card", 1..=60_000), CORES, SIZE],
    sweeps: |profile| {
        let qps = [16, 32, 48, 84, 88, 176, 420, 792, 1386, 4096];
        vec![Sweep::new("qps", &qps, &[("cores", profile.cpu.cores), ("size", 32)])]
    },
    run: |profile, settings| {
        let outcomes = [8, 16, 32].into_iter().map(|window| all_to_all(profile, settings, window));
        let outcomes = outcomes.collect::<Result<Vec<_>, _>>()?;
        let best = outcomes.into_iter().max_by(|a, b| a.figures[0].1.total_cmp(&b.figures[0].1));
        Ok(Vec::from_iter(best.map(|best| best.named("read"))))
    },
};

fn windows(profile: &Profile, settings: &Settings, opcode: SendOpcode) -> Result<Outcome, Error> {
    let [window, cores, length] = ["outstanding", "cores", "size"].map(|name| settings.get(name));
    if cores * window > 1 << 17 {
        return Err(Error::TooLarge("cores x outstanding may be 131,072 at most"));
    }
    let mut workload = Workload::between([Card::real(profile), Card::ideal(profile)]);
    let [local, remote] = [0, 1].map(|node| workload.add_mr(node, length.into()));
    let is_inline = !opcode.is_rd_atomic() && length <= profile.limits.inline_bytes;
    for _ in 0..cores {
        let [qp, peer] = workload.add_pair(Transport::RC, window);
        let request =
            Request { qp, peer, is_inline, local, remote, ..Request::single(opcode, length) };
        let thread = Thread::new(0, vec![request], window);
        workload.threads.push(Thread { waits_for_all: true, ..thread });
    }
    let measurement = workload.steady(0, REQUESTS.max((6 * cores * window).into()))?;
    Ok(Outcome::rate(profile, &measurement, &[0]))
}

fn mrs(profile: &Profile, settings: &Settings, page_shift: u8) -> Result<Outcome, Error> {
    let [count, kib, length] = ["regions", "kib", "size"].map(|name| settings.get(name));
    let bytes = u64::from(kib) << 10;
    let mut random = random();
    if bytes * u64::from(count) > MAX_REGISTERED {
        return Err(Error::TooLarge("the MRs may have 64 GiB together"));
    }
    let mut workload = Workload::between([Card::ideal(profile), Card::real(profile)]);
    workload.mrs = vec![MrSpec { node: 1, bytes, page_shift: Some(page_shift) }; count as usize];
    add_clients(&mut workload, Request::single(SendOpcode::WRITE, length), || Place {
        mr: random.usize(..count as usize),
        offset: u64::from(length) * random.u64(..bytes / u64::from(length)),
    });
    Ok(Outcome::rate(profile, &workload.steady(0, REQUESTS)?, &[0]))
}

fn all_to_all(profile: &Profile, settings: &Settings, window: u32) -> Result<Outcome, Error> {
    let [qps, cores, length] = ["qps", "cores", "size"].map(|name| settings.get(name));
    let mut workload = Workload::between([Card::real(profile); 2]);
    let mrs = [0, 1].map(|node| workload.add_mr(node, length.into()));
    let pairs: Vec<_> = (0..qps).map(|_| workload.add_pair(Transport::RC, window)).collect();
    let mut random = random();
    let threads = cores.min(qps) as usize;
    for thread in 0..threads {
        let own = &pairs[thread * pairs.len() / threads..(thread + 1) * pairs.len() / threads];
        for node in [0, 1] {
            let read = Request::single(SendOpcode::READ, length);
            let read = Request { local: mrs[node], remote: mrs[1 - node], ..read };
            let requests = (0..REQUESTS as usize * own.len() / pairs.len() + 1).map(|_| {
                let pair = own[random.usize(..own.len())];
                Request { qp: pair[node], peer: pair[1 - node], ..read }
            });
            workload.threads.push(Thread::new(node, requests.collect(), window));
        }
    }
    Ok(Outcome::rate(profile, &workload.steady(0, REQUESTS / 3)?, &[0, 1]))
}
