//! One message at a time, and streams of them, between two real cards.

use vhca_profile::Profile;
use vhca_wire::Mtu;

use super::{Experiment, Outcome, Setting, Settings, Sweep, variants};
use crate::{
    Error,
    model::{
        Card,
        transfer::{Way, time},
    },
    perftest::{Kind, MAX_BYTES, MAX_QPS, Test, Verb},
};

/// The most inline bytes of a WQE that goes by BlueFlame.
const BLUEFLAME_INLINE: u32 = 220;
const SIZE: Setting = Setting::new("size", "the bytes of a message", 1..=MAX_BYTES);
const QPS: Setting = Setting::new("qps", "the QPs that the core posts to in turn", 1..=MAX_QPS);
const PATH_MTU: Setting = Setting::new("mtu", "the path MTU, a power of two", 256..=4096);
const ROCE: Setting = Setting::new("roce", "1 for RoCE, and 0 for InfiniBand", 0..=1);
const USUAL_PATH: [(&str, u32); 2] = [("mtu", 4096), ("roce", 0)];

pub(super) const LATENCY: Experiment = Experiment {
    name: "latency",
    summary: "A WRITE or a SEND until its target sees it, and a READ or an atomic until it completes",
    settings: &[SIZE, PATH_MTU, ROCE],
    sweeps: |_| {
        let sizes = [2, 8, 32, 128, 256, 1024, 4096, 1 << 14, 1 << 16, 1 << 18, 1 << 20];
        vec![Sweep::new("size", &sizes, &USUAL_PATH)]
    },
    run: |profile, settings| {
        variants(verbs(profile, settings), |verb| {
            let test = Test { inline: BLUEFLAME_INLINE, ..test(verb, Kind::Latency, settings)? };
            Ok(Outcome::new(&[("us", test.predict(profile, settings.get("size"))?.value)]))
        })
    },
};

pub(super) const BANDWIDTH: Experiment = Experiment {
    name: "bandwidth",
    summary: "One core keeps its send queues full, as perftest does",
    settings: &[SIZE, QPS, PATH_MTU, ROCE],
    sweeps: |_| {
        let sizes: Vec<_> = (3..=11).map(|power| 1 << (2 * power)).collect();
        let with = |setting| [USUAL_PATH[0], USUAL_PATH[1], setting];
        vec![
            Sweep::new("size", &sizes, &with(("qps", 1))),
            Sweep::new("qps", &[1, 2, 3, 4], &with(("size", 1 << 18))),
        ]
    },
    run: |profile, settings| {
        variants(verbs(profile, settings), |verb| {
            bandwidth(profile, test(verb, Kind::Bandwidth, settings)?, settings)
        })
    },
};

pub(super) const MESSAGE_RATE: Experiment = Experiment {
    name: "message-rate",
    summary: "The same with small messages, which are not inline",
    sweeps: |_| {
        vec![Sweep::new("qps", &[1, 2, 4, 8], &[USUAL_PATH[0], USUAL_PATH[1], ("size", 8)])]
    },
    run: |profile, settings| {
        variants(verbs(profile, settings), |verb| {
            let rate =
                test(verb, Kind::Bandwidth, settings)?.predict(profile, settings.get("size"))?;
            Ok(Outcome { limit: rate.limit, ..Outcome::new(&[("mops", rate.value)]) })
        })
    },
    ..BANDWIDTH
};

pub(super) const MTU: Experiment = Experiment {
    name: "mtu",
    summary: "The bandwidth of WRITEs, less the headers of each packet",
    settings: &[PATH_MTU, SIZE, QPS],
    sweeps: |_| {
        vec![Sweep::new("mtu", &[256, 512, 1024, 2048, 4096], &[("size", 1 << 16), ("qps", 1)])]
    },
    run: |profile, settings| {
        variants([("ib", false), ("roce", true)], |is_roce| {
            bandwidth(
                profile,
                Test { is_roce, ..test(Verb::Write, Kind::Bandwidth, settings)? },
                settings,
            )
        })
    },
};

pub(super) const REGISTRATION: Experiment = Experiment {
    name: "registration",
    summary: "A message that is copied at both ends, or that is READ from buffers which are registered for it or were before",
    settings: &[Setting::new("size", "the bytes of the message", 1..=1 << 26)],
    sweeps: |_| {
        vec![Sweep::new("size", &(10..=20).map(|power| 1 << power).collect::<Vec<_>>(), &[])]
    },
    run: |profile, settings| {
        let ways = [("copy", Way::Copy), ("register", Way::Register), ("cached", Way::Cached)];
        variants(ways, |way| {
            let us =
                time(Card::real(profile), way, settings.get("size"), Mtu::MAX, BLUEFLAME_INLINE)?;
            Ok(Outcome::new(&[("us", us)]))
        })
    },
};

fn verbs(profile: &Profile, settings: &Settings) -> impl Iterator<Item = (&'static str, Verb)> {
    let atomic =
        (settings.get("size") == 8 && profile.limits.atomics).then_some(("atomic", Verb::Atomic));
    [("write", Verb::Write), ("read", Verb::Read), ("send", Verb::Send)].into_iter().chain(atomic)
}

fn test(verb: Verb, kind: Kind, settings: &Settings) -> Result<Test, Error> {
    let mtu = Mtu::from_bytes(settings.get("mtu"))
        .ok_or(Error::Invalid("`mtu` must be 256, 512, 1024, 2048 or 4096"))?;
    Ok(Test {
        mtu,
        is_roce: settings.get("roce") == 1,
        qps: settings.get("qps").max(1),
        ..Test::new(verb, kind)
    })
}

fn bandwidth(profile: &Profile, test: Test, settings: &Settings) -> Result<Outcome, Error> {
    let size = settings.get("size");
    let rate = test.predict(profile, size)?;
    let figures = [("gbps", rate.value * f64::from(size) * 8e-3), ("mops", rate.value)];
    Ok(Outcome { limit: rate.limit, ..Outcome::new(&figures) })
}
