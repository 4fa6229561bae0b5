//! Automatic path migration, between node 0's one port and node 1's two.

use vhca_abi::{
    command::Status,
    cqe::CqeStatus,
    event::EventKind,
    ids::Lid,
    qp::{Migration, Path, QpAttributes, QpMask, QpState},
    wqe::SendOpcode as Op,
};
use vhca_sim::Settings;

use crate::{pair::*, topologies::pair_on};

const TWO_PORTS: &str = include_str!("../guest/two-ports.toml");
const MOVED: [(EventKind, u32); 1] = [(EventKind::PATH_MIGRATED, 4)];

fn change(
    pair: &mut Pair,
    end: usize,
    mask: QpMask,
    (port, lid): (u8, u16),
    migration: Migration,
) -> Result<(), Status> {
    let alternate_path = Path { lid: Lid(lid), ..Path::default() };
    let attributes = QpAttributes {
        alternate_path,
        alternate_port: port,
        alternate_timeout: 12,
        migration,
        ..Default::default()
    };
    pair.sim.modify([&pair.a.qp, &pair.b.qp][end], QpState::RTS, mask, attributes)
}

/// Gives each end its alternate port and LID, and lets a request arm them.
fn arm(pair: &mut Pair, paths: [(u8, u16); 2]) {
    for (end, path) in paths.into_iter().enumerate() {
        change(pair, end, QpMask::ALTERNATE | QpMask::MIGRATION, path, Migration::REARM).unwrap();
    }
    assert_eq!(migrations(pair), [Migration::REARM; 2]);
    pair.post(0, Op::WRITE, 0, 8);
    assert_eq!((pair.settle(), migrations(pair)), (vec![(0, OK)], [Migration::ARMED; 2]));
}

fn migrations(pair: &mut Pair) -> [Migration; 2] {
    [&pair.a.qp, &pair.b.qp].map(|qp| pair.sim.query(qp).unwrap().migration)
}

fn qp_events(pair: &mut Pair, node: usize) -> Vec<(EventKind, u32)> {
    pair.sim.take_events(node).into_iter().filter(|event| event.1 == 4).collect()
}

#[test]
fn a_connection_moves_off_a_failed_link_in_mid_message_and_can_move_back() {
    let mut pair = pair_on(TWO_PORTS, Settings::default());
    for (round, (paths, failed)) in
        [([(1, 3), (2, 1)], 1), ([(1, 2), (1, 1)], 2)].into_iter().enumerate()
    {
        pair.sim.fabric.clear_rules();
        arm(&mut pair, paths);
        pair.a.mr.memory.write(0, &pattern(round, MR_BYTES));
        pair.post(1, Op::WRITE, 0, MR_BYTES);
        pair.sim.step();
        pair.inject(&format!("link-down=node1:{failed}"));
        assert_eq!(pair.after(LONG), [(1, OK)]);
        assert!(pair.b.mr.memory.read(0, MR_BYTES) == pattern(round, MR_BYTES));
        assert_eq!([0, 1].map(|node| qp_events(&mut pair, node)), [MOVED; 2]);
        let [a, b] = [&pair.a.qp, &pair.b.qp].map(|qp| pair.sim.query(qp).unwrap());
        assert_eq!(
            (a.path.lid.0, a.timeout, b.port, b.migration),
            (paths[0].1, 12, paths[1].0, Migration::MIGRATED)
        );
    }
    pair.inject("link-down=node1:1");
    pair.post(2, Op::WRITE, 0, 8);
    assert_eq!(pair.after(LONG), [(2, CqeStatus::RETRY_EXCEEDED)]);
}

#[test]
fn software_can_move_an_armed_qp_and_its_peer_follows() {
    let mut pair = pair_on(TWO_PORTS, Settings::default());
    arm(&mut pair, [(1, 3), (2, 1)]);
    change(&mut pair, 0, QpMask::MIGRATION, (0, 0), Migration::MIGRATED).unwrap();
    pair.post(1, Op::READ, 0, 8);
    assert_eq!((pair.settle(), qp_events(&mut pair, 1)), (vec![(1, OK)], MOVED.into()));
}

#[test]
fn a_peer_that_moves_elsewhere_is_an_error() {
    let mut pair = pair_on(TWO_PORTS, Settings::default());
    arm(&mut pair, [(1, 3), (1, 1)]);
    change(&mut pair, 0, QpMask::MIGRATION, (0, 0), Migration::MIGRATED).unwrap();
    pair.post(1, Op::READ, 0, 8);
    assert_eq!(
        (pair.settle(), qp_events(&mut pair, 1)),
        (vec![], vec![(EventKind::PATH_MIGRATION_ERROR, 4)])
    );
}

#[test]
fn arming_needs_a_good_alternate_path_at_both_ends() {
    let mut pair = pair_on(TWO_PORTS, Settings::default());
    assert_eq!(
        change(&mut pair, 0, QpMask::MIGRATION, (1, 3), Migration::REARM),
        Err(Status::BAD_TRANSITION)
    );
    assert_eq!(
        change(&mut pair, 0, QpMask::ALTERNATE, (2, 3), Migration::REARM),
        Err(Status::BAD_PARAMETER)
    );
    change(&mut pair, 0, QpMask::ALTERNATE | QpMask::MIGRATION, (1, 3), Migration::REARM).unwrap();
    pair.post(1, Op::READ, 0, 8);
    assert_eq!(
        (pair.settle(), migrations(&mut pair)),
        (vec![(1, OK)], [Migration::REARM, Migration::MIGRATED])
    );
}
