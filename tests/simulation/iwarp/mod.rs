//! Random work in both directions of iWARP connections, whose TCP segments are split and lost.
//!
//! Each request has fresh memory at both ends, but a READ may take what an earlier WRITE has put there.

mod link;

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;
use vhca_abi::{
    command::{LinkLayer, ReadDepths, SetNetdev},
    cqe::{CqeFlags, CqeOpcode, CqeStatus},
    limits::{MAX_INLINE, MAX_READS},
    memory::Access,
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode as Op, Sge},
};
use vhca_hca::{CacheSize, Config};
use vhca_sim::{Cq, Mr, Qp, Relay, Sim, Terms};

use self::link::{Cut, Link, Weather};
use crate::{random::Draw, tally::Tally};

pub const EXERCISED: [&str; 8] = [
    "SEND",
    "WRITE",
    "READ",
    "inline WQEs",
    "READs of a WRITE",
    "split segments",
    "lost segments",
    "transport.resent_packets",
];
const SGES: usize = 3;
/// The bytes between two SGEs, which must stay zero.
const GAP: usize = 3;
const REQUESTS: usize = 12;

struct End {
    qp: Qp,
    cq: Cq,
    mr: Mr,
    /// What the MR must hold in the end. It grows with each request.
    image: Vec<u8>,
    /// The ids of the signalled requests that have not completed.
    sends: VecDeque<u64>,
    receives: VecDeque<Receive>,
    /// The places in this MR that the peer has posted WRITEs to.
    written: Vec<(usize, usize)>,
}

struct Receive {
    length: usize,
    is_solicited: bool,
    /// How many of the peer's WRITEs were posted before its SEND.
    earlier_writes: usize,
}

impl End {
    fn new(sim: &mut Sim, node: usize, longest: usize, rng: &mut Rng) -> Self {
        let context = sim.open(node).unwrap();
        let mut cq = sim.create_cq(&context, 64).unwrap();
        let sges = SGES as _;
        let capacity = QpCapacity {
            send_wqes: 16,
            recv_wqes: 16,
            send_sges: sges,
            recv_sges: sges,
            inline: MAX_INLINE,
        };
        let qp = sim.create_qp_of(Transport::IWARP, &context, &mut cq, capacity, None).unwrap();
        let bytes = 2 * (REQUESTS + 1) * (longest + SGES * GAP);
        let mr = sim.register(&context, bytes, rng.usize(..4096), Access::ALL).unwrap();
        let (sends, receives) = Default::default();
        Self { qp, cq, mr, image: Vec::new(), sends, receives, written: Vec::new() }
    }

    /// Takes fresh memory in `parts` SGEs, which holds `bytes` in the end, and now too if it is a source.
    fn place(
        &mut self,
        mut bytes: &[u8],
        parts: usize,
        is_source: bool,
        rng: &mut Rng,
    ) -> Vec<Sge> {
        let mut list = Vec::new();
        for left in (0..parts).rev() {
            let length = if left == 0 { bytes.len() } else { rng.usize(..=bytes.len()) };
            let (offset, part) = (self.image.len(), bytes.split_off(..length).unwrap());
            if is_source {
                self.mr.memory.write(offset, part);
            }
            self.image.extend(part.iter().chain(&[0; GAP]));
            list.push(self.mr.sge(offset, length));
        }
        list
    }

    fn post(
        &mut self,
        sim: &mut Sim,
        peer: &mut Self,
        bytes: &[u8],
        is_last: bool,
        rng: &mut Rng,
        tally: &mut Tally,
    ) {
        let opcode = rng.pick(&[Op::SEND, Op::WRITE, Op::READ]);
        let is_solicited = opcode == Op::SEND && rng.bool();
        let earlier = rng.choice(peer.written.clone()).filter(|_| opcode == Op::READ && rng.bool());
        let bytes =
            earlier.map_or(bytes.to_vec(), |(at, length)| peer.image[at..][..length].into());
        let offset = peer.image.len();
        let target = match (opcode, earlier) {
            (_, Some((at, length))) => peer.mr.sge(at, length),
            (Op::SEND, _) => {
                let list = peer.place(&bytes, rng.usize(1..=SGES), false, rng);
                sim.post_recv(&mut peer.qp, 0, &list).unwrap();
                let earlier_writes = peer.written.len();
                peer.receives.push_back(Receive {
                    length: bytes.len(),
                    is_solicited,
                    earlier_writes,
                });
                Sge::default()
            }
            _ => peer.place(&bytes, 1, opcode == Op::READ, rng)[0],
        };
        if opcode == Op::WRITE {
            peer.written.push((offset, bytes.len()));
        }
        let (id, is_signalled) = (self.image.len() as u64, is_last || rng.bool());
        let flags = SendFlags::SIGNALLED.when(is_signalled)
            | SendFlags::SOLICITED.when(is_solicited)
            | SendFlags::FENCE.when(rng.one_in(6));
        let (remote_key, remote_address) = (target.key, target.address);
        let request =
            SendRequest { id, opcode, flags, remote_key, remote_address, ..SendRequest::default() };
        let parts = if opcode == Op::READ { 1 } else { rng.usize(1..=SGES) };
        let list = self.place(&bytes, parts, opcode != Op::READ, rng);
        let is_inline = opcode != Op::READ && bytes.len() <= MAX_INLINE as usize && rng.bool();
        match is_inline {
            true => self.qp.send.post_inline(&request, bytes.chunks(100)).unwrap(),
            false => self.qp.send.post(&request, &list).unwrap(),
        }
        sim.ring(&mut self.qp).unwrap();
        self.sends.extend(is_signalled.then_some(id));
        tally.add(opcode.name().unwrap(), 1);
        tally.add("inline WQEs", is_inline.into());
        tally.add("READs of a WRITE", earlier.is_some().into());
    }

    fn poll(&mut self, tally: &mut Tally) {
        for completion in self.cq.drain() {
            let cqe = completion.cqe;
            tally.record(&cqe);
            assert_eq!(cqe.status, CqeStatus::SUCCESS);
            if cqe.opcode != CqeOpcode::RECV {
                assert_eq!(self.sends.pop_front(), Some(completion.id));
                continue;
            }
            let Receive { length, is_solicited, earlier_writes } =
                self.receives.pop_front().unwrap();
            assert_eq!(
                (cqe.length as usize, cqe.flags.contains(CqeFlags::SOLICITED)),
                (length, is_solicited)
            );
            for &(at, length) in &self.written[..earlier_writes] {
                assert!(
                    self.mr.memory.read(at, length) == self.image[at..][..length],
                    "a SEND passed a WRITE"
                );
            }
        }
    }

    fn is_done(&self) -> bool {
        self.sends.is_empty()
            && self.receives.is_empty()
            && self.mr.memory.read(0, self.image.len()) == self.image
    }
}

pub fn run(seed: u64) -> Tally {
    let rng = &mut Rng::with_seed(seed);
    let (weather, longest) =
        (Weather::Bad(rng.pick(&[30, 100, 1000])), rng.pick(&[100, 3000, 40_000]));
    run_in(weather, rng.usize(1..=3), longest, rng).tally
}

/// Runs the same work again for each place at which either of its two streams can be split.
pub fn run_with_every_split(seed: u64) -> Tally {
    let run = |cut| run_in(Weather::Calm(cut), 1, 40, &mut Rng::with_seed(seed));
    let Link { lengths, mut tally, .. } = run(None);
    for (receiver, length) in lengths.into_iter().enumerate() {
        tally.add("offsets", length.into());
        (0..length).for_each(|offset| tally.merge(run(Some(Cut { receiver, offset })).tally));
    }
    tally
}

fn run_in(weather: Weather, connections: usize, longest: usize, rng: &mut Rng) -> Link {
    let cache = CacheSize::new(rng.pick(&[4, 4096])).unwrap();
    let mut sim = Sim::new(2, Config { link_layer: LinkLayer::IWARP, ..cache.into() }).unwrap();
    let mut link = Link::new(&mut sim, weather, rng.fork());
    let ip_mtu = rng.pick(&[576, 1500, 9000]);
    for node in 0..2 {
        sim.command(node, &SetNetdev { port: 1, up: 1, mtu: 1, ip_mtu, ..SetNetdev::default() })
            .unwrap();
    }
    let mut pairs = Vec::new();
    for _ in 0..connections {
        let active = rng.usize(..2);
        let ends = [active, 1 - active].map(|node| End::new(&mut sim, node, longest, rng));
        let private_data = &rng.bytes(20);
        let terms = [(); 2].map(|()| {
            let [ird, ord] = [(); 2].map(|()| rng.pick(&[1, 2, MAX_READS]));
            Terms { depths: ReadDepths { ird, ord }, private_data }
        });
        let qps = ends.each_ref().map(|end| &end.qp);
        sim.connect_by_cm(qps, terms, Some(Relay::MAC), |sim| link.run(sim)).unwrap();
        pairs.push(ends);
    }
    for left in (0..rng.usize(REQUESTS / 2..=REQUESTS)).rev() {
        for [active, passive] in &mut pairs {
            for _ in 0..2 {
                let length = rng.length(usize::from(ip_mtu) - 64, longest);
                active.post(&mut sim, passive, &rng.bytes(length), left == 0, rng, &mut link.tally);
                std::mem::swap(active, passive);
            }
        }
        (0..rng.usize(..3)).for_each(|_| link.run(&mut sim));
    }
    let deadline = sim.now() + Duration::from_secs(60);
    while !pairs.iter().flatten().all(End::is_done) {
        assert!(sim.now() < deadline, "the work has not ended, or its bytes are wrong");
        link.run(&mut sim);
        pairs.iter_mut().flatten().for_each(|end| end.poll(&mut link.tally));
    }
    (0..2).for_each(|node| link.tally.add_counters(sim.counters(node)));
    link
}
