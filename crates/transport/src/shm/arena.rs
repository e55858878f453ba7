//! The shared file in which a process keeps its bell, its slots, and its communicators' boards and rings.
//!
//! Every peer process maps it once, whatever the number of communicators. It is sparse: only touched pages exist.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use rustix::mm::ProtFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti_sys::clock::Moment;
use tutti_sys::error::{Error, ErrorKind, Result};
use tutti_sys::limits::ARENA_BYTES;
use tutti_sys::mapping::Mapping;

use super::bell::Bell;
use super::homes::{self, Home, Leases, SPAN};
use super::slot::Claim;

/// The size of a slot. Two slots and the slices that they feed fit an L2 cache of 256 KiB.
pub const SLOT_BYTES: usize = 64 << 10;
/// The most in a slot whose bytes may also have to fit a network's packet.
pub const SHORT_SLOT_BYTES: usize = 32 << 10;
/// The slots that a process may touch for each rank that it hosts: 8 MiB.
pub const SLOTS_A_RANK: usize = 128;
const MAX_SLOTS: usize = 1024;
const SLOTS_A_SPAN: usize = SPAN / SLOT_BYTES;
const SLOTS_START: usize = size_of::<Header>().next_multiple_of(SPAN);
const RECORDS_START: usize = SLOTS_START + MAX_SLOTS * SLOT_BYTES;
const RECORD_ALIGN: usize = 128;

/// The version of what onlookers read: the header and the boards.
pub const LAYOUT: u32 = 3;
/// The size of a board.
pub const BOARD_BYTES: usize = 1024;

#[repr(C)]
pub struct Header {
    pub bell: Bell,
    /// The owner's id, which peers also try to read through the kernel.
    pub owner: AtomicU64,
    /// [`LAYOUT`], for onlookers, who may be of another version.
    pub layout: AtomicU32,
    /// How many boards there have been at once. They lie at the end of the arena, the first one last.
    boards: AtomicU32,
    /// The owner has called `exit` with success, so its end is no death.
    pub is_exiting: AtomicU32,
    /// Renewed while the owner waits in any communicator.
    pub waited: Moment,
    /// The owner has had several ranks of one communicator, so `waited` says nothing about any of them.
    pub has_several: AtomicU32,
    claims: [Claim; MAX_SLOTS],
}

/// A type that may lie in an arena.
///
/// # Safety
/// Every bit pattern must be valid, all its fields must allow shared mutation, and its alignment is at most 128.
pub unsafe trait Record {}

// SAFETY: an atomic integer.
unsafe impl Record for AtomicU32 {}
// SAFETY: atomics and cells of integers only.
unsafe impl<const CELLS: usize> Record for super::ring::Ring<CELLS> {}

/// A process's arena, this one's or a peer's.
pub struct Arena(Mapping);

impl Arena {
    pub fn map(file: impl AsFd) -> Result<Self> {
        Mapping::new(file, 0, ARENA_BYTES, ProtFlags::READ | ProtFlags::WRITE).map(Self)
    }

    /// For an onlooker, which must only load.
    pub fn map_to_read(file: impl AsFd) -> Result<Self> {
        Mapping::new(file, 0, ARENA_BYTES, ProtFlags::READ).map(Self)
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping starts on a page and is longer than a header, which holds only atomics.
        unsafe { &*self.0.start().cast() }
    }

    /// A slot's claim and its bytes.
    #[inline(always)]
    pub fn slot(&self, index: u16) -> (&Claim, *mut u8) {
        let index = usize::from(index) % MAX_SLOTS;
        (&self.header().claims[index], self.0.start().wrapping_add(SLOTS_START + index * SLOT_BYTES))
    }

    fn checked<T: Record>(&self, offset: u32, count: usize) -> Option<&[T]> {
        let offset = offset as usize;
        let inside = offset >= RECORDS_START && offset + count * size_of::<T>() <= ARENA_BYTES;
        // SAFETY: in bounds and aligned, as checked; `Record` vouches for the contents.
        let records = || unsafe { std::slice::from_raw_parts(self.0.start().add(offset).cast(), count) };
        (inside && offset.is_multiple_of(RECORD_ALIGN)).then(records)
    }

    /// The `count` records from `offset` on, which an [`Allotments`] gave out.
    pub fn records<T: Record>(&self, offset: u32, count: usize) -> &[T] {
        self.checked(offset, count).expect("shared memory was overwritten")
    }

    pub fn record<T: Record>(&self, offset: u32) -> &T {
        &self.records(offset, 1)[0]
    }

    /// The value that [`Allotments::publish`] put at `offset`.
    pub fn published<T: DeserializeOwned>(&self, offset: u32) -> Option<T> {
        let len = self.checked::<AtomicU32>(offset, 1)?[0].load(Ordering::Relaxed) as usize;
        let words = &self.checked::<AtomicU32>(offset, 1 + len.div_ceil(4))?[1..];
        let bytes: Vec<_> = words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
        postcard::from_bytes(&bytes).ok()
    }

    /// Every board that is in use or has been.
    pub fn boards<'a, T: Record + 'a>(&'a self) -> impl Iterator<Item = &'a T> {
        const { assert!(size_of::<T>() <= BOARD_BYTES) };
        let count = self.header().boards.load(Ordering::Acquire) as usize;
        (1..=count).map_while(|at| self.checked(ARENA_BYTES.checked_sub(at * BOARD_BYTES)? as u32, 1)?.first())
    }
}

/// Finds idle slots in this process's arena.
pub struct SlotPool {
    next: AtomicUsize,
    limit: AtomicUsize,
    leases: Leases,
}

impl Default for SlotPool {
    fn default() -> Self {
        Self { next: AtomicUsize::new(0), limit: AtomicUsize::new(0), leases: Leases::new(MAX_SLOTS / SLOTS_A_SPAN) }
    }
}

impl SlotPool {
    /// Widens the pool for a process that hosts `ranks` of one job.
    pub fn allow(&self, ranks: usize) {
        self.limit.fetch_max((ranks * SLOTS_A_RANK).min(MAX_SLOTS), Ordering::Relaxed);
    }

    /// Claims the idle slot that was handed out longest ago, so that links seldom share one. It is one with that
    /// `home`, unless all of those are busy.
    pub fn take(&self, arena: &Arena, tag: u64, readers: u16, home: Option<Home>) -> Option<u16> {
        let (first, limit) = (self.next.load(Ordering::Relaxed), self.limit.load(Ordering::Relaxed));
        let mut all = (first..first + limit).map(|at| (at % limit) as u16);
        let take = |&at: &u16| arena.slot(at).0.take(tag, readers);
        let at_home = home.and_then(|Home { node, of }| {
            let spans = limit / SLOTS_A_SPAN;
            let may_grow = self.leases.count(spans, node) * of < spans;
            let suits = |&at: &u16| {
                let span = usize::from(at) / SLOTS_A_SPAN;
                self.leases.suits(span, node, may_grow.then(|| arena.slot((span * SLOTS_A_SPAN) as u16).1))
            };
            all.clone().filter(suits).find(take)
        });
        let found = at_home.or_else(|| all.find(take))?;
        self.next.store(usize::from(found) + 1, Ordering::Relaxed);
        Some(found)
    }

    /// Frees the slots that a finished communicator left unread.
    pub fn reclaim(&self, arena: &Arena, tag: u64) {
        arena.header().claims[..self.limit.load(Ordering::Relaxed)].iter().for_each(|claim| claim.reclaim(tag));
    }
}

/// What a record is used as. Memory is reused only for the same purpose, so a stale offset still names its type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Board,
    Other { bytes: u32, node: Option<u32> },
}

/// A record in this process's arena.
#[derive(Clone, Copy)]
pub struct Allotment {
    pub offset: u32,
    purpose: Purpose,
}

/// Hands out the records of this process's arena.
#[derive(Default)]
pub struct Allotments {
    used: usize,
    boards: usize,
    free: HashMap<Purpose, Vec<u32>>,
    /// What is left of the latest span on each node.
    spans: HashMap<u32, Range<usize>>,
}

impl Allotments {
    /// A record, all zeros.
    pub fn allot(&mut self, arena: &Arena, purpose: Purpose) -> Result<Allotment> {
        let bytes = match purpose {
            Purpose::Board => BOARD_BYTES,
            Purpose::Other { bytes, .. } => (bytes as usize).next_multiple_of(RECORD_ALIGN),
        };
        if let Some(offset) = self.free.get_mut(&purpose).and_then(Vec::pop) {
            // A late look at a reused board may run beside this, so the stores are atomic.
            arena.records::<AtomicU32>(offset, bytes / 4).iter().for_each(|word| word.store(0, Ordering::Release));
            return Ok(Allotment { offset, purpose });
        }
        let offset = match purpose {
            Purpose::Board => {
                self.room(bytes, RECORD_ALIGN)?;
                self.boards += 1;
                arena.header().boards.store(self.boards as u32, Ordering::Release);
                ARENA_BYTES - self.boards * BOARD_BYTES
            }
            Purpose::Other { node: Some(node), .. } if bytes <= SPAN => self.extend_on(arena, node, bytes)?,
            Purpose::Other { .. } => self.extend(bytes, RECORD_ALIGN)?,
        };
        Ok(Allotment { offset: offset as u32, purpose })
    }

    /// Where the next record would start, if it ends before the boards.
    fn room(&self, bytes: usize, alignment: usize) -> Result<usize> {
        let offset = (RECORDS_START + self.used).next_multiple_of(alignment);
        if offset + bytes > ARENA_BYTES - self.boards * BOARD_BYTES {
            let limit = (ARENA_BYTES - RECORDS_START) >> 20;
            let message = format!("this process's links fill their limit of {limit} MiB; destroy unused communicators");
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(offset)
    }

    fn extend(&mut self, bytes: usize, alignment: usize) -> Result<usize> {
        self.room(bytes, alignment).inspect(|offset| self.used = offset + bytes - RECORDS_START)
    }

    fn extend_on(&mut self, arena: &Arena, node: u32, bytes: usize) -> Result<usize> {
        let rest = match self.spans.get(&node) {
            Some(rest) if rest.len() >= bytes => rest.clone(),
            _ => {
                let start = self.extend(SPAN, SPAN)?;
                homes::settle(arena.0.start().wrapping_add(start), node);
                start..start + SPAN
            }
        };
        self.spans.insert(node, rest.start + bytes..rest.end);
        Ok(rest.start)
    }

    /// A record that holds `value`, for others to read once they have its offset by a release and an acquire.
    pub fn publish(&mut self, arena: &Arena, value: &impl Serialize) -> Result<Allotment> {
        let mut bytes = postcard::to_extend(value, vec![0; 4]).expect("plain values encode");
        let len = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&len.to_ne_bytes());
        // Few sizes, since a record is reused only at its own.
        bytes.resize(bytes.len().next_power_of_two().max(RECORD_ALIGN), 0);
        let record = self.allot(arena, Purpose::Other { bytes: bytes.len() as u32, node: None })?;
        for (word, bytes) in arena.records::<AtomicU32>(record.offset, bytes.len() / 4).iter().zip(bytes.as_chunks().0)
        {
            word.store(u32::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        Ok(record)
    }

    pub fn free(&mut self, allotment: Allotment) {
        self.free.entry(allotment.purpose).or_default().push(allotment.offset);
    }
}
