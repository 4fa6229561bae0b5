//! The doorbell pages: which are open, which are polled, and when they park.

use std::{
    cell::Cell,
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use vhca_abi::{
    command::Status,
    doorbell::{
        Doorbell, INLINE_WORD, NUMBER_WORD, PageState, RING_ENTRIES, STATE_WORD, TAKEN_WORD,
    },
    ids::{DmaAddress, UarIndex},
    limits::PAGE_BYTES,
    pci::UARS,
    ring::{DoorbellReader, WORD_BYTES, Words},
};
use vhca_faults::Purpose;
use vm_memory::{VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use crate::{bus::word_at, env::Env, fatal::Fatal, observe::event::Event, time::Time};

/// How long a page is polled after its last doorbell. It is well above the time for which a host
/// deschedules a busy vCPU, so that a busy program does not pay for wakes.
const PARK_AFTER: Duration = Duration::from_millis(50);

struct Page {
    reader: DoorbellReader,
    status: DmaAddress,
    /// The queues that it rings for.
    queues: u32,
    /// When it last rang, unless it is parked.
    active_at: Option<Time>,
}

pub(crate) struct Uars {
    pages: Vec<Option<Page>>,
    polled: Vec<UarIndex>,
}

/// The WQE that may have come with a doorbell.
pub(crate) struct BlueFlameSlot<'a> {
    reader: &'a DoorbellReader,
    page: &'a UarMemory<'a>,
}

impl BlueFlameSlot<'_> {
    /// Fills `wqe`. False means that software had already overwritten the slot.
    #[inline]
    pub(crate) fn read(&self, wqe: &mut [u8]) -> bool {
        self.reader.read_blueflame(self.page, wqe)
    }
}

impl Uars {
    pub(crate) fn new() -> Self {
        Self { pages: (0..UARS).map(|_| None).collect(), polled: Vec::new() }
    }

    /// Opens a page. The inner error is the command's status.
    pub(crate) fn open(
        &mut self,
        env: &Env,
        number: UarIndex,
        status: DmaAddress,
        max_inline: u32,
    ) -> Result<Result<(), Status>, Fatal> {
        let place = match self.pages.get_mut(number.0 as usize) {
            Some(Some(_)) => return Ok(Err(Status::EXISTS)),
            Some(place) if status.0.is_multiple_of(PAGE_BYTES as u64) => place,
            _ => return Ok(Err(Status::BAD_PARAMETER)),
        };
        let page = UarMemory::new(env, number);
        (0..PAGE_BYTES / WORD_BYTES).for_each(|word| page.store(word, 0));
        write_status(env, status, TAKEN_WORD, 0)?;
        write_status(env, status, NUMBER_WORD, number.0.into())?;
        write_status(env, status, INLINE_WORD, max_inline.into())?;
        write_status(env, status, STATE_WORD, PageState::PARKED.0)?;
        *place =
            Some(Page { reader: DoorbellReader::default(), status, queues: 0, active_at: None });
        Ok(Ok(()))
    }

    /// Closes a page. The inner error is the command's status.
    pub(crate) fn close(
        &mut self,
        env: &Env,
        number: UarIndex,
    ) -> Result<Result<(), Status>, Fatal> {
        let status = match self.page(number) {
            None => return Ok(Err(Status::NO_SUCH_OBJECT)),
            Some(page) if page.queues > 0 => return Ok(Err(Status::IN_USE)),
            Some(page) => page.status,
        };
        self.pages[number.0 as usize] = None;
        self.polled.retain(|&polled| polled != number);
        write_status(env, status, STATE_WORD, PageState::DEAD.0).map(Ok)
    }

    pub(crate) fn is_open(&mut self, number: UarIndex) -> bool {
        self.page(number).is_some()
    }

    pub(crate) fn count_queues(&mut self, number: UarIndex, change: i32) {
        if let Some(page) = self.page(number) {
            page.queues = page.queues.saturating_add_signed(change);
        }
    }

    /// Starts polling a page. Any process can ask this for any page, which harms none.
    pub(crate) fn wake(&mut self, env: &Env, now: Time, number: UarIndex) -> Result<(), Fatal> {
        let Some(page) = self.page(number) else {
            env.emit(Event::BadRegisterAccess);
            return Ok(());
        };
        if page.active_at.replace(now).is_none() {
            write_status(env, page.status, STATE_WORD, PageState::POLLED.0)?;
            self.polled.push(number);
        }
        Ok(())
    }

    pub(crate) fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    #[inline]
    pub(crate) fn has_doorbell(&self, env: &Env) -> bool {
        self.polled.iter().any(|&number| {
            let page = self.pages.get(number.0 as usize).and_then(Option::as_ref);
            page.is_some_and(|page| page.reader.peek(&UarMemory::new(env, number)).is_some())
        })
    }

    /// Hands `take` every doorbell that has rung, up to a ring's worth for each page. Returns
    /// whether there were any.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        env: &Env,
        now: Time,
        mut take: impl FnMut(UarIndex, Doorbell, BlueFlameSlot<'_>) -> Result<(), Fatal>,
    ) -> Result<bool, Fatal> {
        let (mut any, mut position) = (false, 0);
        while let Some(&number) = self.polled.get(position)
            && let Some(page) = self.page(number)
        {
            let memory = UarMemory::new(env, number);
            let status = StatusPage { env, address: page.status, fatal: Cell::new(None) };
            for _ in 0..RING_ENTRIES {
                let Some(doorbell) = page.reader.pop(&memory, &status) else { break };
                (any, page.active_at) = (true, Some(now));
                take(number, doorbell, BlueFlameSlot { reader: &page.reader, page: &memory })?;
            }
            let idle = page.active_at.is_some_and(|active| now >= active + PARK_AFTER);
            if idle && page.reader.park(&memory, &status) {
                env.emit(Event::UarParked);
                page.active_at = None;
                self.polled.swap_remove(position);
            } else {
                position += 1;
            }
            status.fatal.get().map_or(Ok(()), Err)?;
        }
        Ok(any)
    }

    /// Tells every process that the device is dead, as far as their status pages can be reached.
    pub(crate) fn announce_failure(&self, env: &Env) {
        for page in self.pages.iter().flatten() {
            write_status(env, page.status, STATE_WORD, PageState::DEAD.0).ok();
        }
    }

    fn page(&mut self, number: UarIndex) -> Option<&mut Page> {
        self.pages.get_mut(number.0 as usize)?.as_mut()
    }
}

fn write_status(env: &Env, status: DmaAddress, word: usize, value: u64) -> Result<(), Fatal> {
    env.publish(Purpose::Record, status.plus((word * WORD_BYTES) as u64), value.as_bytes())
}

/// A page of the doorbell BAR. It is the device's own memory, so using it is no DMA.
struct UarMemory<'a> {
    bar: VolatileSlice<'a>,
    first_word: usize,
}

impl<'a> UarMemory<'a> {
    #[inline]
    fn new(env: &'a Env, number: UarIndex) -> Self {
        Self {
            bar: env.bus.bar.as_volatile_slice(),
            first_word: number.0 as usize * PAGE_BYTES / WORD_BYTES,
        }
    }
}

impl Words for UarMemory<'_> {
    #[inline]
    fn load(&self, index: usize) -> u64 {
        word_at(&self.bar, self.first_word + index).map_or(0, |word| word.load(Ordering::Acquire))
    }

    fn store(&self, index: usize, value: u64) {
        if let Some(word) = word_at(&self.bar, self.first_word + index) {
            word.store(value, Ordering::Release);
        }
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

/// A status page, reached by DMA. It keeps a failure for its owner to collect.
struct StatusPage<'a> {
    env: &'a Env,
    address: DmaAddress,
    fatal: Cell<Option<Fatal>>,
}

impl Words for StatusPage<'_> {
    fn load(&self, index: usize) -> u64 {
        let word =
            self.env.read_value(Purpose::Record, self.address.plus((index * WORD_BYTES) as u64));
        word.map_err(|fatal| self.fatal.set(Some(fatal))).unwrap_or(0)
    }

    fn store(&self, index: usize, value: u64) {
        if let Err(fatal) = write_status(self.env, self.address, index, value) {
            self.fatal.set(Some(fatal));
        }
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}
