//! TCP beside the netdev's own, under faults, and with a peer that misbehaves.

use std::time::Duration;

use vhca_abi::{
    command::{CmEventKind as Cm, SetNetdev},
    cqe::CqeStatus,
    ids::Lid,
    qp::QpState,
    wqe::SendOpcode as Op,
};
use vhca_iwarp::TcpFrame;
use vhca_sim::{Destination, Relay};

use super::*;
use crate::roce::capture;

fn relayed() -> (Pair, Relay) {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let relay = Relay::new(&mut sim);
    let [a, b] = another(&mut sim, Some(Relay::MAC), |sim| relay.settle(sim));
    (Pair { sim, a, b }, relay)
}

#[test]
fn tcp_repairs_what_the_fault_rules_do() {
    let (losses, others) = (["drop=5%", "corrupt=5%"], ["duplicate=5%", "reorder=5%", "delay=5%"]);
    for rule in losses.iter().chain(&others) {
        let loses = losses.contains(rule);
        let mut pair = connected();
        pair.inject(rule);
        pair.a.stream_to(&mut pair.sim, &pair.b, 4);
        pair.sim.run_for(10 * LONG);
        pair.a.assert_streamed(&pair.b, 4);
        let resent = pair.sim.counters(0).transport.resent_packets.get();
        assert!(resent > 0 || !loses, "{rule}");
    }
}

#[test]
fn damage_that_passes_tcps_checksum_is_found_by_the_crc() {
    let mut pair = connected();
    pair.inject("corrupt,crc=good,nth=1");
    pair.a.mr.memory.write(0, &pattern(1, 1000));
    pair.post(1, Op::WRITE, 0, 1000);
    pair.sim.settle();
    assert_explains(&mut pair, 1, "CRC");
    assert_eq!(pair.b.mr.memory.read(0, 1000), [0; 1000]);
    assert_eq!(pair.sim.counters(1).iwarp.crc_errors.get(), 1);
}

#[test]
fn a_read_fails_once_its_peer_has_been_silent_for_15_s() {
    for is_acknowledged in [false, true] {
        let (mut pair, relay) = relayed();
        pair.post(1, Op::READ, 0, 8);
        // With the response's data gone, only its ACK is left.
        relay.settle_with(&mut pair.sim, |segment| {
            if segment.receiver() == Lid(1) {
                segment.payload.clear();
            }
            is_acknowledged
        });
        assert_eq!(pair.after(Duration::from_secs(14)), []);
        assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
        assert_explains(&mut pair, 0, "has not answered TCP");
        assert_eq!(cm_events(&mut pair.sim, 0), [Cm::CLOSED]);
    }
}

#[test]
fn a_connection_outlives_a_short_loss_of_its_link_and_any_idle_time() {
    let mut pair = connected();
    pair.sim.run_for(Duration::from_secs(3600));
    pair.inject("link-down=node1,for=5s");
    pair.post(1, Op::READ, 0, 8);
    assert_eq!(pair.after(Duration::from_secs(4)), []);
    assert_eq!(pair.after(Duration::from_secs(4)), [(1, OK)]);
}

#[test]
fn no_segment_is_longer_than_either_netdevs_mtu() {
    for mtus in [[9000, 9000], [9000, 1280], [1280, 9000]] {
        let mut pair = unconnected();
        for (node, ip_mtu) in mtus.into_iter().enumerate() {
            let netdev = SetNetdev { port: 1, up: 1, mtu: 3, ip_mtu, ..SetNetdev::default() };
            pair.sim.command(node, &netdev).unwrap();
        }
        let frames = capture(&mut pair.sim);
        connect(&mut pair, Default::default());
        pair.a.stream_to(&mut pair.sim, &pair.b, 1);
        pair.sim.settle();
        pair.a.assert_streamed(&pair.b, 1);
        let frames = frames.lock().unwrap();
        assert!(frames.iter().all(|frame| TcpFrame::parse(&frame.bytes).is_some()));
        let longest = frames.iter().map(|frame| frame.bytes.len() - 14).max();
        assert_eq!(longest, Some(mtus[0].min(mtus[1]).into()));
    }
}

#[test]
fn a_syn_for_another_port_is_the_netdevs() {
    let mut pair = unconnected();
    let (_, listening) = pair.sim.listen(1, 4420).unwrap();
    let netdev = Relay::new(&mut pair.sim);
    for (destination, is_rnics) in [(listening, true), (Destination::new(Lid(2), 22), false)] {
        let end = End::of(Transport::IWARP, &mut pair.sim, 0);
        pair.sim.request_connection(&end.qp, destination, Terms::default()).unwrap();
        pair.sim.settle();
        let is_flooded = netdev.take(&mut pair.sim).iter().any(|segment| segment.has_syn());
        assert_eq!((cm_events(&mut pair.sim, 1).len(), is_flooded), (is_rnics.into(), !is_rnics));
    }
}

#[test]
fn a_client_that_does_not_speak_mpa_is_closed_and_explained() {
    let mut pair = unconnected();
    let relay = Relay::new(&mut pair.sim);
    let (_, direct) = pair.sim.listen(1, 80).unwrap();
    let destination = Destination { next_hop: Relay::MAC, ..direct };
    pair.sim.request_connection(&pair.a.qp, destination, Terms::default()).unwrap();
    relay.settle_with(&mut pair.sim, |segment| {
        segment.payload.iter_mut().zip(b"GET / HTTP").for_each(|(byte, new)| *byte = *new);
        true
    });
    assert_explains(&mut pair, 1, "MPA");
    assert_eq!([0, 1].map(|node| cm_events(&mut pair.sim, node)), [vec![Cm::REFUSED], vec![]]);
}

/// Changes the DDP segment of an FPDU, and makes its CRC right.
fn forge(fpdu: &mut [u8], place: usize) {
    let (covered, crc) = fpdu.split_last_chunk_mut().unwrap();
    covered[2 + place] ^= 1;
    *crc = crc32c::crc32c(covered).to_le_bytes();
}

#[test]
fn a_read_response_may_write_only_its_own_sink() {
    // These are the last bytes of the STag and of the tagged offset.
    for place in [5, 13] {
        let (mut pair, relay) = relayed();
        pair.b.mr.memory.write(0, &pattern(1, 64));
        pair.post(1, Op::READ, 0, 64);
        relay.settle_with(&mut pair.sim, |segment| {
            if segment.receiver() == Lid(1) && !segment.payload.is_empty() {
                forge(&mut segment.payload, place);
            }
            true
        });
        assert_eq!(pair.a.outcomes(), [(1, CqeStatus::BAD_RESPONSE)]);
        assert_eq!(pair.a.mr.memory.read(0, 128), [0; 128]);
    }
}

#[test]
fn a_bad_fpdu_ends_its_own_connection_and_no_other() {
    let (mut pair, relay) = relayed();
    let [mut c, d] = another(&mut pair.sim, None, Sim::settle);
    c.stream_to(&mut pair.sim, &d, 4);
    pair.post_recv(1, 0, 8);
    pair.post(2, Op::SEND, 0, 8);
    pair.sim.step();
    relay.settle_with(&mut pair.sim, |segment| {
        if segment.receiver() == Lid(2) && !segment.payload.is_empty() {
            // This is the last byte of the MSN.
            forge(&mut segment.payload, 13);
        }
        true
    });
    assert_explains(&mut pair, 0, "MSN");
    assert_eq!(
        (pair.b.outcomes(), pair.states()),
        (vec![(1, CqeStatus::FLUSHED)], [QpState::ERROR; 2])
    );
    c.assert_streamed(&d, 4);
}
