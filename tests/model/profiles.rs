//! Profile files, and the device that one describes.

use vhca_abi::{
    command::{Features, QueryDevice, Status},
    cqe::CqeStatus,
    qp::QpState,
    wqe::SendOpcode,
};
use vhca_hca::Config;
use vhca_profile::{KEYS, Profile, SHIPPED};
use vhca_sim::Sim;

use crate::pair::*;

fn parse(text: &str) -> Result<Profile, String> {
    Profile::parse(text.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn the_default_is_the_plain_device() {
    assert_eq!(Profile::named("default").unwrap().config(), Config::default());
    assert_eq!(parse("version = 1"), Ok(Profile::named("default").unwrap()));
}

#[test]
fn every_shipped_value_is_marked_and_a_copy_of_the_file_is_the_same_card() {
    for (name, text) in SHIPPED {
        assert_eq!(parse(text).ok(), Profile::named(name));
        for line in text.lines().filter(|line| line.contains(" = ") && !line.starts_with("version"))
        {
            assert!(
                ["# published", "# derived: ", "# fitted: ", "# assumed: "]
                    .iter()
                    .any(|mark| line.contains(mark)),
                "{line}"
            );
        }
    }
}

#[test]
fn a_value_is_assumed_until_a_file_sets_it() {
    let own = "version = 1\nbase = 'cx6'\n[caches]\nqps = 500\nwqe_lines = 64 # assumed: a guess";
    let own = parse(own).unwrap();
    let keys = ["caches.keys", "caches.qps", "caches.wqe_lines", "units.count"];
    assert_eq!(keys.map(|key| own.is_assumed(key)), [true, false, true, false]);
}

#[test]
fn a_file_changes_its_base_in_any_of_tomls_spellings() {
    let mut expected = Profile::named("cx3").unwrap();
    expected.set("pcie.lanes", "16").unwrap();
    expected.set("limits.atomics", "false").unwrap();
    for text in [
        "version = 1\nbase = 'cx3'\n[pcie]\nlanes = 16\n[limits]\natomics = false",
        "\u{feff}base = \"cx3\"\r\nversion = 1\r\npcie.lanes = 0x10\r\nlimits = { atomics = false }\r\n",
    ] {
        assert_eq!(parse(text), Ok(expected));
    }
}

#[test]
fn a_wrong_key_or_value_is_named_with_its_line() {
    assert_eq!(parse("").unwrap_err(), "the file must begin with `version = 1`");
    assert_eq!(
        parse("\nversion = 2\nnew = 1").unwrap_err(),
        "line 2: this vhca reads version 1, not 2"
    );
    for (text, expected) in [
        ("base = 'cx4'", "line 2: `base` must be"),
        (
            "[pcie]\nlane = 8",
            "line 3: a profile has no key `pcie.lane`; try pcie.generation, pcie.lanes",
        ),
        ("lanes = 8", "line 2: a profile has no key `lanes`; try pcie.lanes"),
        ("\n[pci]", "line 3: a profile has no key `pci`; its tables are link, pcie"),
        ("[pcie]\nlanes = 0", "line 3: `pcie.lanes` must be a whole number from 1 to 32, not `0`"),
        ("[pcie]\nlanes = -8", "line 3: `pcie.lanes` must be"),
        ("[pcie]\nlanes = 8.5", "not `8.5`"),
        ("[pcie]\nlanes = '8'", "not `'8'`"),
        ("[pcie]\nlanes = 8\nlanes = 4", "line 4: duplicate key"),
        ("[pcie.lanes]", "line 2: `pcie.lanes` must be"),
        ("[limits]\natomics = 0", "line 3: `limits.atomics` must be true or false"),
        ("[limits]\nqueue_depth = 100", "line 3: `limits.queue_depth` must be a power of two"),
        ("[limits]\ninline_bytes = 989", "from 0 to 988"),
    ] {
        let error = parse(&format!("version = 1\n{text}")).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn the_manual_has_every_key() {
    let manual = include_str!("../../Documentation/profiles.md");
    for key in KEYS {
        let row = format!(
            "| `{}` | {} | {} |",
            key.name,
            key.meaning,
            key.values().replace("a whole number from ", "")
        );
        assert!(manual.contains(&row), "{row}");
    }
}

#[test]
fn a_weak_card_reports_what_it_lacks_and_refuses_it() {
    let mut sim = Sim::new(2, parse(include_str!("../guest/weak.toml")).unwrap().config()).unwrap();
    let info = sim.command(0, &QueryDevice::default()).unwrap();
    assert_eq!((info.max_inline, info.max_reads, info.features), (20, 4, Features::NONE));

    let [a, b] = [0, 1].map(|node| End::new(&mut sim, node));
    assert_eq!(sim.create_srq(&a.context, 1, 1, None).err(), Some(Status::BAD_OPCODE));
    let reads = |reads| settings(|qp| (qp.requester_reads, qp.responder_reads) = (reads, reads));
    assert_eq!(sim.connect(&a.qp, &b.qp, reads(5), QpState::RTS), Err(Status::BAD_PARAMETER));

    for (requester_is_weak, status) in
        [(true, CqeStatus::LOCAL_QP_OPERATION), (false, CqeStatus::REMOTE_INVALID_REQUEST)]
    {
        if !requester_is_weak {
            sim.fabric.slot(0).0.configure(Config::default());
            sim.probe(0).unwrap();
        }
        let (a, b) = connected_ends(&mut sim, [0, 1], reads(4));
        let mut pair = Pair { sim, a, b };
        pair.post(1, SendOpcode::READ, 0, 8);
        pair.post(2, SendOpcode::FETCH_ADD, 0, 8);
        assert_eq!((pair.settle(), pair.b.word(0)), (vec![(1, OK), (2, status)], 0));
        sim = pair.sim;
    }
}
