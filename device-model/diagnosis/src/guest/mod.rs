//! The processes of one HCA's guest, with their objects and stacks, as their annotations tell.

mod objects;
mod stack;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt,
    ops::{Bound, Range},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use vhca_abi::{
    annotation::{Annotation, AnnotationKind, LKEY_BIT, ObjectKind},
    ids::{Mkey, UarIndex},
};
use vhca_hca::Time;

pub use self::stack::{Frame, printable};
pub(crate) use self::{
    objects::{ObjectId, Origin, list_objects},
    stack::{Stack, program_frames},
};

// A guest can send any annotations, so these bound the memory that they take.
const MAX_OBJECTS: usize = 1 << 21;
const MAX_STACK_BYTES: usize = 1 << 26;
const STACK_OVERHEAD_BYTES: usize = 4096;
const MAX_UNMAPPED_RANGES: usize = 64;
/// The deregistrations that are remembered.
const DEREGISTRATIONS: usize = 4096;

/// A process of a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its name.
    #[serde(rename = "process")]
    pub name: String,
    /// Its pid, as it sees that itself.
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{} (pid {})", self.name, self.pid)
    }
}

/// Who has called a verb, from where, and when.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) process: Arc<Process>,
    pub(crate) stack: Stack,
    pub(crate) time: Time,
    /// The place of the call among the guest's annotations, several of which can have one time.
    pub(crate) order: u64,
}

/// A process's use of one verbs context.
pub(crate) struct Context {
    pub(crate) process: Arc<Process>,
    pub(crate) objects: BTreeMap<ObjectId, Origin>,
    stacks: HashMap<u32, Stack>,
    stack_bytes: usize,
    /// Whether the process has closed the context, or is exiting in good order.
    is_leaving: bool,
    /// Whether another process may have imported the context, and so may destroy its objects.
    may_be_shared: bool,
}

impl Context {
    /// Returns the objects that the process should have destroyed before it left.
    pub(crate) fn leaks(&self) -> impl Iterator<Item = (ObjectId, &Origin)> {
        let objects = self.objects.iter().map(|(&id, origin)| (id, origin));
        objects.filter(|_| self.is_leaving && !self.may_be_shared)
    }
}

/// The end of an MR or an MW.
pub(crate) struct Deregistration {
    key: ObjectId,
    pub(crate) caller: Caller,
    /// Whether a verb did it. Otherwise the kernel did, when the process closed the device or ended.
    pub(crate) is_explicit: bool,
}

#[derive(Default)]
pub(crate) struct Guest {
    /// The contexts, by the UAR that carries their annotations.
    contexts: HashMap<UarIndex, Context>,
    /// The context of each object whose number is the device's.
    owners: BTreeMap<ObjectId, UarIndex>,
    deregistrations: VecDeque<Deregistration>,
    objects: usize,
    stack_bytes: usize,
    annotations: u64,
}

impl Guest {
    pub(crate) fn has_processes(&self) -> bool {
        !self.contexts.is_empty()
    }

    /// Returns the UARs of all contexts, in order.
    pub(crate) fn uars(&self) -> Vec<UarIndex> {
        let mut uars: Vec<_> = self.contexts.keys().copied().collect();
        uars.sort_by_key(|uar| uar.0);
        uars
    }

    /// Takes note of an annotation. Returns its caller, unless no process has claimed the UAR.
    pub(crate) fn annotate(
        &mut self,
        now: Time,
        uar: UarIndex,
        header: &Annotation,
        text: &str,
    ) -> Option<Caller> {
        if header.kind == AnnotationKind::PROCESS {
            let process = Process { name: printable(text), pid: header.number };
            self.open(uar, process, header.arguments[0] == 1);
        }
        self.annotations += 1;
        let context = self.contexts.get_mut(&uar)?;
        let caller = Caller {
            process: Arc::clone(&context.process),
            stack: context.stacks.get(&header.stack).cloned().unwrap_or_default(),
            time: now,
            order: self.annotations,
        };
        let id = ObjectId::of(header);
        match header.kind {
            AnnotationKind::STACK if header.stack != 0 && self.stack_bytes < MAX_STACK_BYTES => {
                context.stacks.insert(header.stack, stack::parse(text));
                context.stack_bytes += text.len() + STACK_OVERHEAD_BYTES;
                self.stack_bytes += text.len() + STACK_OVERHEAD_BYTES;
            }
            AnnotationKind::CREATED if self.objects < MAX_OBJECTS => {
                let [parents @ .., _] = header.arguments;
                self.remove(uar, id);
                let origin = Origin { stack: caller.stack.clone(), parents, unmapped: Vec::new() };
                self.contexts.get_mut(&uar)?.objects.insert(id, origin);
                self.owners.extend(id.is_device_wide().then_some((id, uar)));
                self.objects += 1;
            }
            AnnotationKind::DESTROYED => {
                self.remove(uar, id);
                self.note_deregistration(id, &caller, true);
            }
            AnnotationKind::LEAVING => context.is_leaving = true,
            _ => {}
        }
        Some(caller)
    }

    /// Forgets the context of a UAR that has been closed, and returns it.
    pub(crate) fn close(&mut self, now: Time, uar: UarIndex) -> Option<Context> {
        let context = self.contexts.remove(&uar)?;
        let process = Arc::clone(&context.process);
        let caller =
            Caller { process, stack: Stack::default(), time: now, order: self.annotations };
        for &id in context.objects.keys().filter(|id| id.is_device_wide()) {
            self.owners.remove(&id);
            self.note_deregistration(id, &caller, false);
        }
        self.objects -= context.objects.len();
        self.stack_bytes -= context.stack_bytes;
        Some(context)
    }

    /// Returns the process that has created an object whose number is the device's.
    pub(crate) fn owner(&self, id: ObjectId) -> Option<(&Arc<Process>, &Origin)> {
        let context = self.contexts.get(self.owners.get(&id)?)?;
        Some((&context.process, context.objects.get(&id)?))
    }

    /// Returns the numbers of the processes' objects of one kind, from `first` on.
    pub(crate) fn numbers(&self, kind: ObjectKind, first: u32) -> impl Iterator<Item = u32> {
        let [first, last] = [first, u32::MAX].map(|it| Bound::Included(ObjectId::new(kind, it)));
        self.owners.range((first, last)).map(|(id, _)| id.number)
    }

    /// Returns the objects of a context that were created with `parent`.
    pub(crate) fn children(&self, uar: UarIndex, parent: ObjectId) -> Vec<ObjectId> {
        let objects = self.contexts.get(&uar).into_iter().flat_map(|context| &context.objects);
        objects.filter(|(_, origin)| origin.uses(parent)).map(|(&id, _)| id).collect()
    }

    /// Notes that the process of an MR has given up the pages at some of its addresses.
    pub(crate) fn unmap(&mut self, now: Time, rkey: Mkey, addresses: Range<u64>) {
        let id = ObjectId::new(ObjectKind::MR, rkey.0);
        let context = self.owners.get(&id).and_then(|uar| self.contexts.get_mut(uar));
        let origin = context.and_then(|context| context.objects.get_mut(&id));
        if let Some(origin) = origin.filter(|it| it.unmapped.len() < MAX_UNMAPPED_RANGES) {
            origin.unmapped.push((addresses, now));
        }
    }

    /// Returns the latest end of an MR or an MW that had `key`, if that is remembered.
    pub(crate) fn deregistration(&self, Mkey(key): Mkey) -> Option<&Deregistration> {
        self.deregistrations.iter().rfind(|it| match it.key.kind() {
            ObjectKind::MW => Mkey(it.key.number).index() == Mkey(key).index(),
            _ => [key, key ^ LKEY_BIT].contains(&it.key.number),
        })
    }

    /// Says what has become of `key`, as the end of a sentence.
    pub(crate) fn fate_of(&self, now: Time, key: Mkey) -> Option<String> {
        let Deregistration { key, caller, is_explicit } = self.deregistration(key)?;
        let Caller { process, stack, time, .. } = caller;
        let age = now.since(*time);
        let is_mr = key.kind() == ObjectKind::MR;
        let what = if is_mr { "deregistered that MR" } else { "deallocated that MW" };
        let place = program_frames(stack).next();
        Some(match place {
            _ if !is_explicit => {
                format!("it was of {process}, which closed the device or ended {age:.1?} earlier")
            }
            Some(frame) => format!("{process} {what} {age:.1?} earlier, in {frame}"),
            None => format!("{process} {what} {age:.1?} earlier"),
        })
    }

    fn open(&mut self, uar: UarIndex, process: Process, is_imported: bool) {
        // An importer cannot tell whose context it has.
        self.contexts.values_mut().for_each(|context| context.may_be_shared |= is_imported);
        self.contexts.entry(uar).or_insert_with(|| Context {
            process: Arc::new(process),
            objects: BTreeMap::new(),
            stacks: HashMap::new(),
            stack_bytes: 0,
            is_leaving: false,
            may_be_shared: is_imported,
        });
    }

    /// Removes an object from its owner, which need not be the context of `uar` if it is shared.
    fn remove(&mut self, uar: UarIndex, id: ObjectId) {
        let context = self.contexts.get_mut(&self.owners.remove(&id).unwrap_or(uar));
        self.objects -= usize::from(context.and_then(|it| it.objects.remove(&id)).is_some());
    }

    fn note_deregistration(&mut self, key: ObjectId, caller: &Caller, is_explicit: bool) {
        if matches!(key.kind(), ObjectKind::MR | ObjectKind::MW) {
            let excess = self.deregistrations.len().saturating_sub(DEREGISTRATIONS - 1);
            self.deregistrations.drain(..excess);
            let caller = caller.clone();
            self.deregistrations.push_back(Deregistration { key, caller, is_explicit });
        }
    }
}
