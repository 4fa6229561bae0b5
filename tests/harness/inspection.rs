//! What `vhca inspect` is told, and that looking changes nothing.

use serde_json::{Value, json};
use vhca_abi::wqe::SendOpcode as Op;
use vhca_fabric::Query;
use vhca_sim::Settings;

use crate::pair::*;

#[test]
fn objects_and_entries_are_decoded_from_the_cache_and_from_memory() {
    for cache in [1, 4096] {
        let mut pair = Pair::build(2, cache, Settings::default());
        let mut srq = pair.sim.create_srq(&pair.a.context, 4, 1, None).unwrap();
        srq.post(0x77, &[pair.a.mr.sge(0, 9)]).unwrap();
        pair.post_recv(1, 0, 40);
        pair.post(1, Op::SEND, 0, 33);
        pair.post(2, Op::WRITE, MR_BYTES - 4, 8);
        pair.sim.settle();
        connected_ends(&mut pair.sim, [0, 1], Settings::default());
        let counted = |pair: &Pair| json!(pair.sim.fabric.stats());
        let before = counted(&pair);

        let ask = |hca, query| pair.sim.fabric.inspect(Some(hca), query);
        let at = |hca, query, path: &str| -> Value {
            ask(hca, query).unwrap().pointer(path).unwrap_or_else(|| panic!("{path}")).clone()
        };
        assert_eq!(
            at("node1", Query::Device, "/ports/0"),
            json!({ "port": 1, "state": "ACTIVE", "lid": 2 })
        );
        assert_eq!(
            ["/0/state", "/1/state"].map(|path| at("node0", Query::Qp(None), path)),
            ["ERROR", "RTS"]
        );
        assert_eq!(at("node1", Query::Qp(Some(4)), "/responder/messages"), 1);
        assert_eq!(
            ["/opcode", "/flags"].map(|path| at("node0", Query::Send(4, 1), path)),
            ["WRITE", "SIGNALLED"]
        );
        assert_eq!(
            [1, 99].map(|line| at("node0", Query::Send(4, line), "/announced")),
            [true, false]
        );
        assert_eq!(at("node1", Query::Recv(4, 0), "/list/0/length"), 40);
        assert_eq!(at("node0", Query::SharedRecv(1, 0), "/id"), "0x77");
        assert_eq!(at("node0", Query::Srq(None), "/0/posted"), 1);
        assert_eq!(
            ["/written", "/taken"].map(|path| at("node0", Query::Cq(Some(0)), path)),
            [2, 0]
        );
        assert_eq!(at("node1", Query::Cqe(0, 0), "/length"), 33);
        assert_eq!(at("node0", Query::Cqe(0, 2), "/present"), false);
        assert!(
            at("node0", Query::Cqe(0, 1), "/cause")
                .as_str()
                .unwrap()
                .contains("are not within lkey")
        );
        assert_eq!(at("node0", Query::Key(Some(pair.a.mr.mkey.0)), "/length"), MR_BYTES);
        assert_eq!(
            ask("node0", Query::Qp(Some(u32::MAX))),
            Err("node0: there is no QP 4294967295".into())
        );
        assert_eq!(counted(&pair), before);
    }
}

#[test]
fn a_qp_is_not_blamed_for_what_came_before_its_reset() {
    let mut pair = Pair::new();
    pair.post(1, Op::WRITE, MR_BYTES - 4, 8);
    pair.sim.settle();
    pair.connect();
    enter(&mut pair.sim, &pair.a.qp, vhca_abi::qp::QpState::ERROR);
    let qp = pair.sim.fabric.inspect(None, Query::Qp(Some(4))).unwrap();
    assert!(qp["cause"].as_str().unwrap().starts_with("software moved"), "{qp}");
}
