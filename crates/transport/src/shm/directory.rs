//! A communicator's members on this host, and where in shared memory each one's rings are.
//!
//! A rank first [reserves](Directory::reserve) a status block, and tells its peers where that is. Once it has theirs,
//! it [adds the members](Directory::with_members). Nothing changes after that. Dropping the directory leaves the
//! communicator.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use tutti_plan::Rank;
use tutti_sys::error::Result;
use tutti_sys::thread::unpoisoned;

use super::arena::{Allocation, Record};
use super::member::Member;
use super::memory::LocalMemory;
use super::notifier::wake_where;
use super::numa::NumaPlacement;
use crate::channel::CHANNELS;

/// The kinds of record that a rank shows to all members.
#[derive(Clone, Copy)]
pub enum SharedRecord {
    Readings,
    Board,
}

/// One rank's part of a communicator's shared memory.
pub struct Directory {
    pub memory: Arc<LocalMemory>,
    /// The same on all members, and different for every communicator.
    pub context_id: u64,
    /// Marks the slots that hold the members' messages. It differs between the hosts of a communicator, because threads
    /// of one process can have different host ids. They then share an arena, but leave at different times.
    pub(super) claimant: u64,
    /// The ranks on this host, in order, this one included.
    pub members: Vec<Member>,
    /// Whether all of them are threads of this process.
    pub one_process: bool,
    /// Whether they are the ranks from zero on, without a gap.
    is_dense: bool,
    /// The NUMA node for the memory that each member reads. It is empty if no member has a preference.
    numa_placements: Box<[Option<NumaPlacement>]>,
    own: Member,
    records: Mutex<Vec<Allocation>>,
}

impl Directory {
    /// A directory with a status block for others to find, and no members.
    pub fn reserve(memory: Arc<LocalMemory>) -> Result<Self> {
        let (status_block, id) = memory.new_status_block()?;
        Ok(Self {
            own: Member { rank: 0, process: memory.own.clone(), status_block: status_block.offset, id },
            memory,
            context_id: 0,
            claimant: 0,
            members: Vec::new(),
            one_process: false,
            is_dense: false,
            numa_placements: Box::default(),
            records: Mutex::new(vec![status_block]),
        })
    }

    /// Completes a reserved directory for `rank` of the communicator `context_id`. `numa_placement` gives the NUMA node
    /// for the memory that a member reads.
    pub fn with_members(
        mut self,
        context_id: u64,
        rank: Rank,
        members: Vec<Member>,
        numa_placement: impl Fn(Rank) -> Option<NumaPlacement>,
    ) -> Self {
        let threads = members.iter().filter(|member| member.process.is_local()).count();
        self.memory.slots.allow(threads);
        if members.iter().any(|member| numa_placement(member.rank).is_some()) {
            self.numa_placements = members.iter().map(|member| numa_placement(member.rank)).collect();
        }
        self.context_id = context_id;
        self.claimant = context_id.wrapping_add(members.first().map_or(0, |first| first.rank.into()));
        self.own.rank = rank;
        self.one_process = threads == members.len();
        self.is_dense = members.last().is_some_and(|last| last.rank as usize + 1 == members.len());
        self.members = members;
        self
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    fn index(&self, rank: Rank) -> Option<usize> {
        if self.is_dense {
            return Some(rank as usize).filter(|&index| index < self.members.len());
        }
        self.members.binary_search_by_key(&rank, |member| member.rank).ok()
    }

    /// The member `rank`, if it is on this host.
    pub fn member(&self, rank: Rank) -> Option<&Member> {
        Some(&self.members[self.index(rank)?])
    }

    /// The other members on this host.
    pub fn neighbours(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.rank != self.own.rank)
    }

    /// The NUMA node for the memory that `reader` reads.
    pub fn numa_placement(&self, reader: Rank) -> Option<NumaPlacement> {
        *self.numa_placements.get(self.index(reader)?)?
    }

    /// A zeroed record that lasts as long as the communicator.
    pub(super) fn allocate(&self, bytes: usize, numa_placement: Option<NumaPlacement>) -> Result<u32> {
        let record = self.memory.allocate(bytes, numa_placement.map(|numa_placement| numa_placement.node))?;
        unpoisoned(self.records.lock()).push(record);
        Ok(record.offset)
    }

    /// Makes a zeroed record that lasts as long as the communicator, and stores its offset in the word `at`.
    pub fn add_record<T: Record>(&self, at: &AtomicU32) -> Result<()> {
        self.allocate(size_of::<T>(), None).map(|offset| at.store(offset, Ordering::Release))
    }

    /// The word in which `from` says where its ring to `to` is, once `from` has any ring.
    fn entry(&self, from: Rank, to: Rank, channel: usize) -> Option<&AtomicU32> {
        let from = self.member(from)?;
        let rings = from.presence().rings.load(Ordering::Acquire);
        if rings == 0 {
            return None;
        }
        let entries = from.process.arena.records(rings, self.members.len() * CHANNELS);
        Some(&entries[channel * self.members.len() + self.index(to)?])
    }

    fn find(&self, from: Rank, to: Rank, channel: usize) -> Option<u32> {
        Some(self.entry(from, to, channel)?.load(Ordering::Acquire)).filter(|&offset| offset != 0)
    }

    /// Makes this rank's ring to `peer`. The peer finds it by looking, so there is no handshake.
    pub(super) fn open_ring(&self, peer: Rank, channel: usize, bytes: usize) -> Result<u32> {
        let rings = &self.own.presence().rings;
        if rings.load(Ordering::Relaxed) == 0 {
            rings
                .store(self.allocate(self.members.len() * CHANNELS * size_of::<AtomicU32>(), None)?, Ordering::Release);
        }
        let ring = self.allocate(bytes, self.numa_placement(peer).filter(|_| peer != self.own.rank))?;
        self.entry(self.own.rank, peer, channel).expect("the table of rings exists").store(ring, Ordering::Release);
        Ok(ring)
    }

    /// Where `peer`'s ring to this rank is in its arena, once it has made one.
    pub fn find_ring(&self, peer: Rank, channel: usize) -> Option<u32> {
        self.find(peer, self.own.rank, channel)
    }

    /// A record that this rank shows to all members. It is made at the first call, and is listed in place of a ring
    /// from the rank to itself.
    pub fn own_shared_record<T: Record>(&self, kind: SharedRecord) -> Result<&T> {
        let offset = match self.find_ring(self.own.rank, kind as usize) {
            Some(offset) => offset,
            None => self.open_ring(self.own.rank, kind as usize, size_of::<T>())?,
        };
        Ok(self.memory.own.arena.record(offset))
    }

    /// That record of the member `rank`, once it has made it.
    pub fn shared_record<T: Record>(&self, rank: Rank, kind: SharedRecord) -> Option<&T> {
        Some(self.member(rank)?.process.arena.record(self.find(rank, rank, kind as usize)?))
    }

    /// Says on which CPU this rank runs.
    #[inline]
    pub fn publish_cpu(&self) -> u32 {
        let cpu = rustix::thread::sched_getcpu() as u32 + 1;
        let published = &self.own.presence().cpu;
        // Peers read this cache line in every call.
        if published.load(Ordering::Relaxed) != cpu {
            published.store(cpu, Ordering::Relaxed);
        }
        cpu
    }

    /// Whether another member last ran on this thread's CPU, and so may be unable to run while this thread spins.
    pub fn shares_cpu(&self) -> bool {
        let cpu = self.publish_cpu();
        self.neighbours().any(|member| member.presence().cpu.load(Ordering::Relaxed) == cpu)
    }

    /// Copies `value` into the arena, and stores its offset in the word `at` of this rank's status block.
    pub fn publish(&self, at: &AtomicU32, value: &impl serde::Serialize) -> Result<()> {
        let record = self.memory.publish(at, value)?;
        unpoisoned(self.records.lock()).push(record);
        Ok(())
    }

    /// Drops it, but never reuses its memory. That is for a rank that does not know who may look for its status block.
    pub fn abandon(self) {
        unpoisoned(self.records.lock()).clear();
    }

    /// Tells the members that this rank is done with the communicator.
    pub fn leave(&self) {
        // From here on the others' status blocks may be reused; clearing the flag of a block's new owner only wakes
        // that owner early.
        self.own.presence().leave();
        self.wake_all();
    }

    pub fn wake_all(&self) {
        wake_where(self.members.iter().map(Member::sleeper));
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        self.own.presence().leave();
        let records = std::mem::take(unpoisoned(self.records.get_mut()));
        self.memory.retire(std::mem::take(&mut self.members), self.claimant, records);
    }
}
