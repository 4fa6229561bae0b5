//! A table of contexts in ICM, behind a write-back cache.

use vhca_abi::{
    command::{Status, TableInfo},
    ids::DmaAddress,
    limits::{ICM_CHUNK_BYTES, PAGE_BYTES},
};
use vhca_faults::Purpose;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::directory::{Directory, Lookup};
use crate::{
    env::Env,
    fatal::{CommandError, Fatal},
    observe::{Cache, Event},
};

/// The device's state for one object. A context of all zeroes means that there is no object.
pub trait IcmContext: FromBytes + IntoBytes + Immutable + Copy {
    /// The size of the table.
    const ENTRIES: u32;
    /// The cache that the counters know the table by.
    const CACHE: Cache;

    /// Returns whether the entry holds an object.
    fn exists(&self) -> bool;

    /// Whether the fields that size shifts and loops are in range. The guest can write to ICM,
    /// so the others may hold anything.
    fn is_sane(&self) -> bool;
}

#[derive(Clone, Copy)]
struct Chunk {
    address: DmaAddress,
    objects: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Cached<T> {
    dirty: bool,
    context: T,
}

/// The contexts of one kind of object, by its number.
pub struct IcmTable<T> {
    chunks: Vec<Option<Chunk>>,
    directory: Directory<u64>,
    cached: Vec<Cached<T>>,
}

impl<T: IcmContext> IcmTable<T> {
    const PER_CHUNK: u32 = (ICM_CHUNK_BYTES / size_of::<T>()) as u32;
    pub(crate) const INFO: TableInfo =
        TableInfo { entries: T::ENTRIES, entries_per_chunk: Self::PER_CHUNK };

    pub(crate) fn new(entries: usize) -> Self {
        let entries = entries.max(1);
        Self {
            chunks: vec![None; T::ENTRIES.div_ceil(Self::PER_CHUNK) as usize],
            directory: Directory::new(entries),
            cached: vec![Cached { dirty: false, context: T::new_zeroed() }; entries],
        }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, env: &Env, number: u32) -> Result<Option<&T>, Fatal> {
        Ok(self.entry(env, number)?.map(|entry| &entry.context).filter(|context| context.exists()))
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, env: &Env, number: u32) -> Result<Option<&mut T>, Fatal> {
        let Some(entry) = self.entry(env, number)?.filter(|entry| entry.context.exists()) else {
            return Ok(None);
        };
        entry.dirty = true;
        Ok(Some(&mut entry.context))
    }

    /// An object's context, for an observer: the cache does not change, and nothing is counted.
    pub fn peek(&self, env: &Env, number: u32) -> Option<T> {
        let address = self.address(number)?;
        let cached = self
            .directory
            .find(number as usize, number.into())
            .map(|slot| self.cached[slot].context);
        cached
            .or_else(|| env.bus.memory.peek(address))
            .filter(|context| context.exists() && context.is_sane())
    }

    /// Returns every object's context with its number, for an observer.
    pub fn peek_all(&self, env: &Env) -> impl Iterator<Item = (u32, T)> {
        let mapped = (0..).zip(&self.chunks).filter(|(_, chunk)| chunk.is_some());
        let numbers =
            mapped.flat_map(|(chunk, _)| chunk * Self::PER_CHUNK..(chunk + 1) * Self::PER_CHUNK);
        numbers.filter_map(|number| Some((number, self.peek(env, number)?)))
    }

    /// Adds an object.
    pub(crate) fn insert(
        &mut self,
        env: &Env,
        number: u32,
        context: T,
    ) -> Result<(), CommandError> {
        if number >= T::ENTRIES {
            return Err(Status::BAD_PARAMETER.into());
        }
        let Some(entry) = self.entry(env, number)? else {
            return Err(Status::NO_CHUNK.into());
        };
        if entry.context.exists() {
            return Err(Status::EXISTS.into());
        }
        *entry = Cached { dirty: true, context };
        self.count_objects(number, 1);
        Ok(())
    }

    /// Removes an object that exists.
    pub(crate) fn remove(&mut self, env: &Env, number: u32) -> Result<(), Fatal> {
        self.directory.remove(number as usize, number.into());
        self.count_objects(number, -1);
        write_context(env, self.address(number).ok_or(Fatal::Icm)?, T::new_zeroed().as_bytes())
    }

    pub(crate) fn map_chunk(&mut self, chunk: u32, address: DmaAddress) -> Result<(), Status> {
        match self.chunks.get_mut(chunk as usize) {
            Some(Some(_)) => Err(Status::EXISTS),
            Some(place) if address.0.is_multiple_of(PAGE_BYTES as u64) => {
                *place = Some(Chunk { address, objects: 0 });
                Ok(())
            }
            _ => Err(Status::BAD_PARAMETER),
        }
    }

    pub(crate) fn unmap_chunk(&mut self, chunk: u32) -> Result<(), Status> {
        let place = self.chunks.get_mut(chunk as usize).ok_or(Status::BAD_PARAMETER)?;
        if place.ok_or(Status::NO_SUCH_OBJECT)?.objects > 0 {
            return Err(Status::IN_USE);
        }
        *place = None;
        for number in chunk * Self::PER_CHUNK..(chunk + 1) * Self::PER_CHUNK {
            self.directory.remove(number as usize, number.into());
        }
        Ok(())
    }

    /// Returns the cache entry that holds `number`, unless no ICM chunk is mapped for it.
    #[inline(always)]
    fn entry(&mut self, env: &Env, number: u32) -> Result<Option<&mut Cached<T>>, Fatal> {
        let slot = match self.directory.recent(number.into(), env, T::CACHE) {
            None => self.search(env, number)?,
            recent => recent,
        };
        Ok(slot.map(|slot| &mut self.cached[slot]))
    }

    #[inline(never)]
    fn search(&mut self, env: &Env, number: u32) -> Result<Option<usize>, Fatal> {
        let Some(address) = self.address(number) else {
            return Ok(None);
        };
        match self.directory.lookup(number as usize, number.into(), env, T::CACHE) {
            Lookup::Hit(slot) => Ok(Some(slot)),
            Lookup::Miss { slot, evicted } => {
                self.replace(env, slot, evicted, address).map(|()| Some(slot))
            }
        }
    }

    #[cold]
    fn replace(
        &mut self,
        env: &Env,
        slot: usize,
        evicted: Option<u64>,
        address: DmaAddress,
    ) -> Result<(), Fatal> {
        let Cached { dirty, context } = &mut self.cached[slot];
        if std::mem::take(dirty)
            && let Some(home) =
                evicted.and_then(|number| Self::address_in(&self.chunks, number as u32))
        {
            write_context(env, home, context.as_bytes())?;
        }
        env.emit(Event::IcmRead { address, bytes: size_of::<T>() });
        env.read(Purpose::Context, address, context.as_mut_bytes())?;
        if context.exists() && !context.is_sane() { Err(Fatal::Icm) } else { Ok(()) }
    }

    #[inline]
    fn address(&self, number: u32) -> Option<DmaAddress> {
        Self::address_in(&self.chunks, number)
    }

    #[inline]
    fn address_in(chunks: &[Option<Chunk>], number: u32) -> Option<DmaAddress> {
        let chunk = chunks.get((number / Self::PER_CHUNK) as usize)?.as_ref()?;
        Some(chunk.address.plus(u64::from(number % Self::PER_CHUNK) * size_of::<T>() as u64))
    }

    fn count_objects(&mut self, number: u32, change: i32) {
        if let Some(Some(chunk)) = self.chunks.get_mut((number / Self::PER_CHUNK) as usize) {
            chunk.objects = chunk.objects.saturating_add_signed(change);
        }
    }
}

fn write_context(env: &Env, address: DmaAddress, bytes: &[u8]) -> Result<(), Fatal> {
    env.emit(Event::IcmWrite { address, context: bytes });
    env.write(Purpose::Context, address, bytes)
}
