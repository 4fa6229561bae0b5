//! What a kernel driver does: probing, commands, ICM and events.

use std::collections::HashMap;

use vhca_abi::{
    command::{
        BODY_BYTES, Command, ContextKind, CreateEq, DeviceInfo, LendChunk, Opcode, QueryDevice,
        Status,
    },
    event::{self, EventKind},
    ids::{QpNumber, UarIndex},
    limits::{FIRST_MKEY, FIRST_QP, FIRST_SRQ, ICM_CHUNK_BYTES, PAGE_BYTES},
    pci::Register,
    ring::{CommandRing, EventRing, Words},
};

use super::Sim;
use crate::machine::{Machine, Memory};

/// The event queue for completions, after the one for asynchronous events.
pub(crate) const COMPLETION_QUEUE: u8 = 1;

/// A UAR's stand-in for the wake register, since plain memory cannot trap.
#[derive(Clone)]
pub(crate) struct WakeRegister(pub(crate) Memory);

impl WakeRegister {
    const EMPTY: u64 = u64::MAX;

    /// The UAR whose number has been stored since the last call.
    #[inline]
    pub(crate) fn take(&self) -> Option<UarIndex> {
        let uar = u32::try_from(self.0.load(0)).ok()?;
        self.0.store(0, Self::EMPTY);
        Some(UarIndex(uar))
    }
}

pub(crate) struct Driver {
    commands: CommandRing<Memory>,
    info: DeviceInfo,
    event_rings: Vec<EventRing<Memory>>,
    events: Vec<(EventKind, u32)>,
    ignores_interrupts: bool,
    /// The count of objects made, and the ICM chunks mapped, for each table. Numbers are not reused.
    tables: HashMap<ContextKind, (u32, Vec<Memory>)>,
    chosen_qp: Option<u32>,
    /// The wake registers, by UAR.
    wakes: Vec<WakeRegister>,
}

impl Driver {
    pub(crate) fn interrupt(&mut self, vectors: u32) {
        for (vector, ring) in self.event_rings.iter_mut().enumerate() {
            if vectors & (1 << vector) != 0 && !self.ignores_interrupts {
                self.events.extend(
                    std::iter::from_fn(|| ring.pop()).map(|event| (event.kind, event.object)),
                );
            }
        }
    }

    pub(crate) fn take_wakes(&mut self) -> Vec<UarIndex> {
        self.wakes.iter().filter_map(WakeRegister::take).collect()
    }
}

impl Sim {
    /// Resets a node's device and starts it anew. The device forgets its objects.
    pub fn probe(&mut self, node: usize) -> Result<(), Status> {
        const CONFIG_COMMAND: usize = 4;
        const MEMORY_AND_BUS_MASTER: u8 = 0b110;
        let (hca, env) = self.whole().slot(node);
        hca.write_config(env, CONFIG_COMMAND, &[MEMORY_AND_BUS_MASTER]);
        let queue = self.machine(node).contiguous(PAGE_BYTES);
        self.write_register(node, Register::RESET, 1);
        self.write_register(node, Register::COMMAND_ADDRESS_LOW, queue.address().0 as u32);
        self.write_register(node, Register::COMMAND_ADDRESS_HIGH, (queue.address().0 >> 32) as u32);
        self.write_register(node, Register::START, 1);
        let driver = Driver {
            commands: CommandRing::new(queue),
            info: DeviceInfo::default(),
            event_rings: Vec::new(),
            events: Vec::new(),
            ignores_interrupts: false,
            tables: HashMap::new(),
            chosen_qp: None,
            wakes: Vec::new(),
        };
        match self.drivers.get_mut(node) {
            Some(old) => *old = driver,
            None => self.drivers.push(driver),
        }
        self.drivers[node].info = self.command(node, &QueryDevice::default())?;
        for queue in [event::ASYNC_QUEUE, COMPLETION_QUEUE] {
            let memory = self.machine(node).contiguous(event::QUEUE_BYTES);
            self.command(
                node,
                &CreateEq { address: memory.address(), queue: queue.into(), reserved: 0 },
            )?;
            self.drivers[node].event_rings.push(EventRing::new(memory));
        }
        self.give_address(node)
    }

    /// A node's memory.
    pub fn machine(&self, node: usize) -> &Machine {
        &self.machines[node]
    }

    /// Runs a command. A device that does not answer gives `PENDING`.
    pub fn command<C: Command>(&mut self, node: usize, command: &C) -> Result<C::Reply, Status> {
        let submitted = self.drivers[node].commands.submit(command);
        self.write_register(node, Register::COMMAND_DOORBELL, submitted);
        self.drivers[node].commands.outcome::<C>().unwrap_or(Err(Status::PENDING))
    }

    /// Runs any bytes as a command.
    pub fn raw_command(&mut self, node: usize, opcode: Opcode, body: &[u8; BODY_BYTES]) {
        let submitted = self.drivers[node].commands.submit_bytes(opcode, body);
        self.write_register(node, Register::COMMAND_DOORBELL, submitted);
    }

    /// Gives the node's next QP a number whose ICM chunk is mapped, such as that of QP0.
    pub fn choose_next_qp(&mut self, node: usize, number: QpNumber) {
        self.drivers[node].chosen_qp = Some(number.0);
    }

    /// Writes a register.
    pub fn write_register(&mut self, node: usize, register: Register, value: u32) {
        let now = self.now;
        let (hca, env) = self.whole().slot(node);
        hca.write_register(env, now, register.0, &value.to_le_bytes());
    }

    /// Reads a register.
    pub fn read_register(&mut self, node: usize, register: Register) -> u32 {
        let (hca, env) = self.whole().slot(node);
        let mut value = [0; 4];
        hca.read_register(env, register.0, &mut value);
        u32::from_le_bytes(value)
    }

    /// The events that interrupts have brought since the last call, each with its object.
    pub fn take_events(&mut self, node: usize) -> Vec<(EventKind, u32)> {
        std::mem::take(&mut self.drivers[node].events)
    }

    /// Stops or resumes reading the event queues, as masking the interrupts would.
    pub fn mask_interrupts(&mut self, node: usize, masked: bool) {
        self.drivers[node].ignores_interrupts = masked;
        self.drivers[node].interrupt(u32::MAX);
    }

    /// The ICM chunks that are mapped for a table.
    pub fn icm_chunks(&self, node: usize, table: ContextKind) -> &[Memory] {
        self.drivers[node].tables.get(&table).map_or(&[], |table| &table.1)
    }

    /// A new number in a table, whose ICM chunk is mapped.
    pub fn new_number(&mut self, node: usize, table: ContextKind) -> Result<u32, Status> {
        let driver = &mut self.drivers[node];
        if let Some(chosen) = driver.chosen_qp.take_if(|_| table == ContextKind::QP) {
            return Ok(chosen);
        }
        let (first, info) = match table {
            ContextKind::QP => (FIRST_QP, driver.info.qps),
            ContextKind::CQ => (0, driver.info.cqs),
            ContextKind::SRQ => (FIRST_SRQ, driver.info.srqs),
            _ => (FIRST_MKEY, driver.info.keys),
        };
        let (made, chunks) = driver.tables.entry(table).or_default();
        let number = first + *made;
        let mapped = chunks.len() as u32;
        *made += 1;
        if number / info.entries_per_chunk == mapped {
            let memory = self.machine(node).contiguous(ICM_CHUNK_BYTES);
            self.command(node, &LendChunk { table, chunk: mapped, address: memory.address() })?;
            self.drivers[node].tables.entry(table).or_default().1.push(memory);
        }
        Ok(number)
    }

    /// The number of a UAR that has never been open, and its stand-in for the wake register.
    pub(crate) fn new_uar(&mut self, node: usize) -> (UarIndex, WakeRegister) {
        let wake = WakeRegister(self.machine(node).contiguous(PAGE_BYTES));
        wake.0.store(0, WakeRegister::EMPTY);
        let wakes = &mut self.drivers[node].wakes;
        wakes.push(wake.clone());
        (UarIndex(wakes.len() as u32 - 1), wake)
    }
}
