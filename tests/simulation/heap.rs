//! Registered memory, beside a copy of what each byte of it should be.
//!
//! Every byte is random, and is overwritten as soon as it is software's again. So a repeated write,
//! a late read and a stray access all show.

use std::collections::BTreeMap;

use fastrand::Rng;
use vhca_abi::{memory::Access, wqe::Sge};
use vhca_sim::{Context, Mr, Sim};

use crate::{kernel::Kernel, random::Draw};

const MR_BYTES: usize = 48 * 1024;
/// The places that are tried before another MR is registered.
const TRIES: usize = 12;

/// Part of an MR.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    mr: usize,
    offset: usize,
    pub length: usize,
}

impl Span {
    pub fn part(self, offset: usize, length: usize) -> Self {
        Self { offset: self.offset + offset, length, ..self }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.mr == other.mr && self.offset < other.end() && other.offset < self.end()
    }

    fn end(self) -> usize {
        self.offset + self.length
    }
}

struct Tracked {
    owner: Context,
    mr: Mr,
    expected: Vec<u8>,
    /// The start and the end of each span in use.
    taken: BTreeMap<usize, usize>,
}

pub struct Heap {
    mrs: Vec<Tracked>,
    pub kernel: Kernel,
    has_odp: bool,
    rng: Rng,
}

impl Heap {
    pub fn new(mut rng: Rng, has_odp: bool) -> Self {
        Self { mrs: Vec::new(), kernel: Kernel::new(rng.fork()), has_odp, rng }
    }

    /// A free span at a random address that is a multiple of `alignment`.
    pub fn take(&mut self, sim: &mut Sim, owner: &Context, length: usize, alignment: u64) -> Span {
        // An empty span takes a byte too, so that each has a start of its own.
        let room = length.max(1);
        loop {
            let owned: Vec<_> =
                (0..self.mrs.len()).filter(|&index| self.mrs[index].owner == *owner).collect();
            for _ in 0..if owned.is_empty() { 0 } else { TRIES } {
                let mr = self.rng.pick(&owned);
                let tracked = &mut self.mrs[mr];
                let start = self.rng.u64(..=tracked.expected.len().saturating_sub(room) as u64);
                let base = tracked.mr.address;
                let offset = ((base + start).next_multiple_of(alignment) - base) as usize;
                let before = tracked.taken.range(..offset + room).next_back();
                if offset + room <= tracked.expected.len()
                    && before.is_none_or(|(_, &end)| end <= offset)
                {
                    tracked.taken.insert(offset, offset + room);
                    let span = Span { mr, offset, length };
                    self.check(&[span]);
                    return span;
                }
            }
            self.register(sim, owner, MR_BYTES.max(room + room / 4));
        }
    }

    /// A list of `length` bytes in up to `entries` spans, some of which may be empty.
    pub fn take_list(
        &mut self,
        sim: &mut Sim,
        owner: &Context,
        length: usize,
        entries: u32,
    ) -> Vec<Span> {
        let entries = self.rng.u32(u32::from(length > 0)..=entries);
        let mut ends: Vec<_> = (1..entries).map(|_| self.rng.usize(..=length)).collect();
        ends.extend((entries > 0).then_some(length));
        ends.sort_unstable();
        let mut start = 0;
        let lengths = ends.into_iter().map(|end| end - std::mem::replace(&mut start, end));
        lengths.map(|length| self.take(sim, owner, length, 1)).collect()
    }

    pub fn sge(&self, span: Span) -> Sge {
        self.mrs[span.mr].mr.sge(span.offset, span.length)
    }

    pub fn sges(&self, list: &[Span]) -> Vec<Sge> {
        list.iter().map(|&span| self.sge(span)).collect()
    }

    /// What is in memory.
    pub fn actual(&self, list: &[Span]) -> Vec<u8> {
        let read = |span: &Span| self.mrs[span.mr].mr.memory.read(span.offset, span.length);
        list.iter().map(read).collect::<Vec<_>>().concat()
    }

    /// What should be there.
    pub fn expected(&self, list: &[Span]) -> Vec<u8> {
        let part = |span: &Span| &self.mrs[span.mr].expected[span.offset..span.end()];
        list.iter().map(part).collect::<Vec<_>>().concat()
    }

    /// Notes that the device is to put `bytes` at the start of the list.
    pub fn expect(&mut self, list: &[Span], mut bytes: &[u8]) {
        for span in list {
            let part = bytes.split_off(..span.length.min(bytes.len())).unwrap();
            self.mrs[span.mr].expected[span.offset..][..part.len()].copy_from_slice(part);
        }
    }

    /// Puts `bytes` at the start of a span, as software.
    pub fn write(&mut self, span: Span, bytes: &[u8]) {
        self.mrs[span.mr].mr.memory.write(span.offset, bytes);
        self.expect(&[span], bytes);
    }

    /// Accepts each byte of the list that one of `messages` has in the same place.
    pub fn tolerate(&mut self, list: &[Span], messages: &[&[u8]]) {
        let (actual, mut expected) = (self.actual(list), self.expected(list));
        if actual == expected {
            return;
        }
        for (place, (byte, expected)) in actual.iter().zip(&mut expected).enumerate() {
            if byte != expected && messages.iter().any(|message| message.get(place) == Some(byte)) {
                *expected = *byte;
            }
        }
        self.expect(list, &expected);
    }

    #[track_caller]
    pub fn check(&self, list: &[Span]) {
        let (actual, expected) = (self.actual(list), self.expected(list));
        if actual != expected {
            let wrong: Vec<_> =
                (0..actual.len()).filter(|&at| actual[at] != expected[at]).collect();
            panic!("{} bytes are wrong, from byte {} of {list:?}", wrong.len(), wrong[0]);
        }
    }

    #[track_caller]
    pub fn check_and_overwrite(&mut self, list: &[Span]) {
        self.check(list);
        for &span in list {
            let bytes = self.rng.bytes(span.length);
            self.write(span, &bytes);
        }
    }

    #[track_caller]
    pub fn recycle(&mut self, list: &[Span]) {
        self.check_and_overwrite(list);
        for span in list {
            self.mrs[span.mr].taken.remove(&span.offset).unwrap();
        }
    }

    pub fn check_every_mr(&self) {
        for (mr, tracked) in self.mrs.iter().enumerate() {
            self.check(&[Span { mr, offset: 0, length: tracked.expected.len() }]);
        }
    }

    fn register(&mut self, sim: &mut Sim, owner: &Context, length: usize) {
        let offset = self.rng.usize(..4096);
        let mr = if self.has_odp && !self.rng.one_in(4) {
            let odp = sim.register_odp(owner, length, offset, Access::ALL).unwrap();
            self.kernel.mrs.push((owner.node, odp.clone()));
            odp.mr
        } else {
            sim.register(owner, length, offset, Access::ALL).unwrap()
        };
        let expected = self.rng.bytes(length);
        mr.memory.write(0, &expected);
        self.mrs.push(Tracked { owner: owner.clone(), mr, expected, taken: BTreeMap::new() });
    }
}
