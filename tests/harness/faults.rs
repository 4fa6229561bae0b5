//! Fault rules, and the capture that shows what they do to packets.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use vhca_abi::{
    command::{PortState, QueryClock, QueryPort, Status},
    cqe::{CqeOpcode, CqeStatus},
    event::EventKind,
    memory::Access,
    pci::{DeviceState, FaultCode, Register},
    qp::{QpState, Transport},
    wqe::SendOpcode as Op,
};
use vhca_fabric::{NodeControl, Outage};
use vhca_faults::NodeFault;
use vhca_hca::{Config, Event, WirePacket};
use vhca_sim::{Settings, Sim};
use vhca_wire::{DecodeError, Headers};

use crate::{
    errors::assert_still_serving,
    pair::*,
    topologies::{FAT_TREE, pair_on},
};

fn capture(pair: &mut Pair) -> Arc<Mutex<Vec<WirePacket>>> {
    let packets = Arc::new(Mutex::new(Vec::new()));
    let own = Arc::clone(&packets);
    pair.sim.fabric.capture(move |event: Event<'_>| {
        if let Event::OnWire(packet) = event {
            own.lock().unwrap().push(packet.clone())
        }
    });
    packets
}

/// Writes 100 packets and reads them back, under `rule`. Returns what was sent, and how often the rule fired.
fn transfer(mut pair: Pair, rule: &str) -> (Vec<WirePacket>, u64) {
    const LENGTH: usize = 100 * MTU;
    let packets = capture(&mut pair);
    pair.inject(rule);
    pair.a.mr.memory.write(0, &pattern(1, LENGTH));
    pair.post(1, Op::WRITE, 0, LENGTH);
    pair.post_list(
        request(2, Op::READ, pair.b.mr.sge(0, LENGTH)),
        &[pair.a.mr.sge(LENGTH, LENGTH)],
    );
    assert_eq!(pair.after(LONG * 5), [(1, OK), (2, OK)], "{rule}");
    assert_eq!(
        pair.a.mr.memory.read(LENGTH, LENGTH) == pattern(1, LENGTH),
        !rule.contains("crc=good"),
        "{rule}"
    );
    (std::mem::take(&mut packets.lock().unwrap()), pair.sim.fabric.rules()[0].fired)
}

#[test]
fn data_survives_each_fault_of_packets_in_loopback_too_and_a_seed_repeats_it() {
    for action in ["drop", "duplicate", "delay", "reorder", "corrupt"] {
        for nodes in [1, 2] {
            let run = |seed| {
                let (packets, fired) = transfer(
                    Pair::build(nodes, 4096, Settings::default()),
                    &format!("{action}=5%,seed={seed}"),
                );
                assert!(
                    fired > 0 && packets.len() > 205,
                    "{action}: fired {fired} times, {} packets",
                    packets.len()
                );
                assert_eq!(
                    packets.iter().filter(|packet| packet.note.is_some()).count() as u64,
                    fired,
                    "{action}"
                );
                packets.into_iter().map(|packet| packet.bytes).collect::<Vec<_>>()
            };
            assert!(run(1) == run(1) && run(1) != run(2), "{action}");
        }
    }
}

#[test]
fn corruption_shows_in_the_crc_unless_it_is_asked_not_to() {
    let wrong = |rule| {
        let packets = transfer(Pair::new(), rule).0;
        packets
            .iter()
            .filter(|packet| Headers::decode(&packet.bytes) == Err(DecodeError::Checksum))
            .count()
    };
    assert_eq!(
        ["corrupt,nth=7", "corrupt,opcode=ack,nth=1", "corrupt,nth=7,crc=good", "drop,nth=7"]
            .map(wrong),
        [1, 1, 0, 0]
    );
    let mut pair = Pair::new();
    pair.inject("corrupt,nth=1");
    pair.post(1, Op::WRITE, 0, 8);
    assert_eq!(
        (pair.after(LONG), pair.sim.counters(0).transport.timeouts.get()),
        (vec![(1, OK)], 1)
    );
}

#[test]
fn silent_corruption_passes_over_packets_with_no_payload() {
    let mut pair = Pair::new();
    pair.inject("corrupt,crc=good");
    pair.post(1, Op::WRITE, 0, 0);
    assert_eq!((pair.settle(), pair.sim.fabric.rules()[0].fired), (vec![(1, OK)], 0));
    pair.post(2, Op::WRITE, 0, 8);
    assert_eq!((pair.settle(), pair.sim.fabric.rules()[0].fired), (vec![(2, OK)], 1));
}

#[test]
fn a_reordered_packet_follows_the_next() {
    let packets = transfer(Pair::new(), "reorder,nth=3").0;
    let psns: Vec<_> = packets
        .iter()
        .filter(|packet| packet.port == "node0:1")
        .map(|packet| Headers::decode(&packet.bytes).unwrap().0.bth.psn.0)
        .collect();
    assert_eq!(psns[..3], [0xff_fffd, 0xff_fffe, 0]);
}

#[test]
fn a_filter_picks_its_packets() {
    let fired = |filter: &str| {
        transfer(pair_on(FAT_TREE, Settings::default()), &format!("corrupt,crc=good,{filter}"))
    };
    let count = |filter: &str| {
        transfer(pair_on(FAT_TREE, Settings::default()), &format!("duplicate,by=1h,{filter}")).1
    };
    assert_eq!(fired("opcode=write").1, 100);
    assert_eq!(
        ["opcode=read", "opcode=read-response", "from=node0", "to=node1", "opcode=nak"].map(count),
        [1, 100, 101, 101, 0]
    );
    let all = count("qp=4");
    assert_eq!(["qp=5", "link=idle0", "link=node1:1", "link=leaf0"].map(count), [0, 0, all, all]);
    assert_eq!(count("link=spine0") + count("link=spine1"), all);
}

#[test]
fn a_name_that_is_not_in_the_fabric_is_refused() {
    let pair = Pair::new();
    for (rule, said) in [
        ("drop,from=node7", "`node7`: no node has an HCA of this name; there are node0, node1"),
        ("fatal,hca=switch", "`switch`: no node has an HCA"),
        ("link-down=node0:2", "`node0:2`: no link ends there"),
        (
            "drop,link=leaf",
            "`leaf`: there is no HCA or switch of this name; there are node0, node1, switch",
        ),
    ] {
        let error = pair.sim.fabric.check_rule(&rule.parse().unwrap()).unwrap_err().to_string();
        assert!(error.starts_with(said), "{error}");
    }
}

#[test]
fn an_event_at_once_needs_its_object() {
    let pair = Pair::new();
    let passes = |rule: &str| pair.sim.fabric.check_object(&rule.parse().unwrap()).is_ok();
    let sound = ["event=QP_FATAL,qp=4", "event=CQ_ERR,cq=0", "event=QP_FATAL,qp=999,at=1s"];
    let wrong = ["event=QP_FATAL,qp=999", "event=SRQ_ERR,srq=9", "event=PORT_ERR,port=2"];
    assert_eq!((sound.map(passes), wrong.map(passes)), ([true; 3], [false; 3]));
}

#[test]
fn a_link_flaps_by_the_clock_and_a_request_waits_it_out() {
    let mut pair = Pair::new();
    pair.inject("link-down=switch:2,at=10ms,for=100ms,every=1s,count=2");
    pair.sim.run_for(Duration::from_millis(20));
    assert_eq!(
        pair.sim.command(1, &QueryPort { port: 1, reserved: 0 }).unwrap().state,
        PortState::DOWN
    );
    pair.post(1, Op::WRITE, 0, 8);
    assert_eq!(pair.after(LONG * 2), [(1, OK)]);
    let flap = [(EventKind::PORT_DOWN, 1), (EventKind::PORT_ACTIVE, 1)];
    assert_eq!(
        (pair.sim.take_events(1), pair.sim.fabric.rules()[0].fired),
        ([flap, flap].concat(), 2)
    );
}

#[test]
fn commands_fail_and_hang_as_they_are_told() {
    let mut pair = Pair::new();
    pair.inject("fail-command=QUERY_CLOCK,nth=2,status=FULL,hca=node0");
    pair.inject("fail-registration=EPERM,nth=2");
    pair.inject("fail-qp=28");
    let clocks = [0, 1, 1, 0, 0].map(|node| pair.sim.command(node, &QueryClock::default()).err());
    assert_eq!(clocks, [None, None, None, Some(Status::FULL), None]);
    let mrs = [(); 3].map(|()| {
        pair.sim.register(&pair.a.context, 8, 0, Access::NONE).err().and_then(Status::errno)
    });
    assert_eq!(mrs, [None, Some(1), None]);
    assert_eq!(
        pair.sim.create_qp(&pair.a.context, &mut pair.a.cq, CAPACITY).err(),
        Some(Status::with_errno(28))
    );
    pair.a.context.privileged = true;
    assert!(pair.sim.create_qp(&pair.a.context, &mut pair.a.cq, CAPACITY).is_ok());

    pair.sim.fabric.clear_rules();
    pair.inject("hang-command,nth=1,hca=node0");
    assert_eq!(
        [(); 2].map(|()| pair.sim.command(0, &QueryClock::default())),
        [Err(Status::PENDING); 2]
    );
    pair.sim.probe(0).unwrap();
    assert_still_serving(&mut pair);
}

#[test]
fn a_request_ends_with_the_chosen_status_in_order_and_sends_nothing() {
    let mut pair = Pair::new();
    pair.inject("fail-request=IBV_WC_GENERAL_ERR,nth=2");
    pair.a.mr.memory.write(0, &[7; 24]);
    (0..3).for_each(|id| pair.post(id, Op::WRITE, 8 * id as usize, 8));
    assert_eq!(pair.settle(), [(0, OK), (1, CqeStatus(21)), (2, CqeStatus::FLUSHED)]);
    assert_eq!(
        (pair.b.word(0) != 0, pair.b.word(8), pair.sim.fabric.rules()[0].fired),
        (true, 0, 1)
    );
}

#[test]
fn events_are_raised_and_a_fatal_one_fails_its_qp() {
    let mut pair = Pair::new();
    [
        "event=LID_CHANGE,hca=node0",
        "event=CQ_ERR,hca=node0",
        "event=ibv_event_qp_fatal,qp=4,hca=node0",
    ]
    .into_iter()
    .for_each(|rule| pair.inject(rule));
    pair.sim.settle();
    assert_eq!(
        pair.sim.take_events(0),
        [(EventKind::LID_CHANGE, 1), (EventKind::CQ_ERROR, 0), (EventKind::QP_FATAL, 4)]
    );
    assert_eq!((pair.states(), pair.sim.take_events(1)), ([QpState::ERROR, QpState::RTS], vec![]));
}

#[test]
fn a_lost_interrupt_leaves_its_event_in_the_queue() {
    let mut pair = Pair::new();
    pair.inject("lose-interrupt=1,nth=1");
    pair.sim.ring_doorbell(&pair.a.context, pair.a.cq.ring.arm(false)).unwrap();
    pair.post(1, Op::WRITE, 0, 8);
    assert_eq!((pair.settle(), pair.sim.take_events(0)), (vec![(1, OK)], vec![]));
    pair.sim.mask_interrupts(0, false);
    assert_eq!(pair.sim.take_events(0), [(EventKind::COMPLETION, 0)]);
}

#[test]
fn a_device_fails_or_goes_and_its_logs_say_what_to_flush() {
    let gone = (DeviceState(u32::MAX), FaultCode(u32::MAX));
    for (rule, registers) in [
        ("fatal", (DeviceState::FAILED, FaultCode::INTERNAL)),
        ("fail-dma=payload", (DeviceState::FAILED, FaultCode::DMA)),
        ("remove", gone),
    ] {
        let mut pair = Pair::new();
        pair.post(1, Op::WRITE, 0, 8);
        assert_eq!(pair.settle(), [(1, OK)]);
        (2..4).for_each(|id| pair.post(id, Op::WRITE, 0, 8));
        pair.inject(&format!("{rule},hca=node0"));
        pair.sim.settle();
        assert!(pair.a.cq.ring.is_empty());
        assert_eq!(
            [Register::STATE, Register::FAULT].map(|register| pair.sim.read_register(0, register)),
            [registers.0.0, registers.1.0]
        );

        let log = pair.a.qp.plan.send_log(pair.a.qp.memory.clone());
        let flushed = std::iter::from_fn(|| {
            log.flushed().map(|cqe| (log.complete(cqe.wqe_index), cqe.qp.0, cqe.opcode))
        });
        assert_eq!(flushed.collect::<Vec<_>>(), [(2, 4, CqeOpcode::SEND), (3, 4, CqeOpcode::SEND)]);

        pair.sim.fabric.clear_rules();
        pair.sim.probe(0).unwrap();
        assert_still_serving(&mut pair);
    }
}

/// Whether a WRITE on UC arrives now.
fn arrives(pair: &mut Pair) -> bool {
    let before = pair.sim.counters(1).port.packets_received.get();
    pair.post(1, Op::WRITE, 0, 8);
    pair.settle();
    pair.sim.counters(1).port.packets_received.get() > before
}

#[test]
fn a_rule_for_packets_or_for_a_device_keeps_to_its_window() {
    let mut pair = Pair::of(Transport::UC);
    pair.inject("drop,at=1s,for=1s");
    pair.inject("fail-command=QUERY_CLOCK,at=2s,for=1s");
    pair.sim.run_for(Duration::from_millis(500));
    let seen = [(); 4].map(|()| {
        let works = (arrives(&mut pair), pair.sim.command(0, &QueryClock::default()).is_ok());
        pair.sim.run_for(Duration::from_secs(1));
        works
    });
    assert_eq!(seen, [(true, true), (false, true), (true, false), (true, true)]);
}

#[test]
fn a_link_goes_down_after_exactly_so_many_packets() {
    let mut pair = Pair::of(Transport::UC);
    pair.inject("link-down=node1,after=5,for=1s");
    pair.sim.run_for(LONG);
    assert_eq!(pair.sim.fabric.rules()[0].fired, 0);
    pair.post(1, Op::WRITE, 0, 20 * MTU);
    pair.sim.run_for(LONG);
    assert_eq!(pair.sim.counters(1).port.packets_received.get(), 5);
    assert_eq!(pair.sim.fabric.rules()[0].fired, 1);
    assert!(arrives(&mut pair));
}

#[test]
fn one_rule_is_removed_alone_and_repairs_only_what_no_other_has_broken() {
    let mut pair = Pair::of(Transport::UC);
    let rules = ["link-down=node1", "link-down=node1,for=1h", "drop", "link-down=node0,at=1s"];
    rules.iter().for_each(|rule| pair.inject(rule));
    pair.sim.settle();
    assert!(pair.sim.fabric.remove_rule("drop=100%").is_none());
    for (rule, fired, works) in [(3, 0, false), (2, 1, false), (0, 1, false), (1, 1, true)] {
        assert_eq!(pair.sim.fabric.remove_rule(rules[rule]).unwrap().fired, fired);
        pair.sim.run_for(LONG);
        assert_eq!(arrives(&mut pair), works);
    }
}

#[test]
fn a_partition_parts_two_hcas_both_ways_and_no_others() {
    for (rule, outcome) in [
        ("partition=node0,from=node2", CqeStatus::RETRY_EXCEEDED),
        ("partition=node2,from=node0", CqeStatus::RETRY_EXCEEDED),
        ("partition=node0,from=node1", OK),
    ] {
        let mut pair = Pair::build(3, 64, Settings::default());
        pair.inject(rule);
        pair.post(1, Op::WRITE, 0, 8);
        assert_eq!(pair.after(LONG * 5), [(1, outcome)], "{rule}");
    }
}

struct Owner(Arc<Mutex<Vec<(u8, NodeFault, Outage)>>>);

impl NodeControl for Owner {
    fn set(&self, node: u8, fault: NodeFault, outage: Outage) {
        self.0.lock().unwrap().push((node, fault, outage));
    }

    fn objection(&self, _: u8, _: NodeFault) -> Option<&'static str> {
        None
    }
}

#[test]
fn a_crash_takes_a_nodes_links_down_and_a_pause_does_not() {
    let mut pair = Pair::of(Transport::UC);
    let problem = |pair: &Pair, rule: &str| {
        pair.sim.fabric.check_rule(&rule.parse().unwrap()).unwrap_err().to_string()
    };
    assert!(problem(&pair, "crash=node1").contains("only the nodes of `vhca run`"));
    let told = Arc::default();
    pair.sim.fabric.control_nodes(Owner(Arc::clone(&told)));
    assert!(problem(&pair, "pause=2").contains("the last is node1"));

    pair.inject("pause=node1");
    assert!(arrives(&mut pair));
    pair.inject("crash=node1,for=1s");
    pair.inject("link-up=node1");
    assert!(!arrives(&mut pair));
    pair.sim.run_for(LONG);
    assert!(arrives(&mut pair));
    pair.inject("pause=node1,for=1h");
    pair.sim.settle();
    pair.sim.fabric.remove_rule("pause=node1,for=1h");
    pair.sim.fabric.clear_rules();
    let [crash, pause] = [NodeFault::Crash, NodeFault::Pause];
    assert_eq!(
        *told.lock().unwrap(),
        [
            (1, pause, Outage::UntilRemoved),
            (1, crash, Outage::ForATime),
            (1, crash, Outage::None),
            (1, pause, Outage::ForATime),
            (1, pause, Outage::UntilRemoved),
            (1, pause, Outage::None)
        ]
    );
}

#[test]
fn the_cap_shortens_a_long_ack_timeout() {
    let cap = Duration::from_millis(10);
    let mut sim = Sim::new(2, Config { max_ack_timeout: Some(cap), ..Config::default() }).unwrap();
    let (a, b) = connected_ends(&mut sim, [0, 1], settings(|qp| qp.timeout = 19));
    let mut pair = Pair { sim, a, b };
    pair.inject("drop,nth=1");
    pair.post(1, Op::WRITE, 0, 8);
    assert_eq!([pair.after(cap * 9 / 10), pair.after(cap / 5)], [vec![], vec![(1, OK)]]);
    assert_eq!(pair.sim.query(&pair.a.qp).unwrap().timeout, 19);
}

#[test]
fn a_cleared_rule_takes_its_packets_with_it() {
    let mut pair = Pair::of(Transport::UC);
    pair.inject("delay,by=1s");
    pair.post(1, Op::WRITE, 0, 8);
    pair.sim.settle();
    pair.sim.fabric.clear_rules();
    pair.sim.run_for(LONG);
    assert_eq!(pair.sim.counters(1).port.packets_received.get(), 0);
}

#[test]
fn a_spent_rule_does_not_fire_at_the_same_place_after_a_reset() {
    let mut pair = Pair::new();
    pair.inject("fail-request=GENERAL_ERR,nth=1");
    pair.post(1, Op::WRITE, 0, 8);
    assert_ne!(pair.settle(), [(1, OK)]);
    pair.sim.probe(0).unwrap();
    (pair.a, pair.b) = connected_ends(&mut pair.sim, [0, 1], Default::default());
    pair.post(2, Op::WRITE, 0, 8);
    assert_eq!(pair.settle(), [(2, OK)]);
}
