// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Annotations: what a process tells the device about itself, so that the device can explain
//! errors in the program's terms and check the program. No annotation is needed to move data.

use zerocopy::IntoBytes;

use super::doorbell::{Doorbell, DoorbellKind};

/// The bytes of an annotation that one doorbell carries.
pub const DOORBELL_BYTES: usize = 6;
/// The longest text of an annotation.
pub const MAX_TEXT_BYTES: usize = 16 * 1024;
/// An argument that names no object.
pub const NO_OBJECT: u32 = u32::MAX;
/// With `SEPARATE_LKEYS`, an MR's lkey is its rkey with this bit inverted.
pub const LKEY_BIT: u32 = 0x80;

flags! {
    /// What the device asks of software.
    enum Diagnostics: u64 {
        /// The device takes annotations.
        ANNOTATIONS = 1,
        /// Software annotates its posts and gives stacks, and the driver reports pages that leave a pinned MR.
        CHECK = 2,
        /// Software gives each queue exactly the capacity that the program asks for.
        EXACT_CAPACITY = 4,
        /// Each MR that a `CREATED` annotation names gets an lkey that differs from its rkey.
        SEPARATE_LKEYS = 8,
        /// Software lets CQEs arrive before it arms a CQ, and asks for no event about those.
        LATE_ARM = 16,
        /// A send queue may begin its WQEs up to 50 ms late. Software waits for those before it shrinks a CQ.
        LATE_SENDS = 32,
        /// Software says which thread posts to each send queue.
        THREADS = 64,
    }
}

codes! {
    /// What an annotation says.
    enum AnnotationKind: u8 {
        /// The UAR belongs to the process whose pid is `number`, and whose name is the text. The first argument is 1 if it has imported its context.
        PROCESS = 1,
        /// The text is the stack that later annotations call `stack`. Each line has a frame's function, file, line, module and offset, with tabs between. If `stack` is zero, the process only says that it begins to look a stack up.
        STACK = 2,
        /// The object has been created or changed. The arguments are its PD, its two CQs and its SRQ, each of which may be `NO_OBJECT`, and then a CQ's entries.
        CREATED = 3,
        /// The object is about to be destroyed.
        DESTROYING = 4,
        /// The object has been destroyed.
        DESTROYED = 5,
        /// A verb has failed or hangs. The text's lines are the call, its result and the cause, if known. The first argument is 1 if the kernel has refused it.
        REFUSED = 6,
        /// The process is closing the context, or exiting in good order.
        LEAVING = 7,
        /// Send WQEs are about to be announced. The arguments are the index of the first, their count, a number for the thread, and the first line.
        SENDS = 8,
        /// Receive WQEs have been posted. The arguments are the index of the first, and their count.
        RECEIVES = 9,
        /// The thread in the third argument waits for a completion or, with a QP or a CQ as the object, is about to change that.
        WAITING = 10,
        /// The thread in the first argument posts the QP's next send WQEs.
        THREAD = 11,
        /// A verb has broken a rule, and has succeeded only because of the device's `Behaviour`. The text says how.
        TOLERATED = 12,
    }

    /// What `number` stands for in an annotation.
    enum ObjectKind: u8 {
        /// Nothing.
        NONE = 0,
        /// The handle of a PD.
        PD = 1,
        /// The rkey of an MR.
        MR = 2,
        /// The rkey of an MW, with zero in its low byte.
        MW = 3,
        /// The number of a CQ.
        CQ = 4,
        /// The number of a QP.
        QP = 5,
        /// The number of an SRQ.
        SRQ = 6,
        /// The handle of an AH.
        AH = 7,
        /// The handle of an XRC domain.
        XRCD = 8,
        /// The handle of device memory.
        DM = 9,
    }
}

layout! {
    /// The start of an annotation. UTF-8 text may follow.
    struct Annotation[32] {
        /// An `AnnotationKind`.
        kind: AnnotationKind,
        /// An `ObjectKind`.
        object: ObjectKind,
        /// Zero.
        reserved: u16,
        /// The object.
        number: u32,
        /// The stack of the verb, or zero.
        stack: u32,
        /// What else the kind needs.
        arguments: [u32; 5],
    }
}

impl Annotation {
    /// An annotation about an object, with no stack and no arguments.
    pub fn new(kind: AnnotationKind, object: ObjectKind, number: u32) -> Self {
        Self {
            kind,
            object,
            number,
            ..Self::default()
        }
    }

    /// The doorbells that carry this annotation and `text`, which is cut at [`MAX_TEXT_BYTES`].
    pub fn doorbells<'a>(
        &'a self,
        text: &'a [u8],
        wants_ack: bool,
    ) -> impl Iterator<Item = Doorbell> + 'a {
        let text = &text[..text.len().min(MAX_TEXT_BYTES)];
        let length = size_of::<Self>() + text.len();
        let mut bytes = self.as_bytes().iter().chain(text).copied();
        let mut field = move || {
            let [a, b, c] = core::array::from_fn(|_| bytes.next().unwrap_or(0));
            u32::from_le_bytes([a, b, c, 0])
        };
        let parts = (0..length.div_ceil(DOORBELL_BYTES)).map(move |_| Doorbell {
            kind: DoorbellKind::ANNOTATE,
            index: field(),
            queue: field(),
        });
        parts.chain([Doorbell {
            kind: DoorbellKind::ANNOTATE_END,
            index: length as u32,
            queue: wants_ack.into(),
        }])
    }

    /// The bytes that an `ANNOTATE` doorbell carries.
    pub fn part(doorbell: Doorbell) -> [u8; DOORBELL_BYTES] {
        let [a, b, c, _] = doorbell.index.to_le_bytes();
        let [d, e, f, _] = doorbell.queue.to_le_bytes();
        [a, b, c, d, e, f]
    }
}
