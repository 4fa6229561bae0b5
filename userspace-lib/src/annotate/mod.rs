//! Annotations: telling the device about the process, its objects, and the verbs that fail.

#![forbid(unsafe_code)]

mod exit;
mod posts;
mod sampler;
mod stacks;
mod symbolizer;

use std::{
    cell::Cell,
    fs, process,
    sync::{
        atomic::{AtomicBool, Ordering},
        Arc, Mutex, PoisonError,
    },
    thread,
    time::{Duration, Instant},
};

use vhca_abi::{
    annotation::{Annotation, AnnotationKind, Diagnostics, ObjectKind, NO_OBJECT},
    queue::Uar,
};

pub(crate) use self::posts::note_wait;
use self::{sampler::Sampler, stacks::Stacks};
use crate::{
    sys::{
        ffi::{Errno, Result},
        process::Process,
        symbols::{return_addresses, ReturnAddresses},
    },
    uar::UserUar,
};

/// A verb waits for at most this long for the device, or for another thread's doorbell.
const PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    /// A signal handler that calls a verb, or `exit`, must not wait for the thread that it has interrupted.
    static IS_ANNOTATING: Cell<bool> = const { Cell::new(false) };
}

/// A verbs object, as annotations name it.
#[derive(Clone, Copy)]
pub(crate) struct Object(pub(crate) ObjectKind, pub(crate) u32);

impl Object {
    pub(crate) const NONE: Self = Self(ObjectKind::NONE, 0);
}

/// What an object has been created with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parents {
    pub(crate) pd: Option<u32>,
    pub(crate) cqs: [Option<u32>; 2],
    pub(crate) srq: Option<u32>,
    /// For a CQ, its entries.
    pub(crate) entries: u32,
}

/// Sends the annotations of one process about one context.
pub(crate) struct Annotator {
    uar: Arc<UserUar>,
    creator: Process,
    diagnostics: Diagnostics,
    /// The count of annotations that have been sent, until the context is closed.
    sent: Mutex<Option<u32>>,
    /// Whether an annotation has been left out, so that the device may have a wrong list of objects.
    has_gaps: AtomicBool,
    stacks: Stacks,
    sampler: Sampler,
}

impl Annotator {
    pub(crate) fn new(uar: Arc<UserUar>, is_imported: bool) -> Result<Arc<Self>> {
        let annotator = Arc::new(Self {
            creator: Process::current()?,
            diagnostics: uar.diagnostics(),
            uar,
            sent: Mutex::new(Some(0)),
            has_gaps: AtomicBool::new(false),
            stacks: Stacks::default(),
            sampler: Sampler::new(),
        });
        if annotator.asks_for(Diagnostics::ANNOTATIONS) {
            let name = fs::read("/proc/self/comm").unwrap_or_default();
            let header = Annotation {
                arguments: [is_imported.into(), 0, 0, 0, 0],
                ..Annotation::new(AnnotationKind::PROCESS, ObjectKind::NONE, process::id())
            };
            annotator.send(header, name.trim_ascii_end(), false);
            exit::register(&annotator)?;
        }
        Ok(annotator)
    }

    pub(crate) fn asks_for(&self, diagnostics: Diagnostics) -> bool {
        self.diagnostics.contains(diagnostics)
    }

    /// This annotator, if the device asks for annotations of posts.
    pub(crate) fn for_posts(self: &Arc<Self>) -> Option<Arc<Self>> {
        (self.asks_for(Diagnostics::CHECK) || self.asks_for(Diagnostics::THREADS))
            .then(|| Arc::clone(self))
    }

    pub(crate) fn created(&self, object: Object, parents: Parents) {
        let Parents { pd, cqs: [send_cq, recv_cq], srq, entries } = parents;
        let arguments =
            [pd, send_cq, recv_cq, srq, Some(entries)].map(|it| it.unwrap_or(NO_OBJECT));
        // The program must not have an lkey that the device does not know yet.
        let waits = object.0 == ObjectKind::MR && self.asks_for(Diagnostics::SEPARATE_LKEYS);
        self.send(
            Annotation { arguments, ..self.about(AnnotationKind::CREATED, object) },
            &[],
            waits,
        );
    }

    /// Lets the checker look at the WRs that an MR's end, or a change of a QP or a CQ, would cut short.
    pub(crate) fn before_change(&self, object: Object) {
        let is_queue = matches!(object.0, ObjectKind::QP | ObjectKind::CQ);
        let kind = if is_queue { AnnotationKind::WAITING } else { AnnotationKind::DESTROYING };
        if self.asks_for(Diagnostics::CHECK) {
            self.send(self.about(kind, object), &[], true);
        }
    }

    pub(crate) fn destroyed(&self, object @ Object(kind, number): Object) {
        let header = match kind {
            ObjectKind::MR | ObjectKind::MW => self.about(AnnotationKind::DESTROYED, object),
            _ => Annotation::new(AnnotationKind::DESTROYED, kind, number),
        };
        self.send(header, &[], false);
    }

    /// Reports a verb that has failed or hangs: its call, its result and the cause.
    pub(crate) fn refused(&self, Object(kind, number): Object, lines: [&str; 3], is_kernels: bool) {
        let header = Annotation {
            arguments: [is_kernels.into(), 0, 0, 0, 0],
            ..Annotation::new(AnnotationKind::REFUSED, kind, number)
        };
        // With the wait, the explanation comes out before the program's own message, and its end.
        self.send(header, lines.join("\n").as_bytes(), true);
    }

    /// Reports a mistake that has not made its verb fail.
    pub(crate) fn tolerated(&self, object: Object, text: &str) {
        if self.asks_for(Diagnostics::CHECK) {
            self.sampler.sample(|| {
                self.send(self.about(AnnotationKind::TOLERATED, object), text.as_bytes(), true)
            });
        }
    }

    /// Sends the last annotation. After this the UAR is not used.
    pub(crate) fn close(&self) {
        self.leave();
        if !IS_ANNOTATING.get() {
            *self.sent.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }

    fn leave(&self) {
        if !self.has_gaps.load(Ordering::Relaxed) {
            let header = Annotation::new(AnnotationKind::LEAVING, ObjectKind::NONE, 0);
            self.send(header, &[], self.asks_for(Diagnostics::CHECK));
        }
    }

    /// An annotation with the caller's stack, if the device checks the program.
    fn about(&self, kind: AnnotationKind, Object(object, number): Object) -> Annotation {
        let header = Annotation::new(kind, object, number);
        if !self.asks_for(Diagnostics::CHECK) || IS_ANNOTATING.replace(true) {
            return header;
        }
        let addresses = return_addresses();
        let known = self.stacks.find(&addresses);
        IS_ANNOTATING.set(false);
        Annotation { stack: known.unwrap_or_else(|| self.send_stack(addresses)), ..header }
    }

    /// Puts a new stack into words for the device, and returns its number.
    fn send_stack(&self, addresses: ReturnAddresses) -> u32 {
        let header = Annotation::new(AnnotationKind::STACK, ObjectKind::NONE, 0);
        self.send(header, &[], false);
        let start = Instant::now();
        IS_ANNOTATING.set(true);
        let text = symbolizer::describe(&addresses);
        IS_ANNOTATING.set(false);
        let stack = self.stacks.new_number();
        self.send(Annotation { stack, ..header }, text.as_bytes(), false);
        self.sampler.excuse(start.elapsed());
        self.stacks.remember(addresses, stack);
        stack
    }

    fn send(&self, header: Annotation, text: &[u8], wants_ack: bool) {
        if !self.asks_for(Diagnostics::ANNOTATIONS) || !self.creator.is_current() {
            return;
        }
        if IS_ANNOTATING.replace(true) {
            return self.has_gaps.store(true, Ordering::Relaxed);
        }
        let errno = Errno::last();
        if let Some(sent) = &mut *self.sent.lock().unwrap_or_else(PoisonError::into_inner) {
            // A UAR that stays locked may be locked by this thread, in a post that a signal has interrupted.
            if wait_until(PATIENCE, || !self.uar.is_locked()) {
                *sent = sent.wrapping_add(1);
                let rang =
                    header.doorbells(text, wants_ack).all(|it| self.uar.ring(it, &[]).is_ok());
                if wants_ack && rang {
                    wait_until(PATIENCE, || self.uar.annotated() == *sent || self.uar.is_dead());
                }
            } else {
                self.has_gaps.store(true, Ordering::Relaxed);
            }
        }
        errno.set();
        IS_ANNOTATING.set(false);
    }
}

/// Waits until `is_done`, for at most `longest`. Returns whether it is.
pub(crate) fn wait_until(longest: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    /// After this long the device or the other thread probably needs this CPU.
    const SPINNING: Duration = Duration::from_micros(200);
    const NAP: Duration = Duration::from_micros(100);
    if is_done() {
        return true;
    }
    let start = Instant::now();
    while !is_done() {
        match start.elapsed() {
            waited if waited > longest => return false,
            waited if waited > SPINNING => thread::sleep(NAP),
            _ => std::hint::spin_loop(),
        }
    }
    true
}
