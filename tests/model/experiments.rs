//! The model against published measurements, and the shapes that it must have.

use std::collections::HashMap;

use vhca_profile::Profile;
use vhca_timing::{
    experiments::{
        self, Experiment, Outcome,
        published::{self, Use},
    },
    model::Resource,
};

fn run_on(profile: &Profile, name: &str, chosen: &[(&str, u32)]) -> Vec<Outcome> {
    let experiment = Experiment::named(name).unwrap();
    let [trial] = &experiment.trials(profile, chosen)[..] else {
        panic!("{name} {chosen:?} is not one place")
    };
    experiment.run(profile, &trial.settings).unwrap()
}

/// The main figure of each variant.
fn figures(profile: &str, name: &str, chosen: &[(&str, u32)]) -> Vec<f64> {
    run_on(&Profile::named(profile).unwrap(), name, chosen)
        .iter()
        .map(|outcome| outcome.figures[0].1)
        .collect()
}

/// Also checks the row that the manual has for each figure.
fn check_published(profile: &str) {
    let manual = include_str!("../../Documentation/calibration.md");
    let mut runs = HashMap::new();
    let mut wrong = String::new();
    for point in published::ALL.iter().filter(|point| point.profile == profile) {
        let outcomes = runs
            .entry((point.experiment, point.settings, point.changes))
            .or_insert_with(|| run_on(&point.card().unwrap(), point.experiment, point.settings));
        let ours =
            outcomes.iter().find(|outcome| outcome.variant == point.variant).unwrap().figures[0].1;
        let error = ours / point.value - 1.0;
        let settings: Vec<_> =
            point.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let mark = if point.changes.is_empty() { "" } else { " †" };
        let row = format!(
            "| {profile} | `{}` {}{mark} | {} | {} | {ours:.*} | {:+}% | {} |",
            point.experiment,
            settings.join(" "),
            point.variant,
            point.value,
            if ours < 10.0 { 2 } else { 1 },
            (100.0 * error).round() + 0.0,
            if point.used == Use::Fitted { "fitted" } else { "checked" },
        );
        assert!(error.abs() <= 0.2, "{row}");
        if !manual.contains(&row) {
            wrong += &(row + "\n");
        }
    }
    assert!(wrong.is_empty(), "Documentation/calibration.md should have:\n{wrong}");
}

#[test]
fn cib_is_within_a_fifth_of_every_published_figure() {
    check_published("cib");
}

#[test]
fn cx3_is_within_a_fifth_of_every_published_figure() {
    check_published("cx3");
}

#[test]
fn cx5_is_within_a_fifth_of_every_published_figure() {
    check_published("cx5");
}

#[test]
fn cx6_is_within_a_fifth_of_every_published_figure() {
    check_published("cx6");
}

#[test]
fn cx7_is_within_a_fifth_of_every_published_figure() {
    check_published("cx7");
}

#[test]
fn at_most_half_of_the_old_cards_rates_are_fitted() {
    let old = || published::ALL.iter().filter(|point| ["cx3", "cib"].contains(&point.profile));
    let rates = || old().filter(|point| point.experiment != "latency");
    assert_eq!(
        (rates().count(), rates().filter(|point| point.used == Use::Fitted).count()),
        (38, 19)
    );
}

#[test]
fn reads_peak_at_the_published_window_and_then_fall() {
    for (profile, published) in [("cx3", 16), ("cib", 512)] {
        let windows = [published / 2, published, published * 2, published * 4];
        let rates =
            windows.map(|window| figures(profile, "wqe-cache", &[("outstanding", window)])[0]);
        let [half, peak, twice, four_times] = rates;
        assert!(half < peak && twice < peak && four_times < 0.8 * peak, "{profile}: {rates:?}");
    }
}

#[test]
fn sharing_costs_on_an_old_card_too() {
    let [own, uars, qp] = figures("cib", "sharing", &[("cores", 64)])[..] else { panic!() };
    assert!(qp < uars / 10.0 && uars < own, "{own} {uars} {qp}");
}

#[test]
fn a_long_message_takes_its_time_on_the_link() {
    let us = figures("cx7", "latency", &[("size", 1 << 22)])[0];
    let on_the_link = f64::from(1 << 22) * 8.0 / 400e3;
    assert!((1.0..1.1).contains(&(us / on_the_link)), "{us}");
}

#[test]
fn cx3_slows_beyond_100_mrs_or_4_mb_unless_the_pages_are_huge() {
    let rates = |mrs, kib| figures("cx3", "mr-cache", &[("regions", mrs), ("kib", kib)]);
    let peak = rates(1, 4)[0];
    assert!(rates(100, 4)[0] > 0.95 * peak && rates(200, 4)[0] < 0.5 * peak);
    let fits = rates(1, 4096);
    let too_large = rates(1, 8192);
    assert!(fits[0] > 0.95 * peak && too_large[0] < 0.5 * peak && too_large[1] > 0.95 * peak);
}

#[test]
fn registering_beats_copying_from_16_to_32_kb_and_a_cache_lowers_that() {
    for profile in ["cx3", "cib"] {
        let [small, medium, large] =
            [512, 8192, 32_768].map(|size| figures(profile, "registration", &[("size", size)]));
        let [copy, register, cached] = [0, 1, 2];
        let profile = (profile, &small, &medium, &large);
        assert!(small[copy] < small[cached], "{profile:?}");
        assert!(medium[cached] < medium[copy] && medium[copy] < medium[register], "{profile:?}");
        assert!(large[register] < large[copy], "{profile:?}");
    }
}

#[test]
fn receive_memory_grows_with_the_peers_unless_the_queue_is_shared() {
    let [few, many] = [8, 128].map(|peers| figures("cib", "srq", &[("peers", peers)]));
    assert_eq!((many[0] / few[0], many[1] / few[1]), (16.0, 1.0));
}

#[test]
fn dispersion_lowers_contention_and_reorders_packets() {
    let outcomes = run_on(&Profile::named("cib").unwrap(), "dispersion", &[("flows", 4)]);
    let [contention, out_of_order] = [0, 1]
        .map(|figure| outcomes.iter().map(|outcome| outcome.figures[figure].1).collect::<Vec<_>>());
    assert!(contention[1].max(contention[2]) < 0.75 * contention[0], "{contention:?}");
    assert!(
        out_of_order[0] == 0.0 && out_of_order[1].min(out_of_order[2]) > 0.0,
        "{out_of_order:?}"
    );
}

#[test]
fn a_resource_that_is_made_scarce_becomes_the_limit_at_its_own_rate() {
    // A batch of 16 SENDs of 60 bytes is 2,434 bytes on PCIe, and a SEND is 98 on the link.
    for (key, value, resource, mops) in [
        ("pcie.lanes", "1", Resource::PcieToDevice, 984.6 * 16.0 / 2434.0),
        ("link.gbps", "1", Resource::Link, 200.0 / 98.0),
        ("cpu.wqe_ns", "1000", Resource::Core, 4.0),
        ("units.send_ns", "1000", Resource::SendUnit, 3.85),
    ] {
        let mut profile = Profile::named("cib").unwrap();
        profile.set(key, value).unwrap();
        let outcome = &run_on(&profile, "doorbell", &[("batch", 16), ("cores", 4)])[0];
        assert!(
            outcome.limit == Some(resource) && (outcome.figures[0].1 / mops - 1.0).abs() < 0.02,
            "{key}: {outcome:?}"
        );
    }
}

#[test]
fn every_experiment_runs_at_the_least_of_all_its_settings() {
    let profile = Profile::named("cx3").unwrap();
    for experiment in experiments::ALL {
        let least: Vec<_> = experiment
            .settings
            .iter()
            .map(|setting| (setting.name, *setting.range.start()))
            .collect();
        let outcomes = run_on(&profile, experiment.name, &least);
        assert!(
            !outcomes.is_empty() && outcomes.iter().all(|outcome| outcome.figures[0].1.is_normal()),
            "{outcomes:?}"
        );
    }
}

#[test]
fn a_page_fault_costs_more_than_a_prefetch_and_present_pages_cost_nothing() {
    let [pin, fault, prefetch, present] = figures("cib", "paging", &[("size", 1 << 16)])[..] else {
        panic!()
    };
    assert!(
        present < prefetch && prefetch < pin && pin < fault,
        "{pin} {fault} {prefetch} {present}"
    );
    let later = figures("cib", "paging", &[("size", 1 << 16), ("wake", 110)]);
    assert!((later[1] - fault - 100.0).abs() < 0.1 && later[3] == present, "{later:?}");
}

#[test]
fn each_posted_tag_costs_whoever_searches_the_list() {
    let [short, long] = [1, 1001].map(|posted| figures("cib", "matching", &[("posted", posted)]));
    // A core touches a line in 16 ns, and the card compares in 8.
    assert!(
        (long[0] - short[0] - 16.0).abs() < 0.1 && (long[1] - short[1] - 8.0).abs() < 0.1,
        "{short:?} {long:?}"
    );
}

#[test]
fn atomics_on_device_memory_wait_for_no_round_trip() {
    let outcomes = run_on(&Profile::named("cib").unwrap(), "device-atomics", &[("counters", 1)]);
    let [host, device] = [0, 1].map(|variant| &outcomes[variant].figures);
    assert!(device[0].1 > 4.0 * host[0].1, "{outcomes:?}");
    assert!(
        host[2].1 > 0.99 && device[2..] == [("dma_reads", 0.0), ("dma_writes", 0.0)],
        "{outcomes:?}"
    );
}

#[test]
fn one_setting_of_mr_cache_is_one_place_and_too_much_is_refused() {
    assert_eq!(figures("cx3", "mr-cache", &[("regions", 100)]).len(), 1);
    let profile = Profile::named("cib").unwrap();
    let experiment = Experiment::named("doorbell").unwrap();
    let trials = experiment.trials(&profile, &[("cores", 128), ("qps", 64), ("batch", 1024)]);
    assert!(
        experiment.run(&profile, &trials[0].settings).unwrap_err().to_string().contains("at most")
    );
}
