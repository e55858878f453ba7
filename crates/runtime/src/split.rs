//! Makes a roster out of some of another's ranks. It shares the parent's processes, listeners and address table.
//!
//! Each rank [begins](Split::begin), all exchange their [`Card`]s, and each then [finishes](Split::finish).

use bytemuck::{Pod, Zeroable};
use tutti_plan::Rank;
use tutti_sys::error::{Error, Result};
use tutti_sys::hash::digest;
use tutti_transport::rank_map::Seating;
use tutti_transport::shm::directory::Directory;
use tutti_transport::shm::member::Member;

use crate::health::board::publish_failure;
use crate::remote::Reach;
use crate::roster::Roster;

/// The colours that no caller can give: of a rank that wants no communicator, and of the survivors of a shrink.
pub const COLORLESS: u64 = u64::MAX;
pub const SURVIVING: u64 = u64::MAX - 1;

/// What every rank tells every other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Card {
    pub color: u64,
    pub key: i64,
    /// The offset and the id of its new board.
    pub board: u32,
    pub id: u32,
}

/// A rank's part in a split.
pub struct Split {
    /// It is dropped before `shm`.
    reach: Option<Box<Reach>>,
    shm: Directory,
    tag: u64,
    endpoint: usize,
    pub card: Card,
}

impl Split {
    /// Makes all that peers may look for as soon as they have the cards.
    pub fn begin(parent: &Roster, turn: u64, color: u64, key: i64, endpoints: usize) -> Result<Self> {
        let tag = digest([parent.shm.tag, turn, color].map(u64::to_le_bytes).as_flattened());
        let shm = Directory::reserve(parent.shm.memory.clone())?;
        // Successive splits take successive endpoints, so that each thread can have a communicator on its own.
        let endpoint = (parent.endpoint + turn as usize) % endpoints;
        let reach = parent.reach.as_ref().map(|it| Reach::accept(it.job.clone(), tag, endpoint, shm.own().clone()));
        let card = Card { color, key, board: shm.own().board, id: shm.own().id };
        Ok(Self { reach, shm, tag, endpoint, card })
    }

    /// Ends a split whose cards have not come to this rank, though they may have to others.
    pub fn abandon(self, error: &Error) {
        publish_failure(&self.shm, error);
        if let Some(reach) = self.reach {
            reach.raise_alarm();
        }
        self.shm.abandon();
    }

    /// The roster of the ranks with this rank's colour, unless it is alone.
    pub fn finish(self, parent: &Roster, cards: &[Card]) -> Option<Roster> {
        let mut chosen: Vec<Rank> =
            (0..parent.size).filter(|&old| cards[old as usize].color == self.card.color).collect();
        if chosen.len() == 1 {
            return None;
        }
        chosen.sort_by_key(|&old| cards[old as usize].key);
        let rank = chosen.iter().position(|&old| old == parent.rank)? as Rank;
        let member = |(rank, &old): (Rank, &Rank)| {
            let Card { board, id, .. } = cards[old as usize];
            Some(Member { rank, process: parent.member(old)?.process.clone(), board, id })
        };
        let mut members: Vec<_> = (0..).zip(&chosen).filter_map(member).collect();
        members.shrink_to_fit();

        let reach = self.reach.filter(|_| members.len() < chosen.len()).map(|reach| {
            let places = chosen.iter().map(|&old| parent.reach().peers.place(old)).collect();
            reach.with_members(rank, Seating { size: chosen.len() as u32, places })
        });
        let localities = parent.localities.among(&chosen);
        let shm = self.shm.with_members(self.tag, rank, members, |reader| localities.home(reader));
        Some(Roster::new(parent.origin.clone(), shm, reach, localities, self.endpoint))
    }
}
