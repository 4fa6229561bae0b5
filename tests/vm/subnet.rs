//! A fat tree that stock opensm manages: the diagnostics, the connection manager and IPoIB.

use libtest_mimic::Trial;

use crate::cluster::{Cluster, Shape};

/// Defines `lid NAME`, for a node's first port, and `listening`, which waits for a server on node1.
pub const HELPERS: &str = r#"lid() { saquery -L "$1"; }
listening() { until ssh "${1-node1}" rdma resource show cm_id | grep LISTEN >/dev/null; do :; done; }"#;

/// Each server, its client, and what that says at the end.
const CONNECTED: [(&str, &str, &str); 7] = [
    ("rping -s -V -C 20", "rping -c -V -v -C 20 -a NODE", "rdma-ping-19"),
    ("ucmatose -c 4", "ucmatose -c 4 -s NODE", "return status 0"),
    ("udaddy", "udaddy -s NODE", "return status 0"),
    ("rdma_server", "rdma_client -s NODE", "rdma_client: end 0"),
    ("rstream -T v -C 10 -S 10000", "rstream -T v -C 10 -S 10000 -s NODE", "custom"),
    ("ib_send_bw -R -F -n 320", "ib_send_bw -R -F -n 320 NODE", " 320 "),
    ("ib_read_lat -R -F -n 320", "ib_read_lat -R -F -n 320 NODE", " 320 "),
];

pub fn managed() -> Shape {
    Shape::new("subnet", "--topology fat-tree --cpus 2")
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        managed().trial("the_diagnostics_give_right_answers", diagnostics),
        managed().trial("port_counters_follow_the_traffic", port_counters),
        managed().trial("mckey", mckey),
        managed().trial("vhca_pair_connects_by_rdma_cm", |cluster| {
            assert_says(cluster, "vhca-pair node1 ib_write_bw -R -F -n 320", &["65536 320 "])
        }),
        managed().trial("ipoib_carries_large_pings_and_tcp_in_both_modes", ipoib),
        managed().trial("opensm_routes_around_a_link_that_is_down", link_down),
    ];
    for (server, client, said) in CONNECTED {
        trials.push(managed().trial(server.split(' ').next().unwrap(), move |cluster| {
            for node in ["node1", "node0"] {
                let client = client.replace("NODE", &format!("{node}-ib"));
                let output = sh(
                    cluster,
                    &format!(
                        "ssh {node} {server} >/dev/null & listening {node}; {client}; wait $!"
                    ),
                );
                assert!(output.contains(said), "{output}");
            }
        }));
    }
    trials
}

pub fn sh(cluster: &Cluster, script: &str) -> String {
    cluster.sh(&format!("{HELPERS}\n{script}"))
}

/// Checks that a script prints each of `facts`, however it spaces its words.
pub fn assert_says(cluster: &Cluster, script: &str, facts: &[&str]) {
    let output = sh(cluster, script);
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    facts.iter().for_each(|fact| assert!(words.contains(fact), "no `{fact}` in {output}"));
}

fn diagnostics(cluster: &Cluster) {
    let says = |script, facts: &[&str]| assert_says(cluster, script, facts);
    says(
        "ibstat",
        &[
            "Firmware version: 1.0.0",
            "State: Active Physical state: LinkUp Rate: 100 Base lid: 1 LMC: 0 SM lid: 1",
        ],
    );
    says("sminfo", &["sm guid 0x7668636100000001", "SMINFO_MASTER"]);
    says(
        "ibnetdiscover",
        &["\"H-7668636100000004\" # \"idle1\"", "Switch 2 \"S-7668636100100004\" # \"spine1\""],
    );
    // Each of the 8 links has two ends.
    assert_eq!(cluster.sh("iblinkinfo | grep -c '4X *25.78125 Gbps Active/ *LinkUp'"), "16\n");
    says("saquery -N", &["node0", "idle0", "node1", "idle1", "leaf0", "leaf1", "spine0", "spine1"]);
    says(
        "ibroute $(lid leaf0)",
        &["002 : (Channel Adapter portguid 0x7668636100000002: 'idle0')", "8 valid lids dumped"],
    );
    says(
        "ibtracert 1 $(lid node1) | grep -o '\"[a-z]*' | tr -d '\"'",
        &["node leaf spine leaf node node"],
    );
    says("perfquery $(lid idle1) 1", &["SymbolErrorCounter:..............0"]);
    says(
        "ssh node1 'ibping -S >/dev/null & echo $! >/tmp/ibping' 2>/dev/null </dev/null >/dev/null &
        until ibping -c 1 $(lid node1) | grep ' 1 received'; do :; done; ssh node1 'kill $(</tmp/ibping)'",
        &["1 packets transmitted, 1 received"],
    );
    assert_eq!(cluster.sh("grep ERR /var/log/opensm.log || true"), "");
}

fn port_counters(cluster: &Cluster) {
    let script = "words() {
            cat /sys/class/infiniband/vhca_0/ports/1/counters/port_xmit_data
            perfquery -x $(lid leaf0) 1 | grep PortRcvData | grep -o '[0-9]*$'
        }
        words; vhca-pair node1 ib_write_bw -F -n 100 -s 40000 >/dev/null; words";
    let words: Vec<u64> = sh(cluster, script).lines().map(|line| line.parse().unwrap()).collect();
    for growth in [words[2] - words[0], words[3] - words[1]] {
        assert!((1_000_000..1_100_000).contains(&growth), "{words:?}");
    }
    let failures = || -> u64 {
        cluster
            .sh("rdma statistic show | grep -o 'failed_wqes [0-9]*' | cut -d' ' -f2")
            .trim()
            .parse()
            .unwrap()
    };
    let before = failures();
    cluster.sh("./check-verbs errors");
    assert!(failures() > before);
}

pub fn mckey(cluster: &Cluster) {
    assert_says(
        cluster,
        "ssh node1 stdbuf -oL mckey -m 239.1.1.1 -b 10.0.4.101 >receiver &
        until grep -s receiving receiver; do sleep 0.1; done
        mckey -s -m 239.1.1.1 -b 10.0.4.100 >/dev/null; wait $!; cat receiver",
        &["data transfers complete test complete return status 0"],
    );
}

fn ipoib(cluster: &Cluster) {
    for (mode, mtu) in [("connected", 65520), ("datagram", 2044)] {
        // Linux warns of what a large MTU does to multicast, with any device.
        let change = format!(
            "echo {mode} >/sys/class/net/ib0/mode; ip link set ib0 mtu {mtu}
            ! dmesg -c -l warn,err | grep -v 'will cause multicast packet drops'"
        );
        // Linux holds only a few packets while it looks for a path, so a small ping goes first.
        let script = format!(
            "ssh node0 \"{change}\"; ssh node1 \"{change}\"
            ping -c 1 -w 60 node1-ib >/dev/null; ping -c 3 -i 0.2 -W 30 -s 60000 node1-ib
            head -c 8M /dev/urandom >/tmp/sent; ssh node1 'nc -l 5000 | sha256sum' >sum &
            until nc -N node1-ib 5000 </tmp/sent; do sleep 0.1; done; wait $!; sha256sum </tmp/sent | cmp - sum"
        );
        assert_says(cluster, &script, &["3 packets transmitted, 3 received"]);
    }
}

fn link_down(cluster: &Cluster) {
    let script = "spine() { ibtracert 1 $(lid node1) 2>/dev/null | grep -o -m1 'spine[01]'; }
        old=$(spine); port=$(( 3 + ${old#spine} )); ibportstate $(lid leaf0) $port disable
        until new=$(spine) && test $new != $old; do :; done
        vhca-pair node1 ib_write_bw -F -n 320; ibportstate $(lid leaf0) $port enable
        until test $(iblinkinfo | grep -c Active) = 16; do :; done; cat /var/log/opensm.log";
    assert_says(cluster, script, &["65536 320 ", "num:128"]);
}
