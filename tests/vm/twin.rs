//! A twin of a real fabric under stock tools: dumps, bad cables, paced links and routers.

#[path = "../dumps/fat_tree.rs"]
mod fat_tree;

use std::{collections::BTreeSet, fs, path::Path};

use libtest_mimic::Trial;
use regex::Regex;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::{self, Cluster, Shape, guest_programs},
    host::{status_field, succeeded, text, vhca},
    subnet::{assert_says, sh},
};

const SITE: &str = include_str!("../dumps/site.txt");
const REPORT: &str = include_str!("../dumps/plafrim.txt");

pub fn trials() -> Vec<Trial> {
    let paced = Shape::new("paced", "--topology cluster --pace 0.002");
    let mut trials = vec![
        paced.trial("ibqueryerrors_names_a_bad_cable_and_no_other", bad_cable),
        paced.trial("a_link_trains_down_and_ibportstate_changes_one", training),
        paced.trial("a_node_gets_its_share_of_a_congested_port", congestion),
    ];
    trials.extend(crate::without_vm(crate::trials!("twin": a_dump_is_summarised_converted_and_drawn, a_file_past_the_limit_is_refused)));
    trials.extend(crate::on_one_core(
        crate::trials!("twin": a_dump_is_discovered_again_under_the_sites_files),
    ));
    trials.extend(crate::slow(crate::trials!("twin":
        a_real_report_is_discovered_again,
        ten_thousand_hcas_are_discovered_again,
        a_ring_deadlocks_under_minhop_and_under_no_safe_engine,
        files_that_opensm_cannot_use_fail_the_boot,
    )));
    trials.push(crate::trial("twin::data_crosses_a_router", routed));
    trials
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn run(folder: &Path, options: &str, script: &str) -> String {
    succeeded(
        vhca(folder, &format!("run --timeout 20m {options} -- bash -euc"))
            .arg(script)
            .output()
            .unwrap(),
    )
}

/// The lines of a dump that say what the fabric is, in any order and with any spaces.
fn facts(dump: &str, ignored: &str) -> BTreeSet<String> {
    let ignored = Regex::new(ignored).unwrap();
    let lines = dump
        .lines()
        .map(|line| ignored.replace_all(line, "").split_whitespace().collect::<Vec<_>>().join(" "));
    lines.filter(|line| !line.is_empty()).collect()
}

#[track_caller]
fn assert_same(found: &str, dump: &str, ignored: &str) {
    let [found, dump] = [found, dump].map(|it| facts(it, ignored));
    let difference: Vec<_> = found.symmetric_difference(&dump).take(20).collect();
    assert!(difference.is_empty() && dump.len() > 50, "{difference:#?}");
}

fn a_dump_is_summarised_converted_and_drawn() {
    let folder =
        folder_with(&[("report", REPORT), ("site", &SITE.replace("ancient", "<a> & $(b)"))]);
    let topology = |words: &str| {
        succeeded(vhca(folder.path(), &format!("topology {words}")).output().unwrap())
    };
    assert!(topology("report").starts_with("125 HCAs, 9 switches and 201 links, in 1 subnet\n"));
    let summary: Value = serde_json::from_str(&topology("cluster --json")).unwrap();
    assert_eq!(
        summary["tiers"][0],
        serde_json::json!({"switches": 4, "down_gbps": 1600.0, "up_gbps": 1600.0, "oversubscription": 1.0})
    );

    fs::write(
        folder.path().join("site.toml"),
        topology("site --nodes gpu01 --toml --plot site.svg"),
    )
    .unwrap();
    let summary = topology("site.toml");
    assert_eq!(summary, topology("site --nodes gpu01"));
    assert!(
        Regex::new(r"HCA-1:1 +1X SDR +4X NDR\n(?s).*node0 +gpu01 mlx5_0, gpu01 mlx5_1\n")
            .unwrap()
            .is_match(&summary),
        "{summary}"
    );
    let picture = fs::read_to_string(folder.path().join("site.svg")).unwrap();
    assert!(picture.contains("&lt;a&gt; &amp; $(b)") && !picture.contains("<a>"));
}

fn a_file_past_the_limit_is_refused() {
    let output = vhca(Path::new("/"), "topology /dev/zero").output().unwrap();
    assert_eq!(
        (output.status.code(), text(&output.stderr).as_str()),
        (Some(125), "vhca: /dev/zero: a topology has at most 32 MiB\n")
    );
}

/// The node is on an HCA whose only link is FDR10, on port 2.
fn a_dump_is_discovered_again_under_the_sites_files() {
    let configuration = "\u{feff}guid 0x1234\r\nlog_file /absent/log\r\nrouting_engine updn\r\nroot_guid_file /site/roots\r\n\
        qos TRUE\r\nqos_vlarb_low 0:8,1:24\r\nqos_sl2vl 0,1,1,1,1,1,1,1,1,1,1,1,1,1,1,15\r\n";
    let partitions = "Default=0x7fff,ipoib: ALL=full;\r\nBlue=0x42: 0x2c90300b00072=full;";
    let folder = folder_with(&[
        ("site", SITE),
        ("conf", configuration),
        ("roots", "0xfc6a1c0300a00030"),
        ("parts", partitions),
    ]);
    let script = "ibnetdiscover >found; ibrouters; ibstat; ip -brief address show ib1
        smpquery pkeys 104 1; smpquery vlarb 104 1; smpquery sl2vl 72; ibqueryerrors; pkill -USR1 opensm; until grep 'updn tables' /var/log/opensm.log; do :; done; ! grep ERR /var/log/opensm.log";
    let output = run(
        folder.path(),
        "--topology site --nodes store01 --opensm-conf conf --partitions parts",
        script,
    );
    assert_same(&fs::read_to_string(folder.path().join("found")).unwrap(), SITE, "^#.*");
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        "Rt : 0xb8e9240300c00010 ports 8",
        "Rate: 40 (FDR10) Base lid: 72",
        "ib1 UP 10.0.4.100/24",
        "0: 0xffff 0x8042 0x0000",
        "WEIGHT: |0x8 |0x18|0x0",
        "| 0| 1| 1| 1| 1| 1| 1| 1| 1| 1| 1| 1| 1| 1| 1|15|",
        " 0 ports have errors",
    ] {
        assert!(words.contains(fact), "no `{fact}` in {output}");
    }
}

fn a_real_report_is_discovered_again() {
    let folder = folder_with(&[("report", REPORT)]);
    let found = run(
        folder.path(),
        "--topology report --nodes 2",
        "ping -c 1 -w 60 node1-ib >/dev/null; ibnetdiscover -p",
    );
    // A port with no link has no width or speed to keep.
    assert_same(&found, REPORT, r"^DR path.*|\d+x \S+  ");
}

fn ten_thousand_hcas_are_discovered_again() {
    let dump = fat_tree::fat_tree(25);
    let folder = guest_programs();
    fs::write(folder.path().join("dump"), &dump).unwrap();
    cluster::shut_down();
    let cluster = Cluster::boot(Shape::new("huge", "--topology dump --nodes 2 --sm none"), folder);
    assert_same(&cluster.sh_within(20, "modprobe ib_umad; ibnetdiscover"), &dump, r"^#.*|lid \d+");
    assert_says(&cluster, "vhca-pair node1 ib_write_bw -F -n 20", &["65536 20 "]);
    assert!(status_field(&cluster.device_process(), "RssAnon") < 512 * 1024);
}

fn files_that_opensm_cannot_use_fail_the_boot() {
    let folder = folder_with(&[
        ("parts", "Default=0x7fff,ipoib: ALL=full;\nBlue 0x42\n"),
        ("conf", "routing_engine ftree,no_fallback"),
    ]);
    for (option, cause) in [
        ("--partitions parts", "PARSE ERROR: line 2"),
        ("--opensm-conf conf", "No routing engine able"),
    ] {
        let output =
            vhca(folder.path(), &format!("run --topology ring {option} --timeout 1m -- true"))
                .output()
                .unwrap();
        let said = text(&output.stderr);
        assert!(
            output.status.code() == Some(125) && said.contains(cause) && !said.contains("panic"),
            "{said}"
        );
    }
}

/// Runs `vhca topology` until `is_reached` holds of its summary, which it returns.
fn wait_for(vhca: impl Fn(&str) -> String, is_reached: impl Fn(&Value) -> bool) -> Value {
    let mut summary = Value::Null;
    for _ in 0..120 {
        summary = serde_json::from_str(&vhca("topology --json --interval 500ms")).unwrap();
        if is_reached(&summary) {
            return summary;
        }
    }
    panic!("{summary:#}")
}

fn port<'a>(summary: &'a Value, name: &str) -> &'a Value {
    summary["ports"]
        .as_array()
        .unwrap()
        .iter()
        .find(|port| port["port"] == name)
        .unwrap_or(&Value::Null)
}

fn bad_cable(cluster: &Cluster) {
    let named = || {
        let report = cluster.sh("ibqueryerrors --suppress PortXmitWait || true");
        let ports = Regex::new(r"GUID 0x76686361(\w+) port (\d+):.*PortRcvErrors").unwrap();
        assert!(report.contains(" 2 ports have errors"), "{report}");
        ports
            .captures_iter(&report)
            .map(|it| format!("{}:{}", &it[1], &it[2]))
            .collect::<BTreeSet<_>>()
    };
    assert_says(cluster, "ibqueryerrors", &[" 0 ports have errors"]);
    cluster.vhca("fault traffic=uniform,load=20% symbol-errors=1e-6,link=leaf1:7");
    let has_errors = |summary: &Value| {
        ["leaf1:7", "spine2:2"]
            .iter()
            .all(|it| port(summary, it)["errors"]["PortRcvErrors"].is_u64())
    };
    wait_for(|words| cluster.vhca(words), has_errors);
    assert_eq!(named(), ["00100002:7", "00100007:2"].map(String::from).into());
    cluster.vhca("topology --plot bad.svg");
    assert!(
        fs::read_to_string(cluster.folder.path().join("bad.svg"))
            .unwrap()
            .contains("SymbolErrorCounter")
    );

    cluster.vhca("fault --clear symbol-errors=100%,link=leaf1:7 traffic=uniform,load=20%");
    cluster
        .sh("until pkill -USR1 opensm; grep -q 'num:129' /var/log/opensm.log; do sleep 0.2; done");
    cluster.vhca("fault --clear");
    assert_says(
        cluster,
        "ibqueryerrors -k >/dev/null || true; ibqueryerrors -s PortXmitWait",
        &[" 0 ports have errors"],
    );
}

fn training(cluster: &Cluster) {
    let until = |pattern: &str| {
        sh(cluster, &format!("until iblinkinfo | grep '{pattern}' >/dev/null; do :; done"))
    };
    cluster.vhca("fault train-down=leaf2:5");
    until(r#"1X *25.78125 Gbps Active.*"spine0" (Could be 4X"#);
    cluster.vhca("fault --clear");
    sh(cluster, "leaf=$(lid leaf2); ibportstate $leaf 6 espeed 1; ibportstate $leaf 6 reset");
    until(r#"4X *14.0625 Gbps Active.*"spine1" (.*Could be 25.78125 Gbps"#);
    sh(cluster, "leaf=$(lid leaf2); ibportstate $leaf 6 espeed 31; ibportstate $leaf 6 reset");
    cluster.sh("until test $(iblinkinfo | grep -c '4X *25.78125 Gbps Active') = 64; do :; done");
}

fn congestion(cluster: &Cluster) {
    // With node0, four hosts of one leaf send to node1.
    cluster.vhca("fault traffic=incast,from=host01,to=node1 traffic=incast,from=host02,to=node1 traffic=incast,from=host03,to=node1");
    cluster.sh("vhca-pair node1 ib_write_bw -F -n 1000 >bandwidth 2>&1 & echo $! >/tmp/pair");
    let has_quarter = |summary: &Value, name| {
        port(summary, name)["load"].as_f64().is_some_and(|load| (load - 0.25).abs() < 0.0125)
    };
    let summary = wait_for(
        |words| cluster.vhca(words),
        |it| {
            ["host00:1", "host01:1", "host02:1", "host03:1"]
                .iter()
                .all(|name| has_quarter(it, name))
        },
    );
    assert!(port(&summary, "host00:1")["blocked"].as_f64().unwrap() > 0.7);
    cluster.vhca("fault --clear");
    assert_says(
        cluster,
        "while kill -0 $(</tmp/pair) 2>/dev/null; do sleep 0.1; done; cat bandwidth",
        &["65536 1000 "],
    );
    assert_eq!(cluster.stats()["hcas"][0]["transport"]["resent_packets"], 0);
    cluster.sh("test $(</sys/class/infiniband/vhca_0/ports/1/counters/port_xmit_wait) -gt 0");
}

fn a_ring_deadlocks_under_minhop_and_under_no_safe_engine() {
    let script =
        "ibqueryerrors -k >/dev/null || true; vhca fault traffic=shift,by=2 >/dev/null; sleep 8
        for host in 0 1 2 3 4; do perfquery -x $(saquery -L host$host) | grep PortRcvPkts; done
        for switch in 0 1 2 3 4; do perfquery -D $(saquery -L switch$switch) 2; done
        ibqueryerrors -s PortXmitWait || true";
    let counts = Regex::new(r"PortRcvPkts:\.*(\d+)").unwrap();
    let discards = Regex::new(r"HOQLifetimeLimitDiscards:\.*[1-9]").unwrap();
    for engine in ["minhop", "updn", "lash", "dfsssp", "nue"] {
        let configuration =
            format!("routing_engine {engine},no_fallback\nqos TRUE\nroot_guid_file roots");
        let folder = folder_with(&[("conf", &configuration), ("roots", "0x7668636100100001")]);
        let output = run(folder.path(), "--topology ring --pace 0.001 --opensm-conf conf", script);
        let flows =
            counts.captures_iter(&output).filter(|it| it[1].parse::<u64>().unwrap() > 5000).count();
        let outcome = (flows, discards.is_match(&output), output.contains(" 0 ports have errors"));
        assert_eq!(
            outcome,
            if engine == "minhop" { (0, true, false) } else { (5, false, true) },
            "{engine}: {output}"
        );
    }
}

fn routed() {
    cluster::shut_down();
    let cluster = Cluster::boot(Shape::new("routed", "--topology two-subnets"), guest_programs());
    assert_eq!(cluster.sh("vhca-pair node1 ./check-data"), "982 cases intact\n");
    for (node, prefix) in [("node0", 1), ("node1", 2)] {
        let script = format!("ssh {node} 'ibrouters; ibaddr; sminfo'");
        assert_says(
            &cluster,
            &script,
            &[
                "\"router\"",
                &format!("GID fec0::{prefix}:"),
                &format!("sm guid 0x766863610000000{prefix}"),
            ],
        );
    }
    drop(cluster);

    let folder = TempDir::new().unwrap();
    let script = r#"router() { ssh $1 ibrouters | grep -q router; ssh $1 saquery -L router; }
        for type in RC UD; do
            ssh node1 ib_send_bw -F -x 0 -c $type -n 5 -s 1000 --dlid $(router node1) >/dev/null &
            until ssh node1 ss -ltn | grep -q :18515; do :; done
            ib_send_bw -F -x 0 -c $type -n 5 -s 1000 --dlid $(router node0) node1 >/dev/null; wait $!
        done"#;
    run(folder.path(), "--topology two-subnets --capture wire.pcapng", script);
    let tshark = "build -- tshark -r wire.pcapng -Y infiniband.bth.destqp>1&&infiniband.bth.destqp<0xffffff -T fields -e frame.interface_name -e infiniband.bth.opcode -e infiniband.grh.hoplmt -e _ws.malformed";
    let table = succeeded(vhca(folder.path(), tshark).output().unwrap());
    let rows: BTreeSet<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "node0:1 4 255",
        "router:2 4 254",
        "node1:1 17 255",
        "router:1 17 254",
        "node0:1 100 255",
        "router:2 100 254",
    ];
    assert_eq!(rows, expected.map(String::from).into());
}
