//! The lists of tags, which are on chip, and software's operations on them.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};
use vhca_abi::{
    command::{CreateSrq, Status},
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    doorbell::{Doorbell, DoorbellKind, INDEX_MASK},
    ids::{SrqNumber, UarIndex},
    tags::{TagFlags, TagOpcode, TagOperation, TagRecord, TagShape},
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use crate::{
    device::units::Units, env::Env, fatal::Fatal, names::hex, observe::event::Event, time::Time,
};

/// This bounds the host's memory that a guest can fill with tags.
const MAX_LISTS: usize = 256;

pub(crate) struct TagList {
    pub(crate) page: UarIndex,
    /// What its CQEs carry as their tag.
    pub(crate) cqe_tag: u32,
    shape: TagShape,
    /// The additions, oldest first.
    tags: VecDeque<TagOperation>,
    /// The newest tags, which were added while software had not seen every unexpected message. One
    /// of those may be their match, so they match nothing yet.
    pending: usize,
    /// The unexpected messages so far, and those that software has handled.
    unexpected: u32,
    handled: u32,
    record: TagRecord,
}

#[derive(Default)]
pub(crate) struct TagLists(BTreeMap<u32, TagList>);

impl TagLists {
    pub(crate) fn require_room(&self) -> Result<(), Status> {
        if self.0.len() < MAX_LISTS { Ok(()) } else { Err(Status::FULL) }
    }

    pub(crate) fn create(&mut self, command: &CreateSrq) {
        let list = TagList {
            page: command.page,
            cqe_tag: command.list_tag,
            shape: command.tags,
            tags: VecDeque::new(),
            pending: 0,
            unexpected: 0,
            handled: 0,
            record: TagRecord::default(),
        };
        self.0.insert(command.srq.0, list);
    }

    pub(crate) fn destroy(&mut self, srq: SrqNumber) -> Option<TagList> {
        self.0.remove(&srq.0)
    }

    pub(crate) fn page(&self, srq: SrqNumber) -> Option<UarIndex> {
        self.0.get(&srq.0).map(|list| list.page)
    }

    /// For an observer: an SRQ's tags, if it has a list.
    pub(crate) fn describe(&self, srq: u32) -> Value {
        let Some(list) = self.0.get(&srq) else { return json!({}) };
        let tags = list.tags.iter().enumerate().map(|(place, tag)| {
            let is_active = place + list.pending < list.tags.len();
            json!({ "handle": tag.handle, "tag": hex(tag.tag), "mask": hex(tag.mask), "length": tag.buffer.length, "active": is_active })
        });
        json!({ "unexpected": list.unexpected, "handled": list.handled, "tags": tags.collect::<Vec<_>>() })
    }

    /// The list of an SRQ whose context says that it has one.
    pub(crate) fn of(&mut self, srq: SrqNumber) -> Result<&mut TagList, Fatal> {
        self.0.get_mut(&srq.0).ok_or(Fatal::Icm)
    }
}

impl TagList {
    /// The oldest tag that a message matches, and its place.
    pub(crate) fn find(&self, env: &Env, message: u64) -> Option<(usize, TagOperation)> {
        let active = self.tags.iter().take(self.tags.len() - self.pending);
        let count = active.len();
        let found =
            active.copied().enumerate().find(|(_, tag)| (tag.tag ^ message) & tag.mask == 0);
        env.emit(Event::TagsCompared(found.map_or(count, |(place, _)| place + 1)));
        found
    }

    pub(crate) fn remove(&mut self, place: usize) {
        self.pending -= usize::from(place >= self.tags.len() - self.pending);
        self.tags.remove(place);
    }

    /// Counts an unexpected message, or takes one back that software will never see.
    pub(crate) fn count_unexpected(&mut self, change: i32) {
        self.unexpected = self.unexpected.wrapping_add_signed(change);
        self.synchronize();
    }

    /// Counts a tag that has gone with no CQE to say so.
    pub(crate) fn count_dropped(&mut self) {
        self.record.dropped = self.record.dropped.wrapping_add(1);
    }

    fn synchronize(&mut self) {
        if self.handled == self.unexpected {
            self.pending = 0;
        }
    }

    /// Returns whether it has succeeded.
    fn apply(&mut self, operation: &TagOperation) -> bool {
        let is_sound = TagFlags::ALL.contains(operation.flags) && operation.reserved == [0; 6];
        if is_sound && operation.flags.contains(TagFlags::SYNC) {
            self.handled = operation.unexpected;
        }
        let has_succeeded = match operation.opcode {
            TagOpcode::ADD if is_sound && self.tags.len() < self.shape.tags.into() => {
                self.tags.push_back(*operation);
                self.pending += 1;
                true
            }
            TagOpcode::ADD => {
                self.count_dropped();
                false
            }
            TagOpcode::DELETE if is_sound => {
                let place = self.tags.iter().position(|tag| tag.handle == operation.handle);
                if let Some(place) = place {
                    self.remove(place);
                    self.count_dropped();
                }
                place.is_some()
            }
            opcode => is_sound && opcode == TagOpcode::SYNC,
        };
        self.record.operations = self.record.operations.wrapping_add(1);
        self.synchronize();
        has_succeeded
    }

    /// Does an operation, and returns its CQE if it has one.
    fn run(&mut self, operation: &TagOperation) -> Option<Cqe> {
        let has_succeeded = self.apply(operation);
        (!has_succeeded || operation.flags.contains(TagFlags::SIGNALLED)).then(|| Cqe {
            tag: self.cqe_tag,
            id: operation.id,
            opcode: match operation.opcode {
                TagOpcode::ADD => CqeOpcode::TAG_ADD,
                TagOpcode::DELETE => CqeOpcode::TAG_DELETE,
                _ => CqeOpcode::TAG_SYNC,
            },
            status: if has_succeeded { CqeStatus::SUCCESS } else { CqeStatus::TAG_ERROR },
            flags: CqeFlags::SYNC_NEEDED.when(self.handled != self.unexpected),
            ..Cqe::default()
        })
    }
}

impl Units {
    /// Does the operations that a doorbell announces. Returns false if that is ignored.
    pub(crate) fn run_tag_operations(
        &mut self,
        env: &Env,
        now: Time,
        page: UarIndex,
        doorbell: Doorbell,
    ) -> Result<bool, Fatal> {
        let Self { srqs, tags, cqs, memory, events, .. } = self;
        let Some(list) = tags.0.get_mut(&doorbell.queue).filter(|list| list.page == page) else {
            return Ok(false);
        };
        let srq = srqs.get_mut(env, doorbell.queue)?.ok_or(Fatal::Icm)?;
        if srq.has_failed() {
            return Ok(false);
        }
        env.emit(Event::DoorbellAccepted(DoorbellKind::TAGS));
        let (added, room) = (
            doorbell.index.wrapping_sub(list.record.operations) & INDEX_MASK,
            list.shape.operations(),
        );
        if added > room {
            srq.fail(
                env,
                events,
                format!("a doorbell adds {added} operations on tags, and their queue holds {room}"),
            );
            return Ok(true);
        }
        let mtt = &mut memory.mtt;
        let record = mtt.address(env, &srq.buffer, TagShape::record_offset(srq.shape))?;
        let mut is_told = false;
        for _ in 0..added {
            let (mut operation, offset) = (
                TagOperation::default(),
                list.shape.operation_offset(srq.shape, list.record.operations),
            );
            mtt.read_wqe(env, &srq.buffer, offset, operation.as_mut_bytes())?;
            env.emit(Event::TagOperation);
            let cqe = list.run(&operation);
            is_told = cqe.is_some();
            if let Some(cqe) = cqe {
                env.publish(Purpose::Record, record, list.record.as_bytes())?;
                cqs.get_mut(env, srq.cq.0)?.ok_or(Fatal::Icm)?.push(env, mtt, events, now, cqe)?;
            }
        }
        if !is_told {
            env.publish(Purpose::Record, record, list.record.as_bytes())?;
        }
        Ok(true)
    }
}
