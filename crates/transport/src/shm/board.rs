//! Where each rank of a host writes a short input once, for all the others to read.
//!
//! A *turn* is one call in which every rank posts, and then reads every other rank's post. Each rank has two posts and
//! uses them alternately. That needs no acknowledgement: a rank begins turn `k + 2` only after it has seen all posts of
//! turn `k + 1`, and every rank had finished reading turn `k` when it posted those.

use tutti_plan::{BOARD_BYTES, Rank};
use tutti_sys::error::Result;
use tutti_sys::mapping::Pinned;

use super::arena::Record;
use super::directory::{Directory, SharedRecord};
use super::member::Presence;
use super::notifier::{Notifier, SleepingFlag};
use super::post::Post;
use crate::copy::prefetch_to_write;

const LINE: usize = 64;

#[repr(transparent)]
struct Posts([Post<BOARD_BYTES>; 2]);

const _: () = assert!(size_of::<Posts>() == 2 * (BOARD_BYTES + size_of::<u64>()));

// SAFETY: atomics and cells of integers only.
unsafe impl Record for Posts {}

/// Another rank, as a reader of the board sees it.
struct Poster {
    rank: Rank,
    /// Absent until the rank has had its first turn.
    posts: Option<Pinned<Posts>>,
    presence: Pinned<Presence>,
    notifier: Pinned<Notifier>,
}

/// One rank's view of the board of a communicator whose ranks share a host. It must not outlive its directory.
pub struct Board {
    /// The other ranks, in order. A rank never reads its own post: on some processors a reader takes the cache line with
    /// it, so that would double the time of a call.
    posters: Box<[Poster]>,
    rank: Rank,
    own: Pinned<Posts>,
    /// How many bytes each of its own posts held last. Readers have taken just those lines.
    lengths: [usize; 2],
    has_found_all: bool,
    turn: u8,
    /// The stamp of this turn: the call's fingerprint, with the turn in its low byte.
    stamp: u64,
}

impl Board {
    pub fn open(directory: &Directory) -> Result<Self> {
        // SAFETY: the directory keeps the arenas of all members mapped.
        unsafe {
            let own = Pinned::new(directory.own_shared_record::<Posts>(SharedRecord::Board)?);
            let posters = directory.neighbours().map(|member| Poster {
                rank: member.rank,
                posts: None,
                presence: Pinned::new(member.presence()),
                notifier: Pinned::new(member.sleeper().1),
            });
            Ok(Self {
                posters: posters.collect(),
                rank: directory.own().rank,
                own,
                lengths: [0; 2],
                has_found_all: false,
                turn: 0,
                stamp: 0,
            })
        }
    }

    /// Begins a turn, in which `fill` writes `bytes`, at most [`BOARD_BYTES`]. The last turn must be complete.
    #[inline(always)]
    pub fn post(&mut self, fingerprint: u64, bytes: usize, fill: impl FnOnce(*mut u8)) {
        self.turn = self.turn.wrapping_add(1);
        self.stamp = fingerprint << u8::BITS | u64::from(self.turn);
        self.lengths[usize::from(self.turn) % 2] = bytes;
        let post = self.current(&self.own);
        fill(post.data.get().cast());
        post.publish(self.stamp);
    }

    #[inline(always)]
    fn current<'a>(&self, posts: &'a Posts) -> &'a Post<BOARD_BYTES> {
        &posts.0[usize::from(self.turn) % 2]
    }

    #[cold]
    fn find_posters(&mut self, directory: &Directory) {
        for poster in self.posters.iter_mut().filter(|poster| poster.posts.is_none()) {
            // SAFETY: the directory keeps the member's arena mapped.
            poster.posts =
                directory.shared_record(poster.rank, SharedRecord::Board).map(|it| unsafe { Pinned::new(it) });
        }
        self.has_found_all = self.posters.iter().all(|poster| poster.posts.is_some());
    }

    fn stamps(&self) -> impl Iterator<Item = (Rank, Option<u64>)> {
        self.posters.iter().map(|poster| (poster.rank, poster.posts.as_ref().map(|posts| self.current(posts).stamp())))
    }

    /// Whether all ranks have posted in this turn. It reads every stamp, so that their cache misses overlap.
    #[inline(always)]
    pub fn is_complete(&mut self, directory: &Directory) -> bool {
        if !self.has_found_all {
            self.find_posters(directory);
        }
        self.stamps().fold(true, |all, (_, stamp)| all & (stamp == Some(self.stamp)))
    }

    /// The ranks that have not posted for this call.
    pub fn missing(&self) -> impl Iterator<Item = Rank> {
        self.stamps().filter(|&(_, stamp)| stamp != Some(self.stamp)).map(|(rank, _)| rank)
    }

    /// A rank that has used this turn for another call.
    pub fn dissenter(&self) -> Option<Rank> {
        let differs = |stamp: u64| stamp as u8 == self.turn && stamp != self.stamp;
        self.stamps().find(|&(_, stamp)| stamp.is_some_and(differs)).map(|(rank, _)| rank)
    }

    /// What another `rank` has posted. It may be read once the turn [is complete](Self::is_complete), until the next one.
    #[inline(always)]
    pub fn data(&self, rank: Rank) -> *const u8 {
        let poster = &self.posters[(rank - Rank::from(rank > self.rank)) as usize];
        self.current(poster.posts.as_ref().expect("the turn is complete")).data.get().cast()
    }

    /// Takes the next turn's post back from its readers' caches. Nobody reads that once this turn is complete.
    #[inline(always)]
    pub fn prepare_next(&self) {
        let bytes = self.lengths[usize::from(!self.turn) % 2];
        let next = std::ptr::from_ref(&self.own.0[usize::from(!self.turn) % 2]);
        (0..(size_of::<u64>() + bytes).div_ceil(2 * LINE) * 2)
            .for_each(|at| prefetch_to_write(next.wrapping_byte_add(at * LINE)));
    }

    /// Each other rank's flag and notifier, for [`wake_where`](super::notifier::wake_where).
    #[inline(always)]
    pub fn sleepers(&self) -> impl Iterator<Item = (&SleepingFlag, &Notifier)> {
        self.posters.iter().map(|poster| (&poster.presence.sleeping_flag, &*poster.notifier))
    }
}
