//! Reading perftest's output, and fitting a profile to it.

use proptest::prelude::*;
use vhca_profile::Profile;
use vhca_timing::perftest::{self, Kind, Reading, Test, Verb};

/// A bandwidth test and a latency test, in the layout of perftest 25.01.
const OUTPUT: &str = include_str!("perftest.txt");

fn parse(text: &str) -> Result<Vec<Reading>, String> {
    perftest::parse(text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn the_options_and_the_rows_are_read() {
    let readings = parse(OUTPUT).unwrap();
    let figures = Vec::from_iter(readings.iter().map(|it| (it.test.verb, it.bytes, it.value)));
    assert_eq!(
        figures,
        [(Verb::Write, 2, 5.242_88), (Verb::Write, 65_536, 0.172_615_04), (Verb::Read, 2, 2.69)]
    );
    let test = readings[0].test;
    assert_eq!((test.is_roce, test.mtu.bytes(), test.qps, test.moderation), (true, 1024, 2, 1));
}

#[test]
fn output_as_people_paste_it_gives_the_same_readings() {
    let each_line = |prefix| String::from_iter(OUTPUT.lines().map(|it| format!("{prefix}{it}\n")));
    for text in [
        format!("\u{feff}{}", OUTPUT.replace('\n', "\r\n")),
        format!("Here it is:\n```\n$ ib_write_bw -a node1\n{OUTPUT}```\nThanks"),
        format!("{OUTPUT}$ nproc\n64\n"),
        OUTPUT.replace("1024[B]", "1024B"),
        each_line("> "),
        each_line("    "),
        OUTPUT.replace('\t', "    ").replace(' ', "\u{a0}"),
        OUTPUT.replace('\n', "\n\n"),
    ] {
        assert_eq!(parse(&text), parse(OUTPUT), "{text}");
    }
}

#[test]
fn output_that_is_cut_short_or_garbled_is_named_with_its_line() {
    let up_to = |mark| OUTPUT[..OUTPUT.find(mark).unwrap()].to_owned();
    for (text, expected) in [
        (String::new(), "line 1: the text ends with no perftest output"),
        (up_to("#bytes"), "line 20: the test that begins at line 2 ends here with no results"),
        (up_to("0.172615"), "line 23: this row has 4 of its heading's 5 columns"),
        (up_to("2615"), "line 23: this row's bandwidth and message rate disagree"),
        (OUTPUT.replace("65536", "65x36"), "line 23: column 1 of this row is not a number"),
        (OUTPUT.replace("2.69", "26.9"), "line 43: this row's latency is not between"),
        (OUTPUT.replace("Read Latency", "Raed Latency"), "line 26: another test has begun"),
        (OUTPUT.replace("RDMA_Read Latency Test", ""), "line 27: another test has begun"),
        (up_to("atency Test"), "line 26: another test has begun"),
        (
            OUTPUT.replace(" 65536      10000", " 6S536 1OOOO").replace("10790.1", "1O79O.l"),
            "line 23: column 1",
        ),
        (up_to(" 65536") + " Completion with error at client\n", "line 23: perftest has failed"),
        (OUTPUT.replace("1024[B]", "1000[B]"), "line 10: `Mtu` must be a power of two"),
        (OUTPUT.replace(": RC", ": UD"), "line 5: only tests on RC"),
        (OUTPUT.replace("RDMA_Write BW Test", ""), "line 20: no title"),
    ] {
        let error = parse(&text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

proptest! {
    #[test]
    fn damaged_output_is_refused_or_has_usable_readings(at in 0..OUTPUT.len(), cut in 0..9usize, new in ".{0,4}") {
        let text = format!("{}{new}{}", &OUTPUT[..at], &OUTPUT[(at + cut).min(OUTPUT.len())..]);
        for reading in parse(&text).unwrap_or_default() {
            prop_assert!(reading.value.is_normal() && reading.bytes > 0);
        }
    }
}

/// Fits a few of a card's figures, and checks that the fit gives them back.
fn fit(card: &Profile, base: &str) -> Profile {
    let mut readings = Vec::new();
    for verb in [Verb::Write, Verb::Read] {
        for test in [Kind::Latency, Kind::Bandwidth].map(|kind| Test::new(verb, kind)) {
            readings.extend([8, 4096, 65_536].map(|bytes| Reading {
                test,
                bytes,
                value: test.predict(card, bytes).unwrap().value,
            }));
        }
    }
    let fit = perftest::fit(&readings, &[Profile::named(base).unwrap()]).unwrap();
    for (reading, predicted) in readings.iter().zip(fit.predictions) {
        assert!((predicted / reading.value - 1.0).abs() < 0.05, "{reading:?} {predicted}");
    }
    fit.profile
}

#[test]
fn a_fit_from_another_card_gives_the_figures_back() {
    let profile = fit(&Profile::named("cx7").unwrap(), "cx5");
    assert_eq!(profile.link.gbps, 400);
    assert!(profile.is_assumed("caches.qps") && !profile.is_assumed("link.latency_ns"));
}

#[test]
fn a_fit_finds_a_read_window_that_its_base_lacks() {
    let mut card = Profile::named("cx3").unwrap();
    card.units.read_bytes = 2000;
    assert!(fit(&card, "cx3").units.read_bytes.abs_diff(2000) < 100);
}
