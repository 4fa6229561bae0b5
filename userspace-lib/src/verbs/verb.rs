//! A call of a verb: annotating what it does, and explaining why it fails.

use std::{ffi::c_int, sync::Arc};

use vhca_abi::{
    annotation::{Diagnostics, ObjectKind},
    queue::PostError,
};

use super::mappings::{self, Mappings};
use crate::{
    annotate::{Annotator, Object, Parents},
    explain::{general_cause, names},
    queues::{BadWr, Flaw},
    sys::{
        device::Device,
        ffi::{c, pointer, status, Errno},
        refusal::{Outcome, Refusal},
    },
};

pub(crate) struct Verb<'a> {
    pub(crate) mappings: &'a Mappings,
    pub(crate) device: Device<'a>,
    name: &'static str,
    object: Object,
    /// What the explanation shows of the call, after its object.
    pub(crate) detail: Option<String>,
}

impl Verb<'_> {
    /// # Safety
    ///
    /// `context` must be one of this provider's, and stay open while the result lives.
    pub(crate) unsafe fn new(context: *mut c::ibv_context, name: &'static str) -> Self {
        // SAFETY: The caller promises that the context is this provider's, and open.
        let (mappings, device) = unsafe { (mappings::of(context), Device::new(context)) };
        Self { mappings, device, name, object: Object::NONE, detail: None }
    }

    /// The same call, on this object.
    pub(crate) fn on(self, kind: ObjectKind, number: u32) -> Self {
        Self { object: Object(kind, number), ..self }
    }

    pub(crate) fn asks_for(&self, diagnostics: Diagnostics) -> bool {
        self.mappings.diagnostics.contains(diagnostics)
    }

    /// This process's annotator, if the device asks for annotations of posts.
    pub(crate) fn checker(&self) -> Option<Arc<Annotator>> {
        self.mappings.annotator()?.for_posts()
    }

    pub(crate) fn created(&self, kind: ObjectKind, number: u32, parents: Parents) {
        self.annotate(|annotator| annotator.created(Object(kind, number), parents));
    }

    /// See [`Annotator::before_change`].
    pub(crate) fn before_change(&self) {
        self.annotate(|annotator| annotator.before_change(self.object));
    }

    /// Notes the end of the call's object, if `outcome` is a success.
    pub(crate) fn destroyed(&self, outcome: Outcome) -> Outcome {
        outcome.inspect(|()| self.annotate(|annotator| annotator.destroyed(self.object)))
    }

    /// The result of a verb that returns an error number.
    pub(crate) fn status(&self, outcome: Outcome) -> c_int {
        status(outcome.map_err(|refusal| self.refuse(refusal)))
    }

    /// The result of a verb that returns an object.
    pub(crate) fn pointer<T>(&self, outcome: Outcome<*mut T>) -> *mut T {
        pointer(outcome.map_err(|refusal| self.refuse(refusal)))
    }

    /// The result of a post that has failed at `wr`. There is no explanation if `explain` gives none.
    pub(crate) fn fail_post(
        self,
        flaw: Flaw,
        wr: &BadWr,
        explain: impl FnOnce() -> Option<String>,
    ) -> c_int {
        self.fail_at(flaw.into(), wr, explain)
    }

    /// The same for a send WR. To mlx5, one that is too large for its WQE is like a full queue.
    pub(crate) fn fail_send(
        self,
        flaw: Flaw,
        wr: &BadWr,
        explain: impl FnOnce() -> Option<String>,
    ) -> c_int {
        let is_too_large =
            matches!(flaw, Flaw::Queue(PostError::TooManySges | PostError::InlineTooLong));
        let errno =
            if is_too_large && self.mappings.is_connectx { Errno::NO_MEMORY } else { flaw.into() };
        self.fail_at(errno, wr, explain)
    }

    /// Tells the checker of mistakes in this call that a ConnectX lets pass.
    pub(crate) fn tolerate(&self, mistakes: &[String]) {
        // The checker prints one report for each stack, so they must share it.
        if !mistakes.is_empty() {
            self.annotate(|annotator| annotator.tolerated(self.object, &mistakes.join("; ")));
        }
    }

    fn fail_at(
        mut self,
        errno: Errno,
        wr: &BadWr,
        explain: impl FnOnce() -> Option<String>,
    ) -> c_int {
        if let Some(cause) = self.asks_for(Diagnostics::ANNOTATIONS).then(explain).flatten() {
            self.detail = wr.id.map(names::wr_id);
            self.say(&names::errno(errno), &cause, false);
        }
        errno.set();
        errno.0
    }

    pub(crate) fn say(&self, result: &str, cause: &str, is_kernels: bool) {
        let object = match self.object {
            Object(ObjectKind::NONE, _) => None,
            Object(kind @ (ObjectKind::MR | ObjectKind::MW), key) => {
                kind.name().map(|it| format!("{it} {key:#x}"))
            }
            Object(kind, number) => kind.name().map(|it| format!("{it} {number}")),
        };
        let arguments: Vec<_> = object.into_iter().chain(self.detail.clone()).collect();
        let call = format!("{}({})", self.name, arguments.join(", "));
        self.annotate(|annotator| {
            annotator.refused(self.object, [&call, result, cause], is_kernels)
        });
    }

    #[cold]
    fn refuse(&self, refusal: Refusal) -> Errno {
        let cause = refusal.cause.clone().or_else(|| general_cause(&refusal));
        self.say(&names::errno(refusal.errno), &cause.unwrap_or_default(), refusal.is_kernels);
        // The search for the cause may have changed it.
        refusal.errno.set();
        refusal.errno
    }

    fn annotate(&self, annotate: impl FnOnce(&Annotator)) {
        if let Some(annotator) = self.mappings.annotator() {
            annotate(annotator);
        }
    }
}
