//! Registers and commands: a bad one fails alone, and a bad address stops only its own HCA.

use vhca_abi::{
    command::*,
    cqe::{CqShape, CqeStatus},
    doorbell::{PageState, STATE_WORD},
    event::EventKind,
    ids::{CqNumber, DmaAddress, Mkey, PdNumber, QpNumber, SrqNumber, UarIndex, XrcDomain},
    memory::{Access, Translation, WindowType},
    pci::{DeviceState, FaultCode, Register},
    qp::Transport,
    ring::Words,
    srq::SrqShape,
    wqe::{QpShape, SendOpcode, Sge},
};
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{errors::assert_still_serving, pair::*};

const PAGES: Translation = Translation {
    root: DmaAddress(1 << 32),
    offset: 0,
    page_shift: 21,
    levels: 0,
    paged: 0,
    reserved: 0,
};
const NOWHERE: DmaAddress = DmaAddress(1 << 60);

/// Any opcode, with any body.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Raw<const OPCODE: u16>(pub [u64; BODY_BYTES / 8]);

impl<const OPCODE: u16> Command for Raw<OPCODE> {
    const OPCODE: Opcode = Opcode(OPCODE);
    type Reply = ();
}

/// A change to a command, and the status that it earns.
type Refusal<C> = (fn(&mut C), Status);

/// Checks that each change spoils `good`, which then succeeds.
fn assert_refusals<C: Command + Copy + std::fmt::Debug>(good: C, changes: &[Refusal<C>]) {
    let mut pair = Pair::new();
    pair.sim.new_number(0, ContextKind::SRQ).unwrap();
    for (change, status) in changes {
        let mut command = good;
        change(&mut command);
        assert_eq!(pair.sim.command(0, &command).err(), Some(*status), "{command:?}");
    }
    assert_eq!(pair.sim.counters(0).errors.commands.get(), changes.len() as u64);
    assert_still_serving(&mut pair);
    assert!(pair.sim.command(0, &good).is_ok());
}

#[test]
fn an_unknown_opcode_and_a_byte_past_the_command_are_refused() {
    let mut pair = Pair::new();
    assert_eq!(pair.sim.command(0, &Raw::<0x7777>([0; 31])), Err(Status::BAD_OPCODE));
    assert_eq!(
        pair.sim.command(0, &Raw::<1>(std::array::from_fn(|word| (word == 30).into()))),
        Err(Status::BAD_PARAMETER)
    );
    assert_eq!(
        pair.sim.command(0, &QueryPort { port: 2, reserved: 0 }),
        Err(Status::NO_SUCH_OBJECT)
    );
    assert_still_serving(&mut pair);
}

#[test]
fn a_bad_key_is_refused() {
    let good = CreateKey {
        pages: PAGES,
        length: 4096,
        key: Mkey::new(9, 0),
        access: Access::ALL,
        ..Default::default()
    };
    assert_refusals(
        good,
        &[
            (|key| key.key = Mkey::new(0, 1), Status::BAD_PARAMETER),
            (|key| key.key = Mkey(u32::MAX), Status::BAD_PARAMETER),
            (|key| key.key = Mkey::new(1, 1), Status::EXISTS),
            (|key| key.key = Mkey::new(5000, 1), Status::NO_CHUNK),
            (|key| key.length = (1 << 21) + 1, Status::BAD_PARAMETER),
            (|key| key.address = u64::MAX - 7, Status::BAD_PARAMETER),
            (|key| key.address = 4, Status::BAD_PARAMETER),
            (|key| key.access = Access::REMOTE_WRITE, Status::BAD_PARAMETER),
            (|key| key.access = Access(0x80), Status::BAD_PARAMETER),
            (|key| key.pages.page_shift = 64, Status::BAD_PARAMETER),
            (|key| key.pages.levels = 4, Status::BAD_PARAMETER),
            (|key| key.reserved[6] = 1, Status::BAD_PARAMETER),
        ],
    );
}

#[test]
fn a_bad_cq_is_refused() {
    assert_refusals(
        CreateCq { pages: PAGES, cq: CqNumber(9), ..Default::default() },
        &[
            (|cq| cq.cq = CqNumber(0), Status::EXISTS),
            (|cq| cq.shape = CqShape { log_entries: 15 }, Status::BAD_PARAMETER),
            (|cq| cq.shape = CqShape { log_entries: 255 }, Status::BAD_PARAMETER),
            (|cq| cq.pages.offset = 8, Status::BAD_PARAMETER),
            (|cq| cq.page = UarIndex(9), Status::NO_SUCH_OBJECT),
            (|cq| cq.event_queue = 200, Status::NO_SUCH_OBJECT),
        ],
    );
}

#[test]
fn a_bad_qp_is_refused() {
    assert_refusals(
        CreateQp { pages: PAGES, qp: QpNumber(9), transport: Transport::RC, ..Default::default() },
        &[
            (|qp| qp.qp = QpNumber(1), Status::BAD_PARAMETER),
            (|qp| qp.qp = QpNumber(4), Status::EXISTS),
            (|qp| qp.qp = QpNumber(1 << 24), Status::BAD_PARAMETER),
            (|qp| qp.transport = Transport(9), Status::BAD_PARAMETER),
            (
                |qp| qp.shape = QpShape { log_recv_sges: 6, ..Default::default() },
                Status::BAD_PARAMETER,
            ),
            (
                |qp| qp.shape = QpShape { log_send_lines: 99, ..Default::default() },
                Status::BAD_PARAMETER,
            ),
            (|qp| qp.recv_cq = CqNumber(u32::MAX), Status::NO_SUCH_OBJECT),
            (|qp| qp.page = UarIndex(u32::MAX), Status::NO_SUCH_OBJECT),
            (|qp| qp.srq = SrqNumber(1), Status::NO_SUCH_OBJECT),
            (|qp| qp.xrc_domain = XrcDomain(1), Status::BAD_PARAMETER),
        ],
    );
}

#[test]
fn a_bad_srq_is_refused() {
    let shape = SrqShape { log_wqes: 2, sges: 1 };
    assert_refusals(
        CreateSrq { pages: PAGES, srq: SrqNumber(9), shape, ..Default::default() },
        &[
            (|srq| srq.srq = SrqNumber::NONE, Status::BAD_PARAMETER),
            (|srq| srq.srq = SrqNumber(5000), Status::NO_CHUNK),
            (|srq| srq.shape.sges = 0, Status::BAD_PARAMETER),
            (|srq| srq.shape.sges = 33, Status::BAD_PARAMETER),
            (|srq| srq.shape.log_wqes = 16, Status::BAD_PARAMETER),
            (|srq| srq.pages.offset = 8, Status::BAD_PARAMETER),
            (|srq| (srq.xrc_domain, srq.cq) = (XrcDomain(1), CqNumber(9)), Status::NO_SUCH_OBJECT),
        ],
    );
}

#[test]
fn a_bad_mw_is_refused() {
    assert_refusals(
        CreateWindow { key: Mkey::new(9, 0), window_type: WindowType::ONE, ..Default::default() },
        &[
            (|mw| mw.key = Mkey::new(0, 1), Status::BAD_PARAMETER),
            (|mw| mw.key = Mkey::new(1, 1), Status::EXISTS),
            (|mw| mw.window_type = WindowType(0), Status::BAD_PARAMETER),
            (|mw| mw.window_type = WindowType(4), Status::BAD_PARAMETER),
        ],
    );
}

#[test]
fn objects_are_destroyed_only_after_those_that_use_them() {
    let Pair { mut sim, a, .. } = Pair::new();
    let (qp, cq) =
        (DestroyQp { qp: a.qp.number, reserved: 0 }, DestroyCq { cq: a.cq.number, reserved: 0 });
    let (page, chunk) = (
        ClosePage { page: a.context.uar, reserved: 0 },
        ReclaimChunk { table: ContextKind::QP, chunk: 0 },
    );
    assert_eq!(
        [sim.command(0, &cq), sim.command(0, &page), sim.command(0, &chunk)],
        [Err(Status::IN_USE); 3]
    );
    for outcome in [Ok(()), Err(Status::NO_SUCH_OBJECT)] {
        assert_eq!(
            [
                sim.command(0, &qp),
                sim.command(0, &cq),
                sim.command(0, &page),
                sim.command(0, &chunk)
            ],
            [outcome; 4]
        );
    }
}

#[test]
fn the_tables_hold_as_many_objects_as_the_device_says() {
    let Pair { mut sim, .. } = Pair::new();
    let info = sim.command(0, &QueryDevice::default()).unwrap();
    let mut fill = |table, create: fn(&mut Sim, u32) -> Result<(), Status>| loop {
        let Ok(number) = sim.new_number(0, table) else { return None };
        if let Err(status) = create(&mut sim, number) {
            return Some((number, status));
        }
    };
    let qps = fill(ContextKind::QP, |sim, qp| {
        sim.command(
            0,
            &CreateQp {
                pages: PAGES,
                qp: QpNumber(qp),
                transport: Transport::RC,
                ..Default::default()
            },
        )
    });
    assert_eq!(qps, Some((info.qps.entries, Status::BAD_PARAMETER)));
    let keys = fill(ContextKind::KEY, |sim, index| {
        sim.command(0, &CreateKey { pages: PAGES, key: Mkey::new(index, 0), ..Default::default() })
    });
    assert_eq!(keys, Some((info.keys.entries, Status::BAD_PARAMETER)));
    // This table ends with a chunk, so it is the chunk after it that is refused.
    assert_eq!(
        fill(ContextKind::CQ, |sim, cq| sim
            .command(0, &CreateCq { pages: PAGES, cq: CqNumber(cq), ..Default::default() })),
        None
    );
    assert_eq!(
        sim.command(0, &DestroyCq { cq: CqNumber(info.cqs.entries - 1), reserved: 0 }),
        Ok(())
    );
}

fn assert_stopped(sim: &mut Sim, node: usize, fault: FaultCode) {
    assert_eq!(
        [Register::STATE, Register::FAULT].map(|register| sim.read_register(node, register)),
        [DeviceState::FAILED.0, fault.0]
    );
    assert_eq!(sim.command(node, &QueryDevice::default()), Err(Status::PENDING));
}

#[test]
fn a_dma_to_nowhere_stops_that_hca_until_it_is_reset() {
    let mut pair = Pair::new();
    let key = Mkey::new(9, 0);
    let pages = Translation { root: NOWHERE, ..PAGES };
    pair.sim
        .command(
            1,
            &CreateKey {
                pages,
                length: 8,
                key,
                pd: PdNumber(0),
                access: Access::ALL,
                ..Default::default()
            },
        )
        .unwrap();
    pair.post_list(
        request(1, SendOpcode::WRITE, Sge { address: 0, length: 8, key }),
        &[pair.a.mr.sge(0, 8)],
    );
    assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
    assert_stopped(&mut pair.sim, 1, FaultCode::DMA);
    assert_eq!(pair.sim.take_events(1), [(EventKind::DEVICE_FATAL, 0)]);
    assert_eq!(pair.b.context.status.load(STATE_WORD), PageState::DEAD.0);
    pair.sim.probe(1).unwrap();
    assert_still_serving(&mut pair);
}

#[test]
fn damaged_context_memory_stops_the_hca() {
    let mut pair = Pair::build(1, 1, Settings::default());
    pair.sim.icm_chunks(0, ContextKind::QP)[0].write(0, &[0xff; 8192]);
    pair.post(1, SendOpcode::WRITE, 0, 8);
    pair.sim.settle();
    assert!(pair.a.cq.ring.is_empty());
    assert_stopped(&mut pair.sim, 0, FaultCode::CONTEXT);
}

#[test]
fn a_command_doorbell_past_the_queue_stops_the_hca() {
    let mut sim = Sim::new(1, CacheSize::default()).unwrap();
    sim.write_register(0, Register::COMMAND_DOORBELL, 1000);
    assert_stopped(&mut sim, 0, FaultCode::COMMAND_QUEUE);
}

#[test]
fn a_wrong_register_access_is_counted_and_does_nothing() {
    let mut pair = Pair::new();
    for (register, value) in [
        (Register::STATE, 1),
        (Register::RESET, 2),
        (Register::START, 1),
        (Register(0x21), 1),
        (Register::WAKE, 5000),
    ] {
        pair.sim.write_register(0, register, value);
    }
    assert_eq!(pair.sim.read_register(0, Register::RESET), 0);
    assert_eq!(pair.sim.counters(0).errors.registers.get(), 6);
    assert_still_serving(&mut pair);
}

#[test]
fn there_is_no_dma_after_a_reset_or_without_bus_mastering() {
    let stops: [fn(&mut Sim); 2] = [
        |sim| sim.write_register(1, Register::RESET, 1),
        |sim| {
            let (hca, env) = sim.fabric.slot(1);
            hca.write_config(env, 4, &[0]);
        },
    ];
    for stop in stops {
        let mut pair = Pair::new();
        stop(&mut pair.sim);
        pair.post(1, SendOpcode::FETCH_ADD, 0, 8);
        assert_eq!((pair.after(LONG), pair.b.word(0)), (vec![(1, CqeStatus::RETRY_EXCEEDED)], 0));
    }
}
