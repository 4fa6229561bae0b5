//! Dumps of real fabrics, and the nodes that are put on them.

#[path = "../dumps/fat_tree.rs"]
mod fat_tree;

use proptest::sample::Index;
use vhca_fabric::{Addressing, Topology};
use vhca_hca::CacheSize;
use vhca_sim::Sim;

const SITE: &str = include_str!("../dumps/site.txt");
const REPORT: &str = include_str!("../dumps/plafrim.txt");
const IBSIM: &str = "# Two switches.\nSwitch 8 \"One\"\n[1] \"Hca1\"[1]\n[2] \"Hca2\" [2] w=1\n[3] \"Two\"[3] w=12 s=7 e=3\n\n\
    Switch 8 \"Two\"\n[3] \"One\"[3]\n\nHca 2 \"Hca1\"\n[1] \"One\"[1]\n\ncaguid=0x500\nHca 2 \"Hca2\"\n[2] \"One\"[2]\n";

fn read(text: &str) -> Topology {
    Topology::parse(text.as_bytes()).unwrap()
}

fn problem(text: &str) -> String {
    Topology::parse(text.as_bytes()).unwrap_err().to_string()
}

fn line_of(text: &str, part: &str) -> usize {
    1 + text.lines().position(|line| line.contains(part)).unwrap()
}

#[test]
fn ids_ports_and_rates_are_kept() {
    for (dump, lines) in [
        (
            SITE,
            &[
                r#"{ name = "leaf-a", ports = 65, description = "MF0;leaf-a:MQM9700/U1", guid = "0xfc6a1c0300a00010", lids = [101], vendor = 0x2c9, device = 0xd2f2 }"#,
                r#"{ name = "H-0002c90300b00040", description = "localhost HCA-1", guid = "0x0002c90300b00040", lids = [41]"#,
                r#"system_guid = "0x0002c90300b00083", port_guids = ["0x0002c90300b00081", "0x0002c90300b00082"], lids = [81, 82]"#,
                r#"{ from = 'Old # switch "B":1', to = "store01 HCA-1:2", speed = "FDR10" }"#,
                r#"{ from = "spine:149", to = "spine/RT:2", width = "1X", speed = "XDR" }"#,
            ][..],
        ),
        (
            REPORT,
            &[
                r#"{ name = "manumanu HCA-1", guid = "0x0002c903004e26b1", lids = [139] }"#,
                r#"to = "dancharia HCA-2:1", speed = "DDR" }"#,
            ],
        ),
        (
            IBSIM,
            &[
                r#"{ name = "Two", ports = 8, guid = "0x0000000000200001" }"#,
                r#""0x0000000000000502"] }"#,
                r#"{ from = "One:2", to = "Hca2:2", width = "1X", speed = "SDR" }"#,
                r#"{ from = "One:3", to = "Two:3", width = "12X" }"#,
            ],
        ),
    ] {
        let topology = read(dump);
        let toml = topology.to_toml();
        lines.iter().for_each(|line| assert!(toml.contains(line), "no {line} in {toml}"));
        assert_eq!((read(&toml).to_toml(), topology.warnings), (toml, Vec::new()));
    }
}

#[test]
fn toml_that_is_written_reads_the_same() {
    for entry in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../qemu-config/topologies"))
            .unwrap()
    {
        let topology = read(&std::fs::read_to_string(entry.unwrap().path()).unwrap());
        assert_eq!(format!("{:?}", read(&topology.to_toml())), format!("{topology:?}"));
    }
}

#[test]
fn a_dump_reads_the_same_however_it_was_saved_or_pasted() {
    for dump in [SITE, REPORT, IBSIM] {
        for variant in [
            format!("\u{feff}{}", dump.replace('\n', "\r\n")),
            dump.replace('\n', "\r"),
            dump.replace('\t', "    ").replace('\n', "  \n"),
            dump.replace(['\t', ' '], "\u{a0}"),
            dump.replace("\n\n", "\n").trim_end().into(),
            dump.lines().map(|line| format!("> {line}\n")).collect(),
            format!(
                "```\n[root@login01 ~]# ibnetdiscover\nibwarn: [3014] mad_rpc: _do_madrpc failed\n{dump}[root@login01 ~]#\n```\n"
            ),
        ] {
            assert!(read(&variant).to_toml() == read(dump).to_toml(), "{variant}");
        }
    }
    let grouped =
        SITE.replace("[33]", "[33][ext 2]").replace("\nvendid", "\nChassis 1 (guid 0x1)\n\nvendid");
    let full = SITE.replace("DR\n", "DR s=4 w=2 v=4\n");
    assert_eq!(
        [grouped, full].map(|it| read(&it).to_toml()),
        [(); 2].map(|()| read(SITE).to_toml())
    );
}

#[test]
fn a_contradiction_is_refused_with_both_lines() {
    let [login, gpu] = ["[1](2c90300b00010) \t\"S-", "[1](2c90300b00020) \t\"S-"];
    for (wrong, right, other, cause) in [
        (
            "00a00010\"[7]\t\t# lid 11",
            "00a00010\"[1]\t\t# lid 11",
            "\"H-0002c90300b00010\"[1]",
            "has two different links",
        ),
        (
            "[1](2c90300b00099) \t\"S-",
            login,
            "\"H-0002c90300b00010\"[1]",
            "give one port two GUIDs",
        ),
        ("[2](2c90300b00020) \t\"S-", gpu, "Ca\t1 \"H-0002c90300b00020\"", "has no port 2"),
        (
            "caguid=0x2c90300b00011",
            "caguid=0x2c90300b00010",
            "Ca\t1 \"H-0002c90300b00010\"",
            "is not that of its id",
        ),
        (
            "Ca 1 \"H-0002c90300b00010\"",
            "Ca\t1 \"H-0002c90300b00020\"",
            "Ca\t1 \"H-0002c90300b00010\"",
            "has two records",
        ),
    ] {
        let text = SITE.replacen(right, wrong, 1);
        let problem = problem(&text);
        let has_line = |part| problem.contains(&format!("\n  line {}: ", line_of(&text, part)));
        assert!(problem.contains(cause) && has_line(wrong) && has_line(other), "{problem}");
    }
    let twice = SITE.replace("2c90300b00082", "2c90300b00072");
    assert!(problem(&twice).starts_with("the GUID 0x0002c90300b00072 is used twice\n  line"));
}

#[test]
fn what_is_doubtful_is_read_with_a_warning() {
    let disagreeing = read(&SITE.replacen("4xXDR", "1xXDR", 1));
    let [warning] = &disagreeing.warnings[..] else { panic!() };
    assert!(warning.contains("disagree, so it is taken as 1X XDR") && warning.lines().count() == 3);
    let warning = |text: &str| read(text).warnings.concat();
    assert!(warning(&SITE.replace("xNDR", "xGDR")).contains("speed is not known"));
    assert!(warning(&SITE.replacen("lid 21 ", "lid 99 ", 1)).contains("one port two LIDs"));
    assert!(warning(&SITE.replace("lid 21 ", "lid 11 ")).contains("two ports have the LID 11"));
    let start = REPORT.lines().take(REPORT.lines().count() - 100).collect::<Vec<_>>().join("\n");
    assert!(warning(&start).contains("from one end only"));
    assert!(read(&SITE.replace("2xHDR", "2x???")).warnings[0].contains("taken as 2X EDR"));
}

#[test]
fn a_dump_that_is_cut_short_or_wrapped_never_passes_in_silence() {
    let whole = read(SITE).to_toml();
    let start = SITE.find("\n[1]").unwrap() + 3;
    let cut = (start..SITE.len()).map(|end| SITE[..end].to_owned());
    let wrap = |width| {
        SITE.lines()
            .flat_map(|line| line.as_bytes().chunks(width))
            .map(|it| format!("{}\n", str::from_utf8(it).unwrap()))
            .collect()
    };
    for text in cut.chain((40..120).map(wrap)) {
        if let Ok(topology) = Topology::parse(text.as_bytes()) {
            assert!(!topology.warnings.is_empty() || topology.to_toml() == whole, "{text}");
        }
    }
    assert!(problem(&SITE.replace('"', "\u{201d}")).contains("with plain quotes"));
    assert!(problem(&format!("include \"other\"\n{IBSIM}")).contains("none of ibsim's includes"));
    assert!(problem("CA: login01 mlx5_0:\n").starts_with("this is neither TOML"));
}

#[test]
fn nodes_go_on_hcas_by_count_or_by_name() {
    let nodes = |topology: &Topology| {
        (0..topology.nodes())
            .map(|node| topology.hcas_of(node).collect::<Vec<_>>().join("+"))
            .collect::<Vec<_>>()
    };
    let mut site = read(&SITE.replace("node 0002c90300b00010", "node 0002c90300b00020"));
    site.place_by_count(4).unwrap();
    assert_eq!(
        nodes(&site),
        ["gpu01 mlx5_0", "ancient HCA-1", "gpu01 mlx5_1", "H-0002c90300b00040"]
    );
    site.place_by_names(&["gpu01 mlx5_0".into(), "store01".into()]).unwrap();
    assert_eq!(
        [0, 1].map(|node| site.attachment(node).map(|it| (it.port, it.is_manager))),
        [Some((1, true)), Some((2, false))]
    );
    assert!(site.place_by_count(9).unwrap_err().ends_with("only 8 qualify"));

    let mut place = |names: &[&str]| {
        site.place_by_names(&names.iter().map(|&it| it.into()).collect::<Vec<_>>())
            .map(|()| nodes(&site))
    };
    assert_eq!(
        place(&["0x2c90300b00050", "gpu01"]).unwrap(),
        ["H-0002c90300b00050", "gpu01 mlx5_0+gpu01 mlx5_1"]
    );
    assert!(place(&["localhost"]).unwrap_err().contains("name one of H-0002c90300b00040, H-"));
    assert!(place(&["gpu01", "gpu01 mlx5_1"]).unwrap_err().contains("named twice"));
    assert!(place(&["spine"]).unwrap_err().starts_with("there is no HCA `spine`"));
}

#[test]
fn a_rule_names_a_port_by_name_description_guid_or_node() {
    let mut site = read(SITE);
    site.place_by_count(1).unwrap();
    let sim = Sim::with_topology(&site, Addressing::Managed, CacheSize::default()).unwrap();
    let check = |place| {
        sim.fabric
            .check_rule(&format!("link-down={place}").parse().unwrap())
            .map_err(|error| error.to_string())
    };
    for place in [
        "leaf-a:33",
        "MF0;leaf-a:MQM9700/U1:33",
        "MF0;leaf-a:MQM9700/U1",
        "S-fc6a1c0300a00010:2",
        "node0",
        "store01:2",
    ] {
        assert_eq!(check(place), Ok(()));
    }
    assert!(check("localhost HCA-1").unwrap_err().contains("several HCAs or switches match"));

    let mut hosts = read(&SITE.replace("store01", "node00").replace("store02", "node0"));
    hosts.place_by_count(1).unwrap();
    let sim = Sim::with_topology(&hosts, Addressing::Managed, CacheSize::default()).unwrap();
    let check =
        |place| sim.fabric.check_rule(&format!("link-down={place}").parse().unwrap()).is_ok();
    assert_eq!(["node00:2", "node00:1", "node0"].map(check), [true, false, false]);
}

#[test]
fn the_cost_of_loading_grows_in_step_with_the_size() {
    let [small, large] = [5, 25].map(|pods| {
        let text = fat_tree::fat_tree(pods);
        allocation_counter::measure(|| {
            let mut topology = read(&text);
            topology.place_by_count(1).unwrap();
            assert_eq!(topology.survey().links.len() as u64, 1200 * pods);
            Sim::with_topology(&topology, Addressing::Managed, CacheSize::default()).unwrap();
        })
    });
    assert!(
        large.bytes_max < 200 << 20 && large.bytes_total < 6 * small.bytes_total,
        "{small:?} {large:?}"
    );
}

proptest::proptest! {
    #[test]
    fn no_edit_of_a_dump_causes_a_panic(
        dump in proptest::sample::select(vec![SITE, IBSIM, &REPORT[REPORT.len() - 2000..]]),
        edits in proptest::collection::vec((proptest::prelude::any::<Index>(), 0..4usize, "[0-9fx\\[\\]()\"'#=+ \né-]{0,3}"), 1..4),
    ) {
        let mut text: Vec<char> = dump.chars().collect();
        for (place, length, new) in edits {
            let start = place.index(text.len() - length);
            text.splice(start..start + length, new.chars());
        }
        if let Ok(mut topology) = Topology::parse(String::from_iter(text).as_bytes()) {
            assert_eq!(read(&topology.to_toml()).to_toml(), topology.to_toml());
            if topology.place_by_count(1).is_ok() {
                Sim::with_topology(&topology, Addressing::Preset, CacheSize::default()).unwrap();
            }
        }
    }
}
