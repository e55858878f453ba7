//! This process's own shared memory, which all its communicators use.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex};

use tutti_sys::error::Result;
use tutti_sys::limits::ARENA_BYTES;
use tutti_sys::mapping::{create_file, resize_file};
use tutti_sys::thread::unpoisoned;

use super::arena::{Allocation, Allocator, Arena, LAYOUT, Purpose, SlotPool};
use super::heap::Heap;
use super::member::{Member, Presence};
use super::notifier::Notifier;
use super::process::Process;

/// The arena with its allocators, and the heap.
pub struct LocalMemory {
    pub own: Arc<Process>,
    pub heap: Arc<Heap>,
    pub(super) slots: SlotPool,
    status_blocks_made: AtomicU32,
    state: Mutex<AllocatorState>,
}

#[derive(Default)]
struct AllocatorState {
    allocator: Allocator,
    deferred: Vec<DeferredFree>,
}

/// The memory of a communicator that this rank has left, which slower members may still read.
struct DeferredFree {
    members: Vec<Member>,
    claimant: u64,
    records: Vec<Allocation>,
}

impl LocalMemory {
    /// Makes the arena of the process `id`. Also returns its file, for peers to map.
    pub(crate) fn new(id: u64) -> Result<(Self, OwnedFd)> {
        let file = create_file("tutti")?;
        resize_file(&file, ARENA_BYTES)?;
        let own = Arc::new(Process { arena: Arena::map(&file)?, remote: None });
        own.arena.header().owner.store(id, Ordering::Relaxed);
        own.arena.header().layout.store(LAYOUT, Ordering::Release);
        let this = Self {
            own,
            heap: Heap::get()?,
            slots: SlotPool::default(),
            status_blocks_made: AtomicU32::new(0),
            state: Mutex::default(),
        };
        Ok((this, file))
    }

    #[inline]
    pub fn notifier(&self) -> &Notifier {
        &self.own.arena.header().notifier
    }

    /// A zeroed record of `bytes` bytes in the arena, on `node` if one is given.
    pub(super) fn allocate(&self, bytes: usize, node: Option<u32>) -> Result<Allocation> {
        unpoisoned(self.state.lock()).allocator.allocate(&self.own.arena, Purpose::Other { bytes: bytes as u32, node })
    }

    /// A record in the arena that holds `value`. Its offset is stored in `at`.
    pub(super) fn publish(&self, at: &AtomicU32, value: &impl serde::Serialize) -> Result<Allocation> {
        let record = unpoisoned(self.state.lock()).allocator.publish(&self.own.arena, value)?;
        // With the fence, of two ranks that publish and then read each other's word, one sees the other's.
        at.store(record.offset, Ordering::Release);
        fence(Ordering::SeqCst);
        Ok(record)
    }

    /// Lets a record be reused. Whoever may still read it must be able to tell.
    pub(super) fn free(&self, record: Allocation) {
        unpoisoned(self.state.lock()).allocator.free(record);
    }

    /// A fresh status block and its id.
    pub(super) fn new_status_block(&self) -> Result<(Allocation, u32)> {
        let mut state = unpoisoned(self.state.lock());
        self.sweep(&mut state);
        let status_block = state.allocator.allocate(&self.own.arena, Purpose::StatusBlock)?;
        let id = self.status_blocks_made.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
        self.own.arena.record::<Presence>(status_block.offset).id.store(id, Ordering::Release);
        Ok((status_block, id))
    }

    /// Frees `records`, and the slots of `claimant`, once all `members` have left or died.
    pub(super) fn retire(&self, members: Vec<Member>, claimant: u64, records: Vec<Allocation>) {
        let mut state = unpoisoned(self.state.lock());
        state.deferred.push(DeferredFree { members, claimant, records });
        self.sweep(&mut state);
    }

    fn sweep(&self, AllocatorState { allocator, deferred }: &mut AllocatorState) {
        for done in deferred.extract_if(.., |deferred| deferred.members.iter().all(Member::is_out)) {
            self.slots.reclaim(&self.own.arena, done.claimant);
            done.records.into_iter().for_each(|record| allocator.free(record));
        }
    }
}
