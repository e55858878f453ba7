//! This process's own shared memory, which all its communicators use.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use tutti_sys::error::Result;
use tutti_sys::limits::ARENA_BYTES;
use tutti_sys::mapping::{create_file, resize_file};
use tutti_sys::thread::unpoisoned;

use super::arena::{Allotment, Allotments, Arena, LAYOUT, Purpose, SlotPool};
use super::bell::Bell;
use super::heap::Heap;
use super::member::{Member, Presence};
use super::process::Process;

/// The arena with its allocators, and the heap.
pub struct LocalMemory {
    pub own: Arc<Process>,
    pub heap: Arc<Heap>,
    pub(super) slots: SlotPool,
    boards_made: AtomicU32,
    estate: Mutex<Estate>,
}

#[derive(Default)]
struct Estate {
    allotments: Allotments,
    remains: Vec<Remains>,
}

/// The memory of a communicator that this rank has left, which slower members may still read.
struct Remains {
    members: Vec<Member>,
    tag: u64,
    records: Vec<Allotment>,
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
            boards_made: AtomicU32::new(0),
            estate: Mutex::default(),
        };
        Ok((this, file))
    }

    #[inline]
    pub fn bell(&self) -> &Bell {
        &self.own.arena.header().bell
    }

    /// A zeroed record of `bytes` bytes in the arena, on `node` if one is given.
    pub(super) fn allot(&self, bytes: usize, node: Option<u32>) -> Result<Allotment> {
        unpoisoned(self.estate.lock()).allotments.allot(&self.own.arena, Purpose::Other { bytes: bytes as u32, node })
    }

    /// A record in the arena that holds `value`.
    pub(super) fn publish(&self, value: &impl serde::Serialize) -> Result<Allotment> {
        unpoisoned(self.estate.lock()).allotments.publish(&self.own.arena, value)
    }

    /// A fresh board and its id.
    pub(super) fn new_board(&self) -> Result<(Allotment, u32)> {
        let mut estate = unpoisoned(self.estate.lock());
        self.sweep(&mut estate);
        let board = estate.allotments.allot(&self.own.arena, Purpose::Board)?;
        let id = self.boards_made.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
        self.own.arena.record::<Presence>(board.offset).id.store(id, Ordering::Release);
        Ok((board, id))
    }

    /// Frees `records`, and the slots claimed under `tag`, once all `members` have left or died.
    pub(super) fn retire(&self, members: Vec<Member>, tag: u64, records: Vec<Allotment>) {
        let mut estate = unpoisoned(self.estate.lock());
        estate.remains.push(Remains { members, tag, records });
        self.sweep(&mut estate);
    }

    fn sweep(&self, Estate { allotments, remains }: &mut Estate) {
        for done in remains.extract_if(.., |remains| remains.members.iter().all(Member::is_out)) {
            self.slots.reclaim(&self.own.arena, done.tag);
            done.records.into_iter().for_each(|record| allotments.free(record));
        }
    }
}
