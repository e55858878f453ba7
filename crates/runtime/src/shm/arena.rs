//! The shared file in which a process keeps its bell, its slots, and its communicators' boards and rings.
//!
//! Every peer process maps it once, whatever the number of communicators. It is sparse: only touched pages exist.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};

use rustix::mm::ProtFlags;

use super::bell::Bell;
use super::mapping::Mapping;
use super::slot::Claim;
use crate::error::{Error, ErrorKind, Result};

/// The size of the file.
pub const ARENA_BYTES: usize = 256 << 20;
/// The size of a slot. Two slots and the slices that they feed fit the smallest L2 cache in use.
pub const SLOT_BYTES: usize = 32 << 10;
/// The slots that a process may touch for each rank that it hosts: 6 MiB.
pub const SLOTS_A_RANK: usize = 192;
const MAX_SLOTS: usize = 2048;
const SLOTS_START: usize = size_of::<Header>().next_multiple_of(64 << 10);
const RECORDS_START: usize = SLOTS_START + MAX_SLOTS * SLOT_BYTES;
const RECORD_ALIGN: usize = 128;

#[repr(C)]
pub struct Header {
    pub bell: Bell,
    /// The owner's id, which peers also try to read through the kernel.
    pub owner: AtomicU64,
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
        (&self.header().claims[index], self.0.start().wrapping_add(SLOTS_START + index * SLOT_BYTES))
    }

    /// The `count` records from `offset` on, which an [`Allotments`] gave out.
    pub fn records<T: Record>(&self, offset: u32, count: usize) -> &[T] {
        let offset = offset as usize;
        let inside = offset >= RECORDS_START && offset + count * size_of::<T>() <= ARENA_BYTES;
        assert!(inside && offset.is_multiple_of(RECORD_ALIGN), "shared memory was overwritten");
        // SAFETY: in bounds and aligned, as just checked; `Record` vouches for the contents.
        unsafe { std::slice::from_raw_parts(self.0.start().add(offset).cast(), count) }
    }

    pub fn record<T: Record>(&self, offset: u32) -> &T {
        &self.records(offset, 1)[0]
    }
}

/// Finds idle slots in this process's arena.
#[derive(Default)]
pub struct SlotPool {
    next: AtomicUsize,
    limit: AtomicUsize,
}

impl SlotPool {
    /// Widens the pool for a process that hosts `ranks` of one job.
    pub fn allow(&self, ranks: usize) {
        self.limit.fetch_max((ranks * SLOTS_A_RANK).min(MAX_SLOTS), Ordering::Relaxed);
    }

    /// Claims the idle slot that was handed out longest ago, so that links seldom share one.
    pub fn take(&self, arena: &Arena, tag: u64, readers: u16) -> Option<u16> {
        let (first, limit) = (self.next.load(Ordering::Relaxed), self.limit.load(Ordering::Relaxed));
        let found =
            (first..first + limit).map(|at| (at % limit) as u16).find(|&at| arena.slot(at).0.take(tag, readers))?;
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
    Other { bytes: u32 },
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
    free: HashMap<Purpose, Vec<u32>>,
}

impl Allotments {
    /// A record, all zeros.
    pub fn allot(&mut self, arena: &Arena, purpose: Purpose) -> Result<Allotment> {
        let bytes = match purpose {
            Purpose::Board => size_of::<super::board::Board>(),
            Purpose::Other { bytes } => (bytes as usize).next_multiple_of(RECORD_ALIGN),
        };
        if let Some(offset) = self.free.get_mut(&purpose).and_then(Vec::pop) {
            // A late look at a reused board may run beside this, so the stores are atomic.
            arena.records::<AtomicU32>(offset, bytes / 4).iter().for_each(|word| word.store(0, Ordering::Release));
            return Ok(Allotment { offset, purpose });
        }
        let offset = RECORDS_START + self.used;
        if offset + bytes > ARENA_BYTES {
            let limit = (ARENA_BYTES - RECORDS_START) >> 20;
            let message = format!("this process's links fill their limit of {limit} MiB; destroy unused communicators");
            return Err(Error::new(ErrorKind::System, message));
        }
        self.used += bytes;
        Ok(Allotment { offset: offset as u32, purpose })
    }

    pub fn free(&mut self, allotment: Allotment) {
        self.free.entry(allotment.purpose).or_default().push(allotment.offset);
    }
}
