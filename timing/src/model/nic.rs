//! One node's resources, and the steps of its real HCA.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use vhca_abi::{doorbell::Doorbell, ids::QpNumber, pci::Register, queue::Uar, ring::DeviceGone};
use vhca_hca::{Activity, Env, Hca, PacketBatch, Quantum, Role, Time, TxClass};
use vhca_sim::{Context, Sim};
use vhca_wire::Headers;

use super::{
    Card, World,
    cost::Cost,
    host::Inbox,
    resource::{Pipe, Server},
    spin_lock::SpinLock,
    unit::Unit,
};
use crate::Error;

/// The model loses nothing and runs no timer, so the HCAs' own clock stands still.
const FROZEN: fn() -> Time = Time::default;

pub(super) struct Nic {
    pub(super) node: usize,
    pub(super) card: Card,
    pub(super) context: Context,
    pub(super) to_device: Pipe,
    pub(super) to_host: Pipe,
    pub(super) link_out: Pipe,
    pub(super) link_in: Pipe,
    pub(super) locks: RefCell<HashMap<u64, Rc<Server>>>,
    /// The routes, by QP number.
    pub(super) routes: RefCell<Vec<Option<Route>>>,
    /// This node's requests that have taken effect.
    pub(super) finished: Cell<u64>,
    /// The count of BlueFlame lines that cores have written.
    pub(super) pushed: Cell<u64>,
}

/// The unit that serves a QP, and the cores that see its completions.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) unit: Rc<Unit>,
    pub(super) sender: Rc<Inbox>,
    pub(super) receiver: Rc<Inbox>,
    /// The lock of the QP's doorbell register, if other threads ring that too.
    pub(super) uar: Option<Rc<SpinLock>>,
    /// The peer's atomics, which run in order.
    pub(super) atomics: Rc<Server>,
    /// The payload of the peer's READs.
    pub(super) reads: Rc<Server>,
}

/// A packet that owns its payload.
pub(super) struct Packet {
    pub(super) headers: Headers,
    pub(super) payload: Vec<u8>,
}

/// What the HCA has done in no time, and the model must now find the time for.
pub(super) struct Step {
    pub(super) cost: Cost,
    pub(super) packets: Vec<Packet>,
    /// The QP has more to send in the same role.
    pub(super) goes_on: bool,
    /// A response has let the send queue go on.
    pub(super) unblocks: bool,
    /// The QP has an ODP page fault.
    pub(super) has_faulted: bool,
    pub(super) compared_tags: u64,
}

/// What begins a step.
pub(super) enum Input<'a> {
    Doorbell(Doorbell, &'a [u64]),
    Packet(&'a Packet),
    /// The QP goes on by itself.
    Resume(Role),
}

/// A doorbell, with the words of its BlueFlame WQE.
pub(super) type Ring = (Doorbell, Vec<u64>);

/// Work for the sending half of a unit.
pub(super) struct Job {
    pub(super) qp: QpNumber,
    /// None if a response has unblocked the QP.
    pub(super) doorbell: Option<Ring>,
    /// [`Nic::pushed`] when the doorbell rang.
    pub(super) pushed: u64,
}

impl Job {
    pub(super) fn resume(qp: QpNumber) -> Self {
        Self { qp, doorbell: None, pushed: 0 }
    }
}

impl Nic {
    pub(super) fn route(&self, qp: QpNumber) -> Result<Route, Error> {
        self.routes.borrow().get(qp.0 as usize).cloned().flatten().ok_or(Error::Lost)
    }

    /// Whether later BlueFlame WQEs have displaced that of a job while it waited for its unit.
    pub(super) fn has_lost(&self, job: &Job) -> bool {
        !self.card.is_ideal
            && self.pushed.get() - job.pushed > self.card.profile.caches.wqe_lines.into()
    }

    /// Has the HCA take the doorbells that have rung.
    pub(super) fn poll_uar(&self, sim: &mut Sim) {
        let (hca, env) = sim.fabric.slot(self.node);
        if let Some(uar) = self.context.take_wake() {
            hca.write_register(env, FROZEN(), Register::WAKE.0, &uar.0.to_le_bytes());
        }
        hca.poll_doorbells(env, FROZEN());
    }

    /// Gives the HCA one input for `qp`, and lets that QP answer it.
    pub(super) fn step(
        &self,
        world: &World,
        qp: QpNumber,
        input: Input<'_>,
    ) -> Result<Step, DeviceGone> {
        let mut sim = world.sim.borrow_mut();
        let counters = sim.counters(self.node);
        let before = counters.activity();
        let faults = counters.paging.faults.get();
        let compared = counters.tags.compared.get();
        if let Input::Doorbell(doorbell, blueflame) = input {
            self.context.ring(doorbell, blueflame)?;
            self.poll_uar(&mut sim);
        }
        let (hca, env) = sim.fabric.slot(self.node);
        let role = match input {
            Input::Doorbell(..) => Some(Role::Requester),
            Input::Packet(Packet { headers, payload }) => {
                PacketBatch::with_one(*headers, payload, |batch| {
                    hca.receive(env, FROZEN(), 1, batch)
                });
                headers.operation.is_request().then_some(Role::Responder)
            }
            Input::Resume(role) => Some(role),
        };
        let [owes_ack, is_ready] =
            [TxClass::Ack, TxClass::Latency].map(|class| hca.take_waiting(env, class).is_some());
        let may_transmit = is_ready || owes_ack || matches!(input, Input::Resume(_));
        let packets =
            role.filter(|_| may_transmit).map_or(Vec::new(), |role| transmit(hca, env, qp, role));
        if hca.take_waiting(env, TxClass::Ack).is_some() {
            transmit(hca, env, qp, Role::Completer);
        }
        let goes_on = hca
            .take_waiting(env, TxClass::Bulk)
            .or_else(|| hca.take_waiting(env, TxClass::Latency))
            .is_some();
        let gain = Activity::default();
        gain.add_gain(env.counters(), &before);
        Ok(Step {
            cost: Cost::of(&gain, &self.card),
            packets,
            goes_on,
            unblocks: is_ready && role.is_none(),
            has_faulted: env.counters().paging.faults.get() > faults,
            compared_tags: env.counters().tags.compared.get() - compared,
        })
    }
}

fn transmit(hca: &mut Hca, env: &Env, qp: QpNumber, role: Role) -> Vec<Packet> {
    let mut quantum = Quantum::default();
    hca.transmit_as(env, FROZEN(), qp, role, &mut quantum);
    let packets = quantum.batches().flat_map(|batch| {
        batch.packets().iter().map(move |packet| Packet {
            headers: batch.headers(packet),
            payload: batch.payload(packet).to_vec(),
        })
    });
    packets.collect()
}
