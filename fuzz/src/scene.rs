//! Two nodes with every kind of request in flight.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use arbitrary::{Result, Unstructured};
use vhca_abi::{
    command::{
        BODY_BYTES, Command, CreateCq, CreateKey, CreateQp, CreateSrq, LinkLayer, ModifyQp, Opcode,
        ResizeCq,
    },
    cqe::{CqShape, CqeStatus},
    ids::{CqNumber, Lid, Mkey, QKey, QpNumber, SrqNumber},
    memory::Access,
    qp::{Path, QpAttributes, QpMask, QpState, Transport},
    queue::{QpCapacity, Segment, SendRequest},
    srq::SrqShape,
    tags::{TagOpcode, TagOperation, TagShape},
    wqe::{AtomicOperands, SendFlags, SendOpcode},
};
use vhca_fabric::{Diagnostics, Query, Verdict};
use vhca_hca::{Adversary, Awkwardness, CacheSize, Config, Event, Payload, Strict, Time};
use vhca_sim::{Context, Cq, Mr, OdpMr, Qp, Settings, Sim, Srq};
use vhca_wire::{Headers, RendezvousHeader, Reth, TagHeader, TagKind};

pub(crate) const MAX_MOVES: usize = 64;
/// The bit of a scene's variety that turns `--check` on. The next one adds `--adversarial`.
pub(crate) const CHECKED: u8 = 16;
const MR_BYTES: usize = 8192;
const GENERAL_QKEY: QKey = QKey(0x8001_0000);
const CAPACITY: QpCapacity =
    QpCapacity { send_wqes: 8, recv_wqes: 8, send_sges: 2, recv_sges: 2, inline: 0 };

type Packets = Arc<Mutex<Vec<(Headers, usize)>>>;

pub(crate) struct End {
    pub(crate) context: Context,
    pub(crate) qp: Qp,
    cq: Cq,
    pub(crate) mr: Mr,
}

pub(crate) struct Scene {
    pub(crate) sim: Sim,
    /// For each transport, the end on node 0 and then that on node 1.
    pub(crate) ends: Vec<End>,
    /// The UC end on node 0 takes its receives from here, or else a QP that matches tags does.
    pub(crate) srq: Srq,
    odp: Vec<OdpMr>,
    /// Node 0's SMI and GSI QPs.
    special: Vec<End>,
    for_node_0: Packets,
}

struct Watcher(Packets);

impl vhca_fabric::Tap for Watcher {
    fn inspect(&mut self, _: Time, headers: &Headers, payload: Payload<'_>) -> Verdict {
        if headers.lrh.destination == Lid(1) {
            self.0.lock().unwrap().push((*headers, payload.len()));
        }
        Verdict::Pass
    }
}

impl Scene {
    /// The bits of `variety` choose the size of the caches, whether the checks and the tracer run,
    /// and whether node 0 has ODP MRs and matches tags.
    pub(crate) fn new(variety: u8) -> Self {
        Self::on(LinkLayer::INFINIBAND, variety)
    }

    pub(crate) fn on(link_layer: LinkLayer, variety: u8) -> Self {
        let caches = CacheSize::new(if variety & 1 == 0 { 1 } else { 16 }).unwrap();
        let mut sim = Sim::new(2, Config { link_layer, ..caches.into() }).unwrap();
        if variety & 2 != 0 {
            sim.fabric.envs().iter_mut().for_each(|env| env.attach(Strict::default()));
            sim.fabric.trace(|_| |_: Event<'_>| {});
        }
        if variety & CHECKED != 0 {
            let kinds: &[_] = if variety & (CHECKED << 1) == 0 { &[] } else { &Awkwardness::ALL };
            let adversary = Adversary::new(kinds, 1);
            sim.fabric.diagnose(&Diagnostics { check: Some(Vec::new()), adversary });
        }
        let for_node_0 = Packets::default();
        sim.fabric.set_tap(Some(Box::new(Watcher(Arc::clone(&for_node_0)))));
        let context = sim.open(0).unwrap();
        let mut srq = sim.create_srq(&context, 8, 2, None).unwrap();
        let (mut ends, mut odp) = (Vec::new(), Vec::new());
        for transport in [Transport::RC, Transport::UC, Transport::UD] {
            let shared = (transport == Transport::UC).then_some(&srq);
            let other = sim.open(1).unwrap();
            let mut pair = [
                End::new(&mut sim, &context, transport, shared),
                End::new(&mut sim, &other, transport, None),
            ];
            connect(&mut sim, &pair);
            if variety & 4 != 0 {
                odp.push(sim.register_odp(&context, MR_BYTES, 0, Access::ALL).unwrap());
                pair[0].mr = odp[odp.len() - 1].mr.clone();
            }
            for opcode in (1..=7).map(SendOpcode).filter(|&opcode| transport.allows(opcode)) {
                srq.post(0, &[pair[0].mr.sge(0, MR_BYTES)]).ok();
                for _ in 0..2 {
                    let [own, peer] = &mut pair;
                    sim.post_recv(&mut own.qp, 0, &[own.mr.sge(0, MR_BYTES)]).unwrap();
                    own.post(&mut sim, opcode, peer);
                    pair.reverse();
                }
            }
            pair.iter_mut().for_each(|end| sim.ring(&mut end.qp).unwrap());
            ends.extend(pair);
        }
        if variety & 8 != 0 {
            srq = match_tags(&mut sim, &context, &mut ends);
        }
        Self { sim, ends, srq, odp, special: Vec::new(), for_node_0 }
    }

    /// Makes moves for as long as the input lasts, with some of the fabric's work between them.
    pub(crate) fn play(
        input: &[u8],
        make_move: impl FnMut(&mut Self, &mut Unstructured<'_>) -> Result<()>,
    ) -> Self {
        Self::play_on(LinkLayer::INFINIBAND, input, make_move)
    }

    pub(crate) fn play_on(
        link_layer: LinkLayer,
        input: &[u8],
        mut make_move: impl FnMut(&mut Self, &mut Unstructured<'_>) -> Result<()>,
    ) -> Self {
        let mut input = Unstructured::new(input);
        let mut scene = Self::on(link_layer, input.arbitrary().unwrap_or(0));
        for _ in 0..MAX_MOVES {
            if input.is_empty() || make_move(&mut scene, &mut input).is_err() {
                break;
            }
            scene.run(input.ratio(1, 4).unwrap_or(false).into());
        }
        scene.run(16);
        for query in [
            Query::Qp(Some(4)),
            Query::Send(4, 0),
            Query::Recv(4, 0),
            Query::Cqe(0, 0),
            Query::SharedRecv(1, 0),
        ] {
            scene.sim.fabric.inspect(None, query).ok();
        }
        assert_eq!(scene.sim.counters(1).errors.faults.get(), 0);
        scene.assert_recovers();
        scene
    }

    /// A damaged length can describe hours of work, so the passes are counted.
    pub(crate) fn run(&mut self, passes: usize) {
        for _ in 0..passes {
            if let (false, Ok(Some(fault))) = (self.odp.is_empty(), self.sim.take_page_fault(0)) {
                let mr = self.odp.iter().find(|odp| odp.mr.mkey == fault.key);
                mr.inspect(|odp| odp.serve(&fault));
                self.sim.resolve_page_fault(0, &fault, mr.is_none()).ok();
            }
            if !self.sim.step() {
                self.sim.sleep(Duration::from_millis(100));
            }
        }
    }

    pub(crate) fn assert_no_device_stopped(mut self) {
        assert_eq!([0, 1].map(|node| self.sim.counters(node).errors.faults.get()), [0, 0]);
    }

    /// Checks that a new connection works once node 0 has been reset.
    pub(crate) fn assert_recovers(&mut self) {
        let sim = &mut self.sim;
        sim.fabric.slot(0).0.reset();
        sim.probe(0).unwrap();
        let mut pair = [0, 1].map(|node| {
            sim.open(node).map(|context| End::new(sim, &context, Transport::RC, None)).unwrap()
        });
        connect(sim, &pair);
        let [own, peer] = &mut pair;
        own.post(sim, SendOpcode::READ, peer);
        sim.ring(&mut own.qp).unwrap();
        sim.run_for(Duration::from_millis(100));
        assert_eq!(own.cq.poll().map(|completion| completion.cqe.status), Some(CqeStatus::SUCCESS));
    }

    /// Packets that node 0 has been sent, each with the length of its payload.
    pub(crate) fn sample_packets(&mut self) -> Vec<(Headers, usize)> {
        if self.for_node_0.lock().unwrap().is_empty() {
            self.run(1);
        }
        self.for_node_0.lock().unwrap().clone()
    }

    /// Commands for node 0 that would succeed.
    pub(crate) fn sample_commands(&mut self) -> [(Opcode, [u8; BODY_BYTES]); 6] {
        fn raw<C: Command>(command: C) -> (Opcode, [u8; BODY_BYTES]) {
            let mut body = [0; BODY_BYTES];
            command.write_to_prefix(&mut body).unwrap();
            (C::OPCODE, body)
        }
        let (end, pages) = (&self.ends[0], self.sim.machine(0).queue(MR_BYTES).1);
        let (shape, attributes) = (
            CqShape { log_entries: 5 },
            QpAttributes { state: QpState::SQD, ..Settings::default().0 },
        );
        [
            raw(CreateKey {
                pages,
                length: 8,
                key: Mkey::new(9, 0),
                access: Access::ALL,
                ..Default::default()
            }),
            raw(CreateCq { pages, cq: CqNumber(9), shape, ..Default::default() }),
            raw(ResizeCq { pages, shape, ..Default::default() }),
            raw(CreateSrq {
                pages,
                srq: SrqNumber(9),
                shape: SrqShape { log_wqes: 2, sges: 1 },
                ..Default::default()
            }),
            raw(CreateQp {
                pages,
                qp: QpNumber(9),
                shape: end.qp.plan.shape,
                transport: Transport::RC,
                ..Default::default()
            }),
            raw(ModifyQp { qp: end.qp.number, mask: QpMask::NONE, attributes }),
        ]
    }

    /// Sends a MAD from node 0's SMI or GSI QP, to the same QP at `lid`.
    pub(crate) fn send_mad(&mut self, qp: QpNumber, lid: Lid, mad: &[u8]) {
        if self.special.is_empty() {
            let mut context = self.sim.open(0).unwrap();
            context.privileged = true;
            self.special.extend(
                [0, 1].map(|number| End::special(&mut self.sim, &context, QpNumber(number))),
            );
        }
        let end = &mut self.special[qp.0 as usize];
        end.cq.drain();
        end.mr.memory.write(0, mad);
        let request = SendRequest {
            opcode: SendOpcode::SEND,
            flags: SendFlags::SIGNALLED,
            remote_key: Mkey(GENERAL_QKEY.0),
            target: qp.0,
            segment: Segment::Datagram(Path { lid, ..Path::default() }),
            ..SendRequest::default()
        };
        end.qp.send.post(&request, &[end.mr.sge(0, mad.len())]).ok();
        self.sim.ring(&mut end.qp).unwrap();
    }
}

/// Adds a pair whose end on node 0 matches tags, with each kind of message on its way there.
fn match_tags(sim: &mut Sim, context: &Context, ends: &mut Vec<End>) -> Srq {
    let (mut cq, shape) = (sim.create_cq(context, 16).unwrap(), TagShape::holding(2, 2).unwrap());
    let (mut srq, mut tags) = sim.create_matching_srq(context, 8, 2, shape, &mut cq).unwrap();
    let other = sim.open(1).unwrap();
    let mut pair = [
        End::new(sim, context, Transport::RC, Some(&srq)),
        End::new(sim, &other, Transport::RC, None),
    ];
    connect(sim, &pair);
    let [own, peer] = &mut pair;
    let (buffer, source) = (own.mr.sge(0, MR_BYTES), peer.mr.sge(0, 700));
    srq.post(0, &[buffer]).unwrap();
    sim.post_recv(&mut peer.qp, 0, &[source]).unwrap();
    for (tag, kind, length) in
        [(0, TagKind::Eager, 700), (1, TagKind::Rendezvous, 32), (2, TagKind::Eager, 700)]
    {
        let addition =
            TagOperation { opcode: TagOpcode::ADD, tag, mask: 3, buffer, ..Default::default() };
        sim.post_tag(&mut tags, addition).ok();
        let offer = RendezvousHeader(Reth {
            address: source.address,
            rkey: source.key,
            length: source.length,
        });
        let (header, place) = (TagHeader { kind, context: [0; 4], tag }, 1024 * (1 + tag as usize));
        peer.mr.memory.write(place, &[header.encode(), offer.encode()].concat());
        let request = SendRequest { opcode: SendOpcode::SEND, ..Default::default() };
        peer.qp.send.post(&request, &[peer.mr.sge(place, length)]).unwrap();
    }
    sim.ring(&mut peer.qp).unwrap();
    ends.extend(pair);
    srq
}

fn connect(sim: &mut Sim, [a, b]: &[End; 2]) {
    let settings = Settings(QpAttributes { mtu: 1, ..Settings::default().0 });
    sim.connect(&a.qp, &b.qp, settings, QpState::RTS).unwrap();
    sim.connect(&b.qp, &a.qp, settings, QpState::RTS).unwrap();
}

impl End {
    fn new(sim: &mut Sim, context: &Context, transport: Transport, srq: Option<&Srq>) -> Self {
        let mut cq = sim.create_cq(context, 16).unwrap();
        let qp = sim.create_qp_of(transport, context, &mut cq, CAPACITY, srq).unwrap();
        Self {
            context: context.clone(),
            qp,
            cq,
            mr: sim.register(context, MR_BYTES, 0, Access::ALL).unwrap(),
        }
    }

    fn special(sim: &mut Sim, context: &Context, number: QpNumber) -> Self {
        sim.choose_next_qp(0, number);
        let end = Self::new(sim, context, Transport::UD, None);
        let settings = Settings(QpAttributes { qkey: GENERAL_QKEY, ..Settings::default().0 });
        sim.connect(&end.qp, &end.qp, settings, QpState::RTS).unwrap();
        end
    }

    fn post(&mut self, sim: &mut Sim, opcode: SendOpcode, peer: &Self) {
        let (length, is_datagram) =
            (if opcode.is_atomic() { 8 } else { 700 }, self.qp.plan.transport == Transport::UD);
        let request = SendRequest {
            opcode,
            flags: SendFlags::SIGNALLED,
            remote_key: if is_datagram { Mkey(Settings::default().0.qkey.0) } else { peer.mr.mkey },
            remote_address: peer.mr.address,
            target: if is_datagram { peer.qp.number.0 } else { 0 },
            segment: match opcode {
                _ if is_datagram => Segment::Datagram(
                    sim.path_to(Lid(1 + peer.context.node as u16), Path::default()),
                ),
                _ if opcode.is_atomic() => Segment::Atomic(AtomicOperands::default()),
                _ => Segment::None,
            },
            ..SendRequest::default()
        };
        self.qp.send.post(&request, &[self.mr.sge(0, length)]).unwrap();
    }
}
