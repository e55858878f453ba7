//! Makes a roster out of some of another's ranks. It shares the parent's processes, listeners and address table.

use tutti_plan::Rank;
use tutti_sys::error::{Error, Result};
use tutti_sys::hash::digest;

use crate::net::reach::Reach;
use crate::roster::{Member, Roster};

/// The colours that no caller can give: of a rank that wants no communicator, and of the survivors of a shrink.
pub const COLORLESS: u64 = u64::MAX;
pub const SURVIVING: u64 = u64::MAX - 1;

/// What every rank tells every other: its colour, its key, and the offset and id of its new board.
pub type Card = [u64; 4];

/// A rank's part in a split, around the exchange of cards.
pub struct Split {
    roster: Roster,
    tag: u64,
    pub card: Card,
}

impl Split {
    /// Makes all that peers may look for as soon as they have the cards.
    pub fn begin(parent: &Roster, turn: u64, color: u64, key: i64, endpoints: usize) -> Result<Self> {
        let tag = digest([parent.tag, turn, color].map(u64::to_le_bytes).as_flattened());
        let mut roster = Roster::new(parent.hub.clone())?;
        // Successive splits take successive endpoints, so that each thread can have a communicator on its own.
        roster.endpoint = (parent.endpoint + turn as usize) % endpoints;
        roster.scratch = parent.hub.scratch(roster.endpoint);
        let admit = |reach: &Reach| reach.network.clone().admit(tag, roster.endpoint, roster.own().clone());
        roster.reach = parent.reach.as_ref().map(admit);
        (roster.single_copy_obstacle, roster.job) = (parent.single_copy_obstacle.clone(), parent.job);
        Ok(Self { card: [color, key as u64, roster.own().board.into(), roster.own().id.into()], roster, tag })
    }

    /// Ends a split whose cards have not come to this rank, though they may have to others.
    pub fn forsake(self, error: &Error) {
        self.roster.forsake(error);
    }

    /// The roster of the ranks with this rank's colour, unless it is alone.
    pub fn finish(self, parent: &Roster, cards: &[Card]) -> Option<Roster> {
        let mut chosen: Vec<Rank> = (0..parent.size).filter(|&old| cards[old as usize][0] == self.card[0]).collect();
        chosen.sort_by_key(|&old| cards[old as usize][1] as i64);
        let rank = chosen.iter().position(|&old| old == parent.rank).filter(|_| chosen.len() > 1)?;
        let member = |(rank, &old): (Rank, &Rank)| {
            let [_, _, board, id] = cards[old as usize];
            Some(Member { rank, process: parent.member(old)?.process.clone(), board: board as u32, id: id as u32 })
        };
        let mut members: Vec<_> = (0..).zip(&chosen).filter_map(member).collect();
        members.shrink_to_fit();

        let mut roster = self.roster;
        roster.reach = roster.reach.take().filter(|_| members.len() < chosen.len());
        if let Some(reach) = &mut roster.reach {
            reach.seat(chosen.len() as u32, chosen.iter().map(|&old| parent.reach().place(old)).collect());
        }
        roster.localities = parent.localities.among(&chosen);
        roster.seat(rank as Rank, chosen.len() as u32, members, self.tag);
        Some(roster)
    }
}
