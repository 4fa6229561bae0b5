//! The annotations of the data path, which a device asks for only to check a program or to advise on it.

use std::{
    cell::RefCell,
    ops::Range,
    sync::{
        atomic::{AtomicU32, Ordering},
        Arc, Weak,
    },
};

use vhca_abi::{
    annotation::{Annotation, AnnotationKind, Diagnostics, ObjectKind},
    ids::QpNumber,
};

use super::{Annotator, Object};

static THREADS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static THREAD: u32 = THREADS.fetch_add(1, Ordering::Relaxed);
    /// The contexts in which the checker may hold this thread's sends back until the thread waits.
    static POSTED: RefCell<Vec<Weak<Annotator>>> = const { RefCell::new(Vec::new()) };
}

impl Annotator {
    /// Says that this thread posts to a QP, unless it is that QP's `poster` already.
    #[cold]
    pub(crate) fn thread(&self, qp: QpNumber, poster: &AtomicU32) {
        let thread = THREAD.with(|it| *it);
        if self.asks_for(Diagnostics::THREADS) && poster.swap(thread, Ordering::Relaxed) != thread {
            let header = Annotation::new(AnnotationKind::THREAD, ObjectKind::QP, qp.0);
            self.send(Annotation { arguments: [thread, 0, 0, 0, 0], ..header }, &[], false);
        }
    }

    /// Shows the checker the send WRs that begin at `line`, before their doorbell.
    #[cold]
    pub(crate) fn sends(self: &Arc<Self>, qp: QpNumber, wrs: Range<u32>, line: u32) {
        let count = wrs.end.wrapping_sub(wrs.start);
        if count > 0 && self.asks_for(Diagnostics::CHECK) {
            self.sampler.sample(|| {
                let header = self.about(AnnotationKind::SENDS, Object(ObjectKind::QP, qp.0));
                let arguments = [wrs.start, count, THREAD.with(|it| *it), line, 0];
                self.send(Annotation { arguments, ..header }, &[], true);
                with_posted(|posted| {
                    if !posted.iter().any(|known| known.as_ptr() == Arc::as_ptr(self)) {
                        posted.push(Arc::downgrade(self));
                    }
                });
            });
        }
    }

    /// Shows the checker the receive WRs of a QP or an SRQ.
    #[cold]
    pub(crate) fn receives(&self, queue: Object, wrs: Range<u32>) {
        let count = wrs.end.wrapping_sub(wrs.start);
        if count > 0 && self.asks_for(Diagnostics::CHECK) {
            self.sampler.sample(|| {
                let header = self.about(AnnotationKind::RECEIVES, queue);
                self.send(
                    Annotation { arguments: [wrs.start, count, 0, 0, 0], ..header },
                    &[],
                    false,
                );
            });
        }
    }
}

/// Tells the checker that this thread waits for a completion, if it has posted since it last said so.
#[cold]
pub(crate) fn note_wait() {
    for annotator in with_posted(std::mem::take).iter().flatten().filter_map(Weak::upgrade) {
        if annotator.creator.is_current() {
            annotator.sampler.charge(|| {
                let header = annotator.about(AnnotationKind::WAITING, Object::NONE);
                let arguments = [0, 0, THREAD.with(|it| *it), 0, 0];
                // The checker must look at the buffers before the thread can change them again.
                annotator.send(Annotation { arguments, ..header }, &[], true);
            });
        }
    }
}

/// Gives nothing while the thread ends, or in a signal handler that has interrupted such a call.
fn with_posted<R>(work: impl FnOnce(&mut Vec<Weak<Annotator>>) -> R) -> Option<R> {
    POSTED.try_with(|posted| Some(work(&mut *posted.try_borrow_mut().ok()?))).ok()?
}
