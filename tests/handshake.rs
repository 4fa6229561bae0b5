//! The UAR's two races, checked by loom in every order that the memory model allows.

use std::{cell::RefCell, rc::Rc};

use loom::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
    thread,
};
use vhca_abi::{
    doorbell::{
        BLUEFLAME_SLOTS, Doorbell, DoorbellKind, PageState, STATE_WORD, blueflame_word, ring_word,
    },
    ids::UarIndex,
    pci::WAKE_KICKS,
    ring::{DoorbellReader, DoorbellWriter, Kick, Words},
};

const UAR: UarIndex = UarIndex(7);
const DOORBELL: Doorbell = Doorbell { kind: DoorbellKind::SEND, queue: 2, index: 1 };

/// Only the words that a test names exist, which keeps the model small.
#[derive(Clone)]
struct Model {
    words: Arc<Vec<(usize, AtomicU64)>>,
    fences: bool,
}

impl Model {
    fn new(words: impl IntoIterator<Item = (usize, u64)>, fences: bool) -> Self {
        let words = words.into_iter().map(|(index, value)| (index, AtomicU64::new(value)));
        Self { words: Arc::new(words.collect()), fences }
    }

    fn word(&self, index: usize) -> Option<&AtomicU64> {
        self.words.iter().find(|word| word.0 == index).map(|word| &word.1)
    }
}

impl Words for Model {
    fn load(&self, index: usize) -> u64 {
        self.word(index).unwrap().load(Ordering::Acquire)
    }

    fn store(&self, index: usize, value: u64) {
        if let Some(word) = self.word(index) {
            word.store(value, Ordering::Release);
        }
    }

    fn fence(&self) {
        if self.fences {
            fence(Ordering::SeqCst);
        }
    }
}

fn ring_while_parking(software_fences: bool) {
    loom::model(move || {
        let uar = Model::new([(ring_word(0), 0)], software_fences);
        let status = Model::new([(STATE_WORD, PageState::POLLED.0)], true);
        let wake = Model::new([(0, 0)], true);
        let mut writer = DoorbellWriter::new(UAR, uar.clone(), wake.clone(), status.clone());
        let software = thread::spawn(move || writer.ring(DOORBELL).unwrap());
        let parked = DoorbellReader::default().park(&uar, &status);
        software.join().unwrap();
        assert!(!parked || wake.load(0) == u64::from(UAR.0), "a doorbell was left on a parked UAR");
    });
}

#[test]
fn a_doorbell_keeps_its_uar_from_parking_or_wakes_it() {
    ring_while_parking(true);
}

#[test]
#[should_panic = "a doorbell was left on a parked UAR"]
fn without_the_fence_a_doorbell_is_lost() {
    ring_while_parking(false);
}

impl Kick for Model {
    fn kick(&self) {
        self.store(0, 1);
    }
}

#[test]
fn software_offers_kicks_when_it_wakes_a_uar_and_then_kicks_a_napping_device() {
    loom::model(|| {
        let [wake, kick] = [(); 2].map(|()| Model::new([(0, 0)], true));
        let status = Model::new([(STATE_WORD, PageState::PARKED.0)], true);
        let (uar, register) = (Model::new([], true), Some(kick.clone()));
        let mut writer =
            DoorbellWriter::with_kick(UAR, uar, wake.clone(), register, status.clone());
        for (state, kicks) in
            [(PageState::PARKED, 0), (PageState::POLLED, 0), (PageState::NAPPING, 1)]
        {
            status.store(STATE_WORD, state.0);
            writer.ring(DOORBELL).unwrap();
            assert_eq!((wake.load(0), kick.load(0)), (u64::from(UAR.0 | WAKE_KICKS), kicks));
        }
    });
}

#[test]
fn a_torn_blueflame_slot_is_never_taken_for_whole() {
    const OLD: [u64; 3] = [1, 11, 12];
    const NEW: [u64; 3] = [2, 21, 22];
    loom::model(|| {
        let slot = (0..OLD.len()).map(|word| (blueflame_word(0) + word, 0));
        let uar = Model::new(slot.chain([(ring_word(0), 0)]), true);
        let status = Model::new([(STATE_WORD, PageState::POLLED.0)], true);
        let mut writer =
            DoorbellWriter::new(UAR, uar.clone(), Model::new([], true), status.clone());
        writer.push(DOORBELL, &OLD).unwrap();
        (1..BLUEFLAME_SLOTS).for_each(|_| writer.ring(DOORBELL).unwrap());
        let mut reader = DoorbellReader::default();
        assert_eq!(reader.pop(&uar, &status), Some(DOORBELL));

        let software = thread::spawn(move || writer.push(DOORBELL, &NEW).unwrap());
        let mut seen = [0u64; 3];
        if reader.read_blueflame(&uar, zerocopy::IntoBytes::as_mut_bytes(&mut seen)) {
            assert_eq!(seen, OLD);
        }
        software.join().unwrap();
    });
}

/// Write-combining memory, which makes stores visible only at a fence, and then in any order.
#[derive(Clone, Default)]
struct WriteCombining {
    /// The words stored between each two fences.
    flushes: Rc<RefCell<Vec<Vec<usize>>>>,
}

impl Words for WriteCombining {
    fn load(&self, _: usize) -> u64 {
        PageState::POLLED.0
    }

    fn store(&self, index: usize, _: u64) {
        self.flushes.borrow_mut().last_mut().unwrap().push(index);
    }

    fn fence(&self) {
        self.store_fence();
    }

    fn store_fence(&self) {
        self.flushes.borrow_mut().push(Vec::new());
    }
}

#[test]
fn a_blueflame_wqe_through_write_combining_memory_keeps_its_order() {
    const IN_QUEUE: usize = usize::MAX;
    let uar = WriteCombining::default();
    uar.store_fence();
    let mut writer = DoorbellWriter::new(UAR, uar.clone(), uar.clone(), uar.clone());
    writer.push(DOORBELL, &[1, 2, 3]).unwrap();
    uar.store(IN_QUEUE, 0);
    writer.ring(DOORBELL).unwrap();
    let slot = blueflame_word(0);
    let flushes: [&[usize]; 6] =
        [&[slot], &[slot + 1, slot + 2], &[ring_word(0)], &[IN_QUEUE], &[ring_word(1)], &[]];
    assert_eq!(*uar.flushes.borrow(), flushes);
}
