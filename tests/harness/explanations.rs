//! The sentence that the device has for each error.

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Mkey, Psn},
    memory::{Access, WindowType},
    qp::{QpAttributes, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::{Binding, SendOpcode as Op, Sge},
};
use vhca_sim::Settings;

use crate::{datagrams::datagram, pair::*};

/// Checks what the requester's node says of its failure.
#[track_caller]
fn assert_says(mut pair: Pair, mistake: impl FnOnce(&mut Pair), facts: &[&str]) {
    mistake(&mut pair);
    pair.sim.run_for(LONG);
    let errors = &pair.sim.fabric.reports().errors;
    let said: String = errors
        .iter()
        .map(|error| format!("{}: {}: {}\n", error.hca, error.object, error.text))
        .collect();
    assert!(facts.iter().all(|fact| said.contains(fact)), "expected {facts:?} in:\n{said}");
}

fn write(pair: &mut Pair, change: impl FnOnce(&mut Sge, &mut Sge)) {
    let (mut local, mut remote) = (pair.a.mr.sge(0, 8), pair.b.mr.sge(0, 8));
    change(&mut local, &mut remote);
    pair.post_list(request(1, Op::WRITE, remote), &[local]);
}

#[test]
fn a_lkey_says_which_check_it_fails() {
    let failed = "node0: QP 4: request 0 (WRITE, 8 bytes) failed with IBV_WC_LOC_PROT_ERR: on the requester's side, ";
    assert_says(
        Pair::new(),
        |pair| write(pair, |local, _| local.key = Mkey(0x999)),
        &[failed, "there is no lkey 0x999"],
    );
    assert_says(
        Pair::new(),
        |pair| write(pair, |local, _| local.key = local.key.next()),
        &[failed, "is stale, since that entry is now 0x1"],
    );
    assert_says(
        Pair::new(),
        |pair| write(pair, |local, _| local.address -= 1),
        &[failed, "are not within lkey", "which has 262144 bytes at"],
    );
    let foreign = |pair: &mut Pair| {
        let other = End::new(&mut pair.sim, 0).mr.sge(0, 8);
        write(pair, |local, _| *local = other);
    };
    assert_says(Pair::new(), foreign, &[failed, "is of PD 1, and the queue of PD 0"]);
}

#[test]
fn the_requester_gives_the_responders_reason() {
    let refused = "failed with IBV_WC_REM_ACCESS_ERR: the responder, QP 4 at LID 2, refused it: ";
    let read_only = |pair: &mut Pair| {
        let mr = pair.sim.register(&pair.b.context, 8, 0, Access::REMOTE_READ).unwrap();
        write(pair, |_, remote| *remote = mr.sge(0, 8));
    };
    let own = "node1: QP 4: the QP entered the error state with IBV_EVENT_QP_ACCESS_ERR: rkey ";
    assert_says(
        Pair::new(),
        read_only,
        &[&format!("{refused}rkey "), "lacks REMOTE_WRITE; it has REMOTE_READ", own],
    );
    assert_says(
        Pair::new(),
        |pair| write(pair, |_, remote| remote.key = Mkey(7)),
        &[&format!("{refused}there is no rkey 0x7")],
    );

    let with = |change: fn(&mut QpAttributes)| Pair::with(settings(change));
    let invalid = |cause| {
        format!("IBV_WC_REM_INV_REQ_ERR: the responder, QP 4 at LID 2, refused it: {cause}")
    };
    assert_says(
        with(|qp| qp.access = Access::NONE),
        |pair| pair.post(1, Op::READ, 0, 8),
        &[&invalid("the responder's QP lacks REMOTE_READ; it has none")],
    );
    assert_says(
        with(|qp| qp.responder_reads = 0),
        |pair| pair.post(1, Op::READ, 0, 8),
        &[&invalid("the request is one more READ or atomic than max_dest_rd_atomic, which is 0")],
    );
    assert_says(
        Pair::new(),
        |pair| pair.post(1, Op::FETCH_ADD, 4, 8),
        &[&invalid("the address 0x"), "4 of an atomic is not a multiple of 8"],
    );
    assert_says(
        with(|qp| qp.rnr_retry = 2),
        |pair| pair.post(1, Op::SEND, 0, 8),
        &[
            "IBV_WC_RNR_RETRY_EXC_ERR: the responder, QP 4 at LID 2, had no receive posted or no page mapped, and rnr_retry is 2",
        ],
    );
}

#[test]
fn a_receive_says_what_it_lacks() {
    let short = |pair: &mut Pair| {
        pair.post_recv(1, 0, 1500);
        pair.post(1, Op::SEND, 0, 2000);
    };
    let cause = "the message has at least 2000 bytes, and the receive has room for 1500";
    assert_says(
        Pair::new(),
        short,
        &[
            &format!("node1: QP 4: a receive failed with IBV_WC_LOC_LEN_ERR: {cause}"),
            &format!("refused it: {cause}"),
        ],
    );
    let keyless = |pair: &mut Pair| {
        pair.sim
            .post_recv(&mut pair.b.qp, 1, &[Sge { address: 0, length: 100, key: Mkey(5) }])
            .unwrap();
        let list = [pair.a.mr.sge(0, 8)];
        let request = datagram(&mut pair.sim, 1, &pair.b);
        pair.post_list(request, &list);
    };
    assert_says(
        Pair::of(Transport::UD),
        keyless,
        &["a receive failed with IBV_WC_LOC_PROT_ERR: in the receive, there is no lkey 0x5"],
    );
}

#[test]
fn silence_is_traced_to_its_cause() {
    type Mistake = fn(&mut Pair);
    let cases: [(Mistake, &str); 6] = [
        (|pair| enter(&mut pair.sim, &pair.b.qp, QpState::RESET), "that QP is in RESET"),
        (|pair| pair.inject("link-down=node1"), "the link at switch:2 is not active"),
        (|pair| pair.inject("drop"), "the packets or their answers were lost on the way"),
        (|pair| pair.inject("fatal,hca=node1"), "its device is not running"),
        (|pair| reconnect_responder(pair, 0, Psn(5000)), "that QP expects PSN 5000"),
        (
            |pair| reconnect_responder(pair, 1, Psn(0)),
            "that QP is connected to QP 4 at LID 2, and this is QP 4 at LID 1",
        ),
    ];
    for (mistake, cause) in cases {
        let post = |pair: &mut Pair| {
            mistake(pair);
            pair.sim.step();
            pair.post(1, Op::READ, 0, 8);
        };
        let said = "IBV_WC_RETRY_EXC_ERR: the responder, QP 4 at LID 2, did not acknowledge PSN 16777213 in 7 retries with a timeout of 67.1ms";
        assert_says(Pair::new(), post, &[&format!("{said}: {cause}")]);
    }
}

fn reconnect_responder(pair: &mut Pair, peer: usize, psn: Psn) {
    enter(&mut pair.sim, &pair.b.qp, QpState::RESET);
    pair.sim
        .connect(
            &pair.b.qp,
            [&pair.a.qp, &pair.b.qp][peer],
            settings(|qp| qp.recv_psn = psn),
            QpState::RTS,
        )
        .unwrap();
}

#[test]
fn a_malformed_wqe_a_bind_an_overrun_and_a_flush_are_explained() {
    assert_says(
        Pair::new(),
        |pair| pair.post(1, Op::FETCH_ADD, 0, 4),
        &["IBV_WC_LOC_LEN_ERR: on the requester's side, an atomic's SGEs must have 8 bytes"],
    );
    let bind = |pair: &mut Pair| {
        let mr = pair.sim.register(&pair.a.context, 8, 0, Access::LOCAL_WRITE).unwrap();
        let key = pair.sim.create_mw(&pair.a.context, WindowType::ONE).unwrap();
        let binding = Binding {
            length: 8,
            region: mr.mkey,
            window_type: WindowType::ONE,
            ..Default::default()
        };
        pair.post_list(
            SendRequest {
                segment: Segment::Bind(binding),
                ..request(1, Op::BIND, Sge { key, ..mr.sge(0, 8) })
            },
            &[],
        );
    };
    assert_says(
        Pair::new(),
        bind,
        &[
            "IBV_WC_MW_BIND_ERR: on the requester's side, the MR with lkey ",
            "needs BIND, and has LOCAL_WRITE",
        ],
    );
    let overrun = |pair: &mut Pair| {
        pair.sim.resize_cq(&mut pair.a.cq, 2).unwrap();
        (0..3).for_each(|id| pair.post(id, Op::WRITE, 0, 8));
    };
    assert_says(
        Pair::with(Settings::default()),
        overrun,
        &[
            "CQ 0: the CQ overran its 2 entries",
            "QP 4: the QP entered the error state because its CQ 0 overran (2 entries)",
        ],
    );
    let flush = |pair: &mut Pair| {
        (0..2).for_each(|id| pair.post_recv(id, 0, 8));
        enter(&mut pair.sim, &pair.b.qp, QpState::ERROR);
        assert_eq!(pair.b.outcomes(), [(0, CqeStatus::FLUSHED), (1, CqeStatus::FLUSHED)]);
    };
    assert_says(
        Pair::new(),
        flush,
        &["node1: QP 4: software moved the QP to the error state, which flushed 2 requests"],
    );
}

#[test]
fn a_spent_rule_is_not_blamed_for_a_later_mistake() {
    let mistake = |pair: &mut Pair| {
        pair.inject("fail-request=LOC_PROT_ERR,nth=1");
        write(pair, |_, _| {});
        pair.sim.settle();
        enter(&mut pair.sim, &pair.a.qp, QpState::RTS);
        write(pair, |local, _| local.key = Mkey(0x999));
    };
    assert_says(Pair::of(Transport::UC), mistake, &["there is no lkey 0x999"]);
}
