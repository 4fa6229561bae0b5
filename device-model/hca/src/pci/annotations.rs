//! Putting annotations together from their doorbells.

use std::collections::HashMap;

use vhca_abi::{
    annotation::{Annotation, DOORBELL_BYTES, MAX_TEXT_BYTES},
    doorbell::{Doorbell, DoorbellKind},
    ids::UarIndex,
};
use zerocopy::FromBytes;

use crate::{
    env::Env,
    observe::{Event, ProcessEvent},
};

const MAX_BYTES: usize = size_of::<Annotation>() + MAX_TEXT_BYTES + DOORBELL_BYTES;

/// The annotation in progress on each UAR that has carried one.
#[derive(Default)]
pub(crate) struct Annotations(HashMap<UarIndex, Stream>);

#[derive(Default)]
struct Stream {
    bytes: Vec<u8>,
    /// The count of annotations that have ended.
    count: u32,
}

impl Annotations {
    /// Takes an `ANNOTATE` or `ANNOTATE_END` doorbell. An annotation that is too short has no kind.
    pub(crate) fn take(&mut self, env: &Env, uar: UarIndex, doorbell: Doorbell) {
        let Stream { bytes, count } = self.0.entry(uar).or_default();
        if doorbell.kind == DoorbellKind::ANNOTATE {
            if bytes.len() < MAX_BYTES {
                bytes.extend(Annotation::part(doorbell));
            }
            return;
        }
        *count = count.wrapping_add(1);
        bytes.truncate(doorbell.index as usize);
        let (header, text) = Annotation::read_from_prefix(bytes).unwrap_or_default();
        let text = String::from_utf8_lossy(text).into_owned();
        let ack = (doorbell.queue == 1).then_some(*count);
        env.emit(Event::Process(&ProcessEvent::Annotation { uar, header, text, ack }));
        bytes.clear();
    }

    /// Forgets a UAR that has been closed.
    pub(crate) fn close(&mut self, env: &Env, uar: UarIndex) {
        if self.0.remove(&uar).is_some() {
            env.emit(Event::Process(&ProcessEvent::UarClosed(uar)));
        }
    }
}
