//! Profiles, advice and experiments as users reach them, and the examples.

use std::{fs, path::Path};

use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{Shape, count, guest_programs},
    host::{TOP, assert_failed, succeeded, text, vhca},
};

const HUGE_PAGES: &str = "use huge pages";

/// A kind of advice, the profile that should give it, and the arguments of `flaws.c` before and after.
#[derive(Clone, Copy)]
struct Flaw {
    advice: &'static str,
    profile: &'static str,
    flawed: &'static str,
    mended: &'static str,
}

const FLAWS: [Flaw; 7] = [
    Flaw { advice: "batch", profile: "cib", flawed: "no-batch", mended: "" },
    Flaw { advice: "inline", profile: "cib", flawed: "no-inline", mended: "" },
    Flaw { advice: "signal less", profile: "cib", flawed: "signals", mended: "" },
    Flaw { advice: "use more QPs", profile: "cib", flawed: "one-qp", mended: "" },
    Flaw {
        advice: "use fewer QPs",
        profile: "cx3",
        flawed: "many-qps no-batch",
        mended: "no-batch",
    },
    Flaw {
        advice: "spread atomics",
        profile: "cib",
        flawed: "one-counter",
        mended: "many-counters",
    },
    Flaw { advice: HUGE_PAGES, profile: "cx3", flawed: "small-pages", mended: "" },
];

pub fn trials() -> Vec<Trial> {
    let mut trials = crate::without_vm(
        crate::trials!("model": experiments_print_points, bad_settings_and_profiles_are_named),
    );
    let weak = Shape::new("weak", "--nodes 2 --profile weak.toml");
    trials.extend(crate::slow([weak.trial("has_its_limits_and_a_subnet", |cluster| {
        assert_eq!(cluster.sh("./check-weak; ping -c 1 node1-ib >/dev/null"), "");
    })]));
    trials.extend(crate::on_one_core(
        FLAWS
            .map(|flaw| {
                // The harness tests all seven flaws. In a guest each takes two boots.
                crate::trial(format!("model::advice {}", flaw.advice), move || {
                    a_flaw_gets_its_advice(flaw)
                })
                .with_ignored_flag(flaw.advice != HUGE_PAGES)
            })
            .into(),
    ));
    trials.extend(crate::slow(crate::trials!("model": small_pages_are_no_flaw_behind_an_iommu)));
    trials
}

/// These share the usual cluster of two nodes.
pub fn example_trials() -> Vec<Trial> {
    vec![crate::cluster::trial(crate::cluster::USUAL_CACHE, "the_examples_run", |cluster| {
        let programs = ["first-write.c", "overrun.c", "peer.c", "sequencer.c", "poll-or-block.c"];
        for file in ["Makefile", "connect.h"].into_iter().chain(programs) {
            fs::copy(format!("{TOP}/examples/{file}"), cluster.folder.path().join(file)).unwrap();
        }
        succeeded(vhca(cluster.folder.path(), "build -- make").output().unwrap());
        for flags in
            ["", "--atomic --multi-queue", "--batch", "--batch --multi-queue --header-only"]
        {
            let output = cluster.sh(&format!("vhca-pair node1 ./sequencer --windows 50 {flags}"));
            assert!(output.starts_with("1600 numbers, unique and rising"), "{flags}: {output}");
        }
        let before = count(&cluster.stats()["hcas"][1], "interrupts");
        let output = cluster.sh("vhca-pair node1 ./poll-or-block");
        let rows: Vec<_> =
            output.lines().skip(1).map(|row| row.split_whitespace().next().unwrap()).collect();
        assert_eq!(rows, ["polls", "blocks"]);
        assert!((1..=1000).contains(&(count(&cluster.stats()["hcas"][1], "interrupts") - before)));
    })]
}

fn experiment(folder: &Path, words: &str) -> std::process::Output {
    // No experiment may need a set-up.
    vhca(folder, &format!("experiment {words}"))
        .env("VHCA_CACHE", folder.join("none"))
        .output()
        .unwrap()
}

fn experiments_print_points() {
    let folder = TempDir::new().unwrap();
    let points = |words| -> Vec<Value> {
        serde_json::from_str(&succeeded(experiment(folder.path(), &format!("{words} --json"))))
            .unwrap()
    };
    for (words, key) in [
        ("qp-scaling --profile cx3 --set qps=77", "qps"),
        ("atomics --set counters=77", "counters"),
    ] {
        let [point] = &points(words)[..] else { panic!("{words}") };
        assert!(point[key] == 77 && point["mops"].as_f64().unwrap() > 0.0, "{point}");
    }
    let variants = |words| {
        points(words)
            .iter()
            .map(|point| point["variant"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        variants("sequencer --set cores=3"),
        ["atomic", "plain", "batched", "multi-queue", "header-only"]
    );
    assert_eq!(variants("herd --set cores=3"), ["plain", "batched"]);
    assert_eq!(points("recv --set size=0")[0]["published"], 122.0);
    assert_eq!(points("recv --set size=0 --set pcie.lanes=4")[0]["published"], Value::Null);

    assert!(succeeded(experiment(folder.path(), "multi-queue --plot plot.svg")).contains("32.2*"));
    assert!(fs::read_to_string(folder.path().join("plot.svg")).unwrap().contains("published"));
    assert!(succeeded(experiment(folder.path(), "")).contains("counters=1.."));
    assert!(!folder.path().join("none").exists());
}

fn bad_settings_and_profiles_are_named() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("mine.toml"), "version = 1\n[pcie]\nlane = 8\n").unwrap();
    for (words, said) in [
        ("atomics --set counters=0", "`counters` must be a whole number from 1"),
        ("atomics --set qps=1", "no setting `qps`; it has counters"),
        ("atomics --set pcie.lanes=x", "`pcie.lanes` must be"),
    ] {
        assert_failed(experiment(folder.path(), words), 2, &[said]);
    }
    for (words, said) in [
        ("atomics --set limits.atomics=false", "this profile has no atomics"),
        ("atomics --profile cx4", "cannot read the profile cx4"),
        ("atomics --profile mine.toml", "mine.toml: line 3: a profile has no key `pcie.lane`"),
        ("atomics --plot plot.png", "a plot is SVG"),
    ] {
        assert_failed(experiment(folder.path(), words), 125, &[said]);
    }
    for words in ["run --profile mine.toml -- true", "bench --profile mine.toml"] {
        assert_failed(vhca(folder.path(), words).output().unwrap(), 125, &["line 3"]);
    }
}

fn a_flaw_gets_its_advice(Flaw { advice: kind, profile, flawed, mended }: Flaw) {
    crate::cluster::shut_down();
    let folder = guest_programs();
    let [(flawed, before), (mended, after)] = [flawed, mended].map(|arguments| {
        let words = format!("run --sm none --timeout 5m --profile {profile} --advise --stats stats.json -- ./flaws {arguments}");
        let mut command = vhca(folder.path(), &words);
        if kind == HUGE_PAGES {
            // An IOMMU would mend the flaw; see the next test.
            command.env_remove("VHCA_IOMMU");
        }
        let output = command.output().unwrap();
        let report = text(&output.stderr);
        assert_eq!(succeeded(output), "");
        assert!(report.contains("for 32768 requests from 1 core"), "{report}");
        let stats: Value = serde_json::from_slice(&fs::read(folder.path().join("stats.json")).unwrap()).unwrap();
        (report, stats["hcas"][0].clone())
    });
    let heading = format!("* {kind}:");
    assert!(flawed.contains(&heading) && !mended.contains(&heading), "{flawed}{mended}");

    let prediction = flawed.split_once(&heading).unwrap().1.lines().nth(2).unwrap();
    if let Some((_, counter)) = prediction.split_once("; ") {
        let [path, from, "->", to, ..] = counter.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{counter}")
        };
        let saved = (count(&before, path) as f64 - count(&after, path) as f64) / 32768.0;
        let predicted = from.parse::<f64>().unwrap() - to.parse::<f64>().unwrap();
        assert!((0.5..2.0).contains(&(saved / predicted)), "{path} fell by {saved}\n{flawed}");
    }
}

/// Behind an IOMMU the MR is contiguous on the bus, whatever its pages.
fn small_pages_are_no_flaw_behind_an_iommu() {
    crate::cluster::shut_down();
    let words = "run --sm none --timeout 5m --profile cx3 --iommu --advise -- ./flaws small-pages";
    let output = vhca(guest_programs().path(), words).output().unwrap();
    let report = text(&output.stderr);
    succeeded(output);
    assert!(report.contains("for 32768 requests") && !report.contains(HUGE_PAGES), "{report}");
}
