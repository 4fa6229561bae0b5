//! The tag lists of tag-matching SRQs, which are on chip, and software's operations on them.

use std::collections::{BTreeMap, VecDeque};

use vhca_abi::{
    command::{CreateSrq, Status},
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    doorbell::{Doorbell, DoorbellKind, INDEX_MASK},
    ids::{SrqNumber, UarIndex},
    tags::{TagFlags, TagOpcode, TagOperation, TagRecord, TagShape},
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use super::{Queues, srq::SrqContext};
use crate::{env::Env, fatal::Fatal, memory::Mtt, observe::Event, time::Time};

/// This bounds the host's memory that a guest can fill with tags.
const MAX_LISTS: usize = 256;

/// The tags of one SRQ.
pub struct TagList {
    pub(crate) uar: UarIndex,
    /// What the list's CQEs carry in their `tag` field.
    pub(crate) cookie: u32,
    shape: TagShape,
    /// The tags, oldest first.
    pub tags: VecDeque<TagOperation>,
    /// The number of the newest tags that match nothing yet. They were added before software had
    /// seen every unexpected message, and one of those messages may be their match.
    pub pending: usize,
    /// The count of unexpected messages.
    pub unexpected: u32,
    /// The count of unexpected messages that software has handled.
    pub handled: u32,
    record: TagRecord,
}

/// The tag lists of all SRQs.
#[derive(Default)]
pub struct TagLists(BTreeMap<u32, TagList>);

impl TagLists {
    pub(crate) fn require_room(&self) -> Result<(), Status> {
        if self.0.len() < MAX_LISTS { Ok(()) } else { Err(Status::FULL) }
    }

    pub(crate) fn create(&mut self, command: &CreateSrq) {
        let list = TagList {
            uar: command.page,
            cookie: command.list_tag,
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

    /// Returns an SRQ's list, if it has one.
    pub fn get(&self, srq: SrqNumber) -> Option<&TagList> {
        self.0.get(&srq.0)
    }

    /// The list of an SRQ whose context says that it has one.
    pub(crate) fn of(&mut self, srq: SrqNumber) -> Result<&mut TagList, Fatal> {
        self.0.get_mut(&srq.0).ok_or(Fatal::Icm)
    }
}

impl TagList {
    /// Returns the oldest tag that a message matches, with its place in the list.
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

    /// Returns whether the operation has succeeded.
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
            tag: self.cookie,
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

impl Queues {
    /// Runs the operations that a doorbell announces. Returns false if the doorbell is ignored.
    pub(super) fn run_tag_operations(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        now: Time,
        uar: UarIndex,
        doorbell: Doorbell,
    ) -> Result<bool, Fatal> {
        let number = SrqNumber(doorbell.queue);
        let Some(list) = self.tag_lists.get(number).filter(|list| list.uar == uar) else {
            return Ok(false);
        };
        let srq = self.srqs.get_mut(env, number.0)?.ok_or(Fatal::Icm)?;
        if srq.has_failed() {
            return Ok(false);
        }
        env.emit(Event::DoorbellAccepted(DoorbellKind::TAGS));
        let added = doorbell.index.wrapping_sub(list.record.operations) & INDEX_MASK;
        let size = list.shape.operations();
        if added > size {
            let text =
                format!("a doorbell adds {added} operations on tags, and their queue holds {size}");
            srq.fail(env, &mut self.eqs, &text);
            return Ok(true);
        }
        let SrqContext { buffer, shape, cq, .. } = *srq;
        let record = mtt.address(env, &buffer, TagShape::record_offset(shape))?;
        let mut is_published = false;
        for _ in 0..added {
            let list = self.tag_lists.of(number)?;
            let offset = list.shape.operation_offset(shape, list.record.operations);
            let mut operation = TagOperation::default();
            mtt.read_wqe(env, &buffer, offset, operation.as_mut_bytes())?;
            env.emit(Event::TagOperation);
            let cqe = list.run(&operation);
            is_published = cqe.is_some();
            if let Some(cqe) = cqe {
                env.publish(Purpose::Record, record, list.record.as_bytes())?;
                self.write_cqe(env, mtt, now, cq, cqe)?;
            }
        }
        if !is_published {
            env.publish(Purpose::Record, record, self.tag_lists.of(number)?.record.as_bytes())?;
        }
        Ok(true)
    }
}
