//! Topology files, and the routes that a fabric gives itself.

use vhca_abi::{ids::Lid, wqe::SendOpcode};
use vhca_fabric::{Addressing, MAX_FILE_BYTES, Topology};
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};

use crate::pair::*;

pub const FAT_TREE: &str = include_str!("../../qemu-config/topologies/fat-tree.toml");
pub const PAIR: &str = include_str!("../../qemu-config/topologies/pair.toml");
const STAR: &str = include_str!("../../qemu-config/topologies/star.toml");

const HOST: &str = "[[host]]\nname = 'x'\naddress = '127.0.0.1:1'\n";

pub fn fabric(text: &str, addressing: Addressing) -> Sim {
    let topology = Topology::parse(text.as_bytes()).unwrap();
    Sim::with_topology(&topology, addressing, CacheSize::default()).unwrap()
}

pub fn pair_on(text: &str, settings: Settings) -> Pair {
    let mut sim = fabric(text, Addressing::Preset);
    let (a, b) = connected_ends(&mut sim, [0, 1], settings);
    Pair { sim, a, b }
}

fn problem(bytes: impl AsRef<[u8]>) -> String {
    Topology::parse(bytes.as_ref()).unwrap_err().to_string()
}

#[test]
fn each_shipped_topology_carries_data() {
    for text in [PAIR, STAR, FAT_TREE] {
        let mut pair = pair_on(text, Settings::default());
        pair.a.mr.memory.write(0, &pattern(1, 5000));
        pair.post(1, SendOpcode::WRITE, 0, 5000);
        assert_eq!(pair.settle(), [(1, OK)]);
        assert_eq!(pair.b.mr.memory.read(0, 5000), pattern(1, 5000));
        assert_eq!(pair.sim.lid(0), Lid(1));
        assert_eq!(pair.sim.fabric.stats().hcas[0].links[0].packets, 5);
    }
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let read = |text: &str| format!("{:?}", Topology::parse(text.as_bytes()).unwrap());
    let mws = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(read(&mws(FAT_TREE)), read(FAT_TREE));
    let wrong = FAT_TREE.replace("spine1:2", "spine1:3");
    assert_eq!(problem(mws(&wrong)), problem(wrong));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (mistake, said) in [
        ("[[hca]]\nname = 'a'", "line 6: the name `a` is used twice"),
        ("[[hca]]\nname = 'b:1'", "line 6: a name has no colon"),
        ("[[hca]]\nname = \"b\\n\"", "line 6: a name has no control character, and this has '\\n'"),
        (
            &format!("[[hca]]\nname = '{}'", "é".repeat(33)),
            "line 6: a name has 1 to 64 bytes, and this has 66",
        ),
        ("ports = 3", "line 5: an HCA's ports must be 1 to 2, not 3"),
        ("ports =\u{a0}2", "line 5: this line has a no-break space"),
        ("```", "line 5: this line is a Markdown fence"),
        ("prots = 1", "line 5: unknown field `prots`"),
        ("ports = 'two'", "line 5: invalid type"),
        ("[[switch]]\nname = 's'", "line 5: missing field `ports`"),
        ("[[switch]]\nname = 's'\nports = 255", "line 7: a switch's ports must be 1 to 254"),
        ("[[hca]]\nname = 'b'\nnode = 2", "no HCA has `node = 1`"),
        ("[[link]]\nfrom = 'a'\nto = 'b'", "line 7: there is no HCA or switch `b`"),
        ("[[link]]\nfrom = 'a'\nto = 'a:1'", "line 7: `a:1` already has a link"),
        ("[[link]]\nfrom = 'a:0'\nto = 'a'", "line 6: there is no `a:0`"),
        ("[[link]]\nfrom = 'a'\nto = 'a'\nwidth = '3X'", "line 8: a link's width is one of"),
        ("host = 'x'", "line 5: there is no host `x`"),
        ("[[host]]\nname = 'x'\naddress = 'x:1'", "line 7: `x:1` is not one machine's IP address"),
        ("[[host]]\nname = 'x'\naddress = '0.0.0.0:1'", "line 7: `0.0.0.0:1` is not one machine's"),
        ("[[host]]\nname = 'x'\naddress = '[::1]:0'", "line 7: `[::1]:0` is not one machine's"),
        (&format!("{HOST}{HOST}"), "line 9: there are two hosts `x`"),
        (
            &format!("{HOST}{}", HOST.replace("'x'", "'y'")),
            "line 10: the host `x` has this address too",
        ),
        (
            &format!("{HOST}[[host]]\nname = 'y'\naddress = '[::1]:1'"),
            "line 10: the host `x` has the other version",
        ),
        (
            &format!(
                "{HOST}{}[[hca]]\nname = 'b'\nnode = 0\nhost = 'y'",
                HOST.replace("'x'", "'y'").replace(":1", ":2")
            ),
            "line 13: node 0 already has an HCA on the host `x`",
        ),
        ("guid = '12'", "line 5: a GUID is 0x and up to 16"),
        (
            "guid = '0x1'\n[[hca]]\nname = 'b'\nguid = '0x01'",
            "line 6: `a` on line 2 has the GUID 0x0000000000000001 too",
        ),
        (
            "lids = [1, 2]",
            "line 5: expected 1 entries, one for each port or one for a switch, but found 2",
        ),
        ("lids = [49152]", "line 5: a port's LID is below 49152"),
        ("prefix = '0x1'", "line 5: only a switch has a `prefix`"),
        ("[[router]]\nname = 'r'\nnode = 1", "line 7: only an HCA has a `node`"),
        ("[[link", "line 5: "),
    ] {
        let problem = problem(format!("version = 1\n[[hca]]\nname = 'a'\nnode = 0\n{mistake}"));
        assert!(problem.starts_with(said), "{mistake}: {problem}");
    }
    assert_eq!(problem("version = 2\nnew = 1"), "line 1: this vhca reads version 1, not 2");
    assert_eq!(problem(""), "the file must begin with `version = 1`");
    assert!(problem(b"\xff\xfev\0").starts_with("line 1: this is not UTF-8"));
}

#[test]
fn the_size_limits_are_exact() {
    let file = |hcas: usize| {
        let idle: String = (1..hcas).map(|hca| format!("[[hca]]\nname = 'h{hca}'\n")).collect();
        format!("version = 1\n[[hca]]\nname = 'a'\nnode = 0\n{idle}")
    };
    assert_eq!(Topology::parse(file(20_000).as_bytes()).unwrap().nodes(), 1);
    assert_eq!(problem(file(20_001)), "line 40003: a topology has at most 20000 HCAs");
    assert_eq!(problem(vec![b'#'; MAX_FILE_BYTES + 1]), "a topology has at most 32 MiB");
}

#[test]
fn the_longest_route_carries_data_and_a_longer_one_is_refused() {
    let chain = |switches: usize| {
        let link = |from: &str, to: &str| format!("[[link]]\nfrom = '{from}'\nto = '{to}'\n");
        let mut text =
            "version = 1\nhca = [{ name = 's0', node = 0 }, { name = 'b', node = 1 }]\n".to_owned();
        for switch in 1..=switches {
            text += &format!("[[switch]]\nname = 's{switch}'\nports = 2\n");
            text += &link(&format!("s{}", switch - 1), &format!("s{switch}"));
        }
        text + &link(&format!("s{switches}"), "b")
    };
    let mut pair = pair_on(&chain(62), Settings::default());
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(
        problem(chain(63)),
        "a route has at most 63 links, and the shortest from `s0` to `b` has 64"
    );
}

#[test]
fn a_rule_can_name_an_hca_of_any_name() {
    let names = "hca = [{ name = ' a, \"b\"=c ', node = 0 }, { name = '\"d', node = 1 }]";
    let text = format!("version = 1\n{names}\nlink = [{{ from = ' a, \"b\"=c ', to = '\"d' }}]");
    let sim = fabric(&text, Addressing::Preset);
    for rule in [r#"drop, from=" a, ""b""=c " ,to="d"#, r#"link-down=" a, ""b""=c :1",for=1s"#] {
        sim.fabric.check_rule(&rule.parse().unwrap()).unwrap();
    }
}

#[test]
fn a_vm_that_the_manager_could_not_reach_is_named() {
    let lost =
        |text: &str| Topology::parse(text.as_bytes()).unwrap().out_of_reach().map(String::from);
    let without =
        |word| FAT_TREE.lines().filter(|line| !line.contains(word)).collect::<Vec<_>>().join("\n");
    assert_eq!([PAIR, STAR, FAT_TREE, &without("spine0:")].map(lost), [const { None }; 4]);
    for (word, hca) in [("leaf0:1", "node0"), ("leaf1:1", "node1"), ("to = \"spine", "node1")] {
        assert_eq!(lost(&without(word)).as_deref(), Some(hca));
    }
}
