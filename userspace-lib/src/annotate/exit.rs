//! Telling the device that a process exits in good order, and so should have destroyed its objects.

use std::{
    ffi::{c_int, c_void},
    sync::{
        atomic::{AtomicBool, Ordering},
        Arc, Mutex, PoisonError, Weak,
    },
};

use super::Annotator;
use crate::sys::{
    ffi::Result,
    process::{on_exit, PerProcess},
};

static ANNOTATORS: PerProcess<Mutex<Vec<Weak<Annotator>>>> = PerProcess::new();
static HAS_HANDLER: AtomicBool = AtomicBool::new(false);

pub(super) fn register(annotator: &Arc<Annotator>) -> Result {
    if !HAS_HANDLER.swap(true, Ordering::Relaxed) {
        on_exit(leave);
    }
    let annotators = ANNOTATORS.get(|| Ok(Mutex::default()))?;
    let mut annotators = annotators.lock().unwrap_or_else(PoisonError::into_inner);
    annotators.retain(|annotator| annotator.strong_count() > 0);
    annotators.push(Arc::downgrade(annotator));
    Ok(())
}

/// A program that gives up after an error is not expected to clean up.
extern "C" fn leave(status: c_int, _: *mut c_void) {
    if let Some(Ok(annotators)) = ANNOTATORS.existing().filter(|_| status == 0).map(Mutex::try_lock)
    {
        annotators.iter().filter_map(Weak::upgrade).for_each(|annotator| annotator.leave());
    }
}
