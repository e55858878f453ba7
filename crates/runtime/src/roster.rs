//! Who is in a communicator, and how this rank reaches each of them. It is built whole, and never changes.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use tutti_plan::Rank;
use tutti_settings::Settings;
use tutti_sys::error::Error;
use tutti_sys::mapping::Pinned;
use tutti_transport::context::Hub;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;

use crate::health::board::{Board, HasBoard, publish_failure};
use crate::health::sketch::Sketch;
use crate::remote::Reach;
use crate::scratch::ScratchPool;
use crate::surroundings::Localities;

/// What a communicator keeps from the one that it was made from.
#[derive(Clone)]
pub struct Origin {
    pub hub: Arc<Hub>,
    /// The tag of the job's first communicator.
    pub job_id: u64,
    /// This rank's number there.
    pub world_rank: Rank,
    /// Why the members on this host may not read each other through the kernel, unless they may.
    pub single_copy_obstacle: Option<Arc<str>>,
}

/// One rank's view of a communicator of several. Dropping it leaves the communicator.
pub struct Roster {
    pub rank: Rank,
    pub size: u32,
    /// The members on other hosts, if there are any. It is dropped before `shm`.
    pub reach: Option<Box<Reach>>,
    /// The members on this host.
    pub shm: Directory,
    pub origin: Origin,
    /// Where within its host each rank was bound when the job started.
    pub localities: Localities,
    /// Which of the rank's sets of listeners and scratch memory the communicator uses.
    pub endpoint: usize,
    pub scratch: Arc<ScratchPool>,
    /// How many times the communicator has been split. It is held through a split or a shrink, so that two do not
    /// interleave.
    pub splits: Mutex<u64>,
    board: Pinned<Board>,
}

impl Roster {
    /// `shm` and `reach` must have their members.
    pub fn new(
        origin: Origin,
        shm: Directory,
        reach: Option<Box<Reach>>,
        localities: Localities,
        endpoint: usize,
    ) -> Self {
        let this = Self {
            rank: shm.own().rank,
            size: reach.as_ref().map_or(shm.members.len() as u32, |reach| reach.peers.seating.size),
            // SAFETY: the directory keeps its arena mapped.
            board: unsafe { Pinned::new(shm.own().board()) },
            reach,
            shm,
            origin,
            localities,
            endpoint,
            scratch: ScratchPool::of_endpoint(endpoint),
            splits: Mutex::new(0),
        };
        this.publish_identity();
        this
    }

    /// Writes on the board whose it is.
    fn publish_identity(&self) {
        let tag = self.shm.tag;
        self.board.rank.store(self.rank, Ordering::Relaxed);
        self.board.tag.store(tag, Ordering::Relaxed);
        self.board.job.store(self.origin.job_id, Ordering::Relaxed);
        self.board.size.store(self.size, Ordering::Release);
        if tag == self.origin.job_id {
            // Of two threads that do this at once, one sees the other.
            fence(Ordering::SeqCst);
            let arena = &self.shm.memory.own.arena;
            if arena.boards::<Board>().filter(|board| board.tag.load(Ordering::Relaxed) == tag).count() > 1 {
                arena.header().has_several.store(1, Ordering::Relaxed);
            }
        }
    }

    /// This rank's board.
    #[inline(always)]
    pub fn board(&self) -> &Board {
        &self.board
    }

    /// The member `rank`, if it is on this host.
    pub fn member(&self, rank: Rank) -> Option<&Member> {
        self.shm.member(rank)
    }

    /// The member `rank`, whose buffer this rank is reading.
    pub fn lender(&self, rank: Rank) -> &Member {
        self.member(rank).expect("only ranks on this host lend their buffers")
    }

    /// What has been heard of members on other hosts, those with bad news first.
    pub fn far_sketches(&self) -> impl Iterator<Item = (Rank, Sketch)> {
        self.reach.iter().flat_map(|reach| reach.all_heard()).filter(|&(rank, _)| self.member(rank).is_none())
    }

    /// The way to other hosts, for a communicator that is known to span them.
    #[inline]
    pub fn reach(&self) -> &Reach {
        self.reach.as_ref().expect("a rank that is not on this host is on another")
    }

    /// A label for each rank; ranks with equal labels share memory.
    pub fn hosts(&self) -> Vec<u32> {
        (0..self.size).map(|rank| self.reach.as_ref().map_or(0, |reach| reach.peers.host(rank))).collect()
    }

    /// The labels of [`Self::hosts`], and then those of the levels within hosts.
    pub fn levels(&self, settings: &Settings) -> Vec<Vec<u32>> {
        self.localities.levels(self.hosts(), settings.levels)
    }

    /// Tells the others that this rank has given up, and why.
    pub fn announce(&self, error: &Error) {
        publish_failure(&self.shm, error);
        if let Some(reach) = &self.reach {
            reach.raise_alarm();
        }
    }

    /// Tells the others that this rank is done with the communicator.
    pub fn leave(&self) {
        if let Some(reach) = &self.reach {
            reach.leave();
        }
        self.shm.leave();
    }
}
