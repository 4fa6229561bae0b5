//! Listeners, MPA's set-up, and disconnection.

use std::{net::SocketAddr, time::Duration};

use vhca_abi::{
    command::{CmEventKind as Cm, DestroyQp, Listen, ReadDepths, Status, Unlisten},
    cqe::CqeStatus,
    ids::Lid,
    qp::{QpAttributes, QpMask, QpState, Transport},
    wqe::SendOpcode as Op,
};
use vhca_sim::{Destination, Relay, Sim, Terms};

use super::*;

const PORT: u16 = 4420;

/// Returns a pair whose `a` has asked for a connection, which node 1 has not taken yet.
fn requesting(terms: Terms<'_>) -> Pair {
    let mut pair = unconnected();
    let (_, destination) = pair.sim.listen(1, PORT).unwrap();
    pair.sim.request_connection(&pair.a.qp, destination, terms).unwrap();
    pair.sim.settle();
    pair
}

#[test]
fn private_data_and_read_depths_cross_in_both_directions() {
    for length in [0, 1, 255] {
        let [asked, answered] = [1, 2].map(|seed| pattern(seed, length));
        let mut pair = requesting(Terms { private_data: &asked, ..depths(2, 8) });
        let (request, data) = pair.sim.take_cm_event(1).unwrap();
        assert_eq!((request.kind, request.depths, data), (Cm::REQUEST, depths(2, 8).depths, asked));
        assert_eq!(SocketAddr::from(request.local), Destination::new(Lid(2), PORT).remote);
        assert_eq!(pair.states(), [QpState::INIT; 2]);

        let terms = Terms { private_data: &answered, ..depths(4, 6) };
        let agreed = pair.sim.accept(&pair.b.qp, request.connection, terms);
        assert_eq!(agreed, Ok(ReadDepths { ird: 4, ord: 2 }));
        pair.sim.settle();
        let (reply, data) = pair.sim.take_cm_event(0).unwrap();
        assert_eq!(
            (reply.kind, reply.depths, data),
            (Cm::ESTABLISHED, depths(2, 4).depths, answered)
        );
        assert_eq!((reply.local, pair.states()), (request.remote, [QpState::RTS; 2]));
    }
}

#[test]
fn a_rejection_brings_its_private_data_and_leaves_the_qp_usable() {
    let mut pair = requesting(Terms::default());
    let (request, _) = pair.sim.take_cm_event(1).unwrap();
    pair.sim.reject(1, request.connection, b"busy").unwrap();
    pair.sim.settle();
    let (reply, data) = pair.sim.take_cm_event(0).unwrap();
    assert_eq!((reply.kind, &data[..]), (Cm::REFUSED, &b"busy"[..]));
    let late = pair.sim.accept(&pair.b.qp, request.connection, Terms::default());
    assert_eq!(late, Err(Status::NO_SUCH_OBJECT));

    connect(&mut pair, Default::default());
    pair.post(1, Op::READ, 0, 8);
    assert_eq!(pair.settle(), [(1, OK)]);
}

#[test]
fn a_silent_peer_times_out_and_a_loopback_with_no_listener_is_refused() {
    for (lid, kind) in [(2, Cm::TIMED_OUT), (1, Cm::REFUSED)] {
        let mut pair = unconnected();
        let destination = Destination::new(Lid(lid), PORT);
        pair.sim.request_connection(&pair.a.qp, destination, Terms::default()).unwrap();
        pair.sim.run_for(Duration::from_secs(16));
        assert_eq!(cm_events(&mut pair.sim, 0), [kind]);
    }
}

#[test]
fn a_request_is_withdrawn_when_its_qp_or_its_listener_goes() {
    let mut pair = requesting(Terms::default());
    pair.sim.command(0, &DestroyQp { qp: pair.a.qp.number, reserved: 0 }).unwrap();
    pair.sim.settle();
    assert_eq!([0, 1].map(|node| cm_events(&mut pair.sim, node)), [vec![Cm::FAILED], vec![]]);

    let mut pair = unconnected();
    let (listener, destination) = pair.sim.listen(1, PORT).unwrap();
    pair.sim.request_connection(&pair.a.qp, destination, Terms::default()).unwrap();
    pair.sim.settle();
    pair.sim.command(1, &Unlisten { listener, reserved: 0 }).unwrap();
    pair.sim.settle();
    assert_eq!([0, 1].map(|node| cm_events(&mut pair.sim, node)), [vec![Cm::REFUSED], vec![]]);
}

#[test]
fn a_syn_beyond_the_backlog_is_taken_when_it_is_sent_again() {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let (_, destination) = sim.listen(1, PORT).unwrap();
    for _ in 0..10 {
        let end = End::of(Transport::IWARP, &mut sim, 0);
        sim.request_connection(&end.qp, destination, Terms::default()).unwrap();
    }
    for expected in [8, 2] {
        sim.run_for(LONG);
        let requests: Vec<_> = std::iter::from_fn(|| sim.take_cm_event(1)).collect();
        assert_eq!(requests.len(), expected);
        requests.iter().for_each(|(request, _)| sim.reject(1, request.connection, &[]).unwrap());
    }
}

#[test]
fn listeners_may_not_overlap() {
    let mut sim = Sim::new(1, iwarp()).unwrap();
    let mut listen = |local: &str, is_v6_only| {
        let local = local.parse::<SocketAddr>().unwrap().into();
        sim.command(0, &Listen { local, backlog: 1, is_v6_only, ..Listen::default() }).map(|_| ())
    };
    assert_eq!(listen("192.0.2.1:1", 0), Ok(()));
    assert_eq!(listen("192.0.2.2:1", 0), Ok(()));
    assert_eq!(listen("0.0.0.0:1", 0), Err(Status::EXISTS));
    assert_eq!(listen("[::]:1", 0), Err(Status::EXISTS));
    assert_eq!(listen("[::]:1", 1), Ok(()));
    assert_eq!(listen("[fd00::1]:1", 0), Err(Status::EXISTS));
    assert_eq!(listen("0.0.0.0:0", 0), Err(Status::BAD_PARAMETER));
}

#[test]
fn each_link_has_only_its_own_transports_and_commands() {
    let create = |sim: &mut Sim, transport| {
        let context = sim.open(0).unwrap();
        let mut cq = sim.create_cq(&context, 8).unwrap();
        sim.create_qp_of(transport, &context, &mut cq, CAPACITY, None).is_ok()
    };
    let mut rnic = Sim::new(1, iwarp()).unwrap();
    for transport in [Transport::RC, Transport::UC, Transport::UD, Transport::XRC_INITIATOR] {
        assert!(!create(&mut rnic, transport), "{transport:?}");
    }
    let mut hca = Sim::new(1, Config::default()).unwrap();
    assert!(create(&mut rnic, Transport::IWARP) && !create(&mut hca, Transport::IWARP));
    assert_eq!(hca.listen(0, PORT).err(), Some(Status::BAD_OPCODE));
}

#[test]
fn only_a_connection_leads_to_rts_and_only_reset_allows_another() {
    let mut pair = unconnected();
    enter(&mut pair.sim, &pair.a.qp, QpState::RTR);
    let by_hand = pair.sim.modify(&pair.a.qp, QpState::RTS, QpMask::NONE, QpAttributes::default());
    assert_eq!(by_hand, Err(Status::BAD_TRANSITION));

    connect(&mut pair, Default::default());
    let (_, destination) = pair.sim.listen(1, PORT).unwrap();
    let again = pair.sim.request_connection(&pair.a.qp, destination, Terms::default());
    assert_eq!(again, Err(Status::BAD_TRANSITION));

    for (node, end) in [&pair.a, &pair.b].into_iter().enumerate() {
        enter(&mut pair.sim, &end.qp, QpState::RESET);
        assert_eq!(cm_events(&mut pair.sim, node), [Cm::CLOSED]);
    }
    pair.sim.settle();
    connect(&mut pair, Default::default());
    pair.post(1, Op::READ, 0, 8);
    assert_eq!(pair.settle(), [(1, OK)]);
}

#[test]
fn a_disconnection_flushes_both_ends_and_is_no_error() {
    for state in [QpState::SQD, QpState::ERROR] {
        let mut pair = connected();
        pair.post_recv(1, 0, 8);
        enter(&mut pair.sim, &pair.a.qp, state);
        assert_eq!(pair.explanations(), [""; 0]);
        assert_eq!(pair.b.outcomes(), [(1, CqeStatus::FLUSHED)]);
        assert_eq!(pair.states(), [QpState::ERROR; 2]);
        assert_eq!([0, 1].map(|node| cm_events(&mut pair.sim, node)), [[Cm::CLOSED]; 2]);
    }
}

#[test]
fn a_send_that_has_completed_arrives_though_its_qp_is_destroyed() {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let relay = Relay::new(&mut sim);
    let [a, b] = another(&mut sim, Some(Relay::MAC), |sim| relay.settle(sim));
    let mut pair = Pair { sim, a, b };
    pair.a.mr.memory.write(0, &pattern(1, 5000));
    pair.post_recv(1, 0, 5000);
    pair.post(2, Op::SEND, 0, 5000);
    assert_eq!(pair.settle(), [(2, OK)]);
    pair.sim.command(0, &DestroyQp { qp: pair.a.qp.number, reserved: 0 }).unwrap();
    relay.settle_with(&mut pair.sim, |_| false);

    pair.sim.run_for(Duration::from_millis(100));
    // siw would drop the data of a segment with a FIN.
    relay.settle_with(&mut pair.sim, |segment| !segment.has_fin() || segment.payload.is_empty());
    assert_eq!(
        (pair.b.outcomes(), pair.b.mr.memory.read(0, 5000)),
        (vec![(1, OK)], pattern(1, 5000))
    );
    assert_eq!(cm_events(&mut pair.sim, 1), [Cm::CLOSED]);
}

/// Returns a pair that has connected through the relay to a listener that stays.
fn relayed_to_a_listener() -> (Pair, Relay, Destination) {
    let mut pair = unconnected();
    let relay = Relay::new(&mut pair.sim);
    let destination = Destination { next_hop: Relay::MAC, ..pair.sim.listen(1, PORT).unwrap().1 };
    pair.sim.request_connection(&pair.a.qp, destination, Terms::default()).unwrap();
    relay.settle(&mut pair.sim);
    let (request, _) = pair.sim.take_cm_event(1).unwrap();
    pair.sim.accept(&pair.b.qp, request.connection, Terms::default()).unwrap();
    relay.settle(&mut pair.sim);
    (pair, relay, destination)
}

fn carry_for_a_second(sim: &mut Sim, relay: Relay) {
    for _ in 0..100 {
        sim.run_for(Duration::from_millis(10));
        relay.settle(sim);
    }
}

#[test]
fn a_port_cannot_be_used_again_until_its_last_sends_are_delivered() {
    let (mut pair, relay, destination) = relayed_to_a_listener();
    pair.post_recv(1, 0, 8);
    pair.post(2, Op::SEND, 0, 8);
    relay.settle_with(&mut pair.sim, |_| false);
    enter(&mut pair.sim, &pair.a.qp, QpState::RESET);
    let early = pair.sim.request_connection(&pair.a.qp, destination, Terms::default());
    assert_eq!(early, Err(Status::EXISTS));

    carry_for_a_second(&mut pair.sim, relay);
    assert_eq!(pair.b.outcomes(), [(1, OK)]);
    pair.sim.request_connection(&pair.a.qp, destination, Terms::default()).unwrap();
    carry_for_a_second(&mut pair.sim, relay);
    assert_eq!(cm_events(&mut pair.sim, 1), [Cm::CLOSED, Cm::REQUEST]);
}

#[test]
fn a_peer_that_has_restarted_can_connect_from_its_old_port() {
    let (mut pair, relay, destination) = relayed_to_a_listener();
    pair.sim.probe(0).unwrap();
    let new = End::of(Transport::IWARP, &mut pair.sim, 0);
    assert_eq!(new.qp.number, pair.a.qp.number);
    pair.sim.request_connection(&new.qp, destination, Terms::default()).unwrap();
    carry_for_a_second(&mut pair.sim, relay);
    assert_eq!(cm_events(&mut pair.sim, 1), [Cm::CLOSED, Cm::REQUEST]);
}
