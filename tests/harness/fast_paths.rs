//! The fast paths that skip a check or merge copies change no outcome, and no counter.

use vhca_abi::{
    cqe::CqeStatus as S,
    ids::Mkey,
    memory::Access,
    wqe::{SendOpcode as Op, Sge},
};
use vhca_hca::Event;

use crate::pair::*;

/// Posts a WRITE for each pair of a source and a target, with one doorbell.
fn write_batch(pair: &mut Pair, writes: &[(Sge, Sge)]) -> Vec<S> {
    for &(source, target) in writes {
        pair.a.qp.send.post(&request(0, Op::WRITE, target), &[source]).unwrap();
    }
    pair.sim.ring(&mut pair.a.qp).unwrap();
    pair.settle().into_iter().map(|outcome| outcome.1).collect()
}

#[test]
fn a_page_that_was_just_used_admits_nothing_beyond_its_mr_or_its_key() {
    let changes: [fn(Sge) -> Sge; 4] = [
        |good| Sge { address: good.address + 85, ..good },
        |good| Sge { address: good.address - 9, ..good },
        |good| Sge { address: good.address.wrapping_add(1 << 63), ..good },
        |good| Sge { key: Mkey(good.key.0 ^ 1), ..good },
    ];
    for (change, is_local) in changes.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let mut pair = Pair::new();
        let [source, target] = [&pair.a, &pair.b]
            .map(|end| pair.sim.register(&end.context, 100, 1000, Access::ALL).unwrap());
        let good = (source.sge(8, 8), target.sge(8, 8));
        let last = (source.sge(92, 8), target.sge(92, 8));
        let bad = if is_local { (change(good.0), good.1) } else { (good.0, change(good.1)) };
        let failure = if is_local { S::LOCAL_PROTECTION } else { S::REMOTE_ACCESS };
        assert_eq!(write_batch(&mut pair, &[good, last, bad]), [OK, OK, failure]);
    }
}

#[test]
fn small_writes_in_and_across_pages_land_and_are_counted_one_by_one() {
    let mut pair = Pair::new();
    pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
    let places = (0..40).map(|index| 3000 + 50 * index);
    let writes: Vec<_> =
        places.map(|at| (pair.a.mr.sge(at, 50), pair.b.mr.sge(at + 7, 50))).collect();
    let lookups = |pair: &mut Pair| {
        let caches = &pair.sim.counters(1).caches;
        [&caches.key, &caches.translation].map(|cache| cache.hits.get() + cache.misses.get())
    };
    let before = lookups(&mut pair);
    assert_eq!(write_batch(&mut pair, &writes), [OK; 40]);
    assert!(pair.b.mr.memory.read(3007, 2000) == pair.a.mr.memory.read(3000, 2000));
    // One WRITE crosses a page.
    assert_eq!(lookups(&mut pair), before.map(|count| count + 41));
}

#[test]
fn contiguous_pages_get_the_bytes_and_the_counters_that_single_copies_give() {
    const LENGTH: usize = 100_000;
    for (opcode, from, to) in [(Op::WRITE, 0, 0), (Op::WRITE, 5, 3001), (Op::READ, 4090, 64)] {
        let [merged, single] = [false, true].map(|is_watched| {
            let mut pair = Pair::new();
            if is_watched {
                // An observer of every DMA turns the fast paths off.
                pair.sim.fabric.envs().iter_mut().for_each(|env| env.attach(|_: Event<'_>| {}));
            }
            for end in [&mut pair.a, &mut pair.b] {
                end.mr = pair.sim.register_contiguous(&end.context, MR_BYTES).unwrap();
            }
            let (source, target, local, remote) = match opcode {
                Op::READ => (pair.b.mr.clone(), pair.a.mr.clone(), to, from),
                _ => (pair.a.mr.clone(), pair.b.mr.clone(), from, to),
            };
            source.memory.write(0, &pattern(1, MR_BYTES));
            let work = request(1, opcode, pair.b.mr.sge(remote, LENGTH));
            pair.post_list(work, &[pair.a.mr.sge(local, LENGTH)]);
            assert_eq!(pair.settle(), [(1, OK)]);
            let mut expected = vec![0; MR_BYTES];
            expected[to..to + LENGTH].copy_from_slice(&source.memory.read(from, LENGTH));
            assert!(target.memory.read(0, MR_BYTES) == expected);
            serde_json::to_value(pair.sim.fabric.stats()).unwrap()
        });
        assert_eq!(merged, single);
    }
}
