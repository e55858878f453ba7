//! Who is in a communicator, and the shared memory through which this rank deals with them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use tutti_plan::{MAX_LANES, Rank};

use crate::engine::ScratchPool;
use crate::error::{Error, Report, Result};
use crate::net::network::Reach;
use crate::process::{Hub, Process, unpoisoned};
use crate::shm::arena::Allotment;
use crate::shm::bell::wake_where;
use crate::shm::board::Board;
use crate::shm::mapping::Pinned;

/// The kinds of link between two ranks: one for each lane, and two for point to point.
pub const CHANNELS: usize = MAX_LANES + 2;
/// The room for a published error, whose text is cut to fit.
const CAUSE_WORDS: usize = 256;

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

    /// Why it failed, if it could say.
    pub fn cause(&self) -> Option<Report> {
        let offset = self.board().cause.load(Ordering::Acquire);
        let words = (offset != 0).then(|| self.process.arena.records::<AtomicU32>(offset, CAUSE_WORDS))?;
        let bytes: Vec<_> = words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
        postcard::from_bytes(&bytes).ok()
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
    /// How many times the communicator has been split. It is held through a split, so that two do not interleave.
    pub splits: Mutex<u64>,
    /// The same on all members, and different for every communicator.
    pub tag: u64,
    /// Whether every member on this host may read every other through the kernel.
    pub single_copy: bool,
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
            single_copy: false,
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

    fn allot(&self, bytes: usize) -> Result<u32> {
        let record = self.hub.allot(bytes)?;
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
            directory.store(self.allot(self.members.len() * CHANNELS * 4)?, Ordering::Release);
        }
        let ring = self.allot(bytes)?;
        self.entry(self.rank, peer, channel).expect("the directory exists").store(ring, Ordering::Release);
        Ok(ring)
    }

    /// Where `peer`'s ring to this rank is in its arena, once it has made one.
    pub fn find_ring(&self, peer: Rank, channel: usize) -> Option<u32> {
        Some(self.entry(peer, self.rank, channel)?.load(Ordering::Acquire)).filter(|&offset| offset != 0)
    }

    /// Tells the members on this host that this rank has given up, and why.
    pub fn announce(&self, error: &Error) {
        let mut report = error.report();
        report.message.truncate(report.message.floor_char_boundary(CAUSE_WORDS * 4 - 16));
        if let (Ok(offset), Ok(mut bytes)) = (self.allot(CAUSE_WORDS * 4), postcard::to_stdvec(&report)) {
            bytes.resize(CAUSE_WORDS * 4, 0);
            let words = self.hub.own.arena.records::<AtomicU32>(offset, CAUSE_WORDS);
            for (word, bytes) in words.iter().zip(bytes.as_chunks().0) {
                word.store(u32::from_ne_bytes(*bytes), Ordering::Relaxed);
            }
            self.board.cause.store(offset, Ordering::Release);
        }
        self.board.fail();
        self.wake_all();
    }

    /// Tells the members on this host that this rank is done with the communicator.
    pub fn leave(&self) {
        // From here on the others' boards may be reused; lowering a stranger's flag only wakes it early.
        self.board.leave();
        self.wake_all();
    }

    fn wake_all(&self) {
        wake_where(self.members.iter().map(|member| (&member.board().doze, &member.process.arena.header().bell)));
    }
}

impl Drop for Roster {
    fn drop(&mut self) {
        self.board.leave();
        let records = std::mem::take(unpoisoned(self.records.get_mut()));
        self.hub.retire(std::mem::take(&mut self.members), self.tag, records);
    }
}
