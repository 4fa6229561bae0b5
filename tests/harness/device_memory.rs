//! MRs in device memory.

use vhca_abi::{
    command::{ClearMemory, Status},
    memory::Access,
    pci::DEVICE_MEMORY_BYTES,
    wqe::SendOpcode as Op,
};

use crate::pair::*;

#[test]
fn operations_on_it_take_no_dma_for_their_data() {
    let mut pair = Pair::new();
    pair.b.mr = pair.sim.register_on_device(&pair.b.context, 8192, MR_BYTES, Access::ALL).unwrap();
    pair.a.stream_to(&mut pair.sim, &pair.b, 1);
    pair.sim.settle();
    pair.a.assert_streamed(&pair.b, 1);
    let before = pair.b.word(0);
    pair.post(1, Op::FETCH_ADD, 0, 8);
    assert_eq!((pair.settle(), pair.b.word(0)), (vec![(1, OK)], before + 1));

    let counters = pair.sim.counters(1);
    let (dma, own) = (&counters.dma, &counters.device_memory);
    assert_eq!(
        [&dma.payload.reads, &dma.payload.writes, &dma.translation.reads].map(|it| it.get()),
        [0; 3]
    );
    assert_eq!(
        [own.write_bytes.get(), own.read_bytes.get()],
        [MR_BYTES as u64 + 8, MR_BYTES as u64 / 2 + 8]
    );
}

#[test]
fn nothing_reaches_past_its_end_and_clearing_keeps_to_its_part() {
    let (mut pair, last) = (Pair::new(), DEVICE_MEMORY_BYTES as u32 - 4096);
    let mut register =
        |length| pair.sim.register_on_device(&pair.b.context, last, length, Access::ALL);
    assert_eq!(register(4097).err(), Some(Status::BAD_PARAMETER));
    let memory = register(4096).unwrap().memory;
    memory.write(0, &[1; 4096]);
    assert_eq!(
        pair.sim.command(1, &ClearMemory { offset: last, length: 4097 }),
        Err(Status::BAD_PARAMETER)
    );
    pair.sim.command(1, &ClearMemory { offset: last + 1, length: 4094 }).unwrap();
    assert!(memory.read(0, 4096) == [&[1], &[0; 4094][..], &[1]].concat());
}
