//! HERD, a key-value store: keys of 16 bytes, values of 32, and 95% GETs. Each core has an index and
//! a log. The clients check that a GET returns what was last stored.

use std::collections::{HashMap, VecDeque};

use vhca_abi::limits::LINE_BYTES;
use vhca_profile::Profile;

use super::{
    CORES, Experiment, Outcome, Settings, Sweep,
    rpc::{self, Caller, Design, Service},
};
use crate::{Error, model::Core};

const KEY_BYTES: usize = 16;
const VALUE_BYTES: usize = 32;
const ENTRY_BYTES: usize = KEY_BYTES + VALUE_BYTES;
/// The byte after a request's key.
const GET: u8 = 1;
const PUT: u8 = 2;
const PUTS_IN_100: u8 = 5;
/// A client begins by storing each of its keys.
const KEYS: usize = 32;

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "herd",
    summary: "A key-value store, with and without batched answers",
    settings: &[CORES, rpc::BATCH],
    sweeps: |profile| vec![Sweep::of_cores(profile, &[("batch", rpc::USUAL_BATCH)])],
    run,
};

fn run(profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
    let plain = Design { variant: "plain", batch: 1, qps: 1, is_header_only: false };
    let batched = Design { variant: "batched", batch: settings.get("batch") as usize, ..plain };
    let measure = |design| rpc::measure(profile, design, settings, Store::default, User::new);
    [plain, batched].into_iter().map(measure).collect()
}

#[derive(Default)]
struct Store {
    /// Where each key's latest entry begins in the log.
    index: HashMap<Vec<u8>, usize>,
    log: Vec<u8>,
}

impl Service for Store {
    fn answer(&mut self, core: &mut Core, request: &[u8]) -> Vec<u8> {
        let key = &request[..KEY_BYTES];
        let operation = request[KEY_BYTES];
        if operation == PUT {
            self.index.insert(key.into(), self.log.len());
            self.log.extend([key, &request[KEY_BYTES + 1..][..VALUE_BYTES]].concat());
        }
        core.touch(1);
        let Some(&start) = self.index.get(key) else { return Vec::new() };
        core.touch((start % LINE_BYTES + ENTRY_BYTES).div_ceil(LINE_BYTES));
        if operation == PUT {
            Vec::new()
        } else {
            self.log[start + KEY_BYTES..][..VALUE_BYTES].into()
        }
    }
}

/// A client, which has keys of its own and so knows every answer.
struct User {
    number: usize,
    random: fastrand::Rng,
    values: Vec<Vec<u8>>,
    expected: VecDeque<Vec<u8>>,
}

impl User {
    fn new(number: usize) -> Self {
        let random = fastrand::Rng::with_seed(number as u64);
        Self { number, random, values: Vec::new(), expected: VecDeque::new() }
    }
}

impl Caller for User {
    fn request(&mut self) -> Vec<u8> {
        let is_new = self.values.len() < KEYS;
        let index = if is_new { self.values.len() } else { self.random.usize(..KEYS) };
        let mut request = [self.number as u64, index as u64].map(u64::to_le_bytes).concat();
        if is_new || self.random.u8(..100) < PUTS_IN_100 {
            self.values.resize(self.values.len().max(index + 1), vec![0; VALUE_BYTES]);
            self.random.fill(&mut self.values[index]);
            request.push(PUT);
            request.extend(&self.values[index]);
            self.expected.push_back(Vec::new());
        } else {
            request.push(GET);
            self.expected.push_back(self.values[index].clone());
        }
        request
    }

    fn check(&mut self, answer: &[u8]) -> Result<(), Error> {
        let is_right = self.expected.pop_front().is_some_and(|expected| expected == answer);
        is_right.then_some(()).ok_or(Error::WrongAnswer("HERD did not return what was stored"))
    }
}
