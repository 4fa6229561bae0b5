//! What a seed builds: nodes, processes, queues and connections.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fastrand::Rng;
use vhca_abi::{
    command::QueryPort,
    ids::{Mkey, Psn, XrcDomain},
    limits::{GRH_BYTES, MAX_DATAGRAM_INLINE, MAX_READS, MAX_SGE},
    memory::WindowType,
    qp::{Path, QpState, Transport},
    queue::QpCapacity,
};
use vhca_fabric::Diagnostics;
use vhca_hca::{Adversary, Awkwardness, CacheSize};
use vhca_sim::{Context, Cq, Qp, QpHandle, Settings, Sim, Srq};

use crate::{
    heap::{Heap, Span},
    link::{Address, Faults},
    model::{Channel, Model, Receives},
    random::Draw,
    tally::Tally,
};

pub const TRANSPORTS: [Transport; 4] =
    [Transport::RC, Transport::XRC_INITIATOR, Transport::UC, Transport::UD];
const DOMAIN: XrcDomain = XrcDomain(1);
const UD_MTU: usize = 4096;
/// A QP with a shorter `timeout` does not wait for an ACK that the adversary holds back.
const ADVERSARYS_TIMEOUT: u8 = 14;

/// `senders`, `inboxes` and `routes` have the indices of the model's lists.
pub struct World {
    pub rng: Rng,
    pub sim: Sim,
    pub nodes: usize,
    pub model: Model,
    pub tally: Tally,
    pub cqs: Vec<Completions>,
    pub senders: Vec<Sender>,
    pub inboxes: Vec<Inbox>,
    pub routes: Vec<Route>,
    pub last_id: u64,
    processes: Vec<Context>,
    shortest_timeout: u8,
}

pub struct Completions {
    pub cq: Cq,
    pub owner: Context,
    /// The most CQEs that its queues can have waiting.
    pub demand: u32,
}

pub struct Sender {
    pub qp: Qp,
    pub cq: usize,
    pub mtu: usize,
    pub routes: Vec<usize>,
    /// The sender at the other end of an RC connection, whose MW this one may use.
    pub peer: Option<usize>,
    pub mw: Mw,
    /// The requests still to post.
    pub quota: usize,
    pub pause: Option<Pause>,
    inbox: Option<usize>,
}

/// A stay in SQD.
#[derive(Clone, Copy)]
pub struct Pause {
    pub awaits_event: bool,
    /// The last id from before it. Later requests must not run.
    pub last_id: u64,
}

pub struct Mw {
    pub key: Mkey,
    pub window_type: WindowType,
    /// What it is bound to, and the address of that under the key.
    pub bound: Option<(Span, u64)>,
    /// The sender and the id of the last request to change it. It is not used until that is done.
    pub change: Option<(usize, u64)>,
}

pub struct Inbox {
    pub queue: Queue,
    pub owner: Context,
    pub depth: usize,
    pub entries: u32,
    /// The longest SEND that it is sent.
    pub longest: usize,
    /// What a receive needs besides, for a GRH.
    pub header: usize,
    /// Each message gets its receive before it is sent, because none may be dropped.
    pub is_prompt: bool,
    /// The receives posted, less the messages sent.
    pub credit: isize,
    /// The UC QPs on an SRQ. Each may keep a receive for ever, after half a message.
    keepers: usize,
}

pub enum Queue {
    /// That of this sender's QP.
    Own(usize),
    Shared(Srq),
    Xrc(Srq),
}

/// How a sender reaches an inbox, and the memory of the inbox's owner.
pub struct Route {
    pub target: u32,
    pub path: Path,
    /// Memory that many requests in progress use at once, so that their order matters.
    pub scratch: Span,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Plain,
    Adversarial,
    /// Sections have no tap, so their link is faultless.
    Sections,
}

impl World {
    pub fn new(seed: u64, mode: Mode) -> Self {
        let is_adversarial = mode == Mode::Adversarial;
        let mut rng = Rng::with_seed(seed);
        let (nodes, cache) = (rng.usize(1..=3), rng.pick(&[1, 1, 2, 2, 4, 4, 8, 512]));
        let mut sim = Sim::new(nodes, CacheSize::new(cache).unwrap()).unwrap();
        if is_adversarial {
            let adversary = Adversary::new(&Awkwardness::ALL, seed);
            sim.fabric.diagnose(&Diagnostics { check: None, adversary });
        }
        let processes = (0..nodes + rng.usize(..3)).map(|n| sim.open(n % nodes).unwrap()).collect();
        let faults = Faults::random(&mut rng);
        let faults = if mode == Mode::Sections { faults.only_odp() } else { faults };
        let model = Model {
            heap: Heap::new(rng.fork(), faults.has_odp),
            senders: Vec::new(),
            inboxes: Vec::new(),
            channels: Vec::new(),
            unreliable_writes: Vec::new(),
            faults,
            has_prompt_cqes: !is_adversarial,
        };
        let mut world = Self {
            rng,
            sim,
            nodes,
            model,
            tally: Tally::default(),
            cqs: Vec::new(),
            senders: Vec::new(),
            inboxes: Vec::new(),
            routes: Vec::new(),
            last_id: 0,
            processes,
            shortest_timeout: if is_adversarial { ADVERSARYS_TIMEOUT } else { 5 },
        };
        world.populate();
        world
    }

    /// The requester of each connected responder.
    pub fn peers(&self) -> HashMap<Address, Address> {
        self.model.channels.iter().map(|channel| (channel.to, channel.from)).collect()
    }

    fn populate(&mut self) {
        for _ in 0..self.rng.pick(&[1, 3, 6, 10, 20]) {
            match self.rng.u32(..8) {
                0 => self.add_datagram_group(),
                1 | 2 => self.add_connection(Transport::UC),
                3 | 4 => self.add_xrc_connection(),
                _ => self.add_connection(Transport::RC),
            }
        }
        let share = 2 * self.rng.usize(100..400) / self.senders.len();
        for sender in &mut self.senders {
            sender.quota = self.rng.usize(..=share);
        }
        for Completions { cq, demand, .. } in &mut self.cqs {
            self.sim.resize_cq(cq, *demand).unwrap();
        }
    }

    fn add_connection(&mut self, transport: Transport) {
        let [a, b] = [(); 2].map(|()| self.add_sender(transport));
        let [a_qp, b_qp] = [a, b].map(|end| QpHandle::from(&self.senders[end].qp));
        let mtu = self.connect(a_qp, b_qp);
        for (from, to, to_qp) in [(a, b, b_qp), (b, a, a_qp)] {
            self.senders[from].mtu = mtu;
            self.senders[from].peer = (transport == Transport::RC).then_some(to);
            self.add_route(from, to_qp, self.senders[to].inbox.unwrap(), 0);
        }
    }

    fn add_xrc_connection(&mut self) {
        let (sender, node) = (self.add_sender(Transport::XRC_INITIATOR), self.any_process().node);
        let target = self.sim.create_xrc_target(node, DOMAIN).unwrap();
        self.senders[sender].mtu = self.connect((&self.senders[sender].qp).into(), target);
        let is_there =
            |inbox: &Inbox| inbox.owner.node == node && matches!(inbox.queue, Queue::Xrc(_));
        for owner in self.processes.clone().iter().filter(|process| process.node == node) {
            if !self.inboxes.iter().any(is_there) || self.rng.one_in(3) {
                self.add_srq(owner, true);
            }
        }
        for inbox in 0..self.inboxes.len() {
            if let (true, Queue::Xrc(srq)) =
                (is_there(&self.inboxes[inbox]), &self.inboxes[inbox].queue)
            {
                self.add_route(sender, target, inbox, srq.number.0);
            }
        }
    }

    /// UD QPs that all send to each other, and to themselves.
    fn add_datagram_group(&mut self) {
        let group: Vec<_> =
            (0..self.rng.u32(1..=3)).map(|_| self.add_sender(Transport::UD)).collect();
        for &to in &group {
            let (qp, mut settings) = (QpHandle::from(&self.senders[to].qp), Settings::default());
            settings.0.send_psn = self.psn_below_wrap();
            self.sim.connect(qp, qp, settings, QpState::RTS).unwrap();
            for &from in &group {
                self.add_route(from, qp, self.senders[to].inbox.unwrap(), qp.number.0);
            }
        }
    }

    /// Returns the MTU in bytes.
    fn connect(&mut self, a: QpHandle, b: QpHandle) -> usize {
        let mtu = self.rng.pick(&[1, 1, 1, 2, 2, 3, 4, 5]);
        let psns = [(); 2].map(|()| self.psn_below_wrap());
        let reads = [(); 2].map(|()| self.rng.pick(&[1, 2, 3, 7, MAX_READS]));
        for (own, qp, peer) in [(0, a, b), (1, b, a)] {
            let Settings(mut it) = Settings::default();
            (it.mtu, it.send_psn, it.recv_psn) = (mtu, psns[own], psns[1 - own]);
            it.requester_reads = reads[own];
            it.responder_reads = self.rng.pick(&[reads[1 - own], MAX_READS]);
            (it.timeout, it.rnr_timer) =
                (self.rng.u8(self.shortest_timeout..=14), self.rng.u8(1..=16));
            self.sim.connect(qp, peer, Settings(it), QpState::RTS).unwrap();
        }
        128 << mtu
    }

    fn psn_below_wrap(&mut self) -> Psn {
        let farthest = self.rng.pick(&[2, 20, 200]);
        Psn(Psn::MAX - self.rng.u32(..farthest))
    }

    fn add_sender(&mut self, transport: Transport) -> usize {
        let (index, owner) = (self.senders.len(), self.any_process());
        let capacity = QpCapacity {
            send_wqes: self.rng.pick(&[1, 4, 8, 16, 64]),
            recv_wqes: self.rng.pick(&[1, 2, 4, 16]),
            send_sges: self.rng.pick(&[1, 2, 4, MAX_SGE]),
            recv_sges: self.rng.pick(&[1, 2, 4, MAX_SGE]),
            inline: self.rng.pick(&[0, 64, MAX_DATAGRAM_INLINE]),
        };
        let receives = transport != Transport::XRC_INITIATOR;
        let shared = (receives && self.rng.one_in(3)).then(|| self.srq_for(&owner, transport));
        let cq = self.cq_for(&owner);
        let srq = shared.and_then(|inbox| match &self.inboxes[inbox].queue {
            Queue::Shared(srq) => Some(srq),
            _ => None,
        });
        let qp = self.sim.create_qp_of(transport, &owner, &mut self.cqs[cq].cq, capacity, srq);
        let inbox = receives.then(|| {
            let QpCapacity { recv_wqes, recv_sges, .. } = capacity;
            shared
                .unwrap_or_else(|| self.add_inbox(Queue::Own(index), &owner, recv_wqes, recv_sges))
        });
        let depth = inbox.map_or(0, |inbox| self.inboxes[inbox].depth as u32);
        self.cqs[cq].demand += capacity.send_wqes + depth;
        let window_type = self.rng.pick(&[WindowType::ONE, WindowType::TWO, WindowType::TWO]);
        let key = self.sim.create_mw(&owner, window_type).unwrap();
        self.model.senders.push(VecDeque::new());
        self.senders.push(Sender {
            qp: qp.unwrap(),
            cq,
            mtu: UD_MTU,
            routes: Vec::new(),
            peer: None,
            mw: Mw { key, window_type, bound: None, change: None },
            quota: 0,
            pause: None,
            inbox,
        });
        index
    }

    fn cq_for(&mut self, owner: &Context) -> usize {
        let owned = (0..self.cqs.len()).filter(|&cq| self.cqs[cq].owner == *owner);
        let existing = self.rng.choice(owned.collect::<Vec<_>>());
        existing.filter(|_| !self.rng.one_in(3)).unwrap_or_else(|| {
            let cq = self.sim.create_cq(owner, 1).unwrap();
            self.cqs.push(Completions { cq, owner: owner.clone(), demand: 0 });
            self.cqs.len() - 1
        })
    }

    fn srq_for(&mut self, owner: &Context, transport: Transport) -> usize {
        let suits = |inbox: &Inbox| {
            matches!(inbox.queue, Queue::Shared(_))
                && inbox.owner == *owner
                && inbox.keepers + 1 < inbox.depth
        };
        let index =
            self.inboxes.iter().position(suits).unwrap_or_else(|| self.add_srq(owner, false));
        self.inboxes[index].keepers += usize::from(transport == Transport::UC);
        index
    }

    fn add_srq(&mut self, owner: &Context, is_xrc: bool) -> usize {
        let (depth, entries) = (self.rng.pick(&[2, 4, 16]), self.rng.pick(&[1, 3, MAX_SGE]));
        let queue = if is_xrc {
            let cq = self.cq_for(owner);
            let Completions { cq, demand, .. } = &mut self.cqs[cq];
            *demand += depth;
            Queue::Xrc(self.sim.create_srq(owner, depth, entries, Some((DOMAIN, cq))).unwrap())
        } else {
            Queue::Shared(self.sim.create_srq(owner, depth, entries, None).unwrap())
        };
        self.add_inbox(queue, owner, depth, entries)
    }

    fn add_inbox(&mut self, queue: Queue, owner: &Context, depth: u32, entries: u32) -> usize {
        let is_shared = !matches!(queue, Queue::Own(_));
        self.model.inboxes.push(Receives { is_shared, posted: BTreeMap::new() });
        self.inboxes.push(Inbox {
            queue,
            owner: owner.clone(),
            depth: depth as usize,
            entries,
            longest: self.rng.pick(&[100, 1024, 1500, 4096, 9000]),
            header: 0,
            is_prompt: false,
            credit: 0,
            keepers: 0,
        });
        self.inboxes.len() - 1
    }

    fn add_route(&mut self, sender: usize, to: QpHandle, inbox: usize, target: u32) {
        let from = QpHandle::from(&self.senders[sender].qp);
        let is_datagram = from.transport == Transport::UD;
        let [source, destination] = [from, to]
            .map(|qp| self.sim.command(qp.node, &QueryPort { port: 1, reserved: 0 }).unwrap().gid);
        let is_global = is_datagram && self.rng.bool();
        let lid = self.sim.lid(to.node);
        let path = Path { lid, gid: destination, global: is_global.into(), ..Path::default() };
        let Inbox { owner, header, is_prompt, .. } = &mut self.inboxes[inbox];
        *header = (*header).max(if is_datagram { GRH_BYTES as usize } else { 0 });
        *is_prompt |= !from.transport.is_reliable() && !self.model.faults.any();
        let scratch = self.model.heap.take(&mut self.sim, owner, self.rng.pick(&[8, 64, 2000]), 8);
        self.senders[sender].routes.push(self.routes.len());
        self.routes.push(Route { target, path, scratch });
        self.model.channels.push(Channel {
            sender,
            inbox,
            transport: from.transport,
            from: (self.sim.lid(from.node), from.number),
            to: (lid, to.number),
            gids: is_global.then(|| [source, destination].concat()),
            messages: Vec::new(),
            arrived: 0,
            last_receive: 0,
        });
    }

    fn any_process(&mut self) -> Context {
        self.rng.choice(&self.processes).unwrap().clone()
    }
}
