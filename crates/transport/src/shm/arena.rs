//! The shared file in which a process keeps its notifier, its slots, and its communicators' status blocks and rings.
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

use super::notifier::Notifier;
use super::numa::{self, Leases, NumaPlacement, SPAN};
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
/// The first record is the process block, which the runtime lays out.
const PROCESS_BLOCK_BYTES: usize = 21 * SPAN;
const ALLOCATIONS_START: usize = RECORDS_START + PROCESS_BLOCK_BYTES;

/// The layout version of the header and the status blocks, which tools outside the job read.
pub const LAYOUT: u32 = 6;
/// The size of a status block.
pub const STATUS_BLOCK_BYTES: usize = 1024;

#[repr(C)]
pub struct Header {
    pub notifier: Notifier,
    /// The owner's id, which peers also try to read through the kernel.
    pub owner: AtomicU64,
    /// [`LAYOUT`], for tools outside the job, which may be of another version.
    pub layout: AtomicU32,
    /// The most status blocks that have been in use at once. They are allocated downwards from the end of the arena.
    status_blocks: AtomicU32,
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

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping starts on a page and is longer than a header, which holds only atomics.
        unsafe { &*self.0.start().cast() }
    }

    /// A slot's claim and its bytes.
    #[inline(always)]
    pub fn slot(&self, index: u16) -> (&Claim, *mut u8) {
        let index = usize::from(index) % MAX_SLOTS;
        // Slots that are used in turn have claims that are far apart, out of a hardware prefetcher's reach.
        let within = index.reverse_bits() >> (usize::BITS - SLOTS_A_RANK.ilog2());
        let claim = &self.header().claims[index - index % SLOTS_A_RANK + within];
        (claim, self.0.start().wrapping_add(SLOTS_START + index * SLOT_BYTES))
    }

    fn checked<T: Record>(&self, offset: u32, count: usize) -> Option<&[T]> {
        let offset = offset as usize;
        let inside = offset >= RECORDS_START && offset + count * size_of::<T>() <= ARENA_BYTES;
        // SAFETY: in bounds and aligned, as checked; `Record` vouches for the contents.
        let records = || unsafe { std::slice::from_raw_parts(self.0.start().add(offset).cast(), count) };
        (inside && offset.is_multiple_of(RECORD_ALIGN)).then(records)
    }

    /// The `count` records from `offset` on, which an [`Allocator`] gave out.
    pub fn records<T: Record>(&self, offset: u32, count: usize) -> &[T] {
        self.checked(offset, count).expect("shared memory was overwritten")
    }

    pub fn record<T: Record>(&self, offset: u32) -> &T {
        &self.records(offset, 1)[0]
    }

    /// What the process publishes about itself, whatever its communicators.
    pub fn process_block<T: Record>(&self) -> &T {
        const { assert!(size_of::<T>() <= PROCESS_BLOCK_BYTES) };
        self.record(RECORDS_START as u32)
    }

    /// The value that [`Allocator::publish`] put at `offset`.
    pub fn published<T: DeserializeOwned>(&self, offset: u32) -> Option<T> {
        let len = self.checked::<AtomicU32>(offset, 1)?[0].load(Ordering::Relaxed) as usize;
        let words = &self.checked::<AtomicU32>(offset, 1 + len.div_ceil(4))?[1..];
        let bytes: Vec<_> = words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
        postcard::from_bytes(&bytes).ok()
    }

    /// Every status block that is in use or has been.
    pub fn status_blocks<'a, T: Record + 'a>(&'a self) -> impl Iterator<Item = &'a T> {
        const { assert!(size_of::<T>() <= STATUS_BLOCK_BYTES) };
        let count = self.header().status_blocks.load(Ordering::Acquire) as usize;
        (1..=count).map_while(|at| self.checked(ARENA_BYTES.checked_sub(at * STATUS_BLOCK_BYTES)? as u32, 1)?.first())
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

    /// Claims the idle slot that was handed out longest ago, so that links seldom share one. It prefers a slot on the
    /// node of `numa_placement`.
    pub fn take(
        &self,
        arena: &Arena,
        claimant: u64,
        readers: u16,
        numa_placement: Option<NumaPlacement>,
    ) -> Option<u16> {
        let first = self.next.load(Ordering::Relaxed);
        let limit = self.limit.load(Ordering::Relaxed);
        let mut all = (first..first + limit).map(|at| (at % limit) as u16);
        let take = |&at: &u16| arena.slot(at).0.take(claimant, readers);
        let on_node = numa_placement.and_then(|NumaPlacement { node, of }| {
            let spans = limit / SLOTS_A_SPAN;
            let may_grow = self.leases.count(spans, node) * of < spans;
            let suits = |&at: &u16| {
                let span = usize::from(at) / SLOTS_A_SPAN;
                self.leases.suits(span, node, may_grow.then(|| arena.slot((span * SLOTS_A_SPAN) as u16).1))
            };
            all.clone().filter(suits).find(take)
        });
        let found = on_node.or_else(|| all.find(take))?;
        self.next.store(usize::from(found) + 1, Ordering::Relaxed);
        Some(found)
    }

    /// Frees the slots that a finished communicator left unread.
    pub fn reclaim(&self, arena: &Arena, claimant: u64) {
        (0..self.limit.load(Ordering::Relaxed) as u16).for_each(|index| arena.slot(index).0.reclaim(claimant));
    }
}

/// What a record is used as. Memory is reused only for the same purpose, so a stale offset still names its type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    StatusBlock,
    Other { bytes: u32, node: Option<u32> },
}

/// A record in this process's arena.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub offset: u32,
    purpose: Purpose,
}

/// Hands out the records of this process's arena.
#[derive(Default)]
pub struct Allocator {
    used: usize,
    status_blocks: usize,
    free: HashMap<Purpose, Vec<u32>>,
    /// What is left of the latest span on each node.
    spans: HashMap<u32, Range<usize>>,
}

impl Allocator {
    /// A record, all zeros.
    pub fn allocate(&mut self, arena: &Arena, purpose: Purpose) -> Result<Allocation> {
        let bytes = match purpose {
            Purpose::StatusBlock => STATUS_BLOCK_BYTES,
            Purpose::Other { bytes, .. } => (bytes as usize).next_multiple_of(RECORD_ALIGN),
        };
        if let Some(offset) = self.free.get_mut(&purpose).and_then(Vec::pop) {
            // A peer may still read a status block while it is being reused, so the stores are atomic.
            arena.records::<AtomicU32>(offset, bytes / 4).iter().for_each(|word| word.store(0, Ordering::Release));
            return Ok(Allocation { offset, purpose });
        }
        let offset = match purpose {
            Purpose::StatusBlock => {
                self.room(bytes, RECORD_ALIGN)?;
                self.status_blocks += 1;
                arena.header().status_blocks.store(self.status_blocks as u32, Ordering::Release);
                ARENA_BYTES - self.status_blocks * STATUS_BLOCK_BYTES
            }
            Purpose::Other { node: Some(node), .. } if bytes <= SPAN => self.extend_on(arena, node, bytes)?,
            Purpose::Other { .. } => self.extend(bytes, RECORD_ALIGN)?,
        };
        Ok(Allocation { offset: offset as u32, purpose })
    }

    /// Where the next record would start, if it ends before the status blocks.
    fn room(&self, bytes: usize, alignment: usize) -> Result<usize> {
        let offset = (ALLOCATIONS_START + self.used).next_multiple_of(alignment);
        if offset + bytes > ARENA_BYTES - self.status_blocks * STATUS_BLOCK_BYTES {
            let limit = (ARENA_BYTES - ALLOCATIONS_START) >> 20;
            let message = format!("this process's links fill their limit of {limit} MiB; destroy unused communicators");
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(offset)
    }

    fn extend(&mut self, bytes: usize, alignment: usize) -> Result<usize> {
        self.room(bytes, alignment).inspect(|offset| self.used = offset + bytes - ALLOCATIONS_START)
    }

    fn extend_on(&mut self, arena: &Arena, node: u32, bytes: usize) -> Result<usize> {
        let rest = match self.spans.get(&node) {
            Some(rest) if rest.len() >= bytes => rest.clone(),
            _ => {
                let start = self.extend(SPAN, SPAN)?;
                numa::settle(arena.0.start().wrapping_add(start), node);
                start..start + SPAN
            }
        };
        self.spans.insert(node, rest.start + bytes..rest.end);
        Ok(rest.start)
    }

    /// A record that holds `value`, for others to read once they have its offset by a release and an acquire.
    pub fn publish(&mut self, arena: &Arena, value: &impl Serialize) -> Result<Allocation> {
        let mut bytes = postcard::to_extend(value, vec![0; 4]).expect("plain values encode");
        let len = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&len.to_ne_bytes());
        // Round up to a power of two, since a freed record is reused only for the same size.
        bytes.resize(bytes.len().next_power_of_two().max(RECORD_ALIGN), 0);
        let record = self.allocate(arena, Purpose::Other { bytes: bytes.len() as u32, node: None })?;
        for (word, bytes) in arena.records::<AtomicU32>(record.offset, bytes.len() / 4).iter().zip(bytes.as_chunks().0)
        {
            word.store(u32::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        Ok(record)
    }

    pub fn free(&mut self, allocation: Allocation) {
        self.free.entry(allocation.purpose).or_default().push(allocation.offset);
    }
}
