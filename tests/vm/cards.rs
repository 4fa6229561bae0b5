//! `--identity`, and the profiles of modern cards: what guests see, and what their verbs do.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::{
    cluster::{Cluster, Shape, guest_programs},
    host::{assert_failed, succeeded, text, vhca},
    recipes, slow,
};

const CHECKS: [&str; 8] = [
    "limits",
    "largest-requests",
    "empty-queues",
    "cut-values",
    "early-posts",
    "odd-requests",
    "arming-beside-posting",
    "no-mlx5dv",
];

pub fn trials() -> Vec<Trial> {
    let roce = Shape::new("cx5", "--nodes 2 --cpus 2 --link roce --identity cx5");
    let mut trials = vec![
        roce.trial("the_verbs_are_a_connectxs", |cluster| {
            let script = CHECKS.map(|check| format!("GID_INDEX=3 ./check-connectx {check}"));
            assert_eq!(cluster.sh(&script.join("\n")), "");
        }),
        roce.trial("sysfs_shows_the_card", sysfs_shows_the_card),
        roce.trial("every_gid_works", every_gid_works),
        roce.trial("a_macvlan_in_a_namespace_has_gids_that_work", macvlan),
    ];
    let managed = Shape::new("cx5_ib", "--nodes 3 --identity cx5");
    let libraries =
        recipes::sections().filter(|(title, _)| ["MPI", "UCX", "libfabric"].contains(title));
    trials.extend(slow(libraries.map(|(title, blocks)| {
        let blocks: Vec<_> = blocks.iter().map(|block| block.replace("vhca_0", "mlx5_0")).collect();
        managed.trial(title, move |cluster| {
            recipes::follow(cluster, title, &Vec::from_iter(blocks.iter().map(String::as_str)))
        })
    })));
    trials.extend(slow([managed.trial("the_diagnostics_show_the_card", diagnostics)]));
    trials.extend(slow(crate::trials!("cards":
        each_identity_has_its_link_and_its_gids,
        perftest_is_told_how_to_do_without_mlx5dv,
        the_checker_reports_what_a_connectx_lets_pass,
        threads_that_share_get_advice_on_two_cards,
    )));
    trials
}

fn sysfs_shows_the_card(cluster: &Cluster) {
    let files =
        "hca_type board_id fw_ver hw_rev ports/1/rate device/{current,max}_link_{speed,width}";
    let shown = cluster.sh(&format!(
        "cd /sys/class/infiniband/mlx5_0; cat {files}; basename $(readlink device/driver)"
    ));
    assert_eq!(
        shown,
        "MT4119\nMT_0000000010\n16.35.3006\n0\n100 Gb/sec (4X EDR)\n8.0 GT/s PCIe\n16\n8.0 GT/s PCIe\n16\nvhca\n"
    );
    let counters = "cat /sys/class/infiniband/mlx5_0/ports/1/hw_counters/{rx_write_requests,req_cqe_error,np_cnp_sent}";
    let read =
        || Vec::from_iter(cluster.sh(counters).lines().map(|line| line.parse::<u64>().unwrap()));
    let before = read();
    cluster.sh("export GID_INDEX=3; ./check-connectx largest-requests; ./check-connectx odd-requests; sleep 0.02");
    assert_eq!(read(), [before[0] + 2, before[1] + 2, 0]);

    let banner = cluster
        .sh("vhca-pair node1 ib_write_bw --no_ddp -x 3 -s 32 -I 64 -n 100 | tr -s ' \\t' ' '");
    assert!(
        banner.contains("Max inline data : 64[B]") && banner.contains("ibv_wr* API : ON"),
        "{banner}"
    );
}

fn every_gid_works(cluster: &Cluster) {
    let types = cluster.sh("cat /sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/[0-3]");
    assert_eq!(types, "IB/RoCE v1\nRoCE v2\n".repeat(2));
    cluster.sh("for gid in 0 1 2 3; do vhca-pair node1 ibv_rc_pingpong -c -n 5 -g $gid; done
        vhca-pair node1 ibv_ud_pingpong -c -n 5 -g 2");
}

fn macvlan(cluster: &Cluster) {
    let printed = cluster.sh("ip netns add pod; ip link add net1 link roce0 netns pod type macvlan mode bridge
        ip -n pod addr add 10.0.4.50/24 dev net1; ip -n pod link set net1 up
        until gid=$(ip netns exec pod ibv_devinfo -v | sed -n 's/.*GID\\[ *\\([0-9]*\\).*:10.0.4.50, RoCE v2/\\1/p' | grep .); do sleep 0.1; done
        ssh node1 ibv_rc_pingpong -c -n 5 -g 3 >/dev/null &
        until ip netns exec pod ibv_rc_pingpong -c -n 5 -g $gid 10.0.4.101 2>/dev/null; do sleep 0.1; done
        wait $!; ip netns delete pod");
    assert!(printed.contains("GID ::ffff:10.0.4.50") && printed.contains("5 iters"), "{printed}");
}

fn diagnostics(cluster: &Cluster) {
    let printed = cluster.sh("ibstat; ibnetdiscover; grep -c ERR /var/log/opensm.log || true");
    for sign in
        ["CA type: MT4119", "Firmware version: 16.35.3006", "vendid=0x2c9", "devid=0x1017", "4xEDR"]
    {
        assert!(printed.contains(sign), "{sign}: {printed}");
    }
    assert!(printed.ends_with("\n0\n"), "{printed}");
    let counters = cluster.sh("lid=$(ibswitches | sed 's/.* lid \\([0-9]*\\) .*/\\1/')
        perfquery -x $lid 1; perfquery -E $lid 1; perfquery -D $lid 1");
    for name in
        ["SymbolErrorCounter:", "PortXmitWait:", "PortMalformedPktErrors:", "PortInactiveDiscards:"]
    {
        assert!(counters.contains(name), "{name} {counters}");
    }
}

fn each_identity_has_its_link_and_its_gids() {
    crate::cluster::shut_down();
    let folder = guest_programs();
    let run = |options: &str, script: &str| {
        let words = format!("run --timeout 5m {options} -- sh -ec");
        succeeded(vhca(folder.path(), &words).arg(script).output().unwrap())
    };
    let script =
        "cd /sys/class/infiniband; ls; cat */hca_type */ports/1/rate */device/current_link_speed
        ibnetdiscover | grep -o '4x[A-Z]*' | sort -u";
    for (options, shown) in [
        ("--identity cx6", "mlx5_0\nMT4123\n200 Gb/sec (4X HDR)\n16.0 GT/s PCIe\n4xHDR\n"),
        ("--identity cx7", "mlx5_0\nMT4129\n400 Gb/sec (4X NDR)\n32.0 GT/s PCIe\n4xNDR\n"),
        ("--profile cx7", "vhca_0\nVHCA\n400 Gb/sec (4X NDR)\n32.0 GT/s PCIe\n4xNDR\n"),
    ] {
        assert_eq!(run(options, script), shown);
    }
    // A ConnectX-3 has only RoCEv1, so this is rdma_cm over that.
    let script = "cat /sys/class/infiniband/mlx4_0/ports/1/gid_attrs/types/[01]
        ssh node1 ib_send_bw -R -n 5 >/dev/null &
        until ssh node1 rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done
        ib_send_bw -R -n 5 node1-ib >/dev/null; wait $!";
    assert_eq!(run("--identity cx3 --link roce --nodes 2", script), "IB/RoCE v1\n".repeat(2));
}

fn perftest_is_told_how_to_do_without_mlx5dv() {
    crate::cluster::shut_down();
    let folder = guest_programs();
    let words = "run --timeout 5m --identity cx5 -- vhca-pair node0 ib_write_bw -n 5";
    assert_failed(vhca(folder.path(), words).output().unwrap(), 1, &["give it --no_ddp"]);
    let table = succeeded(vhca(folder.path(), "demo --identity cx5").output().unwrap());
    assert!(table.contains("RC over mlx5_0"), "{table}");
}

fn the_checker_reports_what_a_connectx_lets_pass() {
    crate::cluster::shut_down();
    let folder = guest_programs();
    let words = "run --sm none --timeout 5m --profile cx6 --check-ignore leak --check-json found.json -- sh -ec";
    let script =
        "for check in early-posts odd-requests largest-requests; do ./check-connectx $check; done";
    assert_failed(
        vhca(folder.path(), words).arg(script).output().unwrap(),
        122,
        &["check-connectx.c:"],
    );
    let found: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("found.json")).unwrap()).unwrap();
    let reports = found["reports"].as_array().unwrap();
    assert!(reports.iter().all(|report| report["rule"] == "non-portable"), "{found:#}");
    for sign in [
        "a send is posted in RESET",
        "a send is posted in INIT",
        "receives can be posted",
        "dest_qp_num is",
        "timeout is 50",
        "retry_cnt is 15",
        "SGE has 64 bytes",
        "send_flags has",
        "cannot have IBV_SEND_INLINE",
        "UD has no READ",
    ] {
        assert!(
            reports.iter().any(|report| report["text"].as_str().unwrap().contains(sign)),
            "{sign}: {found:#}"
        );
    }
}

fn threads_that_share_get_advice_on_two_cards() {
    crate::cluster::shut_down();
    let folder = guest_programs();
    for (way, advice) in
        [("qp", "give each thread a QP"), ("context", "give each thread a UAR"), ("nothing", "")]
    {
        let words =
            format!("run --sm none --timeout 5m --advise=cx5,cx6 -- ./threads-sharing {way}");
        let output = vhca(folder.path(), &words).output().unwrap();
        let report = text(&output.stderr);
        succeeded(output);
        let (details, summary) = report.split_once("the most that the cards could do").unwrap();
        assert_eq!(details.matches("from 48 cores").count(), 2, "{report}");
        let given: Vec<_> = summary.lines().filter(|line| line.starts_with("give each")).collect();
        assert!(
            given.len() == advice.len().min(1) && given.iter().all(|line| line.starts_with(advice)),
            "{report}"
        );
    }
}
