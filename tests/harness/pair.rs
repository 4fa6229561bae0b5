//! Two connected QPs, each with a CQ and an MR.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Lid, QpNumber},
    limits::{MAX_DATAGRAM_INLINE, MAX_INLINE, MAX_SGE},
    memory::Access,
    qp::{QpAttributes, QpMask, QpState, Transport},
    queue::{QpCapacity, Segment, SendRequest},
    wqe::{AtomicOperands, SendFlags, SendOpcode, Sge},
};
use vhca_fabric::Verdict;
use vhca_hca::CacheSize;
use vhca_sim::{Context, Cq, Mr, Qp, QpHandle, Settings, Sim};
use vhca_wire::Headers;

pub const MR_BYTES: usize = 256 * 1024;
/// The MTU of the default settings.
pub const MTU: usize = 1024;
pub const CAPACITY: QpCapacity = QpCapacity {
    send_wqes: 64,
    recv_wqes: 64,
    send_sges: MAX_SGE,
    recv_sges: MAX_SGE,
    inline: MAX_DATAGRAM_INLINE,
};
/// Longer than all the retries of the default settings.
pub const LONG: Duration = Duration::from_secs(2);
pub const OK: CqeStatus = CqeStatus::SUCCESS;

pub struct End {
    pub context: Context,
    pub cq: Cq,
    pub qp: Qp,
    pub mr: Mr,
}

impl End {
    pub fn new(sim: &mut Sim, node: usize) -> Self {
        Self::of(Transport::RC, sim, node)
    }

    pub fn of(transport: Transport, sim: &mut Sim, node: usize) -> Self {
        let context = sim.open(node).unwrap();
        let mut cq = sim.create_cq(&context, 256).unwrap();
        let inline = if transport == Transport::UD { MAX_DATAGRAM_INLINE } else { MAX_INLINE };
        let qp = sim
            .create_qp_of(transport, &context, &mut cq, QpCapacity { inline, ..CAPACITY }, None)
            .unwrap();
        let mr = sim.register(&context, MR_BYTES, 0, Access::ALL).unwrap();
        Self { context, cq, qp, mr }
    }

    pub fn post(&mut self, sim: &mut Sim, request: SendRequest, list: &[Sge]) {
        self.qp.send.post(&request, list).unwrap();
        sim.ring(&mut self.qp).unwrap();
    }

    /// The id and status of each new completion.
    pub fn outcomes(&mut self) -> Vec<(u64, CqeStatus)> {
        self.cq.drain().iter().map(|completion| (completion.id, completion.cqe.status)).collect()
    }

    /// Connects to a QP that need not be in `sim`.
    pub fn connect_to(&self, sim: &mut Sim, lid: u16, remote_qp: QpNumber) {
        let Settings(usual) = Settings::default();
        let path = sim.path_to(Lid(lid), usual.path);
        sim.bring_up(&self.qp, QpAttributes { path, remote_qp, ..usual }, QpState::RTS).unwrap();
    }

    /// Posts WRITEs of the whole MR to `peer`, and then a READ of its first half into the second.
    pub fn stream_to(&mut self, sim: &mut Sim, peer: &Self, writes: u64) {
        self.mr.memory.write(0, &pattern(1, MR_BYTES));
        for id in 0..writes {
            self.post(
                sim,
                request(id, SendOpcode::WRITE, peer.mr.sge(0, MR_BYTES)),
                &[self.mr.sge(0, MR_BYTES)],
            );
        }
        let read = request(writes, SendOpcode::READ, peer.mr.sge(0, MR_BYTES / 2));
        self.post(sim, read, &[self.mr.sge(MR_BYTES / 2, MR_BYTES / 2)]);
    }

    pub fn assert_streamed(&mut self, peer: &Self, writes: u64) {
        assert_eq!(self.outcomes(), (0..=writes).map(|id| (id, OK)).collect::<Vec<_>>());
        assert!(peer.mr.memory.read(0, MR_BYTES) == pattern(1, MR_BYTES));
        assert!(self.mr.memory.read(MR_BYTES / 2, MR_BYTES / 2) == pattern(1, MR_BYTES / 2));
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_le_bytes(self.mr.memory.read(offset, 8).try_into().unwrap())
    }
}

/// `a` is the requester, on node 0. `b` is the responder, on the last node.
pub struct Pair {
    pub sim: Sim,
    pub a: End,
    pub b: End,
}

pub fn settings(change: impl FnOnce(&mut QpAttributes)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings.0);
    settings
}

pub fn connected_ends(sim: &mut Sim, nodes: [usize; 2], settings: Settings) -> (End, End) {
    let (a, b) = (End::new(sim, nodes[0]), End::new(sim, nodes[1]));
    sim.connect(&a.qp, &b.qp, settings, QpState::RTS).unwrap();
    sim.connect(&b.qp, &a.qp, settings, QpState::RTS).unwrap();
    (a, b)
}

pub fn enter(sim: &mut Sim, qp: impl Into<QpHandle>, state: QpState) {
    sim.modify(qp, state, QpMask::NONE, QpAttributes::default()).unwrap();
}

/// A signalled request for `target`. As an atomic it adds 1, or swaps 0 for 1.
pub fn request(id: u64, opcode: SendOpcode, target: Sge) -> SendRequest {
    SendRequest {
        id,
        opcode,
        flags: SendFlags::SIGNALLED,
        immediate: [1, 2, 3, 4],
        remote_key: target.key,
        remote_address: target.address,
        target: 0,
        segment: if opcode.is_atomic() { operands(1, 0) } else { Segment::None },
    }
}

pub fn operands(swap_or_add: u64, compare: u64) -> Segment {
    Segment::Atomic(AtomicOperands { swap_or_add, compare })
}

/// Bytes that are never zero, and do not repeat with any page size or MTU.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| (1 + (index + 7 * seed) % 251) as u8).collect()
}

impl Pair {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub fn of(transport: Transport) -> Self {
        let mut sim = Sim::new(2, CacheSize::default()).unwrap();
        let [a, b] = [0, 1].map(|node| End::of(transport, &mut sim, node));
        let mut pair = Self { sim, a, b };
        pair.connect();
        pair
    }

    /// Resets both QPs, and takes them to RTS.
    pub fn connect(&mut self) {
        for end in [&mut self.a, &mut self.b] {
            enter(&mut self.sim, &end.qp, QpState::RESET);
            end.cq.drain();
            end.qp.enter(QpState::RESET, &mut end.cq);
        }
        self.sim.connect(&self.a.qp, &self.b.qp, Settings::default(), QpState::RTS).unwrap();
        self.sim.connect(&self.b.qp, &self.a.qp, Settings::default(), QpState::RTS).unwrap();
    }

    pub fn with(settings: Settings) -> Self {
        Self::build(2, CacheSize::default().entries(), settings)
    }

    pub fn build(nodes: usize, cache: usize, settings: Settings) -> Self {
        let mut sim = Sim::new(nodes, CacheSize::new(cache).unwrap()).unwrap();
        let (a, b) = connected_ends(&mut sim, [0, nodes - 1], settings);
        Self { sim, a, b }
    }

    /// Posts and announces a request between the same places of the two MRs.
    pub fn post(&mut self, id: u64, opcode: SendOpcode, offset: usize, length: usize) {
        self.post_list(
            request(id, opcode, self.b.mr.sge(offset, length)),
            &[self.a.mr.sge(offset, length)],
        );
    }

    pub fn post_list(&mut self, request: SendRequest, list: &[Sge]) {
        self.a.post(&mut self.sim, request, list);
    }

    pub fn post_recv(&mut self, id: u64, offset: usize, length: usize) {
        self.sim.post_recv(&mut self.b.qp, id, &[self.b.mr.sge(offset, length)]).unwrap();
    }

    /// The requester's outcomes, once the fabric has nothing to do but wait.
    pub fn settle(&mut self) -> Vec<(u64, CqeStatus)> {
        self.sim.settle();
        self.a.outcomes()
    }

    /// The requester's outcomes, after `duration`.
    pub fn after(&mut self, duration: Duration) -> Vec<(u64, CqeStatus)> {
        self.sim.run_for(duration);
        self.a.outcomes()
    }

    pub fn states(&mut self) -> [QpState; 2] {
        [&self.a.qp, &self.b.qp].map(|qp| self.sim.query(qp).unwrap().state)
    }

    /// Lets `decide` rule on each packet, given how many came before it. Returns the packets seen.
    pub fn tap(
        &mut self,
        mut decide: impl FnMut(usize, &Headers) -> Verdict + Send + 'static,
    ) -> Arc<Mutex<Vec<Headers>>> {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&seen);
        self.sim.fabric.set_tap(Some(Box::new(move |headers: &Headers| {
            let mut log = log.lock().unwrap();
            log.push(*headers);
            decide(log.len() - 1, headers)
        })));
        seen
    }

    /// The latest sentence about an error on a node.
    pub fn last_error(&mut self, node: usize) -> String {
        let (errors, hca) = (&self.sim.fabric.reports().errors, format!("node{node}"));
        errors.iter().rfind(|error| error.hca == hca).unwrap().text.clone()
    }

    /// Every line of the error log, once all retries have run out.
    pub fn explanations(&mut self) -> Vec<String> {
        self.watch(LONG);
        let errors = self.sim.fabric.reports().errors.iter();
        errors.map(|error| format!("{}: {error}", error.hca)).collect()
    }

    /// Runs for `duration`, and looks for stalls in that time as the command does.
    pub fn watch(&mut self, duration: Duration) {
        const LOOKS: u32 = 5;
        for _ in 0..LOOKS {
            self.sim.run_for(duration / LOOKS);
            let now = self.sim.now();
            self.sim.fabric.watch(now);
        }
    }

    /// Puts a fault rule in force.
    pub fn inject(&mut self, rule: &str) {
        let now = self.sim.now();
        self.sim.fabric.add_rule(now, rule.parse().unwrap()).unwrap();
    }

    /// Loses the packets with these places in the order of sending.
    pub fn lose(&mut self, places: &'static [usize]) -> Arc<Mutex<Vec<Headers>>> {
        self.tap(|place, _| if places.contains(&place) { Verdict::Drop } else { Verdict::Pass })
    }
}
