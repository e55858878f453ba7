//! Who is in a communicator, and the shared memory through which this rank deals with them.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex};

use tutti_plan::{MAX_LANES, Rank};
use tutti_settings::Settings;
use tutti_sys::error::{Error, Result};
use tutti_sys::mapping::Pinned;
use tutti_sys::thread::unpoisoned;

use crate::engine::ScratchPool;
use crate::net::reach::Reach;
use crate::process::{Hub, Process};
use crate::shm::arena::Allotment;
use crate::shm::bell::wake_where;
use crate::shm::board::Board;
use crate::shm::homes::Home;
use crate::shm::readings::Readings;
use crate::sketch::Sketch;
use crate::surroundings::Localities;

/// The kinds of link between two ranks: one for each lane, and two each for messages and for relayed ones.
pub const CHANNELS: usize = MAX_LANES + 4;

/// A rank of a communicator on this host.
#[derive(Clone)]
pub struct Member {
    pub rank: Rank,
    pub process: Arc<Process>,
    /// Where its board is in that process's arena.
    pub board: u32,
    pub id: u32,
}

impl Member {
    pub fn board(&self) -> &Board {
        self.process.arena.record(self.board)
    }

    /// Whether it will never touch the communicator's memory again.
    pub fn is_out(&self) -> bool {
        self.board().has_left(self.id) || self.process.is_gone()
    }
}

/// A rank's place in a communicator of several. Dropping it leaves the communicator.
pub struct Roster {
    pub hub: Arc<Hub>,
    pub rank: Rank,
    pub size: u32,
    /// The ranks on this host, in order, this one included.
    pub members: Vec<Member>,
    /// Present if there are others.
    pub reach: Option<Reach>,
    /// Which of the rank's sets of listeners and scratch memory the communicator uses.
    pub endpoint: usize,
    pub scratch: Arc<ScratchPool>,
    /// How many times the communicator has been split. It is held through a split or a shrink, so that two do not
    /// interleave.
    pub splits: Mutex<u64>,
    /// The same on all members, and different for every communicator.
    pub tag: u64,
    /// The tag of the communicator from which this one descends, or its own, and this rank's number there.
    pub job: (u64, Rank),
    /// Why the members on this host may not read each other through the kernel, unless they may.
    pub single_copy_obstacle: Option<Arc<str>>,
    /// Where within its host each rank was bound when the job started.
    pub localities: Localities,
    /// Whether all members on this host are threads of this process.
    pub one_process: bool,
    own: Member,
    board: Pinned<Board>,
    records: Mutex<Vec<Allotment>>,
}

impl Roster {
    /// A roster with a board for others to find, and no members until `seat` is called.
    pub fn new(hub: Arc<Hub>) -> Result<Self> {
        let (board, id) = hub.new_board()?;
        let own = Member { rank: 0, process: hub.own.clone(), board: board.offset, id };
        let records = Mutex::new(vec![board]);
        // SAFETY: the hub keeps its arena mapped.
        let board = unsafe { Pinned::new(own.board()) };
        Ok(Self {
            scratch: hub.scratch(0),
            hub,
            rank: 0,
            size: 0,
            endpoint: 0,
            reach: None,
            splits: Mutex::new(0),
            members: Vec::new(),
            tag: 0,
            job: (0, 0),
            single_copy_obstacle: None,
            localities: Localities::default(),
            one_process: false,
            own,
            board,
            records,
        })
    }

    pub fn seat(&mut self, rank: Rank, size: u32, members: Vec<Member>, tag: u64) {
        let local = members.iter().filter(|member| member.process.is_local()).count();
        self.hub.slots.allow(local);
        (self.rank, self.tag, self.one_process) = (rank, tag, local == members.len());
        (self.size, self.members) = (size, members);
        self.board.rank.store(rank, Ordering::Relaxed);
        self.board.tag.store(tag, Ordering::Relaxed);
        self.board.job.store(self.job.0, Ordering::Relaxed);
        self.board.size.store(size, Ordering::Release);
        if tag == self.job.0 {
            // Of two threads that sit down at once, one sees the other.
            fence(Ordering::SeqCst);
            let arena = &self.hub.own.arena;
            if arena.boards().filter(|board| board.tag.load(Ordering::Relaxed) == tag).count() > 1 {
                arena.header().has_several.store(1, Ordering::Relaxed);
            }
        }
    }

    pub fn own(&self) -> &Member {
        &self.own
    }

    /// This rank's board.
    #[inline(always)]
    pub fn board(&self) -> &Board {
        &self.board
    }

    fn place(&self, rank: Rank) -> Option<usize> {
        match self.reach {
            None => Some(rank as usize),
            Some(_) => self.members.binary_search_by_key(&rank, |member| member.rank).ok(),
        }
    }

    /// The member `rank`, if it is on this host.
    pub fn member(&self, rank: Rank) -> Option<&Member> {
        self.members.get(self.place(rank)?)
    }

    /// The member `rank`, whose buffer this rank is reading.
    pub fn lender(&self, rank: Rank) -> &Member {
        self.member(rank).expect("only ranks on this host lend their buffers")
    }

    /// The other members on this host.
    pub fn neighbours(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.rank != self.rank)
    }

    /// What has been heard of members on other hosts, those with bad news first.
    pub fn far_sketches(&self) -> impl Iterator<Item = (Rank, Sketch)> {
        self.reach.iter().flat_map(Reach::all_heard).filter(|&(rank, _)| self.member(rank).is_none())
    }

    /// The way to other hosts, for a communicator that is known to span them.
    pub fn reach(&self) -> &Reach {
        self.reach.as_ref().expect("a rank that is not on this host is on another")
    }

    /// A label for each rank; ranks with equal labels share memory.
    pub fn hosts(&self) -> Vec<u32> {
        (0..self.size)
            .map(|rank| self.reach.as_ref().map_or(0, |reach| reach.network.table.hosts()[reach.place(rank) as usize]))
            .collect()
    }

    /// The labels of [`Self::hosts`], and then those of the levels within hosts.
    pub fn levels(&self, settings: &Settings) -> Vec<Vec<u32>> {
        self.localities.levels(self.hosts(), settings.levels)
    }

    /// Where to put what `reader` reads.
    pub fn home(&self, reader: Rank) -> Option<Home> {
        let of = self.localities.nodes();
        self.localities.of(reader).node.filter(|_| of > 1).map(|node| Home { node, of })
    }

    /// A zeroed record that lasts as long as the communicator.
    pub fn allot(&self, bytes: usize, home: Option<Home>) -> Result<u32> {
        let record = self.hub.allot(bytes, home.map(|home| home.node))?;
        unpoisoned(self.records.lock()).push(record);
        Ok(record.offset)
    }

    /// The word in which `from` says where its ring to `to` is, once `from` has any ring.
    fn entry(&self, from: Rank, to: Rank, channel: usize) -> Option<&AtomicU32> {
        let from = self.member(from)?;
        let directory = from.board().directory.load(Ordering::Acquire);
        let entries = (directory != 0).then(|| from.process.arena.records(directory, self.members.len() * CHANNELS))?;
        Some(&entries[channel * self.members.len() + self.place(to)?])
    }

    /// Makes this rank's ring to `peer`. The peer finds it by looking, so there is no handshake.
    pub fn open_ring(&self, peer: Rank, channel: usize, bytes: usize) -> Result<u32> {
        let directory = &self.board.directory;
        if directory.load(Ordering::Relaxed) == 0 {
            directory.store(self.allot(self.members.len() * CHANNELS * 4, None)?, Ordering::Release);
        }
        let ring = self.allot(bytes, self.home(peer))?;
        self.entry(self.rank, peer, channel).expect("the directory exists").store(ring, Ordering::Release);
        Ok(ring)
    }

    /// Where `peer`'s ring to this rank is in its arena, once it has made one.
    pub fn find_ring(&self, peer: Rank, channel: usize) -> Option<u32> {
        Some(self.entry(peer, self.rank, channel)?.load(Ordering::Acquire)).filter(|&offset| offset != 0)
    }

    /// Where this rank publishes its trials. The directory has that in place of a ring from the rank to itself.
    pub fn own_readings(&self) -> Result<&Readings> {
        let known = self.find_ring(self.rank, 0);
        let offset = known.map_or_else(|| self.open_ring(self.rank, 0, size_of::<Readings>()), Ok)?;
        Ok(self.hub.own.arena.record(offset))
    }

    /// Where the member `rank` publishes its trials, once it has.
    pub fn readings(&self, rank: Rank) -> Option<&Readings> {
        let offset = Some(self.entry(rank, rank, 0)?.load(Ordering::Acquire)).filter(|&offset| offset != 0)?;
        Some(self.member(rank)?.process.arena.record(offset))
    }

    /// Puts `value` where the word `at` of this rank's board leads to it.
    pub fn publish(&self, at: &AtomicU32, value: &impl serde::Serialize) -> Result<()> {
        let record = self.hub.publish(value)?;
        unpoisoned(self.records.lock()).push(record);
        // With the fence, of two ranks that publish and then read each other's word, one sees the other's.
        at.store(record.offset, Ordering::Release);
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Tells the others that this rank has given up, and why.
    pub fn announce(&self, error: &Error) {
        // With no room for the cause, they still learn of the failure.
        let _ = self.publish(&self.board.cause, &error.report());
        self.board.fail();
        self.wake_all();
        self.reach.iter().for_each(Reach::raise_alarm);
    }

    /// Gives up a seat that was never taken, but in which others may look for this rank. Its memory is not reused.
    pub fn forsake(self, error: &Error) {
        self.announce(error);
        unpoisoned(self.records.lock()).clear();
    }

    /// Tells the others that this rank is done with the communicator.
    pub fn leave(&self) {
        self.reach.iter().for_each(Reach::leave);
        // From here on the others' boards may be reused; lowering a stranger's flag only wakes it early.
        self.board.leave();
        self.wake_all();
    }

    pub fn wake_all(&self) {
        wake_where(self.members.iter().map(|member| (&member.board().doze, &member.process.arena.header().bell)));
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        // While the board is still this rank's.
        self.reach = None;
        self.board.leave();
        let records = std::mem::take(unpoisoned(self.records.get_mut()));
        self.hub.retire(std::mem::take(&mut self.members), self.tag, records);
    }
}
