//! The sentence that the device has for each error.

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Lid, Mac, Mkey, Psn, QpNumber},
    mad::MAD_BYTES,
    memory::{Access, WindowType},
    qp::{Path, QpAttributes, QpMask, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::{Binding, SendOpcode as Op, Sge},
};
use vhca_sim::Settings;

use crate::{datagrams::datagram, pair::*, roce, topologies::pair_on};

/// Checks what the requester's node says of its failure.
#[track_caller]
fn assert_says(mut pair: Pair, mistake: impl FnOnce(&mut Pair), facts: &[&str]) {
    mistake(&mut pair);
    let said = pair.explanations().join("\n") + "\n";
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
    let cases: [(Mistake, &str); 7] = [
        (|pair| enter(&mut pair.sim, &pair.b.qp, QpState::RESET), "that QP is in RESET"),
        (|pair| pair.inject("link-down=node1"), "the link at switch:2 is not active"),
        (|pair| pair.inject("drop"), "its packets were lost, since the rule `drop` fired"),
        (
            |pair| pair.inject("drop,from=node1"),
            "the answers were lost, since the rule `drop,from=node1` fired",
        ),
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
fn a_malformed_wqe_a_bind_and_an_overrun_are_explained() {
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
}

#[test]
fn a_flush_that_software_asks_for_is_no_error() {
    let mut pair = Pair::new();
    (0..2).for_each(|id| pair.post_recv(id, 0, 8));
    enter(&mut pair.sim, &pair.b.qp, QpState::ERROR);
    assert_eq!(pair.b.outcomes(), [(0, CqeStatus::FLUSHED), (1, CqeStatus::FLUSHED)]);
    assert_eq!(pair.explanations(), [""; 0]);
}

#[test]
fn a_forwarding_loop_is_named() {
    const CHAIN: &str = "version = 1
        hca = [{ name = 'node0', node = 0 }, { name = 'node1', node = 1 }]
        switch = [{ name = 'near', ports = 2 }, { name = 'far', ports = 2 }]
        link = [
            { from = 'node0', to = 'near:1' },
            { from = 'near:2', to = 'far:1' },
            { from = 'far:2', to = 'node1' },
        ]";
    const FAR: Lid = Lid(4);
    let send_everything_back = |pair: &mut Pair| {
        let sim = &mut pair.sim;
        let mut context = sim.open(0).unwrap();
        context.privileged = true;
        let mut cq = sim.create_cq(&context, 4).unwrap();
        sim.choose_next_qp(0, QpNumber(0));
        let qp = sim.create_qp_of(Transport::UD, &context, &mut cq, CAPACITY, None).unwrap();
        sim.connect(&qp, &qp, Settings::default(), QpState::RTS).unwrap();
        let mr = sim.register(&context, MAD_BYTES, 0, Access::ALL).unwrap();
        // The SMP sets the first block of the linear forwarding table.
        mr.memory.write(0, &[1, 1, 1, 2]);
        mr.memory.write(17, &[0x19]);
        mr.memory.write(64, &[1; 64]);
        let smp = SendRequest {
            segment: Segment::Datagram(Path { lid: FAR, ..Path::default() }),
            ..request(0, Op::SEND, Sge::default())
        };
        let list = [mr.sge(0, MAD_BYTES)];
        End { context, cq, qp, mr }.post(sim, smp, &list);
        sim.settle();
        write(pair, |_, _| {});
    };
    let said = "its packets were lost, since the route has over 64 hops";
    assert_says(pair_on(CHAIN, Settings::default()), send_everything_back, &[said]);
}

#[test]
fn an_address_that_resolves_to_another_mac_is_named() {
    for macvlan in 0..2 {
        let resolve_elsewhere = |pair: &mut Pair| {
            let end = [&pair.b, &pair.a][macvlan];
            let mut attributes = pair.sim.query(&end.qp).unwrap();
            attributes.path = attributes.path.through(Mac([2, 0, 0, 0, 0, 9]));
            enter(&mut pair.sim, &end.qp, QpState::RESET);
            pair.sim.bring_up(&end.qp, attributes, QpState::RTS).unwrap();
            write(pair, |_, _| {});
        };
        let said = format!(
            "10.0.0.{} resolves to the MAC address 02:00:00:00:00:09, as on a macvlan, and node{macvlan}:1 takes RoCE packets only for its own",
            macvlan + 1
        );
        assert_says(roce::ends(Transport::RC), resolve_elsewhere, &[&said]);
    }
}

#[test]
fn a_silent_drop_is_explained_once_for_each_cause() {
    for (transport, what) in [(Transport::UC, "UC message"), (Transport::UD, "datagram")] {
        let mut pair = Pair::of(transport);
        let send_thrice = |pair: &mut Pair| {
            for id in 0..3 {
                let send = match transport {
                    Transport::UD => datagram(&mut pair.sim, id, &pair.b),
                    _ => request(id, Op::SEND, Sge::default()),
                };
                pair.post_list(send, &[]);
                assert_eq!(pair.settle(), [(id, OK)]);
            }
        };
        send_thrice(&mut pair);
        for rule in ["drop,count=3", "link-down=node1"] {
            pair.inject(rule);
            pair.sim.step();
            send_thrice(&mut pair);
        }
        let lost = format!("node0: QP 4: a {what} to LID 2 was lost, since");
        assert_eq!(
            pair.explanations(),
            [
                format!(
                    "node1: QP 4: a {what} from QP 4 at LID 1 was dropped: no receive is posted"
                ),
                format!("{lost} the rule `drop,count=3` fired"),
                format!("{lost} the link at switch:2 is not active"),
            ]
        );
    }
}

#[test]
fn a_refused_command_names_its_object_and_its_cause() {
    let skip_a_state = |pair: &mut Pair| {
        enter(&mut pair.sim, &pair.a.qp, QpState::RESET);
        let attributes = QpAttributes::default();
        pair.sim.modify(&pair.a.qp, QpState::INIT, QpMask::PORT, attributes).unwrap_err();
    };
    let said = "node0: command MODIFY_QP: the command failed with BAD_TRANSITION for QP 4: from RESET to INIT, the mask lacks ACCESS|PKEY_INDEX\n";
    assert_says(Pair::new(), skip_a_state, &[said]);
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
