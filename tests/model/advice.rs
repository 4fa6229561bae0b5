//! Programs with one flaw each, on the real device, and the advice that they get.

use std::time::Duration;

use proptest::{prelude::*, test_runner::TestRunner};
use vhca_abi::{
    annotation::{Annotation, AnnotationKind, ObjectKind},
    command::{ContextKind, CreateKey},
    ids::{DmaAddress, Mkey},
    memory::{Access, Translation},
    qp::{Path, QpState, Transport},
    queue::{QpCapacity, Segment, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_profile::Profile;
use vhca_sim::{Context, Settings, Sim};
use vhca_timing::{
    advice::{Recordings, Report},
    model::Resource,
};

use crate::pair::*;

const REQUESTS: usize = 8192;
const SPAN: usize = 32 << 20;

#[derive(Clone, Copy)]
struct Program {
    profile: &'static str,
    opcode: SendOpcode,
    batch: usize,
    qps: usize,
    signal_interval: usize,
    is_inline: bool,
    /// The verbs contexts among which the QPs are divided.
    contexts: usize,
    /// The threads that take turns to post.
    threads: usize,
    /// The words of the target, among which each request picks one.
    words: usize,
    has_huge_pages: bool,
    /// The device gets no pass for this many doorbells.
    lag: usize,
}

const GOOD: Program = Program {
    profile: "cib",
    opcode: SendOpcode::WRITE,
    batch: 32,
    qps: 16,
    signal_interval: 16,
    is_inline: true,
    contexts: 1,
    threads: 1,
    words: SPAN / 8,
    has_huge_pages: true,
    lag: 1,
};

fn huge_mr(sim: &mut Sim, context: &Context) -> Sge {
    const PAGE: u64 = 2 << 20;
    let machine = sim.machine(context.node);
    let start = machine.contiguous(SPAN + PAGE as usize).address().0.next_multiple_of(PAGE);
    let pages = (0..).map(|page| DmaAddress(start + page * PAGE));
    let pages = Translation::build(pages, SPAN / PAGE as usize, 21, 0, &[machine.contiguous(4096)])
        .unwrap();
    let key = Mkey::new(sim.new_number(context.node, ContextKind::KEY).unwrap(), 1);
    let mr = CreateKey {
        pages,
        address: PAGE,
        length: SPAN as u64,
        key,
        pd: context.pd(),
        access: Access::ALL,
        ..Default::default()
    };
    sim.command(context.node, &mr).unwrap();
    Sge { address: PAGE, length: 0, key }
}

impl Program {
    /// Returns the report, and the counters of both HCAs as JSON.
    fn run(self) -> (Report, serde_json::Value) {
        let profile = Profile::named(self.profile).unwrap();
        let mut sim = Sim::new(2, profile.config()).unwrap();
        Recordings::start(&mut sim.fabric);
        let nodes = [0, 1].into_iter().chain(vec![0; self.contexts - 1]);
        let contexts = Vec::from_iter(nodes.map(|node| sim.open(node).unwrap()));
        let mut cqs = Vec::from_iter(contexts.iter().map(|it| sim.create_cq(it, 1024).unwrap()));
        let senders = Vec::from_iter((0..contexts.len()).filter(|&at| at != 1));
        let target = match self.has_huge_pages {
            true => huge_mr(&mut sim, &contexts[1]),
            false => sim.register(&contexts[1], SPAN, 0, Access::ALL).unwrap().sge(0, 0),
        };
        let capacity = QpCapacity { send_wqes: 64, inline: 8, ..Default::default() };
        let mut qps = Vec::new();
        let sources = Vec::from_iter(
            contexts.iter().map(|it| sim.register(it, 8, 0, Access::ALL).unwrap().sge(0, 8)),
        );
        for &sender in senders.iter().cycle().take(self.qps) {
            let [near, far] =
                [sender, 1].map(|at| sim.create_qp(&contexts[at], &mut cqs[at], capacity).unwrap());
            sim.connect(&near, &far, Settings::default(), QpState::RTS).unwrap();
            sim.connect(&far, &near, Settings::default(), QpState::RTS).unwrap();
            qps.push((near, sources[sender], 0));
        }
        let mut random = fastrand::Rng::with_seed(7);
        for round in 1..=REQUESTS / self.batch {
            let (qp, source, posted) = &mut qps[round % self.qps];
            if self.threads > 1 {
                let poster = Annotation::new(AnnotationKind::THREAD, ObjectKind::QP, qp.number.0);
                let thread = (round % self.threads) as u32;
                let poster = Annotation { arguments: [thread, 0, 0, 0, 0], ..poster };
                for doorbell in poster.doorbells(&[], false) {
                    sim.ring_doorbell(&contexts[0], doorbell).unwrap();
                }
            }
            for _ in 0..self.batch {
                *posted += 1;
                let address = target.address + 8 * random.u64(..self.words as u64);
                let flags = SendFlags::SIGNALLED.when(*posted % self.signal_interval == 0);
                let request =
                    SendRequest { flags, ..request(0, self.opcode, Sge { address, ..target }) };
                match self.is_inline {
                    true => qp.send.post_inline(&request, [&[0; 8][..]].into_iter()).unwrap(),
                    false => qp.send.post(&request, &[*source]).unwrap(),
                }
            }
            sim.ring(qp).unwrap();
            if round % self.lag == 0 {
                sim.run_for(Duration::from_micros(self.lag as u64));
                assert!(cqs.iter_mut().flat_map(|cq| cq.drain()).all(|done| done.cqe.status == OK));
            }
        }
        let report = Recordings::take(&mut sim.fabric).advise(&profile).unwrap().unwrap();
        (report, serde_json::to_value(sim.fabric.stats().hcas).unwrap())
    }
}

fn kinds(report: &Report) -> Vec<&str> {
    report.advice.iter().map(|advice| advice.kind).collect()
}

/// The advice comes and goes, and the rate and the device's own counter move as it says.
fn check(kind: &str, flawed: Program, mended: Program) {
    let [(flawed, before), (mended, after)] = [flawed, mended].map(Program::run);
    assert!(
        kinds(&flawed).contains(&kind) && !kinds(&mended).contains(&kind),
        "{:?} {:?}",
        kinds(&flawed),
        kinds(&mended)
    );
    let advice = flawed.advice.iter().find(|advice| advice.kind == kind).unwrap();
    assert!(
        (advice.after.mops / mended.now.mops - 1.0).abs() < 0.15,
        "{} {}",
        advice.after.mops,
        mended.now.mops
    );
    let Some((path, from, to)) = advice.counter else { return assert!(advice.gain() > 1.5) };
    let each = |hcas: &serde_json::Value| {
        let counts = [0, 1].map(|hca| {
            path.split('.').fold(&hcas[hca], |value, name| &value[name]).as_f64().unwrap()
        });
        (counts[0] + counts[1]) / REQUESTS as f64
    };
    let saved = each(&before) - each(&after);
    assert!(
        (saved / (from - to) - 1.0).abs() < 0.25,
        "{path} fell by {saved}, not from {from} to {to}"
    );
}

#[test]
fn a_good_program_gets_no_advice() {
    let (report, _) = GOOD.run();
    assert_eq!((kinds(&report), report.requests, report.cores), (vec![], REQUESTS as u64, 1));
}

#[test]
fn batch() {
    check("batch", Program { batch: 1, ..GOOD }, GOOD);
}

#[test]
fn inline() {
    check("inline", Program { is_inline: false, ..GOOD }, GOOD);
}

#[test]
fn signal_less() {
    check("signal less", Program { signal_interval: 1, ..GOOD }, GOOD);
}

#[test]
fn more_qps() {
    check("use more QPs", Program { qps: 1, ..GOOD }, GOOD);
}

#[test]
fn fewer_qps() {
    let mended = Program { profile: "cx3", batch: 1, qps: 21, ..GOOD };
    check("use fewer QPs", Program { qps: 256, ..mended }, mended);
}

#[test]
fn spread_atomics() {
    let mended = Program { opcode: SendOpcode::FETCH_ADD, is_inline: false, words: 512, ..GOOD };
    check("spread atomics", Program { words: 1, ..mended }, mended);
    // One lock serves every address.
    let (report, _) = Program { profile: "cx3", words: 1, ..mended }.run();
    assert!(report.now.limit == Resource::Lock && !kinds(&report).contains(&"spread atomics"));
}

#[test]
fn huge_pages() {
    let mended = Program { profile: "cx3", ..GOOD };
    check("use huge pages", Program { has_huge_pages: false, ..mended }, mended);
}

#[test]
fn keep_fewer_in_progress() {
    let reads = Program { profile: "cx3", opcode: SendOpcode::READ, is_inline: false, ..GOOD };
    let (report, _) = Program { batch: 1, contexts: 8, qps: 8, ..reads }.run();
    assert!(kinds(&report).contains(&"keep fewer in progress"), "{:?}", kinds(&report));
}

#[test]
fn give_each_thread_a_qp_and_a_uar() {
    let crowd = Program { profile: "cx6", batch: 1, threads: 48, qps: 48, ..GOOD };
    for (program, limit, kind) in [
        (Program { qps: 1, ..crowd }, Resource::QpLock, "give each thread a QP"),
        (crowd, Resource::UarLock, "give each thread a UAR"),
    ] {
        let (report, _) = program.run();
        assert_eq!((report.cores, report.now.limit), (48, limit));
        let given = kinds(&report);
        assert!(given.contains(&kind) && !given.contains(&"use more QPs"), "{given:?}");
    }
    let (report, _) = Program { threads: 8, qps: 8, ..crowd }.run();
    assert!(!kinds(&report).iter().any(|kind| kind.starts_with("give each")));
}

#[test]
fn no_advice_is_slower_on_any_card() {
    let plain = Program { batch: 1, qps: 1, signal_interval: 1, is_inline: false, ..GOOD };
    for (profile, _) in vhca_profile::SHIPPED {
        let (report, _) = Program { profile, ..plain }.run();
        assert!(!report.advice.is_empty(), "{profile}");
        for advice in &report.advice {
            assert!(advice.gain() >= 1.0, "{profile}: {} {}", advice.kind, advice.gain());
        }
        assert!(report.together.is_none_or(|all| all.mops > report.now.mops), "{profile}");
    }
}

#[test]
fn advice_names_the_assumed_values_that_it_rests_on() {
    for (profile, expected) in [("cx5", true), ("cx6", false)] {
        let (report, _) = Program { profile, qps: 1, ..GOOD }.run();
        let advice = report.advice.iter().find(|advice| advice.kind == "use more QPs").unwrap();
        assert_eq!(advice.assumed.contains(&"units.count"), expected);
    }
}

/// The report for requests of 1 MiB on one QP.
fn long_messages(profile: &str, opcode: SendOpcode, mtu: u8) -> Report {
    let mut pair = Pair::with(settings(|qp| qp.mtu = mtu));
    Recordings::start(&mut pair.sim.fabric);
    let mrs = [&pair.a, &pair.b]
        .map(|end| pair.sim.register(&end.context, 1 << 20, 0, Access::ALL).unwrap());
    for _ in 0..8 {
        pair.post_list(request(1, opcode, mrs[1].sge(0, 0)), &[mrs[0].sge(0, 1 << 20)]);
        assert_eq!(pair.settle(), [(1, OK)]);
    }
    let recordings = Recordings::take(&mut pair.sim.fabric);
    recordings.advise(&Profile::named(profile).unwrap()).unwrap().unwrap()
}

#[test]
fn spread_reads() {
    let report = long_messages("cx7", SendOpcode::READ, 5);
    assert_eq!((report.now.limit, kinds(&report)), (Resource::ReadWindow, vec!["spread READs"]));
    assert!(long_messages("cx7", SendOpcode::WRITE, 5).advice.is_empty());
}

#[test]
fn raise_the_mtu() {
    let [small, large] = [1, 5].map(|mtu| long_messages("cx6", SendOpcode::WRITE, mtu));
    let advice = small.advice.iter().find(|advice| advice.kind == "raise the MTU").unwrap();
    assert!((advice.after.mops / large.now.mops - 1.0).abs() < 0.01 && large.advice.is_empty());
}

#[test]
fn the_report_does_not_depend_on_the_timing() {
    let [(prompt, counters), (late, other_counters)] =
        [1, 128].map(|lag| Program { batch: 1, lag, ..GOOD }.run());
    assert_ne!(
        counters[0]["doorbells"]["push_fallback"],
        other_counters[0]["doorbells"]["push_fallback"]
    );
    let figures =
        |report: &Report| (report.now.mops, report.now.total().to_device, report.advice[0].gain());
    assert_eq!(figures(&prompt), figures(&late));
}

#[test]
fn a_long_message_has_the_rate_of_the_slowest_pipe() {
    let mut pair = Pair::with(settings(|qp| qp.mtu = 5));
    Recordings::start(&mut pair.sim.fabric);
    let mrs = [&pair.a, &pair.b]
        .map(|end| pair.sim.register(&end.context, 1 << 20, 0, Access::ALL).unwrap());
    pair.post_list(request(1, SendOpcode::WRITE, mrs[1].sge(0, 0)), &[mrs[0].sge(0, 1 << 20)]);
    assert_eq!(pair.settle(), [(1, OK)]);
    let report = Recordings::take(&mut pair.sim.fabric)
        .advise(&Profile::named("cx3").unwrap())
        .unwrap()
        .unwrap();
    let pcie = 8.0 * 984.6 * 128.0 / 150.0;
    assert!(
        (report.now.megabytes / pcie - 1.0).abs() < 0.02 && report.advice.is_empty(),
        "{}",
        report.now.megabytes
    );
    assert!((report.now.total().to_device / f64::from(150 << 13) - 1.0).abs() < 0.01);
}

#[test]
fn one_long_message_misses_the_mtt_entries_of_all_its_pages() {
    let mut pair = Pair::with(settings(|qp| qp.mtu = 5));
    Recordings::start(&mut pair.sim.fabric);
    let mrs = [&pair.a, &pair.b]
        .map(|end| pair.sim.register(&end.context, SPAN, 0, Access::ALL).unwrap());
    pair.post_list(request(1, SendOpcode::WRITE, mrs[1].sge(0, 0)), &[mrs[0].sge(0, SPAN)]);
    assert_eq!(pair.settle(), [(1, OK)]);
    let report = Recordings::take(&mut pair.sim.fabric)
        .advise(&Profile::named("cx3").unwrap())
        .unwrap()
        .unwrap();
    let walks = report.now.costs.iter().find(|cost| cost.purpose == "translation").unwrap().reads;
    // Each end walks two levels for every 32 KiB.
    assert!((walks / (4 * (SPAN >> 15)) as f64 - 1.0).abs() < 0.02, "{walks}");
}

#[test]
fn a_phase_of_long_messages_and_one_of_short_ones_keep_their_shares() {
    let mut pair = Pair::with(settings(|qp| qp.mtu = 5));
    Recordings::start(&mut pair.sim.fabric);
    for length in [[MR_BYTES; 1000], [0; 1000], [0; 1000]].concat() {
        pair.post(1, SendOpcode::WRITE, 0, length);
        assert_eq!(pair.settle(), [(1, OK)]);
    }
    let report = Recordings::take(&mut pair.sim.fabric)
        .advise(&Profile::named("cib").unwrap())
        .unwrap()
        .unwrap();
    let bytes = report.now.total().to_device;
    assert!((bytes / (MR_BYTES * 150 / 128 / 3) as f64 - 1.0).abs() < 0.03, "{bytes}");
}

#[test]
fn an_atomic_write_is_not_played() {
    let mut pair = Pair::new();
    Recordings::start(&mut pair.sim.fabric);
    let usual = request(1, SendOpcode::ATOMIC_WRITE, pair.b.mr.sge(0, 8));
    pair.post_list(SendRequest { segment: operands(1, 0), ..usual }, &[]);
    assert_eq!(pair.settle(), [(1, OK)]);
    let report = Recordings::take(&mut pair.sim.fabric).advise(&Profile::named("cib").unwrap());
    assert!(report.unwrap().is_none());
}

#[test]
fn any_requests_can_be_played_even_those_that_fail() {
    // A case takes seconds, and `proptest!` would put all of PROPTEST_CASES back.
    let cases = (ProptestConfig::default().cases / 128).max(8);
    let config = ProptestConfig { cases, failure_persistence: None, ..Default::default() };
    let length = prop_oneof![0..600u32, 0..1u32 << 30];
    let post = (0..3usize, 1..=8u8, length, any::<[bool; 4]>(), any::<u64>());
    let inputs =
        (prop::collection::vec(post, 1..40), prop::sample::select(vec!["cx3", "cib", "cx6"]));
    let outcome = TestRunner::new(config).run(&inputs, |(posts, profile)| {
        let mut sim = Sim::new(2, vhca_hca::Config::default()).unwrap();
        Recordings::start(&mut sim.fabric);
        let mut pairs = [Transport::RC, Transport::UC, Transport::UD].map(|transport| {
            let [a, b] = [0, usize::from(transport != Transport::UC)]
                .map(|node| End::of(transport, &mut sim, node));
            sim.connect(&a.qp, &b.qp, Settings::default(), QpState::RTS).unwrap();
            sim.connect(&b.qp, &a.qp, Settings::default(), QpState::RTS).unwrap();
            [a, b]
        });
        for (pair, opcode, length, [is_backwards, is_signalled, is_inline, rings], address) in posts
        {
            let [a, b] = &mut pairs[pair];
            let opcode = SendOpcode(opcode);
            let (from, to) = if is_backwards { (b, a) } else { (a, b) };
            let flags = SendFlags::SIGNALLED.when(is_signalled);
            let mut request =
                SendRequest { flags, ..request(0, opcode, Sge { address, ..to.mr.sge(0, 0) }) };
            if pair == 2 {
                let path = Path { lid: sim.lid(to.context.node), ..Path::default() };
                request.segment = Segment::Datagram(path);
                request.target = to.qp.number.0;
            }
            let length = if opcode.is_atomic() { 8 } else { length as usize };
            match is_inline {
                true => from
                    .qp
                    .send
                    .post_inline(&request, [&vec![0; length % 445][..]].into_iter())
                    .ok(),
                false => from.qp.send.post(&request, &[from.mr.sge(0, length)]).ok(),
            };
            if rings {
                sim.ring(&mut from.qp).unwrap();
                sim.step();
            }
        }
        let report =
            Recordings::take(&mut sim.fabric).advise(&Profile::named(profile).unwrap()).unwrap();
        prop_assert!(report.is_none_or(|report| report.now.mops.is_normal()));
        Ok(())
    });
    outcome.unwrap();
}
