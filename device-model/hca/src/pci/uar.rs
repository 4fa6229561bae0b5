//! The UARs: which are open, which are polled, and when they are parked.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering, fence},
    time::Duration,
};

use vhca_abi::{
    annotation::Diagnostics,
    command::Status,
    doorbell::{
        ANNOTATED_WORD, BEHAVIOUR_WORD, COUNT_MASK, DIAGNOSTICS_WORD, Doorbell, INLINE_WORD,
        NUMBER_WORD, PageState, QUEUE_WQES_WORD, RING_ENTRIES, SEED_WORD, STATE_WORD, TAKEN_WORD,
    },
    ids::{DmaAddress, UarIndex},
    limits::PAGE_BYTES,
    pci::UARS,
    ring::{DoorbellReader, WORD_BYTES, Words},
};
use vhca_faults::Purpose;
use vm_memory::{VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use crate::{
    bus::{Direction, word_at},
    config::Limits,
    env::Env,
    fatal::{CommandError, Fatal},
    observe::{Event, Object, StrictRule},
    time::Time,
};

/// How long a UAR is polled after its last doorbell. This is well above the time for which a host
/// deschedules a busy vCPU, so that a busy program does not pay for wakes.
const PARK_AFTER: Duration = Duration::from_millis(50);
/// Software may be between a doorbell and its wake, or between two stores, for less than this.
const STUCK_AFTER: Duration = Duration::from_millis(300);

struct Uar {
    reader: DoorbellReader,
    status: DmaAddress,
    /// The queues that the UAR rings for.
    queues: u32,
    /// When the UAR last rang, unless it is parked.
    active_at: Option<Time>,
    /// Whether the software that woke the UAR kicks the device when that is napping.
    kicks: bool,
    /// The count of annotations that have been acknowledged.
    annotated: u32,
    /// A doorbell that the device cannot take, as [`Uars::audit`] has last seen it.
    stuck: Option<StuckDoorbell>,
}

#[derive(Clone, Copy)]
struct StuckDoorbell {
    /// The count of doorbells that had been taken.
    count: u32,
    since: Time,
    is_reported: bool,
}

pub(crate) struct Uars {
    uars: Vec<Option<Uar>>,
    polled: Vec<UarIndex>,
}

/// The WQE that may have come with a doorbell.
pub(crate) struct BlueFlameSlot<'a> {
    reader: &'a DoorbellReader,
    uar: &'a UarMemory<'a>,
}

impl BlueFlameSlot<'_> {
    /// Fills `wqe`. False means that software had already overwritten the slot.
    #[inline]
    pub(crate) fn read(&self, wqe: &mut [u8]) -> bool {
        self.reader.read_blueflame(self.uar, wqe)
    }
}

impl Uars {
    pub(crate) fn new() -> Self {
        Self { uars: (0..UARS).map(|_| None).collect(), polled: Vec::new() }
    }

    pub(crate) fn open(
        &mut self,
        env: &Env,
        index: UarIndex,
        status: DmaAddress,
        limits: &Limits,
    ) -> Result<(), CommandError> {
        let place = match self.uars.get_mut(index.0 as usize) {
            Some(Some(_)) => return Err(Status::EXISTS.into()),
            Some(place) if status.0.is_multiple_of(PAGE_BYTES as u64) => place,
            _ => return Err(Status::BAD_PARAMETER.into()),
        };
        let uar = UarMemory::new(env, index);
        (0..PAGE_BYTES / WORD_BYTES).for_each(|word| uar.store(word, 0));
        write_status(env, status, TAKEN_WORD, 0)?;
        write_status(env, status, NUMBER_WORD, index.0.into())?;
        write_status(env, status, INLINE_WORD, limits.inline.into())?;
        write_status(env, status, QUEUE_WQES_WORD, limits.queue_wqes.into())?;
        write_status(env, status, BEHAVIOUR_WORD, limits.behaviour.0.into())?;
        if env.diagnostics != Diagnostics::NONE {
            write_status(env, status, DIAGNOSTICS_WORD, env.diagnostics.0)?;
            write_status(env, status, SEED_WORD, env.adversary.seed())?;
            write_status(env, status, ANNOTATED_WORD, 0)?;
        }
        write_status(env, status, STATE_WORD, PageState::PARKED.0)?;
        let reader = DoorbellReader::default();
        *place = Some(Uar {
            reader,
            status,
            queues: 0,
            active_at: None,
            kicks: false,
            annotated: 0,
            stuck: None,
        });
        Ok(())
    }

    pub(crate) fn close(&mut self, env: &Env, index: UarIndex) -> Result<(), CommandError> {
        let status = match self.uar(index) {
            None => return Err(Status::NO_SUCH_OBJECT.into()),
            Some(uar) if uar.queues > 0 => return Err(Status::IN_USE.into()),
            Some(uar) => uar.status,
        };
        self.uars[index.0 as usize] = None;
        self.polled.retain(|&polled| polled != index);
        Ok(write_status(env, status, STATE_WORD, PageState::DEAD.0)?)
    }

    pub(crate) fn is_open(&mut self, index: UarIndex) -> bool {
        self.uar(index).is_some()
    }

    pub(crate) fn count_queues(&mut self, index: UarIndex, change: i32) {
        if let Some(uar) = self.uar(index) {
            uar.queues = uar.queues.saturating_add_signed(change);
        }
    }

    /// Starts polling a UAR. Any process can ask this for any UAR. That costs polling, or with a false
    /// `kicks` makes the UAR's doorbells wait for the end of a nap.
    pub(crate) fn wake(
        &mut self,
        env: &Env,
        now: Time,
        index: UarIndex,
        kicks: bool,
    ) -> Result<(), Fatal> {
        let Some(uar) = self.uar(index) else {
            env.emit(Event::BadRegisterAccess);
            return Ok(());
        };
        if uar.active_at.replace(now).is_none() {
            uar.kicks = kicks;
            write_status(env, uar.status, STATE_WORD, PageState::POLLED.0)?;
            self.polled.push(index);
        }
        Ok(())
    }

    pub(crate) fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Returns whether the software of every polled UAR would kick a napping device.
    pub(crate) fn can_nap(&self, env: &Env) -> bool {
        self.polled_uars().all(|uar| uar.kicks && state_word(env, uar, |_| ()).is_some())
    }

    /// Marks the polled UARs as napping, or as polled again. A driver may have marked one as dead.
    pub(crate) fn set_napping(&self, env: &Env, is_napping: bool) {
        let states = [PageState::POLLED.0, PageState::NAPPING.0];
        let (from, to) = (states[usize::from(!is_napping)], states[usize::from(is_napping)]);
        for uar in self.polled_uars() {
            state_word(env, uar, |word| {
                _ = word.compare_exchange(from, to, Ordering::SeqCst, Ordering::Relaxed);
            });
        }
        fence(Ordering::SeqCst);
    }

    fn polled_uars(&self) -> impl Iterator<Item = &Uar> {
        self.polled.iter().filter_map(|index| self.uars.get(index.0 as usize)?.as_ref())
    }

    #[inline]
    pub(crate) fn has_doorbell(&self, env: &Env) -> bool {
        self.polled.iter().any(|&index| {
            let uar = self.uars.get(index.0 as usize).and_then(Option::as_ref);
            uar.is_some_and(|uar| uar.reader.peek(&UarMemory::new(env, index)).is_some())
        })
    }

    /// Hands `take` every doorbell that has rung, up to a ring's worth for each UAR. Returns
    /// whether there were any.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        env: &Env,
        now: Time,
        mut take: impl FnMut(UarIndex, Doorbell, BlueFlameSlot<'_>) -> Result<(), Fatal>,
    ) -> Result<bool, Fatal> {
        let mut any = false;
        let mut position = 0;
        while let Some(&index) = self.polled.get(position)
            && let Some(uar) = self.uar(index)
        {
            let memory = UarMemory::new(env, index);
            let status = StatusPage { env, address: uar.status, fatal: Cell::new(None) };
            for _ in 0..RING_ENTRIES {
                let Some(doorbell) = uar.reader.pop(&memory, &status) else { break };
                any = true;
                uar.active_at = Some(now);
                take(index, doorbell, BlueFlameSlot { reader: &uar.reader, uar: &memory })?;
            }
            let idle = uar.active_at.is_some_and(|active| now >= active + PARK_AFTER);
            if idle && uar.reader.park(&memory, &status) {
                env.emit(Event::UarParked);
                uar.active_at = None;
                self.polled.swap_remove(position);
            } else {
                position += 1;
            }
            status.fatal.get().map_or(Ok(()), Err)?;
        }
        Ok(any)
    }

    /// Tells a process that the device has acted on its first `count` annotations.
    pub(crate) fn acknowledge(
        &mut self,
        env: &Env,
        index: UarIndex,
        count: u32,
    ) -> Result<(), Fatal> {
        match self.uar(index) {
            Some(uar) if count.wrapping_sub(uar.annotated).cast_signed() > 0 => {
                uar.annotated = count;
                write_status(env, uar.status, ANNOTATED_WORD, count.into())
            }
            _ => Ok(()),
        }
    }

    /// Reports each doorbell that the device can never take, once two audits have seen it.
    pub(crate) fn audit(&mut self, env: &Env, now: Time) {
        for (index, uar) in (0..).map(UarIndex).zip(&mut self.uars) {
            let Some(uar) = uar else { continue };
            let Some((rule, text)) = uar.find_stuck(&UarMemory::new(env, index)) else {
                uar.stuck = None;
                continue;
            };
            let count = uar.reader.count();
            let new = StuckDoorbell { count, since: now, is_reported: false };
            let stuck = uar.stuck.insert(uar.stuck.filter(|it| it.count == count).unwrap_or(new));
            if now >= stuck.since + STUCK_AFTER && !std::mem::replace(&mut stuck.is_reported, true)
            {
                env.breach(rule, Object::Uar(index.0), &text);
            }
        }
    }

    /// Tells every process that the device is dead, as far as their status pages can be reached.
    pub(crate) fn announce_failure(&self, env: &Env) {
        for uar in self.uars.iter().flatten() {
            write_status(env, uar.status, STATE_WORD, PageState::DEAD.0).ok();
        }
    }

    fn uar(&mut self, index: UarIndex) -> Option<&mut Uar> {
        self.uars.get_mut(index.0 as usize)?.as_mut()
    }
}

impl Uar {
    fn find_stuck(&self, memory: &UarMemory<'_>) -> Option<(StrictRule, String)> {
        let count = self.reader.count();
        if self.reader.peek(memory).is_some() {
            let text = format!(
                "doorbell {count} has rung while the UAR is parked, and software has not written the UAR's number to WAKE"
            );
            return self.active_at.is_none().then_some((StrictRule::MissedWake, text));
        }
        let (entry, found) = self.reader.find_miscounted(memory)?;
        let text = format!(
            "entry {entry} of the ring has a doorbell with the count {found}, and the device waits for the count {} in entry {}",
            count & COUNT_MASK,
            count % RING_ENTRIES
        );
        Some((StrictRule::BadDoorbell, text))
    }
}

/// Hands `access` the state in a UAR's status page. A nap belongs to the host and not to the card, so
/// no counter, observer or fault rule sees this access.
fn state_word(env: &Env, uar: &Uar, access: impl FnOnce(&AtomicU64)) -> Option<()> {
    let page = env.bus.memory.piece(uar.status, PAGE_BYTES, Direction::Write)?;
    word_at(&page, STATE_WORD).map(access)
}

fn write_status(env: &Env, status: DmaAddress, word: usize, value: u64) -> Result<(), Fatal> {
    env.publish(Purpose::Record, status.plus((word * WORD_BYTES) as u64), value.as_bytes())
}

/// The page of one UAR. That is the device's own memory, so an access is no DMA.
struct UarMemory<'a> {
    bar: VolatileSlice<'a>,
    first_word: usize,
}

impl<'a> UarMemory<'a> {
    #[inline]
    fn new(env: &'a Env, index: UarIndex) -> Self {
        Self {
            bar: env.bus.bar.as_volatile_slice(),
            first_word: index.0 as usize * PAGE_BYTES / WORD_BYTES,
        }
    }
}

impl Words for UarMemory<'_> {
    #[inline]
    fn load(&self, word: usize) -> u64 {
        word_at(&self.bar, self.first_word + word)
            .map_or(0, |atomic| atomic.load(Ordering::Acquire))
    }

    fn store(&self, word: usize, value: u64) {
        if let Some(atomic) = word_at(&self.bar, self.first_word + word) {
            atomic.store(value, Ordering::Release);
        }
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

/// A UAR's status page, reached by DMA. [`Words`] cannot fail, so a fatal error is kept for later.
struct StatusPage<'a> {
    env: &'a Env,
    address: DmaAddress,
    fatal: Cell<Option<Fatal>>,
}

impl Words for StatusPage<'_> {
    fn load(&self, word: usize) -> u64 {
        let value =
            self.env.read_value(Purpose::Record, self.address.plus((word * WORD_BYTES) as u64));
        value.map_err(|fatal| self.fatal.set(Some(fatal))).unwrap_or(0)
    }

    fn store(&self, word: usize, value: u64) {
        if let Err(fatal) = write_status(self.env, self.address, word, value) {
            self.fatal.set(Some(fatal));
        }
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}
