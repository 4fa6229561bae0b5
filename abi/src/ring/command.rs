// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The command queue, used one command at a time.

use super::super::{
    command::{entry_offset, Command, CommandHeader, Opcode, Status, BODY_BYTES},
    words::{load_value, store_value, Words, WORD_BYTES},
};

/// The driver's side of the command queue.
///
/// An entry belongs to the device from the doorbell until its status is no longer `PENDING`.
pub struct CommandRing<M> {
    memory: M,
    submitted: u32,
}

impl<M: Words> CommandRing<M> {
    /// A queue in the page `memory`, for a device that has just been started.
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            submitted: 0,
        }
    }

    /// Writes `command` to the queue. Returns the value for the command doorbell.
    pub fn submit<C: Command>(&mut self, command: &C) -> u32 {
        self.submit_bytes(C::OPCODE, command.as_bytes())
    }

    /// Submits raw bytes, which must be whole words and fit an entry.
    pub fn submit_bytes(&mut self, opcode: Opcode, command: &[u8]) -> u32 {
        let entry = entry_offset(self.submitted);
        let body = entry + size_of::<CommandHeader>();
        let header = CommandHeader {
            opcode,
            ..Default::default()
        };
        store_value(&self.memory, entry, &header);
        store_value(&self.memory, body, command);
        for offset in (command.len()..BODY_BYTES).step_by(WORD_BYTES) {
            store_value(&self.memory, body + offset, &0u64);
        }
        self.submitted = self.submitted.wrapping_add(1);
        self.submitted
    }

    /// The outcome of the last command, which was a `C`, once the device has finished it.
    pub fn outcome<C: Command>(&self) -> Option<Result<C::Reply, Status>> {
        let entry = entry_offset(self.submitted.wrapping_sub(1));
        match load_value::<CommandHeader>(&self.memory, entry).status {
            Status::PENDING => None,
            Status::OK => Some(Ok(load_value(
                &self.memory,
                entry + size_of::<CommandHeader>(),
            ))),
            failure => Some(Err(failure)),
        }
    }
}
