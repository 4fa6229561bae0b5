//! The queue between two sections, checked by loom in the orders that the memory model allows.

#[path = "../device-model/fabric/src/section/queue.rs"]
mod queue;

mod sync {
    pub(crate) use loom::{
        sync::{
            Mutex,
            atomic::{AtomicU8, Ordering},
        },
        thread::yield_now,
    };
}

use loom::{cell::UnsafeCell, sync::Arc, thread};

use self::queue::Queue;

/// A guest's buffer. loom fails if a read and a write of it are not ordered.
#[derive(Default)]
struct Buffer(UnsafeCell<()>);

impl Buffer {
    fn read(&self) {
        self.0.with(|_| ());
    }

    fn reuse(&self) {
        self.0.with_mut(|_| ());
    }
}

#[derive(Default)]
struct Item {
    number: u32,
    lease: Option<Arc<Buffer>>,
}

impl Item {
    fn read(&self) {
        self.lease.iter().for_each(|buffer| buffer.read());
    }

    fn end_lease(&mut self) {
        self.read();
        self.lease = None;
    }
}

fn lend<const N: usize>(
    queue: &Queue<Item, N>,
    tail: &mut usize,
    number: u32,
    buffer: &Arc<Buffer>,
) {
    let fill = |item: &mut Item| {
        *item = Item { number, lease: Some(Arc::clone(buffer)) };
        true
    };
    while !queue.push(tail, fill) {
        thread::yield_now();
    }
}

fn take<const N: usize>(queue: &Queue<Item, N>, head: &mut usize, mut deliver: impl FnMut(&Item)) {
    while !queue.pop(head, &mut deliver) {
        thread::yield_now();
    }
}

#[test]
fn items_arrive_once_and_in_order_and_a_credit_ends_its_lease() {
    loom::model(|| {
        let queue = Arc::new(Queue::<Item, 1>::new());
        let far = Arc::clone(&queue);
        let receiver = thread::spawn(move || {
            let mut head = 0;
            for number in 1..=2 {
                take(&far, &mut head, |item| {
                    item.read();
                    assert_eq!(item.number, number);
                });
            }
        });
        let (mut tail, first) = (0, Arc::default());
        lend(&queue, &mut tail, 1, &first);
        lend(&queue, &mut tail, 2, &Arc::default());
        first.reuse();
        receiver.join().unwrap();
    });
}

#[test]
fn after_a_recall_nothing_reads_the_buffer_and_nothing_is_lost() {
    loom::model(|| {
        let (queue, buffer) = (Arc::new(Queue::<Item, 2>::new()), Arc::default());
        lend(&queue, &mut 0, 1, &buffer);
        let far = Arc::clone(&queue);
        let receiver = thread::spawn(move || {
            take(&far, &mut 0, |item| {
                item.read();
                assert_eq!(item.number, 1);
            });
        });
        queue.recall(Item::end_lease);
        buffer.reuse();
        receiver.join().unwrap();
    });
}

#[test]
fn two_hcas_that_fail_while_each_receives_from_the_other_do_not_wait_for_ever() {
    let mut model = loom::model::Builder::new();
    // Both sides spin, so all orders would take long. A deadlock needs only two preemptions.
    model.preemption_bound = Some(4);
    model.check(|| {
        let sides = [(); 2].map(|()| (Arc::new(Queue::<Item, 1>::new()), Arc::<Buffer>::default()));
        sides.iter().for_each(|(queue, buffer)| lend(queue, &mut 0, 1, buffer));
        let side = |own: usize| {
            let ((sent, buffer), (received, _)) = (sides[own].clone(), sides[1 - own].clone());
            move || {
                take(&received, &mut 0, |item| {
                    item.read();
                    received.stop_reading();
                    sent.recall(Item::end_lease);
                    buffer.reuse();
                });
            }
        };
        let other = thread::spawn(side(1));
        side(0)();
        other.join().unwrap();
    });
}
