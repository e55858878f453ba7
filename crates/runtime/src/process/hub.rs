//! The resources that a process holds while it has a communicator of several ranks.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tutti_sys::error::Result;
use tutti_sys::fork::Singleton;
use tutti_sys::limits::ARENA_BYTES;
use tutti_sys::mapping::{create_file, resize_file};
use tutti_sys::random;
use tutti_sys::thread::unpoisoned;

use super::Process;
use super::control::{Control, Password};
use super::progress::Progress;
use crate::engine::ScratchPool;
use crate::roster::Member;
use crate::shm::arena::{Allotment, Allotments, Arena, LAYOUT, Purpose, SlotPool};
use crate::shm::bell::Bell;
use crate::shm::board::Board;
use crate::shm::heap::Heap;

/// A process's arena, pools and threads.
pub struct Hub {
    /// Names this hub among those on the host.
    pub id: u64,
    pub password: Password,
    pub own: Arc<Process>,
    pub heap: Arc<Heap>,
    pub slots: SlotPool,
    /// One for each endpoint.
    scratch: Mutex<Vec<Arc<ScratchPool>>>,
    pub progress: Progress,
    pub control: Control,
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

impl Hub {
    /// This process's, which is made if no communicator holds it.
    pub fn get() -> Result<Arc<Self>> {
        static HUB: Singleton<Hub> = Singleton::new();
        HUB.get_or_create(Self::new)
    }

    fn new() -> Result<Self> {
        let id = u64::from_ne_bytes(random()?);
        let password = random()?;
        let file = create_file("tutti")?;
        resize_file(&file, ARENA_BYTES)?;
        let own = Arc::new(Process { arena: Arena::map(&file)?, remote: None });
        own.arena.header().owner.store(id, Ordering::Relaxed);
        own.arena.header().layout.store(LAYOUT, Ordering::Release);
        let heap = Heap::get()?;
        Ok(Self {
            id,
            password,
            control: Control::start(id, password, own.clone(), file, heap.clone())?,
            own,
            heap,
            slots: SlotPool::default(),
            scratch: Mutex::default(),
            progress: Progress::default(),
            boards_made: AtomicU32::new(0),
            estate: Mutex::default(),
        })
    }

    pub fn bell(&self) -> &Bell {
        &self.own.arena.header().bell
    }

    /// The scratch memory of the communicators on `endpoint`.
    pub fn scratch(&self, endpoint: usize) -> Arc<ScratchPool> {
        let mut pools = unpoisoned(self.scratch.lock());
        let wanted = pools.len().max(endpoint + 1);
        pools.resize_with(wanted, Arc::default);
        pools[endpoint].clone()
    }

    /// The process whose hub is `id`, with its arena mapped.
    pub fn process(&self, id: u64, password: &Password, deadline: Instant) -> Result<Arc<Process>> {
        if id == self.id { Ok(self.own.clone()) } else { self.control.attach(id, password, deadline) }
    }

    /// A zeroed record of `bytes` bytes in the arena, on `node` if one is given.
    pub fn allot(&self, bytes: usize, node: Option<u32>) -> Result<Allotment> {
        unpoisoned(self.estate.lock()).allotments.allot(&self.own.arena, Purpose::Other { bytes: bytes as u32, node })
    }

    /// A record in the arena that holds `value`.
    pub fn publish(&self, value: &impl serde::Serialize) -> Result<Allotment> {
        unpoisoned(self.estate.lock()).allotments.publish(&self.own.arena, value)
    }

    /// A fresh board and its id.
    pub fn new_board(&self) -> Result<(Allotment, u32)> {
        let mut estate = unpoisoned(self.estate.lock());
        self.sweep(&mut estate);
        let board = estate.allotments.allot(&self.own.arena, Purpose::Board)?;
        let id = self.boards_made.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1;
        self.own.arena.record::<Board>(board.offset).id.store(id, Ordering::Release);
        Ok((board, id))
    }

    /// Frees `records`, and the slots claimed under `tag`, once all `members` have left or died.
    pub fn retire(&self, members: Vec<Member>, tag: u64, records: Vec<Allotment>) {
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
