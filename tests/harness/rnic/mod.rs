//! The RNIC: iWARP between two devices. `iwarp` tests its frames alone.

mod connecting;
mod messages;
mod network;

use vhca_abi::{
    command::{CmEventKind, LinkLayer, ReadDepths},
    ids::Mac,
    qp::Transport,
};
use vhca_hca::Config;
use vhca_sim::{Sim, Terms};

use crate::pair::*;

pub fn iwarp() -> Config {
    Config { link_layer: LinkLayer::IWARP, ..Config::default() }
}

fn depths(ird: u8, ord: u8) -> Terms<'static> {
    Terms { depths: ReadDepths { ird, ord }, ..Terms::default() }
}

fn unconnected() -> Pair {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let [a, b] = [0, 1].map(|node| End::of(Transport::IWARP, &mut sim, node));
    Pair { sim, a, b }
}

/// `a` is the active side.
fn connect(pair: &mut Pair, terms: [Terms<'_>; 2]) {
    pair.sim.connect_by_cm([&pair.a.qp, &pair.b.qp], terms, None, Sim::settle).unwrap();
}

fn connected() -> Pair {
    let mut pair = unconnected();
    connect(&mut pair, Default::default());
    pair
}

/// Returns one more connection between the two nodes.
fn another(sim: &mut Sim, next_hop: Option<Mac>, run: impl FnMut(&mut Sim)) -> [End; 2] {
    let [a, b] = [0, 1].map(|node| End::of(Transport::IWARP, sim, node));
    sim.connect_by_cm([&a.qp, &b.qp], Default::default(), next_hop, run).unwrap();
    [a, b]
}

fn cm_events(sim: &mut Sim, node: usize) -> Vec<CmEventKind> {
    std::iter::from_fn(|| sim.take_cm_event(node)).map(|(event, _)| event.kind).collect()
}

#[track_caller]
fn assert_explains(pair: &mut Pair, node: usize, fact: &str) {
    let error = pair.last_error(node);
    assert!(error.contains(fact), "{error}");
}
