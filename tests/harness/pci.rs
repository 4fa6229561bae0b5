//! A function whose bus mastering or memory space is turned off while it runs.

use vhca_abi::{
    cqe::CqeStatus,
    pci::{DeviceState, FaultCode, Register},
    wqe::SendOpcode,
};
use vhca_hca::Strict;
use vhca_sim::{Settings, Sim};

use crate::pair::*;

const MEMORY: u8 = 0b010;
const BUS_MASTER: u8 = 0b100;

fn set_command(sim: &mut Sim, node: usize, bits: u8) {
    const COMMAND: usize = 4;
    let (hca, env) = sim.fabric.slot(node);
    hca.write_config(env, COMMAND, &[bits]);
}

/// Turns off each bit and both, and then turns them on again, as the next kernel would.
fn after_each_pause(node: usize, check: impl Fn(Pair)) {
    for left_on in [MEMORY, BUS_MASTER, 0] {
        let mut pair = Pair::new();
        pair.post(0, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.settle(), [(0, OK)]);
        set_command(&mut pair.sim, node, left_on);
        set_command(&mut pair.sim, node, MEMORY | BUS_MASTER);
        check(pair);
    }
}

#[test]
fn no_qp_of_the_old_kernel_takes_a_write() {
    after_each_pause(1, |mut pair| {
        pair.a.mr.memory.write(0, &[7; 8]);
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
        assert_eq!(pair.b.word(0), 0);
    });
}

#[test]
fn no_qp_of_the_old_kernel_sends() {
    after_each_pause(0, |mut pair| {
        pair.a.mr.memory.write(0, &[7; 8]);
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), []);
        assert_eq!(pair.b.word(0), 0);
        assert_eq!(pair.sim.take_events(0), []);
    });
}

#[test]
fn the_state_tells_a_poster_to_stop_waiting_and_a_reset_brings_the_device_back() {
    after_each_pause(1, |Pair { mut sim, .. }| {
        assert_eq!(DeviceState(sim.read_register(1, Register::STATE)), DeviceState::FAILED);
        assert_eq!(FaultCode(sim.read_register(1, Register::FAULT)), FaultCode::DISABLED);
        sim.probe(1).unwrap();
        let (mut a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
        a.stream_to(&mut sim, &b, 1);
        sim.settle();
        a.assert_streamed(&b, 1);
    });
}

#[test]
fn an_interrupt_that_is_due_is_not_raised_without_bus_mastering() {
    let mut pair = Pair::new();
    let (hca, env) = pair.sim.fabric.slot(0);
    hca.fail_by_rule(env);
    set_command(&mut pair.sim, 0, MEMORY);
    let (hca, env) = pair.sim.fabric.slot(0);
    assert_eq!(hca.take_interrupts(env), 0);
}

#[test]
fn a_shutdown_is_a_reset_that_may_leave_objects() {
    let mut sim = Pair::new().sim;
    sim.fabric.slot(0).1.attach(Strict::default());
    sim.probe(0).unwrap();
    let _objects = End::new(&mut sim, 0);
    sim.write_register(0, Register::SHUTDOWN, 1);
    set_command(&mut sim, 0, MEMORY);
    sim.settle();
    assert_eq!(DeviceState(sim.read_register(0, Register::STATE)), DeviceState::READY);
    assert_eq!(sim.fabric.reports().breach_count, 0);
}
