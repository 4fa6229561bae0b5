//! A server that hands out rising numbers. The clients check that they rise, and that none repeats.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    rc::Rc,
};

use vhca_abi::{
    qp::Transport,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_profile::Profile;
use vhca_sim::{Mr, Qp};

use super::{
    CORES, Experiment, Outcome, REQUESTS, Settings, Sweep,
    rpc::{self, Caller, Design, Service},
};
use crate::{
    Error,
    model::{ADD_ONE, Card, Core, Data, Duty, Model},
};

/// The atomics that a client has in progress.
const WINDOW: u64 = 16;

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "sequencer",
    summary: "A server of rising numbers, by atomics and then by RPCs with one optimisation after another",
    settings: &[CORES, rpc::BATCH],
    sweeps: |profile| vec![Sweep::of_cores(profile, &[("batch", rpc::USUAL_BATCH)])],
    run,
};

fn run(profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
    let plain = Design { variant: "plain", batch: 1, qps: 1, is_header_only: false };
    let batched = Design { variant: "batched", batch: settings.get("batch") as usize, ..plain };
    let multi_queue = Design { variant: "multi-queue", qps: 3, ..batched };
    let header_only = Design { variant: "header-only", is_header_only: true, ..multi_queue };
    let calls = [plain, batched, multi_queue, header_only].map(|design| {
        let counter = Counter::default();
        let checker = Checker::default();
        rpc::measure(profile, design, settings, || counter.clone(), |_| checker.clone())
    });
    profile.limits.atomics.then(|| by_atomics(profile)).into_iter().chain(calls).collect()
}

/// The next number, which all cores share.
#[derive(Clone, Default)]
struct Counter(Rc<Cell<u64>>);

impl Service for Counter {
    /// A core takes the numbers of a whole batch with one atomic of the CPU's.
    fn begin(&mut self, core: &mut Core) {
        core.touch(1);
    }

    fn answer(&mut self, _: &mut Core, _: &[u8]) -> Vec<u8> {
        self.0.replace(self.0.get() + 1).to_le_bytes().into()
    }
}

#[derive(Clone, Default)]
struct Checker {
    /// What any client has had.
    seen: Rc<RefCell<HashSet<u64>>>,
    last: Option<u64>,
}

impl Caller for Checker {
    fn request(&mut self) -> Vec<u8> {
        vec![1; size_of::<u64>()]
    }

    /// An immediate holds the low half of a number, and no run is long enough to have a high one.
    fn check(&mut self, answer: &[u8]) -> Result<(), Error> {
        let number = answer.iter().rfold(0, |number, &byte| (number << 8) | u64::from(byte));
        let rises = self.last.replace(number).is_none_or(|last| last < number);
        if rises && self.seen.borrow_mut().insert(number) {
            Ok(())
        } else {
            Err(Error::WrongAnswer("the sequencer's numbers are not unique and rising"))
        }
    }
}

fn by_atomics(profile: &Profile) -> Result<Outcome, Error> {
    let mut model = Model::new(&[Card::real(profile), Card::ideal(profile)])?;
    let counter = model.mr(0, size_of::<u64>())?.sge(0, 0);
    let checker = Checker::default();
    let mut server = model.core(0, 1, Duty::Unseen)?;
    for _ in 0..rpc::CLIENTS {
        let mut core = model.core(1, WINDOW as u32, Duty::Polls)?;
        let capacity = QpCapacity { send_wqes: WINDOW as u32, ..QpCapacity::default() };
        let near = model.qp(Transport::RC, capacity, &mut core)?;
        let far = model.qp(Transport::RC, QpCapacity::default(), &mut server)?;
        model.pair(&near, &far)?;
        let results = model.mr(1, WINDOW as usize * size_of::<u64>())?;
        model.spawn(fetch_and_add(core, near, counter, results, checker.clone()));
    }
    Ok(Outcome::rate(profile, &model.steady(1, REQUESTS / 3)?, &[1]).named("atomic"))
}

async fn fetch_and_add(
    mut core: Core,
    mut qp: Qp,
    counter: Sge,
    results: Mr,
    mut checker: Checker,
) -> Result<(), Error> {
    let mut free: Vec<_> = (0..WINDOW).map(|slot| 8 * slot).collect();
    loop {
        for offset in free.drain(..) {
            let request = SendRequest {
                id: offset,
                flags: SendFlags::SIGNALLED,
                segment: ADD_ONE,
                ..SendRequest::new(SendOpcode::FETCH_ADD, counter.key, counter.address)
            };
            core.post(&mut qp.send, &request, Data::At(results.sge(offset as usize, 8)))?;
            core.ring(&mut qp.send).await?;
        }
        for _ in 0..core.notice().await.completions {
            let offset = core.completion()?.id;
            checker.check(&results.memory.read(offset as usize, 8))?;
            free.push(offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_falls_or_that_another_client_has_had_is_caught() {
        let mut first = Checker::default();
        let mut second = first.clone();
        assert!(first.check(&[0, 1]).is_ok() && first.check(&[255]).is_err());
        assert!(second.check(&[7]).is_ok() && second.check(&[0, 1]).is_err());
    }
}
